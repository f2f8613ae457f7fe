//! The real ClickHouse engine, behind `scripts/clickhouse_serve.py`.

use crate::{Row, eventually, free_port, http, repository, tool, tools::Daemon};
use serde_json::Value;
use std::process::{Command, Stdio};
use tempfile::TempDir;

/// A running server.
pub struct ClickHouseServer {
    /// Its HTTP port.
    pub port: u16,
    process: Option<Daemon>,
    folder: TempDir,
}

impl ClickHouseServer {
    /// Starts one with no data.
    pub async fn start() -> Self {
        let mut server = Self { port: free_port(), process: None, folder: TempDir::new().expect("a folder") };
        server.resume().await;
        server
    }

    /// Kills it.
    pub fn stop(&mut self) {
        self.process = None;
    }

    /// Starts it again, on the same port and data.
    pub async fn resume(&mut self) {
        let mut command = Command::new(tool("clickhouse").join("bin/python"));
        command
            .arg(repository().join("scripts/clickhouse_serve.py"))
            .arg(self.folder.path())
            .arg(self.port.to_string());
        self.process = Some(Daemon(command.stdout(Stdio::null()).spawn().expect("ClickHouse")));
        eventually(async || self.query("default", "SELECT 1").await).await;
    }

    /// The URL of `database`, as a sink.
    pub fn url(&self, database: &str) -> String {
        format!("clickhouse://default@127.0.0.1:{}/{database}", self.port)
    }

    /// The rows that `sql` gives in `database`.
    pub async fn query(&self, database: &str, sql: &str) -> Result<Vec<Row>, String> {
        let url = format!(
            "http://127.0.0.1:{}/?database={database}&default_format=JSONCompactStringsEachRow",
            self.port
        );
        let response =
            http().post(url).body(sql.to_owned()).send().await.map_err(|error| error.to_string())?;
        let (succeeded, body) =
            (response.status().is_success(), response.text().await.map_err(|error| error.to_string())?);
        let row = |line| -> Row {
            let values: Vec<Value> = serde_json::from_str(line).expect("a JSON row");
            values
                .iter()
                .map(|value| value.as_str().filter(|text| *text != "ᴺᵁᴸᴸ").unwrap_or("NULL").to_owned())
                .collect()
        };
        if succeeded { Ok(body.lines().map(row).collect()) } else { Err(body) }
    }
}
