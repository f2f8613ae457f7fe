//! Guarantees 12 and 14: it finishes on any plan, and no single answer ends or cripples a run.

use crate::run::{
    Consumer, assert_same, catch_up, chain, connect, dense, expected, node, of, once, range, read, sparse,
    total_calls,
};
use counterfoil_core::{Error, Source, State, StreamOptions};
use counterfoil_evm::EvmChain;
use counterfoil_sim::{History, Meter, Node, NodeLimits, PLANS, Reply, Rng, TOKEN};
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::time::Duration;
use tokio::time::Instant;

#[tokio::test(start_paused = true)]
async fn g14_every_plan_is_read_to_the_tip_and_wastes_under_a_fifth_of_its_calls() {
    for (name, plan) in PLANS {
        for (content, blocks) in [(dense(), 1500), (sparse(40), 3000), (dense(), 100)] {
            let node = node(chain(blocks, &content), plan);
            let began_at = Instant::now();
            assert!(!catch_up(&node, name).await, "{name} was caught");
            let (refused, calls) = (node.calls_over_the_meter(), total_calls(&node));
            assert!(began_at.elapsed().as_secs() < 200, "{name}, {blocks} blocks: {:?}", began_at.elapsed());
            assert!(refused * 5 < calls, "{name}, {blocks} blocks: {refused} of {calls} calls refused");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn g14_the_tip_goes_before_a_backfill() {
    let node =
        node(chain(200_000, &sparse(5000)), NodeLimits { true_blooms: false, ..NodeLimits::ALCHEMY_FREE });
    let rpc = connect(&[&node]);
    let mut backfill = Consumer::new(rpc.logs(of([TOKEN])), 0, once());
    let mut tip = Consumer::new(rpc.logs(of([TOKEN])), 200_000, StreamOptions::default());
    let following = async {
        tip.follow(Duration::from_secs(60)).await;
        for _ in 0..10 {
            node.change(|chain| _ = chain.mine(1, &dense()));
            tip.follow(Duration::from_secs(3)).await;
            assert_same(
                &tip.held,
                &expected(&node.chain(), &[TOKEN], 200_000),
                "three seconds after a block",
            );
        }
    };
    tokio::select! {
        () = following => {}
        ended = backfill.finish() => panic!("the backfill ended with {ended:?}"),
    }
    assert!(backfill.stream.trail().cursor().next_height > 1000);
}

#[tokio::test(start_paused = true)]
async fn g12_a_quota_that_is_spent_for_a_while_shows_in_health_and_loses_no_work() {
    let node = node(chain(3000, &sparse(10)), NodeLimits { span_blocks: 10, ..NodeLimits::default() });
    let began_at = Instant::now();
    let spent = Mutex::new((0, 0));
    node.intercept(move |_, _| {
        let mut spent = spent.lock();
        let minute = began_at.elapsed().as_secs() / 60;
        *spent = (minute, if spent.0 == minute { spent.1 + 1 } else { 1 });
        (spent.1 > 100).then(|| Reply::Http(429, "100 calls a minute".into()))
    });
    let mut consumer = Consumer::new(connect(&[&node]).logs(of([TOKEN])), 0, once());
    consumer.follow(Duration::from_secs(50)).await;
    let report = consumer.stream.health().report();
    assert!(report.state == State::RateLimited && report.reason.unwrap().contains("100 calls a minute"));
    consumer.finish().await.unwrap();
    assert_same(&consumer.held, &expected(&node.chain(), &[TOKEN], 0), "a quota");
    assert!(began_at.elapsed() < Duration::from_secs(25 * 60), "{:?}", began_at.elapsed());
}

#[tokio::test(start_paused = true)]
async fn g12_calls_that_fail_at_random_cost_only_themselves() {
    let refusals: [fn() -> Reply; 5] = [
        || Reply::Error(429, "Too Many Requests".into()),
        || Reply::Error(-32000, "unknown block".into()),
        || Reply::Error(-32603, "internal error".into()),
        || Reply::Error(4444, "pruned history unavailable".into()),
        || Reply::Result(Value::Null),
    ];
    let limits = NodeLimits { span_blocks: 100, stamps_logs: false, ..NodeLimits::default() };
    for (refusal, seed) in refusals.into_iter().zip(0..) {
        let node = node(chain(2000, &sparse(2)), limits);
        catch_up(&node, "no faults").await;
        let least = total_calls(&node);
        let rng = Mutex::new(Rng::with_seed(seed));
        // A null for logs is a short answer, which other tests are about.
        node.intercept(move |method, _| {
            (rng.lock().f64() < 0.1 && (seed < 4 || method != "eth_getLogs")).then(refusal)
        });
        let began_at = Instant::now();
        catch_up(&node, &format!("refusal {seed}")).await;
        let calls = total_calls(&node);
        assert!(
            calls < least * 2 && began_at.elapsed().as_secs() < 60,
            "refusal {seed}: {calls} calls for {least}, in {:?}",
            began_at.elapsed()
        );
    }
}

/// Has the node give `fault` to the calls that it `picks`, for `time` from its call number `first`.
fn outage(
    node: &Node,
    first: u32,
    time: Duration,
    fault: impl Fn(&str) -> Option<Reply> + Send + Sync + 'static,
) {
    let state = Mutex::new((0, None));
    node.intercept(move |method, _| {
        let reply = fault(method)?;
        let mut state = state.lock();
        state.0 += 1;
        (state.0 > first && state.1.get_or_insert_with(Instant::now).elapsed() <= time).then_some(reply)
    });
}

#[tokio::test(start_paused = true)]
async fn g12_a_passing_fault_is_not_learned_as_a_limit() {
    let faults: [fn() -> Reply; 7] = [
        || Reply::Error(-32603, "internal error".into()),
        || Reply::Http(503, "connection timeout".into()),
        || Reply::Error(-32000, "failed to fetch block range after 3 attempts".into()),
        || Reply::Http(522, "<html>Connection timed out. Error code 522</html>".into()),
        || Reply::Error(4444, "pruned history unavailable".into()),
        || Reply::Http(401, "unauthorized".into()),
        || Reply::Error(-32600, "batch too large".into()),
    ];
    let node = node(
        chain(30_000, &sparse(20)),
        NodeLimits { stamps_logs: false, true_blooms: false, ..NodeLimits::default() },
    );
    let cost = async |case: &str| {
        let rpc = connect(&[&node]);
        assert_same(
            &read(&rpc, of([TOKEN]), 0).await.expect(case),
            &expected(&node.chain(), &[TOKEN], 0),
            case,
        );
        (node.take_calls()["eth_getLogs"], rpc.vitals()[0].report().requests)
    };
    let (least_ranges, least_requests) = cost("no fault").await;
    for (place, fault) in faults.into_iter().enumerate() {
        for (method, first, time_ms) in [
            ("eth_getLogs", 2, 0),
            ("eth_getLogs", 8, 500),
            ("eth_getBlockByNumber", 300, 500),
            ("", 40, 4000),
        ] {
            outage(&node, first, Duration::from_millis(time_ms), move |called| {
                called.starts_with(method).then(fault)
            });
            let case = format!("fault {place} of `{method}` for {time_ms} ms");
            let (ranges, requests) = cost(&case).await;
            assert!(
                ranges < least_ranges + 50 + time_ms / 25 && requests < least_requests + 300,
                "{case}: {ranges} for {least_ranges}, {requests} for {least_requests}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn g12_a_limit_that_is_lifted_is_found_to_be() {
    let node = node(
        chain(2_000_000, &sparse(1 << 40)),
        NodeLimits { span_blocks: 10, batch_calls: 2, ..NodeLimits::default() },
    );
    let mut consumer = Consumer::new(
        connect(&[&node]).logs(of([TOKEN])),
        0,
        StreamOptions { end_height: Some(100_000), ..once() },
    );
    consumer.follow(Duration::from_secs(10)).await;
    node.set_limits(NodeLimits::default());
    node.take_calls();
    consumer.finish().await.unwrap();
    assert!(total_calls(&node) < 1500);
}

#[tokio::test(start_paused = true)]
async fn g12_a_wide_range_is_narrowed_however_it_is_refused() {
    let refusals: [fn() -> Reply; 5] = [
        || Reply::Error(-32016, "no reason".into()),
        || Reply::Error(-32603, "internal error".into()),
        || Reply::Http(502, "<html>Bad Gateway</html>".into()),
        || Reply::Http(403, "forbidden".into()),
        || Reply::Http(429, "too dear".into()),
    ];
    for (place, refusal) in refusals.into_iter().enumerate() {
        let node = node(chain(20_000, &sparse(1000)), NodeLimits::default());
        node.intercept(move |method, params| {
            range(method, params).filter(|(first, last)| last - first >= 500).map(|_| refusal())
        });
        let began_at = Instant::now();
        catch_up(&node, &format!("refusal {place}")).await;
        let ranges = node.take_calls()["eth_getLogs"];
        assert!(
            ranges < 700 && began_at.elapsed().as_secs() < 1800,
            "refusal {place}: {ranges} in {:?}",
            began_at.elapsed()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn g12_it_stops_only_when_every_endpoint_has_refused_alike_for_a_while() {
    let pruned = NodeLimits { history: History::From(900), ..NodeLimits::default() };
    let [good, old, older, locked] =
        [NodeLimits::default(), pruned, pruned, pruned].map(|limits| node(chain(1000, &dense()), limits));
    locked.intercept(|_, _| Some(Reply::Http(401, "unauthorized".into())));
    for bad in [&old, &locked] {
        outage(&good, 6, Duration::from_secs(60), |_| Some(Reply::Http(502, String::new())));
        assert_eq!(read(&connect(&[&good, bad]), of([TOKEN]), 0).await.unwrap().len(), 2000);
    }
    let began_at = Instant::now();
    let ended = read(&connect(&[&old, &older]), of([TOKEN]), 0).await;
    assert!(matches!(&ended, Err(Error::Refused(why)) if why.contains("`start_height = 900`")), "{ended:?}");
    assert!(began_at.elapsed().as_secs() >= 10);
    let mut waiting = Consumer::new(connect(&[&old, &locked]).logs(of([TOKEN])), 0, StreamOptions::default());
    waiting.follow(Duration::from_secs(600)).await;
    assert!(read(&connect(&[&old, &locked]), of([TOKEN]), 0).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn g5_a_missing_finalized_tag_is_believed_only_when_it_repeats_and_is_asked_for_again() {
    let mut slow_to_finalize = chain(2000, &dense());
    slow_to_finalize.finality_depth = Some(1900);
    let node = node(slow_to_finalize, NodeLimits::default());
    let refusals: [(fn() -> Reply, u64); 4] = [
        (|| Reply::Error(-32603, "internal error".into()), 0),
        (|| Reply::Error(-32603, "internal error".into()), 6000),
        (|| Reply::Result(Value::Null), 500),
        (|| Reply::Error(-32602, "invalid block tag".into()), 0),
    ];
    for (refusal, time_ms) in refusals {
        let until = Instant::now() + Duration::from_millis(time_ms + 100);
        node.intercept(move |_, params| (params[0] == "finalized" && Instant::now() < until).then(refusal));
        let mut consumer = Consumer::new(
            connect(&[&node]).logs(of([TOKEN])),
            0,
            StreamOptions { finalized_only: true, ..once() },
        );
        consumer.finish().await.unwrap();
        assert_eq!(consumer.held.len(), 200);
    }
    node.change(|chain| chain.finality_depth = Some(5));
    node.intercept(|_, params| {
        (params[0] == "finalized").then(|| Reply::Error(-32603, "internal error".into()))
    });
    let mut consumer = Consumer::new(connect(&[&node]).logs(of([TOKEN])), 0, StreamOptions::default());
    consumer.follow(Duration::from_secs(40)).await;
    assert_eq!(consumer.stream.health().report().finalized_height, Some(1700));
    node.intercept(|_, _| None);
    consumer.follow(Duration::from_secs(60)).await;
    assert_eq!(consumer.stream.health().report().finalized_height, Some(1995));
}

#[tokio::test(start_paused = true)]
async fn g14_it_follows_a_plan_that_serves_only_the_newest_blocks() {
    for finality_depth in [Some(64), Some(1000), None] {
        let node = node(chain(5000, &sparse(3)), NodeLimits::CHAINSTACK_FREE);
        node.change(|chain| chain.finality_depth = finality_depth);
        let source = connect(&[&node]).logs(of([TOKEN]));
        let mut consumer = Consumer::new(source, 5000, StreamOptions::default());
        for _ in 0..200 {
            consumer.follow(Duration::from_secs(12)).await;
            node.change(|chain| _ = chain.mine(1, &sparse(3)));
        }
        consumer.follow(Duration::from_secs(12)).await;
        assert_same(&consumer.held, &expected(&node.chain(), &[TOKEN], 5000), &format!("{finality_depth:?}"));
        let ended = read(&connect(&[&node]), of([TOKEN]), 0).await;
        assert!(
            matches!(&ended, Err(Error::Refused(why)) if why.contains("`start_height = 5074`")),
            "{ended:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_date_is_found_on_a_node_whose_older_history_has_expired() {
    let node = node(
        chain(100_000, &sparse(1000)),
        NodeLimits { history: History::From(60_000), ..NodeLimits::default() },
    );
    let time_of = |height| node.chain().block(height).unwrap().timestamp;
    let source = connect(&[&node]).logs(of([TOKEN]));
    for (seconds, height) in
        [(time_of(60_000), 60_000), (time_of(60_001) - 5, 60_001), (time_of(99_999), 99_999)]
    {
        assert_eq!(source.height_at(seconds).await.unwrap(), height);
    }
    assert!(
        source.height_at(time_of(59_999)).await.unwrap_err().to_string().contains("begins at block 60000")
    );
    let held = read(&connect(&[&node]), of([TOKEN]), 60_000).await.unwrap();
    assert_same(&held, &expected(&node.chain(), &[TOKEN], 60_000), "from its first block");
}

#[tokio::test(start_paused = true)]
async fn g6_receipts_come_by_whichever_way_the_node_has() {
    let infura = NodeLimits::INFURA_FREE.meter.unwrap();
    let dear_receipts = Some(Meter { units_per_s: 50_000.0, ..infura });
    for (meter, lacks) in [(None, "by hash"), (None, "of blocks"), (dear_receipts, "")] {
        let node = node(chain(40, &sparse(3)), NodeLimits { meter, ..NodeLimits::default() });
        node.intercept(move |method, params| match (method, lacks) {
            ("eth_getLogs", _) => Some(Reply::Result(json!([]))),
            ("eth_getBlockReceipts", "by hash") if params[0].as_str()?.len() < 66 => None,
            ("eth_getBlockReceipts", "by hash" | "of blocks") => Some(Reply::Result(Value::Null)),
            _ => None,
        });
        catch_up(&node, lacks).await;
    }
}
