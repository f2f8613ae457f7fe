//! One filter's logs as a [`Source`].

use super::{Chain, deep::DeepReader, failover::Asked, reader::RpcReader, selection::Selection};
use crate::LogFilter;
use counterfoil_core::{
    BlockRef, Error, Head, Network, Reader, Result, Source, Span, Standing, Trust, async_trait,
    records::Records,
};
use std::{collections::BTreeMap, sync::Arc};

pub(super) struct RpcSource {
    chain: Arc<Chain>,
    selection: Arc<Selection>,
    is_deep: bool,
    /// A token whose count tells how many sources the chain has.
    _token: Arc<()>,
}

impl RpcSource {
    pub fn new(chain: Arc<Chain>, filter: LogFilter, is_deep: bool) -> Self {
        Self { _token: chain.sources.clone(), chain, selection: Arc::new(Selection::new(filter)), is_deep }
    }

    fn reader(&self, span: Span, is_second: bool) -> Box<dyn Reader<Batch = Records>> {
        if self.is_deep {
            return Box::new(DeepReader {
                endpoints: self.chain.endpoints.clone(),
                filter: self.selection.filter.clone(),
                span,
            });
        }
        Box::new(RpcReader::new(self.chain.clone(), self.selection.clone(), span, is_second))
    }
}

#[async_trait]
impl Source for RpcSource {
    type Batch = Records;

    fn selections(&self) -> BTreeMap<String, String> {
        [("records".to_owned(), self.selection.filter.to_string())].into()
    }

    fn walks(&self) -> bool {
        true
    }

    async fn network(&self) -> Result<Network> {
        let Chain { endpoints, readers, sources, .. } = &*self.chain;
        readers.expect(Arc::strong_count(sources) - 1);
        let place = endpoints.in_use();
        endpoints.judge(place, Asked::Identity, endpoints.network_at(place).await)
    }

    async fn height_at(&self, seconds: u64) -> Result<u64> {
        let endpoints = &self.chain.endpoints;
        let place = endpoints.checked().await?;
        let node = &endpoints.nodes[place];
        let height = async { node.height_at(seconds, &node.view().await?).await }.await;
        let height = endpoints.judge(place, Asked::Time(seconds), height)?;
        height.ok_or_else(|| Error::Behind("the source has no block as late as `start_height` yet".into()))
    }

    fn trust(&self) -> Trust {
        let node = self.chain.endpoints.node();
        // The doubts come last: one is raised before what it concerns stops being provisional.
        Trust {
            provisional_height: self.chain.provisional.lowest_height(),
            strictness: node.strictness() as u8,
            calls_tip_final: node.finality.lock().calls_tip_final,
            is_local: node.is_local(),
            rate_limit: node.client.rate_limit(),
            doubts: node.doubts.list(),
        }
    }

    async fn head(&self) -> Result<Head> {
        let endpoints = &self.chain.endpoints;
        let place = endpoints.checked().await?;
        let view = endpoints.judge(place, Asked::Blocks(u64::MAX), endpoints.nodes[place].view().await)?;
        Ok(self.chain.provisional.cap(view.head()))
    }

    async fn standing(&self, block: BlockRef) -> Result<Standing> {
        let endpoints = &self.chain.endpoints;
        let place = endpoints.checked().await?;
        let node = &endpoints.nodes[place];
        let standing = async { node.standing(&node.view().await?, block).await }.await;
        let standing = endpoints.judge(place, Asked::Blocks(block.height), standing)?;
        if standing == Standing::AboveTip {
            endpoints.look_around(place, block.height - 1, true);
        }
        if standing != Standing::Canonical {
            node.doubt_identity();
        }
        Ok(standing)
    }

    fn read(&self, span: Span) -> Box<dyn Reader<Batch = Records>> {
        self.reader(span, false)
    }

    fn reread(&self, span: Span) -> Box<dyn Reader<Batch = Records>> {
        self.reader(span, true)
    }
}
