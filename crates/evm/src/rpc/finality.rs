//! A node's finalized block: by its tag, by a depth that the user gave, or by depth and age where it has no tag.

use super::{
    cadence::Beat,
    client::Retries,
    fault::{Fault, Kind},
    head::View,
    node::Node,
    wire::BlockHeader,
};
use counterfoil_core::BlockRef;
use serde_json::json;
use std::{sync::Arc, time::Duration};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

/// With no `finalized` tag, a block is final when it is both this many blocks and this long behind the tip.
const UNTAGGED_FINALITY: (u64, Duration) = (256, Duration::from_secs(3600));
/// Finality is asked for once in this many poll intervals, or on a steady chain, once in this many blocks.
const POLLS_PER_FINALITY: u32 = 5;
const BLOCKS_PER_FINALITY: u32 = 10;
/// A refusal that may be an outage must last this long, while the tip is answered, to mean that there is no tag.
const TAG_PATIENCE: Duration = Duration::from_secs(10);
/// A missing tag is asked for again once in this many times that finality is.
const TURNS_PER_TAG_PROBE: u32 = 16;
/// With a `finality_depth`, parents' hashes are followed down this far before the node is asked instead.
const MOST_PARENTS_FOLLOWED: u64 = 1024;

#[derive(Default)]
pub(super) struct Finality {
    /// The newest, and the one before it, for a view whose tip is below the newest.
    blocks: [Option<BlockRef>; 2],
    tag: Tag,
    asked_at: Option<Instant>,
    /// The tip when it was last asked for.
    asked_under: Option<BlockRef>,
    /// When a reader last waited for a block to become final.
    pub awaited_at: Option<Instant>,
    /// Whether the tag has named the tip, and nothing lower since.
    pub calls_tip_final: bool,
    refresh: Option<AbortOnDropHandle<()>>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Tag {
    #[default]
    Unknown,
    FailingSince(Instant),
    Present,
    /// With the number of times that it has not been asked for.
    Missing(u32),
}

/// What came of asking for the tag.
pub(super) enum Tagged {
    Block(BlockRef),
    /// It has none to give, or is not asked.
    Nothing,
    /// It failed in a way that an outage would too.
    Failed(Fault),
}

impl Tagged {
    pub fn height(&self) -> Option<u64> {
        if let Self::Block(block) = self { Some(block.height) } else { None }
    }
}

impl Finality {
    /// The newest final block that can be on the branch of `tip`.
    pub fn block_below(&self, tip: &BlockHeader) -> Option<BlockRef> {
        self.blocks.into_iter().flatten().find(|block| block.height < tip.height || *block == tip.id())
    }

    fn set(&mut self, block: Option<BlockRef>) {
        if block.is_some() && block != self.blocks[0] {
            self.blocks = [block, self.blocks[0]];
        }
    }
}

impl Node {
    pub async fn ask_finalized_tag(&self) -> Result<Tagged, Fault> {
        let tag = self.finality.lock().tag;
        let is_due = !matches!(tag, Tag::Missing(turns) if turns % TURNS_PER_TAG_PROBE != 0);
        if self.options.finality_depth.is_some() || !is_due {
            return Ok(Tagged::Nothing);
        }
        let params = json!(["finalized", false]);
        let mut retries = Retries::new(&self.client);
        // Whether each refusal so far has been one that a node with no tag gives.
        let mut is_plain = true;
        loop {
            let fault = match self
                .client
                .call_unless_denied("eth_getBlockByNumber", &params, |result| self.read_header(result))
                .await
            {
                Ok(Some(header)) => return Ok(Tagged::Block(header.id())),
                Ok(None) => self.fault(Kind::UnknownBlock, "has no finalized block"),
                Err(fault) if matches!(fault.kind, Kind::SlowDown(_)) => return Err(fault),
                Err(fault) => fault,
            };
            is_plain &= fault.is_denial() && !fault.is_internal;
            let last = if matches!(tag, Tag::Missing(_)) { Err(fault) } else { retries.wait(fault).await };
            if let Err(fault) = last {
                return Ok(if is_plain { Tagged::Nothing } else { Tagged::Failed(fault) });
            }
        }
    }

    /// Works out the finalized block under `tip`. If it is asked `afresh`, what was known before may be of another branch.
    pub async fn settle_finality(
        &self,
        tagged: Tagged,
        tip: &BlockHeader,
        afresh: bool,
    ) -> Result<(), Fault> {
        let (tag, known) = {
            let mut finality = self.finality.lock();
            finality.tag = match (&tagged, finality.tag) {
                (Tagged::Block(_), _) | (_, Tag::Present) => Tag::Present,
                (_, Tag::Missing(turns)) => Tag::Missing(turns + 1),
                (Tagged::Failed(_), Tag::Unknown) => Tag::FailingSince(Instant::now()),
                (Tagged::Failed(_), Tag::FailingSince(since)) if since.elapsed() < TAG_PATIENCE => {
                    finality.tag
                }
                _ => Tag::Missing(1),
            };
            (finality.tag, finality.blocks[0])
        };
        let block = match (self.options.finality_depth, tagged, tag) {
            (Some(depth), ..) => self.block_at_depth(tip, depth).await?,
            (None, Tagged::Block(block), _) => {
                let mut finality = self.finality.lock();
                // Every node calls block 0 final, so a chain that has only just begun shows nothing.
                finality.calls_tip_final = block.height >= tip.height.max(1);
                Some(block)
            }
            (None, Tagged::Failed(fault), Tag::FailingSince(_)) => {
                return Err(fault.advising("If it has no `finalized` tag, set `finality_depth`"));
            }
            (None, _, Tag::Present) => None,
            (None, ..) => self.untagged_finality(tip, known, afresh).await?,
        };
        let mut finality = self.finality.lock();
        if afresh {
            finality.blocks = [None; 2];
        }
        finality.set(block);
        finality.asked_at = Some(Instant::now());
        finality.asked_under = Some(tip.id());
        Ok(())
    }

    /// Asks for finality if that is due, beside the work, so that no new block waits for it.
    pub fn keep_finality_fresh(self: &Arc<Self>, view: &View) {
        let tip = view.tip;
        let beat = self.tip.beat();
        let mut finality = self.finality.lock();
        let is_new_tip = finality.asked_under != Some(tip.id());
        if let Some(depth) = self.options.finality_depth {
            let in_hand = is_new_tip.then(|| self.ancestor_in_hand(&tip, depth)).flatten();
            if in_hand.is_some() {
                finality.set(in_hand);
                finality.asked_under = Some(tip.id());
            }
            if in_hand.is_some() || !is_new_tip {
                return;
            }
        }
        let shortest = (self.options.poll_interval * POLLS_PER_FINALITY).min(Duration::from_secs(3));
        let is_awaited = finality.awaited_at.is_some_and(|at| at.elapsed() < Duration::from_secs(10));
        // The search of a chain with no tag takes several calls.
        let turns = if matches!(finality.tag, Tag::Missing(_)) { 4 } else { 1 };
        let interval = match beat {
            Beat::Irregular if self.options.finality_depth.is_some() => Duration::ZERO,
            Beat::Irregular => shortest,
            // The chain has halted, but the last answer may have come from a backend that lags.
            _ if !is_new_tip => shortest * 12,
            _ if is_awaited => shortest * turns,
            Beat::Regular(period) => {
                (period * BLOCKS_PER_FINALITY).min(self.options.poll_interval * 240) * turns
            }
            Beat::Fast(_) => shortest * 4 * turns,
        };
        let is_due = finality.asked_at.is_none_or(|at| at.elapsed() >= interval);
        if is_due && finality.refresh.as_ref().is_none_or(|task| task.is_finished()) {
            finality.asked_at = Some(Instant::now());
            let node = Arc::downgrade(self);
            let refresh = async move {
                let node = node.upgrade()?;
                // If this fails, the last finalized block holds until the next turn.
                node.settle_finality(node.ask_finalized_tag().await.ok()?, &tip, false).await.ok()
            };
            finality.refresh = Some(AbortOnDropHandle::new(tokio::spawn(async { _ = refresh.await })));
        }
    }

    async fn block_at_depth(&self, tip: &BlockHeader, depth: u64) -> Result<Option<BlockRef>, Fault> {
        let Some(height) = tip.height.checked_sub(depth) else { return Ok(None) };
        match self.ancestor_in_hand(tip, depth) {
            Some(block) => Ok(Some(block)),
            None => Ok(self.header_if_served(height).await?.map(|header| header.id())),
        }
    }

    /// The block `depth` below `tip`, if the recent headers lead to it.
    fn ancestor_in_hand(&self, tip: &BlockHeader, depth: u64) -> Option<BlockRef> {
        let height = tip.height.checked_sub(depth).filter(|_| depth <= MOST_PARENTS_FOLLOWED)?;
        let recent = self.headers.recent.lock();
        let mut child = tip;
        for parent_height in (height + 1..tip.height).rev() {
            child = recent.get(&parent_height).filter(|parent| child.parent_hash == Some(parent.hash))?;
        }
        Some(BlockRef { height, hash: if depth == 0 { tip.hash } else { child.parent_hash? } })
    }

    /// The newest block that is old and deep enough. It is at or above the `known` one.
    async fn untagged_finality(
        &self,
        tip: &BlockHeader,
        known: Option<BlockRef>,
        afresh: bool,
    ) -> Result<Option<BlockRef>, Fault> {
        let (depth, age) = UNTAGGED_FINALITY;
        let Some(deepest) = tip.height.checked_sub(depth) else { return Ok(None) };
        let known = known.filter(|block| block.height <= deepest);
        let lowest = known.map_or(0, |block| block.height + u64::from(!afresh));
        let is_old = |header: &BlockHeader| header.timestamp + age.as_secs() <= tip.timestamp;
        // A plan that serves only the newest blocks has none that is old enough.
        let Some(top) = self.header_if_served(deepest).await? else { return Ok(None) };
        let found = match is_old(&top) {
            true => Some(top),
            false => self.search(lowest..=deepest, known.is_some(), is_old).await?.0,
        };
        Ok(found.map(|header| header.id()))
    }
}
