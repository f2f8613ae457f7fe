//! A log's index in its block, on chains that count within each transaction.
//!
//! There the index must be worked out from all of a block's logs, or it would depend on the filter. A few logs of a
//! block do not show which kind of chain it is, so whole blocks are read until one does.

use super::{
    fault::{Fault, Kind},
    head::View,
    logs::{BlockLogs, Logs},
    node::Node,
    wire::BlockHeader,
};
use crate::LogFilter;
use futures::{StreamExt, TryStreamExt, stream};
use std::collections::BTreeSet;

const BLOCKS_IN_FLIGHT: usize = 8;
/// After this many whole blocks that each had logs of one transaction alone, the node's indexes are taken as they are.
const MOST_BLOCKS_THAT_TELL_NOTHING: u32 = 16;
/// After a block whose indexes repeat, this many must show that theirs do not.
const CLEAN_BLOCKS_AFTER_A_REPEAT: u32 = 64;

pub(super) struct Numbering {
    /// How many more whole blocks must show indexes that run on from one transaction to the next.
    clean_blocks_owed: u32,
    blocks_that_told_nothing: u32,
    has_repeated: bool,
}

impl Default for Numbering {
    fn default() -> Self {
        Self { clean_blocks_owed: 1, blocks_that_told_nothing: 0, has_repeated: false }
    }
}

impl Numbering {
    fn is_in_doubt(&self) -> bool {
        self.clean_blocks_owed > 0
            && (self.has_repeated || self.blocks_that_told_nothing < MOST_BLOCKS_THAT_TELL_NOTHING)
    }

    /// Whether each block with logs takes calls of its own.
    pub fn is_by_transaction(&self) -> bool {
        self.has_repeated && self.is_in_doubt()
    }

    fn saw_repeat(&mut self) {
        self.has_repeated = true;
        self.clean_blocks_owed = CLEAN_BLOCKS_AFTER_A_REPEAT;
    }

    fn learn(&mut self, every_log: Option<&BlockLogs>) {
        let transactions =
            every_log.map(|logs| BTreeSet::from_iter(logs.logs().map(|log| log.transaction_index)));
        let is_in_order =
            every_log.is_some_and(|logs| logs.logs().is_sorted_by_key(|log| log.transaction_index));
        if every_log.is_some_and(|logs| logs.is_renumbered) {
            self.saw_repeat();
        } else if is_in_order && transactions.is_some_and(|transactions| transactions.len() > 1) {
            self.clean_blocks_owed = self.clean_blocks_owed.saturating_sub(1);
        } else {
            self.blocks_that_told_nothing += 1;
        }
    }
}

impl Node {
    /// Gives each of `logs`, which `filter` selected, the index that it has among all of its block's.
    pub async fn number(&self, logs: &mut Logs, filter: &LogFilter, view: &View) -> Result<(), Fault> {
        if logs.blocks.values().any(|block| block.is_renumbered) {
            self.numbering.lock().saw_repeat();
        }
        if !self.numbering.lock().is_in_doubt() {
            return Ok(());
        }
        // The first transaction's logs have the same indexes either way.
        let may_move = |block: &&BlockLogs| block.logs().any(|log| log.transaction_index > 0);
        let mut left = Vec::from_iter(logs.blocks.values().filter(may_move).map(|block| block.id().height));
        while !left.is_empty() && self.numbering.lock().is_in_doubt() {
            let at_once = if self.numbering.lock().is_by_transaction() { left.len() } else { 1 };
            let heights = Vec::from_iter(left.drain(..at_once));
            let headers = self.headers_in(view, &heights).await?;
            let numbering = headers
                .values()
                .map(|header| self.number_block(&logs.blocks[&header.height], header, filter));
            let numbered: Vec<_> =
                stream::iter(Vec::from_iter(numbering)).buffered(BLOCKS_IN_FLIGHT).try_collect().await?;
            logs.blocks.extend(numbered.into_iter().flatten().map(|block| (block.id().height, block)));
        }
        Ok(())
    }

    /// `known` with other indexes, if the block's call for that.
    async fn number_block(
        &self,
        known: &BlockLogs,
        header: &BlockHeader,
        filter: &LogFilter,
    ) -> Result<Option<BlockLogs>, Fault> {
        let select = |every_log: &BlockLogs| {
            every_log.select(|log| filter.matches(log)).filter(|own| own.count() >= known.count())
        };
        let mut every_log = self.every_log_by_range(header).await?;
        let is_by_transaction = |every_log: &Option<BlockLogs>| {
            every_log.as_ref().is_some_and(|logs| logs.is_renumbered)
                || self.numbering.lock().is_by_transaction()
        };
        if is_by_transaction(&every_log) {
            // One missing log would shift all that follow, so the block must be had twice alike, and not at a cap.
            let again = self.every_log_by_range(header).await?;
            let is_sure = every_log.as_ref().zip(again).is_some_and(|(logs, again)| {
                logs.block().has_records_of(&again.block()) && !self.credit.lock().may_be_cut(logs.count())
            });
            if !is_sure {
                let from_receipts = self.receipts(header).await?.flatten();
                every_log = every_log
                    .into_iter()
                    .chain(from_receipts)
                    .filter(|logs| select(logs).is_some())
                    .max_by_key(BlockLogs::count);
            }
        } else if every_log.is_none() {
            every_log = self.receipts(header).await?.flatten();
        }
        self.numbering.lock().learn(every_log.as_ref());
        match every_log.as_ref().and_then(select) {
            Some(own) => Ok(own.is_renumbered.then_some(own)),
            None if is_by_transaction(&every_log) => {
                let what = format!(
                    "numbers logs within each transaction, and will not give all those of block {}",
                    header.height
                );
                Err(self.fault(Kind::Unproven, &what).advising("Use another endpoint"))
            }
            None => Ok(None),
        }
    }
}
