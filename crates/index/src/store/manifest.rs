//! The manifest: a SQLite database that says which files count, and holds the tail and the checkpoint.
//!
//! A file is written and synced before the transaction that names it, and removed after the one that drops
//! it. So a crash can leave only files that nothing names, and opening removes those.

use super::{Extent, Fork};
use crate::archive::Object;
use counterfoil_core::{BlockHash, BlockRef, Checkpoint, Error, Position, Result, records::Block};
use rusqlite::{Connection, ErrorCode, OpenFlags, OptionalExtension, Transaction, types::Type};
use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

pub(crate) const FILE_NAME: &str = "manifest.db";
/// The version of the manifest, and of the files that it names.
const FORMAT: u32 = 1;
const SCHEMA: &str = "
    CREATE TABLE checkpoint (state TEXT NOT NULL, next_file_id INTEGER NOT NULL);
    CREATE TABLE files (id INTEGER PRIMARY KEY, kind TEXT NOT NULL, first_height INTEGER NOT NULL, end_height INTEGER NOT NULL,
                        first_ordinal INTEGER NOT NULL, end_ordinal INTEGER NOT NULL);
    CREATE TABLE objects (id INTEGER PRIMARY KEY, name TEXT NOT NULL, bytes INTEGER NOT NULL);
    CREATE TABLE tail (height INTEGER PRIMARY KEY, block BLOB NOT NULL);
    CREATE TABLE forks (detected_at_us INTEGER PRIMARY KEY, first_height INTEGER NOT NULL, first_hash BLOB NOT NULL,
                        last_height INTEGER NOT NULL, last_index INTEGER NOT NULL);";

pub(crate) struct Manifest {
    path: PathBuf,
    connection: Connection,
}

#[derive(Clone, Copy)]
pub(crate) enum FileKind {
    Segment,
    Run,
}

impl FileKind {
    fn name(self) -> &'static str {
        match self {
            Self::Segment => "segment",
            Self::Run => "run",
        }
    }
}

fn failure(path: &Path, error: &rusqlite::Error) -> Error {
    let text = format!("cannot use the index's manifest {}: {error}", path.display());
    match error.sqlite_error_code() {
        Some(
            ErrorCode::DatabaseBusy
            | ErrorCode::DiskFull
            | ErrorCode::SystemIoFailure
            | ErrorCode::OutOfMemory,
        ) => Error::Unavailable(text),
        _ => Error::Damaged(format!("{text}. Check its permissions, or restore it from a backup")),
    }
}

impl Manifest {
    /// Opens the manifest in `folder`; `None` if the index has not been started.
    pub fn open(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(FILE_NAME);
        if !path.exists() {
            return Ok(None);
        }
        let manifest = Self::connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        match manifest.read(|connection| connection.query_row("PRAGMA user_version", [], |row| row.get(0)))? {
            0 => Ok(None),
            FORMAT => Ok(Some(manifest)),
            later => Err(Error::Refused(format!(
                "the index in {} has format {later}, and this release reads up to {FORMAT}. Upgrade Counterfoil",
                folder.display()
            ))),
        }
    }

    pub fn create(folder: &Path, first: &Checkpoint) -> Result<Self> {
        let mut manifest = Self::connect(
            folder.join(FILE_NAME),
            OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_CREATE,
        )?;
        // With auto_vacuum, the room that a long tail took is given back once it is sealed.
        manifest.read(|connection| {
            connection.execute_batch(
                "PRAGMA page_size = 16384; PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL",
            )
        })?;
        manifest.change(|change| {
            change.0.execute_batch(&format!("{SCHEMA} PRAGMA user_version = {FORMAT}"))?;
            change.0.execute("INSERT INTO checkpoint VALUES (?, 1)", [first.to_json()]).map(drop)
        })?;
        Ok(manifest)
    }

    fn connect(path: PathBuf, flags: OpenFlags) -> Result<Self> {
        // What readers have been shown must survive a power cut, or its orphaning could go unrecorded.
        let settings =
            "PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 8388608; PRAGMA wal_autocheckpoint = 256";
        let connection = Connection::open_with_flags(&path, flags)
            .and_then(|connection| connection.execute_batch(settings).map(|()| connection));
        Ok(Self { connection: connection.map_err(|error| failure(&path, &error))?, path })
    }

    fn read<T>(&self, read: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T> {
        read(&self.connection).map_err(|error| failure(&self.path, &error))
    }

    /// The checkpoint, and the id for the next file.
    pub fn checkpoint(&self) -> Result<(Checkpoint, u64)> {
        let (state, id): (String, i64) = self
            .read(|connection| connection.query_row("SELECT * FROM checkpoint", [], |row| row.try_into()))?;
        Ok((Checkpoint::from_json(&state)?, id as u64))
    }

    /// The files of one kind, in chain order.
    pub fn files(&self, kind: FileKind) -> Result<Vec<(u64, Extent)>> {
        self.read(|connection| {
            let sql = "SELECT id, first_height, end_height, first_ordinal, end_ordinal FROM files WHERE kind = ? ORDER BY first_height";
            let file = |row: &rusqlite::Row<'_>| {
                let number = |column| row.get::<_, i64>(column).map(|number| number as u64);
                Ok((number(0)?, Extent { heights: number(1)?..number(2)?, ordinals: number(3)?..number(4)? }))
            };
            connection.prepare(sql)?.query_map([kind.name()], file)?.collect()
        })
    }

    /// What the archive calls each file that it has.
    pub fn objects(&self) -> Result<HashMap<u64, Object>> {
        self.read(|connection| {
            let object = |row: &rusqlite::Row<'_>| {
                let (id, name, bytes): (i64, String, i64) = row.try_into()?;
                Ok((id as u64, Object { name: name.into(), bytes: bytes as u64 }))
            };
            connection.prepare("SELECT * FROM objects")?.query_map([], object)?.collect()
        })
    }

    /// The tail's blocks, joined. Each is stored with its CRC-32 after it.
    pub fn tail(&self) -> Result<Vec<u8>> {
        self.read(|connection| {
            let (mut query, mut bytes) =
                (connection.prepare("SELECT block FROM tail ORDER BY height")?, Vec::new());
            let mut rows = query.query([])?;
            while let Some(row) = rows.next()? {
                let checked = row
                    .get_ref(0)?
                    .as_blob()?
                    .split_last_chunk()
                    .filter(|(block, checksum)| super::file::verify(block, **checksum).is_ok());
                let damaged = || {
                    rusqlite::Error::FromSqlConversionFailure(0, Type::Blob, super::file::corrupt().into())
                };
                bytes.extend_from_slice(checked.ok_or_else(damaged)?.0);
            }
            Ok(bytes)
        })
    }

    pub fn forks(&self) -> Result<Vec<Fork>> {
        self.read(|connection| {
            let fork = |row: &rusqlite::Row<'_>| {
                let number = |column| row.get::<_, i64>(column).map(|number| number as u64);
                let (first, last) = (
                    BlockRef { height: number(1)?, hash: BlockHash(row.get(2)?) },
                    Position { height: number(3)?, index: number(4)? },
                );
                Ok(Fork { first, last, detected_at_us: number(0)? })
            };
            connection.prepare("SELECT * FROM forks ORDER BY first_height")?.query_map([], fork)?.collect()
        })
    }

    /// The time of the newest fork.
    pub fn newest_fork_us(&self) -> Result<Option<u64>> {
        let sql = "SELECT detected_at_us FROM forks ORDER BY 1 DESC LIMIT 1";
        Ok(self
            .read(|connection| connection.query_row(sql, [], |row| row.get::<_, i64>(0)).optional())?
            .map(|time| time as u64))
    }

    /// Makes all of a change, durably, or none of it.
    pub fn change(&mut self, make: impl FnOnce(&Change<'_>) -> rusqlite::Result<()>) -> Result<()> {
        let made = self
            .connection
            .transaction()
            .map(Change)
            .and_then(|change| make(&change).and_then(|()| change.0.commit()));
        made.map_err(|error| failure(&self.path, &error))
    }
}

pub(crate) struct Change<'a>(Transaction<'a>);

impl Change<'_> {
    pub fn store(&self, checkpoint: &Checkpoint) -> rusqlite::Result<()> {
        self.0.prepare_cached("UPDATE checkpoint SET state = ?")?.execute([checkpoint.to_json()]).map(drop)
    }

    /// Names a file, or changes its extent.
    pub fn put_file(
        &self,
        kind: FileKind,
        id: u64,
        Extent { heights, ordinals }: &Extent,
    ) -> rusqlite::Result<()> {
        let [id, first_height, end_height, first, end] =
            [id, heights.start, heights.end, ordinals.start, ordinals.end].map(|number| number as i64);
        self.0.execute(
            "REPLACE INTO files VALUES (?, ?, ?, ?, ?, ?)",
            (id, kind.name(), first_height, end_height, first, end),
        )?;
        self.0.execute("UPDATE checkpoint SET next_file_id = max(next_file_id, ? + 1)", [id]).map(drop)
    }

    pub fn drop_file(&self, id: u64) -> rusqlite::Result<()> {
        self.0
            .execute_batch(&format!("DELETE FROM files WHERE id = {id}; DELETE FROM objects WHERE id = {id}"))
    }

    /// Does nothing if the file has been dropped meanwhile.
    pub fn put_object(&self, id: u64, Object { name, bytes }: &Object) -> rusqlite::Result<()> {
        let sql = "REPLACE INTO objects SELECT id, ?, ? FROM files WHERE id = ?";
        self.0.prepare_cached(sql)?.execute((&**name, *bytes as i64, id as i64)).map(drop)
    }

    pub fn add_to_tail(&self, mut bytes: &[u8]) -> rusqlite::Result<()> {
        let mut insert = self.0.prepare_cached("INSERT INTO tail VALUES (?, ?)")?;
        while let (whole, Some(block)) = (bytes, Block::split_off(&mut bytes)) {
            let stored = &whole[..whole.len() - bytes.len()];
            insert.execute((
                block.header.height as i64,
                [stored, &crc32fast::hash(stored).to_le_bytes()].concat(),
            ))?;
        }
        Ok(())
    }

    /// Removes the tail's blocks whose height stands in `relation`, such as `<`, to `height`.
    pub fn cut_tail(&self, relation: &str, height: u64) -> rusqlite::Result<()> {
        self.0.execute(&format!("DELETE FROM tail WHERE height {relation} ?"), [height as i64]).map(drop)
    }

    pub fn add_fork(&self, Fork { first, last, detected_at_us }: &Fork) -> rusqlite::Result<()> {
        let [time, first_height, last_height, last_index] =
            [*detected_at_us, first.height, last.height, last.index].map(|number| number as i64);
        self.0
            .execute(
                "INSERT INTO forks VALUES (?, ?, ?, ?, ?)",
                (time, first_height, first.hash.0, last_height, last_index),
            )
            .map(drop)
    }
}
