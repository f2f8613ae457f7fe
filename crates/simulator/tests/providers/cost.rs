//! Guarantee 14: what following a chain and backfilling it cost, in calls.

use crate::run::{
    Consumer, ONE_WAY, assert_same, chain, connect, dense, expected, node, of, once, total_calls,
};
use alloy_primitives::{Address, U256};
use counterfoil_core::StreamOptions;
use counterfoil_evm::{EvmChain, LogFilter, Selector};
use counterfoil_sim::{Content, Node, NodeLimits, TOKEN, mainnet, transfer};
use futures::future::join_all;
use std::{collections::BTreeMap, sync::Arc, time::Duration};
use tokio::time::{Instant, sleep, sleep_until};

const DAY_S: f64 = 86_400.0;

fn quiet(addresses: u8) -> LogFilter {
    let event = transfer(TOKEN, TOKEN, TOKEN, U256::ONE).topics[0];
    Selector::event((1..=addresses).map(Address::with_last_byte), event).into()
}

fn on_a_beat(block_ms: u64, content: &Content, limits: NodeLimits) -> Node {
    let mut chain = chain(70, content);
    (chain.block_seconds, chain.blocks_per_beat) =
        if block_ms < 1000 { (1, 1000 / block_ms) } else { (block_ms / 1000, 1) };
    node(chain, limits)
}

/// The calls of each method that a day at the tip would take, from `blocks` blocks after the first 40 seconds.
async fn calls_a_day(
    block_ms: u64,
    blocks: u64,
    filter: LogFilter,
    limits: NodeLimits,
) -> BTreeMap<String, f64> {
    let content = mainnet(if limits.true_blooms { 320 } else { 1 });
    let node = on_a_beat(block_ms, &content, limits);
    let mut consumer = Consumer::new(connect(&[&node]).logs(filter), 70, StreamOptions::default());
    for blocks in [40_000 / block_ms, blocks] {
        node.take_calls();
        for _ in 0..blocks {
            consumer.follow(Duration::from_millis(block_ms)).await;
            node.change(|chain| _ = chain.mine(1, &content));
        }
    }
    let report = consumer.stream.health().report();
    assert!(report.ready && report.blocks_behind == Some(0), "{report:?}");
    let days = (blocks * block_ms) as f64 / 1000.0 / DAY_S;
    node.take_calls().into_iter().map(|(method, calls)| (method, calls as f64 / days)).collect()
}

#[tokio::test(start_paused = true)]
async fn g14_an_idle_pipeline_fits_a_free_plan() {
    let infura = NodeLimits::INFURA.meter.unwrap();
    let calls = calls_a_day(12_000, 300, quiet(1), NodeLimits::default()).await;
    let credits: f64 = calls.iter().map(|(method, calls)| infura.price(method) * calls).sum();
    assert!(calls.values().sum::<f64>() <= 30_000.0 && credits <= 3e6, "{calls:?}: {credits} credits");
    let calls =
        calls_a_day(250, 1200, quiet(1), NodeLimits { true_blooms: false, ..NodeLimits::default() }).await;
    assert!(calls.values().sum::<f64>() <= 180_000.0, "{calls:?}");
}

#[tokio::test(start_paused = true)]
async fn g14_a_false_hit_of_a_bloom_costs_no_receipts() {
    for (addresses, true_blooms) in [(200, true), (1, false)] {
        let calls =
            calls_a_day(12_000, 40, quiet(addresses), NodeLimits { true_blooms, ..NodeLimits::default() })
                .await;
        assert_eq!(Vec::from_iter(calls.keys()), ["eth_getBlockByNumber", "eth_getLogs"]);
        assert!(calls["eth_getLogs"] < 8500.0, "{calls:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_block_of_a_regular_chain_is_read_within_300_ms_at_the_median() {
    for block_ms in [12_000, 2000, 1000, 250] {
        let node = on_a_beat(block_ms, &dense(), NodeLimits::default());
        let mut consumer = Consumer::new(connect(&[&node]).logs(of([TOKEN])), 71, StreamOptions::default());
        let began_at = Instant::now() + Duration::from_millis(1234);
        let mined_at = |block: u64| began_at + Duration::from_millis(block * block_ms);
        let mining = async {
            for block in 0..60 {
                sleep_until(mined_at(block)).await;
                node.change(|chain| _ = chain.mine(1, &dense()));
            }
        };
        let mut delays = Vec::new();
        let reading = async {
            while delays.len() < 60 {
                consumer.step().await.unwrap();
                delays.extend(
                    (delays.len()..consumer.held.len() / 2).map(|block| mined_at(block as u64).elapsed()),
                );
            }
        };
        tokio::join!(mining, reading);
        delays.sort();
        // That is with a node 40 ms away, whose two answers are part of the time.
        assert!(delays[30] < Duration::from_millis(300) && delays[0] > ONE_WAY, "{block_ms} ms: {delays:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn g14_pipelines_that_backfill_together_share_their_reads() {
    let token = |number: u64| Address::with_last_byte(number as u8 + 1);
    let content: Content = Arc::new(move |_, rng| {
        Vec::from_iter((rng.u8(..4) == 0).then(|| transfer(token(rng.u64(..40)), TOKEN, TOKEN, U256::ONE)))
    });
    let node = node(chain(20_000, &content), NodeLimits { span_blocks: 250, ..NodeLimits::default() });
    let mut costs = Vec::new();
    // One alone; 40 from the same block, that start a moment apart; and 40 that each have their own first block.
    for (pipelines, blocks_apart) in [(1, 0), (40, 0), (40, 400)] {
        let rpc = connect(&[&node]);
        let sources = Vec::from_iter((0..pipelines).map(|number| rpc.logs(of([token(number)]))));
        let run = async |(source, number)| {
            sleep(Duration::from_millis(number * 15)).await;
            let mut consumer = Consumer::new(source, number * blocks_apart, once());
            consumer.finish().await.unwrap();
            consumer.held
        };
        let all_held = join_all(sources.into_iter().zip(0..).map(run)).await;
        let calls = node.take_calls();
        costs.push((calls["eth_getLogs"], calls.values().sum::<u64>()));
        let chain = node.chain().stored();
        for (held, number) in all_held.iter().zip(0..) {
            assert_same(
                held,
                &expected(&chain, &[token(number)], number * blocks_apart),
                &format!("pipeline {number}"),
            );
        }
    }
    assert!(costs.iter().all(|cost| cost.0 <= 2 * costs[0].0 && cost.1 <= 2 * costs[0].1), "{costs:?}");
}

#[tokio::test(start_paused = true)]
async fn a_pipeline_that_stands_still_does_not_hold_the_others_up() {
    let node = node(chain(30_000, &dense()), NodeLimits { span_blocks: 100, ..NodeLimits::default() });
    let rpc = connect(&[&node]);
    let gather = counterfoil_core::Gather { ahead_bytes: 0, bytes: 0, ..Default::default() };
    let mut stuck = Consumer::new(rpc.logs(of([TOKEN])), 0, StreamOptions { gather, ..once() });
    let mut going = Consumer::new(rpc.logs(of([TOKEN])), 0, once());
    let began_at = Instant::now();
    let (stepped, finished) = tokio::join!(stuck.step(), going.finish());
    assert!(
        stepped.is_ok() && finished.is_ok() && began_at.elapsed().as_secs() < 20,
        "{:?}",
        began_at.elapsed()
    );
    stuck.finish().await.unwrap();
    assert!(stuck.held == going.held && going.held.len() == 60_000 && total_calls(&node) > 0);
}
