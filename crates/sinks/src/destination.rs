//! A sink as a config names it.

use crate::{TableSink, Tables, shared::redact};
use counterfoil_core::{Error, Result, table::TableReader};
use std::sync::Arc;
use std::{
    fmt,
    path::{Path, PathBuf},
};

/// Where a pipeline's rows go. Shown with no password.
#[derive(Clone, PartialEq, Eq)]
pub enum Destination {
    /// `sqlite:FILE`
    Sqlite(PathBuf),
    /// `postgres://user@host/db`
    Postgres {
        /// The URL.
        url: String,
        /// The schema, if not the connection's own.
        schema: Option<String>,
    },
    /// `clickhouse://user@host:8123/db`
    ClickHouse(String),
    /// `parquet:DIR`
    Parquet(PathBuf),
}

impl Destination {
    /// Reads a sink's name. Paths are relative to `directory`.
    pub fn parse(text: &str, directory: &Path) -> Result<Self> {
        let text = text.trim();
        let (scheme, rest) = text.split_once(':').unwrap_or_default();
        let path = rest.strip_prefix("//").unwrap_or(rest).trim();
        let destination = match scheme.to_ascii_lowercase().as_str() {
            "sqlite" if !path.is_empty() && path != ":memory:" => Self::Sqlite(directory.join(path)),
            "parquet" if !path.is_empty() => Self::Parquet(directory.join(path)),
            "postgres" | "postgresql" => Self::Postgres { url: format!("postgres:{rest}"), schema: None },
            "clickhouse" => Self::ClickHouse(format!("clickhouse:{rest}")),
            _ => {
                return Err(Error::Refused(
                    "this is not a sink. Write sqlite:FILE, postgres://user@host/db, \
                     clickhouse://user@host:8123/db or parquet:DIR"
                        .into(),
                ));
            }
        };
        destination.open(Tables::default()).map(|_| destination)
    }

    /// A sink for `tables`. Nothing is touched until it is used.
    pub fn open(&self, tables: Tables) -> Result<Box<dyn TableSink>> {
        match self {
            #[cfg(feature = "sqlite")]
            Self::Sqlite(path) => Ok(Box::new(crate::sqlite::Sqlite::new(path, tables))),
            #[cfg(feature = "postgres")]
            Self::Postgres { url, schema } => {
                Ok(Box::new(crate::postgres::Postgres::new(url, tables)?.schema(schema.clone())))
            }
            #[cfg(feature = "clickhouse")]
            Self::ClickHouse(url) => Ok(Box::new(crate::clickhouse::ClickHouse::new(url, tables)?)),
            #[cfg(feature = "parquet")]
            Self::Parquet(directory) => Ok(Box::new(crate::parquet::Parquet::new(directory, tables))),
            #[allow(unreachable_patterns, reason = "it depends on the features")]
            _ => {
                drop(tables);
                Err(Error::Refused(format!(
                    "this build has no support for {self}. Turn on its cargo feature"
                )))
            }
        }
    }

    /// Whether it has transactions, which webhooks need.
    pub fn has_transactions(&self) -> bool {
        matches!(self, Self::Sqlite(_) | Self::Postgres { .. })
    }

    /// What reads its tables for others, if anything can.
    pub fn reader(&self) -> Option<Arc<dyn TableReader>> {
        match self {
            #[cfg(feature = "sqlite")]
            Self::Sqlite(path) => Some(Arc::new(crate::sqlite::reader::Reader::new(path.clone()))),
            #[cfg(feature = "postgres")]
            Self::Postgres { url, schema } => {
                Some(Arc::new(crate::postgres::reader::Reader::new(url, schema.clone()).ok()?))
            }
            #[cfg(feature = "clickhouse")]
            Self::ClickHouse(url) => Some(Arc::new(crate::clickhouse::reader::Reader::new(url).ok()?)),
            _ => None,
        }
    }

    /// The latest time that the sink can hold, in seconds since 1970.
    pub fn latest_time(&self) -> u64 {
        if matches!(self, Self::ClickHouse(_)) { u32::MAX.into() } else { u64::MAX }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sqlite(path) => write!(f, "sqlite:{}", path.display()),
            Self::Parquet(directory) => write!(f, "parquet:{}", directory.display()),
            Self::Postgres { url, .. } | Self::ClickHouse(url) => f.write_str(&redact(url)),
        }
    }
}

impl fmt::Debug for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
