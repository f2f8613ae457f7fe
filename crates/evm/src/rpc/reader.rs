//! Pages in order: history by ranges fetched side by side, and the tip block by block.

use super::{
    fetch::{Fetched, Fetcher, MOST_SHARED_BLOCKS},
    node::View,
};
use counterfoil_core::{Error, Page, Reader, Result, Span, Standing, async_trait, records::Records};
use std::{collections::VecDeque, sync::Arc};
use tokio_util::task::AbortOnDropHandle;

const RANGES_IN_FLIGHT: usize = 4;
/// Unfinalized blocks this close to the tip are read one by one, by hash.
const LINKED_BLOCKS: u64 = 256;
/// A backfill of more calls than this is worth a warning.
const MANY_CALLS: u64 = 20_000;
/// While ranges are in flight, one view serves for this many intervals between polls.
const POLLS_PER_VIEW_OF_HISTORY: u32 = 5;

struct Range {
    last: u64,
    /// The view that it was planned under. A later one may be a lagging backend's, and end below it.
    view: View,
    task: AbortOnDropHandle<Result<Fetched>>,
}

pub(super) struct RpcReader {
    fetcher: Arc<Fetcher>,
    /// What is left to read. Its cursor moves with each page.
    span: Span,
    /// Consecutive ranges that begin at the cursor.
    in_flight: VecDeque<Range>,
    pages_read: usize,
    /// One of the node's tokens, whose count tells how many read from it.
    readers: Arc<()>,
    /// The view of which the consumer has heard all there is to tell.
    told_of: Option<View>,
}

impl RpcReader {
    pub fn new(fetcher: Arc<Fetcher>, span: Span) -> Self {
        Self {
            readers: fetcher.node.readers.clone(),
            fetcher,
            span,
            in_flight: VecDeque::new(),
            pages_read: 0,
            told_of: None,
        }
    }

    fn spawn_range(&self, first: u64, last: u64, view: View) -> Range {
        let fetcher = self.fetcher.clone();
        let task = tokio::spawn(async move { fetcher.range(first, last, view).await });
        Range { last, view, task: AbortOnDropHandle::new(task) }
    }

    /// Starts ranges below `limit_exclusive`, as many as may be in flight.
    fn plan(&mut self, limit_exclusive: u64, view: View) {
        // The first pages go alone, because their size is a guess.
        while self.in_flight.len() < RANGES_IN_FLIGHT.min(1 + self.pages_read * 2) {
            let first = self.in_flight.back().map_or(self.span.after.next_height, |range| range.last + 1);
            if first >= limit_exclusive {
                return;
            }
            let last = (first + self.fetcher.page_blocks()).min(limit_exclusive) - 1;
            self.in_flight.push_back(self.spawn_range(first, last, view));
        }
    }

    /// The first range in flight, if any. What it leaves unread is started next.
    async fn next_range(&mut self) -> Result<Option<Fetched>> {
        let Some(Range { last, view, task }) = self.in_flight.pop_front() else { return Ok(None) };
        let fetched = task.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))?;
        *self.fetcher.window.lock() = fetched.window;
        if let Some(end) = fetched.page.blocks.last().filter(|end| end.height < last) {
            // The plan was too coarse. A long remainder is better planned afresh, to be read side by side.
            if last - end.height > RANGES_IN_FLIGHT as u64 * self.fetcher.page_blocks() {
                self.in_flight.clear();
            } else {
                self.in_flight.push_front(self.spawn_range(end.height + 1, last, view));
            }
        }
        Ok(Some(fetched))
    }
}

#[async_trait]
impl Reader for RpcReader {
    type Batch = Records;

    async fn next(&mut self) -> Result<Page<Records>> {
        let node = self.fetcher.node.clone();
        if let Some(told_of) = self.told_of.take() {
            node.news_after(&told_of).await;
        }
        let view = match self.in_flight.back() {
            // A poll would hold up the next ranges for as long as one of them takes.
            Some(range)
                if range.view.polled_at.elapsed()
                    < node.options.poll_interval * POLLS_PER_VIEW_OF_HISTORY =>
            {
                range.view
            }
            _ => node.view().await?,
        };
        let (cursor, limit_exclusive) = (self.span.after, self.span.limit_exclusive(&view.head()));
        let first_unfinalized = view.finalized.map_or(0, |block| block.height + 1);
        let first_linked = first_unfinalized.max((view.tip.height + 1).saturating_sub(LINKED_BLOCKS));
        if !self.fetcher.is_deep {
            self.plan(first_linked.min(limit_exclusive), view);
        }

        let fetched = match self.next_range().await? {
            Some(fetched) => fetched,
            None if cursor.next_height < limit_exclusive && self.fetcher.is_deep => {
                self.fetcher.proven(cursor.next_height..limit_exclusive, view).await?
            }
            None if cursor.next_height < limit_exclusive => {
                let branch = node.branch(&view, cursor.next_height..=limit_exclusive - 1).await?;
                let is_near_tip = view.tip.height - cursor.next_height < MOST_SHARED_BLOCKS;
                let fetched = if is_near_tip && Arc::strong_count(&self.readers) > 2 {
                    self.fetcher.shared(&branch, view).await?
                } else {
                    self.fetcher.linked(&branch, view).await?
                };
                *self.fetcher.window.lock() = fetched.window;
                fetched
            }
            None => {
                if let Some(anchor) = cursor.anchor()
                    && node.standing(&view, anchor).await? != Standing::Canonical
                {
                    return Err(Error::Unanchored);
                }
                self.told_of = Some(view);
                return Ok(Page::empty(view.head()));
            }
        };
        if !cursor.admits(fetched.parent_hash) {
            return Err(Error::Unanchored);
        }
        self.span.pass(&fetched.page);
        self.pages_read += 1;
        // By the second page, the endpoint's limits have shown.
        let calls = self.fetcher.least_calls(limit_exclusive.saturating_sub(cursor.next_height));
        if self.pages_read == 2 && calls > MANY_CALLS {
            let cost = format!(
                "takes so little at once that catching up needs about {} thousand calls",
                calls.div_ceil(1000)
            );
            tracing::warn!(
                "{}. A later start_height, another endpoint or a Portal would need fewer",
                node.client.describe(&cost)
            );
        }
        Ok(fetched.page)
    }
}
