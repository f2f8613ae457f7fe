//! An index as a Portal.

use crate::{
    index::Served,
    scene::{busy, busy_chain},
};
use counterfoil::primitives::{B256, hex};
use counterfoil_sim::{Chain, SimLog, TOKEN, mainnet};
use counterfoil_testkit::{get_json, http, repository, tool, transfer_rows};
use serde_json::{Value, json};

const INDEX: &str = "index = { path = \"index\", segment_kib = 8 }";
const STREAM: &str = "/datasets/main/stream";

fn query(more: Value) -> Value {
    let mut query = json!({"type": "evm", "fields": {"block": {"number": true, "hash": true}}});
    query.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    query
}

async fn lines(served: &Served, route: &str, more: Value) -> Vec<Value> {
    let response = http().post(served.project.url(route)).body(query(more).to_string()).send().await.unwrap();
    assert_eq!(response.status(), 200);
    serde_json::Deserializer::from_slice(&response.bytes().await.unwrap())
        .into_iter()
        .map(Result::unwrap)
        .collect()
}

fn numbered(chain: &Chain, height: u64) -> Value {
    json!({"number": height, "hash": chain.hash(height)})
}

#[tokio::test]
async fn selectors_relations_and_fields_give_what_the_chain_has() {
    let chain = Chain::new(1).mine(100, &mainnet(60)).clone();
    let served = Served::start(chain.clone(), INDEX).await;
    let topic = chain.block(3).unwrap().logs.iter().find_map(|log| log.topics.get(2).copied()).unwrap();
    let fields = json!({
        "block": {"number": true, "hash": true, "parentHash": true, "timestamp": true, "miner": false}, "transaction": {"hash": true},
        "log": {"logIndex": true, "transactionIndex": true, "transactionHash": true, "address": true, "topics": true, "data": true},
    });
    let selectors = json!([{"address": [TOKEN.to_string(), "0xnonsense"], "transaction": true, "transactionLogs": true}, {"topic2": [topic], "topic1": null}, {"topic0": []}]);
    let expected = chain.blocks().filter_map(|block| {
        let mut parents = Vec::from_iter(block.logs.iter().filter(|log| log.address == TOKEN).map(|log| log.transaction_hash));
        parents.dedup();
        let shown = |log: &SimLog| {
            json!({
                "logIndex": log.log_index, "transactionIndex": log.transaction_index, "transactionHash": log.transaction_hash,
                "address": hex::encode_prefixed(log.address), "topics": log.topics, "data": hex::encode_prefixed(&log.data),
            })
        };
        let logs = Value::from_iter(block.logs.iter().filter(|log| parents.contains(&log.transaction_hash) || log.topics.get(2) == Some(&topic)).map(shown));
        let header = json!({"number": block.height, "hash": block.hash, "parentHash": block.parent_hash, "timestamp": block.timestamp});
        let mut line = json!({"header": header, "logs": logs, "transactions": Value::from_iter(parents.iter().map(|hash| json!({"hash": hash})))});
        line.as_object_mut().unwrap().retain(|_, items| *items != json!([]));
        (line.get("logs").is_some() || block.height > 36).then_some(line)
    });
    assert_eq!(
        lines(&served, STREAM, json!({"fields": fields, "logs": selectors})).await,
        Vec::from_iter(expected)
    );

    // What the decoder of Pipes asks for.
    let fields = json!({"block": {"number": true}, "log": {"address": true}, "transaction": {"hash": true, "from": true, "to": true, "sighash": true}});
    let answer = lines(
        &served,
        STREAM,
        json!({"fields": fields, "logs": [{"transaction": true}], "fromBlock": 5, "toBlock": 5}),
    )
    .await;
    assert!(answer[0]["logs"].is_array() && answer[0].get("transactions").is_none());
}

#[tokio::test]
async fn the_last_block_covered_is_always_sent_and_a_204_comes_only_after_a_wait() {
    let chain = busy_chain(10).mine_empty(990).clone();
    let served = Served::start(chain.clone(), INDEX).await;
    let header = |height| json!({"header": numbered(&chain, height)});
    assert_eq!(
        lines(&served, "/datasets/main/finalized-stream", json!({"fromBlock": 20, "logs": [{}]})).await.pop(),
        Some(header(936))
    );
    assert_eq!(
        lines(&served, STREAM, json!({"fromBlock": 20})).await,
        Vec::from_iter((937..=1000).map(header))
    );
    assert_eq!(
        lines(&served, STREAM, json!({"fromBlock": 1, "toBlock": 9, "includeAllBlocks": true})).await,
        Vec::from_iter((1..=9).map(header))
    );
    assert_eq!(
        lines(&served, STREAM, json!({"fromBlock": 20, "toBlock": 30})).await,
        [json!({"header": {"number": 30, "hash": B256::ZERO}})]
    );
    assert_eq!(
        lines(&served, STREAM, json!({"fromBlock": 31, "toBlock": 936, "parentBlockHash": B256::ZERO})).await,
        [header(936)]
    );

    let unjudged = query(json!({"fromBlock": 31, "parentBlockHash": B256::repeat_byte(7)}));
    assert_eq!(
        served.post(STREAM, unjudged).await.0,
        409,
        "it may be an orphan's, from before the index was rebuilt"
    );

    let next = query(json!({"fromBlock": 1001, "parentBlockHash": chain.hash(1000)})).to_string();
    let (began_at, response) =
        (std::time::Instant::now(), http().post(served.project.url(STREAM)).body(next).send().await.unwrap());
    assert!(response.status() == 204 && began_at.elapsed().as_secs() >= 4);
    let told = ["head-number", "finalized-head-number", "finalized-head-hash"]
        .map(|name| response.headers()[format!("x-sqd-{name}")].to_str().unwrap());
    assert_eq!(told, ["1000", "936", &chain.hash(936).unwrap().to_string()]);

    for (route, expected) in [
        ("head", numbered(&chain, 1000)),
        ("finalized-head", numbered(&chain, 936)),
        ("metadata", json!({"dataset": "main", "aliases": [], "real_time": true, "start_block": 0})),
        (&format!("timestamps/{}/block", chain.block(7).unwrap().timestamp), json!({"block_number": 7})),
        (&format!("timestamps/{}/block", chain.block(7).unwrap().timestamp + 1), json!({"block_number": 8})),
        ("timestamps/0/block", json!({"block_number": 0})),
    ] {
        assert_eq!(
            get_json(&served.project.url(&format!("/datasets/main/{route}"))).await,
            Ok((200, expected))
        );
    }
    assert_eq!(
        get_json(&served.project.url("/datasets/main/timestamps/99999999999/block")).await.unwrap().0,
        404
    );
}

#[tokio::test]
async fn hints_ascend_from_a_block_that_the_client_holds_even_once_the_fork_is_final() {
    let old = busy_chain(100);
    let served = Served::start(old.clone(), INDEX).await;
    let orphaned = query(json!({"fromBlock": 101, "parentBlockHash": old.hash(100)}));
    // An older and deeper fork must not lower the hints.
    for (depth, blocks, first_hint) in [(9, 9, 36), (5, 5, 36), (0, 100, 95)] {
        served.node.change(|chain| _ = chain.orphan(depth).mine(blocks, &busy()));
        served.caught_up().await;
        let chain = served.node.chain();
        let finalized_head = served.project.url("/datasets/main/finalized-head");
        counterfoil_testkit::eventually(async || {
            get_json(&finalized_head).await?.1["number"]
                .as_u64()
                .filter(|height| *height + 64 == chain.tip_height())
                .ok_or(String::new())
        })
        .await;
        let hints = Value::from_iter((first_hint..=100).map(|height| numbered(&chain, height)));
        assert_eq!(served.post(STREAM, &orphaned).await, (409, json!({"previousBlocks": hints})));
    }
}

#[tokio::test]
async fn what_is_not_held_or_malformed_gets_a_400_that_says_what_is_held() {
    let served = Served::start(
        busy_chain(20),
        &format!("start_height = 10\nindex = {{ path = \"index\", addresses = \"{TOKEN}\" }}"),
    )
    .await;
    for (more, phrase) in [
        (json!({"transactions": [{}]}), "holds logs"),
        (json!({"traces": [{}]}), "holds logs"),
        (json!({"stateDiffs": [{}]}), "holds logs"),
        (json!({"logs": [{"transactionTraces": true}]}), "holds logs"),
        (json!({"fields": {"block": {"miner": true}}}), "`miner`"),
        (json!({"type": "solana"}), "evm"),
        (json!({"fromBlock": 15, "toBlock": 14}), "toBlock"),
        (json!({"colour": 1}), "colour"),
        (json!({"fromBlock": 9}), "begins at block 10"),
        (json!({"fromBlock": 10, "logs": [{}]}), "does not hold the logs of every contract"),
    ] {
        let (status, answer) = served.post(STREAM, query(more)).await;
        assert!(status == 400 && answer["error"].as_str().unwrap().contains(phrase), "{status} {answer}");
    }
    assert_eq!(served.post("/datasets/other/stream", query(json!({}))).await.0, 404);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn sqd_py_reads_every_log() {
    let chain = busy_chain(300).mine_empty(3000).mine(100, &busy()).clone();
    let (python, served) = (tool("sqd").join("bin/python"), Served::start(chain.clone(), INDEX).await);
    let mut reader = std::process::Command::new(python);
    reader.arg(repository().join("scripts/read_portal.py")).args([
        &served.project.url(""),
        "main",
        &TOKEN.to_string(),
        "3400",
    ]);
    let rows = counterfoil_testkit::Running::start(&mut reader).finish().await.expect(0, &[]).json();
    let row =
        |row: &Vec<String>| json!([row[0].parse::<u64>().unwrap(), row[1].parse::<u64>().unwrap(), row[3]]);
    assert_eq!(rows, Value::from_iter(transfer_rows(&chain).iter().map(row)));
}
