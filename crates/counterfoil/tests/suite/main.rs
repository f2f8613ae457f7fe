//! The real binary and the library against real databases. One test program, so that it is linked once.

/// Makes a test of the async function `$test(Kind)` for each of the sinks listed.
macro_rules! on_sinks {
    ($test:ident: all) => { on_sinks!($test: Sqlite, Postgres, ClickHouse, Parquet); };
    ($test:ident: sql) => { on_sinks!($test: Sqlite, Postgres, ClickHouse); };
    ($test:ident: $($kind:ident),+) => {
        #[allow(non_snake_case)]
        mod $test {
            $(#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn $kind() {
                super::$test(counterfoil_testkit::Kind::$kind).await;
            })+
        }
    };
}

mod abis;
mod archive;
mod browser;
mod clickhouse;
mod commands;
mod config;
mod conformance;
mod decoding;
mod derived;
mod endpoints;
mod examples;
mod exchange;
mod factories;
mod feed;
mod forks;
mod growth;
mod handlers;
mod health;
mod index;
mod kills;
mod local_chains;
mod mending;
mod operations;
mod portal_server;
mod portal_source;
mod postgres;
mod providers;
mod receipts;
mod scene;
mod secrets;
mod short_answers;
mod stacks;
mod stream;
mod table_api;
mod verify;
mod webhooks;
