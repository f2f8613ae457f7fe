//! The set-up that most tests share: a node, a store, and a config that copies one token's transfers.

use counterfoil_sim::{Chain, Content, Node, TOKEN, TRANSFER_SIGNATURE, transfers};
use counterfoil_testkit::{Kind, Project, Row, Running, Store, transfer_rows};
use serde_json::{Value, json};

pub fn project() -> Project {
    Project::new(env!("CARGO_BIN_EXE_counterfoil"))
}

/// One to three transfers in every block.
pub fn busy() -> Content {
    transfers(1..=3, 20)
}

pub fn busy_chain(blocks: u64) -> Chain {
    Chain::new(1).mine(blocks, &busy()).clone()
}

/// A chain's section, polled fast so that tests are short.
pub fn chain_section(rpc: &str) -> String {
    format!("[chains.main]\nkind = \"evm\"\nrpc = \"{rpc}\"\npoll_interval_ms = 20\n")
}

pub fn transfers_section(pipeline: &str, sink: &str, table: &str) -> String {
    format!(
        "[pipelines.{pipeline}]\nchain = \"main\"\nsink = \"{sink}\"\n\
         [pipelines.{pipeline}.tables.{table}]\naddress = \"{TOKEN}\"\nevent = \"{TRANSFER_SIGNATURE}\"\n"
    )
}

/// The checkpoint that goes with these rows.
pub fn receipt(rows: &[Row]) -> Value {
    rows.last().map(|row| format!("{}:{}", row[0], row[1])).into()
}

/// The pipeline is called `token`, and its table `transfers`.
pub struct Scene {
    pub node: Node,
    pub store: Store,
    pub project: Project,
}

impl Scene {
    /// Parquet takes finalized blocks only, so there every block of `chain` is made final.
    pub async fn new(kind: Kind, mut chain: Chain) -> Self {
        if kind == Kind::Parquet {
            chain.finality_depth = Some(0);
        }
        let (node, store, project) = (Node::start(chain).await.unwrap(), Store::start(kind).await, project());
        project.configure(
            &(chain_section(node.url()) + &transfers_section("token", &store.sink(), "transfers")),
        );
        Self { node, store, project }
    }

    /// Adds a line to the chain's section.
    pub fn chain_option(&self, line: &str) {
        self.project.edit("[chains.main]\n", &format!("[chains.main]\n{line}\n"));
    }

    /// Adds a line to the pipeline's section.
    pub fn pipeline_option(&self, line: &str) {
        self.project.edit("[pipelines.token]\n", &format!("[pipelines.token]\n{line}\n"));
    }

    pub fn mine(&self, blocks: u64) {
        self.node.change(|chain| _ = chain.mine(blocks, &busy()));
    }

    /// Replaces the newest `depth` blocks with `blocks` others.
    pub fn fork(&self, depth: u64, blocks: u64) {
        self.node.change(|chain| _ = chain.orphan(depth).mine(blocks, &busy()));
    }

    pub fn expected(&self) -> Vec<Row> {
        transfer_rows(&self.node.chain())
    }

    /// Runs with `--once`, after which the table must equal the chain.
    pub async fn catch_up(&self) -> String {
        let log = self.project.succeed("run --once").await.stderr;
        assert_eq!(self.store.transfers().await, self.expected());
        log
    }

    /// Starts a run, and waits until it has caught up.
    pub async fn follow(&self) -> Running {
        let running = self.project.spawn("run");
        self.caught_up().await;
        running
    }

    /// Waits until the table, the checkpoint and the heights all agree with the chain.
    pub async fn caught_up(&self) -> Value {
        let chain = self.node.chain();
        self.store.converge_on(&chain).await;
        let (checkpoint, tip) = (receipt(&self.expected()), chain.tip_height());
        let wanted = json!({"state": "tailing", "checkpoint": checkpoint, "scanned_height": tip, "tip_height": tip, "blocks_behind": 0});
        self.project.health("token", wanted).await
    }

    pub async fn status(&self) -> Value {
        self.project.succeed("status --json").await.json()["pipelines"]["token"].take()
    }
}
