//! Pages in order: finalized ranges side by side, and then the tip, one anchored request at a time.

use super::{
    PortalSource,
    answer::Run,
    server::{Ask, NO_END, Opened},
};
use counterfoil_core::{
    Batch, Cursor, Error, Head, Page, Reader, Result, Span, Standing, async_trait, records::Records,
};
use std::collections::VecDeque;
use tokio::{sync::mpsc, time::Instant};
use tokio_util::task::AbortOnDropHandle;

const RANGES_IN_FLIGHT: usize = 4;
/// Each range reads this many runs ahead, and then leaves the rest on the wire.
const RUNS_AHEAD: usize = 4;
/// About this much for each range, since a Portal limits requests rather than bytes.
const RANGE_BYTES: u64 = 32 << 20;
const FIRST_RANGE_BLOCKS: u64 = 2000;
const MOST_RANGE_BLOCKS: u64 = 2_000_000;
/// This near the tip, one anchored request reads on, and asks for every block's header.
const TIP_BLOCKS: u64 = 256;

struct Range {
    first_height: u64,
    last_height: u64,
    bytes_read: u64,
    runs: mpsc::Receiver<Result<Run>>,
    _task: AbortOnDropHandle<()>,
}

pub(super) struct PortalReader {
    source: PortalSource,
    /// What is left to read. Its cursor moves with each page.
    span: Span,
    /// Consecutive ranges that begin at the cursor, and the head that they were planned under.
    in_flight: VecDeque<(Range, Head)>,
    range_blocks: u64,
    /// Set after a page of nothing: when to ask again.
    not_before: Option<Instant>,
    has_read: bool,
}

impl PortalReader {
    pub fn new(source: PortalSource, span: Span) -> Self {
        Self {
            source,
            span,
            in_flight: VecDeque::new(),
            range_blocks: FIRST_RANGE_BLOCKS,
            not_before: None,
            has_read: false,
        }
    }

    fn ask(&self, after: Cursor, last_height: u64, finalized_only: bool) -> Ask {
        Ask {
            after,
            last_height,
            finalized_only,
            every_block: false,
            filter: Some(self.source.filter.clone()),
        }
    }

    /// Starts finalized ranges, as many as may be in flight.
    fn plan(&mut self, head: Head) {
        let limit_exclusive = Span { finalized_only: true, ..self.span }.limit_exclusive(&head);
        while self.in_flight.len() < RANGES_IN_FLIGHT {
            let after = self
                .in_flight
                .back()
                .map_or(self.span.after, |(range, _)| Cursor::after_height(range.last_height));
            if after.next_height >= limit_exclusive {
                return;
            }
            let last_height = (after.next_height + self.range_blocks).min(limit_exclusive) - 1;
            let (server, mut ask, (sender, runs)) =
                (self.source.server.clone(), self.ask(after, last_height, true), mpsc::channel(RUNS_AHEAD));
            let _task = AbortOnDropHandle::new(tokio::spawn(async move {
                // With no one to hear of them, the range was abandoned.
                if let Err(error) = server.read_through(&mut ask, |run| sender.send(Ok(run))).await {
                    drop(sender.send(Err(error)).await);
                }
            }));
            self.in_flight.push_back((
                Range { first_height: after.next_height, last_height, bytes_read: 0, runs, _task },
                head,
            ));
        }
    }

    async fn next_of_history(&mut self) -> Result<Option<Page<Records>>> {
        let Some((range, head)) = self.in_flight.front_mut() else { return Ok(None) };
        let (run, head) =
            (range.runs.recv().await.expect("a range ends in its last block or an error")?, *head);
        range.bytes_read += run.records.size_bytes() as u64;
        if run.end.next_height > range.last_height {
            let blocks = range.last_height - range.first_height + 1;
            self.range_blocks = (blocks * RANGE_BYTES / range.bytes_read.max(1))
                .clamp(1, (blocks * 8).clamp(self.range_blocks, MOST_RANGE_BLOCKS));
            self.in_flight.pop_front();
        }
        let first = run
            .records
            .blocks()
            .next()
            .map(|block| block.header)
            .filter(|first| first.height == self.span.after.next_height);
        if first.and_then(|first| first.parent_hash).is_some_and(|parent| !self.span.after.admits(parent)) {
            return Err(Error::Unanchored);
        }
        run.into_page(head).map(Some)
    }

    /// Fails unless the cursor's block is on the branch of `head`.
    async fn confirm_anchor(&mut self, head: Head) -> Result<()> {
        let Some(anchor) = self.span.after.anchor() else { return Ok(()) };
        match self.source.server.standing(head, anchor).await? {
            Standing::Canonical => Ok(()),
            Standing::Unknown if self.span.anchor_is_final => {
                // A server refuses a hash that it cannot judge.
                self.span.after.parent_hash = None;
                Ok(())
            }
            _ => Err(Error::Unanchored),
        }
    }

    async fn next_of_tip(&mut self, head: Head) -> Result<Page<Records>> {
        let (server, Span { after, end_height, finalized_only, .. }) =
            (&self.source.server.clone(), self.span);
        let is_caught_up = after.next_height >= self.span.limit_exclusive(&head);
        // The first page does not wait, so that a run which has nothing to do ends at once.
        if is_caught_up
            && (finalized_only || !self.has_read || end_height.is_some_and(|end| after.next_height > end))
        {
            return if self.has_read && self.span.anchor_is_final {
                Ok(())
            } else {
                self.confirm_anchor(head).await
            }
            .map(|()| Page::empty(head));
        }
        let every_block = head.tip_height < after.next_height + TIP_BLOCKS;
        let Opened { lines, head: told } =
            server.open(Ask { every_block, ..self.ask(after, end_height.unwrap_or(NO_END), false) }).await?;
        if let Some(told) = told.filter(|told| told.tip_height >= head.tip_height) {
            server.saw(told).await;
        }
        match (lines, told) {
            (Some(mut lines), _) => {
                let page = lines
                    .next(server)
                    .await?
                    .expect("a first run or an error")
                    .into_page(told.unwrap_or(head))?;
                // A head that did not come with the blocks may be another backend's.
                match page.blocks.last().filter(|_| told.is_none()) {
                    Some(last) if server.standing(page.head, *last).await? != Standing::Canonical => {
                        Err(Error::Unanchored)
                    }
                    _ => Ok(page),
                }
            }
            // At its very tip, a server has checked the anchor. Elsewhere a 204 proves nothing.
            (None, Some(told)) if Some(told.tip_height) == after.height() => Ok(Page::empty(told)),
            (None, _) => {
                let head = server.head().await?;
                self.confirm_anchor(head).await.map(|()| Page::empty(head))
            }
        }
    }
}

#[async_trait]
impl Reader for PortalReader {
    type Batch = Records;

    async fn next(&mut self) -> Result<Page<Records>> {
        if let Some(not_before) = self.not_before {
            tokio::time::sleep_until(not_before).await;
        }
        let (began_at, server) = (Instant::now(), self.source.server.clone());
        let head = match self.in_flight.back() {
            Some((_, head)) => *head,
            None => server.head().await?,
        };
        // An archive may be set to skip the check of a request's anchor.
        if !(self.has_read && self.span.anchor_is_final)
            && head.finalized_height() >= self.span.after.height()
        {
            self.confirm_anchor(head).await?;
        }
        if self.span.finalized_only
            || !self.in_flight.is_empty()
            || head.finalized_height() >= Some(self.span.after.next_height + TIP_BLOCKS)
        {
            self.plan(head);
        }
        let page = match self.next_of_history().await? {
            Some(page) => page,
            None => self.next_of_tip(head).await?,
        };
        self.span.pass(&page);
        (self.has_read, self.not_before) =
            (true, page.end().is_none().then(|| began_at + server.options.poll_interval));
        Ok(page)
    }
}
