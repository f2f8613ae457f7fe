//! Tables of events in ClickHouse: a signed ledger, and a view of the rows that stand.

use super::{Rollback, Session, Writer, server::Server, undo};
use crate::{
    Tables,
    shared::{CHECKPOINTS, Found, Shape, literal, quoted, quoted_list, taken},
};
use counterfoil_core::{
    Checkpoint, Error, OwnedTable, Result, async_trait,
    table::{Chunk, Column, ColumnType, RESERVED_PREFIX, Rows, Schema, Value},
};
use std::sync::Arc;

/// Rows go out in pieces of this size.
const PIECE_BYTES: usize = 1 << 20;
/// A ledger's own columns. The version pairs a row with its cancelling twin in any order of merges.
const LEDGER_COLUMNS: [&str; 2] = ["_sign Int8", "_version UInt64"];
/// A version is the sequence of the checkpoint that its row came with, above this many bits of its writer's count.
const WRITER_BITS: u32 = 24;
/// That sequence, in SQL. It tells a backfill's uncommitted rows from the others below the cursor.
pub(super) const SEQUENCE: &str = "bitShiftRight(_version, 24)";
const OWNER_COMMENT: &str = "Counterfoil pipeline ";

#[async_trait]
impl Writer for Tables {
    type Batch = Rows;

    fn tables(&self) -> Vec<(OwnedTable, Option<Arc<Schema>>)> {
        self.0.iter().map(|schema| (schema.owned(), Some(schema.clone()))).collect()
    }

    async fn prepare(&mut self, session: &Session) -> Result<()> {
        for schema in &self.0 {
            create(&session.server, schema, Some(&session.fence.pipeline)).await?;
            undo::check(&session.server, &name(&schema.name), &schema.columns[schema.key[0]].name).await?;
        }
        Ok(())
    }

    async fn write(&mut self, session: &Session, rows: Rows, checkpoint: &Checkpoint) -> Result<()> {
        let mut chunks = rows.into_chunks(&session.fence.pipeline);
        chunks.sort_by(|a, b| a.schema.name.cmp(&b.schema.name));
        for table in chunks.chunk_by(|a, b| a.schema.name == b.schema.name) {
            insert(session, checkpoint, table).await?;
        }
        Ok(())
    }

    async fn undo(&mut self, _: &Rollback) -> Result<()> {
        Ok(())
    }
}

/// The ledger behind `table`.
pub(super) fn name(table: &str) -> String {
    format!("{RESERVED_PREFIX}ledger_{table}")
}

/// The bytes of the narrowest ClickHouse integer that holds `bits`.
fn integer_bytes(bits: u16) -> usize {
    usize::from(bits.div_ceil(8)).next_power_of_two()
}

pub(super) fn type_name(column: &Column) -> String {
    let name = match column.ty {
        ColumnType::Bool => "Bool".into(),
        ColumnType::Int(bits) => format!("Int{}", integer_bytes(bits) * 8),
        ColumnType::Uint(bits) => format!("UInt{}", integer_bytes(bits) * 8),
        ColumnType::Text | ColumnType::Json => "String".into(),
        ColumnType::Time => "DateTime('UTC')".into(),
    };
    if column.nullable { format!("Nullable({name})") } else { name }
}

pub(super) fn shape(schema: &Schema) -> Shape {
    let mut shape = Shape::of(schema, type_name);
    shape.columns.extend(LEDGER_COLUMNS.map(str::to_owned));
    shape.key.push("_version".into());
    shape
}

/// A table as the catalog has it.
pub(super) struct Described {
    pub engine: String,
    /// The engine with its arguments and clauses.
    pub engine_full: String,
    pub sorting_key: Vec<String>,
    pub comment: String,
}

pub(super) async fn describe(server: &Server, table: &str) -> Result<Option<Described>> {
    let sql = format!(
        "SELECT engine, engine_full, sorting_key, comment FROM system.tables WHERE {}",
        server.is_table("name", table)
    );
    let row: Option<(String, String, String, String)> = server.row(&sql).await?;
    Ok(row.map(|(engine, engine_full, key, comment)| {
        let sorting_key = key.split(", ").map(|column| column.trim_matches('`').to_owned()).collect();
        Described { engine, engine_full, sorting_key, comment }
    }))
}

/// The names and types of the columns that an insert gives.
pub(super) async fn columns(server: &Server, table: &str) -> Result<Vec<(String, String)>> {
    let sql = format!(
        "SELECT name, type FROM system.columns WHERE {} AND default_kind IN ('', 'DEFAULT') ORDER BY position",
        server.is_table("table", table)
    );
    server.rows(&sql).await
}

/// Where `table`'s rows are kept, if anywhere. Fails if something that is not the pipeline's has its name.
pub(super) async fn find(server: &Server, pipeline: &str, table: &OwnedTable) -> Result<Option<Found>> {
    let mut store = table.name.clone();
    if table.position_columns.is_some() {
        store = name(&table.name);
        check_owner(server, &table.name, pipeline).await?;
    }
    let Some(described) = describe(server, &store).await? else { return Ok(None) };
    let columns =
        columns(server, &store).await?.into_iter().map(|(name, ty)| format!("{name} {ty}")).collect();
    let standing = if described.engine.contains("Collapsing") { " FINAL" } else { "" };
    let has_rows = server
        .row::<u8>(&format!("SELECT 1 FROM {}{standing} LIMIT 1", server.name(&store)))
        .await?
        .is_some();
    Ok(Some(Found { shape: Shape { columns, key: described.sorting_key }, has_rows }))
}

pub(super) async fn check_owner(server: &Server, view: &str, pipeline: &str) -> Result<()> {
    let Some(Described { comment, .. }) = describe(server, view).await? else { return Ok(()) };
    match comment.strip_prefix(OWNER_COMMENT) {
        Some(owner) if owner == pipeline => Ok(()),
        Some(owner) => Err(taken(view, owner)),
        None => Err(Error::Refused(format!(
            "the table `{view}` already exists with another shape, and has no receipt. Nothing was changed. Give \
             this table another name, or drop that one"
        ))),
    }
}

/// Creates the database and its table of checkpoints, where missing.
pub(super) async fn create_database(server: &Server) -> Result<()> {
    if let Some(cluster) = &server.cluster {
        let sql =
            format!("SELECT uniqExact(shard_num) FROM system.clusters WHERE cluster = {}", literal(cluster));
        if let Some(shards @ (0 | 2..)) = server.row::<u64>(&sql).await? {
            return Err(Error::Refused(format!(
                "the cluster `{cluster}` has {shards} shards. Name a cluster of exactly one shard"
            )));
        }
    }
    if describe(server, CHECKPOINTS).await?.is_some() {
        return Ok(());
    }
    let on_cluster = server.on_cluster();
    if server
        .row::<u8>(&format!("SELECT 1 FROM system.databases WHERE name = {}", literal(&server.database)))
        .await?
        .is_none()
    {
        server
            .execute(&format!("CREATE DATABASE IF NOT EXISTS {}{on_cluster}", quoted(&server.database)))
            .await?;
    }
    let columns = "pipeline String, epoch UInt64, sequence UInt64, next_height UInt64, receipt String, state String, \
                   version UInt128 MATERIALIZED bitShiftLeft(toUInt128(epoch), 64) + sequence";
    let (table, engine) =
        (server.name(CHECKPOINTS), server.engine("ReplacingMergeTree(version)", "pipeline"));
    server.execute(&format!("CREATE TABLE IF NOT EXISTS {table}{on_cluster} ({columns}) {engine}")).await
}

/// Creates the ledger and its view, where missing. With no `owner`, each row names its own pipeline.
pub(super) async fn create(server: &Server, schema: &Schema, owner: Option<&str>) -> Result<()> {
    let (ledger, on_cluster) = (server.name(&name(&schema.name)), server.on_cluster());
    if describe(server, &name(&schema.name)).await?.is_none() {
        let define = |column: &Column| {
            let note = column.note.map(|note| format!(" COMMENT {}", literal(note))).unwrap_or_default();
            format!("{} {}{note}, ", quoted(&column.name), type_name(column))
        };
        let columns = schema.columns.iter().map(define).collect::<String>() + &LEDGER_COLUMNS.join(", ");
        let engine =
            server.engine("VersionedCollapsingMergeTree(_sign, _version)", &quoted_list(schema.key_names()));
        server
            .execute(&format!("CREATE TABLE IF NOT EXISTS {ledger}{on_cluster} ({columns}) {engine}"))
            .await?;
    }
    let (columns, checkpoints) =
        (quoted_list(schema.columns.iter().map(|column| &column.name)), server.name(CHECKPOINTS));
    let newest = "argMax((next_height, sequence), version)";
    let (stored, ours, height) = match owner {
        Some(owner) => {
            let stored = format!("SELECT {newest} FROM {checkpoints} WHERE pipeline = {}", literal(owner));
            (stored, "_stored", schema.columns[schema.key[0]].name.as_str())
        }
        None => {
            let each = format!("SELECT pipeline AS name, {newest} AS next FROM {checkpoints} GROUP BY name");
            let map = "CAST((groupArray(name), groupArray(next)), 'Map(String, Tuple(UInt64, UInt64))')";
            (format!("SELECT {map} FROM ({each})"), "_stored[pipeline]", "block_number")
        }
    };
    let committed =
        format!("{} < tupleElement({ours}, 1) AND {SEQUENCE} <= tupleElement({ours}, 2)", quoted(height));
    let query = format!("WITH ({stored}) AS _stored SELECT {columns} FROM {ledger} FINAL WHERE {committed}");
    create_view(server, &schema.name, &query, owner).await
}

/// Creates the view if it is missing. Fails if it is not its `owner`'s.
pub(super) async fn create_view(server: &Server, view: &str, query: &str, owner: Option<&str>) -> Result<()> {
    if describe(server, view).await?.is_none() {
        let comment = owner.map(|owner| format!(" COMMENT {}", literal(&format!("{OWNER_COMMENT}{owner}"))));
        let (name, on_cluster, comment) =
            (server.name(view), server.on_cluster(), comment.unwrap_or_default());
        server
            .execute(&format!("CREATE VIEW IF NOT EXISTS {name}{on_cluster} AS ({query}){comment}"))
            .await?;
    }
    // Of two pipelines that raced for this name, only one has its comment there.
    match owner {
        Some(owner) => check_owner(server, view, owner).await,
        None => Ok(()),
    }
}

/// Adds `chunks`, which are all of one table and come with `checkpoint`, to its ledger.
pub(super) async fn insert(
    Session { server, fence }: &Session,
    checkpoint: &Checkpoint,
    chunks: &[Chunk],
) -> Result<()> {
    let Some(Chunk { schema, .. }) = chunks.first() else { return Ok(()) };
    let sql = format!("INSERT INTO {} FORMAT RowBinary", server.name(&name(&schema.name)));
    let mut insert = server.client.insert_formatted_with(sql);
    let (mut piece, version) =
        (Vec::new(), (checkpoint.sequence << WRITER_BITS) + (fence.epoch >> 32) % (1 << WRITER_BITS));
    let sent = async {
        for chunk in chunks {
            let views = chunk.views();
            for row in 0..chunk.row_count() {
                views
                    .iter()
                    .zip(&schema.columns)
                    .for_each(|(view, column)| put_value(&mut piece, view.get(row), column));
                piece.push(1);
                piece.extend(version.to_le_bytes());
                if piece.len() >= PIECE_BYTES {
                    insert
                        .send(std::mem::replace(&mut piece, Vec::with_capacity(PIECE_BYTES + 4096)).into())
                        .await?;
                }
            }
        }
        if !piece.is_empty() {
            insert.send(piece.into()).await?;
        }
        insert.end().await
    };
    sent.await.map_err(|error| server.error(&error))
}

#[inline]
fn put_value(out: &mut Vec<u8>, value: Value<'_>, column: &Column) {
    let width = match column.ty {
        ColumnType::Int(bits) | ColumnType::Uint(bits) => integer_bytes(bits),
        _ => size_of::<u32>(),
    };
    if column.nullable {
        out.push((value == Value::Null).into());
    }
    match value {
        Value::Null => {}
        Value::Bool(value) => out.push(value.into()),
        Value::Int(value) | Value::Time(value) => out.extend_from_slice(&value.to_le_bytes()[..width]),
        Value::Wide(value) => out.extend_from_slice(&value.bits.to_le_bytes::<32>()[..width]),
        Value::Text(text) => {
            counterfoil_core::records::put_varint(out, text.len() as u64);
            out.extend_from_slice(text.as_bytes());
        }
    }
}
