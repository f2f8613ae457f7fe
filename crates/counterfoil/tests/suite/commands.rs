//! The commands and their options.

use crate::scene::{Scene, busy, busy_chain, chain_section, project, receipt, transfers_section};
use counterfoil_sim::{Chain, Node, TOKEN, TRANSFER_SIGNATURE};
use counterfoil_testkit::{Kind, Running, Store, eventually, get_json, transfer_rows};
use serde_json::json;
use std::{io::Write, process::Stdio};

#[tokio::test]
async fn one_line_needs_no_config_and_names_the_reset_that_suits_it() {
    let (node, store, project) =
        (Node::start(busy_chain(30)).await.unwrap(), Store::start(Kind::Sqlite).await, project());
    let (token, sink) = (TOKEN.to_string(), store.sink());
    let run = async |more: &[&str]| {
        let mut command = project.command(&[
            "run",
            "--once",
            "--rpc",
            node.url(),
            "--address",
            &token,
            "--event",
            TRANSFER_SIGNATURE,
        ]);
        Running::start(command.args(more)).finish().await
    };
    run(&[]).await.expect(0, &[]);
    assert!(project.path("transfer.db").exists());
    run(&["--sink", &sink, "--from", "11", "--to", "20"]).await.expect(0, &[]);
    let heights = store.query("SELECT min(block_number), max(block_number) FROM transfer").await;
    assert_eq!(heights, [["11", "20"]]);
    let later = ["--sink", &sink, "--from", "15"];
    run(&later).await.expect(1, &["`counterfoil reset transfer", &format!("--sink {sink}")]);
    project.succeed(&format!("reset transfer --sink {sink} --yes")).await;
    run(&later).await.expect(0, &[]);
    run(&["--address", "0x1234"]).await.expect(2, &["not an address"]);
}

async fn rewind_and_reset_undo_exactly_what_they_say(kind: Kind) {
    let scene = Scene::new(kind, busy_chain(150).mine_empty(10).mine(140, &busy()).clone()).await;
    assert_eq!(scene.status().await["tables"]["transfers"]["action"], "backfill");
    scene.catch_up().await;
    let rows = scene.expected();
    assert!(scene.project.succeed("rewind token --to 300 --yes").await.stdout.contains("nothing above"));
    for height in [290, 155, 17, 0] {
        scene.project.succeed(&format!("rewind token --to {height} --yes")).await;
        let kept: Vec<_> =
            rows.iter().filter(|row| row[0].parse::<u64>().unwrap() <= height).cloned().collect();
        assert_eq!(scene.store.transfers().await, kept);
        let status = scene.status().await;
        assert_eq!((&status["checkpoint"], &status["events"]), (&receipt(&kept), &json!(kept.len())));
        scene.catch_up().await;
    }
    scene.project.succeed("reset token --yes").await;
    assert_eq!(scene.store.try_select("transfers", "block_number").await.unwrap_or_default().len(), 0);
    assert!(scene.catch_up().await.contains("starting at block 0"));
}
on_sinks!(rewind_and_reset_undo_exactly_what_they_say: all);

#[tokio::test]
async fn rewind_and_reset_ask_first() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(10)).await;
    scene.catch_up().await;
    for command in ["rewind token --to 2", "reset token"] {
        scene.project.run(command).await.expect(1, &["[y/N]", "--yes"]);
    }
    scene.project.run("reset nobody --yes").await.expect(2, &["no pipeline `nobody`", "`token`"]);
    assert_eq!(scene.store.transfers().await, scene.expected());
    let mut child = scene
        .project
        .command(&["reset", "token"])
        .stdin(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(b"Y\r\n").unwrap();
    assert!(child.wait().unwrap().success());
    assert!(scene.store.try_query("SELECT * FROM transfers").await.is_err());
}

#[tokio::test]
async fn an_end_height_ends_the_run_only_once_it_is_final() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(100)).await;
    scene.pipeline_option("end_height = 90");
    let running = scene.project.spawn("run");
    scene
        .project
        .health("token", json!({"scanned_height": 90, "state": "tailing", "blocks_behind": 10}))
        .await;
    scene.fork(20, 100);
    running.finish().await.expect(0, &["fork at block 81"]);
    assert_eq!(scene.store.transfers().await, transfer_rows(scene.node.chain().orphan(90)));
    scene.project.edit("end_height = 90", "");
    scene.catch_up().await;
}

#[tokio::test]
async fn finalized_only_stops_at_finality() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(100)).await;
    scene.pipeline_option("finalized_only = true");
    scene.project.succeed("run --once").await;
    assert_eq!(scene.store.transfers().await, transfer_rows(scene.node.chain().orphan(64)));
    let _running = scene.project.spawn("run");
    scene.fork(30, 40);
    scene
        .project
        .health(
            "token",
            json!({"scanned_height": 46, "blocks_behind": 64, "state": "tailing", "rollbacks": 0}),
        )
        .await;
    assert_eq!(scene.store.transfers().await, transfer_rows(scene.node.chain().orphan(64)));
}

#[tokio::test]
async fn a_start_above_the_tip_is_waited_for() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(10)).await;
    scene.chain_option("start_height = 15");
    scene.project.succeed("run --once").await;
    scene.mine(10);
    scene.project.succeed("run --once").await;
    assert_eq!(
        scene.store.query("SELECT min(block_number), max(block_number) FROM transfers").await,
        [["15", "20"]]
    );
}

async fn several_chains_pipelines_and_tables_share_one_process_and_database(kind: Kind) {
    let scene = Scene::new(kind, busy_chain(300)).await;
    let mut other_chain = Chain::new(2).mine(200, &busy()).clone();
    (other_chain.id, other_chain.finality_depth) = (2, Some(0));
    let other = Node::start(other_chain).await.unwrap();
    let sink = scene.store.sink();
    let sections = [
        (chain_section(other.url()) + &transfers_section("far", &sink, "far_transfers"))
            .replace("main", "other"),
        transfers_section("twin", &sink, "twin_a"),
        format!("[pipelines.twin.tables.twin_b]\nevent = \"{TRANSFER_SIGNATURE}\"\n[pipelines.token]\n"),
    ];
    scene.project.edit("[pipelines.token]\n", &sections.concat());
    scene.catch_up().await;
    for (table, node) in [("far_transfers", &other), ("twin_a", &scene.node), ("twin_b", &scene.node)] {
        let expected: Vec<_> =
            transfer_rows(&node.chain()).into_iter().map(|row| row[..4].to_vec()).collect();
        assert_eq!(
            scene.store.select(table, "block_number log_index block_timestamp transaction_hash").await,
            expected
        );
    }
}
on_sinks!(several_chains_pipelines_and_tables_share_one_process_and_database: all);

#[tokio::test]
async fn parquet_files_are_named_for_their_blocks_and_clickhouse_reads_them() {
    let scene = Scene::new(Kind::Parquet, busy_chain(100)).await;
    scene.node.change(|chain| chain.finality_depth = Some(10));
    for _ in 0..2 {
        scene.project.succeed("run --once").await;
        scene.fork(10, 30);
    }
    let folder = scene.store.path().join("transfers");
    let mut names: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().file_name()).collect();
    names.sort();
    assert_eq!(names, ["000000000000-000000000090.parquet", "000000000091-000000000110.parquet"]);
    let expected = transfer_rows(scene.node.chain().orphan(30));
    assert_eq!(scene.store.transfers().await, expected);

    let (reader, files) = (Store::start(Kind::ClickHouse).await, format!("{}/*.parquet", folder.display()));
    let columns = "block_number, log_index, toUnixTimestamp(block_timestamp), transaction_hash, transaction_index, \
                   contract_address, `from`, `to`, toUInt256(value)";
    assert_eq!(reader.query(&format!("SELECT {columns} FROM file('{files}') ORDER BY 1, 2")).await, expected);
    let codecs =
        format!("SELECT DISTINCT arrayJoin(columns).compression FROM file('{files}', ParquetMetadata)");
    assert_eq!(reader.query(&codecs).await, [["ZSTD"]]);
}

#[tokio::test]
async fn the_demo_forks_and_goes_quiet() {
    let project = project();
    let running = project.spawn(&format!("demo --listen 127.0.0.1:{}", project.port));
    let market = project.health("market", json!({"checkpoint": "8637064:1", "blocks_behind": 0})).await;
    eventually(async || {
        let health = get_json(&project.url("/health")).await?.1["pipelines"].take();
        let has_moved_on = health["market"]["scanned_height"].as_u64() > Some(8_637_070)
            && health["token"]["rollbacks"] != 0;
        assert_eq!(
            (&health["market"]["checkpoint"], &health["token"]["rejects"]),
            (&market["checkpoint"], &json!(0))
        );
        has_moved_on.then_some(()).ok_or(health.to_string())
    })
    .await;
    assert!(running.stop().await.stdout.contains("curl http://"));
}
