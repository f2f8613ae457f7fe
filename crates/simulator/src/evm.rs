//! An EVM chain with factories, behind JSON-RPC and a Portal whose backends may lag, lie or be on a losing branch.

use crate::{
    config::{Config, Layout, Table},
    fate::{Fate, Trouble},
    liar::Liar,
    network::Network,
    truth::{Block, Row},
    world::{LONG_HISTORY_BLOCKS, Way, World},
};
use alloy_primitives::{Address, I256, keccak256};
use counterfoil_core::{
    BlockHash, BlockRef, Result,
    table::{ChainTables, RecordSource},
};
use counterfoil_evm::{
    EventTable, EvmChain, LogCatalog, LogTables, Portal, PortalOptions, Rpc, RpcOptions, TableDecoder,
};
use counterfoil_index::{Archive, Index, Tuning};
use counterfoil_sim::{
    Chain, Content, History, Meter, Node, NodeLimits, PortalQuirk, Reply, SimLog, TOKEN, TRANSFER_SIGNATURE,
    dex::{self, FACTORIES, POOL_CREATED, SWAP},
};
use parking_lot::Mutex;
use std::{collections::HashMap, path::Path, sync::Arc, time::Duration};
use tokio::task::JoinSet;

const POOLS: u64 = 8;
const PORTAL: &str = "http://node/datasets/sim";
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const PORTAL_QUIRKS: &[PortalQuirk] = {
    use PortalQuirk::*;
    &[LooseLines, Short, CutLine, Empty, NoContent, Headless, FallenFinality, ManyHints, Unfiltered, Repeated]
};

#[derive(Clone, Copy, Debug)]
enum Provider {
    Node,
    TwoNodes,
    Portal,
    PortalAndNode,
}

pub struct Evm {
    fate: Fate,
    layout: Layout,
    provider: Provider,
    fresh: Node,
    stale: Node,
    /// As fresh, but with other limits.
    odd: Node,
    /// For each block, a chain that has it.
    chains: Mutex<HashMap<BlockHash, Arc<Chain>>>,
}

fn text(address: &Address) -> String {
    format!("{address:#x}")
}

/// A token bucket with Alchemy's prices, that a story soon empties.
fn meter(fate: &Fate) -> Meter {
    fate.note("meter", format_args!(""));
    let alchemy = NodeLimits::ALCHEMY_FREE.meter.expect("it has one");
    Meter { units_per_s: fate.pick(&[1000.0, 4000.0]), capacity: fate.pick(&[300.0, 1000.0]), ..alchemy }
}

impl Evm {
    pub fn new(fate: &Fate, network: &Network, finality_depth: u64) -> Self {
        let mut chain = Chain::new(fate.number(..));
        chain.finality_depth = Some(finality_depth);
        let limits = NodeLimits {
            span_blocks: fate.pick(&[3, 10, 10_000]),
            results: fate.pick(&[4, 30, 20_000, 20_000]),
            clamps_ranges: fate.one_in(2),
            batch_calls: fate.pick(&[2, 1000, 1000]),
            stamps_logs: !fate.one_in(3),
            meter: fate.one_in(4).then(|| meter(fate)),
            ..NodeLimits::default()
        };
        let odd_limits = NodeLimits {
            span_blocks: fate.pick(&[5, 10_000]),
            batch_calls: fate.pick(&[0, 1000]),
            stamps_logs: !limits.stamps_logs,
            history: fate.pick(&[History::All, History::From(10), History::Newest(20)]),
            ..limits
        };
        let liar = Arc::new(Liar { fate: fate.clone(), lied_about: Mutex::default() });
        let most_addresses = fate.pick(&[3, 1000]);
        let [fresh, stale, odd] =
            [(limits, true), (limits, false), (odd_limits, true)].map(|(limits, is_fresh)| {
                let liar = is_fresh.then(|| liar.clone());
                let (node, fate) = (Node::offline(chain.clone()), fate.clone());
                node.set_limits(limits);
                node.portal_quirks(move |_| {
                    fate.strikes(Trouble::ProviderFault).then(|| fate.pick(PORTAL_QUIRKS))
                });
                node.intercept(move |method, params| {
                    if params[0]["address"]
                        .as_array()
                        .is_some_and(|addresses| addresses.len() > most_addresses)
                    {
                        return Some(Reply::Error(-32602, "too many addresses".into()));
                    }
                    liar.clone().filter(|_| method == "eth_getLogs")?.reply(params)
                });
                node
            });
        let backends = [&fresh, &stale, &odd].map(Node::routes);
        network.balance("node", backends[..fate.pick(&[2, 2, 3])].to_vec());
        network.balance("backup", vec![stale.routes()]);
        let provider = fate.pick(&[
            Provider::Node,
            Provider::Node,
            Provider::TwoNodes,
            Provider::Portal,
            Provider::PortalAndNode,
        ]);
        fate.note("EVM chain", format_args!("{provider:?}, {limits:?}, {most_addresses} addresses"));
        let tables = [
            Table {
                name: "pools",
                value_column: "pool",
                contracts: Some(FACTORIES.iter().map(text).collect()),
            },
            Table { name: "swaps", value_column: "amount0", contracts: None },
            Table { name: "transfers", value_column: "value", contracts: Some(vec![text(&TOKEN)]) },
        ];
        let layout = Layout { columns: ["block_number", "log_index", "contract_address"], tables };
        let chains = [(BlockHash(chain.hash(0).expect("a genesis block").0), Arc::new(chain))];
        Self { fate: fate.clone(), layout, provider, fresh, stale, odd, chains: Mutex::new(chains.into()) }
    }

    fn chain(&self, way: Way) -> Arc<dyn EvmChain> {
        let node = |urls: &[&str]| {
            let options = RpcOptions { poll_interval: POLL_INTERVAL, ..RpcOptions::default() };
            Rpc::with_endpoints(&Vec::from_iter(urls.iter().map(|url| (*url).into())), options).expect("URLs")
        };
        let portal = |url: &str| {
            let options = PortalOptions { poll_interval: POLL_INTERVAL, ..PortalOptions::default() };
            Portal::with_options(url, options).expect("a URL")
        };
        match (way, self.provider) {
            (Way::Index(index), _) => Arc::new(index),
            (Way::Upstream(upstream), _) => Arc::new(upstream),
            (Way::Foreign(host), _) => Arc::new(portal(&format!("http://{host}/datasets/main"))),
            (Way::Origin, Provider::Node) => Arc::new(node(&["http://node"])),
            (Way::Origin, Provider::TwoNodes) => Arc::new(node(&["http://node", "http://backup"])),
            (Way::Origin, Provider::Portal) => Arc::new(portal(PORTAL)),
            (Way::Origin, Provider::PortalAndNode) => {
                Arc::new(portal(PORTAL).with_node(node(&["http://node"])))
            }
        }
    }
}

/// The row that `log` would make, going by its shape alone.
fn row(height: u64, log: &SimLog) -> Option<Row> {
    let (table, value) = match (log.topics.len(), log.data.len()) {
        (4, 64) => (0, text(&Address::from_slice(&log.data[44..]))),
        (3, 160 | 32) => {
            let is_transfer = log.topics[0] == keccak256("Transfer(address,address,uint256)");
            (1 + usize::from(is_transfer), I256::from_be_bytes(*log.data.first_chunk::<32>()?).to_string())
        }
        _ => return None,
    };
    Some(Row {
        table,
        height,
        index: log.log_index,
        contract: text(&log.address).into(),
        value: value.into(),
    })
}

impl World for Evm {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn genesis(&self) -> BlockHash {
        BlockHash(self.fresh.chain().hash(0).expect("a genesis block").0)
    }

    fn mine(&self, base: BlockRef, count: u64) -> Vec<Block> {
        let mut chains = self.chains.lock();
        let mut chain = Chain::clone(&chains[&base.hash]);
        chain.orphan(chain.tip_height() - base.height);
        if count > LONG_HISTORY_BLOCKS {
            let content = dex::exchange(POOLS);
            let sparse: Content = Arc::new(
                move |height, rng| if rng.u8(..16) == 0 { content(height, rng) } else { Vec::new() },
            );
            chain.mine(count, &sparse)
        } else if self.fate.one_in(5) {
            chain.mine_empty(count)
        } else {
            chain.mine(count, &dex::exchange(POOLS))
        };
        let chain = Arc::new(chain.stored());
        self.fresh.set_chain(Chain::clone(&chain));
        self.odd.set_chain(Chain::clone(&chain));
        let block = |block: Arc<counterfoil_sim::Block>| {
            let id = BlockRef { height: block.height, hash: BlockHash(block.hash.0) };
            chains.insert(id.hash, chain.clone());
            let events = block.logs.iter().filter_map(|log| row(id.height, log)).collect();
            Block { id, events, records: block.logs.len() as u64 }
        };
        (base.height + 1..).map_while(|height| chain.block(height)).map(block).collect()
    }

    fn drift(&self) {
        if !self.fate.may_strike(Trouble::StaleAnswer) || self.fate.one_in(5) {
            self.stale.set_chain(self.fresh.chain());
        }
    }

    fn index(&self, folder: &Path, tuning: Tuning, archive: Option<Archive>) -> Index {
        Index::with_options("main", folder, LogCatalog::new([]), tuning, archive)
    }

    fn filling(&self, way: Way, _: &Index, _: &mut JoinSet<Result<()>>) -> Result<RecordSource> {
        Ok(self.chain(way).logs(LogCatalog::new([]).filter()))
    }

    fn tables(&self, way: Way, config: &Config) -> Arc<dyn ChainTables> {
        let ([pools, swaps, transfers], event) =
            (config.tables, |text: &str| text.parse().expect("a signature"));
        let factories = &FACTORIES[..pools.expect("the first table").contracts];
        let pools = EventTable::new("pools", event(POOL_CREATED), factories).expect("a table");
        let swaps = swaps.map(|_| EventTable::of_children("swaps", event(SWAP), &pools, "pool"));
        let transfers = transfers.map(|_| EventTable::new("transfers", event(TRANSFER_SIGNATURE), &[TOKEN]));
        let tables =
            [Some(Ok(pools)), swaps, transfers].into_iter().flatten().map(|table| table.expect("a table"));
        Arc::new(LogTables { chain: self.chain(way), decoder: TableDecoder::new(tables.collect()) })
    }
}
