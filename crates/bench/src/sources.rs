//! One chain behind every kind of source, and the command that copies from any of them.

use crate::measure::{Usage, built, process};
use counterfoil_sim::{Chain, Content, Node, NodeLimits, TOKEN, TRANSFER_SIGNATURE};
use counterfoil_testkit::{Project, Store};
use serde_json::Value;

pub const BALANCES: &str = r#"[pipelines.job.sums.balances]
keys = ["account"]
terms = [{ table = "events", by = ["to"], add = "value" }, { table = "events", by = ["from"], subtract = "value" }]
"#;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    Rpc,
    Portal,
    Index,
    Upstream,
    /// Secondlayer's API, as a Stacks index serves it.
    Secondlayer,
}

impl Source {
    pub fn name(self) -> &'static str {
        [
            "From JSON-RPC",
            "From a Portal",
            "From a local index",
            "From an upstream index",
            "From Secondlayer's API",
        ][self as usize]
    }
}

/// A chain whose blocks are all final.
pub fn settled(blocks: u64, content: &Content) -> Chain {
    let mut chain = Chain::new(7);
    chain.mine(blocks, content).finality_depth = Some(0);
    chain
}

/// A pipeline into `${SINK}`, with one table.
pub fn pipeline(name: &str, table: &str, address: impl std::fmt::Display, event: &str) -> String {
    format!(
        "[pipelines.{name}]\nchain = \"main\"\nsink = \"${{SINK}}\"\n\
         [pipelines.{name}.tables.{table}]\naddress = \"{address}\"\nevent = \"{event}\"\n"
    )
}

/// The pipeline `job`, with the token's transfers in `events`.
pub fn transfers_pipeline() -> String {
    pipeline("job", "events", TOKEN, TRANSFER_SIGNATURE)
}

pub struct Sources {
    /// A Stacks chain has none.
    pub node: Option<Node>,
    /// Its index holds the whole chain.
    pub indexer: Project,
}

impl Sources {
    /// A stored chain's node has rendered its answers by the end of this.
    pub async fn new(chain: Chain) -> Self {
        let (node, indexer) = (Node::start(chain).await.expect("a node"), Project::new(built("counterfoil")));
        node.set_limits(NodeLimits { true_blooms: false, ..NodeLimits::default() });
        indexer.configure(&format!(
            "[chains.main]\nkind = \"evm\"\nrpc = \"{}\"\nindex = \"index\"\n",
            node.url()
        ));
        process(indexer.command(&["run", "--once"])).await;
        node.set_limits(NodeLimits::default());
        Self { node: Some(node), indexer }
    }

    pub fn node(&self) -> &Node {
        self.node.as_ref().expect("an EVM chain")
    }

    /// A project that runs `pipelines` from `source` into `store`.
    pub fn project(&self, source: Source, store: &Store, pipelines: &str) -> Project {
        let (key, value) = match source {
            Source::Rpc => ("rpc", self.node().url().to_owned()),
            Source::Portal => ("portal", self.node().portal_url()),
            Source::Index => ("index", self.indexer.path("index").display().to_string()),
            Source::Upstream => ("upstream", self.indexer.url("/chains/main")),
            Source::Secondlayer => ("secondlayer", self.indexer.url("")),
        };
        let (mut project, kind) =
            (Project::new(built("counterfoil")), if self.node.is_some() { "evm" } else { "stacks" });
        project.configure(&format!("[chains.main]\nkind = \"{kind}\"\n{key} = \"{value}\"\n{pipelines}"));
        project.environment = vec![("SINK".into(), store.sink())];
        project
    }

    /// Times `pipelines` into a new database of `store`. They must store `events` events.
    pub async fn copy(&self, source: Source, store: &mut Store, pipelines: &str, events: u64) -> Usage {
        store.clear().await;
        let (project, server) = (
            self.project(source, store, pipelines),
            matches!(source, Source::Upstream | Source::Secondlayer).then(|| self.indexer.spawn("run")),
        );
        if server.is_some() {
            self.indexer.health("main", serde_json::json!({"state": "tailing"})).await;
        }
        let take_calls = || (source == Source::Rpc).then(|| self.node().take_calls().values().sum());
        take_calls();
        let usage = process(project.command(&["run", "--once"])).await;
        let rpc_calls = take_calls();
        let status = project.succeed("status --json").await.json();
        let stored =
            status["pipelines"].as_object().expect("pipelines").values().map(|pipeline| &pipeline["events"]);
        assert_eq!(stored.filter_map(Value::as_u64).sum::<u64>(), events);
        Usage { rpc_calls, ..usage }
    }
}
