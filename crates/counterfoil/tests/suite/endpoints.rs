//! Several endpoints, their budgets, and chains with odd ways.

use crate::{
    kills::{forking_chain, kill_among_forks},
    providers::range,
    scene::{Scene, busy, busy_chain},
};
use counterfoil::primitives::Address;
use counterfoil_sim::{Chain, Node, NodeLimits, Reply, TOKEN};
use counterfoil_testkit::{Kind, SocketFront, seeded};
use serde_json::{Value, json};
use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

fn use_endpoints(scene: &Scene, list: &str) {
    scene.project.edit(&format!("rpc = \"{}\"", scene.node.url()), &format!("rpc = {list}"));
}

#[tokio::test]
async fn a_failing_or_stalled_endpoint_is_left_for_the_next_of_the_same_chain_until_it_recovers() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(20)).await;
    let (preferred, stranger) = (
        Node::start(scene.node.chain()).await.unwrap(),
        Node::start(Chain::new(2).mine(99, &busy()).clone()).await.unwrap(),
    );
    use_endpoints(&scene, &format!("{:?}", [preferred.url(), stranger.url(), scene.node.url()]));
    let running = scene.follow().await;
    assert!(scene.node.take_calls().is_empty());

    preferred.intercept(|_, _| Some(Reply::Http(502, String::new())));
    scene.mine(3);
    scene.caught_up().await;
    running.logs("another chain").await;
    assert!(!stranger.take_calls().contains_key("eth_getLogs"));

    preferred.set_chain(scene.node.chain());
    preferred.intercept(|_, _| None);
    running.logs("it has recovered").await;
    scene.mine(3);
    scene.caught_up().await;
    running.logs("stands still").await;
}

#[tokio::test]
async fn max_rps_spaces_calls_and_a_spent_quota_shows_with_its_reason() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(20)).await;
    use_endpoints(
        &scene,
        &format!(
            "{{ url = \"{}\", max_rps = 20, headers = {{ x-api-key = \"a-secret-key\" }} }}",
            scene.node.url()
        ),
    );
    scene.node.change(|chain| chain.finality_depth = Some(0));
    scene.node.set_limits(NodeLimits { batch_calls: 0, span_blocks: 2, ..NodeLimits::default() });
    let began_at = Instant::now();
    scene.catch_up().await;
    assert!(
        began_at.elapsed().as_secs_f64() * 20.0 + 1.0 >= scene.node.take_calls().values().sum::<u64>() as f64
    );

    scene.node.intercept(|_, _| Some(Reply::Http(402, "Monthly capacity limit for a-secret-key".into())));
    let _running = scene.project.spawn("run");
    let health = scene.project.health("token", json!({"state": "rate_limited"})).await;
    assert!(health["reason"].as_str().unwrap().contains("Monthly capacity limit for ***"), "{health}");
}

#[tokio::test]
async fn a_limit_on_addresses_is_learned_from_any_wording() {
    for wording in ["exceed max addresses or topics per search position", "computer says no"] {
        let scene = Scene::new(Kind::Sqlite, busy_chain(500)).await;
        let addresses = Vec::from_iter(
            (1..60).map(Address::with_last_byte).chain([TOKEN]).map(|address| address.to_string()),
        );
        scene.project.edit(&format!("\"{TOKEN}\""), &format!("{addresses:?}"));
        scene.node.intercept(move |_, params| {
            (params[0]["address"].as_array()?.len() > 20).then(|| Reply::Error(-32000, wording.into()))
        });
        scene.catch_up().await;
        assert!(scene.node.take_calls().get("eth_getBlockReceipts") < Some(&100));
    }
}

#[tokio::test]
async fn a_backfill_that_needs_very_many_calls_of_any_kind_says_how_many() {
    let narrow = NodeLimits { span_blocks: 10, ..NodeLimits::default() };
    let untimed = NodeLimits { stamps_logs: false, ..NodeLimits::default() };
    // Two calls for each ten quiet blocks, and a header for each block with logs.
    for (chain, limits, thousands) in [
        (busy_chain(5).mine_empty(2_000_000).clone(), narrow, 400..500),
        (busy_chain(30_000), untimed, 28..31),
    ] {
        let scene = Scene::new(Kind::Sqlite, chain).await;
        scene.node.set_limits(limits);
        let running = scene.project.spawn("run");
        running.logs(" thousand calls").await;
        let log = running.log();
        let said = log.split(" thousand calls").next().unwrap().rsplit(' ').next().unwrap();
        assert!(thousands.contains(&said.parse().unwrap()), "{log}");
    }
}

#[tokio::test]
async fn report_6_odd_and_repeated_log_indexes_give_each_distinct_log_once() {
    let chain = busy_chain(1).mine_empty(100).clone();
    let (scene, block) = (Scene::new(Kind::Sqlite, chain.clone()).await, chain.block(1).unwrap());
    let log = move |log_index: u64, transaction_index: u64| {
        let sample = &block.logs[0];
        json!({
            "blockNumber": "0x1", "blockHash": block.hash, "logIndex": format!("{log_index:#x}"), "transactionIndex": format!("{transaction_index:#x}"),
            "transactionHash": sample.transaction_hash, "address": TOKEN, "topics": sample.topics, "data": format!("0x{transaction_index:064x}"),
        })
    };
    let mut removed = log(7, 9);
    removed["removed"] = true.into();
    let logs = json!([log(4_294_967_283, 2), log(0, 1), log(0, 0), log(0, 1), removed]);
    scene.node.intercept(move |method, params| {
        range(method, params).filter(|(first, _)| *first <= 1).map(|_| Reply::Result(logs.clone()))
    });
    scene.project.succeed("run --once").await;
    assert_eq!(
        scene.store.select("transfers", "log_index value").await,
        [["0", "0"], ["1", "1"], ["2", "2"]]
    );
}

#[tokio::test]
async fn report_7_a_height_with_no_block_is_skipped_only_if_its_neighbours_link() {
    let chain = busy_chain(100).mine_empty(1).mine(3, &busy()).clone();
    let header = |height: u64, parent: u64| {
        let block = chain.block(height).unwrap();
        json!({"number": height, "hash": block.hash, "parentHash": chain.hash(parent), "timestamp": block.timestamp})
    };
    for (stand_in, finality_depth) in
        [(None, 64), (Some(Value::Null), 64), (Some(header(100, 99)), 64), (None, 3), (Some(Value::Null), 4)]
    {
        let (scene, child) =
            (Scene::new(Kind::Sqlite, chain.clone()).await, Arc::new(Mutex::new(header(102, 101))));
        scene.chain_option(&format!("finality_depth = {finality_depth}"));
        let served = child.clone();
        scene.node.intercept(move |method, params| {
            match params[0].as_str().filter(|_| method == "eth_getBlockByNumber")? {
                "0x65" => Some(stand_in.clone().map_or(
                    Reply::Error(12, "requested epoch was a null round (101)".into()),
                    Reply::Result,
                )),
                "0x66" => Some(Reply::Result(served.lock().unwrap().clone())),
                _ => None,
            }
        });
        let running = scene.project.spawn("run");
        if finality_depth != 3 {
            running.logs("has no block 101").await;
        }
        *child.lock().unwrap() = header(102, 100);
        scene.caught_up().await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn kills_among_forks_and_a_mix_of_provider_faults_end_in_the_canonical_table() {
    let (scene, rng) = (Scene::new(Kind::Sqlite, forking_chain()).await, Mutex::new(seeded()));
    let slow = Arc::new(scene.node.chain().orphan(50).clone());
    scene.node.set_limits(NodeLimits {
        silent_results: 30,
        clamps_ranges: true,
        span_blocks: 70,
        batch_calls: 20,
        ..NodeLimits::default()
    });
    scene.node.intercept(move |method, params| match rng.lock().unwrap().u16(..300) {
        0 => Some(Reply::Http(502, "<html>".into())),
        1 if params[0] != "latest" => Some(Reply::From(slow.clone())),
        2..30 if method == "eth_getLogs" => Some(Reply::Result(json!([]))),
        30..90 => range(method, params).map(|_| Reply::From(slow.clone())),
        _ => None,
    });
    kill_among_forks(&scene, 60, 200).await;
}

#[tokio::test]
async fn at_the_tip_many_pipelines_share_their_calls() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(5)).await;
    let more = (0..5).map(|number| {
        crate::scene::transfers_section(&format!("p{number}"), &format!("sqlite:{number}.db"), "transfers")
    });
    scene.project.edit("[pipelines.token]", &(String::from_iter(more) + "[pipelines.token]"));
    let _running = scene.project.spawn("run");
    for round in 0..=10 {
        let caught_up = json!({"events": scene.expected().len()});
        for name in ["token", "p0", "p1", "p2", "p3", "p4"] {
            scene.project.health(name, caught_up.clone()).await;
        }
        let calls = scene.node.take_calls();
        assert!(round == 0 || calls["eth_getLogs"] <= 4, "{calls:?}");
        scene.mine(1);
    }
}

#[tokio::test]
async fn a_deep_check_says_where_it_cannot_judge() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(5)).await;
    scene.catch_up().await;
    scene.project.run("verify --deep").await.expect(1, &["block 0 that a deep check cannot judge"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_websocket_over_tls_that_has_no_subscriptions_and_keeps_closing_is_polled() {
    use counterfoil_testkit::{Certificates, TlsProxy, http};
    use futures::{SinkExt, StreamExt};
    let (mut scene, listener) = (
        Scene::new(Kind::Sqlite, busy_chain(50)).await,
        tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(),
    );
    let certificates = Certificates::new(&scene.project.path(""));
    let (proxy, url) = (
        TlsProxy::start(listener.local_addr().unwrap().port(), &certificates).await,
        scene.node.url().to_owned(),
    );
    tokio::spawn(async move {
        loop {
            let mut socket =
                tokio_tungstenite::accept_async(listener.accept().await.unwrap().0).await.unwrap();
            for _ in 0..25 {
                let Some(Ok(call)) = socket.next().await else { break };
                let answer =
                    http().post(&url).body(call.into_data()).send().await.unwrap().text().await.unwrap();
                let _closed_or_not = socket.send(answer.into()).await;
            }
        }
    });
    scene.project.environment.push(("SSL_CERT_FILE".into(), certificates.authority.display().to_string()));
    use_endpoints(&scene, &format!("\"wss://localhost:{}\"", proxy.port));
    let _running = scene.follow().await;
    for _ in 0..10 {
        scene.fork(2, 3);
        scene.caught_up().await;
    }
}

#[tokio::test]
async fn retry_after_is_obeyed() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(5)).await;
    let asked_at = Arc::new(Mutex::new(Vec::new()));
    let (times, listener) = (asked_at.clone(), tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap());
    use_endpoints(&scene, &format!("\"http://{}\"", listener.local_addr().unwrap()));
    let refuse = axum::Router::new().fallback(move || async move {
        times.lock().unwrap().push(Instant::now());
        (axum::http::StatusCode::TOO_MANY_REQUESTS, [("retry-after", "2")])
    });
    tokio::spawn(axum::serve(listener, refuse).into_future());
    let _running = scene.project.spawn("run");
    // The first two requests go together.
    let [first, _, third] = counterfoil_testkit::eventually(async || {
        asked_at.lock().unwrap().first_chunk().copied().ok_or("it has not asked again".into())
    })
    .await;
    assert!((third - first).as_secs() >= 2);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn over_a_websocket_a_new_block_needs_no_call_but_that_for_its_logs() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(100)).await;
    let node = Arc::new(Node::start(scene.node.chain()).await.unwrap());
    let front = SocketFront::start(node.clone(), Duration::from_millis(30)).await;
    use_endpoints(&scene, &format!("\"{}\"", front.url));
    scene.chain_option("finality_depth = 20");
    scene.project.edit("poll_interval_ms = 20", "poll_interval_ms = 1_000_000");
    let _running = scene.follow().await;
    // The first call with any other method would never be answered.
    node.intercept(|_, params| params[0].get("blockHash").is_none().then_some(Reply::Hang));
    for _ in 0..40 {
        node.change(|chain| _ = chain.mine(1, &busy()));
        tokio::time::sleep(Duration::from_millis(25)).await;
    }
    scene.store.converge_on(&node.chain()).await;
}

#[tokio::test]
async fn g12_a_refusal_with_no_id_costs_a_batch_only_the_calls_that_it_stands_for() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(300)).await;
    scene.node.set_limits(NodeLimits { stamps_logs: false, ..NodeLimits::default() });
    let url = scene.node.url().to_owned();
    let front = axum::Router::new().fallback(move |body: String| async move {
        let answer =
            counterfoil_testkit::http().post(&url).body(body).send().await.unwrap().text().await.unwrap();
        let mut answer: Value = serde_json::from_str(&answer).unwrap();
        if let Some(reply) = answer.get_mut(2) {
            *reply = json!({"code": -32005, "message": "Too Many Requests"});
        }
        answer.to_string()
    });
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    use_endpoints(&scene, &format!("\"http://{}\"", listener.local_addr().unwrap()));
    tokio::spawn(axum::serve(listener, front).into_future());
    scene.catch_up().await;
    assert!(scene.node.take_calls()["eth_getBlockByNumber"] < 450);
}
