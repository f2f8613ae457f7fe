//! The kit's chain, in memory.

use super::Subject;
use counterfoil_core::{
    Batch, BlockHash, BlockRef, Cursor, Error, Events, Head, Located, Network, Page, Position, Reader,
    Result, Sink, Source, Span, Standing, async_trait,
    table::{Cell, ChunkBuilder, Column, ColumnType, Rows, Schema},
};
use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

/// The one kind of event on the kit's chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probe {
    /// Its place.
    pub position: Position,
    /// A number that no other block has, on any branch.
    pub value: u32,
}

impl Probe {
    /// The table `probes (height, position, value)`, for a sink of [`Rows`].
    pub fn schema() -> Arc<Schema> {
        let columns = ["height", "position", "value"].map(|name| Column::new(name, ColumnType::ORDINAL));
        Arc::new(Schema { name: "probes".into(), columns: columns.into(), key: vec![0, 1] })
    }

    /// `probes` as rows of that table.
    pub fn rows(probes: Vec<Self>) -> Rows {
        let mut chunk = ChunkBuilder::new(Self::schema(), probes.len());
        for Self { position, value } in probes {
            chunk.push(
                &[position.height, position.index, value.into()].map(|number| Cell::Int(number as i64)),
            );
        }
        Rows { chunks: vec![chunk.finish()], rejects: Vec::new() }
    }

    /// `probes` as a handler's events.
    pub fn events(probes: Vec<Self>) -> Events<Self> {
        Events { events: probes, ..Events::default() }
    }
}

impl Located for Probe {
    fn position(&self) -> Position {
        self.position
    }
}

/// Each block is its own number and its count of probes.
#[derive(Clone, Default)]
pub(super) struct Script {
    blocks: Vec<(u32, u64)>,
    all_final: bool,
}

impl Script {
    /// A chain of one empty, final block.
    pub fn new(all_final: bool) -> Self {
        Self { blocks: vec![(0, 0)], all_final }
    }

    pub fn mine(&mut self, blocks: usize) -> &mut Self {
        self.extend(blocks, 2)
    }

    pub fn mine_empty(&mut self, blocks: usize) -> &mut Self {
        self.extend(blocks, 0)
    }

    fn extend(&mut self, blocks: usize, probes: u64) -> &mut Self {
        static NUMBERS: AtomicU32 = AtomicU32::new(1);
        self.blocks.extend((0..blocks).map(|_| (NUMBERS.fetch_add(1, Relaxed), probes)));
        self
    }

    pub fn orphan(&mut self, blocks: usize) -> &mut Self {
        self.blocks.truncate(self.blocks.len() - blocks);
        self
    }

    /// The probes from `first_height` up to `end_height`, exclusive.
    pub fn probes(&self, first_height: u64, end_height: u64) -> Vec<Probe> {
        let blocks = self.blocks.iter().zip(0..end_height).skip(first_height as usize);
        let probes = |(&(value, count), height)| {
            (0..count).map(move |index| Probe { position: Position { height, index }, value })
        };
        blocks.flat_map(probes).collect()
    }

    pub fn page<S: Subject>(&self, first_height: u64, end_height: u64) -> Page<<S::Sink as Sink>::Batch> {
        self.page_of(S::batch, first_height, end_height)
    }

    pub fn source<S: Subject>(&self) -> ScriptSource<<S::Sink as Sink>::Batch> {
        ScriptSource { chain: self.clone(), batch: S::batch, cursor: Cursor::starting_at(0) }
    }

    fn page_of<B: Batch>(&self, batch: fn(Vec<Probe>) -> B, first_height: u64, end_height: u64) -> Page<B> {
        let blocks = (first_height..end_height).map_while(|height| self.block(height)).collect();
        Page::new(batch(self.probes(first_height, end_height)), blocks, self.head())
    }

    fn block(&self, height: u64) -> Option<BlockRef> {
        let mut hash = BlockHash::default();
        hash.0[..4].copy_from_slice(&self.blocks.get(height as usize)?.0.to_be_bytes());
        Some(BlockRef { height, hash })
    }

    fn head(&self) -> Head {
        let tip_height = self.blocks.len() as u64 - 1;
        Head { tip_height, finalized: self.block(if self.all_final { tip_height } else { 0 }) }
    }

    fn standing(&self, block: BlockRef) -> Standing {
        Standing::of(block, self.block(block.height).map(|canonical| canonical.hash))
    }
}

/// Serves as both the source and its reader.
pub(super) struct ScriptSource<B> {
    chain: Script,
    batch: fn(Vec<Probe>) -> B,
    cursor: Cursor,
}

#[async_trait]
impl<B: Batch> Source for ScriptSource<B> {
    type Batch = B;

    fn selections(&self) -> BTreeMap<String, String> {
        [("probes".into(), "every probe".into())].into()
    }

    fn walks(&self) -> bool {
        true
    }

    async fn network(&self) -> Result<Network> {
        Ok(Network { id: "conformance".into(), ..Network::default() })
    }

    async fn head(&self) -> Result<Head> {
        Ok(self.chain.head())
    }

    async fn standing(&self, block: BlockRef) -> Result<Standing> {
        Ok(self.chain.standing(block))
    }

    fn read(&self, span: Span) -> Box<dyn Reader<Batch = B>> {
        Box::new(Self { chain: self.chain.clone(), batch: self.batch, cursor: span.after })
    }
}

#[async_trait]
impl<B: Batch> Reader for ScriptSource<B> {
    type Batch = B;

    async fn next(&mut self) -> Result<Page<B>> {
        if self.cursor.anchor().is_some_and(|anchor| self.chain.standing(anchor) != Standing::Canonical) {
            return Err(Error::Unanchored);
        }
        let page = self.chain.page_of(self.batch, self.cursor.next_height, u64::MAX);
        self.cursor = page.end().unwrap_or(self.cursor);
        Ok(page)
    }
}
