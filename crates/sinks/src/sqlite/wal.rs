//! Copying the write-ahead log into the database beside the next commit, rather than before it.

use super::connect;
use rusqlite::OpenFlags;
use std::{path::Path, thread::JoinHandle};

/// The log can start over only after a copy with no commit beside it, so SQLite makes its own every 64 MiB.
/// A power cut may lose the last commits, each whole with its receipt; they are then read again.
pub(super) const SETTINGS: &str =
    "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 2048";
/// A smaller commit is not worth a thread.
const LEAST_BYTES: usize = 256 << 10;

/// A copy in progress, if any. Dropping it waits for its end.
#[derive(Default)]
pub(super) struct WalCopy(Option<JoinHandle<()>>);

impl WalCopy {
    /// Starts one after a commit of `committed_bytes`. If it fails, SQLite's own copy does its work later.
    pub fn start(path: &Path, committed_bytes: usize) -> Self {
        let path = path.to_owned();
        let copy = move || {
            _ = connect(&path, OpenFlags::SQLITE_OPEN_READ_WRITE)
                .and_then(|connection| connection.execute_batch("PRAGMA wal_checkpoint(PASSIVE)"))
        };
        Self((committed_bytes >= LEAST_BYTES).then(|| std::thread::Builder::new().spawn(copy).ok()).flatten())
    }

    pub fn finish(&mut self) {
        self.0.take().map(JoinHandle::join);
    }
}

impl Drop for WalCopy {
    fn drop(&mut self) {
        self.finish();
    }
}
