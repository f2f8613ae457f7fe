//! A pipeline: a source, a sink, and how the one is copied into the other.

use crate::{
    Checkpoint, Error, Failure, Health, Inquiry, Question, Result, Shutdown, Sink, Source, Start,
    StreamOptions,
    backoff::{Backoff, Deadline},
    stream::watch_head,
};
use futures::FutureExt;
use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

/// Copies one source into one sink, exactly once, through crashes and forks.
pub struct Pipeline<S, K> {
    pub(crate) source: Arc<S>,
    pub(crate) sink: K,
    pub(crate) inquiry: Option<Arc<dyn Inquiry<K>>>,
    pub(crate) options: StreamOptions,
    pub(crate) health: Health,
    pub(crate) backoff: Backoff,
    pub(crate) deadline: Deadline,
    pub(crate) keeps_quiet_blocks: bool,
    start: Start,
    stands_by: bool,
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
        let health = Health::new(name);
        Self {
            source: Arc::new(source),
            sink,
            inquiry: None,
            options,
            deadline: Deadline::new(health.clone()),
            health,
            backoff: Backoff::default(),
            keeps_quiet_blocks: profile.keeps_quiet_blocks,
            start: Start::Height(0),
            stands_by: false,
            announced: false,
            locator: profile.locator,
        }
    }

    /// The first height to copy, inclusive.
    pub fn start_height(self, height: u64) -> Self {
        self.start(Start::Height(height))
    }

    /// Where to begin.
    pub fn start(self, start: Start) -> Self {
        Self { start, ..self }
    }

    /// Has `inquiry` say what is asked and read. The source then answers only for the chain's head and identity.
    pub fn inquiry(self, inquiry: impl Inquiry<K>) -> Self {
        Self { inquiry: Some(Arc::new(inquiry)), ..self }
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
        self.backoff.gives_up = once;
        self
    }

    /// Whether to wait for the writer's place while another process has it, rather than fail.
    pub fn standby(self, stands_by: bool) -> Self {
        Self { stands_by, ..self }
    }

    /// How long the tip may stand still before the source counts as stalled, and how long without a
    /// page before health is not `ok`. The default is a minute.
    pub fn stall_after(self, patience: Duration) -> Self {
        self.health.set_patience(patience);
        self
    }

    /// What `counterfoil rewind` and `reset` need after the pipeline's name, for messages that name them.
    /// The default names the sink.
    pub fn locator(self, arguments: String) -> Self {
        Self { locator: arguments, ..self }
    }

    /// Whether it ends on first catching up.
    pub fn is_once(&self) -> bool {
        self.options.once
    }

    /// A handle on the pipeline's health.
    pub fn health(&self) -> Health {
        self.health.clone()
    }

    /// Runs until the work is done, `shutdown` is cancelled, or something needs a person. Outages of
    /// the source or the sink are waited out. A commit in hand is always finished.
    pub async fn run(mut self, shutdown: Shutdown) -> Result<(), Failure> {
        let _head_watch = watch_head(self.source.clone(), self.health());
        let error = loop {
            let outcome = AssertUnwindSafe(self.converge(&shutdown)).catch_unwind().await;
            let error = match outcome.unwrap_or_else(|_| Err(Error::Handler("it panicked".into()))) {
                Ok(()) => break None,
                // The sink has done the waiting.
                Err(Error::Occupied(_)) if self.stands_by => {
                    self.health.standing_by();
                    tokio::time::sleep(Duration::from_millis(10)).await;
                    continue;
                }
                Err(error) => error,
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
        while self.follow(&mut stored, shutdown).await?.is_continue() {}
        Ok(())
    }

    async fn question(&mut self, stored: Option<&Checkpoint>) -> Result<Question> {
        if let Some(inquiry) = &self.inquiry {
            return inquiry.question(&mut self.sink, stored).await;
        }
        let stored = stored.map(|stored| &stored.question);
        let mut start_times = stored.map(|stored| stored.start_times.clone()).unwrap_or_default();
        let start_height = self
            .start
            .resolve(&*self.source, stored.map(|stored| stored.start_height), &mut start_times)
            .await?;
        let (selections, tables) = (self.source.selections(), self.sink.profile().tables);
        let asked = Question { start_height, selections, tables, start_times, ..Question::default() };
        stored.map(|stored| stored.expect(&asked)).transpose().map(|_| asked)
    }

    /// Takes the writer's place, after making sure that doing so harms nothing.
    async fn open(&mut self) -> Result<Checkpoint> {
        let name = self.health.name().to_owned();
        let found = self.deadline.watch(self.sink.load(&name)).await?;
        found.iter().for_each(|found| self.health.stored(found));
        let question = self.question(found.as_ref()).await?;
        let first = Checkpoint::first(&name, self.source.network().await?, question);
        found.as_ref().map(|found| found.network.expect(&first.network)).transpose()?;
        self.deadline.watch(self.sink.claim(&first)).await?;

        // The last writer may have moved on between the first look and the claim.
        let stored = self.deadline.watch(self.sink.load(&name)).await?;
        let mut stored = stored.ok_or_else(|| Error::stale_writer(&name))?;
        let question = match &found.as_ref().unwrap_or(&first).question {
            seen if *seen == stored.question => first.question,
            _ => self.question(Some(&stored)).await?,
        };
        stored.network.expect(&first.network)?;
        stored.network.learn(&first.network);
        if let Some(inquiry) = &self.inquiry {
            self.deadline.watch(inquiry.adopt(&mut self.sink, &question)).await?;
        }
        if !std::mem::replace(&mut self.announced, true) {
            match stored.receipt() {
                Some(receipt) => tracing::info!("{name}: resuming from {receipt}"),
                None if question.start_height < stored.question.start_height => {
                    tracing::info!("{name}: starting at block {}", question.start_height)
                }
                None => tracing::info!("{name}: starting at block {}", stored.cursor().next_height),
            }
        }
        if question != stored.question {
            let grown = stored.grown(question);
            self.deadline.watch_long(self.sink.grow(&stored, &grown)).await?;
            stored = grown;
        }
        self.health.opened(&stored);
        Ok(stored)
    }
}
