//! A Stacks chain, whose node pushes each block of each branch until it has heard that it is stored.

use crate::{
    config::{Config, Layout, Scope, Table},
    fate::{Fate, Trouble},
    truth::{Block, Row},
    world::{Way, World},
};
use counterfoil_core::{
    BlockHash, BlockRef, Result,
    table::{ChainTables, RecordSource},
};
use counterfoil_index::{Archive, Index, Tuning};
use counterfoil_sim::{
    Rng,
    stacks::{self, Account, Tx, clarity},
};
use counterfoil_stacks::{
    EntryTables, Inbox, Pushed, Secondlayer, Selector, StacksCatalog, StacksChain, StacksDecoder, StacksTable,
};
use parking_lot::Mutex;
use std::{
    collections::{HashMap, VecDeque},
    path::Path,
    sync::Arc,
    time::Duration,
};
use tokio::task::JoinSet;

const MARKETS: [&str; 2] = ["east", "west"];
const GENESIS: BlockHash = BlockHash([1; 32]);

pub struct Stacks {
    fate: Fate,
    layout: Layout,
    finality_depth: u64,
    blocks: Mutex<HashMap<BlockHash, stacks::Block>>,
    /// The bodies that the node has yet to deliver.
    pushes: Arc<Mutex<VecDeque<String>>>,
}

impl Stacks {
    pub fn new(fate: &Fate, finality_depth: u64) -> Self {
        fate.note("Stacks chain", format_args!(""));
        let table = |name| Table {
            name,
            value_column: "price",
            contracts: Some(MARKETS.map(stacks::contract).into()),
        };
        let layout = Layout {
            columns: ["block_height", "event_index", "contract_id"],
            tables: ["listings", "sales", "bids"].map(table),
        };
        let genesis = stacks::Block {
            id: GENESIS.0.into(),
            ..stacks::Block::first(&mut Rng::with_seed(0), 0, Vec::new())
        };
        let blocks = Mutex::new([(GENESIS, genesis)].into());
        Self { fate: fate.clone(), layout, finality_depth, blocks, pushes: Arc::default() }
    }
}

fn chain(way: Way) -> Arc<dyn StacksChain> {
    match way {
        Way::Index(index) => Arc::new(index),
        Way::Upstream(upstream) => Arc::new(upstream),
        Way::Foreign(host) => Arc::new(
            Secondlayer::new(&format!("http://{host}"), None, Duration::from_secs(1)).expect("a URL"),
        ),
        Way::Origin => unreachable!("a Stacks node cannot be asked"),
    }
}

fn parse(body: &str) -> Pushed {
    Pushed::parse(body.as_bytes()).expect("a push")
}

impl World for Stacks {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn genesis(&self) -> BlockHash {
        GENESIS
    }

    fn mine(&self, base: BlockRef, count: u64) -> Vec<Block> {
        let (mut blocks, mut rng, mut id) = (self.blocks.lock(), Rng::with_seed(self.fate.number(..)), base);
        let block = |height| {
            let (mut tx, mut events) =
                (Tx::call(&mut rng, Account([7; 20]), "router", "trade", &[]), Vec::new());
            for index in 0..rng.u64(..4) {
                let (table, market, price) =
                    (rng.usize(..3), rng.usize(..2), rng.u128(..) >> rng.u32(20..127));
                let Table { name, contracts, .. } = &self.layout.tables[table];
                tx = tx.printing(
                    MARKETS[market],
                    &clarity::tuple(&[("kind", clarity::ascii(name)), ("price", clarity::uint(price))]),
                );
                let contract = contracts.as_ref().expect("a list")[market].as_str().into();
                events.push(Row { table, height, index, contract, value: price.to_string().into() });
            }
            let block = blocks[&id.hash].child(&mut rng, vec![tx]);
            let body = block.body().to_string();
            let records = parse(&body).records.record_count() as u64;
            id = BlockRef { height, hash: BlockHash(block.id.0) };
            blocks.insert(id.hash, block);
            self.pushes.lock().push_back(body);
            Block { id, events, records }
        };
        (base.height + 1..=base.height + count).map(block).collect()
    }

    fn index(&self, folder: &Path, tuning: Tuning, archive: Option<Archive>) -> Index {
        Index::with_options("main", folder, StacksCatalog, tuning, archive)
    }

    fn filling(&self, way: Way, index: &Index, tasks: &mut JoinSet<Result<()>>) -> Result<RecordSource> {
        if !matches!(way, Way::Origin) {
            return Ok(chain(way).entries(Selector::default().into()));
        }
        let inbox = Inbox::open(&index.folder().join("inbox.db"), Some(self.finality_depth))?;
        let (fate, pushes, source) = (self.fate.clone(), self.pushes.clone(), Arc::new(inbox.clone()));
        tasks.spawn(async move {
            loop {
                let Some(block) = pushes.lock().front().map(|body| parse(body)) else {
                    tokio::time::sleep(Duration::from_millis(300)).await;
                    continue;
                };
                inbox.push(vec![block]).await?;
                fate.pause(fate.pick(&[0, 0, 0, 100])).await;
                match fate.strikes(Trouble::ProviderFault) {
                    true => fate.note("lost reply", format_args!("to a push")),
                    false => _ = pushes.lock().pop_front(),
                }
            }
        });
        Ok(source)
    }

    fn tables(&self, way: Way, config: &Config) -> Arc<dyn ChainTables> {
        let table = |table: &Table, scope: Scope| {
            let prints =
                StacksTable::events(table.name, "print")?.condition("value.kind", [table.name.into()])?;
            let contracts = table.contracts.iter().flatten().take(scope.contracts);
            contracts
                .into_iter()
                .try_fold(prints.column("price", "value.price", "uint")?, |prints, id| prints.contract(id))
        };
        let tables = self.layout.tables.iter().zip(config.tables);
        let tables = tables.filter_map(|(ours, scope)| Some(table(ours, scope?).expect("a table")));
        Arc::new(EntryTables { chain: chain(way), decoder: StacksDecoder::new(tables.collect()) })
    }
}
