//! One page of logs, all from one branch.

use super::{
    client::{DIVISIBLE_ANSWER_BYTES, SINGLE_BLOCK_ANSWER_BYTES},
    fault::{Fault, Kind},
    limits::Window,
    node::{Node, View, hex, is_null_round},
    query::{BloomTest, LogQuery},
    receipts::Answered,
    wire::{Unusable, WireLog, to_records},
};
use crate::{LogFilter, Selector};
use counterfoil_core::{
    Batch, BlockHash, Error, Page, Query, Result,
    records::{Block, Header, Records},
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::{
    collections::BTreeSet,
    ops::RangeInclusive,
    sync::{Arc, atomic::Ordering::Relaxed},
};

/// A page ends early once its records reach this size.
const PAGE_BYTES: usize = 4 << 20;
/// A page takes at most this many calls at the endpoint's widest span. Its two headers are then a small
/// part of its cost, even where that span is ten blocks.
const CALLS_PER_PAGE: u64 = 16;
const MOST_LINKED_BLOCKS_PER_PAGE: usize = 64;
/// Pipelines this near the tip share their calls.
pub(super) const MOST_SHARED_BLOCKS: u64 = 16;

/// A page, and the hash that the block before it must have.
pub(super) struct Fetched {
    pub parent_hash: BlockHash,
    pub page: Page<Records>,
    /// The window that suits the blocks after it.
    pub window: Window,
}

/// The blocks of one call of `eth_getLogs`: as it names them, and their heights.
type Scope = (Value, RangeInclusive<u64>);

pub(super) struct Fetcher {
    pub node: Arc<Node>,
    pub filter: LogFilter,
    /// One for each selector.
    pub bloom_tests: Vec<BloomTest>,
    /// How many contracts it names.
    pub addresses: usize,
    /// The queries that cover `filter`, with the limit on addresses that they were made for.
    pub queries: Mutex<(usize, Vec<Arc<LogQuery>>)>,
    /// Whether every block is to be proven.
    pub is_deep: bool,
    /// Where the last reader left off, so that the next need not learn it again.
    pub window: Mutex<Window>,
}

impl Fetcher {
    pub fn new(node: Arc<Node>, filter: LogFilter) -> Self {
        Self {
            node,
            bloom_tests: filter.0.iter().map(BloomTest::new).collect(),
            addresses: filter
                .0
                .iter()
                .flat_map(|selector| &selector.addresses)
                .collect::<BTreeSet<_>>()
                .len(),
            filter,
            queries: Mutex::default(),
            is_deep: false,
            window: Mutex::default(),
        }
    }

    /// How many calls it takes to read `blocks` blocks, going by the endpoint's limits alone.
    pub fn least_calls(&self, blocks: u64) -> u64 {
        let limits = self.node.limits.lock();
        blocks
            .div_ceil(limits.span_blocks)
            .saturating_mul(self.addresses.div_ceil(limits.addresses).max(1) as u64)
    }

    /// Made afresh only when the endpoint's limit on addresses has changed.
    fn queries(&self) -> Vec<Arc<LogQuery>> {
        let addresses_per_call = self.node.limits.lock().addresses;
        let mut kept = self.queries.lock();
        if kept.0 != addresses_per_call {
            *kept = (addresses_per_call, LogQuery::covering(&self.filter, addresses_per_call));
        }
        kept.1.clone()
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
        let before = if unfinalized { self.node.headers_in(&view, &[last]).await?.pop() } else { None };
        // Final headers cannot change, so they need not wait for the logs.
        let ends = if unfinalized { Vec::new() } else { Vec::from_iter(BTreeSet::from([first, last])) };
        let ((mut records, end), early) = tokio::try_join!(
            self.logs_towards(first, last, view, &mut window),
            self.node.headers_in(&view, &ends)
        )?;
        self.node
            .held_from
            .fetch_min(records.blocks().next().map_or(u64::MAX, |block| block.header.height), Relaxed);
        self.expect_history(first, end, &view).await?;
        let untimed =
            records.blocks().filter(|block| block.header.timestamp == 0).map(|block| block.header.height);
        let heights: BTreeSet<_> =
            untimed.chain([first, end]).chain(before.map(|header| header.height)).collect();
        let late = Vec::from_iter(heights.into_iter().filter(|height| !ends.contains(height)));
        let mut headers = [early, self.node.headers_in(&view, &late).await?].concat();
        headers.sort_by_key(|header| header.height);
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

    /// A page's worth of logs from `first` towards `last`, and the height that they reach.
    async fn logs_towards(
        &self,
        first: u64,
        last: u64,
        view: View,
        window: &mut Window,
    ) -> Result<(Records, u64)> {
        let (mut records, mut next) = (Records::default(), first);
        for _ in 0..CALLS_PER_PAGE {
            let (logs, end) = match self.some_logs(next, last, view, window).await {
                // What has come is kept. If the fault lasts, the next page meets it.
                Err(Error::Unavailable(_)) if next > first => break,
                some => some?,
            };
            records.append(logs);
            next = end + 1;
            if next > last || records.size_bytes() >= PAGE_BYTES {
                break;
            }
        }
        Ok((records, next - 1))
    }

    /// The logs from `first` to some height up to `last`, and that height. Each retry asks for less.
    async fn some_logs(
        &self,
        first: u64,
        last: u64,
        view: View,
        window: &mut Window,
    ) -> Result<(Records, u64)> {
        let mut most_blocks = last - first + 1;
        loop {
            let blocks = most_blocks.min(window.blocks).min(self.node.limits.lock().span_blocks);
            let end = first + blocks - 1;
            let scope = (json!({"fromBlock": hex(first), "toBlock": hex(end)}), first..=end);
            let fault = match self.logs(&[scope], blocks, window).await {
                Ok(answered) => {
                    self.node.limits.lock().answered(blocks);
                    return self.whole_blocks(answered, first, end, view).await;
                }
                Err(fault) => fault,
            };
            if self.node.limits.lock().refused_addresses(self.addresses, blocks, &fault) {
                continue;
            }
            if blocks == 1 && fault.may_be_size() {
                return Ok((
                    self.receipts_or_fault(&self.node.headers_in(&view, &[first]).await?[0]).await?,
                    first,
                ));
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

    /// A page of the wanted logs of `blocks`, which are consecutive, have every log, and must link.
    pub fn linked_page<'a>(&self, blocks: impl Iterator<Item = Block<'a>>, view: View) -> Result<Fetched> {
        let (mut records, mut headers) = (Records::default(), Vec::<Header>::new());
        for block in blocks {
            if headers.last().is_some_and(|parent| block.header.parent_hash != Some(parent.hash)) {
                return Err(Error::Unanchored);
            }
            headers.push(block.header);
            records.copy_block(&block, |record| Query::matches(&self.filter, record));
        }
        let parent_hash = headers.first().and_then(|first| first.parent_hash).unwrap_or_default();
        Ok(Fetched {
            parent_hash,
            page: Page::new(records, headers.iter().map(Header::id).collect(), view.head()),
            window: *self.window.lock(),
        })
    }

    /// A page of `branch`, from logs that are fetched once for all of a chain's pipelines.
    pub async fn shared(&self, branch: &[Header], view: View) -> Result<Fetched> {
        let mut recent = self.node.recent_logs.lock().await;
        recent.retain(|height, _| height + 2 * MOST_SHARED_BLOCKS > view.tip.height);
        let is_kept = |logs: &Records, header: &Header| logs.blocks().any(|block| block.header == *header);
        for header in branch {
            if !recent.get(&header.height).is_some_and(|logs| is_kept(logs, header)) {
                let everything = Self::new(self.node.clone(), Selector::default().into());
                recent.insert(header.height, everything.linked(&[*header], view).await?.page.batch);
            }
        }
        self.linked_page(branch.iter().flat_map(|header| recent[&header.height].blocks()), view)
    }

    /// A page of the first blocks of `branch`, each asked for by hash, so that no fork can mix in.
    pub async fn linked(&self, branch: &[Header], view: View) -> Result<Fetched> {
        let mut window = *self.window.lock();
        let mut most_blocks = branch.len().min(MOST_LINKED_BLOCKS_PER_PAGE).min(window.blocks as usize);
        let (headers, logs) = loop {
            let headers = &branch[..most_blocks.min(self.node.client.batch_calls())];
            let scopes: Vec<_> = headers
                .iter()
                .filter(|header| !is_null_round(header))
                .map(|header| (json!({"blockHash": header.hash}), header.height..=header.height))
                .collect();
            if scopes.is_empty() {
                break (headers, Records::default());
            }
            match self.logs(&scopes, headers.len() as u64, &mut window).await {
                Ok(answered) => break (headers, self.mend(answered, headers).await?),
                Err(fault)
                    if self.node.limits.lock().refused_addresses(
                        self.addresses,
                        headers.len() as u64,
                        &fault,
                    ) => {}
                Err(fault) if fault.may_be_size() && headers.len() > 1 => most_blocks = headers.len() / 2,
                Err(fault) if fault.may_be_size() => {
                    break (headers, self.receipts_or_fault(&headers[0]).await?);
                }
                Err(fault) => return Err(fault.into()),
            }
        };
        let (mut records, mut with_logs) = (Records::default(), logs.blocks().peekable());
        for header in headers {
            records.push_block(header, &[]);
            if let Some(block) = with_logs.next_if(|block| block.header.id() == header.id()) {
                records.copy_block(&block, |_| true);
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
    async fn logs(&self, scopes: &[Scope], blocks: u64, window: &mut Window) -> Result<Answered, Fault> {
        let (client, queries) = (&self.node.client, self.queries());
        let most_bytes = if blocks == 1 { SINGLE_BLOCK_ANSWER_BYTES } else { DIVISIBLE_ANSWER_BYTES };
        let (mut answers, mut bytes) = (Vec::new(), 0);
        for query in &queries {
            let params = Vec::from_iter(scopes.iter().map(|(scope, _)| query.params(scope)));
            let answer = client.send("eth_getLogs", &params, most_bytes - bytes).await?;
            bytes += answer.body.len();
            answers.push(answer);
        }

        let (mut logs, mut answered) = (Vec::new(), Answered::default());
        for (query, answer) in queries.iter().zip(&answers) {
            for (result, (_, heights)) in
                client.outcomes::<Vec<WireLog<'_>>>(answer, scopes.len())?.into_iter().zip(scopes)
            {
                let mut result =
                    result?.ok_or_else(|| client.fault(Kind::Broken, "sent null for a list of logs"))?;
                let last = result.iter().filter_map(WireLog::block).max_by_key(|block| block.height);
                let cut = last.filter(|_| self.node.limits.lock().may_be_cut(result.len()));
                answered.maybe_cut.extend(cut.map(|block| block.height));
                answered.last_blocks.extend(last);
                answered.silences.push((
                    query.clone(),
                    last.map_or(*heights.start(), |block| block.height + 1)..=*heights.end(),
                ));
                if logs.is_empty() { logs = result } else { logs.append(&mut result) }
            }
        }
        self.node.limits.lock().answered_addresses(self.addresses);
        window.answered(blocks, logs.len(), bytes, &self.node.limits.lock());
        Ok(Answered { logs: self.select(logs)?, ..answered })
    }

    pub fn select(&self, logs: Vec<WireLog<'_>>) -> Result<Records, Fault> {
        to_records(logs, &self.filter).map_err(|unusable| match unusable {
            Unusable::Mixed => self.node.client.fault(Kind::Broken, "sent logs from two branches at once"),
            Unusable::Malformed(cause) => {
                self.node.client.fault(Kind::Broken, &format!("sent nonsense: {cause}"))
            }
        })
    }
}
