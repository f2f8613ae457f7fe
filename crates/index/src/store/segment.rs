//! Segments: final blocks in small compressed frames, so that one record costs one small read.
//!
//! A frame is its CRC-32, its length when decompressed (u32) and a zstd frame. A block of the chain that
//! outgrows a frame goes on in the next, under its header again. The file's table lists the frames.

use super::{
    Extent, Frame, blocks,
    file::{Blob, Draft, corrupt, read_table, unreadable, verify},
    frame_range,
};
use crate::archive::{Archive, Object};
use counterfoil_core::{
    Result,
    records::{Records, take},
};
use parking_lot::Mutex;
use std::{
    cell::RefCell,
    collections::HashMap,
    fs::File,
    io,
    path::{Path, PathBuf},
    sync::Arc,
};
use zstd::bulk::{Compressor, Decompressor};

const MAGIC: &[u8; 8] = b"CFSEGMT1";
/// Most of what does not repeat in records is hashes, so higher levels only cost time.
const COMPRESSION_LEVEL: i32 = 1;
/// The tables of this many segments are kept in memory, at about 20 kB each.
const MOST_TABLES_KEPT: usize = 2048;

thread_local! {
    static DECOMPRESSOR: RefCell<Decompressor<'static>> = RefCell::default();
}

/// One sealed file.
#[derive(Clone, Debug)]
pub(crate) struct Segment {
    /// Unique among all files that the index has had.
    pub id: u64,
    pub extent: Extent,
}

impl Segment {
    pub fn file_name(&self) -> String {
        format!("{:012}-{:012}-{}.segment", self.extent.heights.start, self.extent.heights.end - 1, self.id)
    }

    /// Writes the blocks in `bytes`, of which there is at least one, in frames of about `frame_bytes`.
    pub fn write(
        folder: &Path,
        id: u64,
        first_ordinal: u64,
        bytes: &[u8],
        frame_bytes: usize,
    ) -> io::Result<Self> {
        let heights = blocks(bytes).map(|block| block.header.height..block.header.height + 1);
        let heights = heights.reduce(|first, last| first.start..last.end).expect("a block");
        let mut segment = Self { id, extent: Extent { heights, ordinals: first_ordinal..first_ordinal } };
        let (draft, (frame, packed, table)) =
            (Draft::create(&folder.join(segment.file_name()))?, Default::default());
        let compressor = Compressor::new(COMPRESSION_LEVEL)?;
        let mut out = FrameWriter { draft, compressor, frame, packed, table, records: 0, end_offset: 0 };
        for block in blocks(bytes) {
            if out.frame.as_bytes().len() >= frame_bytes {
                out.flush()?;
            }
            out.frame.push_block(&block.header, block.extra);
            for record in block.records() {
                if out.frame.as_bytes().len() >= frame_bytes && out.frame.record_count() > 0 {
                    out.flush()?;
                    out.frame.push_block(&block.header, block.extra);
                }
                out.frame.push_record(record.index, &[record.bytes]);
            }
        }
        out.flush()?;
        segment.extent.ordinals.end += u64::from(out.records);
        out.draft.finish(&out.table, MAGIC).map(|()| segment)
    }
}

struct FrameWriter {
    draft: Draft,
    compressor: Compressor<'static>,
    frame: Records,
    packed: Vec<u8>,
    table: Vec<u8>,
    records: u32,
    end_offset: u32,
}

impl FrameWriter {
    fn flush(&mut self) -> io::Result<()> {
        let (raw, Some(last_height)) = (self.frame.as_bytes(), self.frame.last_height()) else {
            return Ok(());
        };
        self.packed.resize(self.packed.len().max(8 + zstd::zstd_safe::compress_bound(raw.len())), 0);
        let length = 8 + self.compressor.compress_to_buffer(raw, &mut self.packed[8..])?;
        self.packed[4..8].copy_from_slice(&(raw.len() as u32).to_le_bytes());
        let checksum = crc32fast::hash(&self.packed[4..length]);
        self.packed[..4].copy_from_slice(&checksum.to_le_bytes());
        self.draft.write(&self.packed[..length])?;
        self.end_offset += length as u32;
        self.table.extend(last_height.to_le_bytes());
        self.table.extend([self.records, self.end_offset].map(u32::to_le_bytes).as_flattened());
        self.records += self.frame.record_count() as u32;
        self.frame.clear();
        Ok(())
    }
}

/// The folder of segments, and the tables of those read lately.
pub(crate) struct Shelf {
    pub folder: PathBuf,
    tables: Mutex<HashMap<u64, Arc<[Frame]>>>,
    pub archive: Option<Arc<Archive>>,
    /// The segments and runs that the archive has, by their ids.
    objects: Mutex<HashMap<u64, Object>>,
}

impl Shelf {
    pub fn new(folder: PathBuf, archive: Option<Arc<Archive>>, objects: HashMap<u64, Object>) -> Self {
        Self { folder, tables: Mutex::default(), archive, objects: objects.into() }
    }

    pub fn object(&self, id: u64) -> Option<Object> {
        self.objects.lock().get(&id).cloned()
    }

    pub fn note_object(&self, id: u64, object: Object) {
        self.objects.lock().insert(id, object);
    }

    /// The file `id`: at `path` if it is there, or else in the archive.
    pub fn blob(&self, path: &Path, id: u64) -> io::Result<Blob> {
        File::open(path).map(|file| Blob::Local(file.into())).or_else(|error| {
            match (self.archive.clone(), self.object(id)) {
                (Some(archive), Some(object)) => Ok(Blob::Archived(archive, object, self.folder.clone())),
                (None, Some(_)) => {
                    Err(io::Error::other("it is in an archive, which the config no longer names"))
                }
                (_, None) => Err(error),
            }
        })
    }

    pub fn blob_of(&self, segment: &Segment) -> Result<Blob> {
        let path = self.folder.join(segment.file_name());
        self.blob(&path, segment.id).map_err(|error| unreadable(&path, segment.extent.heights.start, &error))
    }

    pub fn is_local(&self, segment: &Segment) -> bool {
        self.folder.join(segment.file_name()).exists()
    }

    pub fn open<'a>(&'a self, segment: &'a Segment) -> Result<OpenSegment<'a>> {
        let kept = self.tables.lock().get(&segment.id).cloned();
        let mut open = OpenSegment { shelf: self, segment, frames: kept.unwrap_or_default(), file: None };
        if open.frames.is_empty() {
            let table = open.with_file(|file| read_table(file, MAGIC))?;
            let frame = |mut entry: &[u8]| {
                let last_height = u64::from_le_bytes(take(&mut entry)?);
                Some(Frame {
                    last_height,
                    records_before: u32::from_le_bytes(take(&mut entry)?),
                    end_offset: u32::from_le_bytes(take(&mut entry)?),
                })
            };
            open.frames = table.chunks(16).filter_map(frame).collect();
            // A whole file in the wrong place is damage too.
            let is_ours =
                open.frames.last().is_some_and(|last| last.last_height + 1 == segment.extent.heights.end);
            open.with_file(|_| if is_ours { Ok(()) } else { Err(corrupt()) })?;
            let mut tables = self.tables.lock();
            if tables.len() >= MOST_TABLES_KEPT {
                tables.retain(|id, _| !(id ^ segment.id).is_multiple_of(7));
            }
            tables.insert(segment.id, open.frames.clone());
        }
        Ok(open)
    }
}

/// A segment being read. Its file is open only for as long as this lives.
pub(crate) struct OpenSegment<'a> {
    shelf: &'a Shelf,
    segment: &'a Segment,
    pub frames: Arc<[Frame]>,
    file: Option<Blob>,
}

/// Room for one frame, reused from frame to frame.
#[derive(Default)]
pub(crate) struct FrameBuffer {
    packed: Vec<u8>,
    raw: Vec<u8>,
}

impl OpenSegment<'_> {
    fn with_file<T>(&mut self, read: impl FnOnce(&Blob) -> io::Result<T>) -> Result<T> {
        let path = || self.shelf.folder.join(self.segment.file_name());
        let file = self.file.take().map_or_else(|| self.shelf.blob(&path(), self.segment.id), Ok);
        file.and_then(|file| read(self.file.insert(file)))
            .map_err(|error| unreadable(&path(), self.segment.extent.heights.start, &error))
    }

    /// The blocks of the frame at `place`, once its checksum has been verified.
    pub fn read<'b>(&mut self, place: usize, buffer: &'b mut FrameBuffer) -> Result<&'b [u8]> {
        let range = frame_range(&self.frames, place);
        let FrameBuffer { packed, raw } = buffer;
        let length = self.with_file(|file| {
            packed.resize(packed.len().max(range.len()), 0);
            file.read_exact_at(&mut packed[..range.len()], range.start as u64)?;
            let mut rest = &packed[..range.len()];
            let checksum = take(&mut rest).ok_or_else(corrupt)?;
            verify(rest, checksum)?;
            let length = u32::from_le_bytes(take(&mut rest).ok_or_else(corrupt)?) as usize;
            raw.resize(raw.len().max(length), 0);
            DECOMPRESSOR
                .with_borrow_mut(|decompressor| decompressor.decompress_to_buffer(rest, &mut raw[..]))
                .map_err(|_| corrupt())
        })?;
        Ok(&raw[..length])
    }
}
