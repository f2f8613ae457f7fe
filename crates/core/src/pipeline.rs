//! The one loop: read after the receipt, commit, and roll back on a fork.

use crate::{
    Checkpoint, Error, Failure, Health, Question, Result, Shutdown, Sink, Source, Step, Stream,
    StreamOptions, Trail,
    backoff::{Backoff, Deadline},
    stream::watch_head,
};
use futures::FutureExt;
use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

/// A source that walks gets a scan mark when a restart would otherwise re-walk more blocks than this.
const MOST_BLOCKS_REWALKED: u64 = 10_000;

/// Copies one source into one sink, exactly once, through crashes and forks.
pub struct Pipeline<S, K> {
    source: Arc<S>,
    sink: K,
    start_height: Option<u64>,
    options: StreamOptions,
    health: Health,
    backoff: Backoff,
    deadline: Deadline,
    keeps_quiet_blocks: bool,
    announced: bool,
    locator: String,
}

impl<S: Source, K: Sink<Batch = S::Batch>> Pipeline<S, K> {
    /// A pipeline that follows the chain from its first block. The receipt is stored under `name`.
    pub fn new(name: &str, source: S, sink: K) -> Self {
        let profile = sink.profile();
        let options = StreamOptions {
            finalized_only: profile.finalized_only,
            gather: profile.gather,
            undoes_final_blocks: profile.keeps_quiet_blocks
                || (!profile.tables.is_empty()
                    && profile.tables.iter().all(|table| table.position_columns.is_some())),
            ..StreamOptions::default()
        };
        let (source, health) = (Arc::new(source), Health::new(name));
        let (backoff, deadline) = (Backoff::default(), Deadline::new(health.clone()));
        Self {
            source,
            sink,
            start_height: Some(0),
            options,
            health,
            backoff,
            deadline,
            keeps_quiet_blocks: profile.keeps_quiet_blocks,
            announced: false,
            locator: profile.locator,
        }
    }

    /// The first height to copy, inclusive.
    pub fn start_height(self, height: u64) -> Self {
        self.start_height_or_first(Some(height))
    }

    /// The same, but with `None` it is the first that the source holds when the pipeline first runs.
    pub fn start_height_or_first(mut self, height: Option<u64>) -> Self {
        self.start_height = height;
        self
    }

    /// The last height to copy, inclusive. The pipeline ends once that block is stored and final.
    pub fn end_height(mut self, height: impl Into<Option<u64>>) -> Self {
        self.options.end_height = height.into();
        self
    }

    /// Whether to copy finalized blocks only. A sink that cannot undo always does.
    pub fn finalized_only(mut self, finalized_only: bool) -> Self {
        self.options.finalized_only = finalized_only || self.sink.profile().finalized_only;
        self
    }

    /// Whether to end on first catching up.
    pub fn once(mut self, once: bool) -> Self {
        self.options.once = once;
        self
    }

    /// How long the tip may stand still before the source counts as stalled, and how long without a
    /// page before health is not `ok`. The default is a minute.
    pub fn stall_after(self, patience: Duration) -> Self {
        self.health.set_patience(patience);
        self
    }

    /// What `counterfoil rewind` and `reset` need after the pipeline's name, for messages that name them.
    /// The default names the sink.
    pub fn locator(mut self, arguments: String) -> Self {
        self.locator = arguments;
        self
    }

    /// Whether it ends on first catching up.
    pub fn is_once(&self) -> bool {
        self.options.once
    }

    /// A handle on the pipeline's health.
    pub fn health(&self) -> Health {
        self.health.clone()
    }

    /// What the pipeline asks of its chain, given what is `stored`.
    pub fn question(&self, stored: Option<&Checkpoint>) -> Question {
        let start_height =
            self.start_height.or(stored.map(|stored| stored.question.start_height)).unwrap_or(0);
        Question { start_height, selections: self.source.selections(), tables: self.sink.profile().tables }
    }

    /// Runs until the work is done, `shutdown` is cancelled, or something needs a person. Outages of
    /// the source or the sink are waited out. A commit in hand is always finished.
    pub async fn run(mut self, shutdown: Shutdown) -> Result<(), Failure> {
        let _head_watch = watch_head(self.source.clone(), self.health());
        let error = loop {
            let outcome = AssertUnwindSafe(self.converge(&shutdown)).catch_unwind().await;
            let Err(error) = outcome.unwrap_or_else(|_| Err(Error::Handler("it panicked".into()))) else {
                break None;
            };
            match shutdown.run_until_cancelled(self.backoff.wait(error, &self.health)).await {
                Some(Ok(())) => {}
                Some(Err(error)) => break Some(error),
                None => break None,
            }
        };
        self.sink.observe(None).await;
        let Some(error) = error else {
            self.health
                .stopped(if shutdown.is_cancelled() { "asked to stop" } else { "finished" }.into(), false);
            return Ok(());
        };
        let failure = Failure { pipeline: self.health.name().into(), locator: self.locator, error };
        tracing::error!("{}: {failure}", failure.pipeline);
        self.health.stopped(failure.to_string(), true);
        Err(failure)
    }

    /// Goes on from whatever the sink holds. Any error of the sink's ends this, and nothing in memory
    /// outlives it, so a failed commit needs no other care.
    async fn converge(&mut self, shutdown: &Shutdown) -> Result<()> {
        let Some(opened) = shutdown.run_until_cancelled(self.open()).await else { return Ok(()) };
        let mut stored = opened?;
        self.source.release(stored.trail.floor()).await?;
        let (trail, network) = (stored.trail.clone(), Some(stored.network.clone()));
        let mut stream = Stream::resume(self.source.clone(), trail, self.options, self.health(), network);

        while let Some(step) = shutdown.run_until_cancelled(stream.next()).await.transpose()?.flatten() {
            match step {
                Step::Page(page) => {
                    if self.needs_commit(&stored, stream.trail()) {
                        stored = self.successor(&stored, &stream);
                        self.deadline.watch(self.sink.commit(page.batch, &stored)).await?;
                        self.source.release(stored.trail.floor()).await?;
                        self.backoff.reset();
                    }
                    self.sink.observe(Some(page.head)).await;
                }
                // A fork entirely above the receipt needs no write.
                Step::Fork(cursor) if cursor.next_height >= stored.cursor().next_height => {}
                Step::Fork(cursor) => {
                    let undone = stored.trail.tally().events - stream.trail().tally().events;
                    stored = self.successor(&stored, &stream);
                    self.deadline.watch(self.sink.rollback(&stored)).await?;
                    self.backoff.reset();
                    self.health.rolled_back(cursor, undone);
                }
            }
        }

        let parting = self.successor(&stored, &stream);
        if self.source.walks() && parting.trail != stored.trail {
            self.deadline.watch(self.sink.commit(S::Batch::default(), &parting)).await?;
        }
        Ok(())
    }

    /// Whether a consumer that has got as far as `trail` has anything to write. On a quiet feed it has not.
    fn needs_commit(&self, stored: &Checkpoint, trail: &Trail) -> bool {
        let rewalked_blocks = trail.floor().next_height.saturating_sub(stored.cursor().next_height);
        trail.receipt() != stored.receipt()
            || (self.keeps_quiet_blocks && *trail != stored.trail)
            || (self.source.walks() && rewalked_blocks > MOST_BLOCKS_REWALKED)
    }

    fn successor(&self, stored: &Checkpoint, stream: &Stream<S>) -> Checkpoint {
        let mut next = if self.keeps_quiet_blocks {
            stored.next_whole(stream.trail())
        } else {
            stored.next(stream.trail())
        };
        next.network.rewinds.extend(stream.network().into_iter().flat_map(|network| &network.rewinds));
        next
    }

    /// Takes the writer's place, after making sure that doing so harms nothing.
    async fn open(&mut self) -> Result<Checkpoint> {
        let name = self.health.name().to_owned();

        let found = self.deadline.watch(self.sink.load(&name)).await?;
        let mut question = self.question(found.as_ref());
        if let Some(found) = &found {
            found.question.expect(&question)?;
            self.health.stored(&found.trail);
        } else if self.start_height.is_none() {
            question.start_height = self.source.first_height().await?;
        }
        let first = Checkpoint::first(&name, self.source.network().await?, question);
        let belongs = |stored: &Checkpoint| {
            stored.question.expect(&first.question)?;
            stored.network.expect(&first.network)
        };
        found.as_ref().map(belongs).transpose()?;
        self.deadline.watch(self.sink.claim(&first)).await?;
        // The last writer may have moved on between the first look and the claim.
        let mut stored =
            self.deadline.watch(self.sink.load(&name)).await?.ok_or_else(|| Error::stale_writer(&name))?;
        belongs(&stored)?;
        stored.network.learn(&first.network);
        if !std::mem::replace(&mut self.announced, true) {
            match stored.receipt() {
                Some(receipt) => tracing::info!("{name}: resuming from {receipt}"),
                None => tracing::info!("{name}: starting at block {}", stored.cursor().next_height),
            }
        }
        Ok(stored)
    }
}
