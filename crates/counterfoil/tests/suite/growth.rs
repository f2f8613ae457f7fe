//! Adding to a config without starting over.

use crate::{
    exchange::{Exchange, blocks_from, converge_volume, text},
    scene::{Scene, busy, busy_chain},
};
use counterfoil_sim::{
    Reply, TOKEN, TRANSFER_SIGNATURE,
    dex::{FACTORIES, pool},
};
use counterfoil_testkit::{Kind, seeded, transfer_rows};
use serde_json::{Value, json};
use std::{
    ops::RangeInclusive,
    sync::{Arc, Mutex},
    time::Duration,
};

fn transfers_section() -> String {
    format!("[pipelines.dex.tables.transfers]\naddress = \"{TOKEN}\"\nevent = \"{TRANSFER_SIGNATURE}\"\n")
}

async fn actions(dex: &Exchange) -> Value {
    let status = dex.project.succeed("status --json").await.json();
    status["pipelines"]["dex"]["tables"]
        .as_object()
        .unwrap()
        .iter()
        .map(|(table, status)| (table.clone(), status["action"].clone()))
        .collect()
}

fn height(block: &Value) -> Option<u64> {
    u64::from_str_radix(block.as_str()?.strip_prefix("0x")?, 16).ok()
}

async fn report_35_a_new_table_backfills_alone_while_the_others_follow_the_tip(kind: Kind) {
    let dex = Exchange::new(kind, 600).await;
    dex.project.edit("[pipelines.dex]\n", "[pipelines.dex]\nstart_height = 400\n");
    dex.project.succeed("run --once").await;
    dex.project.append(&(transfers_section() + "start_height = 0\n"));
    assert_eq!(actions(&dex).await, json!({"pools": "resume", "swaps": "resume", "transfers": "backfill"}));

    // The node fails on the new table's history from block 99 on, and is asked about nobody else's.
    dex.node.intercept(|_, params| {
        let (from, to) = height(&params[0]["fromBlock"])
            .zip(height(&params[0]["toBlock"]))
            // A single block may be asked about with no filter, as a check.
            .filter(|(from, to)| *from < 500 && (from < to || params[0].get("address").is_some()))?;
        assert_eq!(params[0]["address"], json!([text(TOKEN)]), "asked for {from} to {to}");
        (to > 98).then(|| Reply::Http(502, "not now".into()))
    });
    let running = dex.project.spawn("run");
    for depth in [0, if kind == Kind::Parquet { 0 } else { 5 }] {
        dex.mine(depth, 10);
        dex.converge(&FACTORIES[..1], 400).await;
    }
    let tip = dex.node.chain().tip_height();
    let (following, stuck) = (
        json!({"state": "tailing", "scanned_height": tip}),
        json!({"state": "retrying", "scanned_height": 97}),
    );
    dex.project.health("dex", json!({"ok": true, "scanned_height": 97, "tables": {"pools": following, "swaps": following, "transfers": stuck}})).await;
    drop(running);

    assert_eq!(actions(&dex).await["transfers"], "backfill");
    dex.node.intercept(|_, _| None);
    dex.project.succeed("run --once").await;
    assert_eq!(dex.store.transfers().await, transfer_rows(&dex.node.chain()));
    dex.converge(&FACTORIES[..1], 400).await;
    assert_eq!(actions(&dex).await["transfers"], "resume");
    dex.project.succeed("verify").await;
}
on_sinks!(report_35_a_new_table_backfills_alone_while_the_others_follow_the_tip: all);

#[tokio::test]
async fn a_table_is_backfilled_from_a_node_that_calls_its_tip_final() {
    let dex = Exchange::new(Kind::Sqlite, 60).await;
    dex.node.change(|chain| chain.finality_depth = Some(0));
    dex.project.edit("[pipelines.dex]\n", "[pipelines.dex]\nstart_height = 40\n");
    dex.project.succeed("run --once").await;
    dex.project.append(&(transfers_section() + "start_height = 0\n"));
    dex.project.succeed("run --once").await;
    assert_eq!(dex.store.transfers().await, transfer_rows(&dex.node.chain()));
}

async fn report_30_an_earlier_start_and_a_second_parent_equal_a_cold_run_through_kills(kind: Kind) {
    let (dex, mut rng) = (Exchange::new(kind, 1500).await, seeded());
    dex.node.set_limits(counterfoil_sim::NodeLimits {
        span_blocks: 4,
        delay: Duration::from_millis(2),
        ..Default::default()
    });
    dex.project.edit("[pipelines.dex]\n", "[pipelines.dex]\nstart_height = 1400\n");
    if kind != Kind::Parquet {
        dex.add_volume();
    }
    dex.project.succeed("run --once").await;
    let both = format!("\"{}\", \"{}\"", FACTORIES[0], FACTORIES[1]);
    // Each change comes in the middle of the backfill before it.
    for (old, new) in
        [("= 1400", "= 700"), (&format!("\"{}\"", FACTORIES[0])[..], &both[..]), ("= 700", "= 300")]
    {
        dex.project.edit(old, new);
        assert_eq!(actions(&dex).await["swaps"], "backfill");
        for _ in 0..2 {
            let running = dex.project.spawn("run");
            running.logs("dex: resuming").await;
            tokio::time::sleep(Duration::from_millis(
                rng.u64(..if kind == Kind::ClickHouse { 2000 } else { 500 }),
            ))
            .await;
            dex.mine(if kind == Kind::Parquet { 0 } else { rng.u64(..6) }, 6);
            tokio::time::sleep(Duration::from_millis(rng.u64(..100))).await;
        }
    }
    dex.project.succeed("run --once").await;
    let swaps = dex.converge(&FACTORIES, 300).await;
    if kind != Kind::Parquet {
        converge_volume(&dex.store, &swaps).await;
    }
    dex.project.succeed("verify").await;
    dex.project.succeed("rewind dex --to 500 --yes").await;
    dex.project.succeed("run --once").await;
    dex.converge(&FACTORIES, 300).await;
}
on_sinks!(report_30_an_earlier_start_and_a_second_parent_equal_a_cold_run_through_kills: all);

#[tokio::test]
async fn an_earlier_start_reads_only_the_blocks_before_the_old_one() {
    let (scene, highest) = (Scene::new(Kind::Sqlite, busy_chain(2000)).await, Arc::new(Mutex::new(0)));
    scene.pipeline_option("start_height = 500");
    scene.project.succeed("run --once").await;
    scene.project.edit("start_height = 500", "start_height = 0");
    let seen = highest.clone();
    scene.node.intercept(move |_, params| {
        let mut seen = seen.lock().unwrap();
        *seen = height(&params[0]["toBlock"]).unwrap_or(0).max(*seen);
        None
    });
    scene.catch_up().await;
    assert_eq!(*highest.lock().unwrap(), 500, "one block more shows that the answer was not cut");
}

/// Adds a table `copy` of the same transfers from the first of `heights`. After a run it must have theirs.
async fn expect_copy(scene: &Scene, heights: RangeInclusive<u64>) {
    let section = transfers_section().replace("dex.tables.transfers", "token.tables.copy");
    scene.project.append(&format!("{section}start_height = {}\n", heights.start()));
    scene.project.succeed("run --once").await;
    let copied = scene.expected().into_iter().filter(|row| heights.contains(&row[0].parse().unwrap()));
    assert_eq!(scene.store.query("SELECT count(*) FROM copy").await, [[copied.count().to_string()]]);
}

#[tokio::test]
async fn a_backfill_can_end_at_a_rewound_cursor() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(300)).await;
    scene.catch_up().await;
    scene.project.succeed("rewind token --to 150 --yes").await;
    scene.pipeline_option("end_height = 150");
    expect_copy(&scene, 0..=150).await;
}

#[tokio::test]
async fn a_table_may_start_after_an_unfinalized_block_whose_hash_the_index_lacks() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(10).mine_empty(600).mine(10, &busy()).clone()).await;
    scene.chain_option("finality_depth = 615\nindex = \"index\"");
    expect_copy(&scene, 50..=620).await;
}

async fn a_long_list_of_addresses_grows_and_may_not_shrink(kind: Kind) {
    let scene = Scene::new(kind, busy_chain(30)).await;
    let others = String::from_iter((0..50).map(|number| format!("\"{}\", ", pool(number))));
    scene.project.edit(&format!("\"{TOKEN}\""), &format!("[{others}]"));
    scene.project.succeed("run --once").await;
    scene.project.edit(", ]", &format!(", \"{TOKEN}\"]"));
    assert_eq!(
        scene.status().await["tables"]["transfers"],
        json!({"action": "backfill", "reason": "gains 1 of its contracts"})
    );
    scene.catch_up().await;
    scene.project.edit(&format!("\"{}\", ", pool(7)), "");
    scene
        .project
        .run("run --once")
        .await
        .expect(1, &[&text(pool(7)), "counterfoil reset token --table transfers"]);
}
on_sinks!(a_long_list_of_addresses_grows_and_may_not_shrink: all);

async fn a_new_sum_is_made_from_the_stored_rows_and_one_table_can_be_dropped_alone(kind: Kind) {
    let dex = Exchange::new(kind, 300).await;
    dex.project.append(&transfers_section());
    dex.project.succeed("run --once").await;
    dex.add_volume();
    dex.node.take_calls();
    dex.project.succeed("run --once").await;
    assert!(
        dex.node.take_calls().get("eth_getLogs").is_none_or(|calls| *calls <= 12),
        "history was read again"
    );
    converge_volume(&dex.store, &dex.converge(&FACTORIES[..1], 0).await).await;

    dex.project.edit("int256 amount1", "int256 other");
    assert_eq!(actions(&dex).await["swaps"], "refuse");
    dex.project
        .run("run --once")
        .await
        .expect(1, &["`swaps` changed", "counterfoil reset dex --table swaps,daily_volume`"]);
    dex.project.succeed("reset dex --table swaps --yes").await;
    assert!(dex.store.try_query("SELECT 1 FROM daily_volume").await.is_err());
    assert_eq!(dex.store.transfers().await, transfer_rows(&dex.node.chain()));
    dex.mine(3, 5);
    dex.project.succeed("run --once").await;
    converge_volume(&dex.store, &dex.converge(&FACTORIES[..1], 0).await).await;
    dex.project.succeed("verify").await;
}
on_sinks!(a_new_sum_is_made_from_the_stored_rows_and_one_table_can_be_dropped_alone: sql);

#[tokio::test]
async fn latest_and_a_date_are_looked_up_once_and_then_kept() {
    // Block 500 of the chain has the time 1,700,006,000, which is 2023-11-14T23:53:20Z.
    for (start, first_height) in [
        ("\"latest\"", 1000),
        ("2023-11-14T23:53:20Z", 500),
        ("\"2023-11-14 23:53:21\"", 501),
        ("2023-11-15", 534),
        ("2001-01-01", 0),
    ] {
        for place in ["pipeline", "chain", "index"] {
            let scene = Scene::new(Kind::Sqlite, busy_chain(1000)).await;
            match place {
                "pipeline" => scene.pipeline_option(&format!("start_height = {start}")),
                "chain" => scene.chain_option(&format!("start_height = {start}")),
                _ => scene.chain_option(&format!("start_height = {start}\nindex = \"index\"")),
            }
            for _ in 0..2 {
                scene.project.succeed("run --once").await;
                let mut expected = scene.expected();
                expected.retain(|row| row[0].parse::<u64>().unwrap() >= first_height);
                assert_eq!(scene.store.transfers().await, expected, "{start} for the {place}");
                scene.mine(3);
                assert_eq!(scene.status().await["tables"]["transfers"]["action"], "resume");
            }
        }
    }
    assert_eq!(blocks_from(&busy_chain(500), 500)[0].timestamp, 1_700_006_000);
}
