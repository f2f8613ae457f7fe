//! The index's data.
//!
//! Every record has an *ordinal*: its place among all records of the chain that the index holds. Final
//! blocks are sealed into immutable [segments](segment), and their terms into the runs of the
//! [directory]. The newest blocks are the [tail], kept in the [manifest] and in memory. Readers see an
//! immutable [`Snapshot`] of it all, which the one [writer] replaces.

mod adopt;
pub(crate) mod directory;
pub(crate) mod file;
pub(crate) mod manifest;
pub(crate) mod segment;
pub(crate) mod tail;
pub(crate) mod writer;

use counterfoil_core::{BlockHash, BlockRef, Head, Network, Position, records::Block};
use directory::Run;
use segment::{Segment, Shelf};
use std::{ops::Range, sync::Arc};
use tail::Chunk;

/// The index at one moment. Rows, heights and finality that are read from one snapshot agree.
#[derive(Clone)]
pub struct Snapshot {
    /// The chain.
    pub network: Network,
    /// The heights of which the index holds every record in its scope.
    pub heights: Range<u64>,
    /// The chain's head, as far as the index has heard. Its tip may be above what is held.
    pub head: Head,
    /// The time of the newest block held, in seconds since 1970.
    pub newest_time: Option<u64>,
    pub(crate) shelf: Arc<Shelf>,
    pub(crate) segments: Arc<Vec<Segment>>,
    pub(crate) runs: Arc<Vec<Arc<Run>>>,
    pub(crate) tail: Vec<Arc<Chunk>>,
    pub(crate) forks: Arc<Forks>,
}

impl Snapshot {
    /// How many records are held.
    pub fn record_count(&self) -> u64 {
        self.tail.last().map_or_else(|| self.sealed_count(), |chunk| chunk.extent.ordinals.end)
    }

    pub(crate) fn sealed_count(&self) -> u64 {
        self.segments.last().map_or(0, |segment| segment.extent.ordinals.end)
    }

    /// The forks that orphaned a block at `height`, oldest first.
    pub fn forks_at(&self, height: u64) -> Vec<&Fork> {
        let Forks { by_height, deepest_blocks } = &*self.forks;
        let near =
            &by_height[by_height.partition_point(|fork| fork.first.height + deepest_blocks <= height)..];
        let near = near.iter().take_while(|fork| fork.first.height <= height);
        let mut forks: Vec<_> = near.filter(|fork| height <= fork.last.height).collect();
        forks.sort_by_key(|fork| fork.detected_at_us);
        forks
    }
}

/// Blocks that the index once held, and undid.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fork {
    /// The first of them. Its hash is zeros if the index had none.
    pub first: BlockRef,
    /// The height of the last, and the index of its last record or 0.
    pub last: Position,
    /// When, in microseconds since 1970. No two forks of an index share it.
    pub detected_at_us: u64,
}

#[derive(Clone, Default)]
pub(crate) struct Forks {
    by_height: Vec<Fork>,
    deepest_blocks: u64,
}

impl Forks {
    pub fn add(&mut self, fork: Fork) {
        self.by_height
            .insert(self.by_height.partition_point(|other| other.first.height <= fork.first.height), fork);
        self.deepest_blocks = self.deepest_blocks.max(fork.last.height - fork.first.height + 1);
    }
}

/// What a segment or a chunk of the tail covers.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Extent {
    /// From its first block to just past its last.
    pub heights: Range<u64>,
    pub ordinals: Range<u64>,
}

/// The unit of reading: some blocks, or part of one, in the form of `Records`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Frame {
    /// The height of its last block.
    pub last_height: u64,
    /// How many records of its segment or chunk lie before it.
    pub records_before: u32,
    /// Where its bytes end. They begin where the frame before it ends.
    pub end_offset: u32,
}

/// Where the bytes of `frames[place]` lie.
pub(crate) fn frame_range(frames: &[Frame], place: usize) -> Range<usize> {
    place.checked_sub(1).map_or(0, |before| frames[before].end_offset as usize)
        ..frames[place].end_offset as usize
}

/// The blocks in `bytes`.
pub(crate) fn blocks(mut bytes: &[u8]) -> impl Iterator<Item = Block<'_>> {
    std::iter::from_fn(move || Block::split_off(&mut bytes))
}

/// `bytes` split before the first block that `starts_second`, given it and the bytes before it, picks.
pub(crate) fn split_blocks(
    bytes: &[u8],
    starts_second: impl Fn(&Block<'_>, usize) -> bool,
) -> (&[u8], &[u8]) {
    let mut rest = bytes;
    loop {
        let offset = bytes.len() - rest.len();
        if Block::split_off(&mut rest).is_none_or(|block| starts_second(&block, offset)) {
            return bytes.split_at(offset);
        }
    }
}

/// `bytes` in pieces of whole blocks. Each but the last has at least `least_bytes`.
pub(crate) fn pieces(mut bytes: &[u8], least_bytes: usize) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (piece, rest) = split_blocks(bytes, |_, offset| offset >= least_bytes);
        bytes = rest;
        (!piece.is_empty()).then_some(piece)
    })
}

pub(crate) const UNKNOWN_HASH: BlockHash = BlockHash([0; 32]);
