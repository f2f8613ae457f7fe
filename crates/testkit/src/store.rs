//! Any sink's data, read back by other means than the product's.

use crate::{ClickHouseServer, PostgresServer, eventually, repository, tool, tools::output};
use alloy_primitives::{U256, hex};
use counterfoil_sim::{Chain, TOKEN};
use rusqlite::types::ValueRef;
use std::{path::PathBuf, process::Command};
use tempfile::TempDir;

/// One row, with each value as text.
pub type Row = Vec<String>;

/// The kinds of sink.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Kind {
    Sqlite,
    Postgres,
    ClickHouse,
    Parquet,
}

/// An empty database of some kind, with its server if it needs one.
pub struct Store {
    /// Its kind.
    pub kind: Kind,
    /// Its server, for PostgreSQL.
    pub postgres: Option<PostgresServer>,
    /// Its server, for ClickHouse.
    pub clickhouse: Option<ClickHouseServer>,
    folder: TempDir,
    generation: u32,
}

/// The columns of a table of ERC-20 transfers.
pub const TRANSFER_COLUMNS: &str = "block_number log_index block_timestamp transaction_hash transaction_index contract_address from to value";

/// What a table of [`TOKEN`]'s transfers should hold for `chain`, as [`Store::transfers`] gives it.
pub fn transfer_rows(chain: &Chain) -> Vec<Row> {
    let mut rows = Vec::new();
    for block in chain.blocks() {
        let is_transfer = |topics: &[alloy_primitives::B256]| {
            topics.len() == 3 && topics[0][..4] == [0xdd, 0xf2, 0x52, 0xad]
        };
        rows.extend(block.logs.iter().filter(|log| log.address == TOKEN && is_transfer(&log.topics)).map(
            |log| {
                vec![
                    block.height.to_string(),
                    log.log_index.to_string(),
                    block.timestamp.to_string(),
                    hex::encode_prefixed(log.transaction_hash),
                    log.transaction_index.to_string(),
                    hex::encode_prefixed(log.address),
                    hex::encode_prefixed(&log.topics[1][12..]),
                    hex::encode_prefixed(&log.topics[2][12..]),
                    U256::from_be_slice(&log.data).to_string(),
                ]
            },
        ));
    }
    rows
}

/// Each account's balance, from rows such as [`transfer_rows`] gives.
pub fn balances(transfers: &[Row]) -> Vec<Row> {
    let mut totals = std::collections::BTreeMap::<&String, i128>::new();
    for row in transfers {
        let value: i128 = row[8].parse().unwrap();
        *totals.entry(&row[6]).or_default() -= value;
        *totals.entry(&row[7]).or_default() += value;
    }
    totals.iter().map(|(account, total)| vec![account.to_string(), total.to_string()]).collect()
}

impl Store {
    /// Starts one.
    pub async fn start(kind: Kind) -> Self {
        let postgres = if kind == Kind::Postgres { Some(PostgresServer::start().await) } else { None };
        let clickhouse = if kind == Kind::ClickHouse { Some(ClickHouseServer::start().await) } else { None };
        let mut store =
            Self { kind, postgres, clickhouse, folder: TempDir::new().expect("a folder"), generation: 0 };
        store.clear().await;
        store
    }

    /// Switches to a new, empty database.
    pub async fn clear(&mut self) {
        self.generation += 1;
        let create = format!("CREATE DATABASE {}", self.database());
        if let Some(server) = &self.postgres {
            server.query("postgres", &create).await.expect("a database");
        }
        if let Some(server) = &self.clickhouse {
            server.query("default", &create).await.expect("a database");
        }
    }

    /// The database's name.
    pub fn database(&self) -> String {
        format!("store{}", self.generation)
    }

    /// The file of a SQLite store, or the folder of a Parquet one.
    pub fn path(&self) -> PathBuf {
        self.folder.path().join(self.database())
    }

    /// The store as a config names it.
    pub fn sink(&self) -> String {
        match (&self.postgres, &self.clickhouse) {
            (Some(server), _) => server.url(&self.database()),
            (_, Some(server)) => server.url(&self.database()),
            _ => format!(
                "{}:{}",
                if self.kind == Kind::Sqlite { "sqlite" } else { "parquet" },
                self.path().display()
            ),
        }
    }

    /// The rows that one SQL statement gives.
    pub async fn try_query(&self, sql: &str) -> Result<Vec<Row>, String> {
        match (&self.postgres, &self.clickhouse) {
            (Some(server), _) => server.query(&self.database(), sql).await,
            (_, Some(server)) => server.query(&self.database(), sql).await,
            _ => self.query_sqlite(sql).map_err(|error| error.to_string()),
        }
    }

    /// The same, for a statement that must succeed.
    pub async fn query(&self, sql: &str) -> Vec<Row> {
        self.try_query(sql).await.unwrap_or_else(|error| panic!("{sql}: {error}"))
    }

    fn query_sqlite(&self, sql: &str) -> rusqlite::Result<Vec<Row>> {
        assert_eq!(self.kind, Kind::Sqlite, "Parquet has no SQL");
        let connection = rusqlite::Connection::open(self.path())?;
        let mut statement = connection.prepare(sql)?;
        let text = |value: ValueRef<'_>| match value {
            ValueRef::Null => "NULL".to_owned(),
            ValueRef::Integer(number) => number.to_string(),
            ValueRef::Real(number) => format!("the float {number}"),
            ValueRef::Text(text) => String::from_utf8(text.to_vec()).expect("UTF-8"),
            ValueRef::Blob(bytes) => format!("the blob {}", hex::encode(bytes)),
        };
        let columns = statement.column_count();
        statement
            .query_map([], |row| (0..columns).map(|column| row.get_ref(column).map(text)).collect())?
            .collect()
    }

    /// The `columns` of `table`, named with spaces between, ordered by the first two. Times come as seconds
    /// since 1970, and `true` and `false` as 1 and 0.
    pub async fn try_select(&self, table: &str, columns: &str) -> Result<Vec<Row>, String> {
        let columns: Vec<_> = columns.split(' ').collect();
        let mut rows: Vec<Row> = if self.kind == Kind::Parquet {
            let mut python = Command::new(tool("pyarrow").join("bin/python"));
            python
                .arg(repository().join("scripts/read_parquet.py"))
                .arg(self.path().join(table))
                .args(&columns);
            serde_json::from_str(&output(&mut python)).expect("JSON rows")
        } else {
            let column = |name: &&str| match (*name, self.kind) {
                ("block_timestamp" | "day" | "hour", Kind::Sqlite) => format!("unixepoch(\"{name}\")"),
                ("block_timestamp" | "day" | "hour", Kind::Postgres) => {
                    format!("extract(epoch FROM \"{name}\")::bigint")
                }
                ("block_timestamp" | "day" | "hour", _) => format!("toUnixTimestamp(\"{name}\")"),
                _ => format!("t.\"{name}\""),
            };
            self.try_query(&format!(
                "SELECT {} FROM \"{table}\" AS t",
                columns.iter().map(column).collect::<Vec<_>>().join(", ")
            ))
            .await?
        };
        for value in
            rows.iter_mut().flatten().filter(|value| matches!(value.as_str(), "t" | "true" | "f" | "false"))
        {
            *value = u8::from(value.starts_with('t')).to_string();
        }
        rows.sort_by_cached_key(|row| {
            row.iter().take(2).map(|value| (value.len(), value.clone())).collect::<Vec<_>>()
        });
        Ok(rows)
    }

    /// The same, for a table that must exist.
    pub async fn select(&self, table: &str, columns: &str) -> Vec<Row> {
        self.try_select(table, columns).await.unwrap_or_else(|error| panic!("{table}: {error}"))
    }

    /// The rows of the table `transfers`.
    pub async fn transfers(&self) -> Vec<Row> {
        self.select("transfers", TRANSFER_COLUMNS).await
    }

    /// Waits until the table `transfers` holds exactly the transfers of `chain`.
    pub async fn converge_on(&self, chain: &Chain) {
        self.converge("transfers", TRANSFER_COLUMNS, transfer_rows(chain)).await;
    }

    /// Waits until these `columns` of `table` are exactly `expected`, in any order.
    pub async fn converge(&self, table: &str, columns: &str, mut expected: Vec<Row>) {
        expected.sort();
        eventually(async || {
            let mut rows = self.try_select(table, columns).await?;
            rows.sort();
            let differing =
                (0..rows.len().max(expected.len())).find(|&row| rows.get(row) != expected.get(row));
            differing.map_or(Ok(()), |row| {
                Err(format!(
                    "row {row} of {table} is {:?}, and should be {:?}",
                    rows.get(row),
                    expected.get(row)
                ))
            })
        })
        .await;
    }
}
