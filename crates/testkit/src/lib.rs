//! Real databases and nodes for Counterfoil's tests and benchmarks. Each is installed when first needed,
//! started on loopback, and stopped when dropped. Every function here panics rather than fail.

mod browser;
mod clickhouse;
mod dev_node;
mod postgres;
mod project;
mod proxy;
mod receiver;
mod s3;
mod socket;
mod store;
mod tools;

pub use browser::Browser;
pub use clickhouse::ClickHouseServer;
pub use dev_node::{DevNode, compile};
pub use postgres::PostgresServer;
pub use project::{Finished, Project, Running};
pub use proxy::{HttpProxy, Passage, TcpProxy, TlsProxy};
pub use receiver::Receiver;
pub use s3::S3Server;
pub use socket::SocketFront;
pub use store::{Kind, Row, Store, TRANSFER_COLUMNS, balances, transfer_rows};
pub use tools::{Certificates, free_port, judge, repository, tool};

use std::time::{Duration, Instant};

/// How long anything may take before a test gives up. It is no measure of speed.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Polls `probe` until it gives `Ok`, and panics with its last complaint if it never does.
pub async fn eventually<T>(mut probe: impl AsyncFnMut() -> Result<T, String>) -> T {
    let began_at = Instant::now();
    loop {
        match probe().await {
            Ok(value) => return value,
            Err(complaint) if began_at.elapsed() > PATIENCE => panic!("gave up waiting: {complaint}"),
            Err(_) => {
                tokio::time::sleep(
                    (began_at.elapsed() / 8).clamp(Duration::from_millis(15), Duration::from_millis(500)),
                )
                .await
            }
        }
    }
}

/// A generator seeded from `SEED`, or else at random. It prints its seed, which a failed test shows.
pub fn seeded() -> fastrand::Rng {
    let seed = std::env::var("SEED")
        .map_or_else(|_| fastrand::u64(..), |seed| seed.parse().expect("SEED is a number"));
    println!("SEED={seed}");
    fastrand::Rng::with_seed(seed)
}

/// An HTTP client for loopback.
pub fn http() -> reqwest::Client {
    #[allow(deprecated, reason = "the same provider as the product's")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    reqwest::Client::builder()
        .tls_certs_only([])
        .no_proxy()
        .timeout(PATIENCE)
        .build()
        .expect("an HTTP client")
}

/// The status and the JSON body at `url`, or why there is none.
pub async fn get_json(url: &str) -> Result<(u16, serde_json::Value), String> {
    let response = http().get(url).send().await.map_err(|error| error.to_string())?;
    let (status, body) =
        (response.status().as_u16(), response.text().await.map_err(|error| error.to_string())?);
    Ok((status, serde_json::from_str(&body).map_err(|error| format!("{error}: {body}"))?))
}
