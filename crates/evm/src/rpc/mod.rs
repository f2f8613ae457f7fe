//! Logs from a JSON-RPC node.

mod ask;
mod audit;
mod block;
mod branch;
mod cadence;
mod check;
mod client;
mod credit;
mod deep;
mod failover;
mod fault;
mod fetch;
mod finality;
mod forecast;
mod head;
mod headers;
mod history;
mod limits;
pub(crate) mod logs;
mod node;
mod numbering;
mod page;
mod polygon;
mod provisional;
mod query;
mod reader;
mod reply;
mod selection;
mod share;
mod socket;
mod source;
pub(crate) mod wire;

pub use deep::{Unproven, prove};
pub(crate) use limits::ADDRESSES_PER_CALL;

use crate::{EvmChain, LogFilter, LogSource};
use alloy_primitives::Address;
use counterfoil_core::{Error, Result};
use counterfoil_net::Vitals;
use failover::{Asked, Endpoints};
use provisional::Provisional;
use share::Readers;
use source::RpcSource;
use std::{collections::BTreeMap, sync::Arc, time::Duration};

/// How to follow a node.
#[derive(Clone, Debug)]
pub struct RpcOptions {
    /// Treat a block as final this many blocks behind the tip, whatever the node says.
    pub finality_depth: Option<u64>,
    /// How often to ask for the tip of a chain whose blocks keep no steady beat.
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

/// One node's URL, and how to ask it.
#[derive(Clone, Default)]
pub struct Endpoint {
    /// An `http(s)://` or `ws(s)://` URL.
    pub url: String,
    /// The most calls to send in a second, over all pipelines. Each call of a batch counts.
    pub max_rps: Option<u32>,
    /// Sent with each request. Their values are kept out of messages.
    pub headers: BTreeMap<String, String>,
}

impl From<&str> for Endpoint {
    fn from(url: &str) -> Self {
        Self { url: url.to_owned(), ..Self::default() }
    }
}

/// An EVM chain behind JSON-RPC.
#[derive(Clone)]
pub struct Rpc {
    chain: Arc<Chain>,
    is_deep: bool,
}

/// What all the sources of one chain share.
struct Chain {
    endpoints: Arc<Endpoints>,
    readers: Readers,
    provisional: Arc<Provisional>,
    /// Each source holds a clone.
    sources: Arc<()>,
}

impl Rpc {
    /// The chain at an `http(s)://` or `ws(s)://` URL. Nothing is sent until a source reads.
    pub fn new(url: &str) -> Result<Self> {
        Self::with_options(url, RpcOptions::default())
    }

    /// The same, with other than the default options.
    pub fn with_options(url: &str, options: RpcOptions) -> Result<Self> {
        Self::with_endpoints(&[url.into()], options)
    }

    /// The chain at several endpoints, in order of preference. One that fails is left for the next, until it
    /// has recovered.
    pub fn with_endpoints(endpoints: &[Endpoint], options: RpcOptions) -> Result<Self> {
        if endpoints.is_empty() {
            return Err(Error::Refused("the list of endpoints is empty. Give a node's URL".into()));
        }
        let doubts = Arc::<credit::Doubts>::default();
        let node = |endpoint| node::Node::new(endpoint, &options, doubts.clone()).map(Arc::new);
        let chain = Chain {
            endpoints: Arc::new(Endpoints::new(endpoints.iter().map(node).collect::<Result<_>>()?)),
            readers: Readers::default(),
            provisional: Arc::default(),
            sources: Arc::default(),
        };
        Ok(Self { chain: Arc::new(chain), is_deep: false })
    }

    /// Reads every block's header and receipts, and gives only logs that they [`prove`]. It takes two calls
    /// for each block, and stops at one that cannot be proven.
    pub fn deep(self) -> Self {
        Self { is_deep: true, ..self }
    }

    /// How each endpoint has been answering.
    pub fn vitals(&self) -> Vec<Vitals> {
        self.chain.endpoints.nodes.iter().map(|node| node.client.remote.vitals.clone()).collect()
    }

    /// Whether `address` had code at `height`; `None` if the node cannot tell.
    pub async fn has_code(&self, address: Address, height: u64) -> Option<bool> {
        let node = self.chain.endpoints.node();
        let params = serde_json::json!([address, node::hex(height)]);
        let code =
            node.client.call_unless_denied("eth_getCode", &params, |result| node.read_value(result)).await;
        Some(code.ok()??.as_str()?.len() > 2)
    }

    /// The block in which the contract at `address` was deployed; `None` if the node keeps too little state to tell.
    pub async fn deployment_height(&self, address: Address) -> Result<Option<u64>> {
        let endpoints = &self.chain.endpoints;
        let place = endpoints.in_use();
        let view = endpoints.judge(place, Asked::Identity, endpoints.nodes[place].view().await)?;
        let (mut low, mut high) = (0, view.tip.height);
        if self.has_code(address, high).await == Some(false) {
            return Err(Error::Refused(format!(
                "there is no contract at {address} on this chain. Check the address and the RPC URL"
            )));
        }
        while low < high {
            match self.has_code(address, low.midpoint(high)).await {
                Some(true) => high = low.midpoint(high),
                Some(false) => low = low.midpoint(high) + 1,
                None => return Ok(None),
            }
        }
        Ok(Some(high))
    }
}

impl EvmChain for Rpc {
    fn most_addresses(&self) -> usize {
        self.chain.endpoints.node().client.limits.lock().addresses.believed() as usize
    }

    fn logs(&self, filter: LogFilter) -> LogSource {
        Arc::new(RpcSource::new(self.chain.clone(), filter, self.is_deep))
    }
}
