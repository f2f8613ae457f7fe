//! `notify`.

use crate::{
    derived::pay,
    kills::{forking_chain, kill_among_forks},
    scene::{Scene, busy_chain},
};
use counterfoil_sim::TOKEN;
use counterfoil_testkit::{Kind, Receiver, eventually, get_json};
use serde_json::{Value, json};
use std::collections::BTreeSet;

async fn notified(scene: &Scene) -> Receiver {
    let receiver = Receiver::start().await;
    let hook = format!(
        "{{ table = \"transfers\", url = \"{}s3cretpath\", secret = \"{}\" }}",
        receiver.url,
        Receiver::SECRET
    );
    scene.pipeline_option(&format!("notify = [{hook}]"));
    receiver
}

/// Waits until a receiver that passes over repeats, and undoes what is retracted, has each row above `height`.
async fn converge(scene: &Scene, receiver: &Receiver, height: u64) {
    let above = scene.expected().into_iter().filter(|row| row[0].parse::<u64>().unwrap() > height);
    let expected = Vec::from_iter(above.map(|row| json!([format!("{}:{}", row[0], row[1]), row[3], row[8]])));
    eventually(async || {
        let (mut seen, mut held) = (BTreeSet::new(), Vec::<(String, Value)>::new());
        for (id, message) in receiver.taken().into_iter().filter(|(id, _)| seen.insert(id.clone())) {
            let data = &message["data"];
            let row = json!([data["position"], data["row"]["transaction_hash"], data["row"]["value"]]);
            match message["type"].as_str().unwrap() {
                "row.added" => held.push((id, row)),
                _ => assert_eq!(
                    held.pop(),
                    Some((data["retracts"].as_str().unwrap().into(), row)),
                    "the newest goes first"
                ),
            }
        }
        let held = Vec::from_iter(held.into_iter().map(|(_, row)| row));
        (held == expected).then_some(()).ok_or(format!("it holds {held:?}, and should {expected:?}"))
    })
    .await;
}

async fn rows_are_announced_in_order_and_retracted_through_kills_and_forks(kind: Kind) {
    let scene = Scene::new(kind, forking_chain()).await;
    let receiver = notified(&scene).await;
    scene.catch_up().await;
    assert!(receiver.taken().is_empty(), "history is not announced");
    kill_among_forks(&scene, 30, 150).await;
    converge(&scene, &receiver, 200).await;
    assert!(receiver.taken().iter().any(|(_, message)| message["type"] == "row.retracted"));
    receiver.verify();
}
on_sinks!(rows_are_announced_in_order_and_retracted_through_kills_and_forks: Sqlite, Postgres);

async fn report_18_a_dead_receiver_shows_in_health_and_stops_nothing(kind: Kind) {
    let scene = Scene::new(kind, busy_chain(20)).await;
    let receiver = notified(&scene).await;
    let (running, history) = (scene.follow().await, scene.expected().len());
    for status in [500, 302] {
        receiver.answer(status);
        scene.mine(100);
        scene.caught_up().await;
        let backlog = scene.expected().len() - history;
        eventually(async || {
            let (_, health) = get_json(&scene.project.url("/health/token")).await?;
            let (hook, reason) = (&health["hooks"]["transfers"], health["reason"].to_string());
            let fits = hook["backlog"] == backlog
                && reason.contains(&status.to_string())
                && !reason.contains("s3cretpath");
            fits.then_some(()).ok_or(health.to_string())
        })
        .await;
    }
    receiver.answer(0);
    scene.mine(5);
    scene.caught_up().await;
    assert!(!running.stop().await.stderr.contains("s3cret"));

    // The queue outlives both the process and a change of URL.
    let other = Receiver::start().await;
    scene.project.edit(&receiver.url, &other.url);
    let _running = scene.follow().await;
    converge(&scene, &other, 20).await;
    let delivered = scene.expected().len() - history;
    scene.project.health("token", json!({"reason": null, "hooks": {"transfers": {"backlog": 0, "delivered": delivered, "reason": null}}})).await;
}
on_sinks!(report_18_a_dead_receiver_shows_in_health_and_stops_nothing: Sqlite, Postgres);

#[tokio::test]
async fn a_backfill_is_history_and_a_sink_with_no_transactions_is_refused() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(20)).await;
    let receiver = notified(&scene).await;
    scene.project.edit(&format!("\"{TOKEN}\""), "[\"0x0000000000000000000000000000000000000001\"]");
    scene.project.succeed("run --once").await;
    scene.mine(100);
    scene.project.succeed("run --once").await;
    scene.project.edit("\"]", &format!("\", \"{TOKEN}\"]"));
    scene.node.change(|chain| _ = chain.mine_logs(vec![pay('A', 'B', 1)]));
    scene.catch_up().await;
    // The last run had stored its scan mark at the final block, 56.
    converge(&scene, &receiver, 56).await;

    for sink in ["clickhouse://127.0.0.1:1/db", "parquet:out"] {
        scene.project.edit(&scene.store.sink(), sink);
        scene.project.run("run").await.expect(2, &["takes SQLite or PostgreSQL"]);
        scene.project.edit(sink, &scene.store.sink());
    }
    scene.project.edit(Receiver::SECRET, "s3cret!");
    assert!(!scene.project.run("run").await.expect(2, &["whsec_"]).stderr.contains("s3cret"));
}
