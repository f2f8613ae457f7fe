//! What a provider is asked for: calls at the tip, the delay from a block to its row, and the calls of a backfill.

use crate::measure::{built, median};
use counterfoil::primitives::{Address, U256};
use counterfoil_sim::{
    Backend, Chain, Content, Lie, Node, NodeLimits, Rng, TOKEN, TRANSFER_SIGNATURE, mainnet, transfer,
    transfers,
};
use counterfoil_testkit::{Project, SocketFront};
use futures::future::join_all;
use serde_json::json;
use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};
use tokio::time::{Instant, sleep, sleep_until};

const HISTORY_BLOCKS: u64 = 100;
const WARM_UP: Duration = Duration::from_secs(24);
const MEASURED: Duration = Duration::from_secs(240);

/// A chain on a steady beat, and who follows it.
struct Tip {
    name: &'static str,
    block_ms: u64,
    pipelines: u8,
    /// How many contracts each pipeline names.
    contracts: u8,
    /// Whether every block has a transfer of the first contract.
    is_busy: bool,
    /// Set for a WebSocket: how long a message takes each way.
    one_way_ms: Option<u64>,
}

const QUIET: Tip =
    Tip { name: "", block_ms: 12_000, pipelines: 1, contracts: 1, is_busy: false, one_way_ms: None };
const TIPS: [Tip; 9] = [
    Tip { name: "A quiet contract", ..QUIET },
    Tip { name: "40 pipelines of quiet contracts", pipelines: 40, ..QUIET },
    Tip { name: "200 quiet contracts", contracts: 200, ..QUIET },
    Tip { name: "An event in every block", is_busy: true, ..QUIET },
    Tip { name: "A quiet contract", block_ms: 2000, ..QUIET },
    Tip { name: "An event in every block", block_ms: 2000, is_busy: true, ..QUIET },
    Tip { name: "A quiet contract", block_ms: 250, ..QUIET },
    Tip { name: "An event in every block", block_ms: 250, is_busy: true, ..QUIET },
    Tip {
        name: "The same, over a WebSocket with 150 ms round trips",
        block_ms: 200,
        is_busy: true,
        one_way_ms: Some(75),
        ..QUIET
    },
];

pub async fn run() {
    println!(
        "| At the tip | Block time | Calls a day | Credits a day | Block to row, ms |\n|---|--:|--:|--:|--:|"
    );
    // They mostly wait, so they run side by side.
    let following = TIPS.iter().map(|tip| tokio::spawn(follow(tip)));
    join_all(following).await.into_iter().for_each(|row| println!("{}", row.expect("a good run")));
    println!(
        "\n| A backfill of 20,000 blocks | `eth_getLogs` | All calls | Refused | Seconds |\n|---|--:|--:|--:|--:|"
    );
    backfills().await;
}

fn contract(number: u8) -> Address {
    Address::with_last_byte(number + 1)
}

/// Each pipeline has its own `contracts` contracts.
fn project(url: &str, pipelines: u8, contracts: u8) -> Project {
    let pipeline = |number: u8| {
        let addresses = json!(Vec::from_iter((0..contracts).map(|place| contract(number + place))));
        format!(
            "[pipelines.p{number}]\nchain = \"main\"\n[pipelines.p{number}.tables.transfers]\n\
             address = {addresses}\nevent = \"{TRANSFER_SIGNATURE}\"\n"
        )
    };
    let project = Project::new(built("counterfoil"));
    let pipelines = String::from_iter((0..pipelines).map(pipeline));
    project.configure(&format!("[chains.main]\nkind = \"evm\"\nrpc = \"{url}\"\n{pipelines}"));
    project
}

async fn follow(tip: &Tip) -> String {
    let others = mainnet(320);
    let own = Vec::from_iter(tip.is_busy.then(|| transfer(contract(0), TOKEN, TOKEN, U256::ONE)));
    let content: Content = Arc::new(move |height, rng| [own.clone(), others(height, rng)].concat());
    let mut chain = Chain::new(1);
    chain.block_seconds = tip.block_ms.div_ceil(1000);
    chain.blocks_per_beat = 1000u64.div_ceil(tip.block_ms);
    chain.genesis_time =
        UNIX_EPOCH.elapsed().expect("a clock").as_secs() - HISTORY_BLOCKS * tip.block_ms / 1000;
    let began_at = Instant::now();
    let node = Arc::new(Node::start(chain.mine(HISTORY_BLOCKS, &content).stored()).await.expect("a node"));
    let front = SocketFront::start(node.clone(), Duration::from_millis(tip.one_way_ms.unwrap_or(0))).await;
    let project =
        project(if tip.one_way_ms.is_some() { &front.url } else { node.url() }, tip.pipelines, tip.contracts);
    let _running = project.spawn("run");

    let period = Duration::from_millis(tip.block_ms);
    let [warm_up_blocks, blocks] =
        [WARM_UP, WARM_UP + MEASURED].map(|time| time.div_duration_f64(period) as u32);
    let mining = async {
        for block in 1..=blocks {
            sleep_until(began_at + period * block).await;
            if block == warm_up_blocks {
                node.take_calls();
            }
            node.change(|chain| _ = chain.mine(1, &content));
        }
        node.take_calls()
    };
    let watching = async {
        sleep(WARM_UP).await;
        let database = rusqlite::Connection::open(project.path("p0.db")).expect("the database");
        let mut delays = Vec::new();
        for block in (warm_up_blocks + 1..blocks).filter(|_| tip.is_busy) {
            sleep_until(began_at + period * block).await;
            let sql = "SELECT max(block_number) FROM transfers";
            while database.query_row(sql, [], |row| row.get::<_, u32>(0)).expect("a row")
                < HISTORY_BLOCKS as u32 + block
            {
                sleep(Duration::from_millis(4)).await;
            }
            delays.push((began_at + period * block).elapsed());
        }
        if tip.is_busy { median(delays).as_millis().to_string() } else { String::new() }
    };
    let (calls, delay_ms) = tokio::join!(mining, watching);
    let days = MEASURED.as_secs_f64() / 86_400.0;
    let infura = NodeLimits::INFURA.meter.expect("it has one");
    let credits: f64 = calls.iter().map(|(method, calls)| infura.price(method) * *calls as f64).sum();
    let calls = calls.values().sum::<u64>() as f64;
    format!(
        "| {} | {period:?} | {:.0} | {:.1} million | {delay_ms} |",
        tip.name,
        calls / days,
        credits / days / 1e6
    )
}

async fn backfills() {
    let of_first = |per_block, one_in: u64| -> Content {
        let content = transfers(per_block, 1000);
        Arc::new(move |height, rng| {
            let mut logs = if rng.u64(..one_in) == 0 { content(height, rng) } else { Vec::new() };
            logs.iter_mut().for_each(|log| log.address = contract(0));
            logs
        })
    };
    let of_forty: Content =
        Arc::new(|_, rng| vec![transfer(contract(rng.u8(..40)), TOKEN, TOKEN, U256::ONE)]);
    let narrow = NodeLimits { span_blocks: 100, ..NodeLimits::default() };
    let liar = [(0.02, Backend::Lying(Lie::Empty))];
    let jobs: [(&str, Content, NodeLimits, &[_], u8); 7] = [
        ("Events in every block, 100 blocks a call", of_first(2..=2, 1), narrow, &[], 1),
        ("Events in one block of 40", of_forty.clone(), narrow, &[], 1),
        ("40 such pipelines", of_forty, narrow, &[], 40),
        ("Events in every block, and 2% of answers empty", of_first(2..=2, 1), narrow, &liar, 1),
        ("Events in one block of 40, and 2% of answers empty", of_first(1..=1, 40), narrow, &liar, 1),
        ("Events in every block, on Infura's Developer plan", of_first(2..=2, 1), NodeLimits::INFURA, &[], 1),
        (
            "Events in every block, on Alchemy's free plan",
            of_first(2..=2, 1),
            NodeLimits::ALCHEMY_FREE,
            &[],
            1,
        ),
    ];
    for (name, content, limits, backends, pipelines) in jobs {
        let chain = Chain::new(1).mine(20_000, &content).stored();
        let events = chain
            .blocks()
            .flat_map(|block| block.logs.clone())
            .filter(|log| log.address == contract(0))
            .count();
        let node = Node::start(chain).await.expect("a node");
        node.set_limits(limits);
        node.balance(backends, Rng::with_seed(1));
        let project = project(node.url(), pipelines, 1);
        let seconds = crate::measure::process(project.command(&["run", "--once"])).await.wall.as_secs_f64();
        let calls: BTreeMap<_, _> = node.take_calls();
        assert_eq!(project.succeed("status --json").await.json()["pipelines"]["p0"]["events"], events);
        let (ranges, all) = (calls["eth_getLogs"], calls.values().sum::<u64>());
        println!("| {name} | {ranges} | {all} | {} | {seconds:.1} |", node.calls_over_the_meter());
    }
}
