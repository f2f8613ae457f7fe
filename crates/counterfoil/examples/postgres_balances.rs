//! Level 3: a handler that keeps USDC balances in PostgreSQL. The table undoes itself on a fork.
//!
//!     RPC_URL=https://… START_HEIGHT=6082465 SINK=postgres://user@localhost/db \
//!         cargo run --release --example postgres_balances [--once]

use counterfoil::{
    BoxError, Pipeline, Runner,
    evm::{Event, EvmChain, Rpc},
    primitives::{U512, address, map::AddressMap},
    sinks::postgres::{Handler, Postgres, Transaction},
    sol_types::sol,
};
use std::env;

sol!(event Transfer(address indexed from, address indexed to, uint256 value););

// The spare room on each page lets PostgreSQL update a row without touching the index.
const TABLE: &str = "CREATE TABLE IF NOT EXISTS balances (
    account text COLLATE \"C\" PRIMARY KEY, received numeric NOT NULL, sent numeric NOT NULL,
    balance numeric GENERATED ALWAYS AS (received - sent) STORED) WITH (fillfactor = 50)";

const UPSERT: &str = "INSERT INTO balances SELECT * FROM unnest($1::text[], $2::text[]::numeric[], $3::text[]::numeric[])
    ON CONFLICT (account) DO UPDATE SET received = balances.received + excluded.received, sent = balances.sent + excluded.sent";

/// Sums the batch in memory, and writes each account once.
async fn apply(tx: &Transaction<'_>, events: &[Event<Transfer>]) -> Result<(), BoxError> {
    let mut flows = AddressMap::<[U512; 2]>::default();
    for Transfer { from, to, value } in events.iter().map(|event| &event.data) {
        flows.entry(*to).or_default()[0] += U512::from(*value);
        flows.entry(*from).or_default()[1] += U512::from(*value);
    }
    let accounts: Vec<_> = flows.keys().map(|account| format!("{account:#x}")).collect();
    let [received, sent] =
        [0, 1].map(|side| flows.values().map(|flow| flow[side].to_string()).collect::<Vec<_>>());
    tx.execute(UPSERT, &[&accounts, &received, &sent]).await?;
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let usdc = address!("0xA0b86991c6218b36c1d19D4a2e9Eb0cE3606eB48");
    let transfers = Rpc::new(&env::var("RPC_URL")?)?.events::<Transfer>(&[usdc]);
    let handler = Handler::new(|tx, events| Box::pin(apply(tx, events))).setup(TABLE).declare("balances");
    let pipeline = Pipeline::new("usdc", transfers, Postgres::new(&env::var("SINK")?, handler)?)
        .start_height(env::var("START_HEIGHT")?.parse()?)
        .once(env::args().any(|argument| argument == "--once"));
    let listen = env::var("LISTEN").unwrap_or("127.0.0.1:3800".into());
    Ok(Runner::new().pipeline(pipeline).listen(listen.parse()?).run().await?)
}
