//! What follows from a pipeline's events in a database with transactions: sums, latest rows and indexes.
//!
//! All of it goes by the checkpoint's question, and changes in the transaction that stores the checkpoint.

use crate::{
    outbox,
    shared::{Positioned, quoted, quoted_list},
    sql::Dialect,
};
use counterfoil_core::{
    Checkpoint, Error, Question,
    table::{
        Chunk, Column, ColumnType, Delta, Derived, FEEDS_COLUMN, Key, Latest, RESERVED_PREFIX, Schema, Sum,
        hash,
    },
};
use std::{
    collections::BTreeMap,
    ops::RangeInclusive,
    sync::Arc,
    thread::{Builder, JoinHandle},
};

/// Stored rows are added up, or taken back, this many at a time.
const ROWS_FOLDED_AT_ONCE: usize = 200_000;
/// Fewer rows are not worth a thread.
const LEAST_ROWS_FOLDED_APART: usize = 5000;

/// An open transaction.
pub(crate) trait Transact {
    /// The database's error, or our own.
    type Fault: From<Error>;
    const DIALECT: Dialect;

    /// The name of `table` in SQL.
    fn name(&self, table: &str) -> String;
    /// Whether there is a table or an index of that name.
    async fn has(&self, name: &str) -> Result<bool, Self::Fault>;
    async fn run(&self, sql: &str) -> Result<(), Self::Fault>;
    /// The rows of a query for plain text.
    async fn read(&self, schema: &Arc<Schema>, sql: &str) -> Result<Chunk, Self::Fault>;
    /// Creates the table if it is missing.
    async fn create(&self, schema: &Schema) -> Result<(), Self::Fault>;
    /// Inserts `chunks`, which are all of one table.
    async fn insert(&self, chunks: &[Chunk]) -> Result<(), Self::Fault>;
    /// Changes the totals, and removes those that no row feeds any more.
    async fn add(&self, sum: &Sum, deltas: &[Delta]) -> Result<(), Self::Fault>;
}

/// The derived tables as they are stored, given the tables of events.
pub(crate) fn schemas(question: &Question, tables: &[Arc<Schema>], dialect: Dialect) -> Vec<Arc<Schema>> {
    let stored = |derived: &Derived| {
        let mut schema = Arc::unwrap_or_clone(derived.schema(tables)?);
        schema.columns.extend(
            matches!(derived, Derived::Sum(_)).then(|| Column::new(FEEDS_COLUMN, ColumnType::Int(64))),
        );
        // PostgreSQL refuses a long value in a primary key. There is one writer, so the key stays unique without.
        if dialect == Dialect::Postgres && schema.key.iter().any(|&place| schema.columns[place].is_unbounded)
        {
            schema.key.clear();
        }
        Some(Arc::new(schema))
    };
    question.derived.iter().filter(|_| !tables.is_empty()).filter_map(stored).collect()
}

/// Creates the derived tables that are missing, and the outbox.
pub(crate) async fn prepare<T: Transact>(
    tx: &T,
    first: &Checkpoint,
    tables: &[Arc<Schema>],
) -> Result<(), T::Fault> {
    for schema in schemas(&first.question, tables, T::DIALECT) {
        tx.create(&schema).await?;
    }
    create_indexes(tx, &first.question, Need::Always).await?;
    outbox::prepare(tx, &first.question).await
}

/// Inserts `chunks`, and all that follows from them.
pub(crate) async fn write<T: Transact>(
    tx: &T,
    checkpoint: &Checkpoint,
    mut chunks: Vec<Chunk>,
) -> Result<(), T::Fault> {
    chunks.sort_by(|a, b| a.schema.name.cmp(&b.schema.name));
    let mut folding = Folding::start(&checkpoint.question, &chunks);
    for table in Vec::from_iter(chunks.chunk_by(|a, b| a.schema.name == b.schema.name)) {
        tx.insert(table).await?;
    }
    for derived in &checkpoint.question.derived {
        match derived {
            Derived::Sum(sum) => tx.add(sum, &folding.take(sum, &chunks)).await?,
            Derived::Latest(latest) => {
                let heights =
                    chunks.iter().filter(|chunk| chunk.schema.name == latest.table).map(Chunk::heights);
                if let Some(heights) = heights.reduce(|first, last| *first.start()..=*last.end()) {
                    tx.run(&LatestSql::new(tx, checkpoint, latest).take_in(heights)).await?;
                }
            }
        }
    }
    outbox::announce(tx, checkpoint, &chunks).await
}

/// The adding up of a large commit's rows, on other threads, while the database inserts them.
struct Folding(BTreeMap<String, JoinHandle<Vec<Delta>>>);

impl Folding {
    fn start(question: &Question, chunks: &[Chunk]) -> Self {
        let is_large = chunks.iter().map(Chunk::row_count).sum::<usize>() >= LEAST_ROWS_FOLDED_APART;
        let start = |derived: &Derived| {
            let Derived::Sum(sum) = derived.clone() else { return None };
            let chunks = chunks.to_vec();
            Some((sum.name.clone(), Builder::new().spawn(move || sum.deltas(&chunks, false)).ok()?))
        };
        Self(question.derived.iter().filter(|_| is_large).filter_map(start).collect())
    }

    fn take(&mut self, sum: &Sum, chunks: &[Chunk]) -> Vec<Delta> {
        self.0
            .remove(&sum.name)
            .and_then(|thread| thread.join().ok())
            .unwrap_or_else(|| sum.deltas(chunks, false))
    }
}

/// Deletes the rows past the cursor of `checkpoint`, and undoes all that followed from them.
pub(crate) async fn undo<T: Transact>(tx: &T, checkpoint: &Checkpoint) -> Result<(), T::Fault> {
    let first_height = checkpoint.cursor().next_height;
    create_indexes(tx, &checkpoint.question, Need::ToUndo).await?;
    for derived in &checkpoint.question.derived {
        match derived {
            Derived::Sum(sum) => fold_stored(tx, checkpoint, sum, first_height, true).await?,
            Derived::Latest(latest) => {
                tx.run(&LatestSql::new(tx, checkpoint, latest).undo(first_height)).await?
            }
        }
    }
    for rows in Vec::from_iter(Positioned::all(checkpoint)) {
        tx.run(&format!("DELETE FROM {} WHERE {}", tx.name(rows.table), rows.condition(">=", first_height)))
            .await?;
    }
    outbox::retract(tx, checkpoint).await
}

/// Fills each new derived table from the stored rows, and drops the indexes and queues that are no longer asked for.
pub(crate) async fn grow<T: Transact>(
    tx: &T,
    stored: &Checkpoint,
    grown: &Checkpoint,
) -> Result<(), T::Fault> {
    for derived in &grown.question.derived {
        match derived {
            _ if stored.question.table_names().any(|name| name == derived.name()) => {}
            Derived::Sum(sum) => fold_stored(tx, grown, sum, 0, false).await?,
            Derived::Latest(latest) => {
                tx.run(&LatestSql::new(tx, grown, latest).take_in(0..=i64::MAX as u64)).await?
            }
        }
    }
    forget(tx, stored, &grown.question).await
}

/// Drops all of `stored` that `kept` does not have. The tables that a handler keeps are left to their sink.
pub(crate) async fn forget<T: Transact>(
    tx: &T,
    stored: &Checkpoint,
    kept: &Question,
) -> Result<(), T::Fault> {
    let wanted = indexes(tx, kept);
    let mut sql =
        Vec::from_iter(indexes(tx, &stored.question).into_keys().filter(|name| !wanted.contains_key(name)));
    sql.iter_mut().for_each(|name| *name = format!("DROP INDEX IF EXISTS {}", tx.name(name)));
    let tables = Positioned::all(stored).filter(|rows| rows.pipeline.is_none()).map(|rows| rows.table);
    let gone = tables.chain(stored.question.derived.iter().map(Derived::name));
    let gone = Vec::from_iter(gone.filter(|table| kept.table_names().all(|name| name != *table)));
    sql.extend(gone.iter().map(|table| format!("DROP TABLE IF EXISTS {}", tx.name(table))));
    if !gone.is_empty() || kept.tables.is_empty() {
        let rejects = Positioned::rejects(stored);
        sql.push(format!("DELETE FROM {} WHERE {}", tx.name(rejects.table), rejects.not_of(kept)));
    }
    tx.run(&sql.join(";")).await?;
    outbox::forget(tx, stored, kept).await
}

/// Adds to `sum` what the stored rows from `first_height` on give it, or takes that back.
async fn fold_stored<T: Transact>(
    tx: &T,
    checkpoint: &Checkpoint,
    sum: &Sum,
    first_height: u64,
    is_undone: bool,
) -> Result<(), T::Fault> {
    for rows in Vec::from_iter(
        Positioned::all(checkpoint).filter(|rows| sum.terms.iter().any(|term| term.table == rows.table)),
    ) {
        let position = [rows.height_column, rows.index_column];
        let mut columns = Vec::from(position.map(|name| Column::new(name, ColumnType::ORDINAL)));
        columns.extend(
            sum.terms.iter().filter(|term| term.table == rows.table).flat_map(|term| term.columns()).cloned(),
        );
        let schema = Arc::new(Schema { name: rows.table.into(), columns, key: vec![0, 1] });
        let (select, position) = (
            T::DIALECT.select(&schema, &tx.name(rows.table)),
            position.map(|name| format!("t.{}", quoted(name))).join(", "),
        );
        let mut after = format!("{first_height}, -1");
        loop {
            let sql = format!(
                "{select} WHERE ({position}) > ({after}) ORDER BY {position} LIMIT {ROWS_FOLDED_AT_ONCE}"
            );
            let chunk = tx.read(&schema, &sql).await?;
            tx.add(sum, &sum.deltas(std::slice::from_ref(&chunk), is_undone)).await?;
            if chunk.row_count() < ROWS_FOLDED_AT_ONCE {
                break;
            }
            let last = chunk.position(ROWS_FOLDED_AT_ONCE - 1);
            after = format!("{}, {}", last.height, last.index);
        }
    }
    Ok(())
}

/// The parts of the statements that keep one table of latest rows.
struct LatestSql<'a> {
    dialect: Dialect,
    latest: &'a Latest,
    table: String,
    events: String,
    height: String,
    index: String,
}

impl<'a> LatestSql<'a> {
    fn new<T: Transact>(tx: &T, checkpoint: &Checkpoint, latest: &'a Latest) -> Self {
        let rows =
            Positioned::all(checkpoint).find(|rows| rows.table == latest.table).expect("a checked table");
        let (height, index) = (quoted(rows.height_column), quoted(rows.index_column));
        Self {
            dialect: T::DIALECT,
            latest,
            table: tx.name(&latest.name),
            events: tx.name(&latest.table),
            height,
            index,
        }
    }

    /// Each part of the key, as `show` puts it from the part's place, its column here, and its value in the event
    /// `row`.
    fn keys(&self, row: &str, joint: &str, show: impl Fn(usize, String, String) -> String) -> String {
        let key = |(place, (name, key)): (usize, &(String, Key))| {
            show(place, quoted(name), self.dialect.key(key, row))
        };
        Vec::from_iter(self.latest.keys.iter().enumerate().map(key)).join(joint)
    }

    /// The start of an insert of the events `e`.
    fn insert(&self) -> String {
        let periods = self.latest.keys.iter().filter(|(_, key)| key.period.is_some());
        let periods = String::from_iter(periods.map(|(_, key)| format!(", {}", self.dialect.key(key, "e."))));
        format!("INSERT INTO {} SELECT e.*{periods}", self.table)
    }

    /// A statement that removes the keys of the events that meet `condition`.
    fn remove(&self, condition: &str) -> String {
        let (ours, theirs) =
            (self.keys("", ", ", |_, name, _| name), self.keys("p.", ", ", |_, _, value| value));
        format!(
            "DELETE FROM {} WHERE ({ours}) IN (SELECT {theirs} FROM {} p WHERE {condition})",
            self.table, self.events
        )
    }

    /// Takes in the events at `heights`. A key whose row lies past them, as after a backfill, keeps that row.
    fn take_in(&self, heights: RangeInclusive<u64>) -> String {
        let Self { table, events, height, index, .. } = self;
        let range = format!("BETWEEN {} AND {}", heights.start(), heights.end());
        let (keys, known) = (
            self.keys("p.", ", ", |_, _, value| value),
            self.keys("p.", " AND ", |_, _, value| value + " IS NOT NULL"),
        );
        let same = self.keys("e.", " AND ", |_, name, value| format!("l.{name} = {value}"));
        format!(
            "{} AND {height} <= {};
             {} FROM (SELECT p.{height} AS h, p.{index} AS i,
                 row_number() OVER (PARTITION BY {keys} ORDER BY p.{height} DESC, p.{index} DESC) AS place
               FROM {events} p WHERE p.{height} {range} AND {known}) n
             JOIN {events} e ON e.{height} = n.h AND e.{index} = n.i
             WHERE n.place = 1 AND e.{height} {range} AND NOT EXISTS (SELECT 1 FROM {table} l WHERE {same})",
            self.remove(&format!("p.{height} {range}")),
            heights.end(),
            self.insert(),
        )
    }

    /// Gives each key of the events from `first_height` on the newest row that it had before, by one seek.
    fn undo(&self, first_height: u64) -> String {
        let Self { events, height, index, .. } = self;
        let orphaned = format!("p.{height} >= {first_height}");
        let keys = self.keys("p.", ", ", |place, _, value| format!("{value} AS k{place}"));
        let same = self.keys("p.", " AND ", |place, _, value| format!("{value} = k.k{place}"));
        let newest = format!(
            "FROM {events} p WHERE {same} AND p.{height} < {first_height} ORDER BY p.{height} DESC, p.{index} DESC LIMIT 1"
        );
        let joined = match self.dialect {
            Dialect::Postgres => format!("LATERAL (SELECT p.* {newest}) e"),
            _ => format!("{events} e ON (e.{height}, e.{index}) = (SELECT p.{height}, p.{index} {newest})"),
        };
        let orphans = format!("(SELECT DISTINCT {keys} FROM {events} p WHERE {orphaned}) k");
        format!("{}; {} FROM {orphans} CROSS JOIN {joined}", self.remove(&orphaned), self.insert())
    }
}

/// When an index must exist.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Need {
    Always,
    ToUndo,
    AfterBackfill,
}

/// Creates the indexes that are missing and needed by `now`.
pub(crate) async fn create_indexes<T: Transact>(
    tx: &T,
    question: &Question,
    now: Need,
) -> Result<(), T::Fault> {
    for (name, (need, table, definition)) in indexes(tx, question) {
        if need <= now && !tx.has(&name).await? {
            if now == Need::AfterBackfill {
                tracing::info!("{table}: building an index on {definition:.80}");
            }
            tx.run(&format!("CREATE INDEX {} ON {} {definition}", quoted(&name), tx.name(&table))).await?;
            if now != Need::Always && T::DIALECT == Dialect::Postgres {
                tx.run(&format!("ANALYZE {}", tx.name(&table))).await?;
            }
        }
    }
    Ok(())
}

/// Each index by its name, with its table and its definition.
fn indexes<T: Transact>(_: &T, question: &Question) -> BTreeMap<String, (Need, String, String)> {
    let mut indexes = BTreeMap::new();
    let mut add = |need: Need, table: &str, keys: &[Key], is_sorted: bool| {
        let part = |key: &Key| match T::DIALECT.key(key, "") {
            value if is_sorted => T::DIALECT.sortable(key.column.ty, &value),
            value => value,
        };
        // The position makes a key's rows lie in chain order. SQLite adds it by itself.
        let events =
            question.tables.iter().filter(|owned| owned.name == table && T::DIALECT == Dialect::Postgres);
        let position = events.flat_map(|owned| &owned.position_columns).map(quoted_list);
        let definition =
            match keys.iter().find(|key| key.column.is_unbounded && T::DIALECT == Dialect::Postgres) {
                Some(long) => format!("USING hash ({})", part(long)),
                None if need == Need::Always => return,
                None => format!("({})", Vec::from_iter(keys.iter().map(part).chain(position)).join(", ")),
            };
        let name =
            format!("{RESERVED_PREFIX}index_{:016x}", hash(format!("{table} {definition}").as_bytes()));
        indexes.entry(name).or_insert((need, table.to_owned(), definition));
    };
    let plain = |column: &Column| Key { column: column.clone(), period: None };
    for derived in &question.derived {
        let keys = match derived {
            Derived::Sum(sum) => Vec::from_iter(sum.keys.iter().map(plain)),
            Derived::Latest(latest) => Vec::from_iter(latest.keys.iter().map(|(_, key)| key.clone())),
        };
        add(Need::Always, derived.name(), &keys, false);
        if let Derived::Latest(latest) = derived {
            add(Need::ToUndo, &latest.table, &keys, false);
        }
    }
    for index in &question.indexes {
        // The two differ only for SQLite's wide integers: one finds a value, and the other a range or an order.
        for is_sorted in [false, true] {
            add(
                Need::AfterBackfill,
                &index.table,
                &Vec::from_iter(index.columns.iter().map(plain)),
                is_sorted,
            );
        }
    }
    indexes
}
