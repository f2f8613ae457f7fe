//! A Portal as the source.

use crate::{
    index::Served,
    kills::{churn, forking_chain, kill_among_forks},
    scene::{Scene, busy, busy_chain},
};
use counterfoil::{
    Cursor, Step, Stream, StreamOptions,
    evm::{EvmChain, Portal, PortalOptions, Selector},
};
use counterfoil_sim::{Chain, Node, PortalQuirk, PortalQuirk::*, Rng, TOKEN, mainnet};
use counterfoil_testkit::{Kind, seeded, transfer_rows};
use serde_json::json;
use std::{sync::Mutex, time::Duration};

const QUIRKS: [PortalQuirk; 18] = [
    Gzip,
    Zstd,
    LooseLines,
    Short,
    CutLine,
    Broken,
    Empty,
    NoContent,
    Headless,
    FallenFinality,
    Status(429),
    Status(529),
    Status(503),
    ManyHints,
    Unfiltered,
    Repeated,
    Unchecked,
    Stalled,
];

async fn through_portal(chain: Chain) -> Scene {
    let scene = Scene::new(Kind::Sqlite, chain).await;
    scene.project.edit(
        &format!("rpc = \"{}\"", scene.node.url()),
        &format!("portal = \"{}\"", scene.node.portal_url()),
    );
    scene
}

/// Has one request in `one_in` answered with one of `quirks`.
fn sometimes(node: &Node, rng: Rng, one_in: u8, quirks: &[PortalQuirk]) {
    let (rng, quirks) = (Mutex::new(rng), quirks.to_vec());
    node.portal_quirks(move |_| {
        let mut rng = rng.lock().unwrap();
        rng.choice(quirks.iter().copied()).filter(|_| rng.u8(..one_in) == 0)
    });
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn each_quirk_alone_gives_exactly_the_wanted_logs_through_a_fork() {
    let mut rng = seeded();
    for quirk in QUIRKS {
        println!("{quirk:?}");
        let node = Node::start(Chain::new(1).mine(4500, &mainnet(2)).clone()).await.unwrap();
        sometimes(
            &node,
            rng.fork(),
            if matches!(quirk, Gzip | Zstd | LooseLines | Headless | FallenFinality | Unfiltered | Unchecked)
            {
                1
            } else {
                4
            },
            &[quirk],
        );
        let silence_timeout = Duration::from_millis(if quirk == Stalled { 500 } else { 30_000 });
        let portal = Portal::with_options(
            &node.portal_url(),
            PortalOptions { key: None, poll_interval: Duration::from_millis(5), silence_timeout },
        )
        .unwrap();
        let source = portal.logs(Selector { addresses: [TOKEN].into(), ..Selector::default() }.into());
        let (mut stream, mut held) =
            (Stream::new(source, Cursor::starting_at(0), StreamOptions::default()), Vec::new());
        for _ in 0..3 {
            node.change(|chain| _ = chain.orphan(3).mine(4, &busy()));
            let chain = node.chain();
            while stream.trail().cursor().parent_hash.map(|hash| hash.0)
                != chain.hash(chain.tip_height()).map(|hash| hash.0)
            {
                match tokio::time::timeout(counterfoil_testkit::PATIENCE, stream.next())
                    .await
                    .unwrap()
                    .unwrap()
                    .unwrap()
                {
                    Step::Page(page) => held.extend(page.batch.blocks().flat_map(|block| {
                        block
                            .records()
                            .map(move |record| (block.header.height, block.header.hash.0, record.index))
                    })),
                    Step::Fork(cursor) => held.retain(|(height, ..)| *height < cursor.next_height),
                }
            }
            let of_token = |block: std::sync::Arc<counterfoil_sim::Block>| {
                Vec::from_iter(
                    block
                        .logs
                        .iter()
                        .filter(|log| log.address == TOKEN)
                        .map(|log| (block.height, block.hash.0, log.log_index)),
                )
            };
            assert!(held.iter().copied().eq(chain.blocks().flat_map(of_token)), "{quirk:?}");
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn kills_among_forks_and_quirks_end_in_the_canonical_table() {
    let scene = through_portal(forking_chain()).await;
    sometimes(&scene.node, seeded(), 8, &QUIRKS[..QUIRKS.len() - 1]);
    kill_among_forks(&scene, 100, 150).await;
}

#[tokio::test]
async fn a_malformed_line_names_its_block_and_nothing_after_it_is_stored() {
    let scene = through_portal(busy_chain(100)).await;
    scene.node.portal_quirks(|_| Some(MalformedAt(50)));
    let running = scene.project.spawn("run");
    running.logs("malformed line where block 50").await;
    assert!(scene.store.transfers().await.iter().all(|row| row[0].parse::<u64>().unwrap() < 50));
    scene.node.portal_quirks(|_| None);
    scene.caught_up().await;
}

#[tokio::test]
async fn the_key_is_sent_and_never_shown_and_only_the_needed_fields_are_asked_for() {
    let scene = through_portal(busy_chain(10)).await;
    let url = scene.node.portal_url();
    scene.project.edit(&format!("\"{url}\""), &format!("{{ url = \"{url}\", key = \"a-secret-key\" }}"));
    scene.node.portal_quirks(|query| {
        let is_lean =
            query["fields"].as_object().unwrap().keys().all(|item| item == "block" || item == "log");
        (!is_lean || query["key"] != "a-secret-key").then_some(Status(400))
    });
    assert!(!scene.catch_up().await.contains("a-secret-key"));
    scene.mine(1);
    scene.project.edit("a-secret-key", "a-wrong-key");
    assert!(!scene.project.run("run --once").await.expect(1, &["HTTP 400"]).stderr.contains("a-wrong-key"));
}

#[tokio::test]
async fn with_a_node_history_comes_from_the_portal_and_the_tip_from_the_node() {
    let chain = busy_chain(3000);
    let (scene, portal) = (
        Scene::new(Kind::Sqlite, chain.clone()).await,
        Node::start(Chain::new(2).mine(2500, &busy()).clone()).await.unwrap(),
    );
    scene.chain_option(&format!("portal = \"{}\"", portal.portal_url()));
    scene.project.run("run --once").await.expect(1, &["disagree on final block 2436"]);
    assert!(scene.store.transfers().await.is_empty());

    portal.set_chain(chain.clone().orphan(500).clone());
    scene.node.intercept(|method, params| {
        let is_history = method == "eth_getLogs"
            && params[0]["fromBlock"]
                .as_str()
                .is_some_and(|from| u64::from_str_radix(&from[2..], 16).unwrap() <= 2436);
        is_history.then(|| counterfoil_sim::Reply::Error(4444, "pruned history unavailable".into()))
    });
    let running = scene.follow().await;
    drop((portal, running));
    scene.fork(5, 6);
    scene.catch_up().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_index_fills_from_another_that_serves_as_its_portal_and_lacks_quiet_headers() {
    let mut chain = busy_chain(100);
    chain.mine_empty(5000).mine(20, &busy()).finality_depth = Some(12);
    let (served, scene) =
        (Served::start(chain.clone(), "index = \"index\"").await, Scene::new(Kind::Sqlite, chain).await);
    scene.project.edit(
        &format!("rpc = \"{}\"", scene.node.url()),
        &format!("portal = \"{}\"\nindex = \"index\"", served.project.url("/datasets/main")),
    );
    let (_running, mut rng) = (scene.follow().await, seeded());
    let _ = tokio::time::timeout(Duration::from_secs(3), churn(&served.node, &mut rng, 60, true)).await;
    served.node.change(|chain| _ = chain.mine(8, &busy()));
    scene.store.converge_on(&served.node.chain()).await;
    scene.project.health("token", json!({"events": transfer_rows(&served.node.chain()).len()})).await;
}
