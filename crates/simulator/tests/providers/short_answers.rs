//! Guarantee 6: no row is lost to an answer that says "success" with less than the truth.

use crate::run::{
    Consumer, assert_same, catch_up, chain, connect, dense, expected, node, of, once, range, read, sparse,
};
use alloy_primitives::{B256, U256};
use counterfoil_core::{Error, State, StreamOptions};
use counterfoil_evm::{EvmChain, LogFilter, Selector};
use counterfoil_sim::{Backend, Chain, Lie, NodeLimits, Reply, Rng, TOKEN, transfer, transfers};
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::{sync::Arc, time::Duration};

const LIES: [Lie; 6] = [
    Lie::Empty,
    Lie::Null,
    Lie::KeepOldest(3),
    Lie::KeepNewest(3),
    Lie::DropFirstBlock,
    Lie::DropMiddleBlocks,
];

/// Every bit of every bloom is set, so that headers are no help.
fn narrow() -> NodeLimits {
    NodeLimits { span_blocks: 100, true_blooms: false, ..NodeLimits::default() }
}

fn lie(lie: Lie) -> Reply {
    Reply::Edited(Box::new(move |logs| lie.tell(logs)))
}

#[tokio::test(start_paused = true)]
async fn g6_a_backend_that_lies_or_lags_loses_nothing_at_any_depth() {
    let backends = LIES.map(Backend::Lying).into_iter().chain([Backend::Lagging(1500), Backend::Lagging(3)]);
    for (backend, seed) in backends.zip(0..) {
        for (content, share) in [(dense(), 0.02), (sparse(10), 0.1), (sparse(3), 0.3)] {
            let node = node(chain(2500, &content), narrow());
            node.balance(&[(share, backend)], Rng::with_seed(seed));
            catch_up(&node, &format!("{backend:?} for {share} of requests, seed {seed}")).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn g6_one_short_answer_is_caught_whichever_it_is() {
    for told in LIES {
        for content in [dense(), sparse(8)] {
            for liar in [0, 1, 4, 9, 14] {
                let node = node(chain(1500, &content), narrow());
                let calls = Mutex::new(0..);
                node.intercept(move |method, _| {
                    (method == "eth_getLogs" && calls.lock().next() == Some(liar)).then(|| lie(told))
                });
                catch_up(&node, &format!("{told:?} in call {liar}")).await;
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn g6_a_node_that_always_answers_short_is_read_by_other_means() {
    for told in LIES.into_iter().chain([Lie::KeepOldest(1), Lie::KeepNewest(100), Lie::KeepOldest(100)]) {
        for content in [dense(), sparse(20)] {
            let mut chain = chain(900, &content);
            chain.mine(1, &transfers(150..=150, 9)).mine(600, &sparse(300));
            let node = node(chain, NodeLimits::default());
            node.balance(&[(1.0, Backend::Lying(told))], Rng::with_seed(0));
            assert!(catch_up(&node, &format!("{told:?}")).await, "{told:?} was not caught");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_honest_node_is_not_caught() {
    for content in [dense(), sparse(2), sparse(500)] {
        assert!(!catch_up(&node(chain(3000, &content), narrow()), "honest").await);
    }
}

/// Logs at `heights`, and no others.
fn chain_with_logs_at(heights: &[u64], tip_height: u64) -> Chain {
    let mut chain = Chain::new(1);
    for height in heights {
        chain.mine_empty(height - 1 - chain.tip_height()).mine_logs(vec![transfer(
            TOKEN,
            TOKEN,
            TOKEN,
            U256::ONE,
        )]);
    }
    chain.mine_empty(tip_height - chain.tip_height()).clone()
}

fn two_events() -> LogFilter {
    let transfer = transfer(TOKEN, TOKEN, TOKEN, U256::ONE).topics[0];
    LogFilter([transfer, B256::with_last_byte(1)].map(|event| Selector::event([TOKEN], event)).into())
}

#[tokio::test(start_paused = true)]
async fn g6_a_node_that_finds_nothing_for_a_list_of_topics_is_asked_for_each() {
    for heights in [&[5, 500, 1400][..], &[5], &[700]] {
        let node = node(chain_with_logs_at(heights, 1500), NodeLimits::default());
        node.intercept(|_, params| {
            (params[0]["topics"][0].as_array()?.len() > 1).then(|| Reply::Result(json!([])))
        });
        let held = read(&connect(&[&node]), two_events(), 0).await.unwrap();
        assert_same(&held, &expected(&node.chain(), &[TOKEN], 0), &format!("{heights:?}"));
    }
}

/// Until it is told to stop, the node hides the logs of block 300 from every question.
fn hiding_node() -> (counterfoil_sim::Node, Arc<Mutex<bool>>) {
    let node = node(chain(2000, &dense()), narrow());
    let is_hiding = Arc::new(Mutex::new(true));
    let hides = is_hiding.clone();
    let lies = Mutex::new(0..1);
    node.intercept(move |method, _| {
        let hide =
            |logs: &mut Value| logs.as_array_mut().unwrap().retain(|log| log["blockNumber"] != "0x12c");
        match (method, *hides.lock()) {
            ("eth_getLogs", true) => Some(Reply::Edited(Box::new(hide))),
            ("eth_getLogs", false) => lies.lock().next().map(|_| lie(Lie::Empty)),
            _ => None,
        }
    });
    (node, is_hiding)
}

#[tokio::test(start_paused = true)]
async fn g6_what_a_caught_node_said_before_is_read_again_and_mended() {
    let (node, is_hiding) = hiding_node();
    let mut consumer = Consumer::new(connect(&[&node]).logs(of([TOKEN])), 0, StreamOptions::default());
    consumer.follow(Duration::from_secs(30)).await;
    assert_eq!(consumer.held.len(), 3998);
    *is_hiding.lock() = false;
    node.change(|chain| _ = chain.mine(40, &dense()));
    let health = consumer.stream.health();
    while health.report().reason.is_none() {
        consumer.follow(Duration::from_millis(10)).await;
    }
    let report = health.report();
    assert!(report.state == State::Backfilling && report.scanned_height.is_none(), "{report:?}");
    assert!(report.reason.unwrap().contains("was caught. Reading again from block 0"));
    consumer.follow(Duration::from_secs(50)).await;
    assert_same(&consumer.held, &expected(&node.chain(), &[TOKEN], 0), "mended");
    assert_eq!((consumer.forks, health.report().state), (1, State::Tailing));
}

#[tokio::test(start_paused = true)]
async fn g5_a_catch_deletes_nothing_if_nothing_was_missed_and_a_restart_neither_forgets_nor_repeats_the_recheck()
 {
    let node = node(chain(5000, &dense()), narrow());
    let mut consumer = Consumer::new(connect(&[&node]).logs(of([TOKEN])), 0, StreamOptions::default());
    consumer.follow(Duration::from_secs(30)).await;
    let restart = |consumer: &mut Consumer| {
        let trail: counterfoil_core::Trail = serde_json::from_value(json!(consumer.stream.trail())).unwrap();
        let options = StreamOptions { undoes_final_blocks: true, ..StreamOptions::default() };
        consumer.stream = counterfoil_core::Stream::new(connect(&[&node]).logs(of([TOKEN])), trail, options);
    };
    let mut ranges = Vec::new();
    for _ in 0..2 {
        let lies = Mutex::new(0..1);
        node.intercept(move |method, params| {
            range(method, params).and_then(|_| lies.lock().next()).map(|_| lie(Lie::Empty))
        });
        node.change(|chain| _ = chain.mine(40, &dense()));
        while consumer.stream.health().report().state != State::Backfilling {
            consumer.follow(Duration::from_millis(10)).await;
        }
        if ranges.is_empty() {
            restart(&mut consumer);
        }
        node.take_calls();
        consumer.follow(Duration::from_secs(50)).await;
        ranges.push(node.take_calls().get("eth_getLogs").copied().unwrap_or(0));
        restart(&mut consumer);
        consumer.follow(Duration::from_secs(5)).await;
    }
    assert!(ranges[0] > 100 && ranges[1] < 40, "{ranges:?}");
    assert_eq!((consumer.forks, consumer.held.len()), (0, 10_160));
}

#[tokio::test(start_paused = true)]
async fn g6_if_the_truth_cannot_be_had_it_waits_or_gives_up_and_says_why() {
    let node = node(chain(1000, &dense()), NodeLimits::default());
    node.intercept(|method, _| match method {
        "eth_getLogs" => Some(Reply::Result(json!([]))),
        "eth_getBlockReceipts" | "eth_getTransactionReceipt" => {
            Some(Reply::Error(-32601, "no such method".into()))
        }
        _ => None,
    });
    let mut waiting = Consumer::new(connect(&[&node]).logs(of([TOKEN])), 950, StreamOptions::default());
    waiting.follow(Duration::from_secs(600)).await;
    let report = waiting.stream.health().report();
    assert!(
        !report.ok && report.reason.as_ref().unwrap().contains("has no receipts for block"),
        "{report:?}"
    );
    let ended = Consumer::new(connect(&[&node]).logs(of([TOKEN])), 950, once()).finish().await;
    assert!(
        matches!(&ended, Err(Error::Refused(why)) if why.contains("cannot be known to be whole")),
        "{ended:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn g6_short_answers_at_the_tip_are_mended_on_any_beat() {
    for (block_ms, blocks) in [(12_000, 60), (2000, 100), (250, 600), (0, 100)] {
        for (content, backend) in [
            (dense(), Backend::Lying(Lie::KeepNewest(1))),
            (sparse(5), Backend::Lying(Lie::Empty)),
            (sparse(150), Backend::Lagging(6)),
        ] {
            let node = node(chain(100, &content), narrow());
            node.balance(&[(0.15, backend)], Rng::with_seed(block_ms));
            let mut consumer =
                Consumer::new(connect(&[&node]).logs(of([TOKEN])), 0, StreamOptions::default());
            let mut rng = Rng::with_seed(1);
            for _ in 0..blocks {
                consumer
                    .follow(Duration::from_millis(if block_ms > 0 { block_ms } else { 1 << rng.u8(8..14) }))
                    .await;
                node.change(|chain| _ = chain.mine(1, &content));
            }
            consumer.follow(Duration::from_secs(150)).await;
            assert_same(
                &consumer.held,
                &expected(&node.chain(), &[TOKEN], 0),
                &format!("{backend:?}, {block_ms} ms"),
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn g5_a_backend_that_is_stuck_on_a_lost_branch_deep_in_history_is_not_believed() {
    for seed in 0..12 {
        let node = node(chain(12_000, &sparse(2)), NodeLimits { clamps_ranges: true, ..narrow() });
        // The first page ends within the branch that lost.
        let stuck = Arc::new(node.chain().orphan(11_920).mine(40, &dense()).clone());
        let rng = Mutex::new(Rng::with_seed(seed));
        node.intercept(move |method, params| {
            let is_far = range(method, params).is_some_and(|(first, _)| first > 400);
            (!is_far && params[0] != "latest" && rng.lock().f64() < 0.1).then(|| Reply::From(stuck.clone()))
        });
        let mut consumer = Consumer::new(
            connect(&[&node]).logs(of([TOKEN])),
            0,
            StreamOptions { end_height: Some(400), ..once() },
        );
        consumer.finish().await.unwrap();
        assert_same(
            &consumer.held,
            &expected(node.chain().orphan(11_600), &[TOKEN], 0),
            &format!("seed {seed}"),
        );
    }
}

#[tokio::test(start_paused = true)]
async fn g6_logs_that_were_given_once_are_not_lost_to_the_silence_that_follows() {
    for truthful_calls in 1..4 {
        let mut lone = Chain::new(1);
        lone.mine_empty(49).mine(1, &dense()).mine_empty(1000);
        let node = node(lone, NodeLimits::default());
        let calls = Mutex::new(0..);
        // It is silent for as many calls as a node that has not been caught is asked.
        node.intercept(move |method, params| {
            let covers = range(method, params).is_some_and(|(first, last)| (first..=last).contains(&50));
            let call = (covers && params[0].get("address").is_some()).then(|| calls.lock().next())??;
            (truthful_calls..truthful_calls + 3).contains(&call).then(|| lie(Lie::Empty))
        });
        catch_up(&node, &format!("{truthful_calls} true answers first")).await;
    }
}

#[tokio::test(start_paused = true)]
async fn g6_a_gap_in_a_nodes_index_of_logs_is_read_from_receipts() {
    let (others, own) = (counterfoil_sim::mainnet(3), sparse(150));
    let content: counterfoil_sim::Content = Arc::new(move |height, rng| {
        let others = others(height, rng).into_iter().filter(|log| log.address != TOKEN);
        others.chain(own(height, rng)).collect()
    });
    for gap in [0..1000, 900..2000] {
        let node = node(chain(3000, &content), NodeLimits::default());
        let case = format!("no logs in {gap:?}");
        node.intercept(move |method, _| {
            let gap = gap.clone();
            let is_in_gap = move |log: &Value| {
                gap.contains(&u64::from_str_radix(&log["blockNumber"].as_str().unwrap()[2..], 16).unwrap())
            };
            let edit = move |logs: &mut Value| logs.as_array_mut().unwrap().retain(|log| !is_in_gap(log));
            (method == "eth_getLogs").then(|| Reply::Edited(Box::new(edit)))
        });
        assert!(catch_up(&node, &case).await, "{case}");
    }
}

#[tokio::test(start_paused = true)]
async fn g6_a_cap_within_a_block_is_not_believed_for_want_of_receipts() {
    let node = node(chain(200, &dense()), NodeLimits { silent_results: 1, ..NodeLimits::default() });
    let no_method = || Reply::Error(-32601, "method not found".into());
    node.intercept(move |method, _| method.contains("Receipt").then(no_method));
    let mut consumer = Consumer::new(connect(&[&node]).logs(of([TOKEN])), 0, StreamOptions::default());
    consumer.follow(Duration::from_secs(60)).await;
    assert_eq!(consumer.held, []);
    let reason = consumer.stream.health().report().reason.unwrap();
    assert!(reason.contains("cannot be known to be whole"), "{reason}");
}
