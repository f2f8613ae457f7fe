//! The observer and its inbox.

use super::{Station, block, converge, extended};
use counterfoil_sim::stacks::Block;
use counterfoil_testkit::{Kind, eventually, get_json, http, seeded};
use serde_json::json;
use std::time::Duration;

#[tokio::test]
async fn report_14_siblings_and_then_a_child_leave_one_block_at_each_height() {
    let mut rng = seeded();
    let a = extended(&mut rng, &[], &[1, 1, 2]);
    let b = extended(&mut rng, &a[..2], &[3, 1]);
    let (station, _running) = Station::holding(&a).await;
    converge(&station.store, &a).await;
    station.follow(&b[2..]).await;
    converge(&station.store, &b).await;
}

#[tokio::test]
async fn report_15_what_was_acknowledged_outlives_a_kill_and_a_gap_holds_the_tip_until_it_is_filled() {
    let chain = extended(&mut seeded(), &[], &[1; 6]);
    let (station, running) = Station::holding(&chain[..2]).await;
    station.push(&chain[2..3]).await;
    drop(running);

    let running = station.project.spawn("run");
    let answer = station.push_body(&chain[2].body()).await;
    assert_eq!(answer, json!({"status": "duplicate", "block_height": 3, "transactions": 1, "events": 5}));
    station.push(&chain[4..]).await;
    eventually(async || {
        let health = get_json(&station.project.url("/health")).await?.1.to_string();
        health.contains("block 4 is needed next").then_some(()).ok_or(health)
    })
    .await;
    station.settle_on(&chain[2]).await;
    converge(&station.store, &chain[..3]).await;
    drop(running);

    let _running = station.project.spawn("run");
    station.push(&chain[3..4]).await;
    converge(&station.store, &chain).await;
}

#[tokio::test]
async fn a_synced_node_that_restarts_begins_the_index_at_its_next_block_and_not_at_its_genesis() {
    let mut rng = seeded();
    let (genesis, parent) = (Block::first(&mut rng, 0, Vec::new()), Block::first(&mut rng, 500, Vec::new()));
    let pushes = [genesis, block(&mut rng, &parent, 1)];
    let (station, _running) = Station::holding(&pushes).await;
    converge(&station.store, &pushes).await;
}

#[tokio::test]
async fn a_then_b_then_a_again_needs_no_resend_even_across_a_restart() {
    let mut rng = seeded();
    let a = extended(&mut rng, &[], &[1, 2, 2, 1, 1]);
    let b = extended(&mut rng, &a[..1], &[3, 0, 3]);
    let (station, running) = Station::holding(&a[..3]).await;
    station.follow(&b[1..]).await;
    converge(&station.store, &b).await;
    drop(running);
    let _running = station.project.spawn("run");
    station.push(&a[3..]).await;
    converge(&station.store, &a).await;
}

#[tokio::test]
async fn w4_a_transaction_that_is_mined_again_one_block_lower_is_found_there() {
    let mut rng = seeded();
    let a = extended(&mut rng, &[], &[1, 0, 1]);
    let moved = a[0].child(&mut rng, a[2].txs.clone());
    let b = extended(&mut rng, &[a[0].clone(), moved], &[0, 0]);
    let (station, _running) = Station::holding(&a).await;
    station.follow(&b[1..]).await;
    let found = station.get(&format!("transactions/{}", a[2].txs[0].id())).await;
    assert_eq!(found["transaction"]["block_height"], 2);
    assert_eq!(station.get("ft-transfers?from_height=2").await["events"].as_array().unwrap().len(), 2);
    converge(&station.store, &b).await;
}

#[tokio::test]
async fn w5_a_short_side_branch_deposes_nothing() {
    let mut rng = seeded();
    let main = extended(&mut rng, &[], &[1; 11]);
    let side = extended(&mut rng, &main[..4], &[2, 2]);
    let (station, running) = Station::holding(&main[..10]).await;
    station.push(&side[4..]).await;
    station.follow(&main[10..]).await;
    converge(&station.store, &main).await;
    assert!(!running.log().contains("fork"), "{}", running.log());
}

#[tokio::test]
async fn w7_events_are_put_in_order_and_uncommitted_ones_are_dropped() {
    let chain = extended(&mut seeded(), &[], &[0, 2]);
    let (station, _running) = Station::holding(&chain[..1]).await;
    let mut body = chain[1].body();
    for event in body["events"].as_array_mut().unwrap() {
        event["committed"] = (event["event_index"] != 0).into();
    }
    station.push_body(&body).await;
    station.settle_on(&chain[1]).await;
    let amount = |tx: usize, event: usize| &chain[1].txs[tx].events[event].1["amount"];
    let row = |cursor: &str, amount| json!({"cursor": cursor, "block_height": 2, "event_type": "ft_transfer", "amount": amount});
    assert_eq!(
        station.get("ft-transfers?fields=amount").await["events"],
        json!([row("2:0", amount(0, 1)), row("2:4", amount(1, 0)), row("2:5", amount(1, 1))])
    );
}

#[tokio::test]
async fn every_other_path_gets_its_200_and_a_web_page_gets_nothing() {
    let chain = extended(&mut seeded(), &[], &[1, 1]);
    let (station, _running) = Station::holding(&chain[..1]).await;
    let paths = "new_burn_block new_mempool_tx drop_mempool_tx attachments/new new_microblocks stackerdb_chunks proposal_response not_yet_invented";
    for path in paths.split(' ') {
        assert_eq!(station.post(&format!("/{path}"), "[]".into()).await.0, 200, "{path}");
    }
    for (name, value) in
        [("Origin", "https://example.com"), ("Origin", "null"), ("Sec-Fetch-Site", "cross-site")]
    {
        let request =
            http().post(station.observer("/new_block")).header(name, value).body(chain[1].body().to_string());
        assert_eq!(request.send().await.unwrap().status(), 403);
    }
    assert_eq!(station.push_body(&chain[1].body()).await["status"], "ok");
}

#[tokio::test]
async fn an_observer_beyond_loopback_needs_a_list_of_who_may_push() {
    let station = Station::new(Kind::Sqlite, "").await;
    station.project.edit("observer = \"127.0.0.1", "observer = \"0.0.0.0");
    station.project.run("run").await.expect(2, &["observer = ", "allow"]);
}

#[tokio::test]
async fn a_body_that_is_not_a_block_gets_a_400_that_names_the_field_and_changes_nothing() {
    let chain = extended(&mut seeded(), &[], &[1, 1]);
    let (station, _running) = Station::holding(&chain[..1]).await;
    let payment = chain[1].body()["events"]
        .as_array()
        .unwrap()
        .iter()
        .position(|event| event["event_index"] == 0)
        .unwrap();
    for (pointer, value, named) in [
        ("/block_height", json!("2"), "block_height"),
        ("/block_height", json!(u64::MAX), "block_height"),
        ("/index_block_hash", json!("0x12"), "index_block_hash"),
        ("/transactions", json!(null), "transactions"),
        ("/transactions/0/raw_tx", json!("0xzz"), "raw_tx"),
        (&format!("/events/{payment}/ft_transfer_event/amount"), json!("-1"), "amount"),
        ("", json!({}), "block_height"),
    ] {
        let mut body = chain[1].body();
        *body.pointer_mut(pointer).unwrap() = value;
        let (status, answer) = station.post("/new_block", body.to_string()).await;
        assert!(status == 400 && answer["error"].as_str().unwrap().contains(named), "{pointer}: {answer}");
    }
    for body in ["", "null", "{\"block_height\":", &"[".repeat(100_000)] {
        assert_eq!(station.post("/new_block", body.into()).await.0, 400);
    }
    assert_eq!(station.push_body(&chain[1].body()).await["status"], "ok");
    converge(&station.store, &chain).await;
}

#[tokio::test]
async fn a_body_past_the_limit_is_refused_before_it_is_read() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let (station, _running) = Station::holding(&extended(&mut seeded(), &[], &[1])).await;
    let (mut socket, mut status) =
        (tokio::net::TcpStream::connect(("127.0.0.1", station.observer_port)).await.unwrap(), [0; 12]);
    socket
        .write_all(b"POST /new_block HTTP/1.1\r\nHost: localhost\r\nContent-Length: 600000000\r\n\r\n")
        .await
        .unwrap();
    socket.read_exact(&mut status).await.unwrap();
    assert_eq!(&status, b"HTTP/1.1 413");
}

#[tokio::test]
async fn a_transaction_that_does_not_decode_is_kept_raw_and_counted() {
    let mut chain = extended(&mut seeded(), &[], &[2]);
    chain[0].txs[1].raw[5] = 0x77;
    let (station, _running) = Station::holding(&chain).await;
    let odd = chain[0].txs.pop().unwrap();
    let found = station.get(&format!("transactions/{}", odd.id())).await["transaction"].take();
    assert_eq!(
        [&found["tx_type"], &found["sender"], &found["fee"]],
        [&json!("unknown"), &json!("unknown"), &json!(null)]
    );
    assert_eq!(found["raw_tx"], counterfoil::primitives::hex::encode_prefixed(&odd.raw));
    converge(&station.store, &chain).await;
    station.project.health("market", json!({"rejects": 1})).await;
    assert_eq!(station.project.succeed("status --json").await.json()["indexes"]["stacks"]["rejects"], 1);
}

#[tokio::test]
async fn a_fork_below_finality_stops_with_the_rewind_that_mends_it() {
    let mut rng = seeded();
    let a = extended(&mut rng, &[], &[1; 100]);
    let b = extended(&mut rng, &a[..3], &[1; 98]);
    let (station, running) = Station::holding(&a).await;
    converge(&station.store, &a).await;
    running.stop().await;
    let running = station.project.spawn("run");
    station.push(&b[3..]).await;
    running.logs("rewind").await;
    converge(&station.store, &a).await;
}

/// A node's pushes among forks, and the branch that wins. A fork is at most five blocks deep, and is
/// sometimes overtaken by the branch that it deposed.
pub fn forking_pushes(rng: &mut counterfoil_sim::Rng, height: usize) -> (Vec<Block>, Vec<Block>) {
    let mut chain = extended(rng, &[], &[1; 6]);
    let (mut pushes, mut deposed) = (chain.clone(), None);
    while chain.len() < height {
        let length = chain.len();
        match (deposed.take(), rng.u8(..10)) {
            (Some(earlier), 0..5) => chain = earlier,
            (_, 0..3) => {
                deposed = Some(chain.clone());
                chain.truncate(length - rng.usize(1..=5));
            }
            _ => {}
        }
        while chain.len() <= length {
            let sales = rng.usize(..3);
            chain.push(block(rng, chain.last().unwrap(), sales));
            pushes.extend(chain.last().cloned());
        }
    }
    (pushes, chain)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn kills_among_pushes_and_forks_end_in_the_canonical_table() {
    let (mut rng, station) = (seeded(), Station::new(Kind::Sqlite, "").await);
    let ((pushes, chain), mut kills) = (forking_pushes(&mut rng, 250), 0);
    let killing = async {
        loop {
            let mut running = station.project.spawn("run");
            eventually(async || {
                http().get(station.observer("/")).send().await.map_err(|error| error.to_string())
            })
            .await;
            tokio::time::sleep(Duration::from_millis(rng.u64(..150))).await;
            assert!(running.is_running(), "the run ended by itself");
            kills += 1;
        }
    };
    tokio::select! {
        () = killing => {}
        () = station.push(&pushes) => {}
    }
    let _running = station.project.spawn("run");
    converge(&station.store, &chain).await;
    assert!(kills > 0);
}
