//! A source's pages in order, through outages and forks.

use crate::{
    Batch, BlockRef, Cursor, Divergence, Error, Head, Health, Network, Page, Result, Source, Span, Standing,
    Trail, backoff::Backoff, find_divergence, prefetch::Prefetch,
};
use std::{sync::Arc, time::Duration};
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;

/// How long a source must stand by a conflicting branch with a lower tip before it is followed. A
/// load balancer's stale backend looks just like one, for a moment.
const SHORTER_BRANCH_PATIENCE: Duration = Duration::from_secs(5);

const MOST_PAGES_JOINED: usize = 512;

/// What a stream reads, and when it ends.
#[derive(Clone, Copy, Debug, Default)]
pub struct StreamOptions {
    /// The last height wanted, inclusive. The stream ends once that block is read and final.
    pub end_height: Option<u64>,
    /// Whether to deliver finalized blocks only.
    pub finalized_only: bool,
    /// Whether to end on first catching up.
    pub once: bool,
    /// How pages are joined.
    pub gather: Gather,
    /// Whether the consumer can undo final blocks too, as it must when its index is rewound.
    pub undoes_final_blocks: bool,
}

/// How pages are joined into fewer, larger ones while a stream is catching up.
#[derive(Clone, Copy, Debug)]
pub struct Gather {
    /// Stop joining at this size.
    pub bytes: usize,
    /// How long to wait for pages that have not arrived yet.
    pub linger: Duration,
    /// How much to read ahead while the consumer works.
    pub ahead_bytes: usize,
}

impl Default for Gather {
    fn default() -> Self {
        Self { bytes: 8 << 20, linger: Duration::ZERO, ahead_bytes: 16 << 20 }
    }
}

/// What a consumer must do next.
#[derive(Debug)]
pub enum Step<B> {
    /// Store these events. A page may be empty.
    Page(Page<B>),
    /// The chain forked: undo every block from this cursor's `next_height` on.
    Fork(Cursor),
}

/// Pages after a cursor, with retries, read-ahead and fork detection. The caller stores what it likes.
pub struct Stream<S: Source + ?Sized> {
    source: Arc<S>,
    options: StreamOptions,
    trail: Trail,
    health: Health,
    network: Option<Network>,
    pages: Option<Prefetch<S::Batch>>,
    /// Pages joined so far and when to stop waiting for more. Kept here so that `next` is cancel-safe.
    gathered: Option<(Page<S::Batch>, Instant)>,
    /// What ended the last read, to be dealt with after the pages before it.
    interruption: Option<Error>,
    /// The head that came with the last step, if that was a page.
    head: Option<Head>,
    /// The limit when the stream began, so that `once` ends even on a chain faster than its sink.
    first_limit_exclusive: Option<u64>,
    /// The conflict with a shorter branch that is being waited out, and since when.
    conflict: Option<(BlockRef, Instant)>,
    /// The last height that holds, after a rewind of the index that has not been followed yet.
    rewound_to: Option<u64>,
    backoff: Backoff,
    _head_watch: Option<AbortOnDropHandle<()>>,
}

impl<S: Source> Stream<S> {
    /// A stream of what comes after a [`Cursor`], or after the end of a stored [`Trail`]. Must be
    /// called within a Tokio runtime.
    pub fn new(source: S, after: impl Into<Trail>, options: StreamOptions) -> Self {
        let (source, health) = (Arc::new(source), Health::new("stream"));
        let _head_watch = Some(watch_head(source.clone(), health.clone()));
        Self { _head_watch, ..Self::resume(source, after.into(), options, health, None) }
    }
}

impl<S: Source + ?Sized> Stream<S> {
    pub(crate) fn resume(
        source: Arc<S>,
        trail: Trail,
        options: StreamOptions,
        health: Health,
        network: Option<Network>,
    ) -> Self {
        Self {
            source,
            options,
            trail,
            health,
            network,
            pages: None,
            gathered: None,
            interruption: None,
            head: None,
            first_limit_exclusive: None,
            conflict: None,
            rewound_to: None,
            backoff: Backoff::default(),
            _head_watch: None,
        }
    }

    /// How far the stream has got. Store it with the events to resume across any fork.
    pub fn trail(&self) -> &Trail {
        &self.trail
    }

    /// The stream's health. A step counts there once the caller has come back for the next.
    pub fn health(&self) -> Health {
        self.health.clone()
    }

    /// The next step, or `None` at the end. Waits out every transient error. Cancel-safe.
    pub async fn next(&mut self) -> Result<Option<Step<S::Batch>>> {
        if self.acknowledge() {
            return Ok(None);
        }
        loop {
            let step = match self.gather().await {
                Err(Error::Unanchored) if self.rewound_to.is_some() => self.follow_rewind(),
                Ok(page) => self.deliver(page),
                Err(Error::Unanchored) => self.resolve_fork().await,
                Err(error) => Err(error),
            };
            match step {
                Ok(step) => return Ok(Some(step)),
                Err(error) => self.backoff.wait(error, &self.health).await?,
            }
        }
    }

    /// Counts the last step as dealt with, and returns whether it was the last of all.
    fn acknowledge(&mut self) -> bool {
        self.health.verified(&self.trail);
        let Some(head) = self.head else { return false };
        let limit_exclusive = self.span().limit_exclusive(&head);
        let (first, tip) = (self.trail.cursor().next_height, head.tip_height);
        let is_early = first > tip.saturating_add(1);
        let early = is_early.then(|| format!("the source's tip is block {tip}, and reading begins at {first}. Check the start, and the source's network"));
        self.health.page_handled(&self.trail, head, limit_exclusive, self.source.concern().or(early));
        let is_finished = self.is_finished(head, limit_exclusive);
        self.head.take_if(|_| !is_finished);
        is_finished
    }

    /// Waits for as long as [`next`](Self::next) would only be waiting for the chain. Cancel-safe.
    pub(crate) async fn ready(&mut self) {
        if !self.acknowledge()
            && let Some(pages) = &mut self.pages
        {
            pages.ready().await;
        }
    }

    /// Whether the last step was a page that reached the head.
    pub(crate) fn is_caught_up(&self) -> bool {
        self.head.is_some_and(|head| self.trail.cursor().next_height >= self.span().limit_exclusive(&head))
    }

    /// Counts in its trail events that were stored behind the cursor.
    pub(crate) fn count_in(&mut self, batch: &S::Batch) {
        self.trail.count_in(batch);
    }

    fn span(&self) -> Span {
        let StreamOptions { end_height, finalized_only, .. } = self.options;
        let after = self.trail.cursor();
        Span { after, anchor_is_final: after.height() <= self.finalized_height(), end_height, finalized_only }
    }

    fn finalized_height(&self) -> Option<u64> {
        self.trail.finalized().map(|block| block.height)
    }

    fn is_finished(&mut self, head: Head, limit_exclusive: u64) -> bool {
        let next_height = self.trail.cursor().next_height;
        let goal_exclusive = limit_exclusive.min(*self.first_limit_exclusive.get_or_insert(limit_exclusive));
        // An unfinalized last block could still be orphaned, so the stream stays to see it settle.
        let settled = |end: u64| next_height > end && head.finalized_height() >= Some(end);
        (self.options.once && next_height >= goal_exclusive) || self.options.end_height.is_some_and(settled)
    }

    /// The next page, joined with those behind it while the stream is catching up.
    async fn gather(&mut self) -> Result<Page<S::Batch>> {
        if let Some(error) = self.interruption.take() {
            return Err(error);
        }
        if self.pages.is_none() {
            // After any interruption, the same URL may lead to another chain.
            self.check_network().await?;
        }
        let (span, Gather { bytes, linger, ahead_bytes }) = (self.span(), self.options.gather);
        let pages = self.pages.get_or_insert_with(|| Prefetch::spawn(self.source.read(span), ahead_bytes));
        let mut joined = 0;
        loop {
            let next = match &self.gathered {
                None => Some(pages.next().await),
                Some((page, _)) if page.batch.size_bytes() >= bytes => None,
                // Pages that are ready are joined at no cost in time, but a fast source must not starve the sink.
                Some(_) if pages.has_page_ready() && joined < MOST_PAGES_JOINED => Some(pages.next().await),
                Some((page, deadline)) if span.reaches_past(page) && Instant::now() < *deadline => {
                    timeout_at(*deadline, pages.next()).await.ok()
                }
                Some(_) => None,
            };
            match (next, self.gathered.take()) {
                (Some(Ok(next)), None) => self.gathered = Some((next, Instant::now() + linger)),
                (Some(Ok(next)), Some((mut page, deadline))) => {
                    joined += 1;
                    page.append(next);
                    self.gathered = Some((page, deadline));
                }
                (Some(Err(error)), gathered) => {
                    self.pages = None;
                    let Some((page, _)) = gathered else { return Err(error) };
                    self.interruption = Some(error);
                    return Ok(page);
                }
                (None, Some((page, _))) => return Ok(page),
                (None, None) => unreachable!("with nothing gathered, the next page is always awaited"),
            }
        }
    }

    fn deliver(&mut self, page: Page<S::Batch>) -> Result<Step<S::Batch>> {
        if let Some(height) = self.trail.unproven_final_height(&page) {
            (self.pages, self.interruption) = (None, None);
            return Err(Error::Behind(format!(
                "the source does not call block {height} final, as it did before. Waiting for it to catch up. \
                 If it never will, `rewind` to a block that it does"
            )));
        }
        self.trail.advance(&page);
        (self.head, self.conflict) = (Some(page.head), None);
        self.backoff.reset();
        Ok(Step::Page(page))
    }

    async fn check_network(&mut self) -> Result<()> {
        let found = self.source.network().await?;
        let known = self.network.get_or_insert_with(|| found.clone());
        known.expect(&found)?;
        let lowest =
            found.rewinds.difference(&known.rewinds).map(|rewind| rewind.height).chain(self.rewound_to).min();
        known.rewinds.extend(found.rewinds);
        self.rewound_to = lowest.filter(|height| Some(*height) < self.trail.cursor().height());
        self.rewound_to.map_or(Ok(()), |_| Err(Error::Unanchored))
    }

    /// The chain as last seen, with the rewinds that the trail has followed.
    pub(crate) fn network(&self) -> Option<&Network> {
        self.network.as_ref().filter(|_| self.rewound_to.is_none())
    }

    fn follow_rewind(&mut self) -> Result<Step<S::Batch>> {
        let height = self.rewound_to.unwrap_or(u64::MAX);
        if Some(height) < self.trail.floor().height() && !self.options.undoes_final_blocks {
            return Err(Error::NeedsReset(format!(
                "the index was rewound to block {height}, and what was made of its final blocks cannot be undone"
            )));
        }
        self.trail.rewind(height, Default::default());
        self.rewound_to = None;
        Ok(Step::Fork(self.trail.cursor()))
    }

    /// Fails unless the source has for good replaced `orphan`, which was final. One that lags may be on a branch
    /// that has since lost, or may have been a moment ago.
    async fn expect_final_conflict(&mut self, orphan: BlockRef) -> Result<()> {
        if self.source.head().await?.finalized_height() < Some(orphan.height) {
            return Err(Error::Behind(format!(
                "the source has another block {} than the final one that was read, and does not call its own final. \
                 Waiting for it to catch up",
                orphan.height
            )));
        }
        (self.source.standing(orphan).await? == Standing::Orphaned).then_some(()).ok_or(Error::Unanchored)
    }

    /// Decides what a failed anchor means: a fork to follow, or a reason to wait.
    async fn resolve_fork(&mut self) -> Result<Step<S::Batch>> {
        self.check_network().await?;
        let divergence =
            find_divergence(&*self.source, &self.trail.known_blocks(), self.finalized_height()).await?;
        let read_height = self.trail.cursor().height().unwrap_or(0);
        let Divergence::Fork { ancestor, orphan, shorter } = divergence else {
            self.conflict = None;
            return Err(match divergence {
                Divergence::Behind => Error::Behind(format!(
                    "the source is behind: it has not reached block {read_height}, which was already read. \
                     Waiting for it to catch up"
                )),
                _ => Error::Unanchored,
            });
        };
        if shorter {
            let known_since = self.conflict.filter(|(block, _)| *block == orphan).map(|(_, since)| since);
            let since = self.conflict.insert((orphan, known_since.unwrap_or_else(Instant::now))).1;
            if since.elapsed() < SHORTER_BRANCH_PATIENCE {
                return Err(Error::Behind(format!(
                    "the source has a shorter branch that replaces block {}. Waiting to see if it holds",
                    orphan.height
                )));
            }
        }
        if Some(orphan.height) <= self.finalized_height() {
            self.expect_final_conflict(orphan).await?;
        }
        if !self.trail.retreat_below(orphan.height) {
            let safe_height = ancestor.map(|block| block.height);
            return Err(Error::ForkBelowFinality { orphaned_height: orphan.height, safe_height });
        }
        self.conflict = None;
        Ok(Step::Fork(self.trail.cursor()))
    }
}

/// Keeps the reported tip fresh while pages are held up, as by a slow sink.
pub(crate) fn watch_head<S: Source>(source: Arc<S>, health: Health) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            if health.wants_head()
                && let Ok(head) = source.head().await
            {
                health.head_seen(head);
            }
        }
    }))
}
