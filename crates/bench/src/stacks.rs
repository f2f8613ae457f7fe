//! Stacks, on blocks of 20 calls and 100 events.

use crate::{
    http::{Client, json_rate, request_rate, scattered},
    measure::{Usage, built, folder_bytes, median, peak_bytes, process},
    sources::{Source, Sources},
};
use counterfoil_sim::{
    Rng,
    stacks::{Account, Block, MARKET, Tx, contract, purchase},
};
use counterfoil_testkit::{Kind, Project, Store, free_port};
use std::{
    fs::File,
    io::{BufWriter, Write},
    time::Instant,
};

const CALLS_PER_BLOCK: u64 = 20;
const EVENTS_PER_BLOCK: u64 = 100;
const PUSHED_BLOCKS: usize = 2000;

/// The bodies of `blocks` blocks. In the first tenth, one call of each is to the contract `once-busy`.
fn bodies(blocks: u64) -> impl Iterator<Item = String> {
    let mut rng = Rng::with_seed(5);
    let mut block = Block::first(&mut rng, 0, Vec::new());
    (0..blocks).map(move |number| {
        let mut txs = Vec::from_iter(
            (0..CALLS_PER_BLOCK).map(|place| purchase(&mut rng, (number * CALLS_PER_BLOCK + place).into())),
        );
        if number < blocks / 10 {
            txs[0].raw = Tx::call(&mut rng, Account::numbered(1), "once-busy", "ping", &[]).raw;
        }
        block = block.child(&mut rng, txs);
        block.body().to_string()
    })
}

fn station(observer_port: u16) -> Project {
    let project = Project::new(built("counterfoil"));
    project.configure(&format!(
        "[chains.main]\nkind = \"stacks\"\nobserver = \"127.0.0.1:{observer_port}\"\nindex = \"index\"\n"
    ));
    project
}

/// Blocks a second: pushed one at a time, and with a bare write and fsync of each body.
async fn push_rates() -> [f64; 2] {
    let (bodies, port) = (Vec::from_iter(bodies(PUSHED_BLOCKS as u64)), free_port());
    let project = station(port);
    let (mut file, began_at) = (File::create(project.path("bare")).expect("a file"), Instant::now());
    bodies
        .iter()
        .try_for_each(|body| file.write_all(body.as_bytes()).and_then(|()| file.sync_all()))
        .expect("a write");
    let (bare, _running) = (began_at.elapsed(), project.spawn("run"));
    let (mut client, began_at) = (Client::connect_when_up(port).await, Instant::now());
    for body in &bodies {
        client.post("/new_block", body).await;
    }
    [began_at.elapsed(), bare].map(|time| PUSHED_BLOCKS as f64 / time.as_secs_f64())
}

/// The pipeline `job`, with the marketplace's calls in `events`.
pub fn sales_pipeline() -> String {
    format!(
        "[pipelines.job]\nchain = \"main\"\nsink = \"${{SINK}}\"\n[pipelines.job.tables.events]\ncontract = \"{}\"\n",
        contract(MARKET.0)
    )
}

/// How many of those calls `blocks` blocks have.
pub fn sales(blocks: u64) -> u64 {
    blocks * CALLS_PER_BLOCK - blocks / 10
}

/// An index of `blocks` blocks, with this `option` in its chain's section, and what its `import` from a gzip archive took.
pub async fn imported(blocks: u64, option: &str) -> (Sources, Usage) {
    let indexer = station(free_port());
    indexer.append(option);
    let file = BufWriter::new(File::create(indexer.path("archive.tsv.gz")).expect("a file"));
    let mut archive = flate2::write::GzEncoder::new(file, flate2::Compression::fast());
    bodies(blocks)
        .zip(1..)
        .try_for_each(|(body, id)| writeln!(archive, "{id}\t2026-01-01 00:00:00+00\t/new_block\t{body}"))
        .expect("a write");
    drop(archive.finish().expect("an archive"));
    let import = process(indexer.command(&["import", "main", "archive.tsv.gz"])).await;
    (Sources { node: None, indexer }, import)
}

async fn figures(blocks: u64) -> Vec<(&'static str, String)> {
    let ((sources, import), events) = (imported(blocks, "").await, (blocks * EVENTS_PER_BLOCK) as f64);
    let (project, mut store) = (&sources.indexer, Store::start(Kind::Sqlite).await);
    let copy = sources.copy(Source::Upstream, &mut store, &sales_pipeline(), sales(blocks)).await;
    let disk_bytes = folder_bytes(&project.path("index"));

    let running = project.spawn("run");
    let mut client = Client::connect_when_up(project.port).await;
    let calls = format!("contract-calls?contract_id={}&function_name={}", contract(MARKET.0), MARKET.1);
    let json = json_rate(project.port, &calls).await;
    let (quiet, mut polls) = (
        format!("contract-calls?contract_id={}&cursor={}:0", contract("once-busy"), blocks / 10),
        Vec::new(),
    );
    for _ in 0..1001 {
        let began_at = Instant::now();
        assert!(client.get(&quiet).await.starts_with(br#"{"contract_calls":[],"next_cursor":null"#));
        polls.push(began_at.elapsed());
    }

    let tx_id = store.query("SELECT tx_id FROM events LIMIT 1").await.concat().concat();
    let by_id = format!("transactions/{tx_id}");
    let routes = [
        ("200 `events`, answers/s", "events?event_type=print&from_height=HEIGHT"),
        ("200 `ft-transfers`", "ft-transfers?from_height=HEIGHT"),
        ("200 `nft-transfers`", "nft-transfers?from_height=HEIGHT"),
        ("200 `transactions`", "transactions?from_height=HEIGHT"),
        ("200 `blocks`", "blocks?from_height=HEIGHT"),
        ("200 `canonical` blocks", "canonical?from_height=HEIGHT"),
        ("A block by its height", "blocks/HEIGHT"),
        ("A transaction by its id", &by_id),
    ];
    let mut rates = Vec::new();
    for (name, route) in routes {
        let path = format!("/v1/index/{route}");
        let request = move |number| {
            (path.replace("HEIGHT", &(1 + scattered(number) % (blocks - 200)).to_string()), None)
        };
        rates.push((name, format!("{:.0}", request_rate(project.port, request).await)));
    }

    let (whole, [pushed, bare]) = (|rate: f64| format!("{rate:.0}"), push_rates().await);
    let figures = vec![
        ("Events", whole(events)),
        ("Pushed one at a time, blocks/s", whole(pushed)),
        ("A bare write and fsync of each body, blocks/s", whole(bare)),
        ("`import` of a gzip archive, events/s", whole(events / import.wall.as_secs_f64())),
        ("Its peak memory, MB", (import.peak_bytes.unwrap_or(0) / 1_000_000).to_string()),
        ("On disk, bytes an event, with calls and blocks", whole(disk_bytes as f64 / events)),
        ("Contract calls as JSON, rows/s", whole(json)),
        (
            "Contract calls over the feed into SQLite, rows/s",
            whole(sales(blocks) as f64 / copy.wall.as_secs_f64()),
        ),
        ("An empty poll of a once-busy contract, ms", format!("{:.3}", median(polls).as_secs_f64() * 1e3)),
        ("The server's peak memory, MB", (peak_bytes(running.id()).unwrap_or(0) / 1_000_000).to_string()),
    ];
    [figures, rates].concat()
}

pub async fn run() {
    crate::measure::print_columns(&[figures(5_000).await, figures(50_000).await]);
}
