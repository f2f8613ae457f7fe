//! Guarantees 7 and 12: quiet feeds, outages, and what health says of them.

use crate::scene::{Scene, busy, busy_chain, receipt};
use counterfoil_sim::{Chain, Reply};
use counterfoil_testkit::{Kind, eventually, get_json};
use serde_json::{Value, json};
use std::time::Duration;

fn reason(health: &Value) -> &str {
    health["reason"].as_str().unwrap()
}

async fn ready_status(scene: &Scene) -> u16 {
    get_json(&scene.project.url("/ready")).await.unwrap().0
}

async fn g7_a_quiet_feed_parks_its_checkpoint_and_writes_nothing(kind: Kind) {
    let scene = Scene::new(kind, busy_chain(10).mine_empty(5).clone()).await;
    let running = scene.follow().await;
    let sequence = async || scene.store.query("SELECT max(sequence) FROM _counterfoil_checkpoints").await;
    let wal = || std::fs::read(format!("{}-wal", scene.store.path().display())).ok();
    let (log, sequence_before, wal_before) = (running.log(), sequence().await, wal());
    for step in 0..8 {
        scene.node.change(|chain| _ = chain.orphan(step % 2).mine_empty(20));
        let health = scene.caught_up().await;
        assert_eq!((&health["last_delivered_height"], &health["ok"]), (&json!(10), &json!(true)));
    }
    assert_eq!((running.log(), sequence().await), (log, sequence_before));
    assert!(wal() == wal_before);
    assert_eq!(ready_status(&scene).await, 200);

    running.stop().await;
    let resuming = format!("resuming from {}", receipt(&scene.expected()).as_str().unwrap());
    for _ in 0..2 {
        assert!(scene.catch_up().await.contains(&resuming));
    }
}
on_sinks!(g7_a_quiet_feed_parks_its_checkpoint_and_writes_nothing: sql);

#[tokio::test]
async fn g7_report_20_a_restart_after_five_million_quiet_blocks_takes_few_calls() {
    let mut chain = busy_chain(1).mine_empty(5_000_000).clone();
    chain.finality_depth = Some(4);
    let scene = Scene::new(Kind::Sqlite, chain).await;
    let caught_up = json!({"scanned_height": 5_000_001, "last_delivered_height": 1});
    for _ in 0..2 {
        scene.node.take_calls();
        let _killed = scene.project.spawn("run");
        scene.project.health("token", caught_up.clone()).await;
    }
    assert!(scene.node.take_calls()["eth_getLogs"] < 15);
}

#[tokio::test]
async fn g6_report_20_pruned_history_is_an_error_and_never_an_empty_page() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(100)).await;
    scene.catch_up().await;
    let rows = scene.expected();
    scene.mine(500);
    scene.node.intercept(|method, _| {
        (method == "eth_getLogs").then(|| Reply::Error(4444, "pruned history unavailable".into()))
    });
    scene.project.run("run --once").await.expect(1, &["no longer holds the history", "archive node"]);
    assert_eq!(scene.store.transfers().await, rows);
    assert_eq!(scene.status().await["scanned_height"], 100);
}

#[tokio::test]
async fn g12_report_19_each_kind_of_stall_has_its_own_reason() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(10)).await;
    scene.chain_option("stall_after_s = 2");
    let _running = scene.follow().await;

    let frozen = scene.project.health("token", json!({"state": "source_stalled", "ok": false})).await;
    assert!(reason(&frozen).contains("stood at block 10"));
    assert_eq!(ready_status(&scene).await, 503);
    assert_eq!(get_json(&scene.project.url("/health")).await.unwrap().0, 503);

    let blocker = counterfoil::sinks::sqlite::rusqlite::Connection::open(scene.store.path()).unwrap();
    blocker.execute_batch("BEGIN IMMEDIATE").unwrap();
    scene.mine(5);
    let blocked =
        json!({"state": "retrying", "ok": false, "scanned_height": 10, "tip_height": 15, "blocks_behind": 5});
    assert!(reason(&scene.project.health("token", blocked).await).contains("locked"));
    drop(blocker);
    scene.mine(1);
    scene.project.health("token", json!({"scanned_height": 16})).await;

    scene.node.intercept(|_, _| Some(Reply::Http(503, "<html>down for repairs</html>".into())));
    assert!(
        reason(&scene.project.health("token", json!({"state": "retrying", "ok": false})).await)
            .contains("HTTP 503")
    );
    scene.node.intercept(|_, _| Some(Reply::Http(429, "slow down".into())));
    scene.project.health("token", json!({"state": "rate_limited"})).await;

    scene.node.intercept(|_, _| None);
    eventually(async || {
        scene.node.change(|chain| _ = chain.mine_empty(1));
        (ready_status(&scene).await == 200).then_some(()).ok_or("not ready".into())
    })
    .await;
    scene.store.converge_on(&scene.node.chain()).await;
}

async fn g12_a_database_that_is_down_is_waited_for(kind: Kind) {
    let mut scene = Scene::new(kind, busy_chain(20)).await;
    let mut running = None;
    for _down_at_the_start_and_then_at_work in 0..2 {
        scene.store.postgres.iter_mut().for_each(|server| server.stop());
        scene.store.clickhouse.iter_mut().for_each(|server| server.stop());
        running.get_or_insert_with(|| scene.project.spawn("run"));
        scene.fork(2, 5);
        scene.project.health("token", json!({"state": "retrying"})).await;
        if let Some(server) = &mut scene.store.postgres {
            server.resume().await;
        }
        if let Some(server) = &mut scene.store.clickhouse {
            server.resume().await;
        }
        scene.caught_up().await;
    }
}
on_sinks!(g12_a_database_that_is_down_is_waited_for: Postgres, ClickHouse);

#[cfg(target_os = "linux")]
async fn g12_a_full_disk_is_waited_out(kind: Kind) {
    let scene = Scene::new(kind, busy_chain(20)).await;
    let running = scene.project.spawn_limitable();
    scene.caught_up().await;
    running.limit_files("4096");
    scene.mine(100);
    scene.project.health("token", json!({"state": "retrying", "scanned_height": 20})).await;
    running.limit_files("unlimited");
    scene.caught_up().await;
}
#[cfg(target_os = "linux")]
on_sinks!(g12_a_full_disk_is_waited_out: Sqlite, Parquet);

async fn g12_report_34_a_block_larger_than_any_page_gets_through(kind: Kind) {
    // The stand-in takes a whole core to write out this block, so the sinks take turns.
    static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let _turn = TURN.lock().await;
    let mut chain = Chain::new(1)
        .mine_empty(1_000_000)
        .mine(1, &counterfoil_sim::transfers(50_000..=50_000, 100))
        .clone();
    chain.mine(2, &busy()).finality_depth = Some(0);
    let scene = Scene::new(kind, chain).await;
    scene.catch_up().await;
}
on_sinks!(g12_report_34_a_block_larger_than_any_page_gets_through: all);

#[tokio::test]
async fn one_pipelines_failure_does_not_stop_the_others() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(10)).await;
    scene.project.write("junk.db", "this is not a database, and it must stay as it is");
    let broken = crate::scene::transfers_section("broken", "sqlite:junk.db", "transfers");
    scene.project.edit("[pipelines.token]\n", &format!("{broken}[pipelines.token]\n"));
    let running = scene.follow().await;
    let health = scene.project.health("broken", json!({"state": "stopped", "ok": false})).await;
    assert!(reason(&health).contains("not a database"));
    scene.mine(3);
    scene.caught_up().await;
    let (status, all) = get_json(&scene.project.url("/health")).await.unwrap();
    assert_eq!((status, &all["pipelines"]["token"]["ok"]), (503, &json!(true)));
    assert_eq!(get_json(&scene.project.url("/health/nobody")).await.unwrap().0, 404);
    running.signal("INT");
    running.finish().await.expect(1, &["broken: "]);
    assert!(std::fs::read_to_string(scene.project.path("junk.db")).unwrap().ends_with("as it is"));
}

#[tokio::test]
async fn a_signal_ends_a_run_well_even_while_the_node_hangs() {
    for signal in ["INT", "TERM"] {
        let scene = Scene::new(Kind::Sqlite, busy_chain(10)).await;
        let running = scene.follow().await;
        scene.node.intercept(|_, _| Some(Reply::Hang));
        tokio::time::sleep(Duration::from_millis(100)).await;
        running.signal(signal);
        running.finish().await.expect(0, &[]);
    }
}

#[tokio::test]
async fn g6_a_start_above_the_tip_claims_no_block_that_the_chain_lacks() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(20)).await;
    scene.pipeline_option("start_height = 30");
    let running = scene.project.spawn("run");
    scene
        .project
        .health("token", json!({"state": "source_behind", "scanned_height": 20, "tip_height": 20}))
        .await;
    running.logs("reading begins at 30").await;
    assert_eq!(scene.status().await["scanned_height"], 20);
    scene.mine(15);
    scene.project.health("token", json!({"state": "tailing", "scanned_height": 35})).await;
}
