//! Guarantees 8 and 9: one writer, and a receipt that belongs to its question.

use crate::scene::{Scene, busy_chain, chain_section, project, transfers_section};
use counterfoil_testkit::Kind;
use serde_json::json;

async fn g8_report_17_a_second_process_is_refused(kind: Kind) {
    let scene = Scene::new(kind, busy_chain(20)).await;
    let _running = scene.follow().await;
    let second = project();
    second.configure(
        &(chain_section(scene.node.url()) + &transfers_section("token", &scene.store.sink(), "transfers")),
    );
    for command in ["run", "reset token --yes", "rewind token --to 3 --yes"] {
        second.run(command).await.expect(1, &["another process is already writing `token`"]);
    }
    scene.mine(5);
    scene.caught_up().await;
}
on_sinks!(g8_report_17_a_second_process_is_refused: all);

async fn g8_a_stale_writer_that_wakes_up_cannot_commit(kind: Kind) {
    let scene = Scene::new(kind, busy_chain(20)).await;
    let stale = scene.follow().await;
    stale.signal("STOP");
    crate::conformance::expire_lock(&scene.store, "token").await;
    scene.project.edit("listen = ", "# listen = ");
    scene.mine(5);
    scene.catch_up().await;
    let (rows, rival) = (scene.expected(), scene.project.spawn("run"));
    rival.logs("caught up").await;
    rival.signal("STOP");
    scene.mine(5);
    stale.signal("CONT");
    stale.finish().await.expect(1, &["writer"]);
    assert_eq!(scene.store.transfers().await, rows);
}
on_sinks!(g8_a_stale_writer_that_wakes_up_cannot_commit: all);

async fn g9_a_changed_table_is_refused_and_nothing_changes(kind: Kind) {
    let scene = Scene::new(kind, busy_chain(20)).await;
    scene.catch_up().await;
    let rows = scene.expected();
    scene.mine(5);
    for (old, new, table, cause) in [
        ("uint256 value", "uint256 amount", "transfers", "`transfers` changed"),
        ("address = ", "# address = ", "transfers", "every contract"),
        ("tables.transfers", "tables.renamed", "transfers", "`transfers` is stored but no longer asked for"),
        (
            "[pipelines.token]\n",
            "[pipelines.token]\nstart_height = 5\n",
            "transfers",
            "start_height from 0 to 5",
        ),
    ] {
        scene.project.edit(old, new);
        assert_eq!(scene.status().await["tables"][table]["action"], "refuse");
        scene.project.run("run --once").await.expect(1, &[cause, "counterfoil reset token"]);
        assert_eq!(scene.store.transfers().await, rows);
        scene.project.edit(new, old);
    }
    // Another spelling is not another question.
    scene.project.edit("address indexed to, uint256 value)", "address  indexed to,uint value);");
    scene
        .project
        .edit("0xA0b86991c6218b36c1d19D4a2e9Eb0cE3606eB48", "0xa0b86991c6218b36c1d19d4a2e9eb0ce3606eb48");
    assert_eq!(scene.status().await["tables"]["transfers"], json!({"action": "resume", "reason": null}));
    scene.catch_up().await;
}
on_sinks!(g9_a_changed_table_is_refused_and_nothing_changes: all);

async fn g9_another_pipelines_table_is_never_written_or_dropped(kind: Kind) {
    let scene = Scene::new(kind, busy_chain(20)).await;
    scene.catch_up().await;
    let other = project();
    other.configure(
        &(chain_section(scene.node.url()) + &transfers_section("other", &scene.store.sink(), "transfers")),
    );
    other.run("run --once").await.expect(1, &["`transfers` belongs to the pipeline `token`"]);
    assert!(other.succeed("reset other --yes").await.stdout.contains("nothing stored"));
    other.edit("tables.transfers", "tables.others");
    other.succeed("run --once").await;
    other.succeed("reset other --yes").await;
    assert_eq!(scene.store.transfers().await, scene.expected());
}
on_sinks!(g9_another_pipelines_table_is_never_written_or_dropped: all);

async fn g9_report_13_a_table_of_another_shape_or_with_no_receipt_is_left_alone(kind: Kind) {
    let scene = Scene::new(kind, busy_chain(20)).await;
    let engine = if kind == Kind::ClickHouse { " ENGINE = MergeTree ORDER BY ()" } else { "" };
    scene.store.query(&format!("CREATE TABLE transfers (precious integer){engine}")).await;
    scene.store.query("INSERT INTO transfers VALUES (7)").await;
    scene.project.run("run --once").await.expect(1, &["`transfers` already exists with another shape"]);
    scene.project.succeed("reset token --yes").await;
    assert_eq!(scene.store.query("SELECT * FROM transfers").await, [["7"]]);
    assert!(scene.store.try_query("SELECT * FROM _counterfoil_checkpoints").await.is_err());

    scene.store.query("DROP TABLE transfers").await;
    scene.catch_up().await;
    let stored = if kind == Kind::ClickHouse { "_counterfoil_ledger_transfers" } else { "transfers" };
    let count = format!("SELECT count(*) FROM {stored}");
    let rows = scene.store.query(&count).await;
    scene.store.query("DELETE FROM _counterfoil_checkpoints WHERE true").await;
    scene.project.run("run --once").await.expect(1, &["holds rows that have no receipt"]);
    assert_eq!(scene.store.query(&count).await, rows);
}
on_sinks!(g9_report_13_a_table_of_another_shape_or_with_no_receipt_is_left_alone: sql);

#[tokio::test]
async fn g9_parquet_files_with_no_receipt_are_left_alone() {
    let scene = Scene::new(Kind::Parquet, busy_chain(20)).await;
    scene.catch_up().await;
    std::fs::remove_file(scene.store.path().join("_counterfoil_token.json")).unwrap();
    scene.project.run("run --once").await.expect(1, &["holds rows that have no receipt"]);
    assert_eq!(scene.store.transfers().await, scene.expected());
}

async fn g9_a_dropped_table_is_not_resumed_in_silence(kind: Kind) {
    let scene = Scene::new(kind, busy_chain(20)).await;
    scene.catch_up().await;
    match kind {
        Kind::Parquet => std::fs::remove_dir_all(scene.store.path().join("transfers")).unwrap(),
        Kind::ClickHouse => drop(scene.store.query("DROP TABLE _counterfoil_ledger_transfers").await),
        _ => drop(scene.store.query("DROP TABLE transfers").await),
    }
    scene.project.run("run --once").await.expect(1, &["`transfers` is gone", "counterfoil reset token"]);
    scene.project.succeed("reset token --yes").await;
    scene.catch_up().await;
}
on_sinks!(g9_a_dropped_table_is_not_resumed_in_silence: all);

/// Field report 13: a rollback must find its rows by the key, and never by a scan.
async fn report_13_a_rollback_seeks_its_rows(kind: Kind) {
    let scene = Scene::new(kind, busy_chain(3000)).await;
    scene.catch_up().await;
    if kind == Kind::Sqlite {
        let plan =
            scene.store.query("EXPLAIN QUERY PLAN DELETE FROM transfers WHERE block_number >= 2999").await;
        return assert!(plan[0][3].starts_with("SEARCH transfers USING PRIMARY KEY"), "{plan:?}");
    }
    scene.fork(2, 2);
    scene.project.succeed("run --once").await;
    let sql = "SELECT idx_tup_fetch FROM pg_stat_user_tables WHERE relname = 'transfers' AND n_tup_del > 0 AND idx_scan > 0";
    let counted =
        async || scene.store.query(sql).await.pop().ok_or("no rollback by index is counted yet".into());
    assert!(counterfoil_testkit::eventually(counted).await[0].parse::<u64>().unwrap() <= 6);
}
on_sinks!(report_13_a_rollback_seeks_its_rows: Sqlite, Postgres);

#[tokio::test]
async fn a_checkpoint_of_a_later_format_is_refused() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(5)).await;
    scene.catch_up().await;
    scene.store.query("UPDATE _counterfoil_checkpoints SET state = json_set(state, '$.format', 2)").await;
    for command in ["run --once", "reset token --yes"] {
        scene.project.run(command).await.expect(1, &["format 2", "Upgrade"]);
    }
    assert_eq!(scene.store.transfers().await, scene.expected());
}

async fn report_16_long_names_that_share_their_start_are_refused_before_any_table_is_made(kind: Kind) {
    let (scene, start) = (Scene::new(kind, busy_chain(5)).await, "a".repeat(79));
    scene.project.edit("tables.transfers]", &format!("tables.{start}x]"));
    scene.project.run("run --once").await.expect(2, &["63"]);
    scene.project.edit(&format!("tables.{start}x]"), "tables.transfers]");
    scene
        .project
        .edit("indexed from, address indexed to", &format!("indexed {start}x, address indexed {start}y"));
    scene.project.run("run --once").await.expect(2, &["63"]);
    assert!(scene.store.try_query("SELECT 1 FROM _counterfoil_checkpoints").await.is_err());
}
on_sinks!(report_16_long_names_that_share_their_start_are_refused_before_any_table_is_made: sql);
