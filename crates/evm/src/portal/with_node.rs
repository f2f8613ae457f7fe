//! History from a Portal and the tip from a node, joined by hash.

use super::Portal;
use crate::{EvmChain, LogFilter, LogSource, Rpc};
use counterfoil_core::{
    BlockRef, Error, Head, Network, Page, Reader, Result, Source, Span, Standing, Trust, async_trait,
    records::Records,
};
use std::{collections::BTreeMap, sync::Arc};

/// With fewer final blocks than this to read, the node reads them, and the Portal need not even be up.
const LEAST_PORTAL_BLOCKS: u64 = 1000;

/// An EVM chain behind both a Portal and a node. Made by [`Portal::with_node`].
#[derive(Clone)]
pub struct PortalWithNode {
    pub(super) portal: Portal,
    pub(super) node: Rpc,
}

impl EvmChain for PortalWithNode {
    fn most_addresses(&self) -> usize {
        self.node.most_addresses()
    }

    fn logs(&self, filter: LogFilter) -> LogSource {
        Arc::new(Joined { portal: self.portal.logs(filter.clone()), node: self.node.logs(filter) })
    }
}

#[derive(Clone)]
struct Joined {
    portal: LogSource,
    node: LogSource,
}

#[async_trait]
impl Source for Joined {
    type Batch = Records;

    fn selections(&self) -> BTreeMap<String, String> {
        self.node.selections()
    }

    fn walks(&self) -> bool {
        true
    }

    async fn network(&self) -> Result<Network> {
        self.node.network().await
    }

    fn trust(&self) -> Trust {
        self.node.trust()
    }

    async fn head(&self) -> Result<Head> {
        self.node.head().await
    }

    async fn standing(&self, block: BlockRef) -> Result<Standing> {
        match self.node.standing(block).await {
            // A pruned node cannot judge history.
            Err(_) if self.node.head().await?.finalized_height() >= Some(block.height) => {
                self.portal.standing(block).await
            }
            standing => standing,
        }
    }

    fn read(&self, span: Span) -> Box<dyn Reader<Batch = Records>> {
        Box::new(JoinedReader { sources: self.clone(), span, is_second: false, leg: None })
    }

    fn reread(&self, span: Span) -> Box<dyn Reader<Batch = Records>> {
        Box::new(JoinedReader { sources: self.clone(), span, is_second: true, leg: None })
    }
}

impl Joined {
    /// The last height to read from the Portal, if any: one that both call final, on a chain that they share.
    async fn portal_end(&self, span: Span) -> Result<Option<u64>> {
        let is_worthwhile = |block: &BlockRef| {
            block.height.min(span.end_height.unwrap_or(u64::MAX)) >= span.after.next_height
                && block.height >= span.after.next_height + LEAST_PORTAL_BLOCKS
        };
        let Some(of_node) = self.node.head().await?.finalized.filter(is_worthwhile) else { return Ok(None) };
        self.portal.network().await?;
        let Some(of_portal) = self.portal.head().await?.finalized.filter(is_worthwhile) else {
            return Ok(None);
        };
        let (joint, judge) = if of_portal.height <= of_node.height {
            (of_portal, &self.node)
        } else {
            (of_node, &self.portal)
        };
        match judge.standing(joint).await? {
            Standing::Canonical => Ok(Some(joint.height.min(span.end_height.unwrap_or(u64::MAX)))),
            Standing::Orphaned => Err(Error::Refused(format!(
                "the Portal and the node disagree on final block {}. Check that both are of the same chain",
                joint.height
            ))),
            _ => Err(Error::Behind(format!(
                "the Portal and the node do not both hold block {} yet",
                joint.height
            ))),
        }
    }
}

struct JoinedReader {
    sources: Joined,
    span: Span,
    /// Whether this is a second reading, of blocks that are in doubt.
    is_second: bool,
    /// The reader in use, with its last height if it is the Portal's.
    leg: Option<(Box<dyn Reader<Batch = Records>>, Option<u64>)>,
}

#[async_trait]
impl Reader for JoinedReader {
    type Batch = Records;

    async fn next(&mut self) -> Result<Page<Records>> {
        let Self { sources, span, is_second, leg } = self;
        let (reader, portal_end) =
            match leg.take().filter(|(_, end)| end.is_none_or(|end| span.after.next_height <= end)) {
                Some(going_on) => leg.insert(going_on),
                None => leg.insert(match sources.portal_end(*span).await? {
                    None if *is_second => (sources.node.reread(*span), None),
                    None => (sources.node.read(*span), None),
                    end_height => {
                        (sources.portal.read(Span { end_height, finalized_only: true, ..*span }), end_height)
                    }
                }),
            };
        let mut page = reader.next().await?;
        if portal_end.is_some() {
            page.head = sources.node.head().await?;
        }
        span.pass(&page);
        Ok(page)
    }
}
