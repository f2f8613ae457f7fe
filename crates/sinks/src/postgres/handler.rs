//! The user's own code in PostgreSQL's transaction, with tables that undo themselves.
//!
//! A trigger copies each change that an unfinalized block makes in a declared table into a journal. A
//! fork plays the journal backwards, so every constraint sees only states that it has already accepted.

use super::{
    Fault, Outcome, Work, Writer,
    connection::is_transient,
    copy, exists,
    tables::{Attribute, attributes},
};
use crate::{
    shared::{cannot_undo, declared, literal, quoted, quoted_list},
    upkeep::Transact,
};
use counterfoil_core::{
    BoxError, Checkpoint, Cursor, Error, Events, Gather, Located, OwnedTable, async_trait,
    table::{Reject, Schema},
};
use std::{pin::Pin, sync::Arc, time::Duration};
use tokio_postgres::Transaction;

/// The journal, and also the name of its trigger and that trigger's function.
const JOURNAL: &str = "_counterfoil_undo";

/// What a handler returns: `Box::pin(async move { … })`.
pub type HandlerFuture<'a> = Pin<Box<dyn Future<Output = Result<(), BoxError>> + Send + 'a>>;

type Handle<T> = Box<dyn for<'a> FnMut(&'a Transaction<'a>, &'a [T]) -> HandlerFuture<'a> + Send>;
type Hook = Box<dyn for<'a> FnMut(&'a Transaction<'a>, Cursor) -> HandlerFuture<'a> + Send>;

/// Your own code for events of type `T`, run in the transaction that also stores the receipt.
pub struct Handler<T> {
    handle: Handle<T>,
    setup: String,
    declared: Vec<String>,
    on_rollback: Option<Hook>,
}

impl<T> Handler<T> {
    /// `handle` gets the events of whole blocks, in chain order. If it fails, neither its rows nor the
    /// receipt are kept, and the pipeline stops. After a crash it is given the same events again.
    pub fn new(
        handle: impl for<'a> FnMut(&'a Transaction<'a>, &'a [T]) -> HandlerFuture<'a> + Send + 'static,
    ) -> Self {
        Self { handle: Box::new(handle), setup: String::new(), declared: Vec::new(), on_rollback: None }
    }

    /// SQL to run at every start, such as `CREATE TABLE IF NOT EXISTS`.
    pub fn setup(mut self, sql: &str) -> Self {
        self.setup = format!("{}{sql};\n", self.setup);
        self
    }

    /// Makes `table` the pipeline's own, and has every insert, update and delete in it undone on a fork.
    /// It needs a primary key, and the database user must own it.
    pub fn declare(mut self, table: &str) -> Self {
        self.declared.push(table.to_owned());
        self
    }

    /// Undoes anything else on a fork, in the same transaction. All from the cursor's `next_height` on
    /// must go.
    pub fn on_rollback(
        mut self,
        hook: impl for<'a> FnMut(&'a Transaction<'a>, Cursor) -> HandlerFuture<'a> + Send + 'static,
    ) -> Self {
        self.on_rollback = Some(Box::new(hook));
        self
    }
}

/// A broken connection is no fault of the handler's, so it is waited out like any other.
fn handler_fault(error: BoxError) -> Fault {
    match error.downcast::<tokio_postgres::Error>() {
        Ok(error) if is_transient(&error) => Fault::Postgres(*error),
        Ok(error) => Error::Handler(error).into(),
        Err(error) => Error::Handler(error).into(),
    }
}

#[async_trait]
impl<T: Located> Writer for Handler<T> {
    type Batch = Events<T>;

    /// A handler that sums a batch writes each key once, so in a backfill larger batches are less work.
    fn gather(&self) -> Gather {
        Gather { bytes: 64 << 20, linger: Duration::from_secs(1), ..Gather::default() }
    }

    fn tables(&self) -> Vec<(OwnedTable, Option<Arc<Schema>>)> {
        self.declared.iter().map(|table| (declared(table), None)).collect()
    }

    async fn prepare(&mut self, work: &Work<'_>, pipeline: &str) -> Outcome<()> {
        work.tx.batch_execute(&self.setup).await.map_err(|error| handler_fault(error.into()))?;
        if !exists(&work.tx, &work.name(JOURNAL)).await? {
            work.tx.batch_execute(&journal_sql(&work.name(JOURNAL))).await?;
        }
        for table in &self.declared {
            work.tx.batch_execute(&Journaled::read(work, table).await?.trigger_sql(work, pipeline)).await?;
        }
        Ok(())
    }

    async fn write(&mut self, work: &Work<'_>, batch: Events<T>, checkpoint: &Checkpoint) -> Outcome<()> {
        let (pipeline, floor_height) = (&checkpoint.pipeline, checkpoint.trail.floor().next_height);
        let units: Vec<_> = batch.undo_units(floor_height).collect();
        for (height, events) in units {
            if let Some(height) = height {
                work.tx.batch_execute(&format!("SET LOCAL counterfoil.height = {height}")).await?;
            }
            (self.handle)(&work.tx, events).await.map_err(handler_fault)?;
        }
        let settled = format!(
            "DELETE FROM {} WHERE pipeline = {} AND height < {floor_height}",
            work.name(JOURNAL),
            literal(pipeline)
        );
        work.tx.batch_execute(&settled).await?;
        copy::insert(work, Reject::chunk(pipeline, &batch.rejects).as_slice()).await
    }

    async fn undo(&mut self, work: &Work<'_>, checkpoint: &Checkpoint) -> Outcome<()> {
        let mut cases = String::new();
        for table in &self.declared {
            cases += &Journaled::read(work, table).await?.restore_case(work);
        }
        if !cases.is_empty() {
            // What the user's own triggers did in declared tables is itself being undone.
            let (disable, enable) = trigger_switches(work, &self.declared).await?;
            let replay = replay_sql(work, checkpoint, &cases);
            work.tx
                .batch_execute(&format!("{disable} {replay}; SET CONSTRAINTS ALL IMMEDIATE; {enable}"))
                .await?;
        }
        let Some(hook) = &mut self.on_rollback else { return Ok(()) };
        hook(&work.tx, checkpoint.cursor()).await.map_err(handler_fault)
    }
}

/// The trigger's arguments are the pipeline, the table, and an expression for the image of row `$1`.
fn journal_sql(journal: &str) -> String {
    let body = format!(
        "DECLARE before jsonb; after jsonb;
         BEGIN
             IF TG_OP = 'TRUNCATE' THEN RAISE 'TRUNCATE of % could not be undone: use DELETE', TG_ARGV[1]; END IF;
             IF TG_OP <> 'INSERT' THEN EXECUTE 'SELECT ' || TG_ARGV[2] INTO before USING OLD; END IF;
             IF TG_OP <> 'DELETE' THEN EXECUTE 'SELECT ' || TG_ARGV[2] INTO after USING NEW; END IF;
             INSERT INTO {journal} (pipeline, height, table_name, before, after)
             VALUES (TG_ARGV[0], current_setting('counterfoil.height')::bigint, TG_ARGV[1], before, after);
             RETURN NULL;
         END"
    );
    format!(
        "CREATE TABLE {journal} (pipeline text, height bigint, step bigint GENERATED ALWAYS AS IDENTITY,
             table_name text NOT NULL, before jsonb, after jsonb, PRIMARY KEY (pipeline, height, step));
         CREATE OR REPLACE FUNCTION {journal}() RETURNS trigger LANGUAGE plpgsql AS {}",
        literal(&body)
    )
}

/// Plays the orphaned entries backwards. A cascade is recorded after the change that caused it, so an
/// entry that a foreign key refuses is put off until a later one has made room for it.
fn replay_sql(work: &Work<'_>, checkpoint: &Checkpoint, cases: &str) -> String {
    let (journal, pipeline) = (work.name(JOURNAL), literal(&checkpoint.pipeline));
    let orphaned = format!(
        "FROM {journal} WHERE pipeline = {pipeline} AND height >= {}",
        checkpoint.cursor().next_height
    );
    let body = format!(
        "#variable_conflict use_column
         DECLARE _entry {journal}; _next {journal}; _put_off {journal}[] := '{{}}'; _trying {journal}[];
         BEGIN
             FOR _next IN SELECT * {orphaned} ORDER BY height DESC, step DESC LOOP
                 _put_off := _next || _put_off;
                 LOOP
                     _trying := _put_off;
                     _put_off := '{{}}';
                     FOREACH _entry IN ARRAY _trying LOOP
                         BEGIN
                             CASE _entry.table_name {cases} END CASE;
                         EXCEPTION WHEN foreign_key_violation THEN _put_off := _put_off || _entry;
                         END;
                     END LOOP;
                     EXIT WHEN cardinality(_put_off) IN (0, cardinality(_trying));
                 END LOOP;
             END LOOP;
             IF cardinality(_put_off) > 0 THEN
                 RAISE 'a foreign key keeps a change in % from being undone: declare every table that it links', (_put_off[1]).table_name;
             END IF;
             DELETE {orphaned};
         END"
    );
    format!("DO {}", literal(&body))
}

/// SQL that turns off the user's triggers on `tables`, and SQL that turns them on again.
async fn trigger_switches(work: &Work<'_>, tables: &[String]) -> Outcome<(String, String)> {
    let sql = "SELECT format('ALTER TABLE %s DISABLE TRIGGER %I;', tgrelid::regclass, tgname),
                      format('ALTER TABLE %s ENABLE %s TRIGGER %I;', tgrelid::regclass, CASE tgenabled WHEN 'A' THEN 'ALWAYS' END, tgname)
               FROM pg_trigger WHERE tgrelid = ANY ($1::text[]::regclass[]) AND tgenabled IN ('O', 'A')
                   AND NOT tgisinternal AND NOT starts_with(tgname, '_counterfoil_')";
    let names: Vec<_> = tables.iter().map(|table| work.name(table)).collect();
    let rows = work.tx.query(sql, &[&names]).await?;
    Ok(rows.iter().map(|row| (row.get::<_, &str>(0), row.get::<_, &str>(1))).unzip())
}

/// A declared table, as it is defined now.
struct Journaled<'a> {
    table: &'a str,
    columns: Vec<Attribute>,
}

impl<'a> Journaled<'a> {
    async fn read(work: &Work<'_>, table: &'a str) -> Outcome<Self> {
        let columns = attributes(work, table).await?;
        if columns.is_empty() {
            return Err(
                cannot_undo(table, "there is no such table. Create it in the handler's `setup`").into()
            );
        }
        if columns.iter().all(|column| column.key_place.is_none()) {
            return Err(cannot_undo(
                table,
                "it has no primary key, or a deferrable one. Give it a plain one",
            )
            .into());
        }
        Ok(Self { table, columns })
    }

    /// An image holds each value as text, which every type reads back exactly.
    fn trigger_sql(&self, work: &Work<'_>, pipeline: &str) -> String {
        let pair =
            |column: &Attribute| format!("{}, ($1).{}::text", literal(&column.name), quoted(&column.name));
        let image =
            format!("jsonb_object(ARRAY[{}])", self.columns.iter().map(pair).collect::<Vec<_>>().join(", "));
        let arguments = [pipeline, self.table, &image].map(literal).join(", ");
        let (table, function) = (work.name(self.table), work.name(JOURNAL));
        let action = format!(
            "WHEN (current_setting('counterfoil.height', true) <> '') EXECUTE FUNCTION {function}({arguments})"
        );
        format!(
            "CREATE OR REPLACE TRIGGER {JOURNAL} AFTER INSERT OR UPDATE OR DELETE ON {table} FOR EACH ROW {action};
             CREATE OR REPLACE TRIGGER {JOURNAL}_truncate BEFORE TRUNCATE ON {table} {action}"
        )
    }

    /// The arm of the replay's CASE that reverses one entry of this table.
    fn restore_case(&self, work: &Work<'_>) -> String {
        let value = |image: &str, column: &Attribute| {
            format!("(_entry.{image} ->> {})::{}", literal(&column.name), column.ty)
        };
        // A column that was added since has no place in the image.
        let old_value = |column: &Attribute, otherwise: &str| {
            format!(
                "CASE WHEN _entry.before ? {} THEN {} ELSE {otherwise} END",
                literal(&column.name),
                value("before", column)
            )
        };
        let list = |columns: &mut dyn Iterator<Item = String>, separator| {
            columns.collect::<Vec<_>>().join(separator)
        };
        let key = self.columns.iter().filter(|column| column.key_place.is_some());
        let row = list(
            &mut key.map(|column| format!("{} = {}", quoted(&column.name), value("after", column))),
            " AND ",
        );
        let values = list(
            &mut self
                .columns
                .iter()
                .map(|column| old_value(column, column.default.as_deref().unwrap_or("NULL"))),
            ", ",
        );
        let settable = self.columns.iter().filter(|column| !column.always_identity);
        let set = list(
            &mut settable.map(|column| {
                format!("{} = {}", quoted(&column.name), old_value(column, &quoted(&column.name)))
            }),
            ", ",
        );
        let (table, columns) =
            (work.name(self.table), quoted_list(self.columns.iter().map(|column| &column.name)));
        let update =
            if set.is_empty() { "NULL".into() } else { format!("UPDATE {table} SET {set} WHERE {row}") };
        format!(
            "WHEN {} THEN
                 IF _entry.before IS NULL THEN DELETE FROM {table} WHERE {row};
                 ELSIF _entry.after IS NULL THEN INSERT INTO {table} ({columns}) OVERRIDING SYSTEM VALUE VALUES ({values});
                 ELSE {update};
                 END IF;\n",
            literal(self.table)
        )
    }
}

/// Empties declared tables, and their part of the journal.
pub(super) async fn forget(work: &Work<'_>, pipeline: &str, tables: Vec<&str>) -> Outcome<()> {
    let mut existing = Vec::new();
    for table in tables {
        if exists(&work.tx, &work.name(table)).await? {
            existing.push(work.name(table));
        }
    }
    if !existing.is_empty() {
        work.tx.batch_execute(&format!("TRUNCATE {}", existing.join(", "))).await?;
    }
    if exists(&work.tx, &work.name(JOURNAL)).await? {
        work.tx
            .execute(&format!("DELETE FROM {} WHERE pipeline = $1", work.name(JOURNAL)), &[&pipeline])
            .await?;
    }
    Ok(())
}
