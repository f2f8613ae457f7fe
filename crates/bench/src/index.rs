//! The index, on a chain shaped like Ethereum's.

use crate::{
    http::{Client, json_rate, request_rate},
    measure::{built, cpu_time, folder_bytes, median, peak_bytes, print_columns, process},
};
use counterfoil::{
    Cursor, Position, Shutdown, Step, Stream, StreamOptions,
    evm::{EvmChain, LogCatalog, LogFilter, LogSource, Rpc, Selector},
    index::{Index, Tuning, feed::Upstream},
    primitives::{Address, B256, U256, address, keccak256},
};
use counterfoil_sim::{Chain, Content, Node, NodeLimits, Rng, TOKEN, TRANSFER_SIGNATURE, mainnet, transfer};
use counterfoil_testkit::{Project, Running, S3Server, eventually, get_json};
use serde_json::json;
use std::{
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::task::JoinSet;

const LOGS_PER_BLOCK: u64 = 320;
/// Busy in the first tenth of the chain, and silent after.
const ONCE_BUSY: Address = address!("0x00000000000000000000000000000000000000b5");
/// Has 200 events, spread evenly over the chain.
const SCATTERED: Address = address!("0x0000000000000000000000000000000000000200");
/// Has one event in each block that is mined at the tip.
const LIVE: Address = address!("0x00000000000000000000000000000000000011fe");
const IDLE_CONSUMERS: usize = 10_000;
const FEED: &str = "/chains/main/feed";

fn chain(logs: u64) -> Chain {
    let (blocks, ordinary) = (logs / LOGS_PER_BLOCK, mainnet(LOGS_PER_BLOCK));
    let content: Content = Arc::new(move |height, rng: &mut Rng| {
        let mut logs = ordinary(height, rng);
        let (busy, is_scattered) = (
            if height < blocks / 10 { 5 } else { 0 },
            height % (blocks / 200) == 1 && height / (blocks / 200) < 200,
        );
        logs.iter_mut().rev().take(busy).for_each(|log| log.address = ONCE_BUSY);
        logs.iter_mut().skip(50).take(is_scattered.into()).for_each(|log| log.address = SCATTERED);
        logs
    });
    Chain::new(3).mine(blocks, &content).clone()
}

async fn node(logs: u64) -> Node {
    let node = Node::start(chain(logs)).await.expect("a node");
    node.set_limits(NodeLimits { true_blooms: false, ..NodeLimits::default() });
    node
}

fn of_address(address: Address) -> LogFilter {
    Selector { addresses: [address].into(), ..Selector::default() }.into()
}

fn transfers_of_all() -> LogFilter {
    Selector::event([], keccak256("Transfer(address,address,uint256)")).into()
}

/// Events a second through the library's stream, over the last `blocks` blocks.
async fn stream_rate(source: LogSource, first_height: u64) -> f64 {
    let mut stream = Stream::new(
        source,
        Cursor::starting_at(first_height),
        StreamOptions { once: true, ..StreamOptions::default() },
    );
    let (began_at, mut events) = (Instant::now(), 0);
    while let Some(Step::Page(page)) = stream.next().await.expect("a page") {
        events += page.batch.record_count();
    }
    events as f64 / began_at.elapsed().as_secs_f64()
}

fn scattered_time(index: &Index) -> Duration {
    let (snapshot, prepared) = (
        index.snapshot().expect("an index"),
        index.prepare(&of_address(SCATTERED).to_json()).expect("a filter"),
    );
    median((0..51).map(|_| {
        let began_at = Instant::now();
        assert_eq!(
            snapshot
                .find(&prepared, Position::start_of(0), u64::MAX, 1000)
                .expect("a read")
                .records
                .record_count(),
            200
        );
        began_at.elapsed()
    }))
}

/// The two layouts that were candidates for a segment.
pub async fn layouts() {
    let node = node(5_000_000).await;
    println!(
        "| 5 million logs | Bytes a log | Dense read, events/s | 200 scattered events, ms |\n|---|--:|--:|--:|"
    );
    for (layout, frame_bytes) in [("Small frames, 32 KiB", 32 << 10), ("Large frames, 1 MiB", 1 << 20)] {
        let (folder, catalog) = (tempfile::tempdir().expect("a folder"), LogCatalog::new([]));
        let index = Index::with_options(
            "main",
            folder.path(),
            catalog.clone(),
            Tuning { frame_bytes, ..Tuning::default() },
            None,
        );
        index
            .pipeline(Rpc::new(node.url()).expect("a URL").logs(catalog.filter()))
            .once(true)
            .run(Shutdown::new())
            .await
            .expect("an index");
        let bytes =
            folder_bytes(folder.path()) as f64 / index.snapshot().expect("an index").record_count() as f64;
        let dense = stream_rate(index.logs(catalog.filter()), 0).await;
        println!(
            "| {layout} | {bytes:.0} | {dense:.0} | {:.1} |",
            scattered_time(&index).as_secs_f64() * 1e3
        );
    }
}

/// Empty polls a second, on eight connections.
async fn poll_rate(port: u16, query: &str) -> f64 {
    // A search that is capped goes on where it left off, so the first few polls do the work for all.
    while !String::from_utf8_lossy(Client::connect(port).await.get(query).await)
        .starts_with(r#"{"logs":[],"next_cursor":null"#)
    {}
    let path = format!("/v1/index/{query}");
    request_rate(port, move |_| (path.clone(), None)).await
}

/// What the feed's client sends when it has caught up.
fn waiting_request(filter: &LogFilter, next_height: u64) -> String {
    format!(r#"{{"version":1,"filter":{},"next_height":{next_height},"wait_ms":4500}}"#, filter.to_json())
}

fn mine_live(node: &Node) {
    let ordinary = mainnet(LOGS_PER_BLOCK);
    let content: Content = Arc::new(move |height, rng: &mut Rng| {
        [vec![transfer(LIVE, TOKEN, TOKEN, U256::from(height))], ordinary(height, rng)].concat()
    });
    node.change(|chain| _ = chain.mine(1, &content));
}

/// From the index's commit, as a waiting request on its own machine sees it, to the row in another
/// process's SQLite; and from the block's arrival at the node, which is polled every 10 ms.
async fn latency(node: &Node, server: &Project) -> [Duration; 2] {
    let (consumer, first_height) = (Project::new(built("counterfoil")), node.chain().tip_height() + 1);
    consumer.configure(&format!(
        "[chains.main]\nkind = \"evm\"\nupstream = \"{}\"\nstart_height = {first_height}\n[pipelines.live]\nchain = \"main\"\n\
         [pipelines.live.tables.transfers]\naddress = \"{LIVE}\"\nevent = \"{TRANSFER_SIGNATURE}\"\n",
        server.url("/chains/main")
    ));
    let (_running, mut client, mut times) =
        (consumer.spawn("run"), Client::connect(server.port).await, Vec::new());
    consumer.health("live", json!({"state": "tailing"})).await;
    for height in first_height..first_height + 51 {
        let path = consumer.path("live.db");
        let row_seen = tokio::task::spawn_blocking(move || {
            let database = rusqlite::Connection::open(path).expect("the database");
            let mut query =
                database.prepare("SELECT 1 FROM transfers WHERE block_number = ?").expect("the table");
            while !query.exists([height as i64]).expect("a query") {
                std::thread::sleep(Duration::from_micros(100));
            }
            Instant::now()
        });
        tokio::time::sleep(Duration::from_millis(30 + height % 10)).await;
        let mined_at = Instant::now();
        mine_live(node);
        client.post(FEED, &waiting_request(&of_address(LIVE), height)).await;
        let (committed_at, row_at) = (Instant::now(), row_seen.await.expect("a row"));
        times.push([row_at.saturating_duration_since(committed_at), row_at - mined_at]);
    }
    [0, 1].map(|which| median(times.iter().map(|time| time[which])))
}

/// The share of a core that the server takes, with a block every second and none of them of interest.
async fn idle_load(node: &Node, port: u16, pid: u32) -> f64 {
    let mut consumers = JoinSet::new();
    for number in 0..IDLE_CONSUMERS {
        let (mut client, filter) = (
            Client::connect(port).await,
            of_address(Address::left_padding_from(&(1 << 40 | number).to_be_bytes())),
        );
        let request = waiting_request(&filter, node.chain().tip_height() + 1);
        consumers.spawn(async move {
            loop {
                client.post(FEED, &request).await;
            }
        });
    }
    tokio::time::sleep(Duration::from_secs(5)).await;
    let (began_at, cpu_before) = (Instant::now(), cpu_time(pid));
    for _ in 0..9 {
        mine_live(node);
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    assert!(consumers.try_join_next().is_none(), "a consumer failed");
    (cpu_time(pid) - cpu_before).as_secs_f64() / began_at.elapsed().as_secs_f64()
}

async fn serve(project: &Project) -> (Running, Duration) {
    let (began_at, running) = (Instant::now(), project.spawn("run"));
    eventually(async || {
        let (_, page) = get_json(&project.url("/v1/index/logs?limit=1")).await?;
        page["logs"][0].is_object().then_some(()).ok_or(page.to_string())
    })
    .await;
    (running, began_at.elapsed())
}

/// Each figure's name and value, at one size.
async fn figures(logs: u64) -> Vec<(&'static str, String)> {
    let (node, project, replica) =
        (node(logs).await, Project::new(built("counterfoil")), Project::new(built("counterfoil")));
    let (blocks, port) = (node.chain().tip_height(), project.port);
    let millis = |time: Duration| format!("{:.1}", time.as_secs_f64() * 1e3);
    let (whole, megabytes) =
        (|rate: f64| format!("{rate:.0}"), |bytes: Option<u64>| (bytes.unwrap_or(0) / 1_000_000).to_string());
    project.configure(&format!(
        "[chains.main]\nkind = \"evm\"\nrpc = \"{}\"\nindex = \"index\"\npoll_interval_ms = 10\n",
        node.url()
    ));
    replica.configure(&format!(
        "[chains.main]\nkind = \"evm\"\nupstream = \"{}\"\nindex = \"index\"\n",
        project.url("/chains/main")
    ));
    let ingest = process(project.command(&["run", "--once"])).await;

    let index = Index::new("main", project.path("index"), LogCatalog::new([]));
    index.open(0).await.expect("the index");
    let (logs, everything) =
        (index.snapshot().expect("the index").record_count() as f64, LogFilter::from(Selector::default()));
    let recent_height = blocks.saturating_sub(15_000);
    let mut figures = vec![
        ("Logs", whole(logs)),
        ("Ingest from JSON-RPC, logs/s", whole(logs / ingest.wall.as_secs_f64())),
        ("Its peak memory, MB", megabytes(ingest.peak_bytes)),
        ("On disk, bytes a log", whole(folder_bytes(&project.path("index")) as f64 / logs)),
        ("200 scattered events, in process, ms", millis(scattered_time(&index))),
        (
            "Every log, in process, events/s",
            whole(stream_rate(index.logs(everything.clone()), recent_height).await),
        ),
        (
            "Every `Transfer` (47% of logs), in process, events/s",
            whole(stream_rate(index.logs(transfers_of_all()), recent_height).await),
        ),
        (
            "One token (3% of logs), in process, events/s",
            whole(stream_rate(index.logs(of_address(TOKEN)), recent_height).await),
        ),
    ];
    drop(index);

    let (running, opening) = serve(&project).await;
    let upstream = Upstream::new(&project.url("/chains/main")).expect("a URL");
    figures.push(("From process start to the first answer, ms", millis(opening)));
    figures.push((
        "Every log, over the feed, events/s",
        whole(stream_rate(upstream.logs(everything), recent_height).await),
    ));
    figures.push(("Every log, as JSON, events/s", whole(json_rate(port, "logs?").await)));
    let mut client = Client::connect(port).await;
    let mut times = Vec::new();
    for _ in 0..51 {
        let began_at = Instant::now();
        client.get(&format!("logs?address={SCATTERED}")).await;
        times.push(began_at.elapsed());
    }
    figures.push(("200 scattered events, as JSON, ms", millis(median(times))));

    // A log with one topic, and an account: each is common, and no log has both.
    let sample = node.chain().block(5).expect("a block");
    let lone_topic = sample.logs.iter().filter(|log| log.topics.len() == 1).map(|log| log.topics[0]);
    let (event, account) =
        (commonest(lone_topic), commonest(sample.logs.iter().filter_map(|log| log.topics.get(1).copied())));
    let (once_busy, never_together) =
        (format!("logs?address={ONCE_BUSY}"), format!("logs?topic0={event}&topic1={account}"));
    let began_at = Instant::now();
    client.get(&never_together).await;
    figures.push(("First poll of two common terms that never meet, ms", millis(began_at.elapsed())));
    for (name, query, height) in [
        ("Empty polls/s: once-busy contract, oldest cursor", &once_busy, blocks / 10),
        ("Empty polls/s: once-busy contract, newest cursor", &once_busy, blocks - 100),
        ("Empty polls/s: two common terms, oldest cursor", &never_together, 1),
        ("Empty polls/s: two common terms, newest cursor", &never_together, blocks - 100),
    ] {
        figures.push((name, whole(poll_rate(port, &format!("{query}&cursor={height}:0")).await)));
    }

    let replication = process(replica.command(&["run", "--once"])).await;
    figures.push(("Ingest from an upstream index, logs/s", whole(logs / replication.wall.as_secs_f64())));
    let [from_commit, from_node] = latency(&node, &project).await;
    figures.push(("From a commit to a remote consumer's row, ms", millis(from_commit)));
    figures.push(("From the node to that row, ms", millis(from_node)));
    figures.push((
        "10,000 idle consumers, share of a core",
        format!("{:.2}", idle_load(&node, port, running.id()).await),
    ));
    figures.push(("The server's peak memory through all of that, MB", megabytes(peak_bytes(running.id()))));
    running.stop().await;
    drop(replica);
    figures.extend(archived(project, logs, recent_height).await);
    figures
}

/// The index of `project` is archived, and then read through a new replica and through its own files in turn.
async fn archived(mut project: Project, logs: f64, recent_height: u64) -> Vec<(&'static str, String)> {
    let (s3, mut replica) = (S3Server::start().await, Project::new(built("counterfoil")));
    let index = format!("index = {{ path = \"index\", archive = \"{}\", cache_mib = 20_000 }}", s3.url());
    (project.environment, replica.environment) = (s3.environment(), s3.environment());
    project.edit("index = \"index\"\npoll_interval_ms = 10", &index);
    replica.configure(&format!(
        "[chains.main]\nkind = \"evm\"\nupstream = \"{}\"\n{index}",
        project.url("/chains/main")
    ));
    let upload = process(project.command(&["run", "--once"])).await;
    let (_archiver, (_replica, opening)) = (serve(&project).await, serve(&replica).await);
    let rate = async |project: &Project, filter| {
        stream_rate(Upstream::new(&project.url("/chains/main")).expect("a URL").logs(filter), recent_height)
            .await as u64
    };
    let mut figures = vec![
        ("Upload to an archive, logs/s", format!("{:.0}", logs / upload.wall.as_secs_f64())),
        ("From a new replica's start to its first page of history, ms", opening.as_millis().to_string()),
        (
            "Every log from that replica, cold, events/s",
            rate(&replica, Selector::default().into()).await.to_string(),
        ),
    ];
    for (name, filter) in [
        ("Its warm speed as a share of a local index's: every log", Selector::default().into()),
        ("The same for one token", of_address(TOKEN)),
    ] {
        let mut rates = Vec::new();
        for _ in 0..3 {
            rates.push([rate(&replica, filter.clone()).await, rate(&project, filter.clone()).await]);
        }
        let [warm, local] = [0, 1].map(|which| median(rates.iter().map(|pair| pair[which])) as f64);
        figures.push((name, format!("{:.2}", warm / local)));
    }
    figures
}

fn commonest(values: impl Iterator<Item = B256>) -> B256 {
    let values: Vec<_> = values.collect();
    *values.iter().max_by_key(|value| values.iter().filter(|other| other == value).count()).expect("a value")
}

pub async fn run(sizes: &[u64]) {
    let mut columns = Vec::new();
    for logs in sizes {
        columns.push(figures(*logs).await);
    }
    print_columns(&columns);
}
