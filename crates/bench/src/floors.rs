//! The database's own bulk insert of the rows that a run has stored, into tables of the same definition.

use crate::measure::{Usage, process};
use counterfoil_testkit::{Kind, Store, http, tool};
use parquet::{
    arrow::{ArrowWriter, arrow_reader::ParquetRecordBatchReaderBuilder},
    basic::Compression,
    file::properties::WriterProperties,
};
use rusqlite::{Connection, params_from_iter, types::Value};
use std::{
    fs::File,
    process::Command,
    time::{Duration, Instant},
};

/// The name of the store's floor, and its time.
pub async fn floor(store: &Store) -> (&'static str, Usage) {
    let (name, wall) = match store.kind {
        Kind::Sqlite => ("Bare insert", sqlite_insert(store).expect("the insert")),
        Kind::Postgres => ("Bare `\\copy`", postgres_copy(store).await),
        Kind::ClickHouse => ("Bare insert", clickhouse_insert(store).await),
        Kind::Parquet => ("Bare write", parquet_write(store).expect("the write")),
    };
    (name, Usage { wall, ..Usage::default() })
}

/// One prepared statement for each table and one transaction in all, from memory, with SQLite's defaults.
fn sqlite_insert(store: &Store) -> rusqlite::Result<Duration> {
    let stored = Connection::open(store.path())?;
    let mut names =
        stored.prepare("SELECT name, sql FROM sqlite_schema WHERE type = 'table' AND name NOT GLOB '_*'")?;
    let table = |table: &rusqlite::Row<'_>| {
        let (name, definition): (String, String) = table.try_into()?;
        let mut rows = stored.prepare(&format!("SELECT * FROM {name}"))?;
        let columns = rows.column_count();
        let rows = rows.query_map([], |row| (0..columns).map(|column| row.get(column)).collect())?;
        let insert = format!("INSERT INTO {name} VALUES ({})", vec!["?"; columns].join(", "));
        // SQLite's default kind of table is the faster one for a bare insert.
        Ok((definition.replace(" WITHOUT ROWID", ""), insert, rows.collect::<Result<Vec<Vec<Value>>, _>>()?))
    };
    let (tables, folder) =
        (names.query_map([], table)?.collect::<Result<Vec<_>, _>>()?, tempfile::tempdir().expect("a folder"));
    let began_at = Instant::now();
    let mut connection = Connection::open(folder.path().join("floor.db"))?;
    let tx = connection.transaction()?;
    for (definition, insert, rows) in &tables {
        tx.execute_batch(definition)?;
        let mut insert = tx.prepare(insert)?;
        rows.iter().try_for_each(|row| insert.execute(params_from_iter(row)).map(drop))?;
    }
    tx.commit().map(|()| began_at.elapsed())
}

/// `psql`'s `\copy` of the table `events`, from a file.
async fn postgres_copy(store: &Store) -> Duration {
    let file = tempfile::NamedTempFile::new().expect("a file");
    let copy = |table: &str, direction: &str| {
        let mut psql = Command::new(tool("postgres").join("bin/psql"));
        psql.args([&store.sink(), "-c", &format!("\\copy {table} {direction} '{}'", file.path().display())]);
        process(psql)
    };
    copy("events", "TO").await;
    store.query("CREATE TABLE floor (LIKE events INCLUDING ALL); DROP TABLE events").await;
    store.query("CHECKPOINT").await;
    let wall = copy("floor", "FROM").await.wall;
    store.query("DROP TABLE floor").await;
    store.query("CHECKPOINT").await;
    wall
}

/// One `INSERT` of the ledger of `events`, from `RowBinary` in memory.
async fn clickhouse_insert(store: &Store) -> Duration {
    let sink = store.sink();
    let (host, database) = sink.split_once('@').and_then(|(_, rest)| rest.split_once('/')).expect("a URL");
    let post = async |query: &str, body| {
        let request = http().post(format!("http://{host}/?database={database}{query}")).body(body);
        request.send().await?.error_for_status()?.bytes().await
    };
    let rows =
        post("", "SELECT * FROM _counterfoil_ledger_events FORMAT RowBinary".into()).await.expect("the rows");
    store.query("CREATE TABLE floor AS _counterfoil_ledger_events").await;
    let began_at = Instant::now();
    post("&query=INSERT INTO floor FORMAT RowBinary", rows).await.expect("the insert");
    began_at.elapsed()
}

/// One synced file of the table `events`, from Arrow's batches in memory, by the same library with zstd.
fn parquet_write(store: &Store) -> Result<Duration, counterfoil::BoxError> {
    let mut batches = Vec::new();
    for entry in store.path().join("events").read_dir()? {
        for batch in ParquetRecordBatchReaderBuilder::try_new(File::open(entry?.path())?)?.build()? {
            batches.push(batch?);
        }
    }
    let (file, began_at) = (tempfile::tempfile()?, Instant::now());
    let properties = WriterProperties::builder().set_compression(Compression::ZSTD(Default::default()));
    let mut writer = ArrowWriter::try_new(file, batches[0].schema(), Some(properties.build()))?;
    batches.iter().try_for_each(|batch| writer.write(batch))?;
    writer.into_inner()?.sync_all()?;
    Ok(began_at.elapsed())
}
