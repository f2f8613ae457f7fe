//! Reaching ClickHouse, and what its errors mean.

use crate::{
    shared::{literal, parse_url, percent_decoded, quoted, redact},
    sql::Parameters,
    tls::{self, Trust},
};
use clickhouse::{Client, Compression, Row, RowOwned, RowRead};
use counterfoil_core::{
    Error, Result, causes,
    table::{Schema, TextRows},
};
use hyper_util::{client::legacy::connect::HttpConnector, rt::TokioExecutor};
use std::{sync::Arc, time::Duration};
use url::Host;

/// Codes that waiting can mend: time-outs, a full disk or memory, too many parts or queries, a replica or
/// Keeper that is away, a concurrent ALTER, and a server that is shutting down.
const TRANSIENT_CODES: &[u32] = &[
    3, 32, 33, 75, 159, 198, 202, 203, 209, 210, 225, 236, 241, 242, 243, 252, 254, 279, 285, 286, 289, 319,
    341, 394, 425, 439, 473, 499, 517, 574, 667, 692, 999, 1000,
];
const VIOLATED_CONSTRAINT: u32 = 469;

/// A database, and how to talk to it.
#[derive(Clone)]
pub(super) struct Server {
    pub client: Client,
    pub database: String,
    pub cluster: Option<String>,
    /// The URL with no password.
    pub label: String,
    /// The same for every URL that names this database by this host.
    pub identity: String,
}

impl Server {
    pub fn parse(text: &str) -> Result<Self> {
        let url = parse_url(text, "clickhouse://user:password@host:8123/database")?;
        let (mut trust, mut cluster) = (None, None);
        for (name, value) in url.query_pairs() {
            match (&*name, &*value) {
                ("secure", "true" | "1") => trust = trust.or(Some(Trust::System)),
                ("secure", "false" | "0") => {}
                ("sslrootcert", path) => trust = Some(Trust::File(path.into())),
                ("cluster", name) => cluster = Some(name.to_owned()),
                _ => {
                    return Err(Error::Refused(
                        "the sink's URL takes only `secure=true`, `sslrootcert` and `cluster`".into(),
                    ));
                }
            }
        }
        // 8443 is ClickHouse's port for HTTPS.
        let trust = trust.or((url.port() == Some(8443)).then_some(Trust::System));
        let (scheme, port) = if trust.is_some() { ("https", 8443) } else { ("http", 8123) };
        let (host, port) = (url.host_str().unwrap_or_default(), url.port().unwrap_or(port));
        let database = Some(percent_decoded(url.path().trim_matches('/'))).filter(|name| !name.is_empty());
        let database = database.unwrap_or_else(|| "default".into());
        if host.is_empty() || [&database].into_iter().chain(&cluster).any(|name| name.contains('\\')) {
            return Err(Error::Refused("the sink's URL needs a host, and names with no backslash".into()));
        }
        let is_local = host == "localhost"
            || Host::parse(host).is_ok_and(|host| match host {
                Host::Ipv4(address) => address.is_loopback(),
                Host::Ipv6(address) => address.is_loopback(),
                Host::Domain(_) => false,
            });

        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(Duration::from_secs(10)));
        tcp.set_keepalive(Some(Duration::from_secs(30)));
        let tls = tls::client_config(&trust.unwrap_or(Trust::Anyone))?;
        let connector =
            hyper_rustls::HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http().enable_http1();
        // The server closes idle connections after three seconds.
        let mut http = hyper_util::client::legacy::Client::builder(TokioExecutor::new());
        let http = http.pool_idle_timeout(Duration::from_secs(2)).build(connector.wrap_connector(tcp));
        let mut client = Client::with_http_client(http)
            .with_url(format!("{scheme}://{host}:{port}"))
            .with_compression(if is_local { Compression::None } else { Compression::Lz4 });
        if !url.username().is_empty() {
            client = client.with_user(percent_decoded(url.username()));
        }
        if let Some(password) = url.password() {
            client = client.with_password(percent_decoded(password));
        }
        if cluster.is_some() {
            let settings = [
                ("insert_quorum", "auto"),
                ("insert_quorum_parallel", "0"),
                ("select_sequential_consistency", "1"),
                ("alter_sync", "2"),
            ];
            client =
                settings.into_iter().fold(client, |client, (name, value)| client.with_setting(name, value));
        }
        let identity = format!("{}:{port}/{database}", if is_local { "localhost" } else { host });
        Ok(Self { client, database, cluster, label: redact(text), identity })
    }

    /// The name of `table` in SQL.
    pub fn name(&self, table: &str) -> String {
        format!("{}.{}", quoted(&self.database), quoted(table))
    }

    /// The clause that sends a definition to every replica.
    pub fn on_cluster(&self) -> String {
        self.cluster.as_ref().map(|cluster| format!(" ON CLUSTER {}", quoted(cluster))).unwrap_or_default()
    }

    /// A MergeTree `engine`, replicated on a cluster, that reaches the disk before it answers.
    pub fn engine(&self, engine: &str, order: &str) -> String {
        let replicated = if self.cluster.is_some() { "Replicated" } else { "" };
        format!(
            "ENGINE = {replicated}{engine} ORDER BY ({order}) SETTINGS fsync_after_insert = 1, fsync_part_directory = 1"
        )
    }

    /// An SQL condition on a system table's `column` and database.
    pub fn is_table(&self, column: &str, table: &str) -> String {
        format!("database = {} AND {column} = {}", literal(&self.database), literal(table))
    }

    pub async fn execute(&self, sql: &str) -> Result<()> {
        self.client.query_raw(sql).execute().await.map_err(|error| self.error(&error))
    }

    pub async fn rows<T: Row + RowOwned + RowRead>(&self, sql: &str) -> Result<Vec<T>> {
        self.client.query_raw(sql).fetch_all().await.map_err(|error| self.error(&error))
    }

    pub async fn row<T: Row + RowOwned + RowRead>(&self, sql: &str) -> Result<Option<T>> {
        Ok(self.rows(sql).await?.pop())
    }

    /// The rows of a query for plain text, until they end or have reached `most_bytes`.
    pub async fn read(
        &self,
        schema: &Arc<Schema>,
        sql: &str,
        parameters: &Parameters,
        most_bytes: usize,
    ) -> clickhouse::error::Result<TextRows> {
        let numbered = parameters.iter().zip(1..);
        let query = numbered.fold(self.client.query_raw(sql), |query, ((_, text), number)| {
            query.param(&format!("p{number}"), text)
        });
        let (mut rows, mut texts) = (query.fetch::<Vec<String>>()?, TextRows::new(schema.clone()));
        while texts.size_bytes() < most_bytes
            && let Some(values) = rows.next().await?
        {
            values.iter().for_each(|value| texts.text(Some(value.as_str()).filter(|value| *value != "\0")));
        }
        Ok(texts)
    }

    /// Sorts an error by what to do about it.
    pub fn error(&self, error: &clickhouse::error::Error) -> Error {
        let said = causes(error);
        let said = said.trim_start_matches("bad response: ");
        if code(said) == Some(VIOLATED_CONSTRAINT)
            && let Some(pipeline) = super::fence::fenced_pipeline(said)
        {
            return Error::stale_writer(pipeline);
        }
        let said: String = said.lines().next().unwrap_or_default().chars().take(400).collect();
        let text = format!("ClickHouse at {}: {}", self.label, said.trim_end_matches('.'));
        let cure = match code(&said) {
            _ if is_transient(error) => return Error::Unavailable(text),
            Some(192..=195 | 516) => "Check the user and the password in the sink's URL",
            Some(164 | 497) => "Grant this user SELECT, INSERT, CREATE, ALTER and DROP on the database",
            _ if tls::is_untrusted(&said) => {
                "Name the server's authority with `sslrootcert=FILE` in the sink's URL"
            }
            Some(_) => "Nothing of this step is visible",
            None => "Check the sink's URL: it needs the HTTP port, usually 8123",
        };
        Error::Refused(format!("{text}. {cure}"))
    }
}

fn code(said: &str) -> Option<u32> {
    let (_, rest) = said.split_once("Code: ")?;
    rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

/// Whether the server is down, busy, full or out of reach.
pub(super) fn is_transient(error: &clickhouse::error::Error) -> bool {
    use clickhouse::error::Error::{BadResponse, Network, NotEnoughData, TimedOut};
    match error {
        Network(_) => !tls::is_untrusted(&causes(error)),
        TimedOut | NotEnoughData => true,
        BadResponse(said) => match code(said).or_else(|| said.parse().ok()) {
            Some(code) => TRANSIENT_CODES.contains(&code),
            // With no code, it is a proxy speaking.
            None => !["400", "401", "403", "404", "is for clickhouse-client"]
                .iter()
                .any(|mark| said.contains(mark)),
        },
        _ => false,
    }
}
