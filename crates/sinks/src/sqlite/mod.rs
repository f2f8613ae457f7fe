//! SQLite: one transaction for each commit, and a file lock for each pipeline.

mod handler;
pub(crate) mod reader;
mod tables;
mod wal;

pub use handler::Handler;
pub use rusqlite::{self, Transaction};

use crate::{
    Errand, Message, TableSink, Tables, outbox,
    shared::{CHECKPOINTS, LISTS, Ownership, Positioned, claims, declared_tables, quoted},
    sql::Dialect,
    upkeep::{self, Need},
};
use counterfoil_core::{
    Batch, Checkpoint, Error, OwnedTable, Result, Sink, SinkProfile, Tally, async_trait,
    local::{Worker, lock_writer},
    table::{Chunk, REJECTS_TABLE, Recall, Schema},
};
use parking_lot::Mutex;
use rusqlite::{Connection, ErrorCode, OpenFlags, OptionalExtension, TransactionBehavior, config::DbConfig};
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

/// The outcome of work on a connection, which never has to wait for anything else.
fn now<T>(work: impl Future<Output = T>) -> T {
    futures::FutureExt::now_or_never(work).expect("SQLite's calls block")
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
    turn: Arc<Turn>,
}

struct State<W> {
    writer: W,
    wal_copy: wal::WalCopy,
    /// Open only while this is the pipeline's writer.
    connection: Option<Connection>,
    lock: Option<File>,
}

impl<W> State<W> {
    fn claimed(&mut self, pipeline: &str) -> Result<&mut Connection> {
        self.connection.as_mut().ok_or_else(|| Error::stale_writer(pipeline))
    }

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
        let state = State { writer, wal_copy: Default::default(), connection: None, lock: None };
        Self {
            path: path.as_ref().to_owned(),
            tables,
            state: Worker::new(state),
            turn: turn_at(path.as_ref()),
        }
    }

    /// Runs `work` off the runtime's threads, and sorts its error.
    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut State<W>, &Path) -> Outcome<T> + Send + 'static,
    ) -> Result<T> {
        let (path, turn) = (self.path.clone(), self.turn.clone().lock_owned().await);
        self.state
            .run(move |state| {
                let outcome = work(state, &path);
                drop(turn);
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

/// Pipelines of one process take fair turns at a file, which SQLite's own waiting does not give them. One that
/// waits for its turn holds no thread.
type Turn = tokio::sync::Mutex<()>;

fn turn_at(path: &Path) -> Arc<Turn> {
    static TURNS: Mutex<BTreeMap<PathBuf, Weak<Turn>>> = Mutex::new(BTreeMap::new());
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
            let (claims, schemas) = claims(state.writer.tables(), &first, Dialect::Sqlite);
            for (table, schema) in claims {
                ownership.check(
                    &table,
                    tables::find(&tx, &table)?.as_ref(),
                    schema.as_deref().map(tables::shape),
                )?;
            }
            tx.execute_batch(&format!(
                "CREATE TABLE IF NOT EXISTS {CHECKPOINTS} \
                 (pipeline TEXT PRIMARY KEY, sequence INTEGER NOT NULL, receipt TEXT, state TEXT NOT NULL)"
            ))?;
            tables::create(&tx, &REJECTS_TABLE)?;
            state.writer.prepare(&tx)?;
            now(upkeep::prepare(&*tx, &first, &schemas))?;
            let sql = format!("INSERT OR IGNORE INTO {CHECKPOINTS} VALUES (?, ?, NULL, ?)");
            tx.execute(&sql, (&first.pipeline, first.sequence as i64, first.to_json()))?;
            tx.commit()?;
            connection.execute_batch(wal::SETTINGS)?;
            if !first.question.hooks.is_empty() {
                // What has been announced must survive a power cut, or it could not be retracted.
                connection.execute_batch("PRAGMA synchronous = FULL")?;
            }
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
                now(upkeep::undo(&**tx, &checkpoint))?;
                writer.undo(tx, &checkpoint)
            });
            connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_FKEY, true)?;
            outcome
        })
        .await
    }

    async fn grow(&mut self, stored: &Checkpoint, grown: &Checkpoint) -> Result<()> {
        let (stored, grown) = (stored.clone(), grown.clone());
        self.run(move |state, _| {
            advance(state.claimed(&grown.pipeline)?, &grown, |tx| now(upkeep::grow(&**tx, &stored, &grown)))
        })
        .await
    }

    async fn settle(&mut self, stored: &Checkpoint) -> Result<()> {
        let stored = stored.clone();
        self.run(move |state, _| {
            now(upkeep::create_indexes(
                state.claimed(&stored.pipeline)?,
                &stored.question,
                Need::AfterBackfill,
            ))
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
    async fn tally(&mut self, stored: &Checkpoint, heights: RangeInclusive<u64>) -> Result<Tally> {
        let stored = stored.clone();
        self.run(move |_, path| {
            let connection = connect(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
            Positioned::all(&stored).try_fold(Tally::default(), |sum, rows| {
                let row = connection.query_row(&rows.tally_sql(&quoted(rows.table), &heights), [], |row| {
                    let number = |column| row.get::<_, i64>(column).map(|number| number as u64);
                    Ok((number(0)?, number(1)?, number(2)?))
                });
                Ok(sum.plus(rows.tally(row.optional()?)))
            })
        })
        .await
    }

    async fn remove(&mut self, stored: &Checkpoint, kept: Option<&Checkpoint>) -> Result<()> {
        let (stored, kept) = (stored.clone(), kept.cloned());
        self.run(move |state, path| {
            state.take_lock(path, &stored.pipeline)?;
            let mut connection = connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
            if let Some(kept) = kept {
                return advance(&mut connection, &kept, |tx| {
                    now(upkeep::forget(&**tx, &stored, &kept.question))
                });
            }
            let tx = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            tx.execute_batch("PRAGMA defer_foreign_keys = ON")?;
            now(upkeep::forget(&*tx, &stored, &Default::default()))?;
            declared_tables(&stored).try_for_each(|table| handler::forget(&tx, table))?;
            tx.execute(&format!("DELETE FROM {CHECKPOINTS} WHERE pipeline = ?"), [&stored.pipeline])?;
            Ok(tx.commit()?)
        })
        .await
    }

    async fn outbox(&mut self, errand: Errand) -> Result<(Vec<Message>, Option<u64>)> {
        self.run(move |state, path| {
            let connection = state
                .connection
                .take()
                .map_or_else(|| connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE), Ok)?;
            now(outbox::fetch(state.connection.insert(connection), &errand))
        })
        .await
    }
}

#[async_trait]
impl Recall for Sqlite {
    async fn scan(&mut self, schema: &Arc<Schema>, heights: RangeInclusive<u64>) -> Result<Chunk> {
        let (schema, sql) = (schema.clone(), Dialect::Sqlite.scan(schema, &quoted(&schema.name), &heights));
        self.run(move |_, path| {
            now(upkeep::Transact::read(&connect(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?, &schema, &sql))
        })
        .await
    }

    async fn keep(&mut self, digest: &str, text: &str) -> Result<()> {
        let values = [digest, text].map(str::to_owned);
        self.run(move |_, path| {
            let connection = connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
            connection.execute_batch(&format!(
                "CREATE TABLE IF NOT EXISTS {LISTS} (digest TEXT PRIMARY KEY, list TEXT NOT NULL)"
            ))?;
            Ok(connection
                .execute(&format!("INSERT OR IGNORE INTO {LISTS} VALUES (?, ?)"), values)
                .map(drop)?)
        })
        .await
    }

    async fn kept(&mut self, digest: &str) -> Result<Option<String>> {
        let digest = digest.to_owned();
        self.run(move |_, path| {
            let (connection, sql) = (
                connect(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?,
                format!("SELECT list FROM {LISTS} WHERE digest = ?"),
            );
            let list = connection
                .table_exists(None, LISTS)?
                .then(|| connection.query_row(&sql, [digest], |row| row.get(0)).optional());
            Ok(list.transpose()?.flatten())
        })
        .await
    }
}
