//! Installing tools, and running them.

use std::{
    fs::File,
    path::{Path, PathBuf},
    process::{Child, Command},
    sync::atomic::{AtomicU16, Ordering::Relaxed},
};

/// The root of the checkout.
pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("this crate is in crates/").to_owned()
}

/// The folder of a tool that `scripts/install-tools` knows, installed first if need be.
pub fn tool(name: &str) -> PathBuf {
    let script = repository().join("scripts/install-tools");
    let turn = File::open(&script).expect("the install script");
    turn.lock().expect("a turn at installing");
    output(Command::new("bash").arg(&script).arg(name)).trim().into()
}

/// What `command` prints, if it succeeds.
pub(crate) fn output(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).expect("text")
}

/// What `scripts/judge.py` makes of `given`. It panics if that finds a fault.
pub fn judge(kind: &str, given: &serde_json::Value) -> serde_json::Value {
    let input = tempfile::NamedTempFile::new().expect("a file");
    std::fs::write(&input, given.to_string()).expect("a file");
    let mut python = Command::new(tool("judges").join("bin/python"));
    python.arg(repository().join("scripts/judge.py")).arg(kind).stdin(input.reopen().expect("a file"));
    serde_json::from_str(&output(&mut python)).expect("JSON")
}

/// A port that nothing listens on. It lies below the range that the system hands out by itself, so it
/// stays free while its server restarts.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU16 = AtomicU16::new(0);
    let mut ports = std::iter::repeat_with(|| {
        10_000 + ((std::process::id() * 997 + u32::from(TAKEN.fetch_add(1, Relaxed))) % 20_000) as u16
    });
    ports.find(|&port| std::net::TcpListener::bind(("127.0.0.1", port)).is_ok()).expect("the ports never end")
}

/// A process that is killed when this is dropped.
pub(crate) struct Daemon(pub Child);

impl Daemon {
    pub fn signal(&self, name: &str) {
        // The process may have ended by itself.
        let _ = Command::new("sh").arg("-c").arg(format!("kill -{name} {}", self.0.id())).output();
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A private authority, and its certificate for `localhost`.
pub struct Certificates {
    /// The authority's certificate.
    pub authority: PathBuf,
    /// The server's certificate.
    pub certificate: PathBuf,
    /// The server's key.
    pub key: PathBuf,
}

impl Certificates {
    /// Makes them in `folder`.
    pub fn new(folder: &Path) -> Self {
        let make = |arguments: &str| {
            let common = "req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1";
            output(
                Command::new(tool("openssl").join("bin/openssl"))
                    .args(common.split(' '))
                    .args(arguments.split(' '))
                    .current_dir(folder),
            )
        };
        make("-subj /CN=authority -keyout authority.key -out authority.pem");
        make(
            "-subj /CN=localhost -keyout server.key -out server.pem -CA authority.pem -CAkey authority.key \
              -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE",
        );
        Self {
            authority: folder.join("authority.pem"),
            certificate: folder.join("server.pem"),
            key: folder.join("server.key"),
        }
    }
}
