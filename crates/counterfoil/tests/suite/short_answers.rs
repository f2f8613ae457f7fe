//! Providers that answer "success" with less than the truth.

use crate::{
    providers::range,
    scene::{Scene, busy, busy_chain},
};
use counterfoil::primitives::{Address, U256};
use counterfoil_sim::{Chain, NodeLimits, Reply, TOKEN, transfer, transfers};
use counterfoil_testkit::{Kind, seeded};
use serde_json::{Value, json};
use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

#[tokio::test]
async fn report_1_an_empty_answer_that_the_bloom_contradicts_is_not_believed() {
    for quiet_blocks in [3, 200] {
        let scene = Scene::new(
            Kind::Sqlite,
            Chain::new(1).mine_empty(99).mine(1, &transfers(3..=3, 5)).mine_empty(quiet_blocks).clone(),
        )
        .await;
        scene.node.intercept(|method, _| (method == "eth_getLogs").then(|| Reply::Result(json!([]))));
        scene.catch_up().await;
    }
}

#[tokio::test]
async fn report_2_a_backend_that_lags_loses_nothing_and_is_no_fork() {
    // By a few blocks, and by more than finality.
    for lag_blocks in [5, 300] {
        let scene =
            Scene::new(Kind::Sqlite, busy_chain(1000).mine_empty(150).mine(2, &busy()).mine_empty(2).clone())
                .await;
        let (slow, rng) = (Arc::new(scene.node.chain().orphan(lag_blocks).clone()), Mutex::new(seeded()));
        scene.node.set_limits(NodeLimits { clamps_ranges: true, ..NodeLimits::default() });
        // Every range goes to the slow backend, and now and then any other call, even within a batch.
        scene.node.intercept(move |method, params| {
            let is_head = params[0] == "latest" || params[0] == "finalized";
            (range(method, params).is_some() || (!is_head && rng.lock().unwrap().u16(..400) == 0))
                .then(|| Reply::From(slow.clone()))
        });
        assert!(!scene.catch_up().await.contains("fork"));
    }
}

#[tokio::test]
async fn report_2_logs_from_a_backend_that_stopped_on_a_lost_branch_are_not_stored() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(300)).await;
    let (stuck, asks) =
        (Arc::new(scene.node.chain().orphan(100).mine(20, &busy()).clone()), Mutex::new(0..3));
    scene.node.set_limits(NodeLimits { clamps_ranges: true, ..NodeLimits::default() });
    scene.node.intercept(move |method, params| {
        let (_, last) = range(method, params)?;
        (last > 220 && asks.lock().unwrap().next().is_some()).then(|| Reply::From(stuck.clone()))
    });
    scene.catch_up().await;
}

#[tokio::test]
async fn report_2_a_backend_that_lags_loses_nothing_where_a_table_takes_several_calls() {
    let tokens = [TOKEN, Address::with_last_byte(1)];
    let both = Vec::from(tokens.map(|token| transfer(token, TOKEN, TOKEN, U256::from(7))));
    let scene =
        Scene::new(Kind::Sqlite, Chain::new(1).mine_empty(9).mine_logs(both).mine_empty(99).clone()).await;
    let slow = Arc::new(scene.node.chain().orphan(100).clone());
    scene.project.edit(&format!("\"{TOKEN}\""), &json!(tokens).to_string());
    scene.node.set_limits(NodeLimits { clamps_ranges: true, ..NodeLimits::default() });
    scene.node.intercept(move |method, params| match params[0]["address"].as_array()?.len() {
        1 => range(method, params)
            .filter(|_| params[0]["address"][0] == json!(TOKEN))
            .map(|_| Reply::From(slow.clone())),
        _ => Some(Reply::Error(-32602, "too many addresses".into())),
    });
    assert!(scene.project.succeed("run --once").await.stderr.contains("with 2 events"));
}

#[tokio::test]
async fn report_2_a_tip_that_falls_below_a_range_in_flight_does_no_harm() {
    // Each answer is as long as the longest, and so is cut back. Every range then leaves a remainder.
    let scene = Scene::new(Kind::Sqlite, Chain::new(1).mine(300, &transfers(5..=5, 20)).clone()).await;
    let (slow, tips) = (Arc::new(scene.node.chain().orphan(295).clone()), Mutex::new(0..20));
    scene.node.set_limits(NodeLimits {
        span_blocks: 3,
        delay: Duration::from_millis(5),
        ..NodeLimits::default()
    });
    scene.node.intercept(move |_, params| {
        (params[0] == "latest" && tips.lock().unwrap().next()? % 2 == 1).then(|| Reply::From(slow.clone()))
    });
    scene.follow().await;
}

#[tokio::test]
async fn g5_a_backend_that_is_stuck_on_a_lost_branch_is_not_believed_even_of_final_blocks() {
    // The first page ends at block 99, within the branch that lost.
    let scene = Scene::new(Kind::Sqlite, busy_chain(400)).await;
    let (stuck, asks) =
        (Arc::new(scene.node.chain().orphan(305).mine(10, &busy()).clone()), Mutex::new(0..60));
    scene.node.intercept(move |method, params| {
        let header = || u64::from_str_radix(params[0].as_str()?.strip_prefix("0x")?, 16).ok();
        let last = range(method, params).map(|(_, last)| last).or_else(header)?;
        (last <= stuck.tip_height() && asks.lock().unwrap().next().is_some())
            .then(|| Reply::From(stuck.clone()))
    });
    scene.catch_up().await;
}

#[tokio::test]
async fn g5_a_tip_on_a_lost_branch_does_not_become_final_by_another_backends_word() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(100)).await;
    scene.catch_up().await;
    let stuck = Arc::new(scene.node.chain().mine(3, &busy()).clone());
    scene.node.change(|chain| _ = chain.orphan(10).mine(70, &busy()));
    scene.node.intercept(move |_, params| (params[0] != "finalized").then(|| Reply::From(stuck.clone())));
    let running = scene.project.spawn("run");
    running.logs("does not descend from its finalized block").await;
    scene.node.intercept(|_, _| None);
    scene.caught_up().await;
}

#[tokio::test]
async fn g3_a_rewound_pipeline_waits_for_a_node_that_is_stuck_on_a_lost_branch() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(300)).await;
    scene.catch_up().await;
    scene.project.succeed("rewind token --to 150 --yes").await;
    let chain = scene.node.chain();
    scene.fork(155, 10);
    let running = scene.project.spawn("run");
    running.logs("does not call block 150 final").await;
    scene.node.set_chain(chain);
    scene.caught_up().await;
}

#[tokio::test]
async fn report_3_a_silent_cap_loses_nothing_even_where_it_cuts_inside_a_block() {
    for has_block_receipts in [true, false] {
        let crowded = transfers(300..=300, 50);
        let scene = Scene::new(
            Kind::Sqlite,
            busy_chain(600).mine(2, &crowded).mine(700, &busy()).mine(1, &crowded).mine(3, &busy()).clone(),
        )
        .await;
        scene.node.set_limits(NodeLimits { silent_results: 256, ..NodeLimits::default() });
        scene.node.intercept(move |method, _| {
            (method == "eth_getBlockReceipts" && !has_block_receipts)
                .then(|| Reply::Error(-32601, "no such method".into()))
        });
        scene.catch_up().await;
    }
}

#[tokio::test]
async fn report_4_a_bloom_that_is_wrong_either_way_changes_no_row() {
    for digit in ["0", "f"] {
        let chain = busy_chain(5).mine_empty(5).mine(1, &busy()).mine_empty(2).clone();
        let scene = Scene::new(Kind::Sqlite, chain.clone()).await;
        scene.node.intercept(move |method, params| {
            let height = match params[0].as_str().filter(|_| method == "eth_getBlockByNumber")? {
                "latest" => chain.tip_height(),
                number => u64::from_str_radix(number.strip_prefix("0x")?, 16).ok()?,
            };
            let (block, bloom) = (chain.block(height)?, format!("0x{}", digit.repeat(512)));
            let header = json!({"number": height, "hash": block.hash, "parentHash": block.parent_hash, "timestamp": block.timestamp, "logsBloom": bloom});
            Some(Reply::Result(header))
        });
        scene.catch_up().await;
    }
}

#[tokio::test]
async fn report_5_pruned_history_does_not_pass_for_an_empty_chain() {
    for receipts in [Value::Null, json!([])] {
        let chain = busy_chain(3000);
        let (scene, is_pruned, asked) = (
            Scene::new(Kind::Sqlite, chain.clone()).await,
            Arc::new(AtomicBool::new(true)),
            AtomicU32::new(0),
        );
        let pruning = is_pruned.clone();
        scene.node.intercept(move |method, params| {
            assert!(asked.fetch_add(1, Relaxed) < 2000);
            let is_old = |height: u64| height < 900 && pruning.load(Relaxed);
            match method {
                "eth_getLogs" => range(method, params)
                    .filter(|(first, _)| is_old(*first))
                    .map(|_| Reply::Result(json!([]))),
                "eth_getBlockReceipts" => params[0]
                    .as_str()
                    .and_then(|block| {
                        block
                            .parse()
                            .map_or(u64::from_str_radix(&block[2..], 16).ok(), |hash| chain.height_of(hash))
                    })
                    .filter(|height| is_old(*height))
                    .map(|_| Reply::Result(receipts.clone())),
                "eth_getTransactionReceipt" => is_old(0).then_some(Reply::Result(Value::Null)),
                _ => None,
            }
        });
        scene.project.run("run --once").await.expect(1, &["no longer holds the history", "block 1 "]);
        assert_eq!(scene.status().await["events"], 0);
        is_pruned.store(false, Relaxed);
        scene.catch_up().await;
    }
}

#[tokio::test]
async fn g6_history_that_only_the_receipts_show_is_read_from_them() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(1000)).await;
    scene.node.intercept(|method, params| range(method, params).map(|_| Reply::Result(json!([]))));
    assert!(scene.catch_up().await.contains("against every block's header and receipts"));
}
