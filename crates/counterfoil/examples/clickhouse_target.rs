//! Level 3: your own inserts into ClickHouse, with the cursor and forks taken care of.
//!
//!     RPC_URL=https://… START_HEIGHT=20000300 SINK=clickhouse://default@localhost:8123/default \
//!         cargo run --example clickhouse_target

use counterfoil::{
    BoxError, Pipeline, Runner,
    evm::{Event, EvmChain, Rpc},
    primitives::address,
    sinks::clickhouse::{
        ClickHouse, Handler,
        clickhouse::{self, Client, Row, types::UInt256},
    },
    sol_types::sol,
};
use std::env;

sol!(event Transfer(address indexed from, address indexed to, uint256 value););

const TABLE: &str = "CREATE TABLE IF NOT EXISTS usdc_transfers
    (block_number UInt64, timestamp DateTime('UTC'), transaction_hash String, from String, to String, value UInt256)
    ENGINE = MergeTree ORDER BY block_number SETTINGS fsync_after_insert = 1, fsync_part_directory = 1";

#[derive(Row, serde::Serialize)]
#[clickhouse(crate = "clickhouse")]
struct TransferRow {
    block_number: u64,
    timestamp: u32,
    transaction_hash: String,
    from: String,
    to: String,
    value: UInt256,
}

async fn insert(client: &Client, events: &[Event<Transfer>]) -> Result<(), BoxError> {
    let mut insert = client.insert::<TransferRow>("usdc_transfers").await?;
    for event in events {
        let row = TransferRow {
            block_number: event.block_number,
            timestamp: event.block_timestamp.try_into()?,
            transaction_hash: event.transaction_hash.to_string(),
            from: format!("{:#x}", event.data.from),
            to: format!("{:#x}", event.data.to),
            value: UInt256::from_le_bytes(event.data.value.to_le_bytes()),
        };
        insert.write(&row).await?;
    }
    Ok(insert.end().await?)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let usdc = address!("0xA0b86991c6218b36c1d19D4a2e9Eb0cE3606eB48");
    let transfers = Rpc::new(&env::var("RPC_URL")?)?.events::<Transfer>(&[usdc]);
    // A declared table loses its orphaned rows by itself. For anything else there is `on_rollback`.
    let handler = Handler::new(|client, events| Box::pin(insert(client, events)))
        .setup(TABLE)
        .declare("usdc_transfers", "block_number");
    let sink = ClickHouse::new(&env::var("SINK")?, handler)?;
    let pipeline = Pipeline::new("usdc", transfers, sink).start_height(env::var("START_HEIGHT")?.parse()?);
    let listen = env::var("LISTEN").unwrap_or("127.0.0.1:3800".into());
    Ok(Runner::new().pipeline(pipeline).listen(listen.parse()?).run().await?)
}
