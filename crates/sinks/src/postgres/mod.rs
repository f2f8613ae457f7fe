//! PostgreSQL: binary COPY, an advisory lock for the writer, and compare-and-set on the receipt.

mod connection;
mod copy;
mod handler;
pub(crate) mod reader;
mod tables;

pub use handler::{Handler, HandlerFuture};
pub use tokio_postgres::{self, Transaction};

use crate::{
    Errand, Message, TableSink, Tables, outbox,
    shared::{CHECKPOINTS, LISTS, Ownership, Positioned, claims, declared_tables, quoted},
    sql::Dialect,
    upkeep::{self, Need, Transact},
};
use connection::{Server, Session};
use counterfoil_core::{
    Batch, Checkpoint, Error, Gather, OwnedTable, Result, Sink, SinkProfile, Tally, async_trait,
    local::HANDOVER,
    table::{Chunk, REJECTS_TABLE, Recall, Schema},
};
use std::{ops::RangeInclusive, sync::Arc, time::SystemTime};
use tokio_postgres::{GenericClient, error::SqlState};

/// Pipelines that start together would otherwise race to create the same tables.
const TAKE_TURN: &str = "SELECT pg_advisory_xact_lock(hashtextextended('counterfoil', 0))";

/// What fills a PostgreSQL database: [`Tables`] or a [`Handler`].
#[async_trait]
pub trait Writer: Send + 'static {
    /// What it writes.
    type Batch: Batch;

    /// How large its commits should be.
    #[doc(hidden)]
    fn gather(&self) -> Gather {
        Gather::default()
    }
    /// The tables that it owns, each with its schema unless a handler keeps it.
    #[doc(hidden)]
    fn tables(&self) -> Vec<(OwnedTable, Option<Arc<Schema>>)>;
    /// Creates what is missing, at each start.
    #[doc(hidden)]
    async fn prepare(&mut self, work: &Work<'_>, pipeline: &str) -> Outcome<()>;
    #[doc(hidden)]
    async fn write(&mut self, work: &Work<'_>, batch: Self::Batch, checkpoint: &Checkpoint) -> Outcome<()>;
    /// Undoes what is not a row with a height.
    #[doc(hidden)]
    async fn undo(&mut self, work: &Work<'_>, checkpoint: &Checkpoint) -> Outcome<()>;
}

/// A result whose error is PostgreSQL's or our own.
type Outcome<T> = std::result::Result<T, Fault>;

#[doc(hidden)]
pub enum Fault {
    Postgres(tokio_postgres::Error),
    Ours(Error),
}

impl From<tokio_postgres::Error> for Fault {
    fn from(error: tokio_postgres::Error) -> Self {
        Self::Postgres(error)
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Ours(error)
    }
}

/// An open transaction.
#[doc(hidden)]
pub struct Work<'a> {
    tx: Transaction<'a>,
    schema: &'a str,
}

impl<'a> Work<'a> {
    async fn begin(session: &'a mut Session) -> Outcome<Self> {
        Ok(Self { tx: session.client.transaction().await?, schema: &session.schema })
    }

    /// Stores `checkpoint`, if no other writer has been here.
    async fn advance(&self, checkpoint: &Checkpoint) -> Outcome<()> {
        let Checkpoint { pipeline, sequence, .. } = checkpoint;
        let table = self.name(CHECKPOINTS);
        let sql = format!(
            "UPDATE {table} SET sequence = $1, receipt = $2, state = $3 WHERE pipeline = $4 AND sequence = $1 - 1::bigint"
        );
        let (receipt, state) =
            (checkpoint.receipt().map(|receipt| receipt.to_string()), checkpoint.to_json());
        match self.tx.execute(&sql, &[&(*sequence as i64), &receipt, &state, pipeline]).await? {
            1 => Ok(()),
            _ => Err(Error::stale_writer(pipeline).into()),
        }
    }

    async fn commit(self) -> Outcome<()> {
        // After an error that a handler swallowed, COMMIT would roll back and still report success.
        Ok(self.tx.batch_execute("SELECT").await.and(self.tx.commit().await)?)
    }
}

/// Runs `$body` with `$work` as an open transaction of `$session`, and commits it if that went well.
macro_rules! transact {
    ($sink:ident, $session:expr, |$work:ident| $body:expr) => {{
        let mut session = $session;
        let outcome = async {
            let $work = Work::begin(&mut session).await?;
            let value: Outcome<_> = $body;
            let value = value?;
            $work.commit().await.map(|()| value)
        };
        let outcome = outcome.await;
        $sink.conclude(session, outcome)
    }};
}

fn qualified(schema: &str, table: &str) -> String {
    format!("{}.{}", quoted(schema), quoted(table))
}

/// A PostgreSQL database as a sink.
pub struct Postgres<W = Tables> {
    server: Server,
    schema: Option<String>,
    writer: W,
    /// Taken out for each call and put back only on success, so that a failed or abandoned call always
    /// leads to a new connection.
    session: Option<Session>,
    /// The server process that last held the writer's lock for us, and when it started.
    last_backend: Option<(i32, SystemTime)>,
}

impl<W: Writer> Postgres<W> {
    /// A sink at a `postgres://` URL. Nothing is sent until it is used.
    pub fn new(url: &str, writer: W) -> Result<Self> {
        Ok(Self { server: Server::parse(url)?, schema: None, writer, session: None, last_backend: None })
    }

    /// Keeps the tables and the receipt in this schema, which is created if need be.
    pub fn schema(mut self, schema: impl Into<Option<String>>) -> Self {
        self.schema = schema.into();
        self
    }

    async fn session(&mut self) -> Result<Session> {
        match self.session.take() {
            Some(session) => Ok(session),
            None => self.server.connect(self.schema.as_deref()).await,
        }
    }

    /// The session that holds the writer's lock.
    fn claimed(&mut self, checkpoint: &Checkpoint) -> Result<Session> {
        self.session.take().ok_or_else(|| Error::stale_writer(&checkpoint.pipeline))
    }

    /// Keeps `session` if its work went well.
    fn conclude<T>(&mut self, session: Session, outcome: Outcome<T>) -> Result<T> {
        self.session = outcome.is_ok().then_some(session);
        outcome.map_err(|fault| match fault {
            Fault::Postgres(error) => self.server.error(&error),
            Fault::Ours(error) => error,
        })
    }

    /// Takes the writer's lock for as long as the session lasts.
    async fn lock(&mut self, session: &mut Session, pipeline: &str) -> Outcome<()> {
        let tx = session.client.transaction().await?;
        if let Some((pid, started_at)) = &self.last_backend {
            // The server may not have noticed that our last connection broke.
            let sql = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
                       WHERE pid = $1 AND backend_start = $2 AND pid <> pg_backend_pid()";
            tx.execute(sql, &[pid, started_at]).await?;
        }
        tx.batch_execute(&format!("SET LOCAL lock_timeout = {}", 2 * HANDOVER.as_millis())).await?;
        let sql = "SELECT pg_advisory_lock(hashtextextended($1, 0)), pid, backend_start FROM pg_stat_activity
                   WHERE pid = pg_backend_pid()";
        let backend = match tx
            .query_one(sql, &[&format!("counterfoil {}", qualified(&session.schema, pipeline))])
            .await
        {
            Err(error) if error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) => {
                return Err(Error::second_writer(pipeline).into());
            }
            backend => backend?,
        };
        self.last_backend = Some((backend.try_get(1)?, backend.try_get(2)?));
        Ok(tx.commit().await?)
    }

    async fn set_up(&mut self, session: &mut Session, first: &Checkpoint) -> Outcome<()> {
        self.lock(session, &first.pipeline).await?;
        let work = Work::begin(session).await?;
        work.run(TAKE_TURN).await?;
        let ownership = Ownership {
            pipeline: &first.pipeline,
            checkpoints: checkpoints(&work.tx, work.schema, None).await?,
        };
        let (claims, schemas) = claims(self.writer.tables(), first, Dialect::Postgres);
        for (table, schema) in claims {
            let found = tables::find(&work, &table).await?;
            ownership.check(&table, found.as_ref(), schema.as_deref().map(tables::shape))?;
        }
        // Even IF NOT EXISTS needs the right to create, which a resuming user may lack.
        if work.tx.query_opt("SELECT FROM pg_namespace WHERE nspname = $1", &[&work.schema]).await?.is_none()
        {
            work.tx.batch_execute(&format!("CREATE SCHEMA {}", quoted(work.schema))).await?;
        }
        let table = work.name(CHECKPOINTS);
        if !exists(&work.tx, &table).await? {
            let columns =
                "pipeline text PRIMARY KEY, sequence bigint NOT NULL, receipt text, state text NOT NULL";
            work.tx.batch_execute(&format!("CREATE TABLE {table} ({columns})")).await?;
        }
        tables::create(&work, &REJECTS_TABLE).await?;
        self.writer.prepare(&work, &first.pipeline).await?;
        upkeep::prepare(&work, first, &schemas).await?;
        if ownership.stored().is_none() {
            let sql = format!("INSERT INTO {table} VALUES ($1, $2, NULL, $3)");
            work.tx.execute(&sql, &[&first.pipeline, &(first.sequence as i64), &first.to_json()]).await?;
        }
        work.commit().await
    }
}

async fn exists(client: &impl GenericClient, qualified_table: &str) -> Outcome<bool> {
    Ok(client.query_one("SELECT to_regclass($1) IS NOT NULL", &[&qualified_table]).await?.try_get(0)?)
}

async fn checkpoints(
    client: &impl GenericClient,
    schema: &str,
    only: Option<&str>,
) -> Outcome<Vec<Checkpoint>> {
    let table = qualified(schema, CHECKPOINTS);
    if !exists(client, &table).await? {
        return Ok(Vec::new());
    }
    let rows = client
        .query(&format!("SELECT state FROM {table} WHERE pipeline = coalesce($1, pipeline)"), &[&only])
        .await?;
    rows.iter().map(|row| Ok(Checkpoint::from_json(row.try_get(0)?)?)).collect()
}

#[async_trait]
impl<W: Writer> Sink for Postgres<W> {
    type Batch = W::Batch;

    async fn load(&mut self, pipeline: &str) -> Result<Option<Checkpoint>> {
        let session = self.session().await?;
        let outcome = checkpoints(&session.client, &session.schema, Some(pipeline)).await;
        Ok(self.conclude(session, outcome)?.pop())
    }

    async fn claim(&mut self, first: &Checkpoint) -> Result<()> {
        let mut session = self.session().await?;
        let outcome = self.set_up(&mut session, first).await;
        self.conclude(session, outcome)
    }

    async fn commit(&mut self, batch: W::Batch, checkpoint: &Checkpoint) -> Result<()> {
        transact!(self, self.claimed(checkpoint)?, |work| {
            work.advance(checkpoint).await?;
            self.writer.write(&work, batch, checkpoint).await
        })
    }

    async fn rollback(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        transact!(self, self.claimed(checkpoint)?, |work| {
            work.advance(checkpoint).await?;
            // Straight after a backfill the planner has no statistics, and might scan the whole table.
            work.run("SET LOCAL enable_seqscan = off").await?;
            upkeep::undo(&work, checkpoint).await?;
            self.writer.undo(&work, checkpoint).await
        })
    }

    async fn grow(&mut self, stored: &Checkpoint, grown: &Checkpoint) -> Result<()> {
        transact!(self, self.claimed(grown)?, |work| {
            work.advance(grown).await?;
            upkeep::grow(&work, stored, grown).await
        })
    }

    async fn settle(&mut self, stored: &Checkpoint) -> Result<()> {
        transact!(self, self.claimed(stored)?, |work| upkeep::create_indexes(
            &work,
            &stored.question,
            Need::AfterBackfill
        )
        .await)
    }

    fn profile(&self) -> SinkProfile {
        let schema = self.schema.as_ref().map(|schema| format!(" --schema {schema}")).unwrap_or_default();
        let tables = self.writer.tables().into_iter().map(|(owned, _)| owned).collect();
        SinkProfile {
            tables,
            gather: self.writer.gather(),
            locator: format!(" --sink {}{schema}", self.server.label),
            ..SinkProfile::default()
        }
    }
}

#[async_trait]
impl TableSink for Postgres {
    async fn tally(&mut self, stored: &Checkpoint, heights: RangeInclusive<u64>) -> Result<Tally> {
        transact!(self, self.session().await?, |work| {
            let mut sum = Tally::default();
            for rows in Positioned::all(stored) {
                let numbers = |row: tokio_postgres::Row| {
                    [0, 1, 2].map(|column| row.get::<_, i64>(column) as u64).into()
                };
                let row = work.tx.query_opt(&rows.tally_sql(&work.name(rows.table), &heights), &[]).await?;
                sum = sum.plus(rows.tally(row.map(numbers)));
            }
            Ok(sum)
        })
    }

    async fn remove(&mut self, stored: &Checkpoint, kept: Option<&Checkpoint>) -> Result<()> {
        let mut session = self.session().await?;
        let locked = self.lock(&mut session, &stored.pipeline).await;
        self.conclude(session, locked)?;
        transact!(self, self.claimed(stored)?, |work| {
            upkeep::forget(&work, stored, &kept.map(|kept| kept.question.clone()).unwrap_or_default())
                .await?;
            if let Some(kept) = kept {
                work.advance(kept).await
            } else {
                handler::forget(&work, &stored.pipeline, declared_tables(stored).collect()).await?;
                let sql = format!("DELETE FROM {} WHERE pipeline = $1", work.name(CHECKPOINTS));
                Ok(work.tx.execute(&sql, &[&stored.pipeline]).await.map(drop)?)
            }
        })
    }

    async fn outbox(&mut self, errand: Errand) -> Result<(Vec<Message>, Option<u64>)> {
        transact!(self, self.session().await?, |work| outbox::fetch(&work, &errand).await)
    }
}

#[async_trait]
impl Recall for Postgres {
    async fn scan(&mut self, schema: &Arc<Schema>, heights: RangeInclusive<u64>) -> Result<Chunk> {
        transact!(self, self.session().await?, |work| {
            work.read(schema, &Dialect::Postgres.scan(schema, &work.name(&schema.name), &heights)).await
        })
    }

    async fn keep(&mut self, digest: &str, text: &str) -> Result<()> {
        transact!(self, self.session().await?, |work| {
            let table = work.name(LISTS);
            work.run(&format!("{TAKE_TURN}; CREATE TABLE IF NOT EXISTS {table} (digest text PRIMARY KEY, list text NOT NULL)")).await?;
            let sql = format!("INSERT INTO {table} VALUES ($1, $2) ON CONFLICT DO NOTHING");
            Ok(work.tx.execute(&sql, &[&digest, &text]).await.map(drop)?)
        })
    }

    async fn kept(&mut self, digest: &str) -> Result<Option<String>> {
        transact!(self, self.session().await?, |work| {
            let sql = format!("SELECT list FROM {} WHERE digest = $1", work.name(LISTS));
            let row = if work.has(LISTS).await? { work.tx.query_opt(&sql, &[&digest]).await? } else { None };
            Ok(row.map(|row| row.try_get(0)).transpose()?)
        })
    }
}
