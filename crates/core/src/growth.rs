//! Filling in what a grown question lacks, while the stored one keeps following the chain.
//!
//! The pipeline reads on with the coverage that it had. Beside it, *rounds* read only what is owed, from the
//! backfill's height up to where the pipeline then stands. When a round ends with the pipeline still
//! there, nothing more is owed, and one commit makes the new coverage the only one.

use crate::{
    Batch, Checkpoint, Cursor, Error, Gather, Health, Question, Result, Sink, Source, Step, Stream,
    StreamOptions, Trail,
};
use async_trait::async_trait;
use std::sync::Arc;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

/// When a round has left a gap of at most this, the pipeline stands still for the next, so that it is the last.
const MOST_BLOCKS_WAITED_FOR: u64 = 256;

/// What a pipeline asks, where that depends on what its sink holds.
#[async_trait]
pub trait Inquiry<K: Sink>: Send + Sync + 'static {
    /// The question to ask now. Fails if the rows of `stored` do not all belong in its answer.
    async fn question(&self, sink: &mut K, stored: Option<&Checkpoint>) -> Result<Question>;

    /// Hears, as the writer, that `question` is about to be stored or resumed.
    async fn adopt(&self, sink: &mut K, question: &Question) -> Result<()>;

    /// What goes on from the cursor of `stored`.
    async fn source(&self, sink: &mut K, stored: &Checkpoint) -> Result<Arc<dyn Source<Batch = K::Batch>>>;

    /// Makes a `batch` of what is owed fit beside what the sink holds.
    async fn fit(&self, _sink: &mut K, _stored: &Checkpoint, batch: K::Batch) -> Result<K::Batch> {
        Ok(batch)
    }

    /// What the backfills of `stored` owe.
    async fn owed(&self, sink: &mut K, stored: &Checkpoint) -> Result<Arc<dyn Source<Batch = K::Batch>>>;
}

/// Owed events, and the height below which none is owed once they are stored.
pub(crate) struct Lot<B> {
    pub batch: B,
    pub next_height: u64,
}

/// The reading of what is owed.
pub(crate) struct Growth<B> {
    source: Arc<dyn Source<Batch = B>>,
    gather: Gather,
    health: Health,
    gives_up: bool,
    round: Option<Round<B>>,
    rounds: u32,
    /// Whether the pipeline must stand still until the round has ended.
    pub is_closing: bool,
}

struct Round<B> {
    lots: mpsc::Receiver<Result<Lot<B>>>,
    end_height: u64,
    _task: AbortOnDropHandle<()>,
}

impl<B: Batch> Growth<B> {
    pub fn new(source: Arc<dyn Source<Batch = B>>, gather: Gather, health: Health, gives_up: bool) -> Self {
        Self { source, gather, health, gives_up, round: None, rounds: 0, is_closing: false }
    }

    /// Starts a round unless one is under way. It may be followed only for as long as `trail` does not retreat.
    pub fn pursue(&mut self, stored: &Checkpoint, trail: &Trail) {
        let Some(owed) = stored.owed_heights().filter(|_| self.round.is_none()) else { return };
        // A round must end where there is no doubt of the branch: at a final block, or at one that we know.
        let end = if owed.end <= trail.floor().next_height {
            Cursor::starting_at(owed.end)
        } else {
            trail.cursor()
        };
        self.is_closing = self.rounds > 0 && end.next_height - owed.start <= MOST_BLOCKS_WAITED_FOR;
        let options = StreamOptions {
            end_height: end.height(),
            once: true,
            gather: self.gather,
            undoes_final_blocks: true,
            finalized_only: false,
        };
        let (start, network) = (Cursor::starting_at(owed.start), Some(stored.network.clone()));
        let stream = Stream::resume(self.source.clone(), start.into(), options, self.health.clone(), network);
        let stream = stream.giving_up(self.gives_up).putting_off_rechecks(true).taking_finality_as_given();
        // A cursor has no hash only where its block is final.
        let floor = if end.parent_hash.is_none() { end } else { trail.floor() };
        let (sender, lots) = mpsc::channel(1);
        let task = tokio::spawn(async move {
            if let Err(error) = read_round(stream, floor, end, &sender).await {
                // With no one to hear it, the round was given up.
                let _ = sender.send(Err(error)).await;
            }
        });
        self.round = Some(Round { lots, end_height: end.next_height, _task: AbortOnDropHandle::new(task) });
    }

    /// The round's next lot. Cancel-safe.
    pub async fn next(&mut self) -> Result<Lot<B>> {
        let Some(Round { lots, end_height, .. }) = &mut self.round else {
            return std::future::pending().await;
        };
        let lot = lots.recv().await.unwrap_or(Err(Error::Unanchored))?;
        if lot.next_height >= *end_height {
            (self.round, self.rounds) = (None, self.rounds + 1);
        }
        Ok(lot)
    }
}

/// Sends blocks as they come while both the source and the pipeline's `floor` call them final. The others may be of
/// another branch than the pipeline's, and wait until they have led to `end`.
async fn read_round<B: Batch>(
    mut stream: Stream<dyn Source<Batch = B>>,
    floor: Cursor,
    end: Cursor,
    lots: &mpsc::Sender<Result<Lot<B>>>,
) -> Result<()> {
    let (mut batch, mut is_proven) = (B::default(), stream.trail().cursor().next_height >= end.next_height);
    loop {
        if is_proven {
            let next_height = stream.trail().cursor().next_height;
            let lot = Lot { batch: std::mem::take(&mut batch), next_height };
            if lots.send(Ok(lot)).await.is_err() || next_height >= end.next_height {
                return Ok(());
            }
        }
        let Some(Step::Page(page)) = stream.next().await? else { return Err(Error::Unanchored) };
        let is_final = |cursor: Cursor| cursor.height() <= page.head.finalized_height().min(floor.height());
        is_proven = page.end().is_some_and(|cursor| cursor == end || is_final(cursor));
        batch.append(page.batch);
    }
}
