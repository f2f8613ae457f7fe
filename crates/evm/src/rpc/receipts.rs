//! Catching answers that say "success" with less than the truth. A bloom or a length raises the doubt, and
//! receipts settle it.

use super::{
    client::SINGLE_BLOCK_ANSWER_BYTES,
    fault::{Fault, Kind},
    fetch::Fetcher,
    node::{View, is_null_round},
    query::LogQuery,
    wire::WireReceipt,
};
use crate::{Log, Selector};
use alloy_primitives::B256;
use counterfoil_core::{
    BlockRef, Error, Result, Standing,
    records::{Block, Header, Records},
};
use futures::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::{json, value::RawValue};
use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
    sync::{Arc, atomic::Ordering::Relaxed},
};

const RECEIPTS_IN_FLIGHT: usize = 4;
/// History is missing once this many requests in a row have not found it. One might meet a lagging backend.
const ASKS_FOR_MISSING_HISTORY: usize = 8;

/// What the calls of `eth_getLogs` for some blocks gave.
#[derive(Default)]
pub(super) struct Answered {
    pub logs: Records,
    /// The height of the last log of each call that a cap may have cut.
    pub maybe_cut: Vec<u64>,
    /// The block of each call's last log. If that is on the chain, so is all that its backend sent.
    pub last_blocks: Vec<BlockRef>,
    /// For each call, the heights after its last log, which its backend may not have had.
    pub silences: Vec<(Arc<LogQuery>, RangeInclusive<u64>)>,
}

impl Fetcher {
    /// The blocks from `first` that `answered` has whole, and the last of them, which is at most `end`.
    pub async fn whole_blocks(
        &self,
        mut answered: Answered,
        first: u64,
        end: u64,
        view: View,
    ) -> Result<(Records, u64)> {
        let Answered { logs, maybe_cut, last_blocks, silences } = &mut answered;
        let named = || logs.blocks().map(|block| block.header.id()).chain(last_blocks.iter().copied());
        if named().any(|block| !(first..=end).contains(&block.height)) {
            let cause = format!("sent logs from outside blocks {first} to {end}");
            return Err(self.node.client.fault(Kind::Broken, &cause).into());
        }
        // A backend may have stopped on a branch that lost.
        let first_doubtful = self.node.first_doubtful_height(&view);
        for block in last_blocks.iter().filter(|block| block.height >= first_doubtful) {
            if self.node.standing(&view, *block).await? != Standing::Canonical {
                return Err(Error::Unanchored);
            }
        }

        // A block that may be cut is asked for again, unless it is the first: only its receipts can help then.
        let end = maybe_cut.iter().min().map_or(end, |cut| cut.saturating_sub(1).clamp(first, end));
        logs.truncate(end + 1);
        let first_silent = silences.iter().map(|(_, heights)| *heights.start()).min().unwrap_or(first);
        let unproven = first_silent.saturating_sub(1).max(first_doubtful).max(first)..=end;
        let heights = BTreeSet::from_iter(unproven.chain(maybe_cut.contains(&first).then_some(first)));
        let headers = self.node.headers_in(&view, &Vec::from_iter(heights)).await?;
        Ok((self.mend(answered, &headers).await?, end))
    }

    /// Whether a block's bloom suggests a log that `answered` lacks: one for a selector that has none in
    /// `block`, or one for a call that said nothing of the block.
    fn is_contradicted(
        &self,
        answered: &Answered,
        height: u64,
        bloom: &[u8; 256],
        block: Option<&Block<'_>>,
    ) -> bool {
        let has_log = |selector: &Selector| {
            block.is_some_and(|block| block.records().filter_map(Log::read).any(|log| selector.matches(&log)))
        };
        let is_unanswered = answered
            .silences
            .iter()
            .any(|(query, heights)| heights.contains(&height) && query.bloom_test.may_match(bloom));
        let mut selectors = self.filter.0.iter().zip(&self.bloom_tests);
        selectors.any(|(selector, test)| (is_unanswered || !has_log(selector)) && test.may_match(bloom))
    }

    /// The logs, with each block of `headers` read from its receipts if its bloom contradicts them or a cap may
    /// have cut it.
    pub async fn mend(&self, answered: Answered, headers: &[Header]) -> Result<Records> {
        if headers.is_empty() {
            return Ok(answered.logs);
        }
        let mut blocks: BTreeMap<_, _> =
            answered.logs.blocks().map(|block| (block.header.height, block)).collect();
        let mut doubted = Vec::new();
        for header in headers.iter().filter(|header| !is_null_round(header)) {
            let (height, bloom) = (header.height, self.node.outline(header).await?.bloom);
            if blocks.get(&height).is_some_and(|block| block.header.hash != header.hash) {
                return Err(Error::Unanchored);
            }
            if answered.maybe_cut.contains(&height)
                || self.is_contradicted(&answered, height, &bloom, blocks.get(&height))
            {
                doubted.push(self.receipts_or_fault(header));
            }
        }
        let settled: Vec<_> = stream::iter(doubted).buffered(RECEIPTS_IN_FLIGHT).try_collect().await?;
        for block in settled.iter().flat_map(Records::blocks) {
            // Some chains have logs that no receipt shows, so the longer account stands.
            if blocks
                .get(&block.header.height)
                .is_none_or(|answered| answered.records().count() < block.records().count())
            {
                blocks.insert(block.header.height, block);
            }
        }
        let mut mended = Records::default();
        blocks.values().for_each(|block| mended.copy_block(block, |_| true));
        Ok(mended)
    }

    /// Fails if the node has dropped the logs of `first`, which it would pass off as none. A node drops its
    /// oldest blocks first, so one proof holds for all that follow.
    pub async fn expect_history(&self, first: u64, last: u64, view: &View) -> Result<()> {
        // The receipts of a block with no transaction may be an honest `[]`, so a few more are tried.
        let offsets = [0].into_iter().chain((0..8).map(|power| 8u64.pow(power)));
        for height in offsets.map(|offset| first.max(1) + offset).take_while(|height| *height <= last) {
            if height >= self.node.held_from.load(Relaxed) {
                break;
            }
            let header = self.node.headers_in(view, &[height]).await?[0];
            if is_null_round(&header) {
                continue;
            }
            let has_transactions = self.node.outline(&header).await?.has_transactions;
            if has_transactions || height == first.max(1) {
                self.expect_receipts(&header).await?;
            }
            if has_transactions {
                self.node.held_from.fetch_min(height, Relaxed);
            }
        }
        Ok(())
    }

    async fn expect_receipts(&self, header: &Header) -> Result<()> {
        for _ in 0..ASKS_FOR_MISSING_HISTORY {
            match self.receipts(header).await? {
                Some(logs) if logs.record_count() == 0 => return Ok(()),
                // Only blocks before the first log that was sent are looked at.
                Some(_) => {
                    return Err(self
                        .node
                        .client
                        .fault(
                            Kind::Broken,
                            &format!("left out logs of block {} that its receipts have", header.height),
                        )
                        .into());
                }
                None => {}
            }
        }
        // It may only have been orphaned meanwhile.
        if self.node.headers(&[header.height]).await? != [*header] {
            return Err(Error::Unanchored);
        }
        Err(self
            .node
            .client
            .fault(Kind::Pruned, &format!("has the header of block {} but not its receipts", header.height))
            .into())
    }

    /// The wanted logs in a block's receipts, which the node must have.
    pub async fn receipts_or_fault(&self, header: &Header) -> Result<Records> {
        let cause = || {
            format!("has no receipts for block {}, so its logs cannot be known to be whole", header.height)
        };
        self.receipts(header)
            .await?
            .ok_or_else(|| self.node.client.fault(Kind::UnknownBlock, &cause()).into())
    }

    /// The wanted logs in a block's receipts; `None` if the node does not have those.
    async fn receipts(&self, header: &Header) -> Result<Option<Records>> {
        if is_null_round(header) {
            return Ok(Some(Records::default()));
        }
        let client = &self.node.client;
        let answer =
            client.send("eth_getBlockReceipts", &[json!([header.hash])], SINGLE_BLOCK_ANSWER_BYTES).await?;
        let one_by_one;
        let receipts = match client.result::<Vec<WireReceipt<'_>>>(&answer) {
            // A plan that lacks the method may say so as if the key were wrong.
            Err(fault) if fault.may_be_size() || fault.kind == Kind::Denied => {
                one_by_one = self.receipts_one_by_one(header).await?;
                let parsed = one_by_one.iter().map(|receipt| {
                    receipt.as_ref().map(|receipt| serde_json::from_str(receipt.get())).transpose()
                });
                parsed.collect::<Result<_, _>>().map_err(|error| {
                    client.fault(Kind::Broken, &format!("sent a receipt that makes no sense: {error}"))
                })?
            }
            receipts => receipts?,
        };
        let has_transactions = self.node.outline(header).await?.has_transactions;
        let Some(receipts) = receipts.filter(|receipts| !(receipts.is_empty() && has_transactions)) else {
            return Ok(None);
        };
        let logs = self.select(receipts.into_iter().flat_map(|receipt| receipt.logs).collect())?;
        if logs.blocks().any(|block| block.header.id() != header.id()) {
            return Err(client
                .fault(Kind::Broken, "sent receipts of another block than was asked for")
                .into());
        }
        Ok(Some(logs))
    }

    /// For a node with no `eth_getBlockReceipts`.
    async fn receipts_one_by_one(&self, header: &Header) -> Result<Vec<Option<Box<RawValue>>>, Fault> {
        #[derive(Deserialize)]
        struct Body {
            transactions: Vec<B256>,
        }
        let client = &self.node.client;
        let Some(body) = client.call::<Body>("eth_getBlockByHash", json!([header.hash, false])).await? else {
            return Ok(vec![None]);
        };
        client
            .call_each(
                "eth_getTransactionReceipt",
                &Vec::from_iter(body.transactions.iter().map(|hash| json!([hash]))),
            )
            .await
    }
}
