//! Where a node's history begins, and which block a time falls in.

use super::{
    credit::Strictness,
    fault::{Fault, Kind},
    head::View,
    node::Node,
    query::LogQuery,
    wire::BlockHeader,
};
use crate::Selector;
use std::{ops::RangeInclusive, sync::atomic::Ordering::Relaxed};

/// No node drops the logs of blocks this near its tip.
const NEVER_PRUNED_BLOCKS: u64 = 64;

impl Node {
    /// The newest header at `heights` that `is_old`, and the height after the last block that is. Blocks that the
    /// node does not serve count as old. The search strides up from the lowest height if the answer `is_near` that,
    /// and otherwise bisects.
    pub async fn search(
        &self,
        heights: RangeInclusive<u64>,
        is_near: bool,
        is_old: impl Fn(&BlockHeader) -> bool,
    ) -> Result<(Option<BlockHeader>, u64), Fault> {
        let mut low = *heights.start();
        let mut high = heights.end() + 1;
        let mut stride = is_near.then_some(1);
        let mut newest_old = None;
        while low < high {
            let height = stride.map_or(low.midpoint(high), |stride| (low + stride - 1).min(high - 1));
            match self.header_if_served(height).await? {
                Some(header) if !is_old(&header) => {
                    high = height;
                    stride = None;
                }
                header => {
                    newest_old = header.or(newest_old);
                    low = height + 1;
                    stride = stride.map(|stride| stride * 2);
                }
            }
        }
        Ok((newest_old, low))
    }

    /// The height of the first block at or after a time, in seconds since 1970; `None` if there is none yet.
    pub async fn height_at(&self, seconds: u64, view: &View) -> Result<Option<u64>, Fault> {
        if view.tip.timestamp < seconds {
            return Ok(None);
        }
        let mut last = view.tip.height;
        loop {
            let (_, height) = self.search(0..=last, false, |header| header.timestamp < seconds).await?;
            if height <= self.headers.first_height.load(Relaxed) {
                return Ok(Some(height));
            }
            // The search may have been misled by a backend that lacks blocks.
            match self.header(height - 1).await {
                Ok(before) if before.timestamp < seconds => return Ok(Some(height)),
                Ok(_) => last = height - 1,
                Err(fault) if fault.is_denial() => {
                    let first = self.header(height).await?;
                    if first.timestamp == seconds || first.parent_hash.is_none() {
                        return Ok(Some(height));
                    }
                    let what = format!("begins at block {height}, after the date in `start_height`");
                    return Err(self.fault(Kind::Pruned, &what));
                }
                Err(fault) => return Err(fault),
            }
        }
    }

    /// What it means that a read from `height` met the denial `fault`. `None` if the chain itself begins later, and
    /// reading may go on from there.
    pub async fn explain_denial(&self, height: u64, view: &View, fault: Fault) -> Option<Fault> {
        let lacks_history = async {
            if self.header_if_served(height).await?.is_some() {
                return Ok(None);
            }
            let (_, first_height) = self.search(height..=view.tip.height, false, |_| false).await?;
            let is_plain = first_height <= view.tip.height
                && self.header(first_height - 1).await.is_err_and(|fault| fault.is_denial());
            if is_plain { self.header(first_height).await.map(Some) } else { Ok(None) }
        };
        let Ok(Some(first)) = lacks_history.await else { return Some(fault) };
        // A gap in the middle of a chain is not the start of its history.
        if height > 1 && self.header_if_served(height - 1).await.is_ok_and(|before| before.is_some()) {
            return Some(fault);
        }
        if first.parent_hash.is_none() && fault.kind != Kind::Pruned {
            tracing::info!(
                "{}",
                self.client.describe(&format!("has a chain that begins at block {}", first.height))
            );
            self.headers.first_height.store(first.height, Relaxed);
            return None;
        }
        let cure = format!(
            "Its first block is {0}, so `start_height = {0}` is the earliest that it serves",
            first.height
        );
        Some(Fault { kind: Kind::Pruned, ..fault.advising(&cure) })
    }

    /// Fails if the node has dropped the logs of `first`, which it would pass off as none. A node drops its
    /// oldest blocks first, so one proof holds for all that follow.
    pub async fn expect_logs_held(&self, first: u64, last: u64, view: &View) -> Result<(), Fault> {
        let first = first.max(1);
        let last = last.min(view.tip.height.saturating_sub(NEVER_PRUNED_BLOCKS));
        // A block with no transaction proves little, so a few more are tried.
        let offsets = [0].into_iter().chain((0..8).map(|power| 8u64.pow(power)));
        for height in offsets.map(|offset| first + offset).take_while(|height| *height <= last) {
            if height >= self.held_from.load(Relaxed) || first > self.probed_from.load(Relaxed) {
                break;
            }
            let header = self.old_header(height).await?;
            let has_transactions = header.has_transactions == Some(true);
            if header.is_null_round() || !(has_transactions || height == first) {
                continue;
            }
            let has_logs =
                header.bloom != Some([0; 256]) && self.every_log_by_range(&header).await?.is_some();
            if !has_logs && self.receipts(&header).await?.is_none() {
                // It may only have been orphaned meanwhile.
                if self.header(height).await?.hash != header.hash {
                    return Err(Fault::forked());
                }
                return Err(self
                    .fault(Kind::Pruned, &format!("has the header of block {height} but not its receipts")));
            }
            if !has_logs {
                self.expect_logs_indexed(&header).await?;
            }
            if has_logs || has_transactions {
                self.held_from.fetch_min(height, Relaxed);
            }
        }
        if first <= last {
            self.probed_from.fetch_min(first, Relaxed);
        }
        Ok(())
    }

    /// Fails, with the node caught, if it finds no logs in a block whose receipts have some. A node may hold blocks that
    /// its index of logs does not cover.
    pub async fn expect_logs_indexed(&self, header: &BlockHeader) -> Result<(), Fault> {
        let is_telling = header.telling_bloom().is_some_and(|bloom| *bloom != [0; 256]);
        if !is_telling
            || self.strictness() == Strictness::Receipts
            || !matches!(self.every_log_if_allowed(header).await?, Some(None))
        {
            return Ok(());
        }
        let receipts = self.receipts(header).await?.flatten();
        let Some(address) = receipts.and_then(|logs| logs.logs().next().map(|log| *log.address)) else {
            return Ok(());
        };
        // Some nodes find nothing for a question with no filter, and that does no harm.
        let query = LogQuery::new(Selector { addresses: [address].into(), ..Selector::default() });
        let askings = self.credit.lock().askings();
        for _ in 0..askings {
            if self.logs_by_range(&query, header).await?.is_some() {
                return Ok(());
            }
        }
        Err(self.catch(
            Strictness::Receipts,
            &format!("finds no logs in block {}, whose receipts have some", header.height),
        ))
    }
}
