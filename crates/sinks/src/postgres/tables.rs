//! Tables of events in PostgreSQL.

use super::{Outcome, Work, Writer, copy, exists};
use crate::{
    Tables,
    shared::{Found, Shape, literal, quoted, quoted_list},
};
use counterfoil_core::{
    Error, OwnedTable, async_trait,
    table::{Column, ColumnType, Rows, Schema},
};
use std::sync::Arc;

#[async_trait]
impl Writer for Tables {
    type Batch = Rows;

    fn tables(&self) -> Vec<(OwnedTable, Option<Arc<Schema>>)> {
        self.0.iter().map(|schema| (schema.owned(), Some(schema.clone()))).collect()
    }

    async fn prepare(&mut self, work: &Work<'_>) -> Outcome<()> {
        for schema in &self.0 {
            create(work, schema).await?;
        }
        Ok(())
    }

    async fn write(&mut self, work: &Work<'_>, rows: Rows) -> Outcome<()> {
        let mut chunks = rows.into_chunks(&work.checkpoint.pipeline);
        chunks.sort_by(|a, b| a.schema.name.cmp(&b.schema.name));
        for table in chunks.chunk_by(|a, b| a.schema.name == b.schema.name) {
            copy::insert(work, table).await?;
        }
        Ok(())
    }

    async fn undo(&mut self, _: &Work<'_>) -> Outcome<()> {
        Ok(())
    }
}

/// As `format_type` spells it.
fn type_name(column: &Column) -> String {
    match column.ty {
        ColumnType::Bool => "boolean",
        ColumnType::Text => "text",
        ColumnType::Json => "jsonb",
        ColumnType::Time => "timestamp with time zone",
        ty if ty.is_wide() => "numeric",
        _ => "bigint",
    }
    .into()
}

pub(super) fn shape(schema: &Schema) -> Shape {
    Shape::of(schema, type_name)
}

/// Creates the table if it is missing, and makes sure that a fork could be undone in it if not.
pub(super) async fn create(work: &Work<'_>, schema: &Schema) -> Outcome<()> {
    let table = work.name(&schema.name);
    if exists(&work.tx, &table).await? {
        let sql = "SELECT string_agg(right_, ', ') FROM unnest('{SELECT, INSERT, DELETE}'::text[]) AS right_
                   WHERE NOT has_table_privilege($1::text, right_)";
        return match work.tx.query_one(sql, &[&table]).await?.try_get::<_, Option<&str>>(0)? {
            Some(missing) => Err(Error::Refused(format!(
                "permission denied: this user lacks {missing} on {table}. Grant it"
            ))
            .into()),
            None => Ok(()),
        };
    }
    let define = |column: &Column| {
        format!(
            "{} {}{}, ",
            quoted(&column.name),
            type_name(column),
            if column.nullable { "" } else { " NOT NULL" }
        )
    };
    let (columns, key) =
        (schema.columns.iter().map(define).collect::<String>(), quoted_list(schema.key_names()));
    let mut sql = format!("CREATE TABLE {table} ({columns}PRIMARY KEY ({key}));");
    sql.extend(schema.columns.iter().filter_map(|column| {
        Some(format!("COMMENT ON COLUMN {table}.{} IS {};", quoted(&column.name), literal(column.note?)))
    }));
    Ok(work.tx.batch_execute(&sql).await?)
}

/// A column as the catalog has it.
pub(super) struct Attribute {
    pub name: String,
    pub ty: String,
    /// Its place in the primary key.
    pub key_place: Option<i32>,
    pub default: Option<String>,
    pub always_identity: bool,
}

/// A table's columns, apart from generated ones.
pub(super) async fn attributes(work: &Work<'_>, table: &str) -> Outcome<Vec<Attribute>> {
    let sql = "SELECT attname::text, format_type(atttypid, atttypmod), array_position(conkey, attnum),
                      pg_get_expr(adbin, adrelid), attidentity = 'a'
               FROM pg_attribute
               LEFT JOIN pg_constraint ON conrelid = attrelid AND contype = 'p' AND NOT condeferrable
               LEFT JOIN pg_attrdef ON adrelid = attrelid AND adnum = attnum
               WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped AND attgenerated = ''
               ORDER BY attnum";
    let attribute = |row: &tokio_postgres::Row| Attribute {
        name: row.get(0),
        ty: row.get(1),
        key_place: row.get(2),
        default: row.get(3),
        always_identity: row.get(4),
    };
    Ok(work.tx.query(sql, &[&work.name(table)]).await?.iter().map(attribute).collect())
}

pub(super) async fn find(work: &Work<'_>, table: &str) -> Outcome<Option<Found>> {
    let mut attributes = attributes(work, table).await?;
    if attributes.is_empty() {
        return Ok(None);
    }
    let columns = attributes.iter().map(|column| format!("{} {}", column.name, column.ty)).collect();
    attributes.sort_by_key(|column| column.key_place);
    let key = attributes.into_iter().filter_map(|column| column.key_place.map(|_| column.name)).collect();
    let has_rows =
        work.tx.query_opt(&format!("SELECT FROM {} LIMIT 1", work.name(table)), &[]).await?.is_some();
    Ok(Some(Found { shape: Shape { columns, key }, has_rows }))
}
