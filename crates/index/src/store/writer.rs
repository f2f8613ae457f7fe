//! The index's one writer: apply, undo, seal and merge.
//!
//! Each change builds the next snapshot, commits to the manifest, and only then takes the snapshot's place.
//! A change that fails therefore leaves everything as it was.

use super::{
    Extent, Fork, Forks, Snapshot, UNKNOWN_HASH, blocks,
    directory::Run,
    manifest::{FileKind, Manifest},
    pieces,
    segment::{FrameBuffer, Segment, Shelf},
    split_blocks,
    tail::{self, MOST_CHUNK_BYTES, PLACE_BITS},
};
use crate::{Archive, Tuning};
use counterfoil_core::{
    BlockRef, Catalog, Checkpoint, Error, Head, Position, Result, local::file_error, records::Records,
};
use std::{
    borrow::Cow,
    collections::HashSet,
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Instant, SystemTime},
};

pub(crate) const SEGMENTS: &str = "segments";
pub(crate) const DIRECTORY: &str = "directory";

pub(crate) struct Writer {
    pub(super) folder: PathBuf,
    pub(super) catalog: Arc<dyn Catalog>,
    tuning: Tuning,
    pub(super) manifest: Manifest,
    next_file_id: u64,
    /// Segments whose place the archive's have taken, and since when.
    pub(super) replaced: Vec<(Segment, Instant)>,
    pub checkpoint: Checkpoint,
    pub snapshot: Snapshot,
}

impl Writer {
    /// Loads the index that `manifest` describes. The caller holds its lock.
    pub fn load(
        folder: &Path,
        manifest: Manifest,
        catalog: Arc<dyn Catalog>,
        mut tuning: Tuning,
        archive: Option<Arc<Archive>>,
    ) -> Result<Self> {
        if archive.as_ref().is_some_and(|archive| archive.is_replica) {
            // A replica seals blocks itself only when the archiver has fallen well behind.
            tuning.segment_bytes *= 4;
        }
        let shelf = Arc::new(Shelf::new(folder.join(SEGMENTS), archive, manifest.objects()?));
        let (checkpoint, next_file_id) = manifest.checkpoint()?;
        let segments =
            manifest.files(FileKind::Segment)?.into_iter().map(|(id, extent)| Segment { id, extent });
        let runs = manifest
            .files(FileKind::Run)?
            .into_iter()
            .map(|(id, extent)| Arc::new(Run::open(&folder.join(DIRECTORY), id, extent, &shelf)));
        let mut forks = Forks::default();
        manifest.forks()?.into_iter().for_each(|fork| forks.add(fork));
        let mut snapshot = Snapshot {
            network: checkpoint.network.clone(),
            heights: 0..0,
            head: Head { tip_height: 0, finalized: None },
            newest_time: None,
            shelf: shelf.clone(),
            segments: Arc::new(segments.collect()),
            runs: Arc::new(runs.collect()),
            tail: Vec::new(),
            forks: Arc::new(forks),
        };
        let first_ordinal = snapshot.sealed_count();
        tail::extend(&mut snapshot.tail, &manifest.tail()?, first_ordinal, &*catalog);
        let mut writer = Self {
            folder: folder.to_owned(),
            catalog,
            tuning,
            manifest,
            next_file_id,
            replaced: Vec::new(),
            checkpoint: checkpoint.clone(),
            snapshot: snapshot.clone(),
        };
        writer.install(snapshot, &checkpoint);
        writer.remove_strays().map_err(|error| file_error(folder, &error))?;
        Ok(writer)
    }

    /// Removes the files that the manifest does not name. No merge may be under way.
    fn remove_strays(&self) -> io::Result<()> {
        let segments = self.snapshot.segments.iter().map(Segment::file_name);
        let named: HashSet<_> =
            segments.chain(self.snapshot.runs.iter().map(|run| Run::file_name(run.id))).collect();
        for folder in [SEGMENTS, DIRECTORY].map(|name| self.folder.join(name)) {
            fs::create_dir_all(&folder)?;
            for entry in fs::read_dir(&folder)? {
                let name = entry?.file_name().to_string_lossy().into_owned();
                if (name.ends_with(".segment") || name.ends_with(".run")) && !named.contains(&name) {
                    fs::remove_file(folder.join(name))?;
                }
            }
        }
        fs::File::open(&self.folder)?.sync_all()
    }

    pub(super) fn install(&mut self, mut snapshot: Snapshot, checkpoint: &Checkpoint) {
        snapshot.heights = checkpoint.question.start_height..checkpoint.cursor().next_height;
        snapshot.network = checkpoint.network.clone();
        let tip_height = snapshot.head.tip_height.max(snapshot.heights.end.saturating_sub(1));
        snapshot.head = Head { tip_height, finalized: checkpoint.trail.finalized() };
        snapshot.newest_time =
            snapshot.block_at_or_below(u64::MAX, |block| block.header.timestamp).ok().flatten();
        (self.snapshot, self.checkpoint) = (snapshot, checkpoint.clone());
    }

    pub fn take_file_id(&mut self) -> u64 {
        self.next_file_id += 1;
        self.next_file_id - 1
    }

    /// Asks the manifest, not memory: a rival could only have got in by the lock file being removed.
    fn expect_turn(&self, next: &Checkpoint) -> Result<()> {
        if self.manifest.checkpoint()?.0.sequence + 1 == next.sequence {
            Ok(())
        } else {
            Err(Error::stale_writer(&next.pipeline))
        }
    }

    /// Adds `batch`, and seals the final blocks once there are enough of them.
    pub fn apply(&mut self, batch: &Records, checkpoint: &Checkpoint) -> Result<()> {
        self.expect_turn(checkpoint)?;
        let (mut next, floor_height) = (self.snapshot.clone(), checkpoint.trail.floor().next_height);
        let split_final = |bytes| split_blocks(bytes, |block, _| block.header.height >= floor_height);
        let final_in_tail = next.tail.iter().map(|chunk| chunk.bytes_below(floor_height));
        let mut unsealed = batch.as_bytes();
        let mut sealed = Vec::new();
        if final_in_tail.sum::<usize>() + split_final(unsealed).0.len() >= self.tuning.segment_bytes {
            let all = match std::mem::take(&mut next.tail) {
                tail if tail.is_empty() => Cow::Borrowed(unsealed),
                tail => tail
                    .iter()
                    .map(|chunk| &chunk.bytes[..])
                    .chain([unsealed])
                    .collect::<Vec<_>>()
                    .concat()
                    .into(),
            };
            let (to_seal, rest) = split_blocks(&all, |block, _| block.header.height >= floor_height);
            for piece in pieces(to_seal, MOST_CHUNK_BYTES) {
                let written = self.seal(piece, next.sealed_count());
                let (segment, run) = written.inspect_err(|_| self.discard(&sealed))?;
                Arc::make_mut(&mut next.segments).push(segment.clone());
                Arc::make_mut(&mut next.runs).push(run.clone());
                sealed.push((segment, run));
            }
            let first_ordinal = next.record_count();
            tail::extend(&mut next.tail, rest, first_ordinal, &*self.catalog);
            unsealed = split_final(unsealed).1;
        } else {
            let first_ordinal = next.record_count();
            tail::extend(&mut next.tail, unsealed, first_ordinal, &*self.catalog);
        }
        // If this fails, it may have been made all the same, so the new files stay until the next opening.
        self.manifest.change(|change| {
            for (segment, run) in &sealed {
                change.put_file(FileKind::Segment, segment.id, &segment.extent)?;
                change.put_file(FileKind::Run, run.id, &run.extent)?;
                change.cut_tail("<", segment.extent.heights.end)?;
            }
            change.add_to_tail(unsealed)?;
            change.store(checkpoint)
        })?;
        self.install(next, checkpoint);
        Ok(())
    }

    /// Writes the blocks in `bytes` as a segment and its run, side by side.
    fn seal(&mut self, bytes: &[u8], first_ordinal: u64) -> Result<(Segment, Arc<Run>)> {
        let (segment_id, run_id) = (self.take_file_id(), self.take_file_id());
        let (folder, frame_bytes) = (&self.folder, self.tuning.frame_bytes);
        let (segment, run) = std::thread::scope(|scope| {
            let segment = scope.spawn(|| {
                Segment::write(&folder.join(SEGMENTS), segment_id, first_ordinal, bytes, frame_bytes)
            });
            let (extent, _, postings) = tail::survey(bytes, first_ordinal, &*self.catalog);
            let unpack = |posting: u64| (posting >> PLACE_BITS, first_ordinal + posting % (1 << PLACE_BITS));
            let run = Run::write(&folder.join(DIRECTORY), run_id, extent, postings.into_iter().map(unpack));
            (segment.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), run)
        });
        match (segment, run) {
            (Ok(segment), Ok(run)) => Ok((segment, Arc::new(run))),
            (Err(error), _) => {
                self.remove_files([], [run_id]);
                Err(file_error(folder, &error))
            }
            (Ok(segment), Err(error)) => {
                self.remove_files([&segment], [run_id]);
                Err(file_error(folder, &error))
            }
        }
    }

    fn discard(&self, sealed: &[(Segment, Arc<Run>)]) {
        self.remove_files(sealed.iter().map(|(segment, _)| segment), sealed.iter().map(|(_, run)| run.id));
    }

    /// What cannot be removed now is removed when the index is next opened.
    pub(super) fn remove_files<'a>(
        &self,
        segments: impl IntoIterator<Item = &'a Segment>,
        run_ids: impl IntoIterator<Item = u64>,
    ) {
        let segments =
            segments.into_iter().map(|segment| self.folder.join(SEGMENTS).join(segment.file_name()));
        let runs = run_ids.into_iter().map(|id| self.folder.join(DIRECTORY).join(Run::file_name(id)));
        segments.chain(runs).for_each(|path| drop(fs::remove_file(path)));
    }

    /// Removes every block past the cursor of `checkpoint`. What is left of a segment that it cuts goes back
    /// into the tail.
    pub fn undo(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        self.expect_turn(checkpoint)?;
        let (mut next, first_height) = (self.snapshot.clone(), checkpoint.cursor().next_height);
        let fork = self.fork_from(first_height)?;
        let is_whole = |extent: &Extent| extent.heights.end <= first_height;
        let cut_segments =
            next.segments[next.segments.partition_point(|segment| is_whole(&segment.extent))..].to_vec();
        let cut_chunks = next.tail.split_off(next.tail.partition_point(|chunk| is_whole(&chunk.extent)));
        let mut unsealed = Records::default();
        if let Some(segment) = cut_segments.first() {
            Arc::make_mut(&mut next.segments).retain(|segment| is_whole(&segment.extent));
            unsealed = self.read_below(segment, first_height)?;
        }
        let kept = match cut_chunks.first() {
            Some(chunk) if cut_segments.is_empty() => {
                split_blocks(&chunk.bytes, |block, _| block.header.height >= first_height).0
            }
            _ => unsealed.as_bytes(),
        };
        let first_ordinal = next.record_count();
        tail::extend(&mut next.tail, kept, first_ordinal, &*self.catalog);

        // The directory ends where the segments now do.
        let (end_height, end_ordinal) =
            (next.segments.last().map_or(0, |last| last.extent.heights.end), next.sealed_count());
        let mut cut_runs = Vec::new();
        if !cut_segments.is_empty() {
            let whole_runs = next.runs.partition_point(|run| run.extent.heights.end <= end_height);
            cut_runs = Arc::make_mut(&mut next.runs).split_off(whole_runs);
        }
        let shortened = cut_runs.first().filter(|run| run.extent.heights.start < end_height).map(|run| {
            let extent = Extent {
                heights: run.extent.heights.start..end_height,
                ordinals: run.extent.ordinals.start..end_ordinal,
            };
            Arc::new(Run::open(&self.folder.join(DIRECTORY), run.id, extent, &self.snapshot.shelf))
        });
        let dropped_runs: Vec<_> = cut_runs.iter().skip(shortened.iter().len()).map(|run| run.id).collect();

        self.manifest.change(|change| {
            cut_segments
                .iter()
                .map(|segment| segment.id)
                .chain(dropped_runs.iter().copied())
                .try_for_each(|id| change.drop_file(id))?;
            shortened.iter().try_for_each(|run| change.put_file(FileKind::Run, run.id, &run.extent))?;
            change.cut_tail(">=", first_height)?;
            change.add_to_tail(unsealed.as_bytes())?;
            fork.iter().try_for_each(|fork| change.add_fork(fork))?;
            change.store(checkpoint)
        })?;
        shortened.into_iter().for_each(|run| Arc::make_mut(&mut next.runs).push(run));
        fork.into_iter().for_each(|fork| Arc::make_mut(&mut next.forks).add(fork));
        self.install(next, checkpoint);
        self.remove_files(&cut_segments, dropped_runs);
        Ok(())
    }

    /// The record of undoing the blocks from `first_height` on, if there are any.
    fn fork_from(&self, first_height: u64) -> Result<Option<Fork>> {
        let Some(last_height) = self.snapshot.heights.end.checked_sub(1).filter(|last| *last >= first_height)
        else {
            return Ok(None);
        };
        // A rewind may be the cure for a damaged segment, so the hash is only looked for.
        let hash = self.snapshot.hash_at(first_height).ok().flatten().unwrap_or(UNKNOWN_HASH);
        let index = self
            .checkpoint
            .receipt()
            .filter(|receipt| receipt.height == last_height)
            .map_or(0, |receipt| receipt.index);
        let now_us = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_micros() as u64);
        let detected_at_us = now_us.max(self.manifest.newest_fork_us()?.map_or(0, |newest| newest + 1));
        Ok(Some(Fork {
            first: BlockRef { height: first_height, hash },
            last: Position { height: last_height, index },
            detected_at_us,
        }))
    }

    /// The blocks of `segment` below `end_height`, each whole again.
    fn read_below(&self, segment: &Segment, end_height: u64) -> Result<Records> {
        let (mut records, mut buffer) = (Records::default(), FrameBuffer::default());
        if segment.extent.heights.start >= end_height {
            return Ok(records);
        }
        let mut open = self.snapshot.shelf.open(segment)?;
        for place in 0..=open.frames.partition_point(|frame| frame.last_height < end_height) {
            for block in
                blocks(open.read(place, &mut buffer)?).filter(|block| block.header.height < end_height)
            {
                records.continue_block(&block);
                block.records().for_each(|record| records.push_record(record.index, &[record.bytes]));
            }
        }
        Ok(records)
    }

    /// Puts `merged` in the place of `runs`, unless an undo has changed those meanwhile.
    pub fn replace_runs(&mut self, runs: &[Arc<Run>], merged: Run) -> Result<()> {
        let is_same = |current: &[Arc<Run>]| current.iter().zip(runs).all(|(a, b)| Arc::ptr_eq(a, b));
        let Some(first) = self.snapshot.runs.windows(runs.len()).position(is_same) else {
            self.remove_files([], [merged.id]);
            return Ok(());
        };
        self.manifest.change(|change| {
            runs.iter().try_for_each(|run| change.drop_file(run.id))?;
            change.put_file(FileKind::Run, merged.id, &merged.extent)
        })?;
        Arc::make_mut(&mut self.snapshot.runs).splice(first..first + runs.len(), [Arc::new(merged)]);
        self.remove_files([], runs.iter().map(|run| run.id));
        Ok(())
    }
}
