//! Pieces of archived files on the local disk, in one nameless file of a fixed size.

use super::Object;
use bytes::Bytes;
use parking_lot::Mutex;
use std::{
    collections::HashMap,
    fs::File,
    io,
    ops::Range,
    os::unix::fs::FileExt,
    path::Path,
    sync::{Arc, OnceLock},
};

/// Large enough that a dense read is not all round trips, and small enough for a scattered one.
const PIECE_BYTES: u64 = 512 << 10;

/// An object's name, and a piece's place in it.
type Key = (Arc<str>, u64);

pub(super) struct Cache {
    file: OnceLock<File>,
    most_slots: usize,
    slots: Mutex<Slots>,
}

#[derive(Default)]
struct Slots {
    by_key: HashMap<Key, usize>,
    slots: Vec<Slot>,
    /// Where the search for a slot to reuse goes on.
    hand: usize,
}

#[derive(Default)]
struct Slot {
    key: Option<Key>,
    /// Whoever reads or writes the slot holds a clone.
    pin: Arc<()>,
    was_read: bool,
}

impl Cache {
    pub fn new(bytes: u64) -> Self {
        Self { file: OnceLock::new(), most_slots: (bytes / PIECE_BYTES) as usize, slots: Mutex::default() }
    }

    pub fn read(
        &self,
        folder: &Path,
        object: &Object,
        mut out: &mut [u8],
        mut offset: u64,
        fetch: impl Fn(Range<u64>) -> io::Result<Bytes>,
    ) -> io::Result<()> {
        if offset + out.len() as u64 > object.bytes {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        while !out.is_empty() {
            let (key, within) = ((object.name.clone(), offset / PIECE_BYTES), offset % PIECE_BYTES);
            let part =
                out.split_off_mut(..out.len().min((PIECE_BYTES - within) as usize)).expect("it is that long");
            if let Some(((slot, _pin), file)) = self.find(&key).zip(self.file.get()) {
                file.read_exact_at(part, slot as u64 * PIECE_BYTES + within)?;
            } else {
                let range = offset - within..object.bytes.min(offset - within + PIECE_BYTES);
                let piece =
                    Some(fetch(range.clone())?).filter(|piece| piece.len() as u64 == range.end - range.start);
                let piece =
                    piece.ok_or_else(|| io::Error::other("the store sent a piece of the wrong size"))?;
                part.copy_from_slice(&piece[within as usize..][..part.len()]);
                // With no room to keep it, the piece is only fetched again.
                let _ = self.keep(folder, key, &piece);
            }
            offset += part.len() as u64;
        }
        Ok(())
    }

    fn find(&self, key: &Key) -> Option<(usize, Arc<()>)> {
        let Slots { by_key, slots, .. } = &mut *self.slots.lock();
        let place = *by_key.get(key)?;
        slots[place].was_read = true;
        Some((place, slots[place].pin.clone()))
    }

    fn keep(&self, folder: &Path, key: Key, piece: &[u8]) -> io::Result<()> {
        let file = match self.file.get() {
            Some(file) => file,
            None => tempfile::tempfile_in(folder).map(|file| self.file.get_or_init(|| file))?,
        };
        let Some((place, _pin)) = self.vacate() else { return Ok(()) };
        file.write_all_at(piece, place as u64 * PIECE_BYTES)?;
        let Slots { by_key, slots, .. } = &mut *self.slots.lock();
        by_key.entry(key).or_insert_with_key(|key| {
            slots[place].key = Some(key.clone());
            place
        });
        Ok(())
    }

    /// A new slot, or else the next that no one has read since the hand last passed it.
    fn vacate(&self) -> Option<(usize, Arc<()>)> {
        let Slots { by_key, slots, hand } = &mut *self.slots.lock();
        if slots.len() < self.most_slots {
            slots.push(Slot::default());
            return Some((slots.len() - 1, slots[slots.len() - 1].pin.clone()));
        }
        for _ in 0..2 * slots.len() {
            *hand = (*hand + 1) % slots.len();
            let slot = &mut slots[*hand];
            if !std::mem::take(&mut slot.was_read) && Arc::strong_count(&slot.pin) == 1 {
                slot.key.take().map(|key| by_key.remove(&key));
                return Some((*hand, slot.pin.clone()));
            }
        }
        None
    }
}
