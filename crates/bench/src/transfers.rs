//! The transfer workload: one token's transfers, 40 to a block and all finalized, from a node that answers
//! from memory and refuses more than 10,000 blocks or 20,000 logs at once.

use crate::{
    http::portal_rate,
    measure::{Comparison, RUNS, Usage, built, process},
    sources::settled,
};
use counterfoil::{
    Cursor, Stream, StreamOptions,
    evm::{EventTable, EvmChain, Portal, Rpc, TableDecoder},
};
use counterfoil_sim::{Chain, Node, NodeLimits, Recording, TOKEN, TRANSFER_SIGNATURE, transfers};
use counterfoil_testkit::{DevNode, Kind, Project, Store, transfer_rows};
use serde_json::json;
use std::{
    process::Command,
    time::{Duration, Instant},
};

pub const STREAM_ONLY: &str = "--stream-only";
pub const PER_BLOCK: u64 = 40;
/// About as many as USDC's transfers of this many blocks have.
pub const ACCOUNTS: u64 = 100_000;

pub fn chain(events: u64) -> Chain {
    settled(events / PER_BLOCK, &transfers(PER_BLOCK..=PER_BLOCK, ACCOUNTS))
}

pub struct Workload {
    pub node: Node,
    pub events: u64,
}

impl Workload {
    pub async fn new(events: u64) -> Self {
        let node = Node::start(chain(events).stored()).await.expect("a node");
        // The node renders each block's JSON when first asked.
        stream_only(node.url()).await;
        Self { node, events }
    }

    async fn time(&self, command: Command) -> Usage {
        self.node.take_calls();
        let usage = process(command).await;
        Usage { rpc_calls: Some(self.node.take_calls().values().sum()), ..usage }
    }

    /// The one-line form of the command, into a new database of `store`.
    async fn counterfoil(&self, store: &mut Store) -> Usage {
        store.clear().await;
        let mut command = Command::new(built("counterfoil"));
        command.args(["run", "--once", "--rpc", self.node.url(), "--address", &TOKEN.to_string()]);
        command.args(["--event", TRANSFER_SIGNATURE, "--sink", &store.sink()]);
        let usage = self.time(command).await;
        self.expect_count(store, "SELECT count(*) FROM transfer").await;
        usage
    }

    async fn fetch_and_decode(&self, url: &str) -> Usage {
        let mut command = Command::new(built("counterfoil-bench"));
        command.args([STREAM_ONLY, url]);
        self.time(command).await
    }

    async fn expect_count(&self, store: &Store, sql: &str) {
        assert_eq!(store.query(sql).await, [[self.events.to_string()]]);
    }
}

/// Fetches and decodes into rows, through the library, and stores nothing.
pub async fn stream_only(url: &str) {
    let table = EventTable::new("transfers", TRANSFER_SIGNATURE.parse().expect("a signature"), &[TOKEN])
        .expect("a table");
    let chain: Box<dyn EvmChain> = if url.contains("/datasets/") {
        Box::new(Portal::new(url).expect("a URL"))
    } else {
        Box::new(Rpc::new(url).expect("a URL"))
    };
    let source = chain.tables(TableDecoder::new(vec![table]));
    let mut stream =
        Stream::new(source, Cursor::starting_at(0), StreamOptions { once: true, ..StreamOptions::default() });
    while stream.next().await.expect("a page").is_some() {}
}

/// The handler of `examples/postgres_balances.rs`.
pub async fn handler() {
    let (workload, mut store) = (Workload::new(400_000).await, Store::start(Kind::Postgres).await);
    let mut comparison = Comparison::new(workload.events);
    let total: u128 = transfer_rows(&workload.node.chain())
        .iter()
        .map(|row| row[8].parse::<u128>().expect("an amount"))
        .sum();
    for _ in 0..RUNS {
        store.clear().await;
        let mut command = Command::new(built("examples/postgres_balances"));
        command.arg("--once").env("RPC_URL", workload.node.url()).env("SINK", store.sink());
        command.env("START_HEIGHT", "0").env("LISTEN", "127.0.0.1:0");
        comparison.add(&format!("Balances of {ACCOUNTS} accounts"), workload.time(command).await);
        assert_eq!(
            store.query("SELECT sum(received), sum(balance) FROM balances").await,
            [[total.to_string(), "0".into()]]
        );
    }
    comparison.print();
}

/// A Portal as the source, and an index as a Portal. `PORTAL_PEER` may name a program to run beside: it gets
/// `PORTAL_URL` and `LAST_BLOCK`, and with `PG_URL` it must fill a table `transfers` there.
pub async fn portal() {
    let mut store = Store::start(Kind::Postgres).await;
    for (events, runs) in [(400_000, 3), (4_000_000, 1)] {
        let (workload, project) = (Workload::new(events).await, Project::new(built("counterfoil")));
        let (url, mut streamed, mut stored) =
            (workload.node.portal_url(), Comparison::new(events), Comparison::new(events));
        let peer = || {
            let mut command = Command::new(std::env::var("PORTAL_PEER").ok().filter(|_| runs > 1)?);
            command.env("PORTAL_URL", &url).env("LAST_BLOCK", workload.node.chain().tip_height().to_string());
            Some(command)
        };
        let chain = format!("[chains.main]\nkind = \"evm\"\nportal = \"{url}\"\n");
        for run in 0..runs {
            streamed.add("Stream and decode (library)", workload.fetch_and_decode(&url).await);
            store.clear().await;
            project.configure(&format!(
                "{chain}[pipelines.token]\nchain = \"main\"\nsink = \"{}\"\n\
                 [pipelines.token.tables.transfers]\naddress = \"{TOKEN}\"\nevent = \"{TRANSFER_SIGNATURE}\"\n",
                store.sink()
            ));
            stored.add("Into PostgreSQL", workload.time(project.command(&["run", "--once"])).await);
            workload.expect_count(&store, "SELECT count(*) FROM transfers").await;
            if let Some((streaming, mut storing)) = peer().zip(peer()).filter(|_| run == 0) {
                streamed.add("The peer", workload.time(streaming).await);
                store.clear().await;
                storing.env("PG_URL", store.sink());
                stored.add("The peer", workload.time(storing).await);
                workload.expect_count(&store, "SELECT count(*) FROM transfers").await;
            }
        }
        streamed.print();
        stored.print();
        project.configure(&format!("{chain}index = \"index\"\n"));
        project.succeed("run --once").await;
        let _running = project.spawn("run");
        for clients in [1, 2] {
            println!(
                "Served with zstd to {clients} at once: {:.0} logs/s\n",
                portal_rate(project.port, clients, events / PER_BLOCK).await * PER_BLOCK as f64
            );
        }
    }
}

/// A slow endpoint, anvil's WebSocket, `verify` and `import`.
pub async fn providers() {
    let (workload, mut store) = (Workload::new(400_000).await, Store::start(Kind::Sqlite).await);
    let (node, mut comparison) = (&workload.node, Comparison::new(workload.events));
    let config = |chain: &str, pipelines: usize, address: &str| {
        let pipeline = |number| {
            format!(
                "[pipelines.p{number}]\nchain = \"main\"\n[pipelines.p{number}.tables.transfers]\naddress = \"{address}\"\nevent = \"{TRANSFER_SIGNATURE}\"\n"
            )
        };
        let project = Project::new(built("counterfoil"));
        project.configure(&format!(
            "[chains.main]\nkind = \"evm\"\n{chain}\n{}",
            String::from_iter((0..pipelines).map(pipeline))
        ));
        project
    };
    let indexed = config(&format!("rpc = \"{}\"\nindex = \"index\"", node.url()), 1, &TOKEN.to_string());
    indexed.succeed("run --once").await;
    indexed.write("blocks.jsonl", Recording::text(&node.chain()));
    for _ in 0..3 {
        for (job, delay_ms) in [("Into SQLite", 0), ("With 100 ms of delay on every request", 100)] {
            node.set_limits(NodeLimits { delay: Duration::from_millis(delay_ms), ..NodeLimits::default() });
            comparison.add(job, workload.counterfoil(&mut store).await);
        }
        comparison
            .add("`verify`, against a local index", workload.time(indexed.command(&["verify", "p0"])).await);
        let importer = config("index = \"index\"", 0, "");
        let import =
            importer.command(&["import", "main", &indexed.path("blocks.jsonl").display().to_string()]);
        comparison.add("`import` of the same blocks into an index", workload.time(import).await);
    }
    comparison.print();

    let anvil = DevNode::anvil().await;
    let owner = anvil.call("eth_accounts", json!([])).await[0].take();
    let token = anvil.deploy_erc20(&owner).await;
    let project = config(
        &format!("rpc = \"{}\"", anvil.url.replace("http", "ws")),
        1,
        token.as_str().expect("an address"),
    );
    let (_running, mut times) = (project.spawn("run"), Vec::new());
    project.health("p0", json!({"events": 1})).await;
    let database = rusqlite::Connection::open(project.path("p0.db")).expect("the database");
    for rows in 2..33 {
        let began_at = Instant::now();
        anvil.call("eth_sendTransaction", json!([{"from": owner, "to": token, "gas": "0x30000", "data": format!("0xa9059cbb{:064x}{rows:064x}", 7)}])).await;
        while database.query_row("SELECT count(*) FROM transfers", [], |row| row.get::<_, i64>(0)) != Ok(rows)
        {
            std::thread::sleep(Duration::from_micros(200));
        }
        times.push(began_at.elapsed());
        tokio::time::sleep(Duration::from_millis(70)).await;
    }
    println!(
        "From a transaction sent to anvil to its row, over a WebSocket: {:.1} ms",
        crate::measure::median(times).as_secs_f64() * 1e3
    );
}
