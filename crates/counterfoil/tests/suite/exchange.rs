//! The set-up for factories and growth: a simulated exchange, and what its tables should hold.

use crate::scene::{chain_section, project};
use counterfoil::primitives::{Address, I256};
use counterfoil_sim::{
    Block, Chain, Node,
    dex::{self, FACTORIES, POOL_CREATED, SWAP, Taken},
};
use counterfoil_testkit::{Kind, Project, Row, Store};
use std::{collections::BTreeMap, sync::Arc};

pub const POOLS: u64 = 40;

pub fn text(address: Address) -> String {
    format!("{address:#x}")
}

pub fn blocks_from(chain: &Chain, first_height: u64) -> Vec<Arc<Block>> {
    (first_height..=chain.tip_height()).filter_map(|height| chain.block(height)).collect()
}

/// The pipeline is called `dex`, and has the tables `pools` and `swaps`.
pub struct Exchange {
    pub node: Node,
    pub store: Store,
    pub project: Project,
}

impl Exchange {
    pub async fn new(kind: Kind, blocks: u64) -> Self {
        let mut chain = Chain::new(5);
        (chain.block_seconds, chain.finality_depth) =
            (1500, Some(if kind == Kind::Parquet { 0 } else { 12 }));
        chain.mine(blocks, &dex::exchange(POOLS));
        let (node, store, project) = (Node::start(chain).await.unwrap(), Store::start(kind).await, project());
        project.configure(&format!(
            "{}[pipelines.dex]\nchain = \"main\"\nsink = \"{}\"\n\
             [pipelines.dex.tables.pools]\naddress = [\"{}\"]\nevent = \"{POOL_CREATED}\"\n\
             [pipelines.dex.tables.swaps]\naddress = {{ table = \"pools\", column = \"pool\" }}\nevent = \"{SWAP}\"\n",
            chain_section(node.url()),
            store.sink(),
            FACTORIES[0],
        ));
        Self { node, store, project }
    }

    pub fn add_volume(&self) {
        self.project.append(
            "[pipelines.dex.sums.daily_volume]\nkeys = [\"pool\", \"day\"]\n\
             terms = [{ table = \"swaps\", by = [\"contract_address\", \"day(block_timestamp)\"], add = \"abs(amount0)\" }]\n",
        );
    }

    pub fn mine(&self, depth: u64, blocks: u64) {
        self.node.change(|chain| _ = chain.orphan(depth).mine(blocks, &dex::exchange(POOLS)));
    }

    /// Waits until `pools` and `swaps` are those of `factories` from `start_height` on, and returns the swaps.
    pub async fn converge(&self, factories: &[Address], start_height: u64) -> Vec<Taken> {
        let since = factories.iter().map(|factory| (*factory, 0)).collect();
        converge(&self.store, &blocks_from(&self.node.chain(), start_height), &since).await
    }
}

pub async fn converge(
    store: &Store,
    blocks: &[Arc<Block>],
    factories: &BTreeMap<Address, u64>,
) -> Vec<Taken> {
    let pools = dex::replay(blocks, 1, 0, factories);
    let swaps = dex::replay(blocks, 2, 0, &dex::children(&pools));
    let row = |log: &Taken, last: String| {
        vec![log.height.to_string(), log.index.to_string(), text(log.contract), last]
    };
    store
        .converge(
            "pools",
            "block_number log_index contract_address pool",
            pools.iter().map(|log| row(log, text(log.child))).collect(),
        )
        .await;
    let rows = swaps.iter().map(|log| row(log, log.amount0.to_string())).collect();
    store.converge("swaps", "block_number log_index contract_address amount0", rows).await;
    swaps
}

pub async fn converge_volume(store: &Store, swaps: &[Taken]) {
    let mut totals = BTreeMap::<_, I256>::new();
    swaps.iter().for_each(|swap| {
        *totals.entry((swap.contract, swap.time / 86_400 * 86_400)).or_default() += swap.amount0.abs()
    });
    let rows: Vec<Row> = totals
        .iter()
        .map(|((pool, day), total)| vec![text(*pool), day.to_string(), total.to_string()])
        .collect();
    store.converge("daily_volume", "pool day total", rows).await;
}
