//! Level 1: resume from a cursor that you store yourself.
//!
//! Prints USDC's finalized transfers that are new since the last run.
//!
//!     RPC_URL=https://… START_HEIGHT=20000300 SINK=cursor.json cargo run --example resume_from_cursor

use counterfoil::{
    BoxError, Cursor, Step, Stream, StreamOptions,
    evm::{EvmChain, Rpc},
    primitives::address,
    sol_types::sol,
};
use std::{env, fs};

sol!(event Transfer(address indexed from, address indexed to, uint256 value););

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let usdc = address!("0xA0b86991c6218b36c1d19D4a2e9Eb0cE3606eB48");
    let transfers = Rpc::new(&env::var("RPC_URL")?)?.events::<Transfer>(&[usdc]);
    let path = env::var("SINK")?;
    let cursor = match fs::exists(&path)? {
        true => serde_json::from_slice(&fs::read(&path)?)?,
        false => Cursor::starting_at(env::var("START_HEIGHT")?.parse()?),
    };

    // Finalized blocks do not fork, so there is nothing to undo.
    let options = StreamOptions { finalized_only: true, once: true, ..StreamOptions::default() };
    let mut stream = Stream::new(transfers, cursor, options);
    while let Some(Step::Page(page)) = stream.next().await? {
        for event in &page.batch.events {
            println!("block {}: {} to {}", event.block_number, event.data.value, event.data.to);
        }
        // A crash just before this line repeats the page. For exactly once, see own_sink.rs.
        fs::write(&path, serde_json::to_vec(&stream.trail().cursor())?)?;
    }
    Ok(())
}
