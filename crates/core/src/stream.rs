//! A source's pages in order, through outages and forks.

use crate::{
    BlockRef, Cursor, Divergence, Error, Gather, Head, Health, Network, Page, Result, Rewind, Source, Span,
    Standing, Trail, Trust, backoff::Backoff, find_divergence, gather::Gatherer, mend::Mender,
    recheck::Finding,
};
use futures::{FutureExt, future::BoxFuture};
use std::{sync::Arc, time::Duration};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

/// How long a source must stand by a conflicting branch with a lower tip before it is followed. A
/// load balancer's stale backend looks just like one, for a moment.
const SHORTER_BRANCH_PATIENCE: Duration = Duration::from_secs(5);

/// A page that takes longer than this is asked after, so that health can say what holds it up.
const LONGEST_SILENT_WAIT: Duration = Duration::from_secs(2);

/// Where a node calls its newest block final, this many blocks are kept ready to be undone all the same.
const BLOCKS_NOT_BELIEVED_FINAL: u64 = 64;
/// A fork of such a node's is followed past finality if it undoes no more than this. Marks lie further apart than
/// blocks, so it is more than the above.
const MOST_FINAL_BLOCKS_UNDONE: u64 = 128;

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
    pages: Option<Gatherer<S::Batch>>,
    mender: Mender,
    puts_off_rechecks: bool,
    /// Whether others follow the chain through the consumer, and so must be told when its blocks change in place.
    feeds_an_index: bool,
    /// Whether all that the source calls final counts as such, with nothing held back.
    takes_finality_as_given: bool,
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
        mut trail: Trail,
        options: StreamOptions,
        health: Health,
        network: Option<Network>,
    ) -> Self {
        let stream = Self {
            mender: Mender::new(&mut trail, health.clone()),
            puts_off_rechecks: false,
            feeds_an_index: false,
            takes_finality_as_given: options.finalized_only,
            source,
            options,
            trail,
            health,
            network,
            pages: None,
            head: None,
            first_limit_exclusive: None,
            conflict: None,
            rewound_to: None,
            backoff: Backoff::default(),
            _head_watch: None,
        };
        stream.giving_up(options.once)
    }

    /// Whether to fail, rather than wait, when the truth cannot be had from a source that answers.
    pub(crate) fn giving_up(mut self, gives_up: bool) -> Self {
        self.backoff.gives_up = gives_up;
        self.mender.gives_up = gives_up;
        self
    }

    /// Whether to only take note of doubts, for a later stream to recheck.
    pub(crate) fn putting_off_rechecks(self, puts_off_rechecks: bool) -> Self {
        Self { puts_off_rechecks, ..self }
    }

    /// An index's own finality is that of its consumers, some of which take nothing else, so none is held back.
    pub(crate) fn feeding_an_index(self, feeds_an_index: bool) -> Self {
        Self {
            feeds_an_index,
            takes_finality_as_given: self.takes_finality_as_given || feeds_an_index,
            ..self
        }
    }

    /// For a reading of blocks whose finality another stream has already judged.
    pub(crate) fn taking_finality_as_given(self) -> Self {
        Self { takes_finality_as_given: true, ..self }
    }

    pub(crate) fn source(&self) -> &S {
        &self.source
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
            match self.step().await {
                Ok(Some(step)) => return Ok(Some(step)),
                Ok(None) => {}
                Err(error) => self.backoff.wait(error, &self.health).await?,
            }
        }
    }

    /// The same as [`next`](Self::next), boxed, since a stream's recheck is itself a stream.
    pub(crate) fn next_step(&mut self) -> BoxFuture<'_, Result<Option<Step<S::Batch>>>> {
        self.next().boxed()
    }

    /// One try at a step. `None` if there is reason to try again at once.
    async fn step(&mut self) -> Result<Option<Step<S::Batch>>> {
        self.hear_doubts();
        if !self.puts_off_rechecks {
            self.mender.pursue(&self.source, &self.trail);
        }
        let page = match self.start_reading().await {
            Ok(()) => {
                let pages = self.pages.as_mut().expect("reading has started");
                tokio::select! {
                    biased;
                    finding = self.mender.next_finding() => return self.take_finding(finding),
                    page = pages.next() => page,
                    () = tokio::time::sleep(LONGEST_SILENT_WAIT) => {
                        if let Some(reason) = self.source.trust().rate_limit {
                            self.health.waiting(&Error::RateLimited { reason, retry_after: None });
                        }
                        return Ok(None);
                    }
                }
            }
            Err(error) => Err(error),
        };
        self.pages.take_if(|_| page.is_err());
        let Some(trust) = self.hear_doubts() else { return Ok(None) };
        match page {
            Ok(page) => self.deliver(page, &trust),
            Err(Error::Unanchored) if self.rewound_to.is_some() => self.follow_rewind(),
            Err(Error::Unanchored) => self.resolve_fork().await,
            Err(error) => Err(error),
        }
        .map(Some)
    }

    async fn start_reading(&mut self) -> Result<()> {
        if self.pages.is_none() {
            // After any interruption, the same URL may lead to another chain.
            self.check_network().await?;
            let span = self.span();
            self.pages = Some(Gatherer::spawn(self.source.read(span), span, self.options.gather));
        }
        Ok(())
    }

    /// The source's trust, unless it has new doubts. What was read ahead is then dropped.
    fn hear_doubts(&mut self) -> Option<Trust> {
        let trust = self.source.trust();
        if self.mender.hear(&trust, &mut self.trail) {
            self.mender.report(&self.trail);
            self.pages = None;
            return None;
        }
        Some(trust)
    }

    fn has_doubts(&mut self) -> bool {
        self.hear_doubts();
        !self.puts_off_rechecks && self.trail.assurance.recheck_height.is_some()
    }

    fn take_finding(&mut self, finding: Finding) -> Result<Option<Step<S::Batch>>> {
        let went_back = self.mender.apply(finding, &mut self.trail, self.options.undoes_final_blocks)?;
        self.mender.report(&self.trail);
        if went_back {
            self.record_rewind();
        }
        Ok(went_back.then(|| self.retreated()))
    }

    /// The step that tells the consumer that the trail has gone back.
    fn retreated(&mut self) -> Step<S::Batch> {
        self.pages = None;
        self.conflict = None;
        self.mender.note_retreat(self.trail.cursor());
        Step::Fork(self.trail.cursor())
    }

    /// Has an index's consumers go back too, where no hash of theirs would tell them to.
    fn record_rewind(&mut self) {
        if let Some(network) = self.network.as_mut().filter(|_| self.feeds_an_index) {
            network.rewinds.insert(Rewind::now(self.trail.cursor().height().unwrap_or(0)));
        }
    }

    /// Counts the last step as dealt with, and returns whether it was the last of all.
    fn acknowledge(&mut self) -> bool {
        self.mender.report(&self.trail);
        self.health.verified(&self.trail);
        let Some(head) = self.head else { return false };
        let limit_exclusive = self.span().limit_exclusive(&head);
        let (first, tip) = (self.trail.cursor().next_height, head.tip_height);
        let is_early = first > tip.saturating_add(1);
        let early = is_early.then(|| format!("the source's tip is block {tip}, and reading begins at {first}. Check the start, and the source's network"));
        self.health.page_handled(&self.trail, head, limit_exclusive, self.source.concern().or(early));
        let is_finished = self.is_finished(head, limit_exclusive) && !self.has_doubts();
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
        let anchor_is_final = after.height() <= self.finalized_height();
        Span { after, anchor_is_final, end_height, finalized_only, confirmed_only: self.feeds_an_index }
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

    fn deliver(&mut self, mut page: Page<S::Batch>, trust: &Trust) -> Result<Step<S::Batch>> {
        if let Some(height) = self.trail.unproven_final_height(&page) {
            self.pages = None;
            return Err(Error::Behind(format!(
                "the source does not call block {height} final, as it did before. Waiting for it to catch up. \
                 If it never will, `rewind` to a block that it does"
            )));
        }
        self.head = Some(page.head);
        self.conflict = None;
        let below_tip =
            trust.calls_tip_final.then(|| page.head.tip_height.saturating_sub(BLOCKS_NOT_BELIEVED_FINAL));
        let below_doubt = self.trail.assurance.unconfirmed_height().map(|height| height.saturating_sub(1));
        let final_height = below_tip.into_iter().chain(below_doubt).min();
        if let Some(final_height) = final_height.filter(|_| !self.takes_finality_as_given) {
            self.trail.advance_with_finality_up_to(&page, final_height);
            page.head.finalized = self.trail.finalized();
        } else {
            self.trail.advance(&page);
        }
        self.mender.note_page(trust, &mut self.trail);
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
        Ok(self.retreated())
    }

    fn restart_hint(&self) -> String {
        format!(
            "If it is a local chain that was restarted, start over with `counterfoil reset {}`",
            self.health.name()
        )
    }

    /// Fails unless the source has for good replaced `orphan`, which was final. One that lags may be on a branch
    /// that has since lost, or may have been a moment ago.
    async fn expect_final_conflict(&mut self, orphan: BlockRef) -> Result<()> {
        if self.source.head().await?.finalized_height() < Some(orphan.height) {
            return Err(Error::Behind(format!(
                "the source has another block {} than the final one that was read, and does not call its own final. \
                 Waiting for it to catch up. {}",
                orphan.height,
                self.restart_hint(),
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
                     Waiting for it to catch up. {}",
                    self.restart_hint(),
                )),
                _ => Error::Unanchored,
            });
        };
        if shorter {
            let known_since = self.conflict.filter(|(block, _)| *block == orphan).map(|(_, since)| since);
            let since = self.conflict.insert((orphan, known_since.unwrap_or_else(Instant::now))).1;
            if since.elapsed() < SHORTER_BRANCH_PATIENCE {
                return Err(Error::Behind(format!(
                    "the source has a shorter branch that replaces block {}. Waiting to see if it holds. {}",
                    orphan.height,
                    self.restart_hint(),
                )));
            }
        }
        self.follow_fork(ancestor, orphan).await
    }

    /// Goes back to before `orphan`, which the source has replaced, if finality allows.
    async fn follow_fork(&mut self, ancestor: Option<BlockRef>, orphan: BlockRef) -> Result<Step<S::Batch>> {
        let trust = self.source.trust();
        let is_final = Some(orphan.height) <= self.finalized_height();
        // A local chain has no backends that lag.
        if is_final && !trust.is_local {
            self.expect_final_conflict(orphan).await?;
        }
        if !self.trail.retreat_below(orphan.height) {
            let place = self.trail.place_at(ancestor.map_or(0, |block| block.height));
            let is_short = self.trail.cursor().next_height - place.0.next_height <= MOST_FINAL_BLOCKS_UNDONE;
            let can_undo = is_final && self.options.undoes_final_blocks && !self.options.finalized_only;
            if can_undo && trust.calls_tip_final && (is_short || trust.is_local) {
                self.trail.go_back_to(place);
                self.record_rewind();
            } else if trust.is_local && ancestor.is_none_or(|block| block.height == 0) {
                return Err(Error::NeedsReset(
                    "the source is a local chain that was restarted, or reverted past its final blocks"
                        .into(),
                ));
            } else {
                let safe_height = ancestor.map(|block| block.height);
                return Err(Error::ForkBelowFinality { orphaned_height: orphan.height, safe_height });
            }
        }
        if trust.calls_tip_final {
            tracing::warn!(
                "{}: the source calls its newest block final, and yet has replaced block {}. Following it",
                self.health.name(),
                orphan.height
            );
        }
        Ok(self.retreated())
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
