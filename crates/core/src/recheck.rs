//! Reading again what is in doubt, beside a stream that goes on following the chain.
//!
//! Nothing is deleted on a mere doubt. A trail counts the events before each of its marks, so a second reading can be
//! compared with the first without asking the sink. Only a stretch that differs sends the consumer back.

use crate::{
    Batch, BlockRef, Cursor, Error, Head, Health, Network, Reader, Result, Source, Span, Standing, Step,
    Stream, StreamOptions, Tally, trail::Place,
};
use async_trait::async_trait;
use std::{collections::BTreeMap, sync::Arc, time::Duration};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

/// A recheck that the source refuses, as for history that it has dropped, is tried again after this long.
const RETRY_AFTER: Duration = Duration::from_secs(60);

/// What a recheck has found.
pub(crate) enum Finding {
    /// All is right below this height.
    RightBelow(u64),
    /// Something is wrong just after this place.
    WrongAfter(Place),
    /// All is right below this height, where it ends.
    Done(u64),
    /// It cannot go on for now.
    Failed(Error),
}

pub(crate) struct Recheck {
    findings: mpsc::Receiver<Finding>,
    _task: AbortOnDropHandle<()>,
}

impl Recheck {
    /// Reads from the first of `places` to the last. Those up to `floor_height` are final.
    pub fn spawn<S: Source + ?Sized>(
        source: Arc<S>,
        mut places: Vec<Place>,
        floor_height: u64,
        health: Health,
        gives_up: bool,
    ) -> Self {
        let source: Arc<dyn Source<Batch = S::Batch>> = Arc::new(Rereading(source));
        let (sender, findings) = mpsc::channel(1);
        let task = tokio::spawn(async move {
            loop {
                let end_height = places.last().and_then(|(cursor, _)| cursor.height());
                let options = StreamOptions { end_height, ..StreamOptions::default() };
                let start = Cursor::starting_at(places[0].0.next_height);
                let stream = Stream::resume(source.clone(), start.into(), options, health.clone(), None);
                let comparing = compare(stream.giving_up(gives_up), &mut places, floor_height, &sender);
                let finding = comparing.await.unwrap_or_else(Finding::Failed);
                let has_failed = matches!(finding, Finding::Failed(_));
                if sender.send(finding).await.is_err() || !has_failed {
                    return;
                }
                tokio::time::sleep(RETRY_AFTER).await;
            }
        });
        Self { findings, _task: AbortOnDropHandle::new(task) }
    }

    /// Cancel-safe.
    pub async fn next(&mut self) -> Finding {
        let panicked = || Finding::Failed(Error::Refused("a recheck panicked. Please report this".into()));
        self.findings.recv().await.unwrap_or_else(panicked)
    }
}

fn count(tally: Tally) -> u64 {
    tally.events + tally.rejects
}

/// Compares each stretch between `places` with a new reading, and drops the places that it has passed.
async fn compare<B: Batch>(
    mut stream: Stream<dyn Source<Batch = B>>,
    places: &mut Vec<Place>,
    floor_height: u64,
    findings: &mpsc::Sender<Finding>,
) -> Result<Finding> {
    // The events that the new reading has found since the first of `places`.
    let mut found = 0;
    while places.len() > 1 {
        let Some(Step::Page(page)) = stream.next_step().await? else {
            return Ok(Finding::WrongAfter(places[0]));
        };
        let mut counted = 0;
        while let [before, (cursor, tally), ..] = places[..]
            && cursor.next_height <= stream.trail().cursor().next_height
        {
            let through = count(page.batch.tally(cursor.next_height - 1));
            found += through - counted;
            counted = through;
            let stored = count(tally).saturating_sub(count(before.1));
            if found > stored {
                return Ok(Finding::WrongAfter(before));
            }
            if cursor.next_height > floor_height {
                if found < stored || (stored > 0 && is_orphaned(stream.source(), cursor).await) {
                    return Ok(Finding::WrongAfter(before));
                }
            } else if found < stored {
                // Final rows are never deleted on the word of a source that has been caught leaving some out.
                tracing::warn!(
                    "{}: blocks {} to {} now have {found} events, and {stored} are stored. They are kept: compare \
                     them with another source, by `counterfoil verify --against URL`",
                    stream.health().name(),
                    before.0.next_height,
                    cursor.next_height - 1,
                );
            }
            found = 0;
            places.remove(0);
            // If no one listens, this task is about to be aborted.
            let _ = findings.send(Finding::RightBelow(cursor.next_height)).await;
        }
        found += count(page.batch.tally(u64::MAX)) - counted;
    }
    Ok(Finding::Done(places[0].0.next_height))
}

/// Whether the source fails to confirm the block before `cursor`.
async fn is_orphaned<S: Source + ?Sized>(source: &S, cursor: Cursor) -> bool {
    let Some(block) = cursor.anchor() else { return false };
    !matches!(source.standing(block).await, Ok(Standing::Canonical))
}

/// A source whose reads are all second readings, and so raise no doubts of their own.
struct Rereading<S: ?Sized>(Arc<S>);

#[async_trait]
impl<S: Source + ?Sized> Source for Rereading<S> {
    type Batch = S::Batch;

    fn selections(&self) -> BTreeMap<String, String> {
        self.0.selections()
    }

    fn walks(&self) -> bool {
        self.0.walks()
    }

    async fn network(&self) -> Result<Network> {
        self.0.network().await
    }

    async fn head(&self) -> Result<Head> {
        self.0.head().await
    }

    async fn standing(&self, block: BlockRef) -> Result<Standing> {
        self.0.standing(block).await
    }

    fn read(&self, span: Span) -> Box<dyn Reader<Batch = S::Batch>> {
        self.0.reread(span)
    }
}
