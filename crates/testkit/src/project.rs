//! The real binary, run as a user would.

use crate::{eventually, free_port, get_json, tools::Daemon};
use serde_json::Value;
use std::{
    fs::File,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};
use tempfile::{NamedTempFile, TempDir};

/// A folder with a config in it.
pub struct Project {
    /// The port that its config listens on.
    pub port: u16,
    /// Variables for the binary.
    pub environment: Vec<(String, String)>,
    binary: PathBuf,
    folder: TempDir,
}

impl Project {
    /// An empty folder in which to run `binary`.
    pub fn new(binary: impl Into<PathBuf>) -> Self {
        Self {
            port: free_port(),
            environment: Vec::new(),
            binary: binary.into(),
            folder: TempDir::new().expect("a folder"),
        }
    }

    /// The path of a file in the folder.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Writes a file in the folder.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).expect("a file");
    }

    /// Writes `counterfoil.toml`: a `listen` line, and then `text`.
    pub fn configure(&self, text: &str) {
        self.write("counterfoil.toml", format!("listen = \"127.0.0.1:{}\"\n{text}", self.port));
    }

    /// Adds `text` to the end of the config.
    pub fn append(&self, text: &str) {
        self.write(
            "counterfoil.toml",
            std::fs::read_to_string(self.path("counterfoil.toml")).expect("a config") + text,
        );
    }

    /// Replaces `old` with `new` in the config.
    pub fn edit(&self, old: &str, new: &str) {
        let text = std::fs::read_to_string(self.path("counterfoil.toml")).expect("a config");
        assert!(text.contains(old), "the config has no `{old}`");
        self.write("counterfoil.toml", text.replace(old, new));
    }

    /// The URL of a route.
    pub fn url(&self, route: &str) -> String {
        format!("http://127.0.0.1:{}{route}", self.port)
    }

    /// The binary with `arguments`, ready to run in the folder.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.binary);
        command
            .args(arguments)
            .current_dir(self.folder.path())
            .envs(self.environment.iter().cloned())
            .stdin(Stdio::null());
        command
    }

    /// Starts the binary with `arguments`, which are split at spaces.
    pub fn spawn(&self, arguments: &str) -> Running {
        Running::start(&mut self.command(&arguments.split(' ').collect::<Vec<_>>()))
    }

    /// Starts a `run` that survives [`Running::limit_files`].
    pub fn spawn_limitable(&self) -> Running {
        let mut command = Command::new("sh");
        command.args(["-c", "trap '' XFSZ; exec \"$0\" run"]).arg(&self.binary);
        Running::start(command.current_dir(self.folder.path()).envs(self.environment.iter().cloned()))
    }

    /// Runs the binary to its end.
    pub async fn run(&self, arguments: &str) -> Finished {
        self.spawn(arguments).finish().await
    }

    /// Runs the binary to its end, which must be a good one.
    pub async fn succeed(&self, arguments: &str) -> Finished {
        self.run(arguments).await.expect(0, &[])
    }

    /// Waits until the health of `name` has each field of `wanted`, and returns it.
    pub async fn health(&self, name: &str, wanted: Value) -> Value {
        eventually(async || {
            let (status, health) = get_json(&self.url(&format!("/health/{name}"))).await?;
            assert_eq!(status == 200, health["ok"] == true, "the status follows `ok`");
            let fits =
                wanted.as_object().expect("fields").iter().all(|(field, value)| health[field] == *value);
            if fits { Ok(health) } else { Err(format!("health is {health}, and should have {wanted}")) }
        })
        .await
    }
}

/// A process. Dropping this is `kill -9`, and a failing test prints its log.
pub struct Running {
    process: Daemon,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

/// How a process ended.
#[derive(Debug)]
pub struct Finished {
    /// Its exit code, unless a signal ended it.
    pub code: Option<i32>,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

fn text(path: &Path) -> String {
    String::from_utf8_lossy(&std::fs::read(path).expect("a log")).into_owned()
}

impl Running {
    /// Starts `command`.
    pub fn start(command: &mut Command) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().expect("a log"));
        let handle = |log: &NamedTempFile| -> File { log.reopen().expect("a log") };
        let process =
            Daemon(command.stdout(handle(&stdout)).stderr(handle(&stderr)).spawn().expect("the program"));
        Self { process, stdout, stderr }
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.process.0.id()
    }

    /// Its standard error so far.
    pub fn log(&self) -> String {
        text(self.stderr.path())
    }

    /// Waits until its standard error holds `wanted`.
    pub async fn logs(&self, wanted: &str) {
        eventually(async || {
            self.log().contains(wanted).then_some(()).ok_or(format!("the log has no `{wanted}`"))
        })
        .await;
    }

    /// Whether it has not ended yet.
    pub fn is_running(&mut self) -> bool {
        self.process.0.try_wait().expect("a status").is_none()
    }

    /// Sends it a signal, such as `STOP`.
    pub fn signal(&self, name: &str) {
        self.process.signal(name);
    }

    /// Limits the size of its files, which gives the same failed writes as a full disk. `unlimited` lifts that.
    pub fn limit_files(&self, bytes: &str) {
        crate::tools::output(
            Command::new("prlimit").args([format!("--pid={}", self.id()), format!("--fsize={bytes}:")]),
        );
    }

    /// Sends it SIGTERM, and waits for the good end that must follow.
    pub async fn stop(self) -> Finished {
        self.signal("TERM");
        self.finish().await.expect(0, &[])
    }

    /// Waits for its end.
    pub async fn finish(mut self) -> Finished {
        let status = eventually(async || {
            self.process.0.try_wait().expect("a status").ok_or("it is still running".into())
        })
        .await;
        Finished { code: status.code(), stdout: text(self.stdout.path()), stderr: self.log() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- the log of process {} ---\n{}", self.id(), self.log());
        }
    }
}

impl Finished {
    /// Asserts the exit code, and that standard error holds each of `phrases`.
    #[track_caller]
    pub fn expect(self, code: i32, phrases: &[&str]) -> Self {
        assert_eq!(self.code, Some(code), "{}{}", self.stdout, self.stderr);
        phrases
            .iter()
            .for_each(|phrase| assert!(self.stderr.contains(phrase), "no `{phrase}` in:\n{}", self.stderr));
        self
    }

    /// Its standard output as JSON.
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).expect("JSON")
    }
}
