//! ClickHouse: exactly once with no transactions.
//!
//! Each table is a view on a *ledger* that is only ever added to: a row has the sign 1, and a fork adds
//! its twin with -1. The view shows the rows that stand, up to the stored checkpoint. So a commit adds
//! rows and then the checkpoint, a rollback stores the checkpoint and then cancels what lies past it, and
//! either becomes visible in one step. Every start cancels what lies past the checkpoint once more, after
//! fencing off the writers before it.

mod derived;
mod fence;
mod handler;
mod ledger;
pub(crate) mod reader;
mod server;
mod undo;

pub use clickhouse::{self, Client};
pub use handler::{Handler, HandlerFuture};
pub use undo::Rollback;

use crate::{
    TableSink, Tables,
    shared::{CHECKPOINTS, LISTS, Ownership, Positioned, declared_tables, literal},
    sql::Dialect,
};
use counterfoil_core::{
    Batch, Checkpoint, Error, Gather, OwnedTable, Result, Sink, SinkProfile, Tally, async_trait,
    local::{Worker, lock_writer},
    table::{Chunk, Derived, REJECTS_TABLE, Recall, Schema, check_name},
};
use fence::Fence;
use server::Server;
use std::{fs::File, ops::RangeInclusive, sync::Arc, time::Duration};

/// Each insert makes a part on the server, so few and large ones are best.
const GATHER: Gather = Gather { bytes: 32 << 20, linger: Duration::from_secs(1), ahead_bytes: 16 << 20 };

/// What fills a ClickHouse database: [`Tables`] or a [`Handler`].
#[async_trait]
pub trait Writer: Send + 'static {
    /// What it writes.
    type Batch: Batch;

    /// The tables that it owns, each with its schema unless a handler keeps it.
    #[doc(hidden)]
    fn tables(&self) -> Vec<(OwnedTable, Option<Arc<Schema>>)>;
    /// Creates what is missing, and refuses what could not be undone, at each start.
    #[doc(hidden)]
    async fn prepare(&mut self, session: &Session) -> Result<()>;
    #[doc(hidden)]
    async fn write(&mut self, session: &Session, batch: Self::Batch, checkpoint: &Checkpoint) -> Result<()>;
    /// Undoes what is not in a ledger.
    #[doc(hidden)]
    async fn undo(&mut self, rollback: &Rollback) -> Result<()>;
}

/// The server as one writer, in one epoch, talks to it.
#[doc(hidden)]
#[derive(Clone)]
pub struct Session {
    server: Server,
    fence: Fence,
}

impl Session {
    /// The client for the user's code, whose table names need no database.
    fn user_client(&self) -> Client {
        self.server.client.clone().with_database(&self.server.database)
    }

    async fn store(&self, checkpoint: &Checkpoint) -> Result<()> {
        self.store_state(checkpoint, &checkpoint.to_json()).await
    }

    async fn insert(&self, sql: String, row: String) -> Result<()> {
        let mut insert = self.server.client.insert_formatted_with(sql);
        let sent = async {
            insert.send(row.into()).await?;
            insert.end().await
        };
        sent.await.map_err(|error| self.server.error(&error))
    }

    /// An empty `state` stands for no checkpoint.
    async fn store_state(&self, checkpoint: &Checkpoint, state: &str) -> Result<()> {
        let Checkpoint { pipeline, sequence, .. } = checkpoint;
        let receipt = checkpoint.receipt().map(|receipt| receipt.to_string()).unwrap_or_default();
        // JSON holds no tab or line end, so only its backslashes need care.
        let (epoch, next_height, state) =
            (self.fence.epoch, checkpoint.cursor().next_height, state.replace('\\', "\\\\"));
        let row = format!("{pipeline}\t{epoch}\t{sequence}\t{next_height}\t{receipt}\t{state}\n");
        self.insert(format!("INSERT INTO {} FORMAT TabSeparated", self.server.name(CHECKPOINTS)), row).await
    }
}

/// A ClickHouse database as a sink.
pub struct ClickHouse<W = Tables> {
    server: Server,
    writer: W,
    /// Keeps out a second process on this host. Across hosts, the newest writer wins.
    lock: Option<File>,
    /// The last epoch that this writer took, or tried to.
    session: Option<Session>,
}

impl<W: Writer> ClickHouse<W> {
    /// A sink at a `clickhouse://` URL, which names the HTTP port. Nothing is sent until it is used.
    pub fn new(url: &str, writer: W) -> Result<Self> {
        Ok(Self { server: Server::parse(url)?, writer, lock: None, session: None })
    }

    async fn checkpoints(&mut self, only: Option<&str>) -> Result<Vec<Checkpoint>> {
        if ledger::describe(&self.server, CHECKPOINTS).await?.is_none() {
            return Ok(Vec::new());
        }
        let (table, only) = (self.server.name(CHECKPOINTS), only.map_or("pipeline".into(), literal));
        let sql = format!(
            "SELECT argMax(state, version) AS newest FROM {table} WHERE pipeline = {only} GROUP BY pipeline HAVING newest != ''"
        );
        self.server.rows::<String>(&sql).await?.iter().map(|state| Checkpoint::from_json(state)).collect()
    }

    /// Takes the host's lock and a new epoch. No fence is raised yet.
    async fn begin_session(&mut self, pipeline: &str) -> Result<Session> {
        check_name(pipeline).map_err(Error::Refused)?;
        if self.lock.is_none() {
            let database = percent_encoding::utf8_percent_encode(
                &self.server.identity,
                percent_encoding::NON_ALPHANUMERIC,
            );
            let path = std::env::temp_dir().join(format!("counterfoil-{database}-{pipeline}.lock"));
            let pipeline = pipeline.to_owned();
            self.lock = Some(Worker::new(()).run(move |()| lock_writer(&path, &pipeline)).await?);
        }
        let epochs: Vec<u64> =
            self.server.rows(&Fence::epochs_sql(&self.server, pipeline, CHECKPOINTS)).await?;
        let (newest, ours) =
            (epochs.into_iter().max().unwrap_or(0), self.session.as_ref().map(|session| session.fence.epoch));
        // Coming back from an outage must not take the place of a writer that started meanwhile.
        if ours.is_some_and(|ours| newest > ours) {
            return Err(Error::stale_writer(pipeline));
        }
        let fence = Fence::above(pipeline, newest.max(ours.unwrap_or(0)));
        // Deduplication would drop the rows of a branch that wins for the second time.
        let sql = "SELECT name, if(name = 'deduplicate_insert', 'disable', '0') FROM system.settings WHERE name IN
                   ('async_insert', 'insert_deduplicate', 'deduplicate_insert', 'deduplicate_blocks_in_dependent_materialized_views')";
        let mut server = self.server.clone();
        for (name, value) in self
            .server
            .rows::<(String, String)>(sql)
            .await?
            .into_iter()
            .chain([("log_comment".into(), fence.tag())])
        {
            server.client.set_setting(name, value);
        }
        Ok(self.session.insert(Session { server, fence }).clone())
    }

    /// Makes `session` the only one whose inserts land in the checkpoint's tables.
    async fn fence_off(session: &Session, checkpoint: &Checkpoint) -> Result<()> {
        let ledgers = Positioned::all(checkpoint).map(|rows| ledger::name(rows.table));
        let tables: Vec<_> = [CHECKPOINTS.to_owned()]
            .into_iter()
            .chain(ledgers)
            .chain(declared_tables(checkpoint).map(str::to_owned))
            .collect();
        for table in tables {
            if ledger::describe(&session.server, &table).await?.is_some() {
                session.fence.raise(&session.server, &table).await?;
            }
        }
        session.fence.drain(&session.server).await
    }

    /// Removes everything past `checkpoint`. Doing it twice, or half and then again, does no harm.
    async fn repair(&mut self, session: &Session, checkpoint: &Checkpoint) -> Result<()> {
        let rollback = Rollback::new(session.clone(), checkpoint.cursor());
        for rows in Positioned::all(checkpoint).collect::<Vec<_>>() {
            let mut past = rows.condition(">=", checkpoint.cursor().next_height);
            if let Some(owed) = checkpoint.owed_heights() {
                let uncommitted = format!("{} > {}", ledger::SEQUENCE, checkpoint.sequence);
                past = format!("{} AND ({past} OR {uncommitted})", rows.condition(">=", owed.start));
            }
            rollback.remove(&ledger::name(rows.table), &past).await?;
        }
        self.writer.undo(&rollback).await
    }

    fn claimed(&self, checkpoint: &Checkpoint) -> Result<Session> {
        self.session.clone().ok_or_else(|| Error::stale_writer(&checkpoint.pipeline))
    }
}

#[async_trait]
impl<W: Writer> Sink for ClickHouse<W> {
    type Batch = W::Batch;

    async fn load(&mut self, pipeline: &str) -> Result<Option<Checkpoint>> {
        check_name(pipeline).map_err(Error::Refused)?;
        Ok(self.checkpoints(Some(pipeline)).await?.pop())
    }

    async fn claim(&mut self, first: &Checkpoint) -> Result<()> {
        let pipeline = &first.pipeline;
        let session = self.begin_session(pipeline).await?;
        let server = &session.server;
        let ownership = Ownership { pipeline, checkpoints: self.checkpoints(None).await? };
        for (table, schema) in self.writer.tables() {
            let found = ledger::find(server, pipeline, &table).await?;
            ownership.check(&table.name, found.as_ref(), schema.as_deref().map(ledger::shape))?;
        }
        for derived in &first.question.derived {
            ledger::check_owner(server, derived.name(), pipeline).await?;
        }
        ledger::create_database(server).await?;
        self.writer.prepare(&session).await?;
        let schemas = Vec::from_iter(self.writer.tables().into_iter().filter_map(|(_, schema)| schema));
        derived::create(server, first, ownership.stored(), &schemas).await?;
        ledger::create(server, &REJECTS_TABLE, None).await?;
        Self::fence_off(&session, first).await?;
        // Only now is the stored checkpoint sure to stay as it is.
        match self.checkpoints(Some(pipeline)).await?.pop() {
            Some(stored) => self.repair(&session, &stored).await,
            None => session.store(first).await,
        }
    }

    async fn commit(&mut self, batch: W::Batch, checkpoint: &Checkpoint) -> Result<()> {
        let session = self.claimed(checkpoint)?;
        let written = self.writer.write(&session, batch, checkpoint).await;
        if let Err(Error::Handler(_)) = written
            && let Some(stored) = self.checkpoints(Some(&checkpoint.pipeline)).await?.pop()
        {
            // No start follows to clear away what the handler had written before it failed.
            self.repair(&session, &stored).await?;
        }
        written?;
        session.store(checkpoint).await
    }

    async fn rollback(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let session = self.claimed(checkpoint)?;
        session.store(checkpoint).await?;
        self.repair(&session, checkpoint).await
    }

    async fn grow(&mut self, stored: &Checkpoint, grown: &Checkpoint) -> Result<()> {
        let (session, wanted) = (self.claimed(grown)?, derived::indexes(&grown.question));
        for (name, (ledger, _)) in derived::indexes(&stored.question) {
            if !wanted.contains_key(&name) {
                session
                    .server
                    .execute(&format!(
                        "ALTER TABLE {} DROP INDEX IF EXISTS {name}",
                        session.server.name(&ledger)
                    ))
                    .await?;
            }
        }
        session.store(grown).await
    }

    async fn settle(&mut self, stored: &Checkpoint) -> Result<()> {
        derived::create_indexes(&self.claimed(stored)?.server, &stored.question).await
    }

    fn profile(&self) -> SinkProfile {
        let tables = self.writer.tables().into_iter().map(|(owned, _)| owned).collect();
        SinkProfile {
            tables,
            gather: GATHER,
            locator: format!(" --sink {}", self.server.label),
            ..SinkProfile::default()
        }
    }
}

#[async_trait]
impl TableSink for ClickHouse {
    async fn tally(&mut self, stored: &Checkpoint, heights: RangeInclusive<u64>) -> Result<Tally> {
        let mut sum = Tally::default();
        for rows in Positioned::all(stored).collect::<Vec<_>>() {
            sum = sum.plus(
                rows.tally(self.server.row(&rows.tally_sql(&self.server.name(rows.table), &heights)).await?),
            );
        }
        Ok(sum)
    }

    async fn remove(&mut self, stored: &Checkpoint, kept: Option<&Checkpoint>) -> Result<()> {
        let session = self.begin_session(&stored.pipeline).await?;
        Self::fence_off(&session, stored).await?;
        let (server, on_cluster) = (&session.server, session.server.on_cluster());
        let Some(stored) = self.checkpoints(Some(&stored.pipeline)).await?.pop() else { return Ok(()) };
        // The checkpoint goes first, so that a removal which is cut short leaves a pipeline that can run.
        let (emptied, question) =
            (stored.emptied(), kept.map(|kept| kept.question.clone()).unwrap_or_default());
        session.store(kept.unwrap_or(&emptied)).await?;
        let rollback = Rollback::new(session.clone(), emptied.cursor());
        let is_gone = |table: &&str| question.table_names().all(|name| name != *table);
        let mut dropped = Vec::from_iter(
            stored.question.derived.iter().map(Derived::name).filter(is_gone).map(str::to_owned),
        );
        for rows in Vec::from_iter(Positioned::all(&stored).filter(|rows| is_gone(&rows.table))) {
            let name = ledger::name(rows.table);
            if rows.pipeline.is_some() {
                rollback.remove(&name, &rows.not_of(&question)).await?;
                continue;
            }
            // The user's materialized views outlive the ledger, so they must hear that its rows are gone.
            if !undo::dependent_views(server, &name).await?.is_empty() {
                rollback.remove(&name, "1").await?;
            }
            dropped.extend([rows.table.to_owned(), name]);
        }
        for table in dropped {
            server.execute(&format!("DROP TABLE IF EXISTS {}{on_cluster} SYNC", server.name(&table))).await?;
        }
        if kept.is_some() {
            return Ok(());
        }
        for table in declared_tables(&stored).collect::<Vec<_>>() {
            if ledger::describe(server, table).await?.is_some() {
                rollback.remove(table, "1").await?;
            }
        }
        session.store_state(&emptied.emptied(), "").await
    }
}

#[async_trait]
impl Recall for ClickHouse {
    async fn scan(&mut self, schema: &Arc<Schema>, heights: RangeInclusive<u64>) -> Result<Chunk> {
        let sql = Dialect::ClickHouse.scan(schema, &self.server.name(&schema.name), &heights);
        let rows = self.server.read(schema, &sql, &Vec::new(), usize::MAX).await;
        Ok(rows.map_err(|error| self.server.error(&error))?.finish())
    }

    async fn keep(&mut self, digest: &str, text: &str) -> Result<()> {
        let session = self.session.as_ref().expect("only a writer keeps lists");
        let (server, table) = (&session.server, self.server.name(LISTS));
        let (on_cluster, engine) = (server.on_cluster(), server.engine("ReplacingMergeTree", "digest"));
        server
            .execute(&format!(
                "CREATE TABLE IF NOT EXISTS {table}{on_cluster} (digest String, list String) {engine}"
            ))
            .await?;
        session
            .insert(format!("INSERT INTO {table} FORMAT TabSeparatedRaw"), format!("{digest}\t{text}\n"))
            .await
    }

    async fn kept(&mut self, digest: &str) -> Result<Option<String>> {
        if ledger::describe(&self.server, LISTS).await?.is_none() {
            return Ok(None);
        }
        self.server
            .row(&format!(
                "SELECT list FROM {} WHERE digest = {} LIMIT 1",
                self.server.name(LISTS),
                literal(digest)
            ))
            .await
    }
}
