//! Where events go.

use crate::{Batch, Checkpoint, Gather, Head, OwnedTable, Result};
use async_trait::async_trait;

/// A store that keeps a pipeline's rows and its [`Checkpoint`], and moves the two together.
///
/// The loop calls `load`, `claim` and `load` again, then any mix of `commit` and `rollback`. After a
/// transient error it starts again from `load` and believes what it finds there, so a sink needs no
/// retries of its own, and a lost reply does no harm. A call that takes too long is dropped, and counts
/// as such an error.
///
/// Once another writer has stored a checkpoint, every write must fail with
/// [`Error::stale_writer`](crate::Error::stale_writer) and change nothing. The simplest way is to write only
/// if the stored checkpoint's `sequence` is one less than the new one's.
#[async_trait]
pub trait Sink: Send + 'static {
    /// What a commit stores.
    type Batch: Batch;

    /// The stored checkpoint of `pipeline`, if any. Changes nothing, and works beside a live writer.
    async fn load(&mut self, pipeline: &str) -> Result<Option<Checkpoint>>;

    /// Becomes the pipeline's one writer, or fails having changed nothing. If no checkpoint is stored,
    /// stores `first`. A store without transactions also removes any rows past the stored cursor.
    async fn claim(&mut self, first: &Checkpoint) -> Result<()>;

    /// Stores `batch`, which is whole blocks and may be empty, and `checkpoint`: both or neither.
    async fn commit(&mut self, batch: Self::Batch, checkpoint: &Checkpoint) -> Result<()>;

    /// Undoes every block from `checkpoint.cursor().next_height` on, and stores `checkpoint`: both or
    /// neither.
    async fn rollback(&mut self, checkpoint: &Checkpoint) -> Result<()>;

    /// Stores `grown`, whose question adds to that of `stored`, with whatever the sink makes of that.
    async fn grow(&mut self, _stored: &Checkpoint, grown: &Checkpoint) -> Result<()> {
        self.commit(Self::Batch::default(), grown).await
    }

    /// Does what was put off until the pipeline had caught up, such as building indexes. Called at every start.
    async fn settle(&mut self, _stored: &Checkpoint) -> Result<()> {
        Ok(())
    }

    /// Hears of the chain's head after each page, and of `None` when the pipeline ends. Only a sink that
    /// others follow needs this.
    async fn observe(&mut self, _head: Option<Head>) {}

    /// What the loop should know about this sink.
    fn profile(&self) -> SinkProfile {
        SinkProfile::default()
    }
}

/// What a sink owns and how it likes to be fed.
#[derive(Clone, Debug, Default)]
pub struct SinkProfile {
    /// The tables that it writes.
    pub tables: Vec<OwnedTable>,
    /// Whether it takes finalized blocks only.
    pub finalized_only: bool,
    /// Whether it is given every block, even those with no event, because others follow the chain through it.
    pub keeps_quiet_blocks: bool,
    /// How large its commits should be.
    pub gather: Gather,
    /// What `counterfoil rewind` and `reset` need, after the pipeline's name, to find it.
    pub locator: String,
}

#[async_trait]
impl<K: Sink + ?Sized> Sink for Box<K> {
    type Batch = K::Batch;

    async fn load(&mut self, pipeline: &str) -> Result<Option<Checkpoint>> {
        (**self).load(pipeline).await
    }

    async fn claim(&mut self, first: &Checkpoint) -> Result<()> {
        (**self).claim(first).await
    }

    async fn commit(&mut self, batch: Self::Batch, checkpoint: &Checkpoint) -> Result<()> {
        (**self).commit(batch, checkpoint).await
    }

    async fn rollback(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        (**self).rollback(checkpoint).await
    }

    async fn grow(&mut self, stored: &Checkpoint, grown: &Checkpoint) -> Result<()> {
        (**self).grow(stored, grown).await
    }

    async fn settle(&mut self, stored: &Checkpoint) -> Result<()> {
        (**self).settle(stored).await
    }

    async fn observe(&mut self, head: Option<Head>) {
        (**self).observe(head).await;
    }

    fn profile(&self) -> SinkProfile {
        (**self).profile()
    }
}
