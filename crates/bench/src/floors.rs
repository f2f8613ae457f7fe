//! The database's own bulk insert of the rows that a run has stored, into tables of the same definition.

use crate::measure::{Usage, process};
use counterfoil_testkit::{Kind, Store, tool};
use rusqlite::{Connection, params_from_iter, types::Value};
use std::{process::Command, time::Instant};

/// The name of the store's floor and its time, if it has one.
pub async fn floor(store: &Store) -> Option<(&'static str, Usage)> {
    match store.kind {
        Kind::Sqlite => Some(("Bare insert", sqlite_insert(store).expect("the insert"))),
        Kind::Postgres => Some(("Bare `\\copy`", postgres_copy(store).await)),
        _ => None,
    }
}

/// One prepared statement for each table and one transaction in all, from memory, with SQLite's defaults.
fn sqlite_insert(store: &Store) -> rusqlite::Result<Usage> {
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
    tx.commit().map(|()| Usage { wall: began_at.elapsed(), ..Usage::default() })
}

/// `psql`'s `\copy` of the table `events`, from a file.
async fn postgres_copy(store: &Store) -> Usage {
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
    Usage { wall, ..Usage::default() }
}
