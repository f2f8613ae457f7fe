//! Other shapes of work than the transfer workload, each at two sizes, from a local index into SQLite.

use crate::{
    matrix::compare,
    sources::{Source, Sources, pipeline, settled, transfers_pipeline},
};
use counterfoil::{
    primitives::{Address, U256, keccak256},
    sol_types::SolValue,
};
use counterfoil_sim::{
    Chain, Content, Rng, SimLog, TOKEN, TRANSFER_SIGNATURE, dex::pool, mainnet, transfer, transfers,
};
use counterfoil_testkit::{Kind, transfer_rows};
use std::sync::Arc;

const WIDE_EVENT: &str = "Filled(address indexed maker, uint256[] ids, (address token, uint256 amount)[] items, string note, bytes proof)";

fn wide_event(rng: &mut Rng) -> SimLog {
    let ids = Vec::from_iter((0..20).map(|_| U256::from(rng.u128(..))));
    let items = Vec::from_iter((0..8).map(|_| (pool(rng.u64(..500)), U256::from(rng.u64(..)))));
    let (note, proof) = (
        String::from_iter((0..60).map(|_| rng.alphanumeric())),
        counterfoil::primitives::Bytes::from_iter((0..320).map(|_| rng.u8(..))),
    );
    let topics = vec![
        keccak256("Filled(address,uint256[],(address,uint256)[],string,bytes)"),
        pool(rng.u64(..500)).into_word(),
    ];
    SimLog::new(TOKEN, topics, (ids, items, note, proof).abi_encode_params())
}

async fn measure(title: &str, chain: Chain, pipelines: &str, events: u64) {
    compare(title, &Sources::new(chain).await, &[Source::Index], Kind::Sqlite, pipelines, events).await;
}

pub async fn run() {
    let wide: Content = Arc::new(|_, rng: &mut Rng| (0..10).map(|_| wide_event(rng)).collect());
    let token = |number: u64| Address::with_last_byte(number as u8 + 1);
    let fifty_tokens: Content = Arc::new(move |_, rng: &mut Rng| {
        (0..50)
            .map(|number| {
                transfer(token(number), pool(rng.u64(..)), pool(rng.u64(..)), U256::from(rng.u64(..)))
            })
            .collect()
    });
    let fifty = String::from_iter((0..50).map(|number| {
        pipeline(&format!("p{number}"), &format!("t{number}"), token(number), TRANSFER_SIGNATURE)
    }));
    for scale in [1, 10] {
        measure(
            " of 1.8 kB, with arrays,",
            settled(1000 * scale, &wide),
            &pipeline("job", "events", TOKEN, WIDE_EVENT),
            10_000 * scale,
        )
        .await;
        let ordinary = settled(1000 * scale, &mainnet(320));
        let events = transfer_rows(&ordinary).len() as u64;
        measure(", which are 1.5% of the logs,", ordinary, &transfers_pipeline(), events).await;
        measure(" in 50 pipelines", settled(1000 * scale, &fifty_tokens), &fifty, 50_000 * scale).await;
        let events = 20_000 * scale;
        measure(
            " in one block",
            settled(1, &transfers(events..=events, 1000)),
            &transfers_pipeline(),
            events,
        )
        .await;
    }
}
