//! The one loop: read after the receipt, commit, and roll back on a fork.

use crate::{
    Checkpoint, Cursor, Pipeline, Result, Shutdown, Sink, Source, Step, Stream, Trail,
    growth::{Growth, Lot},
};
use std::{ops::ControlFlow, sync::Arc};

/// A source that walks gets a scan mark when a restart would otherwise re-walk more blocks than this.
const MOST_BLOCKS_REWALKED: u64 = 10_000;

type AnyStream<B> = Stream<dyn Source<Batch = B>>;

impl<S: Source, K: Sink<Batch = S::Batch>> Pipeline<S, K> {
    /// Follows the chain from `stored`, which it keeps equal to what the sink holds. Gives `Continue` when what
    /// is to be read has changed.
    pub(crate) async fn follow(
        &mut self,
        stored: &mut Checkpoint,
        shutdown: &Shutdown,
    ) -> Result<ControlFlow<()>> {
        let (mut stream, mut growth) = self.streams(stored).await?;
        let (mut has_ended, mut has_settled) = (false, false);
        while !shutdown.is_cancelled() {
            if let Some(growth) = &mut growth {
                growth.pursue(stored, stream.trail());
                let lot = tokio::select! {
                    biased;
                    () = shutdown.cancelled() => break,
                    () = stream.ready(), if !has_ended && !growth.is_closing => None,
                    lot = growth.next() => Some(lot?),
                };
                if let Some(lot) = lot {
                    self.fill_in(stored, &mut stream, lot).await?;
                    if stored.backfills.is_empty() {
                        return Ok(ControlFlow::Continue(()));
                    }
                    continue;
                }
            }
            match shutdown.run_until_cancelled(stream.next()).await.transpose()?.flatten() {
                Some(Step::Page(page)) => {
                    if self.needs_commit(stored, &stream) {
                        self.commit(page.batch, self.successor(stored, &stream), stored).await?;
                    }
                    self.sink.observe(Some(page.head)).await;
                }
                // A fork entirely above the receipt needs no write.
                Some(Step::Fork(cursor))
                    if cursor.next_height >= stored.cursor().next_height && growth.is_none() => {}
                Some(Step::Fork(cursor)) => {
                    self.roll_back(stored, &stream, cursor).await?;
                    if growth.is_some() {
                        return Ok(ControlFlow::Continue(()));
                    }
                }
                None => has_ended = true,
            }
            if growth.is_none() && !has_settled && (has_ended || stream.is_caught_up()) {
                let settling = self.deadline.watch_long(self.sink.settle(stored));
                has_settled = shutdown.run_until_cancelled(settling).await.transpose()?.is_some();
                if !has_settled {
                    return Ok(ControlFlow::Break(()));
                }
            }
            if has_ended && growth.is_none() {
                break;
            }
        }
        let parting = self.successor(stored, &stream);
        if self.source.walks() && parting.trail != stored.trail {
            self.commit(S::Batch::default(), parting, stored).await?;
        }
        Ok(ControlFlow::Break(()))
    }

    /// What comes after `stored`, and what it still owes.
    async fn streams(
        &mut self,
        stored: &Checkpoint,
    ) -> Result<(AnyStream<S::Batch>, Option<Growth<S::Batch>>)> {
        let (mut source, mut growth): (Arc<dyn Source<Batch = S::Batch>>, _) = (self.source.clone(), None);
        if let Some(inquiry) = &self.inquiry {
            source = self.deadline.watch(inquiry.source(&mut self.sink, stored)).await?;
            if !stored.backfills.is_empty() {
                let owed = self.deadline.watch(inquiry.owed(&mut self.sink, stored)).await?;
                growth =
                    Some(Growth::new(owed, self.options.gather, self.health.of_growth(), self.options.once));
            }
        }
        self.source.release(stored.trail.floor()).await?;
        let (trail, network) = (stored.trail.clone(), Some(stored.network.clone()));
        let stream = Stream::resume(source, trail, self.options, self.health(), network)
            // Until a backfill is done, the trail counts other events than this source gives.
            .putting_off_rechecks(growth.is_some())
            .feeding_an_index(self.keeps_quiet_blocks);
        Ok((stream, growth))
    }

    /// Whether a consumer that has got as far as `stream` has anything to write. On a quiet feed it has not.
    fn needs_commit(&self, stored: &Checkpoint, stream: &AnyStream<S::Batch>) -> bool {
        let trail = stream.trail();
        let rewalked_blocks = trail.floor().next_height.saturating_sub(stored.cursor().next_height);
        let recheck_height = |trail: &Trail| trail.assurance.recheck_height;
        trail.receipt() != stored.receipt()
            || (recheck_height(trail) != recheck_height(&stored.trail)
                && recheck_height(&trail.durable()) != recheck_height(&stored.trail))
            || (self.keeps_quiet_blocks && *trail != stored.trail)
            || (self.source.walks() && rewalked_blocks > MOST_BLOCKS_REWALKED)
    }

    fn successor(&self, stored: &Checkpoint, stream: &AnyStream<S::Batch>) -> Checkpoint {
        let mut next = if self.keeps_quiet_blocks {
            stored.next_whole(stream.trail())
        } else {
            stored.next(stream.trail())
        };
        next.network.rewinds.extend(stream.network().into_iter().flat_map(|network| &network.rewinds));
        next
    }

    async fn commit(&mut self, batch: S::Batch, next: Checkpoint, stored: &mut Checkpoint) -> Result<()> {
        self.deadline.watch(self.sink.commit(batch, &next)).await?;
        self.health.committed(stored, &next);
        *stored = next;
        self.backoff.reset();
        self.source.release(stored.trail.floor()).await
    }

    async fn roll_back(
        &mut self,
        stored: &mut Checkpoint,
        stream: &AnyStream<S::Batch>,
        to: Cursor,
    ) -> Result<()> {
        let next = self.successor(stored, stream);
        self.deadline.watch(self.sink.rollback(&next)).await?;
        self.health.rolled_back(stored, &next, to);
        *stored = next;
        self.backoff.reset();
        Ok(())
    }

    /// Stores events that lie behind the cursor.
    async fn fill_in(
        &mut self,
        stored: &mut Checkpoint,
        stream: &mut AnyStream<S::Batch>,
        mut lot: Lot<S::Batch>,
    ) -> Result<()> {
        if let Some(inquiry) = &self.inquiry {
            lot.batch = self.deadline.watch(inquiry.fit(&mut self.sink, stored, lot.batch)).await?;
        }
        stream.count_in(&lot.batch);
        let next = self.successor(stored, stream).filled_to(lot.next_height);
        self.commit(lot.batch, next, stored).await
    }
}
