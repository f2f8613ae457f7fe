//! Level 1: follow the tip, and undo forks yourself. The stream finds the common ancestor.
//!
//!     RPC_URL=https://… START_HEIGHT=20000300 cargo run --example handle_forks

use counterfoil::{
    BoxError, Cursor, Step, Stream, StreamOptions,
    evm::{EvmChain, Rpc},
    primitives::address,
    sol_types::sol,
};
use std::env;

sol!(event Transfer(address indexed from, address indexed to, uint256 value););

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let usdc = address!("0xA0b86991c6218b36c1d19D4a2e9Eb0cE3606eB48");
    let transfers = Rpc::new(&env::var("RPC_URL")?)?.events::<Transfer>(&[usdc]);
    let start = Cursor::starting_at(env::var("START_HEIGHT")?.parse()?);

    let mut held = Vec::new();
    let mut stream = Stream::new(transfers, start, StreamOptions::default());
    while let Some(step) = stream.next().await? {
        match step {
            Step::Page(page) if page.batch.events.is_empty() => continue,
            Step::Page(page) => held.extend(page.batch.events),
            Step::Fork(safe) => {
                eprintln!("fork: undoing from block {}", safe.next_height);
                held.retain(|event| event.block_number < safe.next_height);
            }
        }
        // To resume across a fork after a restart, store `stream.trail()` with the events.
        eprintln!("holding {} transfers", held.len());
    }
    Ok(())
}
