//! Tables of events in SQLite.

use super::{Outcome, Writer};
use crate::{
    Tables,
    shared::{Found, Shape, quoted, quoted_list},
};
use chrono::{DateTime, SecondsFormat};
use counterfoil_core::{
    Checkpoint, OwnedTable,
    table::{Chunk, Column, ColumnType, Rows, Schema, Value},
};
use rusqlite::{Connection, Transaction, types::Null};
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
        Ok(rows.into_chunks(&checkpoint.pipeline).iter().try_for_each(|chunk| insert(tx, chunk))?)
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
    connection.execute_batch(&format!(
        "CREATE TABLE IF NOT EXISTS {table} (\n{columns}  PRIMARY KEY ({key})\n) WITHOUT ROWID"
    ))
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
                            let instant =
                                DateTime::from_timestamp(seconds, 0).expect("decoders reject later times");
                            time = (seconds, instant.to_rfc3339_opts(SecondsFormat::Secs, true));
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
