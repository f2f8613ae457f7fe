//! The user's own code in SQLite's transaction, with tables that undo themselves.
//!
//! Temporary triggers copy each change that an unfinalized block makes in a declared table into that
//! table's journal: the old row, or the key of a row that did not exist. For each key, the earliest
//! entry after the fork says what to put back.

use super::{Fault, Outcome, Writer, is_transient, tables};
use crate::shared::{cannot_undo, declared, literal, quoted, quoted_list};
use counterfoil_core::{
    BoxError, Checkpoint, Cursor, Error, Events, Located, OwnedTable,
    table::{RESERVED_PREFIX, Reject, Schema},
};
use rusqlite::{Transaction, config::DbConfig};
use std::sync::Arc;

/// Holds the height being written, while that block is unfinalized.
const JOURNALING: &str = "_counterfoil_journaling";

type Handle<T> = Box<dyn FnMut(&Transaction<'_>, &[T]) -> Result<(), BoxError> + Send>;
type Hook = Box<dyn FnMut(&Transaction<'_>, Cursor) -> Result<(), BoxError> + Send>;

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
    pub fn new(handle: impl FnMut(&Transaction<'_>, &[T]) -> Result<(), BoxError> + Send + 'static) -> Self {
        Self { handle: Box::new(handle), setup: String::new(), declared: Vec::new(), on_rollback: None }
    }

    /// SQL to run at every start, such as `CREATE TABLE IF NOT EXISTS`.
    pub fn setup(mut self, sql: &str) -> Self {
        self.setup = format!("{}{sql};\n", self.setup);
        self
    }

    /// Makes `table` the pipeline's own, and has every insert, update and delete in it undone on a fork.
    /// It needs a primary key.
    pub fn declare(mut self, table: &str) -> Self {
        self.declared.push(table.to_owned());
        self
    }

    /// Undoes anything else on a fork, in the same transaction. All from the cursor's `next_height` on
    /// must go. Foreign keys are not enforced meanwhile if any table is declared.
    pub fn on_rollback(
        mut self,
        hook: impl FnMut(&Transaction<'_>, Cursor) -> Result<(), BoxError> + Send + 'static,
    ) -> Self {
        self.on_rollback = Some(Box::new(hook));
        self
    }
}

/// A full disk is no fault of the handler's, so it is waited out like any other.
fn handler_fault(error: BoxError) -> Fault {
    match error.downcast::<rusqlite::Error>() {
        Ok(error) if is_transient(&error) => Fault::Sqlite(*error),
        Ok(error) => Error::Handler(error).into(),
        Err(error) => Error::Handler(error).into(),
    }
}

fn journal(table: &str) -> String {
    format!("{RESERVED_PREFIX}undo_{table}")
}

impl<T: Located> Writer for Handler<T> {
    type Batch = Events<T>;

    fn tables(&self) -> Vec<(OwnedTable, Option<Arc<Schema>>)> {
        self.declared.iter().map(|table| (declared(table), None)).collect()
    }

    fn prepare(&mut self, tx: &Transaction<'_>) -> Outcome<()> {
        tx.execute_batch(&self.setup).map_err(|error| handler_fault(error.into()))?;
        tx.execute_batch(&format!("CREATE TEMP TABLE {JOURNALING} (height INTEGER)"))?;
        self.declared.iter().try_for_each(|table| Journaled::read(tx, table)?.watch(tx))
    }

    fn write(&mut self, tx: &Transaction<'_>, batch: Events<T>, checkpoint: &Checkpoint) -> Outcome<()> {
        let floor_height = checkpoint.trail.floor().next_height;
        for (height, events) in batch.undo_units(floor_height) {
            height
                .map(|height| tx.execute(&format!("INSERT INTO {JOURNALING} VALUES (?)"), [height as i64]))
                .transpose()?;
            (self.handle)(tx, events).map_err(handler_fault)?;
            tx.execute(&format!("DELETE FROM {JOURNALING}"), [])?;
        }
        for table in &self.declared {
            let sql = format!("DELETE FROM {} WHERE _counterfoil_height < ?", quoted(&journal(table)));
            tx.prepare_cached(&sql)?.execute([floor_height as i64])?;
        }
        Ok(Reject::chunk(&checkpoint.pipeline, &batch.rejects)
            .iter()
            .try_for_each(|chunk| tables::insert(tx, chunk))?)
    }

    fn undo(&mut self, tx: &Transaction<'_>, checkpoint: &Checkpoint) -> Outcome<()> {
        let cursor = checkpoint.cursor();
        // What the user's triggers did in declared tables is itself being undone.
        tx.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_TRIGGER, false)?;
        let restored = self
            .declared
            .iter()
            .try_for_each(|table| Journaled::read(tx, table)?.restore(tx, cursor.next_height));
        tx.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_TRIGGER, true)?;
        restored?;
        self.on_rollback.as_mut().map_or(Ok(()), |hook| hook(tx, cursor).map_err(handler_fault))
    }
}

/// A declared table, as it is defined now.
struct Journaled<'a> {
    table: &'a str,
    columns: Vec<String>,
    key: Vec<String>,
}

impl<'a> Journaled<'a> {
    fn read(tx: &Transaction<'_>, table: &'a str) -> Outcome<Self> {
        let columns = tables::columns(tx, table)?;
        let key: Vec<_> =
            columns.iter().filter(|(_, _, place)| *place > 0).map(|(name, ..)| name.clone()).collect();
        match (columns.is_empty(), key.is_empty()) {
            (true, _) => {
                Err(cannot_undo(table, "there is no such table. Create it in the handler's `setup`").into())
            }
            (_, true) => Err(cannot_undo(table, "it has no primary key. Give it one").into()),
            _ => Ok(Self { table, columns: columns.into_iter().map(|(name, ..)| name).collect(), key }),
        }
    }

    /// Creates the journal, gives it any column that the table has gained, and sets the triggers.
    fn watch(&self, tx: &Transaction<'_>) -> Outcome<()> {
        let name = journal(self.table);
        let (table, journal) = (quoted(self.table), quoted(&name));
        tx.execute_batch(&format!(
            "CREATE TABLE IF NOT EXISTS {journal} (_counterfoil_order INTEGER PRIMARY KEY, \
             _counterfoil_height INTEGER NOT NULL, _counterfoil_existed INTEGER NOT NULL);
             CREATE INDEX IF NOT EXISTS {} ON {journal} (_counterfoil_height)",
            quoted(&format!("{RESERVED_PREFIX}heights_{}", self.table)),
        ))?;
        let journaled = tables::columns(tx, &name)?;
        for column in self.columns.iter().filter(|column| journaled.iter().all(|(name, ..)| name != *column))
        {
            // Entries from before the column was added stand for rows that now have its default.
            let sql = "SELECT coalesce(dflt_value, 'NULL') FROM pragma_table_info(?) WHERE name = ?";
            let default: String = tx.query_row(sql, (self.table, column), |row| row.get(0))?;
            tx.execute_batch(&format!(
                "ALTER TABLE {journal} ADD {0}; UPDATE {journal} SET {0} = {default}",
                quoted(column)
            ))?;
        }
        let entry = |row: &str, existed: u8, columns: &[String]| {
            let values: Vec<_> = columns.iter().map(|column| format!("{row}.{}", quoted(column))).collect();
            format!(
                "INSERT INTO {journal} (_counterfoil_height, _counterfoil_existed, {}) SELECT height, {existed}, {} FROM {JOURNALING};",
                quoted_list(columns),
                values.join(", "),
            )
        };
        let null_key: Vec<_> =
            self.key.iter().map(|column| format!("new.{} IS NULL", quoted(column))).collect();
        let refusal =
            literal(&format!("a row of {} has NULL in its primary key, and could not be undone", self.table));
        let old_row = entry("old", 1, &self.columns);
        let new_key = format!(
            "SELECT RAISE(ABORT, {refusal}) WHERE {}; {}",
            null_key.join(" OR "),
            entry("new", 0, &self.key)
        );
        for (change, body) in
            [("INSERT", new_key.clone()), ("UPDATE", format!("{old_row} {new_key}")), ("DELETE", old_row)]
        {
            tx.execute_batch(&format!(
                "CREATE TEMP TRIGGER {} AFTER {change} ON main.{table} WHEN EXISTS (SELECT 1 FROM {JOURNALING}) BEGIN {body} END",
                quoted(&format!("{name}_{change}")),
            ))?;
        }
        Ok(())
    }

    fn restore(&self, tx: &Transaction<'_>, first_height: u64) -> Outcome<()> {
        let (table, journal) = (quoted(self.table), quoted(&journal(self.table)));
        let (columns, key) = (quoted_list(&self.columns), quoted_list(&self.key));
        let orphaned = format!("FROM {journal} WHERE _counterfoil_height >= {first_height}");
        Ok(tx.execute_batch(&format!(
            "DELETE FROM {table} WHERE ({key}) IN (SELECT {key} {orphaned});
             INSERT INTO {table} ({columns}) SELECT {columns} FROM {journal} WHERE _counterfoil_existed
                 AND _counterfoil_order IN (SELECT min(_counterfoil_order) {orphaned} GROUP BY {key});
             DELETE {orphaned}"
        ))?)
    }
}

/// Empties a declared table, and drops its journal.
pub(super) fn forget(tx: &Transaction<'_>, table: &str) -> rusqlite::Result<()> {
    if tx.table_exists(None, table)? {
        tx.execute(&format!("DELETE FROM {}", quoted(table)), [])?;
    }
    tx.execute_batch(&format!("DROP TABLE IF EXISTS {}", quoted(&journal(table))))
}
