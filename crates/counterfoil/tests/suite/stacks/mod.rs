//! Stacks, from a node's pushes to rows.

mod api;
mod example;
mod observer;
mod sources;
mod tables;

use crate::scene::project;
use counterfoil_sim::{
    Rng,
    stacks::{Block, MARKET, contract, purchase},
};
use counterfoil_testkit::{Kind, Project, Row, Running, Store, eventually, free_port, get_json, http};
use serde_json::Value;

/// The pipeline `market`, whose table `sales` has the marketplace's purchases.
fn market_section(sink: &str) -> String {
    format!(
        "[pipelines.market]\nchain = \"stacks\"\nsink = \"{sink}\"\n\
         [pipelines.market.tables.sales]\ncontract = \"{}\"\nfunction = \"{}\"\n",
        contract(MARKET.0),
        MARKET.1
    )
}

/// A block after `parent` with this many sales.
fn block(rng: &mut Rng, parent: &Block, sales: usize) -> Block {
    let txs = (0..sales).map(|item| purchase(rng, item as u128)).collect();
    parent.child(rng, txs)
}

/// `chain` and then a block for each count of sales.
fn extended(rng: &mut Rng, chain: &[Block], sales: &[usize]) -> Vec<Block> {
    let mut chain = chain.to_vec();
    for &sales in sales {
        let parent = chain.last().cloned().unwrap_or_else(|| Block::first(rng, 0, Vec::new()));
        chain.push(block(rng, &parent, sales));
    }
    chain
}

/// The height, place and id of each transaction of `chain`.
fn sales(chain: &[Block]) -> Vec<Row> {
    let of_block = |block: &Block| {
        let row = |(place, tx): (usize, &counterfoil_sim::stacks::Tx)| {
            vec![block.height.to_string(), place.to_string(), tx.id().to_string()]
        };
        Vec::from_iter(block.txs.iter().enumerate().map(row))
    };
    chain.iter().flat_map(of_block).collect()
}

async fn converge(store: &Store, chain: &[Block]) {
    let expected = sales(chain);
    eventually(async || {
        let rows = store.try_select("sales", "block_height tx_index tx_id").await?;
        if rows == expected {
            Ok(())
        } else {
            Err(format!("the sales are {rows:?}, and should be {expected:?}"))
        }
    })
    .await;
}

/// A process with an observer and an index, and the pipeline `market`.
struct Station {
    project: Project,
    store: Store,
    observer_port: u16,
}

impl Station {
    /// `more` is added to the config, after the table `sales`.
    async fn new(kind: Kind, more: &str) -> Self {
        let (project, store, observer_port) = (project(), Store::start(kind).await, free_port());
        project.configure(&format!(
            "[chains.stacks]\nkind = \"stacks\"\nobserver = \"127.0.0.1:{observer_port}\"\n\
             index = {{ path = \"index\", segment_kib = 16 }}\n{}{more}",
            market_section(&store.sink())
        ));
        Self { project, store, observer_port }
    }

    /// One on SQLite that is running and holds `chain`.
    async fn holding(chain: &[Block]) -> (Self, Running) {
        let station = Self::new(Kind::Sqlite, "").await;
        let running = station.project.spawn("run");
        station.follow(chain).await;
        (station, running)
    }

    fn observer(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}{path}", self.observer_port)
    }

    /// Posts until there is an answer.
    async fn post(&self, path: &str, body: String) -> (u16, Value) {
        eventually(async || {
            let response = http()
                .post(self.observer(path))
                .body(body.clone())
                .send()
                .await
                .map_err(|error| error.to_string())?;
            let (status, body) =
                (response.status().as_u16(), response.bytes().await.map_err(|error| error.to_string())?);
            Ok((status, serde_json::from_slice(&body).unwrap()))
        })
        .await
    }

    async fn push_body(&self, body: &Value) -> Value {
        let (status, answer) = self.post("/new_block", body.to_string()).await;
        assert_eq!(status, 200, "{answer}");
        answer
    }

    async fn push(&self, blocks: &[Block]) {
        for block in blocks {
            self.push_body(&block.body()).await;
        }
    }

    /// Pushes `blocks`, and waits until the last is the index's tip.
    async fn follow(&self, blocks: &[Block]) {
        self.push(blocks).await;
        self.settle_on(blocks.last().unwrap()).await;
    }

    async fn settle_on(&self, tip: &Block) {
        eventually(async || {
            let (_, answer) =
                get_json(&self.project.url(&format!("/v1/index/blocks/{}", tip.height))).await?;
            let is_tip = answer["block"]["index_block_hash"] == tip.id.to_string()
                && answer["tip"]["block_height"] == tip.height;
            is_tip.then_some(()).ok_or(answer.to_string())
        })
        .await;
    }

    async fn ask(&self, route: &str) -> (u16, Value) {
        get_json(&self.project.url(&format!("/v1/index/{route}"))).await.unwrap()
    }

    async fn get(&self, route: &str) -> Value {
        let (status, answer) = self.ask(route).await;
        assert_eq!(status, 200, "{route}: {answer}");
        answer
    }
}

/// A running index that has undone a fork, and its blocks.
pub async fn station_with_a_fork() -> (Project, Vec<Block>, (Running, Store)) {
    let mut rng = Rng::with_seed(1);
    let orphaned = extended(&mut rng, &[], &[1, 1, 1, 1]);
    let ((station, running), chain) =
        (Station::holding(&orphaned).await, extended(&mut rng, &orphaned[..3], &[1, 1]));
    station.follow(&chain[3..]).await;
    (station.project, chain, (running, station.store))
}
