//! Providers' limits and passing faults.

use crate::scene::{Scene, busy, busy_chain};
use counterfoil_sim::{NodeLimits, Reply, Rng, transfers};
use counterfoil_testkit::{Kind, seeded};
use serde_json::{Value, json};
use std::sync::{Arc, Mutex};

/// The first and last height of an `eth_getLogs` by range.
pub fn range(method: &str, params: &Value) -> Option<(u64, u64)> {
    let height = |name: &str| u64::from_str_radix(params[0][name].as_str()?.strip_prefix("0x")?, 16).ok();
    height("fromBlock").zip(height("toBlock")).filter(|_| method == "eth_getLogs")
}

/// Each range asked for, and whether it was refused.
type Asked = Arc<Mutex<Vec<(u64, u64, bool)>>>;

fn refuse_ranges(
    scene: &Scene,
    refusal: impl Fn(u64, u64) -> Option<String> + Send + Sync + 'static,
) -> Asked {
    let asked = Asked::default();
    let record = asked.clone();
    scene.node.intercept(move |method, params| {
        let (first, last) = range(method, params)?;
        let refusal = refusal(first, last);
        record.lock().unwrap().push((first, last, refusal.is_some()));
        refusal.map(|message| Reply::Error(-32000, message))
    });
    asked
}

#[tokio::test]
async fn report_8_a_span_limit_is_learned_from_any_wording_and_remembered() {
    let wordings: [fn(u64, u64) -> String; 3] = [
        |_, _| "computer says no".into(),
        |first, last| format!("too wide, retry with the range {first}-{last}"),
        |_, _| "eth_getLogs is limited to a 2,000 range".into(),
    ];
    for wording in wordings {
        let scene =
            Scene::new(Kind::Sqlite, busy_chain(5).mine_empty(200_000).mine(5, &busy()).clone()).await;
        let asked =
            refuse_ranges(&scene, move |first, last| (last - first >= 2000).then(|| wording(first, last)));
        scene.catch_up().await;
        let asked = asked.lock().unwrap();
        let refusals = asked.iter().filter(|(_, _, refused)| *refused).count();
        assert!(refusals < 25 && asked.len() < 300, "{refusals} refusals in {} calls", asked.len());
        for (place, (first, last, _)) in asked.iter().enumerate().filter(|(_, (_, _, refused))| *refused) {
            let retry = asked[place + 1..].iter().find(|(again, _, _)| again == first).unwrap();
            assert!(retry.1 < *last, "a retry must ask for less");
        }
    }
}

#[tokio::test]
async fn a_window_that_shrank_for_a_dense_stretch_grows_back() {
    for wording in ["query returned more than 10000 results", "computer says no"] {
        let scene = Scene::new(Kind::Sqlite, busy_chain(200).mine_empty(300_000).clone()).await;
        let asked = refuse_ranges(&scene, move |first, last| {
            (first < 200 && last - first >= 10).then(|| wording.into())
        });
        scene.catch_up().await;
        let asked = asked.lock().unwrap();
        assert!(
            asked.iter().any(|(first, last, _)| last - first > 5000) && asked.len() < 400,
            "{} calls",
            asked.len()
        );
    }
}

#[tokio::test]
async fn limits_on_results_and_batches_lose_nothing() {
    for batch_calls in [0, 7] {
        let crowded = transfers(300..=300, 50);
        let scene = Scene::new(
            Kind::Sqlite,
            busy_chain(300).mine(1, &crowded).mine(100, &busy()).mine(1, &crowded).clone(),
        )
        .await;
        scene.node.set_limits(NodeLimits { results: 100, batch_calls, ..NodeLimits::default() });
        scene.catch_up().await;
    }
}

#[tokio::test]
async fn logs_with_no_timestamp_get_their_blocks_time() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(400).mine_empty(2000).mine(5, &busy()).clone()).await;
    scene.node.set_limits(NodeLimits { stamps_logs: false, ..NodeLimits::default() });
    scene.catch_up().await;
    assert!(
        scene.node.take_calls()["eth_getBlockByNumber"] < 1100,
        "only blocks with logs, and quiet ones near the tip, need a header"
    );
}

#[tokio::test]
async fn g1_passing_faults_are_retried_and_none_is_stored() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(2000)).await;
    scene.node.change(|chain| chain.finality_depth = Some(5));
    scene.node.set_limits(NodeLimits { span_blocks: 50, ..NodeLimits::default() });
    let rng: Mutex<Rng> = Mutex::new(seeded());
    scene.node.intercept(move |_, _| {
        Some(match rng.lock().unwrap().u8(..120) {
            0 => Reply::Http(502, "<html>Bad Gateway</html>".into()),
            1 => Reply::Http(200, r#"{"jsonrpc":"2.0","id":1,"result":[{"addr"#.into()),
            2 => Reply::Http(200, r#"{"jsonrpc":"2.0","id":0,"result":[]}"#.into()),
            3 => Reply::Http(429, String::new()),
            4 => Reply::Error(-32603, "internal error".into()),
            5 => Reply::Result(json!(null)),
            6 => Reply::Result(json!([{"address": 5}])),
            _ => return None,
        })
    });
    scene.catch_up().await;
}

/// Catches up over a long quiet stretch, while one header in `period` gets a `refusal`.
async fn catch_up_with_headers_refused(period: u32, refusal: fn() -> Reply) {
    let scene = Scene::new(Kind::Sqlite, busy_chain(5).mine_empty(500).clone()).await;
    let headers = Mutex::new(1..);
    scene.node.intercept(move |method, _| {
        (method == "eth_getBlockByNumber" && headers.lock().unwrap().next()? % period == 0).then(refusal)
    });
    scene.catch_up().await;
}

#[tokio::test]
async fn g12_a_long_batch_gets_through_a_provider_that_refuses_some_of_each() {
    catch_up_with_headers_refused(40, || Reply::Error(-32603, "internal error".into())).await;
}

#[tokio::test]
async fn g12_many_headers_get_through_a_provider_that_refuses_every_few_requests_whole() {
    catch_up_with_headers_refused(150, || Reply::Http(429, String::new())).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_hang_and_an_oversized_answer_are_retried_with_less() {
    use counterfoil::{
        Cursor, Step, Stream, StreamOptions,
        evm::{EvmChain, Rpc, RpcOptions, Selector},
    };
    let (node, asked) = (counterfoil_sim::Node::start(busy_chain(300)).await.unwrap(), Mutex::new(0));
    node.intercept(move |method, params| {
        let mut asked = range(method, params).map(|_| asked.lock().unwrap())?;
        *asked += 1;
        match *asked {
            1 => Some(Reply::Hang),
            2 => Some(Reply::Http(200, " ".repeat(30 << 20))),
            _ => None,
        }
    });
    let options = RpcOptions { request_timeout: std::time::Duration::from_secs(2), ..RpcOptions::default() };
    let logs = Rpc::with_options(node.url(), options).unwrap().logs(Selector::default().into());
    let (mut stream, mut count) = (
        Stream::new(logs, Cursor::starting_at(0), StreamOptions { once: true, ..StreamOptions::default() }),
        0,
    );
    while let Some(Step::Page(page)) = stream.next().await.unwrap() {
        count += page.batch.record_count();
    }
    assert_eq!(count, counterfoil_testkit::transfer_rows(&node.chain()).len());
}
