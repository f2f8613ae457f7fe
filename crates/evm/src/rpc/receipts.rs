//! Catching answers that say "success" with less than the truth. A bloom or a length raises the doubt, and
//! receipts settle it.

use super::{
    client::SINGLE_BLOCK_ANSWER_BYTES,
    fault::{Fault, Kind},
    fetch::Fetcher,
    node::{Outline, is_null_round},
    wire::WireReceipt,
};
use crate::{Log, Selector};
use alloy_primitives::{B256, keccak256};
use counterfoil_core::{
    Error, Result,
    records::{Block, Header, Records},
};
use futures::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::{json, value::RawValue};
use std::{collections::BTreeMap, sync::atomic::Ordering::Relaxed};

const RECEIPTS_IN_FLIGHT: usize = 4;
/// History is missing once this many requests in a row have not found it. One might meet a lagging backend.
const ASKS_FOR_MISSING_HISTORY: usize = 8;

/// A selector as a bloom sees it: for each of its conditions, the three bits of each value allowed.
pub(super) struct BloomTest(Vec<Vec<[u16; 3]>>);

impl BloomTest {
    pub fn new(selector: &Selector) -> Self {
        let bits = |value: &[u8]| {
            let hash = keccak256(value);
            [0, 2, 4].map(|at| u16::from_be_bytes([hash[at], hash[at + 1]]) % 2048)
        };
        let topics =
            selector.topics.iter().map(|allowed| allowed.iter().map(|topic| bits(&topic.0)).collect());
        let conditions =
            topics.chain([Vec::from_iter(selector.addresses.iter().map(|address| bits(address.as_slice())))]);
        Self(conditions.filter(|allowed| !allowed.is_empty()).collect())
    }

    fn may_match(&self, bloom: &[u8; 256]) -> bool {
        let is_set = |bit: &u16| bloom[255 - usize::from(bit / 8)] >> (bit % 8) & 1 == 1;
        *bloom != [0; 256] && self.0.iter().all(|allowed| allowed.iter().any(|bits| bits.iter().all(is_set)))
    }
}

impl Fetcher {
    /// Whether the bloom suggests a log for a selector that has none in `block`.
    fn is_contradicted(&self, outline: &Outline, block: Option<&Block<'_>>) -> bool {
        let has_log = |selector: &Selector| {
            block.is_some_and(|block| block.records().filter_map(Log::read).any(|log| selector.matches(&log)))
        };
        self.filter
            .0
            .iter()
            .zip(&self.bloom_tests)
            .any(|(selector, test)| !has_log(selector) && test.may_match(&outline.bloom))
    }

    /// `logs`, with each block of `headers` read from its receipts if its bloom contradicts them or it is among
    /// `maybe_cut`.
    pub async fn mend(&self, logs: Records, headers: &[Header], maybe_cut: &[u64]) -> Result<Records> {
        if headers.is_empty() {
            return Ok(logs);
        }
        let mut blocks: BTreeMap<_, _> = logs.blocks().map(|block| (block.header.height, block)).collect();
        let mut doubted = Vec::new();
        for header in headers.iter().filter(|header| !is_null_round(header)) {
            if maybe_cut.contains(&header.height)
                || self.is_contradicted(&self.node.outline(header).await?, blocks.get(&header.height))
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
    pub async fn expect_history(&self, first: u64, last: u64) -> Result<()> {
        // The receipts of a block with no transaction may be an honest `[]`, so a few more are tried.
        let offsets = [0].into_iter().chain((0..8).map(|power| 8u64.pow(power)));
        for height in offsets.map(|offset| first.max(1) + offset).take_while(|height| *height <= last) {
            if height >= self.node.held_from.load(Relaxed) {
                break;
            }
            let header = self.node.headers(&[height]).await?[0];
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
