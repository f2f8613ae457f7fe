//! One page of logs, all from one branch.

use super::{
    client::{Answer, DIVISIBLE_ANSWER_BYTES, SINGLE_BLOCK_ANSWER_BYTES},
    fault::{Fault, Kind},
    limits::Window,
    node::{Node, View, hex},
    wire::{Unusable, WireLog, WireReceipt, to_records},
};
use crate::{LogFilter, Selector};
use alloy_primitives::B256;
use counterfoil_core::{
    Batch, BlockHash, Error, Page, Result,
    records::{Header, Records},
};
use parking_lot::Mutex;
use serde_json::{Map, Value, json};
use std::{collections::BTreeSet, sync::Arc};

/// A page ends early once its records reach this size.
const PAGE_BYTES: usize = 4 << 20;
/// A page takes at most this many calls at the endpoint's widest span. Its two headers are then a small
/// part of its cost, even where that span is ten blocks.
const CALLS_PER_PAGE: u64 = 16;
/// geth takes no more addresses than this in one call.
const ADDRESSES_PER_CALL: usize = 1000;
const MOST_LINKED_BLOCKS_PER_PAGE: usize = 64;

/// A page, and the hash that the block before it must have.
pub(super) struct Fetched {
    pub parent_hash: BlockHash,
    pub page: Page<Records>,
    /// The window that suits the blocks after it.
    pub window: Window,
}

pub(super) struct Fetcher {
    pub node: Arc<Node>,
    pub filter: LogFilter,
    /// `eth_getLogs` filters that together cover `filter`.
    queries: Vec<Map<String, Value>>,
    /// Where the last reader left off, so that the next need not learn it again.
    pub window: Mutex<Window>,
}

impl Fetcher {
    pub fn new(node: Arc<Node>, filter: LogFilter) -> Self {
        Self { node, queries: queries(&filter), filter, window: Mutex::default() }
    }

    /// How many blocks the next page of history should cover.
    pub fn page_blocks(&self) -> u64 {
        self.window.lock().blocks.min(self.node.limits.lock().span_blocks * CALLS_PER_PAGE)
    }

    /// A page from `first` towards `last`, asked for by range. It may end early.
    pub async fn range(&self, first: u64, last: u64, view: View) -> Result<Fetched> {
        // A copy, because what a dense stretch teaches does not hold for the ranges beside it.
        let mut window = *self.window.lock();
        // If the last block is the same before and after, no fork came between the calls.
        let unfinalized = view.head().finalized_height() < Some(last);
        let before = if unfinalized { self.node.headers(&[last]).await?.pop() } else { None };
        let (mut records, mut next) = (Records::default(), first);
        for _ in 0..CALLS_PER_PAGE {
            let (logs, end) = self.some_logs(next, last, &mut window).await?;
            records.append(logs);
            next = end + 1;
            if next > last || records.size_bytes() >= PAGE_BYTES {
                break;
            }
        }
        let end = next - 1;
        let untimed =
            records.blocks().filter(|block| block.header.timestamp == 0).map(|block| block.header.height);
        let heights: BTreeSet<_> =
            untimed.chain([first, end]).chain(before.map(|header| header.height)).collect();
        let headers = self.node.headers(&Vec::from_iter(heights)).await?;
        if before.is_some_and(|before| headers.last() != Some(&before)) {
            return Err(Error::Unanchored);
        }
        for header in headers.iter().filter(|header| header.height <= end) {
            match records.replace_header(header) {
                Some(from_logs) if from_logs.hash != header.hash => return Err(Error::Unanchored),
                None if header.height == end => records.push_block(header, &[]),
                _ => {}
            }
        }
        // An index that keeps the first header too can tell the next block's parent.
        if records.blocks().next().is_some_and(|block| block.header.height > first) {
            let later = std::mem::take(&mut records);
            records.push_block(&headers[0], &[]);
            records.append(later);
        }
        let finalized_height = view.head().finalized_height();
        let blocks = records.blocks().map(|block| block.header.id());
        let blocks =
            blocks.filter(|block| Some(block.height) > finalized_height || block.height == end).collect();
        let parent_hash = headers[0].parent_hash.unwrap_or_default();
        Ok(Fetched { parent_hash, page: Page::new(records, blocks, view.head()), window })
    }

    /// The logs from `first` to some height up to `last`, and that height. Each retry asks for less.
    async fn some_logs(&self, first: u64, last: u64, window: &mut Window) -> Result<(Records, u64)> {
        let mut most_blocks = last - first + 1;
        loop {
            let blocks = most_blocks.min(window.blocks).min(self.node.limits.lock().span_blocks);
            let end = first + blocks - 1;
            let fault = match self
                .logs(&[json!({"fromBlock": hex(first), "toBlock": hex(end)})], blocks, window)
                .await
            {
                Ok(logs) => {
                    self.node.limits.lock().answered(blocks);
                    if logs.blocks().any(|block| !(first..=end).contains(&block.header.height)) {
                        let cause = format!("sent logs from outside blocks {first} to {end}");
                        return Err(self.node.client.fault(Kind::Broken, &cause).into());
                    }
                    return Ok((logs, end));
                }
                Err(fault) => fault,
            };
            if blocks == 1 && fault.may_be_size() {
                return Ok((self.logs_from_receipts(hex(first), fault).await?, first));
            }
            if !(fault.may_be_size() || fault.kind == Kind::TimedOut) {
                return Err(fault.into());
            }
            if !self.node.limits.lock().refused(first, end, &fault) {
                window.refused(blocks);
            }
            // A time-out took long enough that health should hear of it.
            if fault.kind == Kind::TimedOut {
                *self.window.lock() = *window;
                return Err(fault.into());
            }
            most_blocks = blocks - 1;
        }
    }

    /// A page of the first blocks of `branch`, each asked for by hash, so that no fork can mix in.
    pub async fn linked(&self, branch: &[Header], view: View) -> Result<Fetched> {
        let mut window = *self.window.lock();
        let mut most_blocks = branch.len().min(MOST_LINKED_BLOCKS_PER_PAGE).min(window.blocks as usize);
        let (headers, logs) = loop {
            let headers = &branch[..most_blocks.min(self.node.client.batch_calls())];
            let scopes: Vec<_> = headers.iter().map(|header| json!({"blockHash": header.hash})).collect();
            match self.logs(&scopes, headers.len() as u64, &mut window).await {
                Ok(logs) => break (headers, logs),
                Err(fault) if fault.may_be_size() && headers.len() > 1 => most_blocks = headers.len() / 2,
                Err(fault) if fault.may_be_size() => {
                    break (headers, self.logs_from_receipts(json!(headers[0].hash), fault).await?);
                }
                Err(fault) => return Err(fault.into()),
            }
        };
        let (mut records, mut with_logs) = (Records::default(), logs.blocks().peekable());
        for header in headers {
            records.push_block(header, &[]);
            if let Some(block) = with_logs.next_if(|block| block.header.id() == header.id()) {
                block.records().for_each(|record| records.push_record(record.index, &[record.bytes]));
            }
        }
        if with_logs.next().is_some() {
            return Err(self
                .node
                .client
                .fault(Kind::Broken, "sent logs of another block than was asked for")
                .into());
        }
        let page = Page::new(records, headers.iter().map(Header::id).collect(), view.head());
        Ok(Fetched { parent_hash: headers[0].parent_hash.unwrap_or_default(), page, window })
    }

    /// The logs of every query in every scope, where the scopes cover `blocks` blocks together.
    async fn logs(&self, scopes: &[Value], blocks: u64, window: &mut Window) -> Result<Records, Fault> {
        let client = &self.node.client;
        let most_bytes = if blocks == 1 { SINGLE_BLOCK_ANSWER_BYTES } else { DIVISIBLE_ANSWER_BYTES };
        let mut answers: Vec<Answer> = Vec::new();
        for query in &self.queries {
            let scoped = |scope: &Value| {
                json!([query
                    .clone()
                    .into_iter()
                    .chain(scope.as_object().cloned().unwrap_or_default())
                    .collect::<Value>()])
            };
            let room_bytes = most_bytes - answers.iter().map(|answer| answer.body.len()).sum::<usize>();
            answers.push(
                client
                    .send("eth_getLogs", &scopes.iter().map(scoped).collect::<Vec<_>>(), room_bytes)
                    .await?,
            );
        }
        let mut logs: Vec<WireLog<'_>> = Vec::new();
        for answer in &answers {
            for result in client.results::<Vec<WireLog<'_>>>(answer, scopes.len())? {
                let mut result =
                    result.ok_or_else(|| client.fault(Kind::Broken, "sent null for a list of logs"))?;
                if logs.is_empty() { logs = result } else { logs.append(&mut result) }
            }
        }
        let bytes = answers.iter().map(|answer| answer.body.len()).sum();
        window.answered(blocks, logs.len(), bytes, &self.node.limits.lock());
        self.select(logs)
    }

    /// The logs of one block that has more than `eth_getLogs` will give. Fails with `refusal` if the
    /// receipts are not to be had either.
    async fn logs_from_receipts(&self, block: Value, refusal: Fault) -> Result<Records, Fault> {
        let client = &self.node.client;
        let answer =
            client.send("eth_getBlockReceipts", &[json!([block])], SINGLE_BLOCK_ANSWER_BYTES).await?;
        let receipts = client.result::<Vec<WireReceipt<'_>>>(&answer).ok().flatten().ok_or(refusal)?;
        self.select(receipts.into_iter().flat_map(|receipt| receipt.logs).collect())
    }

    fn select(&self, logs: Vec<WireLog<'_>>) -> Result<Records, Fault> {
        to_records(logs, &self.filter).map_err(|unusable| match unusable {
            Unusable::Mixed => self.node.client.fault(Kind::Broken, "sent logs from two branches at once"),
            Unusable::Malformed(cause) => {
                self.node.client.fault(Kind::Broken, &format!("sent nonsense: {cause}"))
            }
        })
    }
}

/// Few calls that cover `filter` without fetching much more: one for the selectors that name contracts,
/// and one for those that do not.
fn queries(filter: &LogFilter) -> Vec<Map<String, Value>> {
    let (named, unnamed): (Vec<_>, Vec<_>) =
        filter.0.iter().partition(|selector| !selector.addresses.is_empty());
    let query = |selectors: &[&Selector]| {
        let allowed = |place: usize| {
            let values: BTreeSet<&B256> =
                selectors.iter().flat_map(|selector| &selector.topics[place]).collect();
            selectors.iter().all(|selector| !selector.topics[place].is_empty()).then_some(values)
        };
        let mut topics: Vec<_> = (0..4).map(allowed).collect();
        while topics.pop_if(|values| values.is_none()).is_some() {}
        Map::from_iter((!topics.is_empty()).then(|| ("topics".to_owned(), json!(topics))))
    };
    let addresses: BTreeSet<_> = named.iter().flat_map(|selector| &selector.addresses).collect();
    let addresses = Vec::from_iter(addresses);
    let by_address = addresses.chunks(ADDRESSES_PER_CALL).map(|addresses| {
        let mut query = query(&named);
        query.insert("address".into(), json!(addresses));
        query
    });
    by_address.chain((!unnamed.is_empty()).then(|| query(&unnamed))).collect()
}
