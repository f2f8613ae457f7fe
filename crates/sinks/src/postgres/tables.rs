//! Tables of events in PostgreSQL.

use super::{Fault, Outcome, Work, Writer, copy, exists, qualified};
use crate::{
    Tables,
    shared::{Found, Shape, literal, quoted, quoted_list},
    sql::Dialect,
    upkeep::{self, Transact},
};
use counterfoil_core::{
    Checkpoint, Error, OwnedTable, async_trait,
    table::{Chunk, Column, ColumnType, Delta, FEEDS_COLUMN, Rows, Schema, Sum, TOTAL_COLUMN, TextRows},
};
use futures::TryStreamExt;
use std::sync::Arc;
use tokio_postgres::{
    RowStream,
    types::{ToSql, Type},
};

#[async_trait]
impl Writer for Tables {
    type Batch = Rows;

    fn tables(&self) -> Vec<(OwnedTable, Option<Arc<Schema>>)> {
        self.0.iter().map(|schema| (schema.owned(), Some(schema.clone()))).collect()
    }

    async fn prepare(&mut self, work: &Work<'_>, _: &str) -> Outcome<()> {
        for schema in &self.0 {
            create(work, schema).await?;
        }
        Ok(())
    }

    async fn write(&mut self, work: &Work<'_>, rows: Rows, checkpoint: &Checkpoint) -> Outcome<()> {
        upkeep::write(work, checkpoint, rows.into_chunks(&checkpoint.pipeline)).await
    }

    async fn undo(&mut self, _: &Work<'_>, _: &Checkpoint) -> Outcome<()> {
        Ok(())
    }
}

impl Transact for Work<'_> {
    type Fault = Fault;
    const DIALECT: Dialect = Dialect::Postgres;

    fn name(&self, table: &str) -> String {
        qualified(self.schema, table)
    }

    async fn has(&self, name: &str) -> Outcome<bool> {
        exists(&self.tx, &self.name(name)).await
    }

    async fn run(&self, sql: &str) -> Outcome<()> {
        Ok(self.tx.batch_execute(sql).await?)
    }

    async fn read(&self, schema: &Arc<Schema>, sql: &str) -> Outcome<Chunk> {
        Ok(read(self.tx.query_typed_raw(sql, [("", Type::TEXT); 0]).await?, schema, usize::MAX)
            .await?
            .finish())
    }

    async fn create(&self, schema: &Schema) -> Outcome<()> {
        create(self, schema).await
    }

    async fn insert(&self, chunks: &[Chunk]) -> Outcome<()> {
        copy::insert(self, chunks).await
    }

    async fn add(&self, sum: &Sum, deltas: &[Delta]) -> Outcome<()> {
        if deltas.is_empty() {
            return Ok(());
        }
        let amounts = Vec::from_iter(deltas.iter().map(|delta| delta.amount.to_string()));
        let feeds = Vec::from_iter(deltas.iter().map(|delta| delta.feeds));
        let part = |place| Vec::from_iter(deltas.iter().filter_map(|delta| delta.key().nth(place)));
        let keys = Vec::from_iter((0..sum.keys.len()).map(part));
        let mut values: Vec<(&(dyn ToSql + Sync), _)> =
            vec![(&amounts, Type::TEXT_ARRAY), (&feeds, Type::INT8_ARRAY)];
        values.extend(keys.iter().map(|part| (part as _, Type::TEXT_ARRAY)));

        let each = |show: &dyn Fn(usize, &Column) -> String| {
            String::from_iter(sum.keys.iter().enumerate().map(|(place, key)| show(place, key)))
        };
        let changes = each(&|place, key| {
            format!("{} AS k{place}, ", Dialect::Postgres.cast(key.ty, &format!("unnest(${})", place + 3)))
        });
        let same = each(&|place, key| format!("t.{} = d.k{place} AND ", quoted(&key.name)));
        let sql = format!(
            "MERGE INTO {} t USING (SELECT {changes}unnest($1)::numeric AS amount, unnest($2) AS feeds) d ON {same}true
             WHEN MATCHED AND t.{FEEDS_COLUMN} + d.feeds <= 0 THEN DELETE
             WHEN MATCHED THEN UPDATE SET {TOTAL_COLUMN} = t.{TOTAL_COLUMN} + d.amount, {FEEDS_COLUMN} = t.{FEEDS_COLUMN} + d.feeds
             WHEN NOT MATCHED THEN INSERT VALUES ({}d.amount, d.feeds)",
            self.name(&sum.name),
            each(&|place, _| format!("d.k{place}, ")),
        );
        // With the default, the join of a backfill's keys would spill to disk.
        self.run("SET LOCAL work_mem = '64MB'").await?;
        self.tx.query_typed(&sql, &values).await?;
        Ok(())
    }
}

/// Takes `rows` until they end, or have reached `most_bytes`.
pub(super) async fn read(
    rows: RowStream,
    schema: &Arc<Schema>,
    most_bytes: usize,
) -> Result<TextRows, tokio_postgres::Error> {
    let (mut rows, mut texts) = (std::pin::pin!(rows), TextRows::new(schema.clone()));
    while texts.size_bytes() < most_bytes
        && let Some(row) = rows.try_next().await?
    {
        for column in 0..schema.columns.len() {
            texts.text(row.try_get(column)?);
        }
    }
    Ok(texts)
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
    let columns = if key.is_empty() {
        columns.trim_end_matches(", ").into()
    } else {
        format!("{columns}PRIMARY KEY ({key})")
    };
    // With room on its page, a total is updated with no new entry in the index.
    let room = if schema.columns.iter().any(|column| column.name == FEEDS_COLUMN) {
        " WITH (fillfactor = 45)"
    } else {
        ""
    };
    let mut sql = format!("CREATE TABLE {table} ({columns}){room};");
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
