//! Raw events of any chain, block by block, in one flat buffer.
//!
//! The buffer's layout is the same in memory, on the wire and on disk, so records pass between them by
//! copying. For each block, little-endian:
//!
//! ```text
//! height u64, timestamp u64, hash [32], parent hash [32] (zeros if unknown),
//! extra length u32, records length u32, extra, records
//! ```
//!
//! and for each record: its index in the block (LEB128), its length (LEB128), its bytes. What a record's
//! bytes and a block's extra bytes mean is up to its chain.

use crate::{Batch, BlockHash, BlockRef, Position, Tally};

const HEADER_BYTES: usize = 88;

/// What is known of a block, besides its records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// Its height, below 2^63.
    pub height: u64,
    /// Its hash.
    pub hash: BlockHash,
    /// Its parent's hash, where the source told it.
    pub parent_hash: Option<BlockHash>,
    /// Seconds since 1970.
    pub timestamp: u64,
}

impl Header {
    /// The block that this describes.
    pub fn id(&self) -> BlockRef {
        BlockRef { height: self.height, hash: self.hash }
    }

    fn write(&self, out: &mut [u8]) {
        out[..8].copy_from_slice(&self.height.to_le_bytes());
        out[8..16].copy_from_slice(&self.timestamp.to_le_bytes());
        out[16..48].copy_from_slice(&self.hash.0);
        out[48..80].copy_from_slice(&self.parent_hash.unwrap_or_default().0);
    }
}

/// One block's header and records.
#[derive(Clone, Copy, Debug)]
pub struct Block<'a> {
    /// The header.
    pub header: Header,
    /// Further facts about the block, in its chain's own form.
    pub extra: &'a [u8],
    records: &'a [u8],
}

impl<'a> Block<'a> {
    /// Splits the first block off `bytes`; `None` if they do not start with a whole one.
    pub fn split_off(bytes: &mut &'a [u8]) -> Option<Self> {
        let (height, timestamp) = (u64::from_le_bytes(take(bytes)?), u64::from_le_bytes(take(bytes)?));
        let (hash, parent_hash) = (BlockHash(take(bytes)?), BlockHash(take(bytes)?));
        let (extra_bytes, record_bytes) =
            (u32::from_le_bytes(take(bytes)?), u32::from_le_bytes(take(bytes)?));
        let parent_hash = Some(parent_hash).filter(|hash| *hash != BlockHash::default());
        Some(Self {
            header: Header { height, hash, parent_hash, timestamp },
            extra: bytes.split_off(..extra_bytes as usize)?,
            records: bytes.split_off(..record_bytes as usize)?,
        })
    }

    /// The records, in order.
    pub fn records(&self) -> impl Iterator<Item = Record<'a>> + use<'a> {
        let mut rest = self.records;
        std::iter::from_fn(move || Record::split_off(&mut rest))
    }

    /// Whether `other` has just the same records.
    pub fn has_records_of(&self, other: &Self) -> bool {
        self.records == other.records
    }

    /// Whether the block has any records.
    pub fn has_records(&self) -> bool {
        !self.records.is_empty()
    }
}

/// One raw event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record<'a> {
    /// Its place in its block, below 2^63.
    pub index: u64,
    /// The event, in its chain's own form.
    pub bytes: &'a [u8],
}

impl<'a> Record<'a> {
    #[inline]
    fn split_off(bytes: &mut &'a [u8]) -> Option<Self> {
        let (index, length) = (take_varint(bytes)?, take_varint(bytes)?);
        Some(Self { index, bytes: bytes.split_off(..usize::try_from(length).ok()?)? })
    }
}

/// Blocks in ascending order, each with its records in ascending order. A block may have none.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Records {
    bytes: Vec<u8>,
    slots: Vec<Slot>,
}

/// Where a block lies in the buffer, and the tally through its end.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Slot {
    height: u64,
    offset: usize,
    records_offset: usize,
    through: Tally,
}

impl Records {
    /// Reads a buffer from outside. `None` unless it is whole blocks, in order.
    pub fn from_bytes(bytes: Vec<u8>) -> Option<Self> {
        let (mut rest, mut slots, mut through) = (bytes.as_slice(), Vec::<Slot>::new(), Tally::default());
        while !rest.is_empty() {
            let offset = bytes.len() - rest.len();
            let Block { header: Header { height, .. }, extra, mut records } = Block::split_off(&mut rest)?;
            if height > i64::MAX as u64 || slots.last().is_some_and(|last| last.height >= height) {
                return None;
            }
            while !records.is_empty() {
                let position = Some(Position { height, index: Record::split_off(&mut records)?.index });
                if position <= through.last {
                    return None;
                }
                (through.last, through.events) = (position, through.events + 1);
            }
            slots.push(Slot { height, offset, records_offset: offset + HEADER_BYTES + extra.len(), through });
        }
        Some(Self { bytes, slots })
    }

    /// The buffer.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Makes room for about `bytes` more.
    pub fn reserve(&mut self, bytes: usize) {
        self.bytes.reserve(bytes);
    }

    /// The blocks, in order.
    pub fn blocks(&self) -> impl DoubleEndedIterator<Item = Block<'_>> + ExactSizeIterator {
        let block = |slot: &Slot| Block::split_off(&mut &self.bytes[slot.offset..]).expect("a whole block");
        self.slots.iter().map(block)
    }

    /// How many records there are.
    pub fn record_count(&self) -> usize {
        self.slots.last().map_or(0, |slot| slot.through.events as usize)
    }

    /// The height of the last block.
    pub fn last_height(&self) -> Option<u64> {
        self.slots.last().map(|slot| slot.height)
    }

    /// Begins a block above the last one.
    pub fn push_block(&mut self, header: &Header, extra: &[u8]) {
        assert!(self.last_height() < Some(header.height), "blocks must ascend");
        let offset = self.bytes.len();
        self.bytes.resize(offset + HEADER_BYTES, 0);
        header.write(&mut self.bytes[offset..]);
        self.bytes[offset + 80..offset + 84].copy_from_slice(&(extra.len() as u32).to_le_bytes());
        self.bytes.extend_from_slice(extra);
        let through = self.slots.last().map(|slot| slot.through).unwrap_or_default();
        self.slots.push(Slot { height: header.height, offset, records_offset: self.bytes.len(), through });
    }

    /// Begins `block`, with none of its records, unless it is the last one already.
    #[inline]
    pub fn continue_block(&mut self, block: &Block<'_>) {
        if self.last_height() != Some(block.header.height) {
            self.push_block(&block.header, block.extra);
        }
    }

    /// Begins `block`, unless it is the last one already, and adds those of its records that `is_wanted` picks.
    pub fn copy_block(&mut self, block: &Block<'_>, is_wanted: impl Fn(Record<'_>) -> bool) {
        self.continue_block(block);
        for record in block.records().filter(|record| is_wanted(*record)) {
            self.push_record(record.index, &[record.bytes]);
        }
    }

    /// Counts in its tallies, as rejects too, the records that `is_reject` picks. Nothing may be added after.
    pub fn count_rejects(&mut self, is_reject: impl Fn(Record<'_>) -> bool) {
        let counts: Vec<_> = self
            .blocks()
            .map(|block| block.records().filter(|record| is_reject(*record)).count() as u64)
            .collect();
        let mut rejects = 0;
        for (slot, count) in self.slots.iter_mut().zip(counts) {
            rejects += count;
            slot.through.rejects = rejects;
        }
    }

    /// Removes the blocks from `height` on.
    pub fn truncate(&mut self, height: u64) {
        let kept = self.slots.partition_point(|slot| slot.height < height);
        self.bytes.truncate(self.slots.get(kept).map_or(usize::MAX, |slot| slot.offset));
        self.slots.truncate(kept);
    }

    /// Removes every block, and keeps the room.
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.slots.clear();
    }

    /// Adds to the last block a record whose bytes are `parts`, joined. Its index must be above the
    /// last record's.
    #[inline]
    pub fn push_record(&mut self, index: u64, parts: &[&[u8]]) {
        put_varint(&mut self.bytes, index);
        put_varint(&mut self.bytes, parts.iter().map(|part| part.len() as u64).sum());
        parts.iter().for_each(|part| self.bytes.extend_from_slice(part));
        let slot = self.slots.last_mut().expect("a record belongs to a block");
        let position = Some(Position { height: slot.height, index });
        assert!(slot.through.last < position, "records must ascend");
        (slot.through.last, slot.through.events) = (position, slot.through.events + 1);
        let record_bytes =
            u32::try_from(self.bytes.len() - slot.records_offset).expect("a block is under 4 GiB");
        self.bytes[slot.offset + 84..slot.offset + 88].copy_from_slice(&record_bytes.to_le_bytes());
    }

    /// Replaces the header of the block at that header's height. Returns the old one, if there is such a
    /// block.
    pub fn replace_header(&mut self, header: &Header) -> Option<Header> {
        let offset =
            self.slots[self.slots.binary_search_by_key(&header.height, |slot| slot.height).ok()?].offset;
        let old = Block::split_off(&mut &self.bytes[offset..])?.header;
        header.write(&mut self.bytes[offset..]);
        Some(old)
    }
}

impl Batch for Records {
    fn newest_time(&self) -> Option<u64> {
        self.blocks().map(|block| block.header.timestamp).rfind(|seconds| *seconds > 0)
    }

    fn tally(&self, height: u64) -> Tally {
        let slots = &self.slots[..self.slots.partition_point(|slot| slot.height <= height)];
        slots.last().map(|slot| slot.through).unwrap_or_default()
    }

    fn size_bytes(&self) -> usize {
        self.bytes.len() + size_of_val(self.slots.as_slice())
    }

    fn append(&mut self, later: Self) {
        let Some(last) = self.slots.last().copied() else { return *self = later };
        let shift = self.bytes.len();
        self.bytes.extend_from_slice(&later.bytes);
        self.slots.extend(later.slots.iter().map(|slot| Slot {
            height: slot.height,
            offset: slot.offset + shift,
            records_offset: slot.records_offset + shift,
            through: last.through.plus(slot.through),
        }));
    }
}

/// Splits `N` bytes off the front of `bytes`.
#[inline]
pub fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (taken, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*taken)
}

/// Splits a LEB128 number below 2^63 off the front of `bytes`.
#[inline]
pub fn take_varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..63).step_by(7) {
        let [byte] = take(bytes)?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

/// Appends `value` as LEB128.
#[inline]
pub fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}
