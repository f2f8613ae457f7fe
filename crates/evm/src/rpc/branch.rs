//! Headers that are on the chain, whichever backends answer. One may be stuck on a branch that has lost, so near
//! the tip a header counts only once parents' hashes lead to it from a block that such a backend cannot have.

use super::{
    client::BATCHES_IN_FLIGHT,
    fault::Kind,
    node::{Node, View},
};
use counterfoil_core::{BlockHash, BlockRef, Error, Result, Standing, records::Header};
use std::{collections::BTreeMap, ops::RangeInclusive, sync::atomic::Ordering::Relaxed};

/// A branch that has lost is no longer than the unfinalized part of the chain, or than this.
const LOST_BRANCH_BLOCKS: u64 = 16;

impl Node {
    /// From this height on, a backend may have nothing, or a branch that has lost.
    pub fn first_doubtful_height(&self, view: &View) -> u64 {
        view.tip.height.saturating_sub(self.lag_blocks.load(Relaxed))
    }

    pub async fn standing(&self, view: &View, block: BlockRef) -> Result<Standing> {
        Ok(match block.height {
            height if height > view.tip.height => Standing::AboveTip,
            _ if view.finalized == Some(block) => Standing::Canonical,
            height => Standing::of(block, Some(self.headers_in(view, &[height]).await?[0].hash)),
        })
    }

    /// The headers at `heights`, which ascend. Those in doubt come from the view's branch.
    pub async fn headers_in(&self, view: &View, heights: &[u64]) -> Result<Vec<Header>> {
        let first_doubtful = self.first_doubtful_height(view);
        let (old, doubtful) = heights.split_at(heights.partition_point(|height| *height < first_doubtful));
        let mut headers = self.headers(old).await?;
        for run in Vec::from_iter(doubtful.chunk_by(|low, high| high - low <= LOST_BRANCH_BLOCKS)) {
            let branch = self.branch(view, run[0]..=run[run.len() - 1]).await?;
            for height in run {
                headers.push(*branch.get((height - run[0]) as usize).ok_or(Error::Unanchored)?);
            }
        }
        Ok(headers)
    }

    /// The headers at `heights`, as far as the tip, on the branch of the view's finalized block.
    pub async fn branch(&self, view: &View, heights: RangeInclusive<u64>) -> Result<Vec<Header>> {
        let (first, last, first_doubtful) =
            (*heights.start(), *heights.end(), self.first_doubtful_height(view));
        let mut recent = self.recent.lock().await;
        *recent = recent.split_off(&first_doubtful);
        recent.insert(view.tip.height, view.tip);

        let finalized = view.finalized.filter(|block| block.height >= first_doubtful);
        let past_lost = |block: BlockRef| last + LOST_BRANCH_BLOCKS.max(view.tip.height - block.height);
        let (linked, top_hash) = match finalized {
            Some(block) if block.height > past_lost(block) => (first..=past_lost(block), None),
            Some(block) if block.height >= last => (first..=block.height, Some(block.hash)),
            Some(block) => (first.min(block.height + 1)..=view.tip.height, Some(view.tip.hash)),
            None => (first..=view.tip.height, Some(view.tip.hash)),
        };
        let branch = self.ancestry(&mut recent, linked.clone(), top_hash).await;
        // With no hash to go by, it may be the top that was stale.
        let mut branch = branch.inspect_err(|_| _ = recent.remove(linked.end()))?;

        let child = finalized.and_then(|block| branch.iter().find(|child| child.height == block.height + 1));
        if child.is_some_and(|child| child.parent_hash != finalized.map(|block| block.hash)) {
            let cause = "has a tip that does not descend from its finalized block";
            return Err(self.client.fault(Kind::Broken, cause).into());
        }
        branch.retain(|header| heights.contains(&header.height));
        Ok(branch)
    }

    /// The headers at `heights`, each the parent of the next. The last has `hash`, if that is given.
    async fn ancestry(
        &self,
        recent: &mut BTreeMap<u64, Header>,
        heights: RangeInclusive<u64>,
        mut hash: Option<BlockHash>,
    ) -> Result<Vec<Header>> {
        let mut branch = Vec::new();
        for height in heights.clone().rev() {
            let is_replaced = |header: &Header| hash.is_some_and(|hash| hash != header.hash);
            if recent.get(&height).is_some_and(is_replaced) {
                // Below a replaced block, any may have been replaced.
                *recent = recent.split_off(&(height + 1));
            }
            if !recent.contains_key(&height) {
                // A batch at a time, so that a failure loses little.
                let missing = (*heights.start()..=height).rev().filter(|at| !recent.contains_key(at));
                let wanted = Vec::from_iter(missing.take(self.client.batch_calls().max(BATCHES_IN_FLIGHT)));
                recent.extend(self.headers(&wanted).await?.into_iter().map(|header| (header.height, header)));
            }
            let header =
                *recent.get(&height).filter(|header| !is_replaced(header)).ok_or(Error::Unanchored)?;
            hash = header.parent_hash;
            branch.push(header);
        }
        branch.reverse();
        Ok(branch)
    }
}
