//! MinIO: a real S3 server.

use crate::{eventually, free_port, http, tool, tools::Daemon};
use std::{
    path::PathBuf,
    process::{Command, Stdio},
};
use tempfile::TempDir;

const KEYS: [&str; 2] = ["counterfoil", "s3cretkey-of-minio"];

/// A running server with one bucket.
pub struct S3Server {
    port: u16,
    process: Option<Daemon>,
    folder: TempDir,
}

impl S3Server {
    /// Starts one with no objects.
    pub async fn start() -> Self {
        let mut server = Self { port: free_port(), process: None, folder: TempDir::new().expect("a folder") };
        std::fs::create_dir_all(server.path("").parent().expect("a bucket")).expect("a bucket");
        server.resume().await;
        server
    }

    /// Kills it.
    pub fn stop(&mut self) {
        self.process = None;
    }

    /// Starts it again, on the same port and data.
    pub async fn resume(&mut self) {
        let mut command = Command::new(tool("s3").join("bin/minio"));
        command.args([
            "server",
            "--quiet",
            "--certs-dir",
            "certs",
            "--address",
            &format!("127.0.0.1:{}", self.port),
            "data",
        ]);
        command.envs([
            ("MINIO_UPDATE", "off"),
            ("MINIO_BROWSER", "off"),
            ("MINIO_ROOT_USER", KEYS[0]),
            ("MINIO_ROOT_PASSWORD", KEYS[1]),
        ]);
        self.process = Some(Daemon(
            command
                .current_dir(self.folder.path())
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .expect("MinIO"),
        ));
        eventually(async || {
            let response =
                http().get(format!("http://127.0.0.1:{}/minio/health/cluster", self.port)).send().await;
            response.and_then(|response| response.error_for_status()).map_err(|error| error.to_string())
        })
        .await;
    }

    /// The URL of an archive in it.
    pub fn url(&self) -> String {
        format!("s3://chains/main?endpoint=http://127.0.0.1:{}", self.port)
    }

    /// The variables that give its keys.
    pub fn environment(&self) -> Vec<(String, String)> {
        vec![("AWS_ACCESS_KEY_ID".into(), KEYS[0].into()), ("AWS_SECRET_ACCESS_KEY".into(), KEYS[1].into())]
    }

    /// Where it keeps the archive's object, or its folder of objects, called `name`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join("data/chains/main").join(name)
    }
}
