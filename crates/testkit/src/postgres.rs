//! A PostgreSQL server of one's own.

use crate::{
    Certificates, Row, eventually, free_port, tool,
    tools::{Daemon, output},
};
use std::{
    os::unix::{fs::MetadataExt, process::CommandExt},
    process::{Command, Stdio},
};
use tempfile::TempDir;
use tokio_postgres::{Client, NoTls, SimpleQueryMessage};

/// PostgreSQL will not run as root, so root runs it as this user.
const NOBODY: u32 = 65_534;

/// A running server, with default durability. `postgres` needs no password; other users do.
pub struct PostgresServer {
    /// Its port.
    pub port: u16,
    process: Option<Daemon>,
    folder: TempDir,
}

impl PostgresServer {
    /// Makes a new cluster and starts it.
    pub async fn start() -> Self {
        let mut server = Self { port: free_port(), process: None, folder: TempDir::new().expect("a folder") };
        if server.runs_as_nobody() {
            std::os::unix::fs::chown(server.folder.path(), Some(NOBODY), None).expect("chown");
        }
        output(server.command("initdb").args([
            "-D",
            "data",
            "-U",
            "postgres",
            "-E",
            "UTF8",
            "--no-locale",
            "--no-sync",
        ]));
        let access = "host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n";
        std::fs::write(server.folder.path().join("data/pg_hba.conf"), access).expect("pg_hba.conf");
        server.resume().await;
        server
    }

    fn runs_as_nobody(&self) -> bool {
        matches!(self.folder.path().metadata().expect("the folder").uid(), 0 | NOBODY)
    }

    fn command(&self, program: &str) -> Command {
        let bin = tool("postgres").join("bin").canonicalize().expect("PostgreSQL's programs");
        let mut command = Command::new(bin.join(program));
        command.current_dir(self.folder.path());
        if self.runs_as_nobody() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    /// Stops it as a crash would.
    pub fn stop(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.signal("QUIT");
            process.0.wait().expect("the server's end");
        }
    }

    /// Starts it again, on the same port and data.
    pub async fn resume(&mut self) {
        let mut command = self.command("postgres");
        command
            .args(["-D", "data", "-h", "127.0.0.1", "-k", "", "-p", &self.port.to_string()])
            .stderr(Stdio::null());
        self.process = Some(Daemon(command.spawn().expect("postgres")));
        eventually(async || self.try_connect("postgres").await).await;
    }

    /// Restarts it so that it takes only TLS, apart from the user `postgres`.
    pub async fn require_tls(&mut self) -> Certificates {
        let certificates = Certificates::new(self.folder.path());
        if self.runs_as_nobody() {
            std::os::unix::fs::chown(&certificates.key, Some(NOBODY), None).expect("chown");
        }
        let settings = format!(
            "ssl = on\nssl_cert_file = '{}'\nssl_key_file = '{}'\n",
            certificates.certificate.display(),
            certificates.key.display()
        );
        std::fs::write(self.folder.path().join("data/postgresql.auto.conf"), settings).expect("settings");
        let access = "host all postgres 127.0.0.1/32 trust\nhostssl all all 127.0.0.1/32 scram-sha-256\n";
        std::fs::write(self.folder.path().join("data/pg_hba.conf"), access).expect("pg_hba.conf");
        self.stop();
        self.resume().await;
        certificates
    }

    /// The URL of `database`, for the superuser.
    pub fn url(&self, database: &str) -> String {
        format!("postgres://postgres@127.0.0.1:{}/{database}", self.port)
    }

    async fn try_connect(&self, database: &str) -> Result<Client, String> {
        let (client, connection) = tokio_postgres::connect(&self.url(database), NoTls)
            .await
            .map_err(|error| format!("{error:?}"))?;
        tokio::spawn(connection);
        Ok(client)
    }

    /// A connection to `database`, as the superuser.
    pub async fn connect(&self, database: &str) -> Client {
        self.try_connect(database).await.expect("a connection")
    }

    /// The rows that `sql` gives in `database`.
    pub async fn query(&self, database: &str, sql: &str) -> Result<Vec<Row>, String> {
        let messages = self
            .try_connect(database)
            .await?
            .simple_query(sql)
            .await
            .map_err(|error| format!("{error:?}"))?;
        let row = |message| match message {
            SimpleQueryMessage::Row(row) => {
                Some((0..row.len()).map(|column| row.get(column).unwrap_or("NULL").to_owned()).collect())
            }
            _ => None,
        };
        Ok(messages.into_iter().filter_map(row).collect())
    }
}

impl Drop for PostgresServer {
    fn drop(&mut self) {
        self.stop();
    }
}
