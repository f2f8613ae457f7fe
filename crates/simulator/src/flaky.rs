//! A real sink that is slow, fails, loses replies and crashes, and is checked after every write.

use crate::{
    fate::{Fate, Trouble},
    tripwire::{CrashPoints, Tripwire},
};
use counterfoil_core::{
    Checkpoint, Error, Head, Result, Sink, SinkProfile, async_trait,
    table::{Chunk, Recall, Schema},
};
use std::{ops::RangeInclusive, sync::Arc};

/// The message of the error that stands for the death of a process.
pub const CRASH: &str = "a simulated crash";

pub struct Flaky<K> {
    pub sink: K,
    pub fate: Fate,
    pub name: String,
    pub crash_points: CrashPoints,
    pub check: Box<dyn FnMut() -> Result<(), String> + Send>,
}

impl<K> Flaky<K> {
    fn mishap(&mut self, fault: &'static str, crash: &'static str) -> Result<()> {
        let (what, error) = match (self.fate.strikes(Trouble::SinkFault), self.fate.strikes(Trouble::Crash)) {
            (true, _) => (fault, Error::Unavailable(fault.into())),
            (_, true) if self.fate.one_in(2) => (crash, Error::Refused(CRASH.into())),
            _ => return Ok(()),
        };
        self.fate.note(what, format_args!("of {}", self.name));
        Err(error)
    }

    async fn before(&mut self) -> Result<Option<Tripwire>> {
        let fate = self.fate.clone();
        fate.pause(fate.pick(&[1, 1, 30, 1500])).await;
        self.mishap("sink outage", "crash before a write")?;
        Ok(fate.strikes(Trouble::Crash).then(|| self.crash_points.arm(&fate)).flatten())
    }

    fn inspect(&mut self, what: &str) {
        self.fate.judge(
            (self.check)().map_err(|violation| format!("after a {what} of {}, {violation}", self.name)),
        );
    }

    fn after(
        &mut self,
        what: &'static str,
        to: &Checkpoint,
        outcome: Result<()>,
        tripwire: Option<Tripwire>,
    ) -> Result<()> {
        let tripped = tripwire.filter(|tripwire| outcome.as_ref().is_err_and(|error| tripwire.caused(error)));
        // With no transaction, what a crash leaves is only put right by the next claim.
        let is_torn = matches!(tripped, Some(Tripwire::Obstacle(_)));
        let outcome = if tripped.is_some() { Err(Error::Refused(CRASH.into())) } else { outcome };
        drop(tripped);
        let (what, owed) = (if outcome.is_ok() { what } else { "crash within a write" }, to.owed_heights());
        self.fate.note(what, format_args!("of {} to {:?}, owing {owed:?}", self.name, to.cursor()));
        match is_torn {
            true => self.fate.note("torn write", format_args!("")),
            false => self.inspect(what),
        }
        outcome?;
        self.mishap("lost reply", "crash after a write")
    }
}

#[async_trait]
impl<K: Sink> Sink for Flaky<K> {
    type Batch = K::Batch;

    async fn load(&mut self, pipeline: &str) -> Result<Option<Checkpoint>> {
        self.sink.load(pipeline).await
    }

    async fn claim(&mut self, first: &Checkpoint) -> Result<()> {
        self.sink.claim(first).await?;
        self.inspect("claim");
        self.mishap("lost reply", "crash after a write")
    }

    async fn commit(&mut self, batch: K::Batch, checkpoint: &Checkpoint) -> Result<()> {
        let tripwire = self.before().await?;
        let outcome = self.sink.commit(batch, checkpoint).await;
        self.after("commit", checkpoint, outcome, tripwire)
    }

    async fn rollback(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let tripwire = self.before().await?;
        let outcome = self.sink.rollback(checkpoint).await;
        self.after("rollback", checkpoint, outcome, tripwire)
    }

    async fn grow(&mut self, stored: &Checkpoint, grown: &Checkpoint) -> Result<()> {
        let tripwire = self.before().await?;
        let outcome = self.sink.grow(stored, grown).await;
        self.after("growth", grown, outcome, tripwire)
    }

    async fn settle(&mut self, stored: &Checkpoint) -> Result<()> {
        self.sink.settle(stored).await
    }

    async fn observe(&mut self, head: Option<Head>) {
        self.sink.observe(head).await;
    }

    fn profile(&self) -> SinkProfile {
        self.sink.profile()
    }
}

#[async_trait]
impl<K: Recall> Recall for Flaky<K> {
    async fn scan(&mut self, schema: &Arc<Schema>, heights: RangeInclusive<u64>) -> Result<Chunk> {
        self.sink.scan(schema, heights).await
    }

    async fn keep(&mut self, digest: &str, text: &str) -> Result<()> {
        self.sink.keep(digest, text).await
    }

    async fn kept(&mut self, digest: &str) -> Result<Option<String>> {
        self.sink.kept(digest).await
    }
}
