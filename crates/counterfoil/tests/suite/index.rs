//! The index: filling it, reading it near and far, and what it refuses.

use crate::{
    kills::{forking_chain, kill_among_forks},
    scene::{Scene, busy, busy_chain, chain_section, project, receipt, transfers_section},
};
use counterfoil::primitives::{Address, hex};
use counterfoil_sim::{Chain, Node, Recording, Reply, SimLog, TOKEN, mainnet, transfers};
use counterfoil_testkit::{Kind, Project, Running, Store, eventually, get_json, http, transfer_rows};
use serde_json::{Value, json};
use std::{io::Write, time::Duration};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// Small segments, so that a short chain has many.
const SMALL: &str = "index = { path = \"index\", segment_kib = 8 }";

/// A process that keeps and serves an index of a node's chain, and has no pipeline.
pub struct Served {
    pub node: Node,
    pub project: Project,
    pub running: Option<Running>,
}

impl Served {
    pub async fn start(chain: Chain, lines: &str) -> Self {
        let (node, project) = (Node::start(chain).await.unwrap(), project());
        project.configure(&format!("{}{lines}\n", chain_section(node.url())));
        let served = Self { node, running: Some(project.spawn("run")), project };
        served.caught_up().await;
        served
    }

    pub async fn caught_up(&self) {
        let chain = self.node.chain();
        let feed = format!(
            "/chains/main/feed?height={}&hash={}",
            chain.tip_height(),
            chain.hash(chain.tip_height()).unwrap()
        );
        eventually(async || {
            let info = get_json(&self.project.url(&feed)).await?.1;
            (info["standing"] == "canonical" || info["code"] == "AUTHENTICATION_ERROR")
                .then_some(())
                .ok_or(info.to_string())
        })
        .await;
    }

    async fn logs(&self, query: &str) -> (u16, Value) {
        get_json(&self.project.url(&format!("/chains/main/v1/index/logs?{query}"))).await.unwrap()
    }

    pub async fn post(&self, route: &str, body: impl ToString) -> (u16, Value) {
        let response = http().post(self.project.url(route)).body(body.to_string()).send().await.unwrap();
        (
            response.status().as_u16(),
            serde_json::from_slice(&response.bytes().await.unwrap()).unwrap_or_default(),
        )
    }

    /// A project whose pipeline `token` reads this index, with these further lines for its chain.
    async fn consumer(&self, lines: &str) -> (Project, Store) {
        let (project, store) = (project(), Store::start(Kind::Sqlite).await);
        let chain = format!(
            "[chains.main]\nkind = \"evm\"\nupstream = \"{}\"\n{lines}\n",
            self.project.url("/chains/main")
        );
        project.configure(&(chain + &transfers_section("token", &store.sink(), "transfers")));
        (project, store)
    }
}

fn cursors(page: &Value) -> Vec<String> {
    page["logs"]
        .as_array()
        .unwrap_or_else(|| panic!("{page}"))
        .iter()
        .map(|row| row["cursor"].as_str().unwrap().to_owned())
        .collect()
}

fn cursors_where(chain: &Chain, wanted: impl Fn(&SimLog) -> bool) -> Vec<String> {
    let of_block = |block: std::sync::Arc<counterfoil_sim::Block>| {
        block
            .logs
            .iter()
            .filter(|log| wanted(log))
            .map(|log| format!("{}:{}", block.height, log.log_index))
            .collect::<Vec<_>>()
    };
    chain.blocks().flat_map(of_block).collect()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn g1_kills_among_forks_seals_and_merges_lose_nothing() {
    let scene = Scene::new(Kind::Sqlite, forking_chain()).await;
    scene.chain_option("index = { path = \"index\", segment_kib = 1 }");
    kill_among_forks(&scene, 150, 100).await;
    scene.project.succeed("reset token --yes").await;
    scene.catch_up().await;
    let count = |folder: &str| scene.project.path(folder).read_dir().unwrap().count();
    assert!(count("index/segments") > 2 * count("index/directory"), "runs have been merged");
}

#[tokio::test]
async fn a_new_or_reset_pipeline_makes_no_rpc_calls() {
    let scene = Scene::new(Kind::Sqlite, Chain::new(1).mine(200, &mainnet(40)).clone()).await;
    scene.chain_option(SMALL);
    scene.catch_up().await;
    scene.project.succeed("reset token --yes").await;
    scene.node.take_calls();
    scene.catch_up().await;
    assert!(!scene.node.take_calls().contains_key("eth_getLogs"));

    scene.project.succeed("reset token --yes").await;
    scene.node.intercept(|_, _| Some(Reply::Http(503, String::new())));
    let _running = scene.follow().await;
    scene.project.health("main", json!({"state": "retrying"})).await;
}

#[tokio::test]
async fn g3_a_remote_consumer_and_a_replica_follow_forks_running_or_switched_off() {
    let served = Served::start(busy_chain(300).mine_empty(3).clone(), SMALL).await;
    for lines in ["", SMALL, &format!("index = {{ path = \"index\", addresses = \"{TOKEN}\" }}")] {
        let (project, store) = served.consumer(lines).await;
        let mut running = Some(project.spawn("run"));
        for (switched_off, quiet) in [(false, false), (false, true), (true, false), (true, true)] {
            served.node.change(|chain| _ = chain.mine(5, &busy()).mine_empty(2));
            store.converge_on(&served.node.chain()).await;
            running.take_if(|_| switched_off);
            served.node.change(|chain| {
                _ = if quiet { chain.orphan(4).mine_empty(5) } else { chain.orphan(4).mine(5, &busy()) }
            });
            served.caught_up().await;
            running.get_or_insert_with(|| project.spawn("run"));
            store.converge_on(&served.node.chain()).await;
            project
                .health("token", json!({"checkpoint": receipt(&transfer_rows(&served.node.chain()))}))
                .await;
        }
    }
}

/// The index was off for so long that it reads the new branch by range, and has no header where the
/// consumer's last event was.
#[tokio::test]
async fn g3_a_fork_is_seen_where_the_index_keeps_no_header() {
    let mut served = Served::start(busy_chain(100), SMALL).await;
    let (project, store) = served.consumer("").await;
    project.succeed("run --once").await;
    served.running = None;
    served.node.change(|chain| _ = chain.orphan(5).mine_empty(2000));
    served.running = Some(served.project.spawn("run"));
    served.caught_up().await;
    project.succeed("run --once").await;
    assert_eq!(store.transfers().await, transfer_rows(&served.node.chain()));

    project.succeed("reset token --yes").await;
    project.edit("[pipelines.token]\n", "[pipelines.token]\nend_height = 777\n");
    project.succeed("run").await;
    assert_eq!(store.transfers().await, transfer_rows(&served.node.chain()));
}

#[tokio::test]
async fn g7_report_20_a_restart_catches_up_in_one_question_and_a_quiet_feed_is_waited_on() {
    let served = Served::start(busy_chain(1).mine_empty(300_000).clone(), SMALL).await;
    let (project, store) = served.consumer("").await;
    let proxy = counterfoil_testkit::HttpProxy::start(served.project.port).await;
    project.edit(&format!(":{}/chains", served.project.port), &format!(":{}/chains", proxy.port));
    project.succeed("run --once").await;
    let questions = std::sync::Arc::new(std::sync::Mutex::new(0));
    let counter = questions.clone();
    proxy.rule(move |body| {
        *counter.lock().unwrap() += usize::from(body.contains("\"wait_ms\":0"));
        *counter.lock().unwrap() += 100 * usize::from(body.contains("\"wait_ms\":3000"));
        counterfoil_testkit::Passage::Pass
    });
    let (before, running) = (std::fs::read(store.path()).unwrap(), project.spawn("run"));
    project.health("token", json!({"scanned_height": 300_001, "last_delivered_height": 1})).await;
    for _ in 0..20 {
        served.node.change(|chain| _ = chain.mine_empty(1));
        tokio::time::sleep(Duration::from_millis(30)).await;
    }
    project.health("token", json!({"scanned_height": 300_021, "blocks_behind": 0})).await;
    let asked = *questions.lock().unwrap();
    assert!(asked % 100 <= 2 && asked / 100 < 8, "{asked}");
    running.stop().await;
    assert!(std::fs::read(store.path()).unwrap() == before, "nothing was written, not even a scan mark");
}

#[tokio::test]
async fn g4_a_consumer_ahead_of_the_index_waits() {
    let mut served = Served::start(busy_chain(300), SMALL).await;
    let (project, store) = served.consumer("").await;
    let _running = project.spawn("run");
    store.converge_on(&served.node.chain()).await;
    served.running.take().unwrap().stop().await;
    served.project.succeed("reset main --yes").await;
    assert!(!served.project.path("index/segments").exists());
    let whole = served.node.chain();
    served.node.change(|chain| _ = chain.orphan(200));
    served.running = Some(served.project.spawn("run"));
    served.caught_up().await;
    project.health("token", json!({"state": "source_behind"})).await;
    assert_eq!(store.transfers().await, transfer_rows(&whole));

    served.running = None;
    served.node.set_chain(whole.clone().mine(5, &busy()).clone());
    let status = served.project.succeed("status --json").await.json()["indexes"]["main"].take();
    assert_eq!((&status["scanned_height"], &status["tip_height"]), (&json!(100), &json!(305)));
    served.running = Some(served.project.spawn("run"));
    store.converge_on(&served.node.chain()).await;
    project.health("token", json!({"rollbacks": 0, "state": "tailing"})).await;
}

#[tokio::test]
async fn g12_report_19_an_index_that_answers_but_has_stopped_reads_as_stalled() {
    let served = Served::start(busy_chain(10), SMALL).await;
    let (project, _store) = served.consumer("stall_after_s = 1").await;
    served.node.intercept(|_, _| Some(Reply::Http(503, String::new())));
    let _running = project.spawn("run");
    project.health("token", json!({"state": "source_stalled", "ok": false})).await;
}

#[tokio::test]
async fn g6_what_the_index_does_not_hold_is_an_error() {
    let other = Address::repeat_byte(9);
    let served = Served::start(
        busy_chain(100),
        &format!("start_height = 50\nindex = {{ path = \"index\", addresses = [\"{TOKEN}\"] }}"),
    )
    .await;
    for (query, cause) in [
        (format!("address={TOKEN}&from_height=49"), "begins at block 50"),
        (format!("address={TOKEN}&cursor=10:0"), "begins at block 50"),
        (format!("address={TOKEN},{other}"), "does not hold the logs of 0x0909"),
        (String::new(), "does not hold the logs of every contract"),
    ] {
        let (status, body) = served.logs(&query).await;
        assert!(status == 400 && body["error"].as_str().unwrap().contains(cause), "{query}: {body}");
    }
    assert_eq!(cursors(&served.logs(&format!("address={TOKEN}&limit=1")).await.1), ["50:0"]);

    served.consumer("").await.0.run("run --once").await.expect(1, &["begins at block 50"]);
    let (project, _store) = served.consumer("start_height = 50").await;
    project.edit(&TOKEN.to_string(), &other.to_string());
    project.run("run --once").await.expect(1, &["does not hold the logs of"]);
    project.edit("/chains/main", "/chains/other");
    project.run("run --once").await.expect(1, &["should end in /chains/NAME"]);
    served.project.edit(
        "[chains.main]",
        &(transfers_section("token", "sqlite:a.db", "transfers").replace("address =", "# address =")
            + "[chains.main]"),
    );
    served.project.run("status").await.expect(2, &["does not hold the logs of every contract"]);
}

#[tokio::test]
async fn g8_g9_an_index_has_one_writer_and_one_scope() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(100)).await;
    scene.chain_option(&format!("index = {{ path = \"index\", addresses = [\"{TOKEN}\"] }}"));
    let running = scene.follow().await;
    scene.project.edit("listen = ", "# listen = ");
    for command in ["run --once", "rewind main --to 3 --yes", "reset main --yes"] {
        scene.project.run(command).await.expect(1, &["another process is already writing `main`"]);
    }
    running.stop().await;
    scene.project.edit(", addresses = [", ", addresses = [\"0x0909090909090909090909090909090909090909\", ");
    scene
        .project
        .run("run --once")
        .await
        .expect(1, &["`index` changed", "counterfoil reset main", "the index `main` cannot be read"]);
    assert_eq!(
        scene.project.succeed("status --json").await.json()["indexes"]["main"]["tables"]["index"]["action"],
        "refuse"
    );
    scene.project.succeed("reset main --yes").await;
    scene.catch_up().await;

    let manifest =
        counterfoil::sinks::sqlite::rusqlite::Connection::open(scene.project.path("index/manifest.db"))
            .unwrap();
    manifest.execute_batch("PRAGMA user_version = 2").unwrap();
    scene.project.run("run --once").await.expect(1, &["has format 2", "Upgrade"]);
}

#[tokio::test]
async fn json_pages_filter_and_page_as_a_plain_search_does() {
    let chain = Chain::new(1).mine(150, &mainnet(30)).clone();
    let served = Served::start(chain.clone(), SMALL).await;
    let block = chain.blocks().find(|block| block.logs.iter().any(|log| log.topics.len() == 4)).unwrap();
    let (rare, busy) = (block.logs.iter().find(|log| log.topics.len() == 4).unwrap(), &block.logs[0]);
    let has = |place: usize, log: &SimLog| log.topics.get(place) == rare.topics.get(place);
    type Wanted<'a> = &'a dyn Fn(&SimLog) -> bool;
    let cases: [(String, Wanted<'_>); 6] = [
        (String::new(), &|_| true),
        (format!("address={TOKEN},%20{:#x}", busy.address), &|log| {
            [TOKEN, busy.address].contains(&log.address)
        }),
        (format!("address={TOKEN}&topic0={}", rare.topics[0]), &|log| log.address == TOKEN && has(0, log)),
        (format!("topic1={}", rare.topics[1]), &|log| has(1, log)),
        (format!("topic0={}&topic2={}", rare.topics[0], rare.topics[2]), &|log| has(0, log) && has(2, log)),
        (format!("topic3={}", rare.topics[3]), &|log| has(3, log)),
    ];
    for (query, wanted) in cases {
        let (mut found, mut cursor) = (Vec::new(), String::new());
        while let page = served.logs(&format!("{query}&limit=97&cursor={cursor}")).await.1
            && let Some(next) = page["next_cursor"].as_str()
        {
            found.extend(cursors(&page));
            cursor = next.to_owned();
        }
        assert_eq!(found, cursors_where(&chain, wanted), "{query}");
    }

    let (height, index) = (block.height, rare.log_index);
    let page =
        get_json(&served.project.url(&format!(
            "/v1/index/logs?topic3={}&from_height={height}&to_height={height}",
            rare.topics[3]
        )))
        .await
        .unwrap()
        .1;
    let row = json!({
        "cursor": format!("{height}:{index}"), "block_height": height, "block_hash": block.hash,
        "block_time": format!("2023-11-14T22:{:02}:{:02}.000Z", (800 + 12 * height) / 60, (800 + 12 * height) % 60),
        "transaction_hash": rare.transaction_hash, "transaction_index": rare.transaction_index, "log_index": index,
        "address": hex::encode_prefixed(rare.address), "topics": rare.topics, "data": hex::encode_prefixed(&rare.data),
    });
    assert_eq!(
        (&page["logs"], &page["scanned_height"], &page["reorgs"]),
        (&json!([row]), &json!(height), &json!([]))
    );
    assert_eq!((&page["tip"]["block_height"], &page["tip"]["finalized_height"]), (&json!(150), &json!(86)));
    assert_eq!(
        served.logs("fields=log_index&limit=1").await.1["logs"],
        json!([{"cursor": "1:0", "block_height": 1, "log_index": 0}])
    );
    assert_eq!(cursors(&served.logs("limit=99999").await.1).len(), 1000);
    assert_eq!(served.logs("cursor=999:5").await.1["next_cursor"], "999:5");

    // Several filters in one read, one of them with 100,000 addresses.
    let many: Vec<_> = (0..100_000u32)
        .map(|number| Address::left_padding_from(&number.to_be_bytes()))
        .chain([TOKEN])
        .collect();
    let page = served
        .post("/v1/index/logs?limit=1000", json!([{"address": many}, {"topic3": rare.topics[3]}]))
        .await
        .1;
    assert_eq!(cursors(&page), cursors_where(&chain, |log| log.address == TOKEN || has(3, log)));
}

#[tokio::test]
async fn a_cursor_is_told_of_a_fork_only_when_it_lies_in_the_orphaned_span() {
    let mut served = Served::start(busy_chain(100), SMALL).await;
    let orphan = served.node.chain().hash(96).unwrap();
    served.node.change(|chain| _ = chain.orphan(5).mine_empty(10));
    served.caught_up().await;
    let told = served.logs("cursor=96:0").await.1;
    assert_eq!((&told["logs"], &told["next_cursor"]), (&json!([]), &json!(null)));
    let reorg = &told["reorgs"][0];
    assert_eq!((&reorg["fork_point_height"], &reorg["old_index_block_hash"]), (&json!(96), &json!(orphan)));
    assert_eq!(reorg["new_index_block_hash"], json!(served.node.chain().hash(96)));
    served.running = None;
    served.running = Some(served.project.spawn("run"));
    served.caught_up().await;
    for (query, is_told) in [
        ("cursor=96:0", true),
        ("cursor=100:2147483647", true),
        ("cursor=95:2147483647", false),
        ("cursor=3:0", false),
        ("cursor=101:0", false),
        ("from_height=97", false),
    ] {
        assert_eq!(
            served.logs(query).await.1["reorgs"],
            if is_told { json!([reorg]) } else { json!([]) },
            "{query}"
        );
    }
}

#[tokio::test]
async fn malformed_requests_get_a_4xx_that_names_the_cause() {
    let served = Served::start(busy_chain(10), SMALL).await;
    for (query, cause) in [
        ("cursor=5", "HEIGHT:INDEX"),
        ("cursor=05:1", "HEIGHT:INDEX"),
        ("cursor=1:99999999999999999999", "HEIGHT:INDEX"),
        ("cursor=1:1&from_height=1", "only one of"),
        ("limit=0", "at least 1"),
        ("to_height=-1", "whole number"),
        ("address=0x12", "not an address"),
        ("address=", "empty value"),
        (&format!("topic1={TOKEN}"), "padded by zeros"),
        ("topic0=a&topic0=b", "given twice"),
        ("topic4=1", "no parameter `topic4`"),
        ("fields=colour", "no field `colour`"),
    ] {
        let (status, body) = served.logs(query).await;
        assert!(
            status == 400
                && body["code"] == "VALIDATION_ERROR"
                && body["error"].as_str().unwrap().contains(cause),
            "{query}: {body}"
        );
    }
    let request = |filter: Value| json!({"version": 1, "filter": filter, "next_height": 0}).to_string();
    for (body, status, cause) in [
        ("{".to_owned(), 400, "malformed"),
        (request(json!({})).replace(":1", ":2"), 400, "version 1"),
        (request(json!({"adress": TOKEN})), 400, "no `adress`"),
        (request(json!({"address": []})), 400, "empty list"),
        (request(json!(vec![json!({}); 1001])), 400, "up to 1000 selectors"),
        (request(json!({})).replace("{}", &"[".repeat(5000)), 400, "malformed"),
        (" ".repeat((16 << 20) + 1), 413, "16 MiB"),
        (json!({"version": 1, "filter": {}, "next_height": 5, "parent_hash": format!("0x{:064}", 1)}).to_string(), 409, "anchored"),
        (json!({"version": 1, "filter": {}, "next_height": u64::MAX, "parent_hash": format!("0x{:064}", 1)}).to_string(), 409, "anchored"),
    ] {
        let (found, body) = served.post("/chains/main/feed", body).await;
        assert!(found == status && body["error"].as_str().unwrap().contains(cause), "{cause}: {found} {body}");
    }
    assert_eq!(get_json(&served.project.url("/chains/other/feed")).await.unwrap().0, 404);
}

#[tokio::test]
async fn a_damaged_file_is_named_and_never_served() {
    for folder in ["index/segments", "index/directory"] {
        let mut served = Served::start(busy_chain(100), SMALL).await;
        while served.project.path("index/segments").read_dir().unwrap().count() < 3 {
            served.node.change(|chain| _ = chain.mine(100, &busy()));
            served.caught_up().await;
        }
        served.running.take().unwrap().stop().await;
        // The newest segment, or every run: which of those are in use depends on how far merging has got.
        let mut paths = Vec::from_iter(
            served.project.path(folder).read_dir().unwrap().map(|entry| entry.unwrap().path()),
        );
        paths.sort();
        let paths = &paths[if folder == "index/segments" { paths.len() - 1 } else { 0 }..];
        for path in paths {
            let mut bytes = std::fs::read(path).unwrap();
            bytes.iter_mut().step_by(1000).for_each(|byte| *byte ^= 1);
            std::fs::write(path, bytes).unwrap();
        }
        let names = Vec::from_iter(paths.iter().map(|path| path.file_name().unwrap().to_str().unwrap()));
        let first_height = names[0].split_once('-').map_or(0, |(first, _)| first.parse().unwrap());

        served.running = Some(served.project.spawn("run"));
        served.caught_up().await;
        let (status, body) = served.logs(&format!("address={TOKEN}&from_height={first_height}")).await;
        let error = body["error"].as_str().unwrap_or_default();
        assert!(status == 500 && names.iter().any(|name| error.contains(name)), "{names:?}: {body}");
        for query in [&format!("from_height={}", served.node.chain().tip_height())[..]]
            .into_iter()
            .chain((folder == "index/segments").then_some("to_height=20"))
        {
            assert_eq!(
                served.logs(&format!("address={TOKEN}&{query}")).await.0,
                200,
                "other blocks are still served"
            );
        }
        served.running = None;
        let command =
            error.split("`counterfoil ").nth(1).unwrap().trim_end_matches('`').replace("CHAIN", "main");
        served.project.succeed(&format!("{command} --yes")).await;
        served.running = Some(served.project.spawn("run"));
        served.caught_up().await;
        assert_eq!(
            served.logs(&format!("address={TOKEN}&limit=1000")).await.1["logs"].as_array().unwrap().len(),
            transfer_rows(&served.node.chain()).len().min(1000)
        );
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn g12_a_full_disk_loses_nothing() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(100)).await;
    scene.chain_option(SMALL);
    let running = scene.project.spawn_limitable();
    for bytes in ["4096", "30000"] {
        scene.caught_up().await;
        running.limit_files(bytes);
        scene.mine(1000);
        scene.project.health("main", json!({"state": "retrying"})).await;
        assert_eq!(get_json(&scene.project.url("/v1/index/logs")).await.unwrap().0, 200);
        running.limit_files("unlimited");
    }
    scene.caught_up().await;
}

#[tokio::test]
async fn a_client_that_stops_reading_is_cut_off() {
    let mut served = Served::start(busy_chain(1), "index = \"index\"").await;
    served.node.change(|chain| _ = chain.mine(1, &transfers(15_000..=15_000, 5)));
    served.caught_up().await;
    let mut socket = tokio::net::TcpStream::connect(("127.0.0.1", served.project.port)).await.unwrap();
    let body = json!({"version": 1, "filter": {}, "next_height": 0}).to_string();
    let request = format!(
        "POST /chains/main/feed HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
    socket.write_all(request.repeat(20).as_bytes()).await.unwrap();
    tokio::time::sleep(Duration::from_secs(13)).await;
    let mut received = Vec::new();
    let _cut_or_closed = tokio::time::timeout(Duration::from_secs(60), socket.read_to_end(&mut received))
        .await
        .expect("the server hangs up");
    assert!(received.len() < 20 * 2_000_000);
    assert!(served.running.as_mut().unwrap().is_running());
}

#[tokio::test]
async fn a_token_guards_everything_but_health() {
    let mut served = Served::start(busy_chain(10), SMALL).await;
    served.project.edit("[chains.main]", "token = \"s3cret/token\"\n[chains.main]");
    served.running = None;
    served.running = Some(served.project.spawn("run"));
    served.project.health("main", json!({"scanned_height": 10})).await;
    assert_eq!(served.logs("").await.0, 401);
    let (project, store) = served.consumer("").await;
    project.run("run --once").await.expect(1, &["HTTP 401", "http://TOKEN@"]);
    project.edit("http://", "http://s3cret%2Fwrong@");
    assert!(!project.run("run --once").await.expect(1, &["HTTP 401"]).stderr.contains("s3cret"));
    project.edit("wrong", "token");
    project.succeed("run --once").await;
    assert_eq!(store.transfers().await, transfer_rows(&served.node.chain()));
}

#[tokio::test]
async fn an_import_follows_forks_and_hands_over_to_the_node() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(400)).await;
    scene.chain_option(SMALL);
    let lines = |chain: &Chain, first: usize, last: usize| {
        Recording::text(chain).split_inclusive('\n').take(last + 1).skip(first).collect::<String>()
    };
    let (chain, side) = (scene.node.chain(), scene.node.chain().orphan(110).mine(10, &busy()).clone());
    scene.project.write("a.jsonl", format!("\u{feff}{}\n\n", lines(&side, 0, 300).replace('\n', "\r\n")));
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    gzip.write_all(
        [lines(&side, 280, 295), lines(&chain, 296, 350), lines(&chain, 291, 295)].concat().as_bytes(),
    )
    .unwrap();
    let gzip = gzip.finish().unwrap();
    scene.project.write("b.gz", &gzip);
    assert!(scene.project.succeed("import main a.jsonl").await.stdout.contains("holds blocks 0 to 300"));
    assert!(scene.project.succeed("import main b.gz").await.stdout.contains("holds blocks 0 to 350"));
    assert!(scene.project.succeed("import main b.gz").await.stdout.contains("already holds"));

    let stored = scene.project.succeed("status --json").await.stdout;
    for (contents, cause) in [
        (gzip[..gzip.len() / 2].to_vec(), "bad, line "),
        ((lines(&chain, 351, 360) + "{\"block\": 5}").into_bytes(), "bad, line 11: "),
        ((lines(&chain, 351, 352) + &lines(&chain, 354, 360)).into_bytes(), "lacks block 353"),
        (lines(&chain, 360, 370).into_bytes(), "needs block 351 next"),
        (lines(&side, 299, 300).into_bytes(), "not a child"),
        (Vec::new(), "holds no block"),
    ] {
        scene.project.write("bad", contents);
        scene.project.run("import main bad").await.expect(1, &[cause]);
    }
    scene.project.run("import other bad").await.expect(2, &["no chain `other`"]);
    assert_eq!(scene.project.succeed("status --json").await.stdout, stored);
    scene.catch_up().await;
}
