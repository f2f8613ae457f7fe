//! Moving among the frames of a snapshot, sealed or not.

use crate::store::{
    Extent, Frame, Snapshot, frame_range,
    segment::{FrameBuffer, OpenSegment},
    tail::Chunk,
};
use counterfoil_core::Result;
use std::ops::Range;

enum Part<'a> {
    Sealed(OpenSegment<'a>),
    Tail(&'a Chunk),
}

/// Stands at one frame. The snapshot's *parts* are its segments and then its tail's chunks.
pub(super) struct Walker<'a> {
    snapshot: &'a Snapshot,
    part: Option<(usize, Part<'a>)>,
    frame: usize,
    buffer: FrameBuffer,
    /// How much it has decompressed.
    pub bytes_read: usize,
}

impl<'a> Walker<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Self {
        Self { snapshot, part: None, frame: 0, buffer: FrameBuffer::default(), bytes_read: 0 }
    }

    fn extent(&self, part: usize) -> Option<&'a Extent> {
        let Snapshot { segments, tail, .. } = self.snapshot;
        segments
            .get(part)
            .map(|segment| &segment.extent)
            .or_else(|| Some(&tail.get(part - segments.len())?.extent))
    }

    /// How many parts, from the first on, `is_before` holds for.
    fn parts_before(&self, is_before: impl Fn(&Extent) -> bool) -> usize {
        let Snapshot { segments, tail, .. } = self.snapshot;
        match tail.partition_point(|chunk| is_before(&chunk.extent)) {
            0 => segments.partition_point(|segment| is_before(&segment.extent)),
            chunks => segments.len() + chunks,
        }
    }

    fn frames(&self) -> &[Frame] {
        match &self.part {
            Some((_, Part::Sealed(open))) => &open.frames,
            Some((_, Part::Tail(chunk))) => &chunk.frames,
            None => &[],
        }
    }

    /// Goes to the frame of `part` that `pick` chooses. False if there is no such part.
    fn go(&mut self, part: usize, pick: impl FnOnce(&Extent, &[Frame]) -> usize) -> Result<bool> {
        let (snapshot, Some(extent)) = (self.snapshot, self.extent(part)) else { return Ok(false) };
        if self.part.as_ref().is_none_or(|(current, _)| *current != part) {
            let opened = match snapshot.segments.get(part) {
                Some(segment) => Part::Sealed(snapshot.shelf.open(segment)?),
                None => Part::Tail(&snapshot.tail[part - snapshot.segments.len()]),
            };
            self.part = Some((part, opened));
        }
        self.frame = pick(extent, self.frames());
        Ok(true)
    }

    /// Goes to the first frame with a block in or after `heights`, unless its part begins after them.
    pub fn go_to_heights(&mut self, heights: Range<u64>) -> Result<bool> {
        let part = self.parts_before(|extent| extent.heights.end <= heights.start);
        self.go_within(part, heights.end, |_, frames| {
            frames.partition_point(|frame| frame.last_height < heights.start)
        })
    }

    /// Goes to the frame of the record at `ordinal`, unless its part begins at or after `end_height`.
    pub fn go_to_ordinal(&mut self, ordinal: u64, end_height: u64) -> Result<bool> {
        self.go_within(
            self.parts_before(|extent| extent.ordinals.end <= ordinal),
            end_height,
            |extent, frames| {
                frames.partition_point(|frame| {
                    extent.ordinals.start + u64::from(frame.records_before) <= ordinal
                }) - 1
            },
        )
    }

    /// Goes to the next frame, unless its part begins at or after `end_height`.
    pub fn go_on(&mut self, end_height: u64) -> Result<bool> {
        if self.frame + 1 < self.frames().len() {
            self.frame += 1;
            return Ok(true);
        }
        self.go_within(self.part.as_ref().map_or(0, |(part, _)| part + 1), end_height, |_, _| 0)
    }

    /// Goes to the frame before. False at the very first.
    pub fn go_back(&mut self) -> Result<bool> {
        match (self.frame, self.part.as_ref().and_then(|(part, _)| part.checked_sub(1))) {
            (0, None) => Ok(false),
            (0, Some(part)) => self.go(part, |_, frames| frames.len() - 1),
            _ => {
                self.frame -= 1;
                Ok(true)
            }
        }
    }

    /// Goes to the first frame with a block at or after `height` in the last part that begins at or before
    /// it, or else to that part's last frame.
    pub fn go_near_height(&mut self, height: u64) -> Result<bool> {
        let Some(part) = self.parts_before(|extent| extent.heights.start <= height).checked_sub(1) else {
            return Ok(false);
        };
        self.go(part, |_, frames| {
            frames.partition_point(|frame| frame.last_height < height).min(frames.len() - 1)
        })
    }

    /// A part past the range is left unopened, so that its damage does not fail reads of others.
    fn go_within(
        &mut self,
        part: usize,
        end_height: u64,
        pick: impl FnOnce(&Extent, &[Frame]) -> usize,
    ) -> Result<bool> {
        Ok(self.extent(part).is_some_and(|extent| extent.heights.start < end_height)
            && self.go(part, pick)?)
    }

    /// The ordinals of the frame's records.
    pub fn ordinals(&self) -> Range<u64> {
        let part = &self
            .part
            .as_ref()
            .and_then(|(part, _)| self.extent(*part))
            .expect("the walker is at a frame")
            .ordinals;
        let start = |frame: usize| {
            self.frames().get(frame).map_or(part.end, |frame| part.start + u64::from(frame.records_before))
        };
        start(self.frame)..start(self.frame + 1)
    }

    /// The frame's blocks.
    pub fn read(&mut self) -> Result<&[u8]> {
        match &mut self.part.as_mut().expect("the walker is at a frame").1 {
            Part::Sealed(open) => {
                open.read(self.frame, &mut self.buffer).inspect(|bytes| self.bytes_read += bytes.len())
            }
            Part::Tail(chunk) => Ok(&chunk.bytes[frame_range(&chunk.frames, self.frame)]),
        }
    }
}
