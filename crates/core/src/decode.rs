//! A decoder between a source and its sink.

use crate::{Batch, BlockRef, Cursor, Head, Network, Page, Reader, Result, Source, Span, Standing, Trust};
use async_trait::async_trait;
use std::{collections::BTreeMap, sync::Arc};

/// Turns one kind of batch into another. It cannot fail: no event may stop a pipeline.
pub trait Decode<Raw>: Send + Sync + 'static {
    /// What comes out.
    type Batch: Batch;

    /// What is selected, by name. This replaces the raw source's own account.
    fn selections(&self) -> BTreeMap<String, String>;

    /// Decodes one page's events, keeping their order.
    fn decode(&self, raw: Raw) -> Self::Batch;
}

/// A source whose pages pass through a decoder.
pub struct Decoded<S, D> {
    source: S,
    decoder: Arc<D>,
}

impl<S, D> Decoded<S, D> {
    /// Decodes every page of `source`.
    pub fn new(source: S, decoder: D) -> Self {
        Self { source, decoder: Arc::new(decoder) }
    }
}

#[async_trait]
impl<S: Source, D: Decode<S::Batch>> Source for Decoded<S, D> {
    type Batch = D::Batch;

    fn selections(&self) -> BTreeMap<String, String> {
        self.decoder.selections()
    }

    fn walks(&self) -> bool {
        self.source.walks()
    }

    async fn network(&self) -> Result<Network> {
        self.source.network().await
    }

    async fn first_height(&self) -> Result<u64> {
        self.source.first_height().await
    }

    async fn height_at(&self, seconds: u64) -> Result<u64> {
        self.source.height_at(seconds).await
    }

    fn concern(&self) -> Option<String> {
        self.source.concern()
    }

    fn trust(&self) -> Trust {
        self.source.trust()
    }

    async fn release(&self, floor: Cursor) -> Result<()> {
        self.source.release(floor).await
    }

    async fn head(&self) -> Result<Head> {
        self.source.head().await
    }

    async fn standing(&self, block: BlockRef) -> Result<Standing> {
        self.source.standing(block).await
    }

    fn read(&self, span: Span) -> Box<dyn Reader<Batch = D::Batch>> {
        Box::new(Decoded { source: self.source.read(span), decoder: self.decoder.clone() })
    }

    fn reread(&self, span: Span) -> Box<dyn Reader<Batch = D::Batch>> {
        Box::new(Decoded { source: self.source.reread(span), decoder: self.decoder.clone() })
    }
}

#[async_trait]
impl<Raw: Send, D: Decode<Raw>> Reader for Decoded<Box<dyn Reader<Batch = Raw>>, D> {
    type Batch = D::Batch;

    async fn next(&mut self) -> Result<Page<D::Batch>> {
        let Page { batch, blocks, unmarked_end_height, head } = self.source.next().await?;
        Ok(Page { batch: self.decoder.decode(batch), blocks, unmarked_end_height, head })
    }
}
