//! Fetched blocks, and the page that each of their readers takes from them.

use super::{fault::Fault, head::View, logs::Logs, node::Node, provisional::Unconfirmed, wire::BlockHeader};
use crate::LogFilter;
use counterfoil_core::{Batch, Page, Query, Span, records::Records};
use std::collections::{BTreeMap, BTreeSet};

/// Where a node calls its tip final, blocks this near it are marked all the same, in case it forks.
const MARKED_BLOCKS: u64 = 256;

/// Consecutive blocks' logs.
pub(super) struct Fetched {
    pub first: BlockHeader,
    pub end: u64,
    /// The blocks with logs, and those whose hashes a reader should know: the first, the last and the unfinalized.
    pub records: Records,
    /// The height from which every block in `records` is marked.
    pub first_marked: u64,
    pub view: View,
    pub unconfirmed: Option<Unconfirmed>,
    /// The calls that it took, and how many of those were for headers that only give times.
    pub calls: u64,
    pub untimed_blocks: u64,
}

impl Fetched {
    /// `headers` has those at `first` and `end`, and any others that are in hand.
    pub async fn new(
        mut logs: Logs,
        first: u64,
        end: u64,
        mut headers: BTreeMap<u64, BlockHeader>,
        node: &Node,
        view: &View,
    ) -> Result<Self, Fault> {
        // A time in a log is taken only while those agree with the headers that are in hand.
        let has_wrong_times = logs.blocks.iter().any(|(height, block)| {
            headers
                .get(height)
                .is_some_and(|header| ![0, header.timestamp].contains(&block.block().header.timestamp))
        });
        let is_untimed = |height: &u64| has_wrong_times || logs.blocks[height].block().header.timestamp == 0;
        let untimed = Vec::from_iter(logs.blocks.keys().copied().filter(is_untimed));
        let missing = Vec::from_iter(untimed.iter().copied().filter(|height| !headers.contains_key(height)));
        headers.extend(node.headers_in(view, &missing).await?);

        let mut first_marked = view.finalized.map_or(0, |block| block.height + 1);
        if node.finality.lock().calls_tip_final {
            first_marked = first_marked.min(view.tip.height.saturating_sub(MARKED_BLOCKS));
        }
        let marked = headers.range(first_marked.max(first)..).map(|(height, _)| *height);
        let heights = BTreeSet::from_iter(logs.blocks.keys().copied().chain(marked).chain([first, end]));
        let mut records = Records::default();
        for height in heights.into_iter().filter(|height| *height <= end) {
            let header = headers.get(&height);
            let Some(mut block) = logs.blocks.remove(&height) else {
                header.inspect(|header| records.push_block(header, &[]));
                continue;
            };
            if header.is_some_and(|header| {
                block.records.replace_header(header).is_some_and(|own| own.hash != header.hash)
            }) {
                return Err(Fault::forked());
            }
            records.append(block.records);
        }
        Ok(Self {
            first: headers[&first],
            end,
            records,
            first_marked,
            view: *view,
            unconfirmed: None,
            calls: 0,
            untimed_blocks: untimed.len() as u64,
        })
    }

    pub fn count(&self) -> usize {
        self.records.record_count()
    }

    pub fn has_logs(&self) -> bool {
        self.count() > 0
    }

    pub fn size_bytes(&self) -> usize {
        self.records.size_bytes()
    }

    /// The page that goes on from the cursor of `span`, with the logs of `filter` if that is narrower than what was
    /// fetched. Only final blocks may be taken in part.
    pub async fn page(
        &self,
        span: &Span,
        filter: Option<&LogFilter>,
        node: &Node,
    ) -> Result<Page<Records>, Fault> {
        let first_height = span.after.next_height.max(self.first.height);
        let end = self.end.min(span.end_height.unwrap_or(u64::MAX));
        let first = if first_height == self.first.height {
            self.first
        } else {
            node.header_in(&self.view, first_height).await?
        };
        if let Some(anchor) = span.after.anchor() {
            node.expect_link(anchor, &first).await?;
        }
        let records = if filter.is_none() && first_height == self.first.height && end == self.end {
            self.records.clone()
        } else {
            let last = if end < self.end { Some(node.header_in(&self.view, end).await?) } else { None };
            self.select(&first, last.as_ref(), filter)?
        };
        let ids = records.blocks().map(|block| block.header.id());
        let mut blocks = Vec::from_iter(ids);
        // The newest final block is marked too, or its rows would count as ones that a fork may undo.
        let unmarked = blocks.partition_point(|block| block.height < self.first_marked);
        blocks.drain(..unmarked.saturating_sub(1));
        Ok(Page::new(records, blocks, self.view.head()))
    }

    /// The blocks from `first` on, up to `last` if that is given.
    fn select(
        &self,
        first: &BlockHeader,
        last: Option<&BlockHeader>,
        filter: Option<&LogFilter>,
    ) -> Result<Records, Fault> {
        let end = last.map_or(self.end, |last| last.height);
        let is_wanted = |record: counterfoil_core::records::Record<'_>| {
            filter.is_none_or(|filter| Query::matches(filter, record))
        };
        let mut records = Records::default();
        records.push_block(first, &[]);
        for block in self.records.blocks().filter(|block| (first.height..=end).contains(&block.header.height))
        {
            if block.header.height >= self.first_marked.min(self.end) {
                records.continue_block(&block);
            }
            for record in block.records().filter(|record| is_wanted(*record)) {
                records.continue_block(&block);
                records.push_record(record.index, &[record.bytes]);
            }
            let ends = [Some(first), last].into_iter().flatten();
            if ends.into_iter().any(|end| end.height == block.header.height && end.hash != block.header.hash)
            {
                return Err(Fault::forked());
            }
        }
        if let Some(last) = last.filter(|last| records.replace_header(last).is_none()) {
            records.push_block(last, &[]);
        }
        Ok(records)
    }
}
