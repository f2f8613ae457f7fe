//! The directory from terms to ordinals, as a few sorted runs that together cover all sealed history.
//!
//! Each new segment brings a run, and runs of like size are merged, so a look-up costs a few page reads at
//! any age of cursor. A run is pages of postings sorted by term and then ordinal. A page is its CRC-32 and
//! then groups, all LEB128: the term (less the one before), the length of its ordinals in bytes, and the
//! ordinals (each less the one before, or the run's first). The file's table has each page's first posting.

use super::{
    Extent,
    file::{Blob, Draft, corrupt, read_table, unreadable, verify},
    segment::Shelf,
};
use counterfoil_core::{
    Error, Result,
    records::{put_varint, take, take_varint},
};
use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

const MAGIC: &[u8; 8] = b"CFDIREC1";
const PAGE_BYTES: usize = 2048;
/// A posting that begins a group, with the group's own numbers, is never longer than this.
const LONGEST_POSTING_BYTES: usize = 24;
/// This many runs of like size are merged into one.
const MERGED_AT_ONCE: usize = 4;
/// A merge is written on the local disk first, so an archive's runs grow no larger than about a gigabyte.
const MOST_ARCHIVED_RECORDS: u64 = 64 << 20;

/// A term's key and an ordinal.
pub(crate) type Posting = (u64, u64);

/// One sorted file.
pub(crate) struct Run {
    pub id: u64,
    /// A rewind lowers the end of this, and the postings past it no longer count.
    pub extent: Extent,
    path: PathBuf,
    /// Open for the run's whole life, so that a reader outlives the merge that removes it.
    file: io::Result<Blob>,
    first_postings: OnceLock<Vec<Posting>>,
}

impl Run {
    pub fn file_name(id: u64) -> String {
        format!("{id}.run")
    }

    /// A missing or damaged file fails the reads that need it, and no others.
    pub fn open(folder: &Path, id: u64, extent: Extent, shelf: &Shelf) -> Self {
        let path = folder.join(Self::file_name(id));
        Self { id, extent, file: shelf.blob(&path, id), path, first_postings: OnceLock::new() }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_local(&self) -> bool {
        matches!(self.file, Ok(Blob::Local(_)))
    }

    pub fn blob(&self) -> Result<Blob> {
        self.reading(|file| Ok(file.clone()))
    }

    /// Writes `postings`, which are sorted, as the run `id`.
    pub fn write(
        folder: &Path,
        id: u64,
        extent: Extent,
        postings: impl IntoIterator<Item = Posting>,
    ) -> io::Result<Self> {
        let mut out = RunWriter::create(folder, id, extent)?;
        postings.into_iter().try_for_each(|posting| out.push(posting))?;
        out.finish(folder, id)
    }

    /// Merges `runs`, which are consecutive, as the run `id`. Gives `None` once `cancelled` is set.
    pub fn merge(folder: &Path, id: u64, runs: &[Arc<Self>], cancelled: &AtomicBool) -> Result<Option<Self>> {
        let failed = |error| Error::Unavailable(format!("cannot write in {}: {error}", folder.display()));
        let (first, last) = (&runs[0].extent, &runs[runs.len() - 1].extent);
        let extent = Extent {
            heights: first.heights.start..last.heights.end,
            ordinals: first.ordinals.start..last.ordinals.end,
        };
        let mut out = RunWriter::create(folder, id, extent).map_err(failed)?;
        let mut scans: Vec<_> = runs.iter().map(|run| Scan::new(run)).collect::<Result<_>>()?;
        // The runs' ordinals do not overlap, so each term's postings are simply joined in the runs' order.
        while let Some(key) = scans.iter().filter_map(Scan::key).min() {
            if cancelled.load(Relaxed) {
                return Ok(None);
            }
            for scan in &mut scans {
                while scan.key() == Some(key) {
                    out.push(scan.take()?).map_err(failed)?;
                }
            }
        }
        out.finish(folder, id).map(Some).map_err(failed)
    }

    /// Some consecutive runs that are due to be merged.
    pub fn due_for_merge<'a>(runs: &'a [Arc<Self>], shelf: &Shelf) -> Option<&'a [Arc<Self>]> {
        let size = |run: &Arc<Self>| run.extent.ordinals.end - run.extent.ordinals.start;
        let is_affordable = |runs: &[Arc<Self>]| match &shelf.archive {
            Some(archive) if archive.is_replica => runs.iter().all(|run| run.is_local()),
            Some(_) => runs.iter().map(size).sum::<u64>() <= MOST_ARCHIVED_RECORDS,
            None => true,
        };
        runs.windows(MERGED_AT_ONCE)
            .find(|runs| size(&runs[0]) <= runs[1..].iter().map(size).sum() && is_affordable(runs))
    }

    fn reading<T>(&self, read: impl FnOnce(&Blob) -> io::Result<T>) -> Result<T> {
        let failed = |error: &io::Error| unreadable(&self.path, self.extent.heights.start, error);
        read(self.file.as_ref().map_err(failed)?).map_err(|error| failed(&error))
    }

    fn first_postings(&self) -> Result<&[Posting]> {
        if let Some(postings) = self.first_postings.get() {
            return Ok(postings);
        }
        let table = self.reading(|file| read_table(file, MAGIC))?;
        let numbers: Vec<_> = table.as_chunks().0.iter().map(|number| u64::from_le_bytes(*number)).collect();
        Ok(self
            .first_postings
            .get_or_init(|| numbers.as_chunks().0.iter().map(|&[key, ordinal]| (key, ordinal)).collect()))
    }

    /// Calls `each` with the key and the encoded ordinals of each group in `page`, until it returns false.
    fn groups(&self, page: usize, mut each: impl FnMut(u64, &[u8]) -> bool) -> Result<()> {
        let (mut key, mut bytes) = (self.first_postings()?[page].0, [0; PAGE_BYTES]);
        self.reading(|file| {
            file.read_exact_at(&mut bytes, (page * PAGE_BYTES) as u64)?;
            let mut rest = &bytes[..];
            let checksum = take(&mut rest).ok_or_else(corrupt)?;
            verify(rest, checksum)?;
            while let Some((step, length @ 1..)) = take_varint(&mut rest).zip(take_varint(&mut rest)) {
                key += step;
                if !each(key, rest.split_off(..length as usize).ok_or_else(corrupt)?) {
                    break;
                }
            }
            Ok(())
        })
    }

    fn ordinals<'a>(&self, mut encoded: &'a [u8]) -> impl Iterator<Item = u64> + use<'a> {
        let (mut ordinal, end) = (self.extent.ordinals.start, self.extent.ordinals.end);
        let next = move || {
            ordinal += take_varint(&mut encoded)?;
            (ordinal < end).then_some(ordinal)
        };
        std::iter::from_fn(next)
    }

    /// Replaces `ordinals` with the next stretch of `key`'s, beginning at or before the first that is at
    /// least `from`. It is left with none at or after `from` only if there are none.
    pub fn look_up(&self, key: u64, from: u64, ordinals: &mut Vec<u64>) -> Result<()> {
        ordinals.clear();
        let pages = self.first_postings()?;
        let after = pages.partition_point(|first| *first <= (key, from));
        if let Some(page) = after.checked_sub(1) {
            self.groups(page, |found, encoded| {
                if found == key {
                    ordinals.extend(self.ordinals(encoded));
                }
                found < key
            })?;
        }
        ordinals.extend(
            pages
                .get(after)
                .filter(|(next, ordinal)| *next == key && *ordinal < self.extent.ordinals.end)
                .map(|next| next.1),
        );
        Ok(())
    }
}

/// All of a run's postings, in order.
struct Scan<'a> {
    run: &'a Run,
    next_page: usize,
    postings: Vec<Posting>,
    place: usize,
}

impl<'a> Scan<'a> {
    fn new(run: &'a Run) -> Result<Self> {
        let mut scan = Self { run, next_page: 0, postings: Vec::new(), place: 0 };
        scan.refill().map(|()| scan)
    }

    #[inline]
    fn key(&self) -> Option<u64> {
        self.postings.get(self.place).map(|(key, _)| *key)
    }

    #[inline]
    fn take(&mut self) -> Result<Posting> {
        let posting = self.postings[self.place];
        self.place += 1;
        if self.place == self.postings.len() {
            self.refill()?;
        }
        Ok(posting)
    }

    fn refill(&mut self) -> Result<()> {
        let Self { run, next_page, postings, place } = self;
        postings.clear();
        *place = 0;
        while postings.is_empty() && *next_page < run.first_postings()?.len() {
            run.groups(*next_page, |key, encoded| {
                postings.extend(run.ordinals(encoded).map(|ordinal| (key, ordinal)));
                true
            })?;
            *next_page += 1;
        }
        Ok(())
    }
}

struct RunWriter {
    draft: Draft,
    extent: Extent,
    table: Vec<u8>,
    /// The finished groups of the page in hand, and the key of the last.
    page: Vec<u8>,
    page_key: u64,
    /// The ordinals of the group in hand, and its last posting.
    group: Vec<u8>,
    last: Posting,
}

impl RunWriter {
    fn create(folder: &Path, id: u64, extent: Extent) -> io::Result<Self> {
        let (draft, (table, page, page_key, group, last)) =
            (Draft::create(&folder.join(Run::file_name(id)))?, Default::default());
        Ok(Self { draft, extent, table, page, page_key, group, last })
    }

    #[inline]
    fn push(&mut self, (key, ordinal): Posting) -> io::Result<()> {
        if key != self.last.0 {
            self.close_group();
        }
        if 4 + self.page.len() + self.group.len() + LONGEST_POSTING_BYTES > PAGE_BYTES {
            self.close_page()?;
        }
        if self.page.is_empty() && self.group.is_empty() {
            self.table.extend([key, ordinal].map(u64::to_le_bytes).as_flattened());
            self.page_key = key;
        }
        let before = if self.group.is_empty() { self.extent.ordinals.start } else { self.last.1 };
        put_varint(&mut self.group, ordinal - before);
        self.last = (key, ordinal);
        Ok(())
    }

    #[inline]
    fn close_group(&mut self) {
        if !self.group.is_empty() {
            put_varint(&mut self.page, self.last.0 - self.page_key);
            put_varint(&mut self.page, self.group.len() as u64);
            self.page.append(&mut self.group);
            self.page_key = self.last.0;
        }
    }

    fn close_page(&mut self) -> io::Result<()> {
        self.close_group();
        if !self.page.is_empty() {
            self.page.resize(PAGE_BYTES - 4, 0);
            self.draft.write(&crc32fast::hash(&self.page).to_le_bytes())?;
            self.draft.write(&self.page)?;
            self.page.clear();
        }
        Ok(())
    }

    fn finish(mut self, folder: &Path, id: u64) -> io::Result<Run> {
        self.close_page()?;
        self.draft.finish(&self.table, MAGIC)?;
        let path = folder.join(Run::file_name(id));
        let file = Ok(Blob::Local(File::open(&path)?.into()));
        Ok(Run { id, extent: self.extent, path, file, first_postings: OnceLock::new() })
    }
}
