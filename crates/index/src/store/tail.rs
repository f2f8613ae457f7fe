//! The newest blocks, in memory, in a few immutable chunks.

use super::{Extent, Frame, pieces};
use counterfoil_core::{Catalog, Term, records::Block};
use std::sync::Arc;

/// A posting in memory is a term above a place within its chunk.
pub(crate) const PLACE_BITS: u32 = u64::BITS - Term::BITS;
/// No chunk is made of more than this and one block, which keeps its records within [`PLACE_BITS`].
pub(crate) const MOST_CHUNK_BYTES: usize = 64 << 20;
/// Chunks are joined only up to this size, so that a commit at the tip is never held up for long.
const MOST_JOINED_BYTES: usize = 4 << 20;

/// Whole blocks, one to a frame, with their terms sorted.
pub(crate) struct Chunk {
    pub extent: Extent,
    pub bytes: Vec<u8>,
    pub frames: Vec<Frame>,
    pub postings: Vec<u64>,
}

impl Chunk {
    /// The size of its blocks below `height`.
    pub fn bytes_below(&self, height: u64) -> usize {
        let below = &self.frames[..self.frames.partition_point(|frame| frame.last_height < height)];
        below.last().map_or(0, |frame| frame.end_offset as usize)
    }
}

/// What `bytes`, which hold at least one block, cover; each block as a frame; and their sorted postings.
///
/// It is all one pass, since a segment's worth of records does not fit in a cache.
pub(crate) fn survey(
    bytes: &[u8],
    first_ordinal: u64,
    catalog: &dyn Catalog,
) -> (Extent, Vec<Frame>, Vec<u64>) {
    let (mut rest, mut frames, mut records) = (bytes, Vec::new(), 0);
    let (mut postings, mut terms) = (Vec::with_capacity(bytes.len() / 40), Vec::new());
    while let Some(block) = Block::split_off(&mut rest) {
        frames.push(Frame {
            last_height: block.header.height,
            records_before: records as u32,
            end_offset: (bytes.len() - rest.len()) as u32,
        });
        for record in block.records() {
            assert!(records >> PLACE_BITS == 0, "a chunk's size bounds its records");
            terms.clear();
            catalog.terms(record, &mut terms);
            postings.extend(terms.iter().map(|term| term.key() << PLACE_BITS | records));
            records += 1;
        }
    }
    postings.sort_unstable();
    postings.dedup();
    let heights = frames[0].last_height..frames[frames.len() - 1].last_height + 1;
    (Extent { heights, ordinals: first_ordinal..first_ordinal + records }, frames, postings)
}

/// Adds the blocks in `bytes`, whose first record has `first_ordinal`, to `tail`.
///
/// The newest chunks are joined while they are alike in size, so there are few of them to look in.
pub(crate) fn extend(
    tail: &mut Vec<Arc<Chunk>>,
    bytes: &[u8],
    mut first_ordinal: u64,
    catalog: &dyn Catalog,
) {
    for piece in pieces(bytes, MOST_CHUNK_BYTES) {
        let mut bytes = piece.to_vec();
        while let Some(last) = tail.pop_if(|last| {
            last.bytes.len() <= bytes.len() * 2 && last.bytes.len() + bytes.len() <= MOST_JOINED_BYTES
        }) {
            (bytes, first_ordinal) = ([&last.bytes[..], &bytes].concat(), last.extent.ordinals.start);
        }
        let (extent, frames, postings) = survey(&bytes, first_ordinal, catalog);
        first_ordinal = extent.ordinals.end;
        tail.push(Arc::new(Chunk { extent, frames, postings, bytes }));
    }
}
