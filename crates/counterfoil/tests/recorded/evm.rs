//! Ethereum, Polygon and Rinkeby as they were recorded.

use crate::{data, fields, lines, project};
use counterfoil::{
    Cursor, Step, Stream, StreamOptions,
    evm::{EvmChain, Log, Rpc, RpcOptions, Selector},
    primitives::{U256, hex},
};
use counterfoil_sim::{Backend, Lie, Node, NodeLimits, Recording, TOKEN, TRANSFER_SIGNATURE};
use counterfoil_testkit::{Kind, Project, Row, Running, Store, eventually, get_json, seeded};
use serde_json::{Value, json};
use std::time::Duration;

const ERC721: &str = "Transfer(address indexed from, address indexed to, uint256 indexed value)";
const FORKED: [&str; 5] = [
    "evm/polygon-13488070-13488121-reorg.jsonl.gz",
    "evm/polygon-13522175-13522230-reorg.jsonl.gz",
    "evm/polygon-13522239-13522298-reorg.jsonl.gz",
    "evm/rinkeby-4947153-4947173-reorg.jsonl.gz",
    "evm/rinkeby-4958064-4958084-reorg.jsonl.gz",
];

fn configure(project: &Project, node: &Node, store: &Store) {
    project.configure(&format!(
        "[chains.main]\nkind = \"evm\"\nrpc = \"{}\"\nstart_height = {}\npoll_interval_ms = 10\n\
         [pipelines.all]\nchain = \"main\"\nsink = \"{}\"\n\
         [pipelines.all.tables.erc20]\nevent = \"{TRANSFER_SIGNATURE}\"\n\
         [pipelines.all.tables.erc721]\nevent = \"{ERC721}\"\n",
        node.url(),
        node.chain().first_height(),
        store.sink(),
    ));
}

#[tokio::test]
async fn ethereum_rows_equal_the_published_token_transfers() {
    let published = lines("evm/expected/ethereum-17173049-17173050.token_transfers.jsonl.gz");
    let names =
        "block_number log_index block_timestamp transaction_hash token_address from_address to_address value";
    let row = |line: &String| names.split(' ').map(|name| fields(line)[name].clone()).collect();
    let mut expected: Vec<Row> = published.iter().map(row).collect();
    expected.sort();
    for kind in [Kind::Sqlite, Kind::Postgres, Kind::ClickHouse, Kind::Parquet] {
        let mut chain = Recording::read(&data("evm/ethereum-17173049-17173050-rebuilt.jsonl.gz"))
            .unwrap()
            .states()
            .pop()
            .unwrap();
        chain.finality_depth = Some(0);
        let (node, store, project) = (Node::start(chain).await.unwrap(), Store::start(kind).await, project());
        configure(&project, &node, &store);
        project.succeed("run --once").await;
        let columns =
            "block_number log_index block_timestamp transaction_hash contract_address from to value";
        let (erc20, erc721) = (store.select("erc20", columns).await, store.select("erc721", columns).await);
        assert_eq!((erc20.len(), erc721.len()), (282, 9));
        let mut rows = [erc20, erc721].concat();
        rows.sort();
        assert_eq!(rows, expected, "{kind:?}");
    }
}

/// The logs of the blocks that the manifest does not list as orphans, in chain order, as the file has them.
pub fn canonical_logs(file: &str) -> Vec<Value> {
    let manifest: Value = serde_json::from_slice(&std::fs::read(data("manifest.json")).unwrap()).unwrap();
    let sets = manifest.as_array().or(manifest["sets"].as_array()).unwrap();
    let orphans = sets.iter().find(|set| set["file"] == file).unwrap()["verified"]["orphans"]
        .as_array()
        .cloned()
        .unwrap_or_default();
    let blocks = lines(file).into_iter().map(|line| serde_json::from_str::<Value>(&line).unwrap());
    let canonical = blocks.filter(|line| orphans.iter().all(|orphan| orphan[1] != line["block"]["hash"]));
    let logs_of = |line: Value| {
        let lists = line["receipts"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|receipt| &receipt["logs"])
            .chain([&line["logs"]]);
        lists.filter_map(Value::as_array).flatten().cloned().collect::<Vec<_>>()
    };
    let mut logs: Vec<_> = canonical.flat_map(logs_of).collect();
    logs.sort_by_key(|log| (number(&log["blockNumber"]), number(&log["logIndex"])));
    logs
}

pub fn number(hex: &Value) -> U256 {
    hex.as_str().unwrap().parse().unwrap()
}

#[tokio::test]
async fn g6_g14_mainnet_reaches_sqlite_exactly_through_a_metered_balancer_that_lags_and_lies() {
    let runs = ["10785096-10785102", "11880804-11880810", "17173049-17173050-rebuilt"];
    let lies = [Lie::Empty, Lie::KeepNewest(2), Lie::DropFirstBlock];
    for (run, lie) in runs.into_iter().flat_map(|run| lies.map(|lie| (run, lie))) {
        let file = format!("evm/ethereum-{run}.jsonl.gz");
        let is_wanted = |log: &&Value| {
            log["address"] == json!(TOKEN)
                && log["topics"][0].as_str().is_some_and(|topic| topic.starts_with("0xddf252ad"))
        };
        let row = |log: &Value| {
            ["blockNumber", "logIndex", "data"].map(|name| number(&log[name]).to_string()).to_vec()
        };
        let expected: Vec<Row> = canonical_logs(&file).iter().filter(is_wanted).map(row).collect();
        assert!(expected.len() > 2, "{file}");

        let chain = Recording::read(&data(&file)).unwrap().states().pop().unwrap();
        let first_height = chain.first_height().to_string();
        let node = Node::start(chain).await.unwrap();
        node.set_limits(NodeLimits::ALCHEMY_FREE);
        node.balance(&[(0.2, Backend::Lagging(3)), (0.2, Backend::Lying(lie))], seeded());
        let store = Store::start(Kind::Sqlite).await;
        let project = project();
        // The README's command, but for where it listens and where its rows go.
        let mut command = project.command(&["run", "--rpc", node.url(), "--from", &first_height]);
        command.args(["--address", &TOKEN.to_string(), "--event", TRANSFER_SIGNATURE]);
        command.args(["--listen", &format!("127.0.0.1:{}", project.port), "--sink", &store.sink()]);
        let running = Running::start(&mut command);
        store.converge("transfer", "block_number log_index value", expected).await;
        running.stop().await;
    }
}

#[tokio::test]
async fn recorded_forks_replay_to_the_canonical_transfers() {
    let mut rollbacks = 0;
    for file in FORKED {
        let states = Recording::read(&data(file)).unwrap().states();
        let (node, store, project) =
            (Node::start(states[0].clone()).await.unwrap(), Store::start(Kind::Sqlite).await, project());
        configure(&project, &node, &store);
        let _running = project.spawn("run");
        for state in states {
            let tip_height = state.tip_height();
            node.set_chain(state);
            project.health("all", json!({"scanned_height": tip_height})).await;
        }
        let is_erc20 = |log: &&Value| {
            log["topics"][0].as_str().is_some_and(|topic| topic.starts_with("0xddf252ad"))
                && log["topics"].as_array().unwrap().len() == 3
        };
        let row = |log: &Value| {
            ["blockNumber", "logIndex", "data"].map(|name| number(&log[name]).to_string()).to_vec()
        };
        let expected: Vec<Row> = canonical_logs(file).iter().filter(is_erc20).map(row).collect();
        assert!(!expected.is_empty());
        assert_eq!(store.select("erc20", "block_number log_index value").await, expected, "{file}");
        rollbacks += project.health("all", json!({})).await["rollbacks"].as_u64().unwrap();
    }
    assert!(rollbacks >= 3, "only {rollbacks} forks were met");
}

#[tokio::test]
async fn recorded_forks_replay_to_every_canonical_log() {
    for file in FORKED {
        let states = Recording::read(&data(file)).unwrap().states();
        let node = Node::start(states[0].clone()).await.unwrap();
        let options = RpcOptions { poll_interval: Duration::from_millis(5), ..RpcOptions::default() };
        let source = Rpc::with_options(node.url(), options).unwrap().logs(Selector::default().into());
        let mut stream =
            Stream::new(source, Cursor::starting_at(states[0].first_height()), StreamOptions::default());
        let (mut held, mut forks) = (Vec::new(), 0);
        for state in states {
            let tip_height = state.tip_height();
            node.set_chain(state);
            eventually(async || {
                match stream.next().await.unwrap().unwrap() {
                    Step::Page(page) => {
                        for block in page.batch.blocks() {
                            let shown = |log: Log<'_>| {
                                json!([log.address, log.transaction_hash, hex::encode_prefixed(log.data)])
                            };
                            held.extend(
                                block
                                    .records()
                                    .map(|record| (block.header.height, shown(Log::read(record).unwrap()))),
                            );
                        }
                    }
                    Step::Fork(cursor) => {
                        forks += 1;
                        held.retain(|(height, _)| *height < cursor.next_height);
                    }
                }
                (stream.trail().cursor().height() == Some(tip_height)).then_some(()).ok_or("behind".into())
            })
            .await;
        }
        let shown = |log: &Value| {
            (
                number(&log["blockNumber"]).to::<u64>(),
                json!([log["address"], log["transactionHash"], log["data"]]),
            )
        };
        assert!(forks > 0 && held.into_iter().eq(canonical_logs(file).iter().map(shown)), "{file}");
    }
}

/// Every row of a JSON list route, page by page.
pub async fn all_pages(url: &str, key: &str) -> Vec<Value> {
    let (mut rows, mut cursor) = (Vec::new(), String::new());
    loop {
        let mut page = eventually(async || get_json(&format!("{url}&limit=1000{cursor}")).await).await.1;
        rows.append(page[key].take().as_array_mut().unwrap_or_else(|| panic!("{page}")));
        let Some(next) = page["next_cursor"].as_str() else { return rows };
        cursor = format!("&cursor={next}");
    }
}

#[tokio::test]
async fn every_run_of_recorded_blocks_imports_to_its_canonical_logs() {
    let runs = [
        "ethereum-10785096-10785102",
        "ethereum-17173049-17173050-rebuilt",
        "polygon-13522111-13522169",
        "arbitrum-singles",
        "base-goerli-1041847",
    ];
    for file in runs.map(|run| format!("evm/{run}.jsonl.gz")).into_iter().chain(FORKED.map(String::from)) {
        let project = project();
        project.configure("[chains.main]\nkind = \"evm\"\nindex = \"index\"\n");
        project.succeed(&format!("import main {}", data(&file).display())).await;
        let _running = project.spawn("run");
        let rows = all_pages(&project.url("/v1/index/logs?"), "logs").await;
        let served = |row: &Value| {
            json!([
                row["block_height"],
                row["block_hash"],
                row["log_index"],
                row["address"],
                row["topics"],
                row["data"],
                row["transaction_hash"]
            ])
        };
        let recorded = |log: &Value| {
            let [height, index] = ["blockNumber", "logIndex"].map(|name| number(&log[name]).to::<u64>());
            json!([
                height,
                log["blockHash"],
                index,
                log["address"],
                log["topics"],
                log["data"],
                log["transactionHash"]
            ])
        };
        assert_eq!(
            rows.iter().map(served).collect::<Vec<_>>(),
            canonical_logs(&file).iter().map(recorded).collect::<Vec<_>>(),
            "{file}"
        );
    }
}

#[tokio::test]
async fn a_recording_with_gaps_or_no_logs_is_refused() {
    let project = project();
    project.configure("[chains.main]\nkind = \"evm\"\nindex = \"index\"\n");
    for (file, cause) in [
        ("evm/ethereum-singles.jsonl.gz", "has a gap"),
        (
            "evm/partial/ethereum-22431080-22431090-blocks-only.jsonl.gz",
            "no events recorded for block 22431090",
        ),
        ("evm/partial/ethereum-receipts-only.jsonl.gz", "line 1"),
    ] {
        project.run(&format!("import main {}", data(file).display())).await.expect(1, &[cause]);
        assert!(!project.path("index").exists());
    }
}

#[test]
fn ethereum_blocks_prove_their_logs_and_not_with_one_changed() {
    let files = [
        "ethereum-singles",
        "partial/ethereum-txhashes-receipts",
        "ethereum-10785096-10785102",
        "ethereum-11880804-11880810",
    ];
    let blocks = files
        .iter()
        .flat_map(|file| lines(&format!("evm/{file}.jsonl.gz")))
        .map(|line| serde_json::from_str::<Value>(&line).unwrap());
    let mut proven = 0;
    for mut block in blocks.filter(|block| block["receipts"].is_array()) {
        let (header, mut receipts) = (block["block"].take(), block["receipts"].take());
        let records = counterfoil::evm::prove(&header, &receipts)
            .unwrap_or_else(|why| panic!("{}: {why:?}", header["number"]));
        let mut logs = Vec::from_iter(
            receipts
                .as_array_mut()
                .unwrap()
                .iter_mut()
                .flat_map(|receipt| receipt["logs"].as_array_mut().unwrap()),
        );
        assert_eq!(records.record_count(), logs.len());
        if let Some(log) = logs.pop() {
            log["data"] = format!("{}00", log["data"].as_str().unwrap()).into();
            assert_eq!(
                counterfoil::evm::prove(&header, &receipts),
                Err(counterfoil::evm::Unproven::WrongReceipts)
            );
            proven += 1;
        }
    }
    assert!(proven >= 10, "only {proven} blocks have receipts");
}

#[tokio::test]
async fn every_recorded_block_of_every_chain_indexes_from_a_node_to_its_logs() {
    let folders = ["evm", "evm/other-chains"]
        .map(|folder| data(folder).read_dir().unwrap().map(|entry| entry.unwrap().path()));
    let mut blocks_read = 0;
    for path in folders
        .into_iter()
        .flatten()
        .filter(|path| path.is_file() && !path.to_string_lossy().contains("reorg"))
    {
        for line in lines(path.to_str().unwrap()) {
            let (file, recorded) =
                (tempfile::NamedTempFile::new().unwrap(), serde_json::from_str::<Value>(&line).unwrap());
            let of_receipts = recorded["receipts"]
                .as_array()
                .into_iter()
                .flatten()
                .flat_map(|receipt| receipt["logs"].as_array().into_iter().flatten());
            let expected =
                recorded["logs"].as_array().map_or_else(|| Vec::from_iter(of_receipts), Vec::from_iter);
            let mut gzip = flate2::write::GzEncoder::new(file.reopen().unwrap(), flate2::Compression::none());
            std::io::Write::write_all(&mut gzip, line.as_bytes()).and_then(|()| gzip.finish()).unwrap();
            let chain = Recording::read(file.path()).unwrap().states().pop().unwrap();
            let (start, node) = (Cursor::starting_at(chain.tip_height()), Node::start(chain).await.unwrap());
            let mut stream = Stream::new(
                Rpc::new(node.url()).unwrap().logs(Selector::default().into()),
                start,
                StreamOptions::default(),
            );
            let step = tokio::time::timeout(std::time::Duration::from_secs(20), stream.next()).await;
            let Ok(Ok(Some(Step::Page(page)))) = step else {
                panic!("{path:?}: {:?}", stream.health().report().reason)
            };
            let held = page
                .batch
                .blocks()
                .flat_map(|block| block.records())
                .filter_map(Log::read)
                .map(|log| hex::encode_prefixed(log.data));
            let mut datas = [
                Vec::from_iter(held),
                Vec::from_iter(expected.iter().map(|log| log["data"].as_str().unwrap().to_lowercase())),
            ];
            datas.iter_mut().for_each(|datas| datas.sort());
            assert!(datas[0] == datas[1], "{path:?}: {} logs of {}", datas[0].len(), datas[1].len());
            blocks_read += 1;
        }
    }
    assert!(blocks_read > 100);
}
