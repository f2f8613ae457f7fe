//! Logs from a server of SQD's Portal protocol.

mod answer;
mod reader;
mod server;
mod with_node;

pub use with_node::PortalWithNode;

use crate::{EvmChain, LogFilter, LogSource, Rpc};
use counterfoil_core::{
    BlockRef, Head, Network, Reader, Result, Source, Span, Standing, async_trait, records::Records,
};
use server::Server;
use std::{collections::BTreeMap, sync::Arc, time::Duration};

/// How to follow a Portal.
#[derive(Clone, Debug)]
pub struct PortalOptions {
    /// Sent as `x-api-key`.
    pub key: Option<String>,
    /// How often to ask again when there is nothing new and the server does not do the waiting.
    pub poll_interval: Duration,
    /// How long the server may be silent, before an answer or within one.
    pub silence_timeout: Duration,
}

impl Default for PortalOptions {
    fn default() -> Self {
        Self {
            key: None,
            poll_interval: Duration::from_millis(500),
            silence_timeout: Duration::from_secs(30),
        }
    }
}

/// An EVM chain behind a Portal.
#[derive(Clone)]
pub struct Portal(Arc<Server>);

impl Portal {
    /// The dataset at a URL such as `https://HOST/datasets/NAME`. Nothing is sent until a source reads.
    pub fn new(url: &str) -> Result<Self> {
        Self::with_options(url, PortalOptions::default())
    }

    /// The same, with other than the default options.
    pub fn with_options(url: &str, options: PortalOptions) -> Result<Self> {
        Ok(Self(Arc::new(Server::new(url, options)?)))
    }

    /// How it has been answering.
    pub fn vitals(&self) -> counterfoil_net::Vitals {
        self.0.remote.vitals.clone()
    }

    /// Takes history from this Portal, and the tip from `node`.
    pub fn with_node(self, node: Rpc) -> PortalWithNode {
        PortalWithNode { portal: self, node }
    }
}

impl EvmChain for Portal {
    fn logs(&self, filter: LogFilter) -> LogSource {
        Arc::new(PortalSource { server: self.0.clone(), filter: filter.into() })
    }
}

#[derive(Clone)]
struct PortalSource {
    server: Arc<Server>,
    filter: Arc<LogFilter>,
}

#[async_trait]
impl Source for PortalSource {
    type Batch = Records;

    fn selections(&self) -> BTreeMap<String, String> {
        [("records".to_owned(), self.filter.to_string())].into()
    }

    fn walks(&self) -> bool {
        true
    }

    async fn network(&self) -> Result<Network> {
        self.server.network().await
    }

    async fn head(&self) -> Result<Head> {
        self.server.head().await
    }

    async fn standing(&self, block: BlockRef) -> Result<Standing> {
        self.server.standing(self.server.head().await?, block).await
    }

    fn read(&self, span: Span) -> Box<dyn Reader<Batch = Records>> {
        Box::new(reader::PortalReader::new(self.clone(), span))
    }
}
