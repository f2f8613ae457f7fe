//! SQLite: one transaction for each commit, and a file lock for each pipeline.

mod handler;
mod tables;
mod wal;

pub use handler::Handler;
pub use rusqlite::{self, Transaction};

use crate::{
    TableSink, Tables,
    shared::{CHECKPOINTS, Ownership, Positioned, declared_tables, quoted, select_sql},
};
use counterfoil_core::{
    Batch, Checkpoint, Error, OwnedTable, Result, Sink, SinkProfile, Tally, async_trait,
    local::{Worker, lock_writer},
    table::{ColumnType, Fingerprint, Fingerprinter, REJECTS_TABLE, Schema},
};
use parking_lot::Mutex;
use rusqlite::{
    Connection, ErrorCode, OpenFlags, OptionalExtension, TransactionBehavior, config::DbConfig,
    types::ValueRef,
};
use std::{
    collections::BTreeMap,
    fs::File,
    ops::RangeInclusive,
    path::{Path, PathBuf},
    sync::{Arc, Weak},
    time::Duration,
};

/// How long to wait for another program's write before reporting the database as busy.
const BUSY_TIMEOUT: Duration = Duration::from_secs(3);

/// What fills a SQLite database: [`Tables`] or a [`Handler`].
pub trait Writer: Send + 'static {
    /// What it writes.
    type Batch: Batch;

    /// The tables that it owns, each with its schema unless a handler keeps it.
    #[doc(hidden)]
    fn tables(&self) -> Vec<(OwnedTable, Option<Arc<Schema>>)>;
    /// Creates what is missing, at each start.
    #[doc(hidden)]
    fn prepare(&mut self, tx: &Transaction<'_>) -> Outcome<()>;
    #[doc(hidden)]
    fn write(&mut self, tx: &Transaction<'_>, batch: Self::Batch, checkpoint: &Checkpoint) -> Outcome<()>;
    /// Undoes what is not a row with a height.
    #[doc(hidden)]
    fn undo(&mut self, tx: &Transaction<'_>, checkpoint: &Checkpoint) -> Outcome<()>;
}

/// A result whose error is SQLite's or our own.
type Outcome<T> = std::result::Result<T, Fault>;

#[doc(hidden)]
pub enum Fault {
    Sqlite(rusqlite::Error),
    Ours(Error),
}

impl From<rusqlite::Error> for Fault {
    fn from(error: rusqlite::Error) -> Self {
        Self::Sqlite(error)
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Ours(error)
    }
}

/// Whether SQLite may do better later: the database is busy, or the disk full or failing.
fn is_transient(error: &rusqlite::Error) -> bool {
    use ErrorCode::{
        DatabaseBusy, DatabaseLocked, DiskFull, FileLockingProtocolFailed, OutOfMemory, SystemIoFailure,
    };
    matches!(
        error.sqlite_error_code(),
        Some(
            DatabaseBusy
                | DatabaseLocked
                | DiskFull
                | FileLockingProtocolFailed
                | OutOfMemory
                | SystemIoFailure
        )
    )
}

/// A SQLite database as a sink. Several pipelines may share one file, and others may read it meanwhile.
pub struct Sqlite<W = Tables> {
    path: PathBuf,
    tables: Vec<OwnedTable>,
    state: Worker<State<W>>,
}

struct State<W> {
    writer: W,
    wal_copy: wal::WalCopy,
    /// Open only while this is the pipeline's writer.
    connection: Option<Connection>,
    lock: Option<File>,
    turn: Arc<Mutex<()>>,
}

impl<W> State<W> {
    fn take_lock(&mut self, path: &Path, pipeline: &str) -> Result<()> {
        if self.lock.is_none() {
            // Two names for one file must lead to one lock.
            let mut path = path.canonicalize().unwrap_or_else(|_| path.to_owned()).into_os_string();
            path.push(format!("-{pipeline}.lock"));
            self.lock = Some(lock_writer(path.as_ref(), pipeline)?);
        }
        Ok(())
    }
}

impl<W: Writer> Sqlite<W> {
    /// A sink in the file at `path`, which is created when first needed.
    pub fn new(path: impl AsRef<Path>, writer: W) -> Self {
        let tables = writer.tables().into_iter().map(|(owned, _)| owned).collect();
        let state = State {
            writer,
            wal_copy: Default::default(),
            connection: None,
            lock: None,
            turn: turn_at(path.as_ref()),
        };
        Self { path: path.as_ref().to_owned(), tables, state: Worker::new(state) }
    }

    /// Runs `work` off the runtime's threads, and sorts its error.
    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut State<W>, &Path) -> Outcome<T> + Send + 'static,
    ) -> Result<T> {
        let path = self.path.clone();
        self.state
            .run(move |state| {
                let turn = state.turn.clone();
                let turn = turn.lock();
                let outcome = work(state, &path);
                parking_lot::MutexGuard::unlock_fair(turn);
                outcome.map_err(|fault| match fault {
                    Fault::Ours(error) => error,
                    Fault::Sqlite(error) => {
                        let text = format!("SQLite cannot use {}: {error}", path.display());
                        if is_transient(&error) { Error::Unavailable(text) } else { Error::Refused(text) }
                    }
                })
            })
            .await
    }
}

/// Pipelines of one process take fair turns at a file, which SQLite's own waiting does not give them.
fn turn_at(path: &Path) -> Arc<Mutex<()>> {
    static TURNS: Mutex<BTreeMap<PathBuf, Weak<Mutex<()>>>> = Mutex::new(BTreeMap::new());
    let mut turns = TURNS.lock();
    turns.retain(|_, turn| turn.strong_count() > 0);
    let turn = turns.get(path).and_then(Weak::upgrade).unwrap_or_default();
    turns.insert(path.to_owned(), Arc::downgrade(&turn));
    turn
}

fn connect(path: &Path, flags: OpenFlags) -> rusqlite::Result<Connection> {
    let connection = Connection::open_with_flags(path, flags | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    Ok(connection)
}

fn checkpoints(connection: &Connection, only: Option<&str>) -> Outcome<Vec<Checkpoint>> {
    if !connection.table_exists(None, CHECKPOINTS)? {
        return Ok(Vec::new());
    }
    let mut query = connection
        .prepare(&format!("SELECT state FROM {CHECKPOINTS} WHERE pipeline = coalesce(?, pipeline)"))?;
    let states = query.query_map([only], |row| row.get::<_, String>(0))?;
    states.map(|state| Ok(Checkpoint::from_json(&state?)?)).collect()
}

/// Runs `work` and stores `checkpoint` in one transaction, if no other writer has been here.
fn advance(
    connection: &mut Connection,
    checkpoint: &Checkpoint,
    work: impl FnOnce(&Transaction<'_>) -> Outcome<()>,
) -> Outcome<()> {
    let tx = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let sql = format!(
        "UPDATE {CHECKPOINTS} SET sequence = ?1, receipt = ?2, state = ?3 WHERE pipeline = ?4 AND sequence = ?1 - 1"
    );
    let receipt = checkpoint.receipt().map(|receipt| receipt.to_string());
    let values = (checkpoint.sequence as i64, receipt, checkpoint.to_json(), &checkpoint.pipeline);
    if tx.prepare_cached(&sql)?.execute(values)? != 1 {
        return Err(Error::stale_writer(&checkpoint.pipeline).into());
    }
    work(&tx)?;
    Ok(tx.commit()?)
}

#[async_trait]
impl<W: Writer> Sink for Sqlite<W> {
    type Batch = W::Batch;

    async fn load(&mut self, pipeline: &str) -> Result<Option<Checkpoint>> {
        let pipeline = pipeline.to_owned();
        self.run(move |state, path| {
            let mut found = match &state.connection {
                Some(connection) => checkpoints(connection, Some(&pipeline))?,
                // Not read-only, since only a writer may roll back the journal of a crashed first start.
                None if path.exists() => {
                    checkpoints(&connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?, Some(&pipeline))?
                }
                None => Vec::new(),
            };
            Ok(found.pop())
        })
        .await
    }

    async fn claim(&mut self, first: &Checkpoint) -> Result<()> {
        let first = first.clone();
        self.run(move |state, path| {
            state.take_lock(path, &first.pipeline)?;
            state.connection = None;
            let mut connection =
                connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_CREATE)?;
            // With recursive triggers, the rows that a REPLACE deletes are recorded for undo too.
            connection.execute_batch("PRAGMA page_size = 32768; PRAGMA recursive_triggers = ON")?;
            connection.set_prepared_statement_cache_capacity(256);
            let tx = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let ownership = Ownership { pipeline: &first.pipeline, checkpoints: checkpoints(&tx, None)? };
            for (table, schema) in state.writer.tables() {
                ownership.check(
                    &table.name,
                    tables::find(&tx, &table.name)?.as_ref(),
                    schema.as_deref().map(tables::shape),
                )?;
            }
            tx.execute_batch(&format!(
                "CREATE TABLE IF NOT EXISTS {CHECKPOINTS} \
                 (pipeline TEXT PRIMARY KEY, sequence INTEGER NOT NULL, receipt TEXT, state TEXT NOT NULL)"
            ))?;
            tables::create(&tx, &REJECTS_TABLE)?;
            state.writer.prepare(&tx)?;
            let sql = format!("INSERT OR IGNORE INTO {CHECKPOINTS} VALUES (?, ?, NULL, ?)");
            tx.execute(&sql, (&first.pipeline, first.sequence as i64, first.to_json()))?;
            tx.commit()?;
            connection.execute_batch(wal::SETTINGS)?;
            state.connection = Some(connection);
            Ok(())
        })
        .await
    }

    async fn commit(&mut self, batch: W::Batch, checkpoint: &Checkpoint) -> Result<()> {
        let checkpoint = checkpoint.clone();
        self.run(move |State { writer, connection, wal_copy, .. }, path| {
            let connection = connection.as_mut().ok_or_else(|| Error::stale_writer(&checkpoint.pipeline))?;
            let bytes = batch.size_bytes();
            advance(connection, &checkpoint, |tx| {
                writer.write(tx, batch, &checkpoint).inspect(|()| wal_copy.finish())
            })?;
            *wal_copy = wal::WalCopy::start(path, bytes);
            Ok(())
        })
        .await
    }

    async fn rollback(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let checkpoint = checkpoint.clone();
        self.run(move |State { writer, connection, .. }, _| {
            let connection = connection.as_mut().ok_or_else(|| Error::stale_writer(&checkpoint.pipeline))?;
            // What cascades did in declared tables is itself being undone, so they must not act again.
            let cascades = declared_tables(&checkpoint).next().is_none();
            connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_FKEY, cascades)?;
            let outcome = advance(connection, &checkpoint, |tx| {
                for rows in Positioned::all(&checkpoint) {
                    let orphaned = rows.condition(">=", checkpoint.cursor().next_height);
                    tx.execute(&format!("DELETE FROM {} WHERE {orphaned}", quoted(rows.table)), [])?;
                }
                writer.undo(tx, &checkpoint)
            });
            connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_FKEY, true)?;
            outcome
        })
        .await
    }

    fn profile(&self) -> SinkProfile {
        let locator = format!(" --sink sqlite:{}", self.path.display());
        SinkProfile { tables: self.tables.clone(), locator, ..SinkProfile::default() }
    }
}

#[async_trait]
impl TableSink for Sqlite {
    async fn tally(&mut self, stored: &Checkpoint, height: u64) -> Result<Tally> {
        let stored = stored.clone();
        self.run(move |_, path| {
            let connection = connect(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
            Positioned::all(&stored).try_fold(Tally::default(), |sum, rows| {
                let row = connection.query_row(&rows.tally_sql(&quoted(rows.table), height), [], |row| {
                    let number = |column| row.get::<_, i64>(column).map(|number| number as u64);
                    Ok((number(0)?, number(1)?, number(2)?))
                });
                Ok(sum.plus(rows.tally(row.optional()?)))
            })
        })
        .await
    }

    async fn fingerprints(
        &mut self,
        _: &Checkpoint,
        schema: &Arc<Schema>,
        heights: RangeInclusive<u64>,
    ) -> Result<Vec<Fingerprint>> {
        let schema = schema.clone();
        self.run(move |_, path| {
            let show = |ty, name| if ty == ColumnType::Time { format!("unixepoch({name})") } else { name };
            let (connection, mut held) =
                (connect(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?, Fingerprinter::new(&schema));
            let mut query =
                connection.prepare(&select_sql(&schema, &quoted(&schema.name), &heights, show))?;
            let mut rows = query.query([])?;
            while let Some(row) = rows.next()? {
                for column in 0..schema.columns.len() {
                    match row.get_ref(column)? {
                        ValueRef::Null => held.text(None),
                        ValueRef::Integer(number) => held.integer(Some(number)),
                        value => held.text(Some(value.as_str().unwrap_or("\0"))),
                    }
                }
            }
            Ok(held.fingerprints)
        })
        .await
    }

    async fn reset(&mut self, stored: &Checkpoint) -> Result<()> {
        let stored = stored.clone();
        self.run(move |state, path| {
            state.take_lock(path, &stored.pipeline)?;
            let mut connection = connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
            let tx = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            tx.execute_batch("PRAGMA defer_foreign_keys = ON")?;
            for rows in Positioned::all(&stored) {
                tx.execute_batch(&match rows.pipeline {
                    Some(_) => {
                        format!("DELETE FROM {} WHERE {}", quoted(rows.table), rows.condition(">=", 0))
                    }
                    None => format!("DROP TABLE IF EXISTS {}", quoted(rows.table)),
                })?;
            }
            declared_tables(&stored).try_for_each(|table| handler::forget(&tx, table))?;
            tx.execute(&format!("DELETE FROM {CHECKPOINTS} WHERE pipeline = ?"), [&stored.pipeline])?;
            Ok(tx.commit()?)
        })
        .await
    }
}
