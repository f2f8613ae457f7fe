//! Making a write fail partway, as a crash would.

use crate::fate::Fate;
use counterfoil_core::Error;
use rusqlite::Connection;
use std::{fs, path::PathBuf};

const TRIPPED: &str = "the tripwire was reached";

/// The places in a sink's files at which a write can be cut short.
pub enum CrashPoints {
    /// A SQLite file, and changes to it such as `INSERT ON swaps`.
    Changes(PathBuf, Vec<String>),
    /// The folders of tables.
    Folders(Vec<PathBuf>),
}

/// Fails the write that reaches it, until it is dropped.
pub enum Tripwire {
    Trigger(Connection),
    /// A folder that has been put aside, with a file in its place.
    Obstacle(PathBuf),
}

impl CrashPoints {
    /// A tripwire at one of them; `None` if its table is not there yet.
    pub fn arm(&self, fate: &Fate) -> Option<Tripwire> {
        match self {
            Self::Changes(database, changes) => {
                let (database, change) =
                    (Connection::open(database).expect("a database"), fate.pick(changes));
                let sql = format!(
                    "CREATE TRIGGER tripwire BEFORE {change} BEGIN SELECT RAISE(ABORT, '{TRIPPED}'); END"
                );
                database.execute_batch(&sql).ok().map(|()| Tripwire::Trigger(database))
            }
            Self::Folders(folders) => {
                let folder = fate.pick(folders);
                fs::rename(&folder, folder.with_extension("aside")).ok()?;
                fs::write(&folder, "").expect("a file");
                Some(Tripwire::Obstacle(folder))
            }
        }
    }
}

impl Tripwire {
    /// Whether `error` is its doing. Any other must not pass for a crash.
    pub fn caused(&self, error: &Error) -> bool {
        match self {
            Self::Trigger(_) => error.to_string().contains(TRIPPED),
            Self::Obstacle(folder) => error.to_string().contains(&folder.display().to_string()),
        }
    }
}

impl Drop for Tripwire {
    fn drop(&mut self) {
        match self {
            Self::Trigger(database) => {
                database.execute_batch("DROP TRIGGER tripwire").expect("the database is idle")
            }
            Self::Obstacle(folder) => fs::remove_file(&folder)
                .and_then(|()| fs::rename(folder.with_extension("aside"), &folder))
                .expect("the folder is as it was left"),
        }
    }
}
