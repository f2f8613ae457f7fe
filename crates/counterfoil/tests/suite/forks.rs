//! Guarantees 3, 4 and 5: forks, lagging nodes and finality.

use crate::scene::{Scene, busy, busy_chain, receipt};
use counterfoil_sim::{Chain, Reply};
use counterfoil_testkit::Kind;
use serde_json::json;
use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

async fn g3_a_then_b_then_a_again(kind: Kind) {
    let scene = Scene::new(kind, busy_chain(30)).await;
    let _running = scene.follow().await;
    let a = scene.node.chain();
    scene.fork(4, 4);
    let b = scene.node.chain();
    for chain in [&b, &a, &b, &a] {
        scene.node.set_chain(chain.clone());
        scene.caught_up().await;
    }
}
on_sinks!(g3_a_then_b_then_a_again: sql);

async fn g3_an_orphaned_last_event_with_no_replacement_goes(kind: Kind) {
    for switched_off in [false, true] {
        let scene =
            Scene::new(kind, busy_chain(20).mine_empty(3).mine(1, &busy()).mine_empty(5).clone()).await;
        let mut running = Some(scene.follow().await);
        assert_eq!(scene.caught_up().await["last_delivered_height"], 24);
        running.take_if(|_| switched_off);
        scene.node.change(|chain| _ = chain.orphan(6).mine_empty(7));
        let _running = running.unwrap_or_else(|| scene.project.spawn("run"));
        assert_eq!(scene.caught_up().await["last_delivered_height"], 20);
    }
}
on_sinks!(g3_an_orphaned_last_event_with_no_replacement_goes: sql);

#[tokio::test]
async fn g3_a_fork_above_the_receipt_brings_its_events() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(10).mine_empty(10).clone()).await;
    let running = scene.follow().await;
    scene.fork(5, 5);
    assert_eq!(scene.caught_up().await["rollbacks"], 0);
    assert!(!running.log().contains("fork"));
}

#[tokio::test]
async fn g3_a_fork_of_every_row_leaves_no_checkpoint() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(5)).await;
    scene.chain_option("start_height = 2");
    scene.project.succeed("run --once").await;
    scene.node.change(|chain| _ = chain.orphan(5).mine_empty(6));
    scene.catch_up().await;
    assert_eq!(scene.status().await["checkpoint"], json!(null));
}

#[tokio::test]
async fn g3_report_12_a_fork_while_switched_off_is_found_a_thousand_blocks_later() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(100)).await;
    scene.catch_up().await;
    scene.fork(3, 1003);
    assert!(scene.catch_up().await.contains("fork at block 98"));
}

#[tokio::test]
async fn g3_a_fork_deeper_than_the_blocks_read_by_hash_is_undone() {
    let mut chain = busy_chain(1500);
    chain.finality_depth = Some(1400);
    let scene = Scene::new(Kind::Sqlite, chain).await;
    scene.catch_up().await;
    for depth in [700, 1, 1390] {
        scene.fork(depth, depth + 1);
        scene.catch_up().await;
    }
}

/// The node changes branch after each possible number of calls.
#[tokio::test]
async fn g3_a_fork_between_any_two_calls_mixes_no_branches() {
    let mut a = busy_chain(300);
    a.finality_depth = Some(295);
    let b = Arc::new(a.clone().orphan(290).mine_empty(20).mine(270, &busy()).clone());
    let scene = Scene::new(Kind::Sqlite, a.clone()).await;
    for calls_on_a in 0..14 {
        let (b_for_node, calls) = (b.clone(), Mutex::new(0..));
        scene.node.intercept(move |_, _| {
            (calls.lock().unwrap().next() >= Some(calls_on_a)).then(|| Reply::From(b_for_node.clone()))
        });
        scene.project.succeed("run --once").await;
        scene.project.succeed("run --once").await;
        scene.store.converge_on(&b).await;
        scene.project.succeed("reset token --yes").await;
    }
}

#[tokio::test]
async fn g3_g4_a_shorter_branch_is_followed_after_five_seconds() {
    for switched_off in [false, true] {
        // No event lies between the fork and the new tip, so only the hashes of quiet blocks can show it.
        let scene = Scene::new(Kind::Sqlite, busy_chain(20).mine_empty(6).mine(4, &busy()).clone()).await;
        let mut running = Some(scene.follow().await);
        running.take_if(|_| switched_off);
        let (before, forked_at) = (scene.expected(), Instant::now());
        scene.node.change(|chain| _ = chain.orphan(8).mine_empty(2));
        let _running = running.unwrap_or_else(|| scene.project.spawn("run"));
        scene
            .project
            .health("token", json!({"state": "source_behind", "checkpoint": receipt(&before)}))
            .await;
        scene.caught_up().await;
        assert!(forked_at.elapsed() >= Duration::from_secs(5));
    }
}

#[tokio::test]
async fn g4_a_shorter_branch_that_does_not_hold_changes_nothing() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(30)).await;
    let _running = scene.follow().await;
    let ours = scene.node.chain();
    scene.fork(10, 4);
    scene.project.health("token", json!({"state": "source_behind"})).await;
    scene.node.set_chain(ours);
    assert_eq!(scene.caught_up().await["rollbacks"], 0);
}

#[tokio::test]
async fn g4_report_10_a_syncing_node_is_behind_and_not_a_fork() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(1000)).await;
    let running = scene.follow().await;
    let (synced, rows) = (scene.node.chain(), scene.expected());
    scene.node.change(|chain| _ = chain.orphan(800));
    let health = scene.project.health("token", json!({"state": "source_behind"})).await;
    assert!(health["reason"].as_str().unwrap().contains("behind"));
    tokio::time::sleep(Duration::from_secs(6)).await;
    assert_eq!(scene.store.transfers().await, rows);
    assert_eq!(running.log().matches("behind").count(), 1, "it says so once");
    scene.node.set_chain(synced);
    scene.mine(3);
    assert_eq!(scene.caught_up().await["rollbacks"], 0);
}

async fn g5_report_11_only_a_fork_below_finality_stops_the_pipeline(kind: Kind) {
    let mut chain = busy_chain(200);
    chain.finality_depth = None;
    let scene = Scene::new(kind, chain).await;
    scene.chain_option("finality_depth = 64");
    let running = scene.follow().await;
    for depth in [63, 64] {
        scene.fork(depth, depth);
        assert_eq!(scene.caught_up().await["finalized_height"], 136);
    }
    let rows = scene.expected();
    scene.fork(65, 65);
    let stopped = running.finish().await.expect(1, &["block 136", "counterfoil rewind token --to "]);
    scene.project.run("run --once").await.expect(1, &["counterfoil rewind token"]);
    assert_eq!(scene.store.transfers().await, rows);

    let command = stopped.stderr.split("`counterfoil ").nth(1).unwrap().split('`').next().unwrap();
    scene.project.succeed(&format!("{command} --yes")).await;
    scene.catch_up().await;
}
on_sinks!(g5_report_11_only_a_fork_below_finality_stops_the_pipeline: sql);

#[tokio::test]
async fn g5_another_network_at_the_same_url_stops_the_pipeline() {
    let (mut other_id, other_genesis) = (busy_chain(40), Chain::new(2).mine(5, &busy()).clone());
    other_id.orphan(20).mine(20, &busy()).id = 5;
    for (other, difference) in [(other_id, "it is evm:5, not evm:777001"), (other_genesis, "its first block")]
    {
        let scene = Scene::new(Kind::Sqlite, busy_chain(30)).await;
        let (running, rows) = (scene.follow().await, scene.expected());
        scene.node.set_chain(other);
        running.finish().await.expect(1, &["another network", difference, "counterfoil reset token"]);
        scene.project.run("run --once").await.expect(1, &["another network"]);
        assert_eq!(scene.status().await["tables"]["transfers"]["action"], "refuse");
        assert_eq!(scene.store.transfers().await, rows);
    }
}

#[tokio::test]
async fn g5_a_node_that_lags_on_a_lost_branch_is_no_fork_below_finality() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(300)).await;
    scene.catch_up().await;
    let chain = scene.node.chain();
    scene.fork(70, 20);
    let _running = scene.project.spawn("run");
    let reason = "the source has another block 236 than the final one that was read, and does not call its own final. \
                  Waiting for it to catch up. If it is a local chain that was restarted, start over with \
                  `counterfoil reset token`";
    scene.project.health("token", json!({"state": "source_behind", "reason": reason})).await;
    scene.node.set_chain(chain);
    assert_eq!(scene.caught_up().await["rollbacks"], 0);
}

async fn g5_a_node_that_calls_its_tip_final_is_followed_through_short_forks_only(kind: Kind) {
    let mut chain = busy_chain(500);
    chain.finality_depth = Some(0);
    let scene = Scene::new(kind, chain).await;
    let running = scene.follow().await;
    for depth in [1, 40] {
        scene.fork(depth, depth + 1);
        scene.caught_up().await;
    }
    running.logs("calls its newest block final, and yet has replaced").await;
    let rows = scene.expected();
    scene.fork(300, 301);
    running.finish().await.expect(1, &["had called final", "counterfoil rewind token"]);
    assert_eq!(scene.store.transfers().await, rows);
}
on_sinks!(g5_a_node_that_calls_its_tip_final_is_followed_through_short_forks_only: sql);

#[tokio::test]
async fn g5_finality_never_falls() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(100)).await;
    let running = scene.follow().await;
    scene.node.change(|chain| chain.mine(1, &busy()).finality_depth = Some(90));
    tokio::time::sleep(Duration::from_millis(300)).await;
    assert!(scene.caught_up().await["finalized_height"].as_u64() >= Some(36));
    scene.fork(70, 71);
    // Until the node calls its new branch final, it may be a backend that lags.
    scene.project.health("token", json!({"state": "source_behind"})).await;
    scene.node.change(|chain| chain.finality_depth = Some(64));
    running.finish().await.expect(1, &["had called final"]);
}

#[tokio::test]
async fn with_no_tag_a_block_is_final_256_blocks_and_an_hour_behind() {
    for (block_seconds, finalized_height) in [(2, 200), (60, 1744)] {
        let mut chain = Chain::new(1);
        (chain.finality_depth, chain.block_seconds) = (None, block_seconds);
        let scene = Scene::new(Kind::Sqlite, chain.mine_empty(2000).clone()).await;
        let _running = scene.follow().await;
        scene.project.health("token", json!({"finalized_height": finalized_height})).await;
        scene.mine(7);
        scene.project.health("token", json!({"finalized_height": finalized_height + 7})).await;
    }
}
