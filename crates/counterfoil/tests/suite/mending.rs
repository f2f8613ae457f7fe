//! Guarantee 6: once a provider is caught, the rows that it left out are mended with no command.

use crate::{
    index::Served,
    scene::{Scene, busy, busy_chain},
};
use counterfoil::primitives::{Address, U256};
use counterfoil_sim::{Chain, Node, NodeLimits, Reply, SimLog, TOKEN, transfer};
use counterfoil_testkit::{Kind, balances, http};
use serde_json::{Value, json};
use std::sync::Mutex;

/// Has the node leave the logs of block 150 out of every answer, which no run can tell.
fn hide_a_block(node: &Node) {
    node.set_limits(NodeLimits { true_blooms: false, ..NodeLimits::default() });
    node.intercept(|method, _| {
        let hide = |logs: &mut Value| logs.as_array_mut().unwrap().retain(|log| log["blockNumber"] != "0x96");
        (method == "eth_getLogs").then(|| Reply::Edited(Box::new(hide)))
    });
}

/// Has the node tell the truth, but for one empty answer about new blocks, by which it is caught.
fn slip_once(node: &Node) {
    let slips = Mutex::new(0..1);
    node.intercept(move |method, _| {
        (method == "eth_getLogs" && slips.lock().unwrap().next().is_some()).then(|| Reply::Result(json!([])))
    });
    node.change(|chain| _ = chain.mine(200, &busy()));
}

async fn g6_rows_that_an_earlier_run_lost_are_mended(kind: Kind) {
    let scene = Scene::new(kind, busy_chain(1000)).await;
    if kind != Kind::Parquet {
        scene.project.append(
            "[pipelines.token.sums.balances]\nkeys = [\"account\"]\nterms = [\n\
             { table = \"transfers\", by = [\"to\"], add = \"value\" },\n\
             { table = \"transfers\", by = [\"from\"], subtract = \"value\" }]\n",
        );
    }
    hide_a_block(&scene.node);
    scene.project.succeed("run --once").await;
    assert!(scene.store.transfers().await.len() < scene.expected().len());
    slip_once(&scene.node);
    let log = scene.catch_up().await;
    for words in ["was caught answering short", "reading again from block 0", "Mending them"] {
        assert!(log.contains(words), "{log}");
    }
    if kind != Kind::Parquet {
        scene.store.converge("balances", "account total", balances(&scene.expected())).await;
    }
    scene.project.succeed("verify").await;
}
on_sinks!(g6_rows_that_an_earlier_run_lost_are_mended: all);

#[tokio::test]
async fn g6_a_mended_index_carries_through_to_its_consumers_and_health_says_who_was_caught() {
    let served = Served::start(busy_chain(50), "index = { path = \"index\", segment_kib = 8 }").await;
    hide_a_block(&served.node);
    served.node.change(|chain| _ = chain.mine(950, &busy()));
    served.caught_up().await;
    let scene = Scene::new(Kind::Sqlite, served.node.chain()).await;
    let upstream = format!("upstream = \"{}\"", served.project.url("/chains/main"));
    scene.project.edit(&format!("rpc = \"{}\"", scene.node.url()), &upstream);
    let _running = scene.project.spawn("run");
    scene.project.health("token", json!({"scanned_height": 1000})).await;
    assert_ne!(scene.store.transfers().await, scene.expected());
    slip_once(&served.node);
    scene.node.set_chain(served.node.chain());
    scene.caught_up().await;

    let endpoint = served.project.health("main", json!({"state": "tailing"})).await["endpoints"][0].take();
    assert!(endpoint["caught"].as_str().unwrap().contains("left out logs of block"), "{endpoint}");
    assert!(
        endpoint["calls"]["eth_getLogs"].as_u64() > Some(5)
            && endpoint["calls_per_day"].as_u64() > Some(1000)
    );
    let metrics = http().get(served.project.url("/metrics")).send().await.unwrap().text().await.unwrap();
    for series in [
        r#"endpoint_calls_total{chain="main",endpoint="0",method="eth_getLogs"} "#,
        r#"endpoint_calls_per_day{chain="main",endpoint="0"} "#,
        r#"endpoint_caught{chain="main",endpoint="0"} 1"#,
    ] {
        assert!(metrics.contains(series), "{metrics}");
    }
}

async fn g1_an_added_address_takes_no_key_of_rows_that_their_filter_numbered(kind: Kind) {
    let other = Address::with_last_byte(1);
    let log =
        |token, transaction_index| SimLog { transaction_index, ..transfer(token, TOKEN, TOKEN, U256::ONE) };
    let mut chain = Chain::new(1);
    for _ in 0..20 {
        chain.mine_logs(vec![log(other, 0), log(TOKEN, 1)]);
    }
    let scene = Scene::new(kind, chain.clone()).await;
    let serve = |shows_whole_blocks: bool| {
        scene.node.intercept(move |method, params| {
            let is_of_whole_block =
                method.contains("Receipt") || (method == "eth_getLogs" && params[0].get("address").is_none());
            if is_of_whole_block && !shows_whole_blocks {
                return Some(Reply::Error(-32601, "no such method".into()));
            }
            let renumber = |logs: &mut Value| {
                logs.as_array_mut().unwrap().iter_mut().for_each(|log| log["logIndex"] = "0x0".into())
            };
            (method == "eth_getLogs").then(|| Reply::Edited(Box::new(renumber)))
        });
    };
    // With only its own logs to go by, a run keys them as version 0.1 did.
    serve(false);
    scene.project.succeed("run --once").await;
    let before = scene.store.transfers().await;
    assert!(before.len() == 20 && before.iter().all(|row| row[1] == "0"));
    serve(true);
    scene.project.edit(&format!("\"{TOKEN}\""), &json!([TOKEN, other]).to_string());
    scene.project.succeed("run --once").await;
    let after = scene.store.transfers().await;
    let keys = std::collections::BTreeSet::from_iter(after.iter().map(|row| &row[..2]));
    assert!(
        after.len() == 40 && keys.len() == 40 && before.iter().all(|row| after.contains(row)),
        "{after:?}"
    );
}
on_sinks!(g1_an_added_address_takes_no_key_of_rows_that_their_filter_numbered: all);
