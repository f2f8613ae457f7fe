//! `demo`: the real product against a simulated chain.

use crate::{Exit, config::Config, run, say};
use clap::Args;
use counterfoil::primitives::{Address, B256, U256, address, keccak256};
use counterfoil_sim::{Chain, Content, Node, Rng, SimLog, TOKEN, TRANSFER_SIGNATURE, mainnet};
use std::{net::SocketAddr, sync::Arc, time::Duration};

const MARKET: Address = address!("0x000000000000000000000000000000000000cafe");
const HISTORY_BLOCKS: u64 = 500;
/// The marketplace makes its last sale here, a few seconds after the demo starts.
const LAST_SALE_HEIGHT: u64 = HISTORY_BLOCKS + 6;
const BLOCK_INTERVAL: Duration = Duration::from_millis(600);
const BLOCKS_PER_FORK: u64 = 8;

#[derive(Args)]
pub struct Options {
    /// Stop after this long [default: at Ctrl-C]
    #[arg(long)]
    seconds: Option<u64>,
    /// Where to serve health [default: 127.0.0.1:3800]
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<SocketAddr>,
}

pub async fn run(options: Options) -> Result<(), Exit> {
    let failed = |error: std::io::Error| Exit::Failed(format!("cannot set up the demo: {error}"));
    let (mut chain, content) = (Chain::new(1), content());
    chain.mine(HISTORY_BLOCKS, &content);
    let node = Node::start(chain).await.map_err(failed)?;
    let directory = tempfile::Builder::new().prefix("counterfoil-demo-").tempdir().map_err(failed)?;
    let (path, text) = (directory.path().join("counterfoil.toml"), config_text(node.url(), options.listen));
    std::fs::write(&path, &text).map_err(failed)?;
    let config = Config::load(&path)?;

    let address = options.listen.map_or("127.0.0.1:3800".into(), |address| address.to_string());
    say(format!(
        "A simulated chain is running. It forks every few seconds, and its marketplace soon goes quiet.\n\
         Counterfoil follows it with this config:\n\n{text}\n\
         Try, in another terminal:\n\n  \
         curl http://{address}/health/market\n  \
         curl 'http://{address}/v1/index/logs?address={MARKET:#x}&limit=2'\n  \
         sqlite3 {} 'SELECT * FROM transfers ORDER BY block_number DESC LIMIT 3'\n\n\
         Ctrl-C stops the demo and removes its files.\n",
        directory.path().join("demo.db").display(),
    ));
    let time_limit = tokio::time::sleep(options.seconds.map_or(Duration::MAX, Duration::from_secs));
    tokio::select! {
        ended = run::run(&config, false) => ended,
        () = keep_mining(&node, &content) => Ok(()),
        () = time_limit => Ok(()),
    }
}

fn config_text(rpc: &str, listen: Option<SocketAddr>) -> String {
    let listen = listen.map(|address| format!("listen = \"{address}\"\n\n")).unwrap_or_default();
    format!(
        r#"{listen}[chains.demo]
kind = "evm"
rpc = "{rpc}"
index = "index"

[pipelines.token]
chain = "demo"
sink = "sqlite:demo.db"

[pipelines.token.tables.transfers]
address = "{TOKEN}"
event = "{TRANSFER_SIGNATURE}"

[pipelines.market]
chain = "demo"
sink = "sqlite:demo.db"

[pipelines.market.tables.sales]
address = "{MARKET}"
event = "Sale(uint256 indexed item, uint256 price)"
"#
    )
}

/// Blocks shaped like Ethereum's, with a sale in every third until the marketplace goes quiet.
fn content() -> Content {
    let (ordinary, sale) = (mainnet(100), keccak256("Sale(uint256,uint256)"));
    Arc::new(move |height, rng: &mut Rng| {
        let mut logs = ordinary(height, rng);
        if height <= LAST_SALE_HEIGHT && (LAST_SALE_HEIGHT - height).is_multiple_of(3) {
            let (item, price) = (B256::from(U256::from(height)), U256::from(rng.u32(..)).to_be_bytes_vec());
            logs.insert(0, SimLog::new(MARKET, vec![sale, item], price));
        }
        logs
    })
}

async fn keep_mining(node: &Node, content: &Content) {
    let mut rng = Rng::with_seed(1);
    for height in HISTORY_BLOCKS + 1.. {
        tokio::time::sleep(BLOCK_INTERVAL).await;
        let depth = if height.is_multiple_of(BLOCKS_PER_FORK) { rng.u64(1..=3) } else { 0 };
        node.change(|chain| {
            chain.orphan(depth).mine(depth + 1, content);
        });
        if depth > 0 {
            say(format!("chain: a fork replaces the blocks from {} on", height - depth));
        }
        if height == LAST_SALE_HEIGHT {
            say(
                "chain: the marketplace makes its last sale. Its checkpoint now stays parked, while scanned_height goes on",
            );
        }
    }
}
