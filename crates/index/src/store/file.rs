//! What segments and runs have in common: a body, a checksummed table, and a trailer.
//!
//! The trailer is the table's length (u64), its CRC-32 (u32), and eight bytes that name the format.

use crate::archive::{Archive, Object};
use counterfoil_core::{Error, records::take};
use std::{
    fs::File,
    io::{self, BufWriter, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

const TRAILER_BYTES: usize = 20;

/// A file being written. Unless it is finished, it is removed when this is dropped.
pub(super) struct Draft {
    path: Option<PathBuf>,
    out: BufWriter<File>,
}

impl Draft {
    pub fn create(path: &Path) -> io::Result<Self> {
        Ok(Self { out: BufWriter::with_capacity(1 << 20, File::create(path)?), path: Some(path.to_owned()) })
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.out.write_all(bytes)
    }

    /// Adds `table` and the trailer, and makes the file survive a power cut.
    pub fn finish(mut self, table: &[u8], magic: &[u8; 8]) -> io::Result<()> {
        let (length, checksum) = ((table.len() as u64).to_le_bytes(), crc32fast::hash(table).to_le_bytes());
        [table, &length, &checksum, magic].iter().try_for_each(|part| self.out.write_all(part))?;
        self.out.flush()?;
        self.out.get_ref().sync_all()?;
        self.path
            .iter()
            .filter_map(|path| path.parent())
            .try_for_each(|folder| File::open(folder)?.sync_all())?;
        self.path = None;
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        // What cannot be removed now is removed when the index is next opened.
        self.path.iter().for_each(|path| drop(std::fs::remove_file(path)));
    }
}

/// A finished file, here or in the archive.
#[derive(Clone)]
pub(crate) enum Blob {
    Local(Arc<File>),
    /// With the folder that its pieces are cached in.
    Archived(Arc<Archive>, Object, PathBuf),
}

impl Blob {
    pub fn size_bytes(&self) -> io::Result<u64> {
        match self {
            Self::Local(file) => Ok(file.metadata()?.len()),
            Self::Archived(_, object, _) => Ok(object.bytes),
        }
    }

    pub fn read_exact_at(&self, out: &mut [u8], offset: u64) -> io::Result<()> {
        match self {
            Self::Local(file) => file.read_exact_at(out, offset),
            Self::Archived(archive, object, folder) => archive.read(folder, object, out, offset),
        }
    }
}

/// The table of a finished file.
pub(super) fn read_table(file: &Blob, magic: &[u8; 8]) -> io::Result<Vec<u8>> {
    let table_end = file.size_bytes()?.checked_sub(TRAILER_BYTES as u64).ok_or_else(corrupt)?;
    let mut trailer = [0; TRAILER_BYTES];
    file.read_exact_at(&mut trailer, table_end)?;
    let mut rest = &trailer[..];
    let (length, checksum) =
        take(&mut rest).zip(take(&mut rest)).filter(|_| rest == magic).ok_or_else(corrupt)?;
    let table_start = table_end.checked_sub(u64::from_le_bytes(length)).ok_or_else(corrupt)?;
    let mut table = vec![0; (table_end - table_start) as usize];
    file.read_exact_at(&mut table, table_start)?;
    verify(&table, checksum).map(|()| table)
}

pub(super) fn verify(bytes: &[u8], checksum: [u8; 4]) -> io::Result<()> {
    if crc32fast::hash(bytes).to_le_bytes() == checksum { Ok(()) } else { Err(corrupt()) }
}

pub(super) fn corrupt() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "its checksum does not match")
}

/// The error for a failed read of `path`, which holds blocks from `first_height` on.
pub(super) fn unreadable(path: &Path, first_height: u64, error: &io::Error) -> Error {
    use io::ErrorKind::{InvalidData, NotFound, UnexpectedEof};
    let path = path.display();
    if !matches!(error.kind(), InvalidData | NotFound | UnexpectedEof) {
        return Error::Unavailable(format!("cannot read {path}: {error}"));
    }
    Error::Damaged(format!(
        "the index file {path} is damaged ({error}). Restore it from a backup, or have its blocks read again \
         with `counterfoil rewind CHAIN --to {}`",
        first_height.saturating_sub(1)
    ))
}
