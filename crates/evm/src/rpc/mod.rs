//! Logs from a JSON-RPC node.

mod branch;
mod client;
mod deep;
mod failover;
mod fault;
mod fetch;
mod limits;
mod node;
mod query;
mod reader;
mod receipts;
mod socket;
pub(crate) mod wire;

pub use deep::{Unproven, prove};
pub(crate) use limits::ADDRESSES_PER_CALL;

use crate::{EvmChain, LogFilter, LogSource};
use alloy_primitives::Address;
use counterfoil_core::{Error, Result};
use counterfoil_net::Vitals;
use failover::{Endpoints, RpcSource};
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
    endpoints: Arc<Endpoints>,
    is_deep: bool,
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
        let node = |endpoint| {
            Ok(Arc::new(node::Node::new(
                client::Client::new(endpoint, options.request_timeout)?,
                options.clone(),
            )))
        };
        Ok(Self {
            endpoints: Arc::new(Endpoints::new(endpoints.iter().map(node).collect::<Result<_>>()?)),
            is_deep: false,
        })
    }

    /// Reads every block's header and receipts, and gives only logs that they [`prove`]. It takes two calls
    /// for each block, and stops at one that cannot be proven.
    pub fn deep(self) -> Self {
        Self { is_deep: true, ..self }
    }
}

impl Rpc {
    /// How each endpoint has been answering.
    pub fn vitals(&self) -> Vec<Vitals> {
        self.endpoints.nodes.iter().map(|node| node.client.remote.vitals.clone()).collect()
    }

    /// Whether `address` had code at `height`; `None` if the node cannot tell.
    pub async fn has_code(&self, address: Address, height: u64) -> Option<bool> {
        let (node, params) = (self.endpoints.node(), serde_json::json!([address, node::hex(height)]));
        Some(node.client.call::<String>("eth_getCode", params).await.ok()??.len() > 2)
    }

    /// The block in which the contract at `address` was deployed; `None` if the node keeps too little state to tell.
    pub async fn deployment_height(&self, address: Address) -> Result<Option<u64>> {
        let (mut low, mut high) = (0, self.endpoints.node().view().await?.tip.height);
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
        self.endpoints.node().limits.lock().addresses
    }

    fn logs(&self, filter: LogFilter) -> LogSource {
        Arc::new(RpcSource::new(self.endpoints.clone(), &filter, self.is_deep))
    }
}
