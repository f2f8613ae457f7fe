//! Logs from a JSON-RPC node.

mod client;
mod fault;
mod fetch;
mod limits;
mod node;
mod reader;
pub(crate) mod wire;

use crate::{EvmChain, LogFilter, LogSource};
use counterfoil_core::{
    BlockRef, Head, Network, Reader, Result, Source, Span, Standing, async_trait, records::Records,
};
use std::{collections::BTreeMap, sync::Arc, time::Duration};

/// How to follow a node.
#[derive(Clone, Debug)]
pub struct RpcOptions {
    /// Treat a block as final this many blocks behind the tip, whatever the node says.
    pub finality_depth: Option<u64>,
    /// How often to ask for the tip.
    pub poll_interval: Duration,
    /// How long one request may take.
    pub request_timeout: Duration,
}

impl Default for RpcOptions {
    fn default() -> Self {
        Self {
            finality_depth: None,
            poll_interval: Duration::from_millis(500),
            request_timeout: Duration::from_secs(30),
        }
    }
}

/// An EVM chain behind a JSON-RPC endpoint.
#[derive(Clone)]
pub struct Rpc(Arc<node::Node>);

impl Rpc {
    /// The chain at an `http(s)://` URL. Nothing is sent until a source reads.
    pub fn new(url: &str) -> Result<Self> {
        Self::with_options(url, RpcOptions::default())
    }

    /// The same, with other than the default options.
    pub fn with_options(url: &str, options: RpcOptions) -> Result<Self> {
        let client = client::Client::new(url, options.request_timeout)?;
        Ok(Self(Arc::new(node::Node::new(client, options))))
    }
}

impl EvmChain for Rpc {
    fn logs(&self, filter: LogFilter) -> LogSource {
        Arc::new(RpcSource(Arc::new(fetch::Fetcher::new(self.0.clone(), filter))))
    }
}

struct RpcSource(Arc<fetch::Fetcher>);

#[async_trait]
impl Source for RpcSource {
    type Batch = Records;

    fn selections(&self) -> BTreeMap<String, String> {
        [("records".to_owned(), self.0.filter.to_string())].into()
    }

    fn walks(&self) -> bool {
        true
    }

    async fn network(&self) -> Result<Network> {
        self.0.node.network().await
    }

    async fn head(&self) -> Result<Head> {
        Ok(self.0.node.view().await?.head())
    }

    async fn standing(&self, block: BlockRef) -> Result<Standing> {
        self.0.node.standing(block).await
    }

    fn read(&self, span: Span) -> Box<dyn Reader<Batch = Records>> {
        Box::new(reader::RpcReader::new(self.0.clone(), span))
    }
}
