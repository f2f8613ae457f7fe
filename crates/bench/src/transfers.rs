//! The transfer workload: one token's transfers, 40 to a block and all finalized, from a node that answers
//! from memory and refuses more than 10,000 blocks or 20,000 logs at once.

use crate::{
    http::portal_rate,
    measure::{Comparison, RUNS, Usage, built, process},
};
use counterfoil::{
    Cursor, Stream, StreamOptions,
    evm::{EventTable, EvmChain, Portal, Rpc, TableDecoder},
};
use counterfoil_sim::{Chain, Node, NodeLimits, TOKEN, TRANSFER_SIGNATURE, transfers};
use counterfoil_testkit::{Anvil, Kind, Project, Row, Store, free_port, tool, transfer_rows};
use serde_json::json;
use std::{
    io::Write,
    process::Command,
    time::{Duration, Instant},
};

pub const STREAM_ONLY: &str = "--stream-only";
const PER_BLOCK: u64 = 40;
/// About as many as USDC's transfers of this many blocks have.
const ACCOUNTS: u64 = 100_000;

pub struct Workload {
    pub node: Node,
    pub events: u64,
}

impl Workload {
    pub async fn new(events: u64) -> Self {
        let mut chain = Chain::new(7);
        chain.mine(events / PER_BLOCK, &transfers(PER_BLOCK..=PER_BLOCK, ACCOUNTS)).finality_depth = Some(0);
        let node = Node::start(chain.stored()).await.expect("a node");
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
        match store.kind {
            Kind::Parquet => {
                assert_eq!(store.select("transfer", "log_index").await.len() as u64, self.events)
            }
            _ => self.expect_count(store, "SELECT count(*) FROM transfer").await,
        }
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

    /// The rows as a sink stores them, with the key first.
    pub fn rows(&self) -> Vec<Row> {
        let mut rows = transfer_rows(&self.node.chain());
        for row in &mut rows {
            let time = chrono::DateTime::from_timestamp(row[2].parse().expect("seconds"), 0).expect("a time");
            row[2] = time.to_rfc3339_opts(chrono::SecondsFormat::Secs, true);
        }
        rows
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

const FLOOR_TABLE: &str = "CREATE TABLE floor (block_number bigint, log_index bigint, block_timestamp TIME, transaction_hash text,
    transaction_index bigint, contract_address text, \"from\" text, \"to\" text, value WIDE, PRIMARY KEY (block_number, log_index))";

/// One prepared statement in one transaction, from memory, with SQLite's defaults.
pub fn bare_sqlite_insert(rows: &[Row]) -> Usage {
    let typed: Vec<[i64; 3]> =
        rows.iter().map(|row| [0, 1, 4].map(|column| row[column].parse().expect("a number"))).collect();
    let folder = tempfile::tempdir().expect("a folder");
    let began_at = Instant::now();
    let insert = || {
        let mut connection = rusqlite::Connection::open(folder.path().join("floor.db"))?;
        let tx = connection.transaction()?;
        tx.execute_batch(&FLOOR_TABLE.replace("TIME", "text").replace("WIDE", "text"))?;
        let mut statement = tx.prepare("INSERT INTO floor VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)")?;
        for (row, [height, index, transaction]) in rows.iter().zip(&typed) {
            statement.execute((
                height,
                index,
                &row[2],
                &row[3],
                transaction,
                &row[5],
                &row[6],
                &row[7],
                &row[8],
            ))?;
        }
        drop(statement);
        tx.commit()
    };
    insert().expect("the insert");
    Usage { wall: began_at.elapsed(), ..Usage::default() }
}

/// `psql`'s `\copy` from a file.
pub async fn bare_postgres_copy(store: &mut Store, rows: &[Row]) -> Usage {
    let mut file = tempfile::NamedTempFile::new().expect("a file");
    file.write_all(rows.iter().map(|row| row.join("\t") + "\n").collect::<String>().as_bytes())
        .expect("the rows");
    store.clear().await;
    store.query(&FLOOR_TABLE.replace("TIME", "timestamptz").replace("WIDE", "numeric")).await;
    let mut psql = Command::new(tool("postgres").join("bin/psql"));
    psql.args([&store.sink(), "-c", &format!("\\copy floor FROM '{}'", file.path().display())]);
    Usage { wall: process(psql).await.wall, ..Usage::default() }
}

pub async fn sqlite() {
    for (events, runs) in [(4_000, RUNS), (400_000, RUNS), (4_000_000, 3)] {
        let (workload, mut comparison) = (Workload::new(events).await, Comparison::new(events));
        let rows = workload.rows();
        for _ in 0..runs {
            comparison.add("Bare insert", bare_sqlite_insert(&rows));
            comparison.add("Counterfoil", workload.counterfoil(&mut Store::start(Kind::Sqlite).await).await);
        }
        comparison.print();
    }
}

pub async fn postgres() {
    let (workload, mut store) = (Workload::new(400_000).await, Store::start(Kind::Postgres).await);
    let (rows, envio, mut comparison) = (workload.rows(), tool("envio"), Comparison::new(workload.events));
    for _ in 0..RUNS {
        comparison.add("Counterfoil", workload.counterfoil(&mut store).await);
        comparison.add("Bare `\\copy`", bare_postgres_copy(&mut store, &rows).await);

        store.clear().await;
        let mut command = Command::new(envio.join("run"));
        command
            .env("RPC_URL", workload.node.url())
            .env("PG_URL", store.sink())
            .env("PEER_PORT", free_port().to_string());
        command.env("LAST_BLOCK", workload.node.chain().tip_height().to_string());
        comparison.add("Envio", workload.time(command).await);
        workload.expect_count(&store, "SELECT count(*) FROM \"Transfer\"").await;
    }
    comparison.print();
}

async fn beside_fetch_and_decode(kind: Kind) {
    let (workload, mut store) = (Workload::new(1_000_000).await, Store::start(kind).await);
    let mut comparison = Comparison::new(workload.events);
    for _ in 0..3 {
        comparison
            .add("Fetch and decode alone (library)", workload.fetch_and_decode(workload.node.url()).await);
        comparison.add(&format!("Into {kind:?}"), workload.counterfoil(&mut store).await);
    }
    comparison.print();
}

pub async fn clickhouse() {
    beside_fetch_and_decode(Kind::ClickHouse).await;
}

pub async fn parquet() {
    beside_fetch_and_decode(Kind::Parquet).await;
}

/// The handler of `examples/postgres_balances.rs`.
pub async fn balances() {
    let (workload, mut store) = (Workload::new(400_000).await, Store::start(Kind::Postgres).await);
    let mut comparison = Comparison::new(workload.events);
    let total: u128 = workload.rows().iter().map(|row| row[8].parse::<u128>().expect("an amount")).sum();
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

/// A slow endpoint, the calls that the tip takes, a WebSocket's delay, and `verify`.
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
    for _ in 0..3 {
        for (job, delay_ms) in [("Into SQLite", 0), ("With 100 ms of delay on every request", 100)] {
            node.set_limits(NodeLimits { delay: Duration::from_millis(delay_ms), ..NodeLimits::default() });
            comparison.add(job, workload.counterfoil(&mut store).await);
        }
        comparison
            .add("`verify`, against a local index", workload.time(indexed.command(&["verify", "p0"])).await);
    }
    comparison.print();

    for pipelines in [1, 50] {
        let content = transfers(1..=PER_BLOCK, ACCOUNTS);
        let node = Node::start(Chain::new(1).mine(100, &content).clone()).await.expect("a node");
        let project = config(&format!("rpc = \"{}\"", node.url()), pipelines, &TOKEN.to_string());
        let _running = project.spawn("run");
        tokio::time::sleep(Duration::from_secs(3)).await;
        node.take_calls();
        for _ in 0..40 {
            node.change(|chain| _ = chain.mine(1, &content));
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        project.health("p0", json!({"scanned_height": 140})).await;
        println!(
            "Four blocks a second, {pipelines} pipelines: {:.2} calls a block\n",
            node.take_calls().values().sum::<u64>() as f64 / 40.0
        );
    }

    let anvil = Anvil::start().await;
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
