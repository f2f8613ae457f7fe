//! `demo`: the real product against simulated chains.

use crate::{Exit, config::Config, run, say};
use clap::Args;
use counterfoil_net::{Method, Remote};
use counterfoil_sim::{
    Chain, Node, Rng, TOKEN, TRANSFER_SIGNATURE, mainnet,
    stacks::{self, Account, Block, MARKET, Tx},
};
use std::{
    net::{SocketAddr, TcpListener},
    time::Duration,
};

const HISTORY_BLOCKS: u64 = 500;
const BLOCK_INTERVAL: Duration = Duration::from_millis(600);
const BLOCKS_PER_FORK: u64 = 8;
/// The marketplace makes its last sale here, a few seconds after the demo starts.
const LAST_SALE_HEIGHT: u64 = 8_637_064;

#[derive(Args)]
pub struct Options {
    /// Stop after this long [default: at Ctrl-C]
    #[arg(long)]
    seconds: Option<u64>,
    /// Where to serve [default: 127.0.0.1:3800]
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<SocketAddr>,
}

pub async fn run(options: Options) -> Result<(), Exit> {
    let failed = |error: std::io::Error| Exit::Failed(format!("cannot set up the demo: {error}"));
    let node =
        Node::start(Chain::new(1).mine(HISTORY_BLOCKS, &mainnet(100)).clone()).await.map_err(failed)?;
    let observer = TcpListener::bind("127.0.0.1:0").and_then(|free| free.local_addr()).map_err(failed)?;
    let directory = tempfile::Builder::new().prefix("counterfoil-demo-").tempdir().map_err(failed)?;
    let (path, text) =
        (directory.path().join("counterfoil.toml"), config_text(node.url(), observer, options.listen));
    std::fs::write(&path, &text).map_err(failed)?;
    let config = Config::load(&path)?;

    let address = options.listen.map_or("127.0.0.1:3800".into(), |address| address.to_string());
    say(format!(
        "Two simulated chains are running. The EVM one forks every few seconds, and the marketplace on the\n\
         Stacks one soon goes quiet. Counterfoil follows them with this config:\n\n{text}\n\
         Open http://{address}/ in a browser, or try in another terminal:\n\n  \
         curl http://{address}/health/market\n  \
         curl 'http://{address}/chains/stacks/v1/index/contract-calls?function_name={}&limit=2'\n  \
         sqlite3 {} 'SELECT * FROM transfers ORDER BY block_number DESC LIMIT 3'\n\n\
         Ctrl-C stops the demo and removes its files.\n",
        MARKET.1,
        directory.path().join("demo.db").display(),
    ));
    let time_limit = tokio::time::sleep(options.seconds.map_or(Duration::MAX, Duration::from_secs));
    tokio::select! {
        ended = run::run(&config, run::Mode::default(), counterfoil::shutdown_on_signal()) => ended,
        () = keep_mining(&node) => Ok(()),
        () = keep_pushing(observer) => Ok(()),
        () = time_limit => Ok(()),
    }
}

fn config_text(rpc: &str, observer: SocketAddr, listen: Option<SocketAddr>) -> String {
    let listen = listen.map(|address| format!("listen = \"{address}\"\n\n")).unwrap_or_default();
    let (market, purchase) = (stacks::contract(MARKET.0), MARKET.1);
    format!(
        r#"{listen}[chains.evm]
kind = "evm"
rpc = "{rpc}"
index = "data/evm"

[pipelines.token]
chain = "evm"
sink = "sqlite:demo.db"

[pipelines.token.tables.transfers]
address = "{TOKEN}"
event = "{TRANSFER_SIGNATURE}"

[pipelines.token.sums.received]
keys = ["account"]
terms = [{{ table = "transfers", by = ["to"], add = "value" }}]

[chains.stacks]
kind = "stacks"
observer = "{observer}"
index = "data/stacks"

[pipelines.market]
chain = "stacks"
sink = "sqlite:demo.db"

[pipelines.market.tables.purchases]
contract = "{market}"
function = "{purchase}"
"#
    )
}

async fn keep_mining(node: &Node) {
    let (mut rng, content) = (Rng::with_seed(1), mainnet(100));
    for height in HISTORY_BLOCKS + 1.. {
        tokio::time::sleep(BLOCK_INTERVAL).await;
        let depth = if height.is_multiple_of(BLOCKS_PER_FORK) { rng.u64(1..=3) } else { 0 };
        node.change(|chain| _ = chain.orphan(depth).mine(depth + 1, &content));
        if depth > 0 {
            say(format!("evm chain: a fork replaces the blocks from {} on", height - depth));
        }
    }
}

/// Does what a Stacks node does: sends each block, again and again until it has its 200.
async fn keep_pushing(observer: SocketAddr) {
    let remote = Remote::new("observer", &format!("http://{observer}"), Duration::from_secs(10))
        .expect("a loopback URL");
    let mut rng = Rng::with_seed(2);
    let mut block = Block::first(&mut rng, LAST_SALE_HEIGHT - 60, Vec::new());
    loop {
        let request = || remote.request(Method::POST, "new_block", None).body(block.body().to_string());
        while !remote.fetch(request(), 1 << 20).await.is_ok_and(|answer| answer.status.is_success()) {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        if block.height == LAST_SALE_HEIGHT {
            say(
                "stacks chain: the marketplace makes its last sale. Its checkpoint now stays parked, while scanned_height goes on",
            );
        }
        if block.height + 6 > LAST_SALE_HEIGHT {
            tokio::time::sleep(BLOCK_INTERVAL).await;
        }
        let mut txs = vec![Tx::call(&mut rng, Account::numbered(1), "oracle", "update", &[])];
        let is_sale = LAST_SALE_HEIGHT
            .checked_sub(block.height + 1)
            .is_some_and(|blocks_left| blocks_left.is_multiple_of(3));
        txs.extend(is_sale.then(|| stacks::purchase(&mut rng, u128::from(block.height % 1000))));
        block = block.child(&mut rng, txs);
    }
}
