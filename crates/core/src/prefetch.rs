//! Reading ahead of the sink, within a bound in bytes.

use crate::{Batch, Error, Page, Reader, Result, Source, Span};
use async_trait::async_trait;
use std::sync::Arc;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, SemaphorePermit, mpsc};
use tokio_util::task::AbortOnDropHandle;

/// Even empty pages take room, so that they cannot pile up behind a slow sink.
const LEAST_PAGE_BYTES: usize = 256 << 10;

/// Once all the readers of a process are this far ahead together, each queues only one page.
static SHARED_ROOM_BYTES: Semaphore = Semaphore::const_new(128 << 20);

/// More readers than this keep the cores busy as it is, and another page for each would only take memory.
static EAGER_READS: Semaphore = Semaphore::const_new(4);

/// A page, and the room that it takes in its own queue and in all of them.
type Queued<B> = (Result<Page<B>>, OwnedSemaphorePermit, Option<SemaphorePermit<'static>>);

/// A reader running on a task of its own. Dropping it drops whatever was read ahead.
pub(crate) struct Prefetch<B> {
    pages: mpsc::UnboundedReceiver<Queued<B>>,
    /// The next page, if it has been waited for already.
    first: Option<Queued<B>>,
    _task: AbortOnDropHandle<()>,
}

impl<B: Batch> Prefetch<B> {
    pub(crate) fn spawn(mut reader: Box<dyn Reader<Batch = B>>, ahead_bytes: usize) -> Self {
        let queue_bytes = ahead_bytes.clamp(LEAST_PAGE_BYTES, u32::MAX as usize);
        let (sender, pages) = mpsc::unbounded_channel();
        let room = Arc::new(Semaphore::new(queue_bytes));
        let task = tokio::spawn(async move {
            loop {
                let page = reader.next().await;
                let failed = page.is_err();
                // A page larger than the whole queue still gets through, alone.
                let size = page.as_ref().map_or(0, |page| page.batch.size_bytes());
                let size = size.clamp(LEAST_PAGE_BYTES, queue_bytes) as u32;
                let shared = SHARED_ROOM_BYTES.try_acquire_many(size).ok();
                let size = if shared.is_some() { size } else { queue_bytes as u32 };
                let Ok(permit) = room.clone().acquire_many_owned(size).await else { return };
                if sender.send((page, permit, shared)).is_err() || failed {
                    return;
                }
            }
        });
        Self { pages, first: None, _task: AbortOnDropHandle::new(task) }
    }

    /// Waits until `next` need not. Cancel-safe.
    pub(crate) async fn ready(&mut self) {
        if self.first.is_none() {
            self.first = self.pages.recv().await;
        }
    }

    /// Cancel-safe.
    pub(crate) async fn next(&mut self) -> Result<Page<B>> {
        self.ready().await;
        match self.first.take() {
            Some((page, ..)) => page,
            None => Err(panicked()),
        }
    }

    pub(crate) fn has_page_ready(&self) -> bool {
        self.first.is_some() || !self.pages.is_empty()
    }
}

fn panicked() -> Error {
    Error::Refused("the source or its decoder panicked. Please report this".into())
}

/// A reader that, while it is catching up, reads the next page as its caller decodes the last. Not cancel-safe.
pub(crate) struct Eager<B> {
    reader: Arc<Mutex<Box<dyn Reader<Batch = B>>>>,
    ahead: Option<(AbortOnDropHandle<Result<Page<B>>>, SemaphorePermit<'static>)>,
    span: Span,
}

impl<B: Batch> Eager<B> {
    pub(crate) fn new(source: &dyn Source<Batch = B>, span: Span) -> Self {
        Self { reader: Arc::new(source.read(span).into()), ahead: None, span }
    }
}

#[async_trait]
impl<B: Batch> Reader for Eager<B> {
    type Batch = B;

    async fn next(&mut self) -> Result<Page<B>> {
        let page = match self.ahead.take() {
            Some((task, _turn)) => task.await.map_err(|_| panicked())??,
            None => self.reader.lock().await.next().await?,
        };
        if self.span.reaches_past(&page)
            && let Ok(turn) = EAGER_READS.try_acquire()
        {
            let reader = self.reader.clone();
            let task = tokio::spawn(async move { reader.lock().await.next().await });
            self.ahead = Some((AbortOnDropHandle::new(task), turn));
            // Or else it would not begin until the caller had done.
            tokio::task::yield_now().await;
        }
        Ok(page)
    }
}
