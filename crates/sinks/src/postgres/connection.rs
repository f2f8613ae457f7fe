//! Reaching PostgreSQL, and what its errors mean.

use crate::{
    shared::{parse_url, quoted, redact},
    tls::{self, Trust},
};
use counterfoil_core::{Error, Result, causes};
use std::time::Duration;
use tokio_postgres::{Client, Config, error::SqlState};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::task::AbortOnDropHandle;

/// A database, and how to connect to it.
pub(super) struct Server {
    config: Config,
    trust: Trust,
    /// The URL with no password.
    pub label: String,
}

/// One connection. Dropping it closes the socket at once, even in the middle of a statement.
pub(super) struct Session {
    pub client: Client,
    /// The schema that holds the pipeline's tables.
    pub schema: String,
    _driver: AbortOnDropHandle<()>,
}

impl Server {
    pub fn parse(text: &str) -> Result<Self> {
        let mut url = parse_url(text, "postgres://user:password@host:5432/database")?;
        // The driver knows only the modes that verify nothing, so verification is ours to arrange.
        let (mut trust, mut parameters) = (Trust::Anyone, Vec::new());
        for parameter in url.query().unwrap_or_default().split('&').filter(|parameter| !parameter.is_empty())
        {
            match parameter.split_once('=') {
                Some(("sslmode", "verify-full" | "verify-ca") | ("sslrootcert", "system")) => {
                    if matches!(trust, Trust::Anyone) {
                        trust = Trust::System;
                    }
                }
                Some(("sslrootcert", path)) => trust = Trust::File(crate::shared::percent_decoded(path)),
                _ => parameters.push(parameter.to_owned()),
            }
        }
        if !matches!(trust, Trust::Anyone) {
            parameters.push("sslmode=require".into());
        }
        url.set_query(Some(parameters.join("&")).filter(|query| !query.is_empty()).as_deref());
        let mut config: Config = url
            .as_str()
            .parse()
            .map_err(|error| Error::Refused(format!("the sink's URL is malformed: {}", causes(&error))))?;
        if config.get_application_name().is_none() {
            config.application_name("counterfoil");
        }
        config.connect_timeout(Duration::from_secs(10)).keepalives_idle(Duration::from_secs(30));
        Ok(Self { config, trust, label: redact(text) })
    }

    /// Connects, with `schema` first in the search path.
    pub async fn connect(&self, schema: Option<&str>) -> Result<Session> {
        let tls = MakeRustlsConnect::new(tls::client_config(&self.trust)?);
        let (client, connection) = self.config.connect(tls).await.map_err(|error| self.error(&error))?;
        // The connection's own error reaches us through the client.
        let _driver = AbortOnDropHandle::new(tokio::spawn(async move { drop(connection.await) }));
        // The keepalives make the server free a dead host's writer lock within a minute.
        let settings = "SET lock_timeout = '5s'; SET client_min_messages = warning; SET jit = off; SET standard_conforming_strings = on;
             SET tcp_keepalives_idle = 20; SET tcp_keepalives_interval = 10; SET tcp_keepalives_count = 3";
        let prepared = async {
            client.batch_execute(settings).await?;
            let sql = "SELECT set_config('search_path', concat_ws(', ', $1::text, nullif(current_setting('search_path'), '')), false)";
            client.execute(sql, &[&schema.map(quoted)]).await?;
            let sql = "SELECT coalesce($1, current_schema()::text, 'public')";
            client.query_one(sql, &[&schema]).await?.try_get(0)
        };
        let schema = prepared.await.map_err(|error| self.error(&error))?;
        Ok(Session { client, schema, _driver })
    }

    /// Sorts an error by what to do about it.
    pub fn error(&self, error: &tokio_postgres::Error) -> Error {
        let said = error.as_db_error().map_or_else(|| causes(error), |error| error.message().to_owned());
        let text = format!("PostgreSQL at {}: {said}", self.label);
        if is_transient(error) {
            return Error::Unavailable(text);
        }
        let cure = match error.code() {
            Some(&SqlState::INSUFFICIENT_PRIVILEGE) => {
                "Grant this user the right to create tables in the schema, and to read and write them"
            }
            Some(&SqlState::INVALID_CATALOG_NAME) => {
                "Create the database, or correct its name in the sink's URL"
            }
            Some(code) if code.code().starts_with("28") => {
                "Check the user and the password in the sink's URL"
            }
            Some(_) => "Nothing of this step was kept",
            None if tls::is_untrusted(&said) => {
                "Name the server's authority with `sslrootcert=FILE` in the sink's URL"
            }
            None => "Check the sink's URL",
        };
        Error::Refused(format!("{text}. {cure}"))
    }
}

/// Whether the server is down, busy, full, read-only for now, or out of reach.
pub(super) fn is_transient(error: &tokio_postgres::Error) -> bool {
    match error.code().map(SqlState::code) {
        Some(code) => {
            matches!(&code[..2], "08" | "40" | "53" | "57" | "58")
                || matches!(code, "55P03" | "25006" | "25P03")
        }
        None => {
            let said = causes(error);
            let is_network = ["connect", "communicating", "timeout", "handshake", "unexpected message"];
            is_network.iter().any(|word| said.contains(word))
                && !tls::is_untrusted(&said)
                && !said.contains("does not support TLS")
        }
    }
}
