//! Joining a reader's pages into fewer, larger ones.

use crate::{Batch, Error, Page, Reader, Result, Span, prefetch::Prefetch};
use std::time::Duration;
use tokio::time::{Instant, timeout_at};

const MOST_PAGES_JOINED: usize = 512;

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

/// A reader's pages, read ahead and joined.
pub(crate) struct Gatherer<B> {
    pages: Prefetch<B>,
    span: Span,
    gather: Gather,
    /// Pages joined so far and when to stop waiting for more. Kept here so that `next` is cancel-safe.
    gathered: Option<(Page<B>, Instant)>,
    /// What ended the read, to be given after the pages before it.
    interruption: Option<Error>,
}

impl<B: Batch> Gatherer<B> {
    pub fn spawn(reader: Box<dyn Reader<Batch = B>>, span: Span, gather: Gather) -> Self {
        Self {
            pages: Prefetch::spawn(reader, gather.ahead_bytes),
            span,
            gather,
            gathered: None,
            interruption: None,
        }
    }

    /// Waits until there is something for `next` to give. Cancel-safe.
    pub async fn ready(&mut self) {
        if self.gathered.is_none() && self.interruption.is_none() {
            self.pages.ready().await;
        }
    }

    /// The next page, joined with those behind it while catching up. Cancel-safe. Not called again after an error.
    pub async fn next(&mut self) -> Result<Page<B>> {
        if let Some(error) = self.interruption.take() {
            return Err(error);
        }
        let Self { pages, span, gather, .. } = self;
        let mut joined = 0;
        loop {
            let next = match &self.gathered {
                None => Some(pages.next().await),
                Some((page, _)) if page.batch.size_bytes() >= gather.bytes => None,
                // Pages that are ready are joined at no cost in time, but a fast source must not starve the sink.
                Some(_) if pages.has_page_ready() && joined < MOST_PAGES_JOINED => Some(pages.next().await),
                Some((page, deadline)) if span.reaches_past(page) && Instant::now() < *deadline => {
                    timeout_at(*deadline, pages.next()).await.ok()
                }
                Some(_) => None,
            };
            match (next, self.gathered.take()) {
                (Some(Ok(next)), None) => self.gathered = Some((next, Instant::now() + gather.linger)),
                (Some(Ok(next)), Some((mut page, deadline))) => {
                    joined += 1;
                    page.append(next);
                    self.gathered = Some((page, deadline));
                }
                (Some(Err(error)), None) => return Err(error),
                (Some(Err(error)), Some((page, _))) => {
                    self.interruption = Some(error);
                    return Ok(page);
                }
                (None, Some((page, _))) => return Ok(page),
                (None, None) => unreachable!("with nothing gathered, the next page is always awaited"),
            }
        }
    }
}
