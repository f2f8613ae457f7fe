//! Tables of events in SQLite.

use super::{Fault, Outcome, Writer, now};
use crate::{
    Tables,
    shared::{Found, Shape, quoted, quoted_list},
    sql::Dialect,
    upkeep::{self, Transact},
};
use counterfoil_core::{
    Checkpoint, Error, OwnedTable,
    table::{
        Chunk, Column, ColumnType, Delta, FEEDS_COLUMN, Rows, Schema, Sum, TOTAL_COLUMN, TextRows, Total,
        Value, format_time,
    },
};
use rusqlite::{
    Connection, OptionalExtension, Transaction, params_from_iter,
    types::{Null, Value as Stored, ValueRef},
};
use std::sync::Arc;

/// Rows in one INSERT. More rows to a statement saves little more.
const ROWS_PER_INSERT: usize = 32;
/// SQLite takes no more parameters than this in one statement.
const MAX_PARAMETERS: usize = 32_766;

impl Writer for Tables {
    type Batch = Rows;

    fn tables(&self) -> Vec<(OwnedTable, Option<Arc<Schema>>)> {
        self.0.iter().map(|schema| (schema.owned(), Some(schema.clone()))).collect()
    }

    fn prepare(&mut self, tx: &Transaction<'_>) -> Outcome<()> {
        Ok(self.0.iter().try_for_each(|schema| create(tx, schema))?)
    }

    fn write(&mut self, tx: &Transaction<'_>, rows: Rows, checkpoint: &Checkpoint) -> Outcome<()> {
        now(upkeep::write(&**tx, checkpoint, rows.into_chunks(&checkpoint.pipeline)))
    }

    fn undo(&mut self, _: &Transaction<'_>, _: &Checkpoint) -> Outcome<()> {
        Ok(())
    }
}

/// Wide integers are TEXT, because any numeric type would let SQLite round them to floats.
fn type_name(column: &Column) -> String {
    match column.ty {
        ColumnType::Bool | ColumnType::Int(_) | ColumnType::Uint(_) if !column.ty.is_wide() => {
            "INTEGER".into()
        }
        _ => "TEXT".into(),
    }
}

pub(super) fn shape(schema: &Schema) -> Shape {
    Shape::of(schema, type_name)
}

pub(super) fn create(connection: &Connection, schema: &Schema) -> rusqlite::Result<()> {
    let define = |column: &Column| {
        let constraint = if column.nullable { "" } else { " NOT NULL" };
        let note = column.note.map(|note| format!(" -- {note}")).unwrap_or_default();
        format!("  {} {}{constraint},{note}\n", quoted(&column.name), type_name(column))
    };
    let (columns, key) =
        (schema.columns.iter().map(define).collect::<String>(), quoted_list(schema.key_names()));
    let table = quoted(&schema.name);
    connection.execute_batch(&match key.is_empty() {
        true => format!("CREATE TABLE IF NOT EXISTS {table} (\n{}\n)", columns.trim_end_matches([',', '\n'])),
        false => {
            format!("CREATE TABLE IF NOT EXISTS {table} (\n{columns}  PRIMARY KEY ({key})\n) WITHOUT ROWID")
        }
    })
}

/// A table's stored columns: name, type, and place in the primary key counting from 1, or 0.
pub(super) fn columns(connection: &Connection, table: &str) -> rusqlite::Result<Vec<(String, String, u32)>> {
    let mut query =
        connection.prepare("SELECT name, upper(type), pk FROM pragma_table_info(?) ORDER BY cid")?;
    query.query_map([table], |row| row.try_into())?.collect()
}

pub(super) fn find(connection: &Connection, table: &str) -> rusqlite::Result<Option<Found>> {
    let mut columns = columns(connection, table)?;
    if columns.is_empty() {
        return Ok(None);
    }
    let described = columns.iter().map(|(name, ty, _)| format!("{name} {ty}")).collect();
    columns.sort_by_key(|(_, _, place)| *place);
    let key = columns.into_iter().filter(|(_, _, place)| *place > 0).map(|(name, ..)| name).collect();
    let has_rows = connection.prepare(&format!("SELECT 1 FROM {} LIMIT 1", quoted(table)))?.exists([])?;
    Ok(Some(Found { shape: Shape { columns: described, key }, has_rows }))
}

pub(super) fn insert(connection: &Connection, chunk: &Chunk) -> rusqlite::Result<()> {
    let views = chunk.views();
    let most_rows = ROWS_PER_INSERT.min(MAX_PARAMETERS / views.len());
    let (mut decimal, mut time) = (String::new(), (i64::MIN, String::new()));
    let mut rows = 0..chunk.row_count();
    for rows_at_once in [most_rows, 1] {
        if rows.len() < rows_at_once {
            continue;
        }
        let tuples = vec![format!("({})", vec!["?"; views.len()].join(",")); rows_at_once].join(",");
        // OR ROLLBACK spares SQLite a journal for each statement, and any error ends the transaction anyway.
        let sql = format!("INSERT OR ROLLBACK INTO {} VALUES {tuples}", quoted(&chunk.schema.name));
        let mut statement = connection.prepare_cached(&sql)?;
        while rows.len() >= rows_at_once {
            let values =
                rows.by_ref().take(rows_at_once).flat_map(|row| views.iter().map(move |view| view.get(row)));
            for (value, parameter) in values.zip(1usize..) {
                match value {
                    Value::Null => statement.raw_bind_parameter(parameter, Null),
                    Value::Bool(value) => statement.raw_bind_parameter(parameter, value),
                    Value::Int(value) => statement.raw_bind_parameter(parameter, value),
                    Value::Text(value) => statement.raw_bind_parameter(parameter, value),
                    Value::Wide(value) => {
                        decimal.clear();
                        value.write_decimal(&mut decimal);
                        statement.raw_bind_parameter(parameter, &decimal)
                    }
                    Value::Time(seconds) => {
                        if time.0 != seconds {
                            time = (seconds, format_time(seconds));
                        }
                        statement.raw_bind_parameter(parameter, &time.1)
                    }
                }?;
            }
            statement.raw_execute()?;
        }
    }
    Ok(())
}

/// The value of the type `ty` whose plain text is `text`, as it is stored.
pub(super) fn stored_form(ty: ColumnType, text: &str) -> Stored {
    match if ty.is_wide() { Value::Text(text) } else { Value::read(ty, text) } {
        Value::Bool(value) => value.into(),
        Value::Int(number) => number.into(),
        Value::Time(seconds) => format_time(seconds).into(),
        _ => text.to_owned().into(),
    }
}

/// Takes `rows` until they end, or have reached `most_bytes`.
pub(super) fn read(
    mut rows: rusqlite::Rows<'_>,
    schema: &Arc<Schema>,
    most_bytes: usize,
) -> rusqlite::Result<TextRows> {
    let mut texts = TextRows::new(schema.clone());
    while texts.size_bytes() < most_bytes
        && let Some(row) = rows.next()?
    {
        for column in 0..schema.columns.len() {
            match row.get_ref(column)? {
                ValueRef::Null => texts.text(None),
                ValueRef::Integer(number) => texts.integer(number),
                value => texts.text(Some(value.as_str().unwrap_or("\0"))),
            }
        }
    }
    Ok(texts)
}

impl Transact for Connection {
    type Fault = Fault;
    const DIALECT: Dialect = Dialect::Sqlite;

    fn name(&self, table: &str) -> String {
        quoted(table)
    }

    async fn has(&self, name: &str) -> Outcome<bool> {
        Ok(self.prepare_cached("SELECT 1 FROM sqlite_schema WHERE name = ?")?.exists([name])?)
    }

    async fn run(&self, sql: &str) -> Outcome<()> {
        Ok(self.execute_batch(sql)?)
    }

    async fn read(&self, schema: &Arc<Schema>, sql: &str) -> Outcome<Chunk> {
        Ok(read(self.prepare(sql)?.query([])?, schema, usize::MAX)?.finish())
    }

    async fn create(&self, schema: &Schema) -> Outcome<()> {
        Ok(create(self, schema)?)
    }

    async fn insert(&self, chunks: &[Chunk]) -> Outcome<()> {
        Ok(chunks.iter().try_for_each(|chunk| insert(self, chunk))?)
    }

    /// SQLite cannot add wide integers, so each total is read, and written back.
    async fn add(&self, sum: &Sum, deltas: &[Delta]) -> Outcome<()> {
        let (table, parts) = (quoted(&sum.name), sum.keys.len());
        let key =
            sum.keys.iter().zip(1..).map(|(key, number)| format!("{} = ?{number} AND ", quoted(&key.name)));
        let key = format!("WHERE {}true", String::from_iter(key));
        let mut select =
            self.prepare_cached(&format!("SELECT {TOTAL_COLUMN}, {FEEDS_COLUMN} FROM {table} {key}"))?;
        let mut insert = self.prepare_cached(&format!(
            "INSERT OR ROLLBACK INTO {table} VALUES ({}?, ?)",
            "?, ".repeat(parts)
        ))?;
        let set = format!("SET {TOTAL_COLUMN} = ?{}, {FEEDS_COLUMN} = ?{}", parts + 1, parts + 2);
        let mut update = self.prepare_cached(&format!("UPDATE OR ROLLBACK {table} {set} {key}"))?;
        let mut delete = self.prepare_cached(&format!("DELETE FROM {table} {key}"))?;
        for delta in deltas {
            let key = || delta.key().zip(&sum.keys).map(|(text, column)| stored_form(column.ty, text));
            let read = |row: &rusqlite::Row<'_>| {
                Ok((Total::parse(row.get_ref(0)?.as_str().unwrap_or("?")), row.get::<_, i64>(1)?))
            };
            let found = select.query_row(params_from_iter(key()), read).optional()?;
            let (total, feeds) = found.unwrap_or((Some(Total::default()), 0));
            let total = total.ok_or_else(|| {
                Error::NeedsReset(format!("a total in `{}` is not a whole number", sum.name))
            })?;
            let row = params_from_iter(
                key().chain([total.plus(delta.amount).to_string().into(), (feeds + delta.feeds).into()]),
            );
            match found {
                _ if feeds + delta.feeds <= 0 => delete.execute(params_from_iter(key())),
                Some(_) => update.execute(row),
                None => insert.execute(row),
            }?;
        }
        Ok(())
    }
}
