//! `verify`, and the rewinds that it calls for.

use crate::{
    index::Served,
    kills::{churn, forking_chain},
    scene::{Scene, busy, busy_chain},
};
use counterfoil_sim::{Node, Reply};
use counterfoil_testkit::{Kind, seeded};
use serde_json::{Value, json};

/// Has the node leave out the logs of blocks 150 and 170 from every answer, which no run can tell.
fn hide_logs(node: &Node) {
    node.intercept(|method, _| {
        let is_hidden = |log: &Value| log["blockNumber"] == "0x96" || log["blockNumber"] == "0xaa";
        let hide = move |logs: &mut Value| logs.as_array_mut().unwrap().retain(|log| !is_hidden(log));
        (method == "eth_getLogs").then(|| Reply::Edited(Box::new(hide)))
    });
    node.set_limits(counterfoil_sim::NodeLimits { true_blooms: false, ..Default::default() });
}

async fn missing_rows_are_named_with_the_rewind_that_mends_them(kind: Kind) {
    let scene = Scene::new(kind, busy_chain(1000)).await;
    hide_logs(&scene.node);
    scene.project.succeed("run --once").await;
    let stored = scene.store.transfers().await;
    let lost = Vec::from_iter(scene.expected().into_iter().filter(|row| !stored.contains(row)));
    let (honest, first_lost) =
        (Node::start(scene.node.chain()).await.unwrap(), lost[0][0].parse::<u64>().unwrap());
    let report = scene.project.run(&format!("verify --against {}", honest.url())).await.expect(1, &[]).stdout;
    let cure = format!("rewind token --to {}", first_lost - 1);
    assert!(
        report.contains(&format!("{} missing, 0 extra and 0 altered, in blocks {first_lost}, ", lost.len()))
            && report.contains(&cure),
        "{report}"
    );

    scene.node.intercept(|_, _| None);
    scene.project.succeed("verify token --from 600 --to 900").await;
    scene.project.succeed(&format!("{cure} --yes")).await;
    scene.catch_up().await;
    assert!(
        scene
            .project
            .succeed("verify")
            .await
            .stdout
            .contains(&format!("{} events compared, and none differs", scene.expected().len()))
    );
}
on_sinks!(missing_rows_are_named_with_the_rewind_that_mends_them: all);

async fn extra_and_altered_rows_and_wrong_totals_are_found(kind: Kind) {
    let scene = Scene::new(kind, busy_chain(200)).await;
    scene.catch_up().await;
    scene
        .store
        .query("INSERT INTO _counterfoil_rejects VALUES ('token', 'transfers', 3, 77, 'made up', '{}')")
        .await;
    scene.project.run("verify").await.expect(1, &["the totals are wrong", "1 rejects"]);
    scene.store.query("UPDATE transfers SET log_index = 99 WHERE block_number = 7 AND log_index = 0").await;
    scene.store.query("UPDATE transfers SET value = '1' WHERE block_number = 190 AND log_index = 0").await;
    let report = scene.project.run("verify").await.expect(1, &[]).stdout;
    assert!(
        report.contains("1 missing, 1 extra and 1 altered, in blocks 7, 190")
            && report.contains("rewind token --to 6"),
        "{report}"
    );
}
on_sinks!(extra_and_altered_rows_and_wrong_totals_are_found: Sqlite, Postgres);

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn beside_a_live_writer_and_its_index_a_right_table_passes() {
    let (scene, mut rng) = (Scene::new(Kind::Sqlite, forking_chain()).await, seeded());
    scene.chain_option("index = \"index\"");
    let _running = scene.follow().await;
    let verifying = async {
        for _ in 0..5 {
            assert_eq!(scene.project.succeed("verify").await.stdout.matches("none differs").count(), 2);
        }
    };
    tokio::select! {
        () = verifying => {}
        () = churn(&scene.node, &mut rng, 200, false) => {}
    }
}

#[tokio::test]
async fn rewinding_an_index_carries_through_to_its_consumers_and_theirs() {
    let mut served = Served::start(busy_chain(50), "index = { path = \"index\", segment_kib = 8 }").await;
    hide_logs(&served.node);
    served.node.change(|chain| _ = chain.mine(1000, &busy()));
    served.caught_up().await;
    let mut consumers = Vec::new();
    for index in ["", "\nindex = \"replica\""] {
        let scene = Scene::new(Kind::Sqlite, served.node.chain()).await;
        scene.project.edit(
            &format!("rpc = \"{}\"", scene.node.url()),
            &format!("upstream = \"{}\"{index}", served.project.url("/chains/main")),
        );
        let running = scene.project.spawn("run");
        scene.project.health("token", json!({"scanned_height": 1050})).await;
        assert_ne!(scene.store.transfers().await, scene.expected());
        consumers.push((running, scene));
    }
    served.node.intercept(|_, _| None);
    let report = served.project.run("verify main").await.expect(1, &[]).stdout;
    let cure = report.split("`counterfoil ").nth(1).and_then(|rest| rest.split('`').next()).unwrap();
    served.running.take().unwrap().stop().await;
    served.project.succeed(&format!("{cure} --yes")).await;
    let _running = served.project.spawn("run");
    for (_, scene) in &consumers {
        scene.caught_up().await;
    }
    served.project.succeed("verify").await;
}
