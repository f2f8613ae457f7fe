//! Headers that are on the chain, whichever backends answer. One may be stuck on a branch that has lost, so near
//! the tip a header counts only once parents' hashes lead to it from a block that such a backend cannot have.

use super::{
    fault::{Fault, Kind},
    head::View,
    node::Node,
    wire::BlockHeader,
};
use counterfoil_core::{BlockHash, BlockRef, Standing};
use std::{collections::BTreeMap, ops::RangeInclusive};

/// A branch that has lost is taken to be no longer than the unfinalized part of the chain, or than this.
const LOST_BRANCH_BLOCKS: u64 = 16;
/// Unless a backend has been seen to lag, no more headers than this are read only to tie others to the finalized block.
const MOST_HEADERS_TO_FINALITY: usize = 128;
const HEADERS_PER_STEP: usize = 400;

impl Node {
    pub async fn standing(&self, view: &View, block: BlockRef) -> Result<Standing, Fault> {
        Ok(match block.height {
            height if height > view.tip.height => Standing::AboveTip,
            _ if view.finalized == Some(block) || (view.tip.id() == block && !view.links) => {
                Standing::Canonical
            }
            height if height >= view.first_linked_height() => {
                Standing::of(block, Some(self.branch(view, height..=height).await?[0].hash))
            }
            height => Standing::of(block, Some(self.header(height).await?.hash)),
        })
    }

    /// The headers at `heights`, which ascend. Those near the tip come from the view's branch.
    pub async fn headers_in(
        &self,
        view: &View,
        heights: &[u64],
    ) -> Result<BTreeMap<u64, BlockHeader>, Fault> {
        let (unlinked, linked) =
            heights.split_at(heights.partition_point(|height| *height < view.first_linked_height()));
        let (old, unfinalized) = unlinked.split_at(unlinked.partition_point(|height| view.is_final(*height)));
        let unfinalized =
            Vec::from_iter(unfinalized.iter().copied().filter(|height| *height != view.tip.height));
        let (mut headers, fresh) = tokio::try_join!(self.old_headers(old), self.fresh_headers(&unfinalized))?;
        headers.extend(fresh);
        headers.extend(unlinked.last().filter(|height| **height == view.tip.height).map(|_| view.tip));
        for run in Vec::from_iter(linked.chunk_by(|low, high| high - low <= LOST_BRANCH_BLOCKS)) {
            let branch = self.branch(view, run[0]..=run[run.len() - 1]).await?;
            headers.extend(run.iter().map(|height| branch[(height - run[0]) as usize]));
        }
        Ok(headers.into_iter().map(|header| (header.height, header)).collect())
    }

    pub async fn header_in(&self, view: &View, height: u64) -> Result<BlockHeader, Fault> {
        if height < view.first_linked_height() && view.is_final(height) {
            return self.old_header(height).await;
        }
        Ok(self.headers_in(view, &[height]).await?[&height])
    }

    /// The headers at `heights`, on the branch of the view's finalized block.
    async fn branch(&self, view: &View, heights: RangeInclusive<u64>) -> Result<Vec<BlockHeader>, Fault> {
        let (first, last) = (*heights.start(), *heights.end());
        if last > view.tip.height {
            return Err(Fault::forked());
        }
        let _alone = self.headers.linking.lock().await;
        self.headers.recent.lock().insert(view.tip.height, view.tip);
        let finalized = view.finalized.filter(|block| block.height >= view.first_doubtful_height);
        let past_lost = |block: BlockRef| last + LOST_BRANCH_BLOCKS.max(view.tip.height - block.height);
        let top = match finalized {
            Some(block) if block.height > past_lost(block) => {
                // It is asked for afresh, since a node may replace even the blocks that it has called final.
                let header = self.header(past_lost(block)).await?;
                self.headers.recent.lock().insert(header.height, header);
                header.id()
            }
            Some(block) if block.height >= last => block,
            _ => view.tip.id(),
        };
        let mut branch = self.ancestry(first..=top.height, top.hash).await?;
        if let Some(finalized) = finalized.filter(|block| block.height < last) {
            self.expect_descent(finalized, &branch, view).await?;
        }
        branch.truncate((last - first + 1) as usize);
        Ok(branch)
    }

    /// Fails if `branch`, which ends above `finalized`, is seen not to descend from it.
    async fn expect_descent(
        &self,
        finalized: BlockRef,
        branch: &[BlockHeader],
        view: &View,
    ) -> Result<(), Fault> {
        let child = match branch.iter().find(|child| child.height == finalized.height + 1) {
            Some(child) => *child,
            None => {
                let between = finalized.height + 1..=branch[0].height;
                let missing =
                    between.clone().count() - self.headers.recent.lock().range(between.clone()).count();
                let affordable = if view.is_fast { 0 } else { MOST_HEADERS_TO_FINALITY };
                if missing > affordable && self.credit.lock().lag_seen().is_none() {
                    return Ok(());
                }
                match self.ancestry(between, branch[0].hash).await {
                    // A plan may serve only the newest blocks.
                    Err(fault) if matches!(fault.kind, Kind::Pruned | Kind::Denied) => return Ok(()),
                    below => below?[0],
                }
            }
        };
        self.expect_link(finalized, &child).await.map_err(|fault| {
            if fault.kind != Kind::Forked {
                return fault;
            }
            self.forget_chain();
            self.fault(Kind::Broken, "has a tip that does not descend from its finalized block")
        })
    }

    /// The headers at `heights`, each the parent of the next. The last has `top_hash`.
    async fn ancestry(
        &self,
        heights: RangeInclusive<u64>,
        top_hash: BlockHash,
    ) -> Result<Vec<BlockHeader>, Fault> {
        let recent = &self.headers.recent;
        let mut branch = Vec::<BlockHeader>::new();
        // From this height up, the headers have been asked for since this call began.
        let mut fresh_from = u64::MAX;
        for height in heights.clone().rev() {
            let named =
                branch.last().map_or(Some(top_hash), |child| self.with_true_parent(*child).parent_hash);
            let is_usable = |header: &BlockHeader| named == Some(header.hash);
            let mut kept = recent.lock().get(&height).copied();
            if height < fresh_from && !kept.as_ref().is_some_and(is_usable) {
                // Below a block that may have been replaced, any may have been.
                let is_stale = |at: &u64| kept.is_some() || !recent.lock().contains_key(at);
                let most = if kept.is_some() { 4 + branch.len() } else { HEADERS_PER_STEP };
                let wanted =
                    Vec::from_iter((*heights.start()..=height).rev().take_while(is_stale).take(most));
                self.each_header(&wanted, |header| _ = recent.lock().insert(header.height, header)).await?;
                fresh_from = height + 1 - wanted.len() as u64;
                kept = recent.lock().get(&height).copied();
            }
            let header = kept.ok_or_else(Fault::forked)?;
            match branch.last() {
                _ if named.is_none_or(|named| named == header.hash) => {}
                Some(child) => self.expect_link(header.id(), child).await?,
                None => return Err(Fault::forked()),
            }
            branch.push(header);
        }
        Ok(branch.into_iter().rev().map(|header| self.with_true_parent(header)).collect())
    }
}
