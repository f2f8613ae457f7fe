//! Where events come from.

use crate::{Batch, BlockHash, BlockRef, Cursor, Error, Result, Trust};
use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

/// One filter's view of one chain.
///
/// A source reports what its chain looks like now. It keeps no memory of what it delivered: retries,
/// forks and finality are decided by the [`Stream`](crate::Stream) that reads it.
#[async_trait]
pub trait Source: Send + Sync + 'static {
    /// What a page carries.
    type Batch: Batch;

    /// What this source selects, by name. A receipt made for other selections is not resumed.
    fn selections(&self) -> BTreeMap<String, String>;

    /// Whether reading costs in proportion to the blocks covered rather than to the events found.
    /// Only then is a scan mark worth a write.
    fn walks(&self) -> bool;

    /// Which chain this is, asked afresh.
    async fn network(&self) -> Result<Network>;

    /// The first height that it holds, for a consumer that begins wherever its source does.
    async fn first_height(&self) -> Result<u64> {
        Ok(0)
    }

    /// The height of the first block at or after a time, in seconds since 1970.
    async fn height_at(&self, seconds: u64) -> Result<u64> {
        crate::start::search(self, seconds).await
    }

    /// What holds its tip back though it answers, such as a gap, for health to show.
    fn concern(&self) -> Option<String> {
        None
    }

    /// How far its answers can be believed.
    fn trust(&self) -> Trust {
        Trust::default()
    }

    /// Hears that its consumer holds everything before `floor` for good. A source that keeps blocks for that one
    /// consumer may then let them go.
    async fn release(&self, _floor: Cursor) -> Result<()> {
        Ok(())
    }

    /// The tip and the finalized block, at most about a second old.
    async fn head(&self) -> Result<Head>;

    /// Whether `block` is on the chain now.
    async fn standing(&self, block: BlockRef) -> Result<Standing>;

    /// Starts reading. Dropping the reader abandons whatever it has fetched ahead.
    fn read(&self, span: Span) -> Box<dyn Reader<Batch = Self::Batch>>;

    /// Reads blocks that are in doubt a second time, and more strictly, beside the reader that goes on.
    fn reread(&self, span: Span) -> Box<dyn Reader<Batch = Self::Batch>> {
        self.read(span)
    }
}

/// A run of pages, each anchored on the end of the one before.
#[async_trait]
pub trait Reader: Send {
    /// What a page carries.
    type Batch;

    /// The next page. With nothing new, waits up to about a second and returns a page of no blocks,
    /// which still proves that the anchor is canonical.
    ///
    /// Fails with [`Error::Unanchored`] if the anchor is orphaned or above the tip, and with an error,
    /// never an empty page, if the source does not hold the range. Not called again after an error.
    async fn next(&mut self) -> Result<Page<Self::Batch>>;
}

/// The blocks to read.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    /// Where to begin.
    pub after: Cursor,
    /// Whether the cursor's block is known to be final. A source that keeps no hash for it may then take it
    /// on trust.
    pub anchor_is_final: bool,
    /// The last height wanted, inclusive.
    pub end_height: Option<u64>,
    /// Whether to stop at the finalized block rather than at the tip.
    pub finalized_only: bool,
    /// Whether a block must be confirmed before it is delivered, because others may copy it who would never hear that it
    /// was mended.
    pub confirmed_only: bool,
}

impl Span {
    /// Whether the source has more of its blocks ready than `page` covers.
    pub fn reaches_past<B>(&self, page: &Page<B>) -> bool {
        page.end().is_some_and(|end| end.next_height < self.limit_exclusive(&page.head))
    }

    /// Moves past `page`, which was read from here.
    pub fn pass<B>(&mut self, page: &Page<B>) {
        self.after = page.end().unwrap_or(self.after);
        self.anchor_is_final = self.after.height() <= page.head.finalized_height();
    }

    /// The first height that may not be read yet, given `head`.
    pub fn limit_exclusive(&self, head: &Head) -> u64 {
        let newest = if self.finalized_only { head.finalized_height() } else { Some(head.tip_height) };
        newest.map_or(0, |newest| newest.min(self.end_height.unwrap_or(u64::MAX)).saturating_add(1))
    }
}

/// Every matching event of some whole, consecutive blocks.
#[derive(Debug)]
pub struct Page<B> {
    /// The events, in chain order.
    pub batch: B,
    /// Blocks that the page covers, ascending: its last one, each unfinalized one with events, and any
    /// others that the source knows. Empty if there was nothing new.
    pub blocks: Vec<BlockRef>,
    /// Set if the page ends past all of `blocks`, at a final block whose hash the source does not keep.
    pub unmarked_end_height: Option<u64>,
    /// The chain's head. Its finalized block is on the same branch as this page.
    pub head: Head,
}

impl<B> Page<B> {
    /// The same blocks, with `batch` for their events.
    pub fn carrying<C>(self, batch: C) -> Page<C> {
        Page { batch, blocks: self.blocks, unmarked_end_height: self.unmarked_end_height, head: self.head }
    }

    /// Where the page ends; `None` if it covers no block.
    pub fn end(&self) -> Option<Cursor> {
        self.unmarked_end_height.map(Cursor::after_height).or(self.blocks.last().copied().map(Cursor::after))
    }
}

impl<B: Batch> Page<B> {
    /// A page that ends at the last of `blocks`.
    pub fn new(batch: B, blocks: Vec<BlockRef>, head: Head) -> Self {
        Self { batch, blocks, unmarked_end_height: None, head }
    }

    /// A page that only confirms the anchor.
    pub fn empty(head: Head) -> Self {
        Self::new(B::default(), Vec::new(), head)
    }

    /// The blocks that a fork could still remove.
    pub fn unfinalized_blocks(&self) -> &[BlockRef] {
        let finalized_height = self.head.finalized_height();
        &self.blocks[self.blocks.partition_point(|block| Some(block.height) <= finalized_height)..]
    }

    /// Adds the page that follows this one.
    pub(crate) fn append(&mut self, next: Self) {
        if next.end().is_some() {
            self.unmarked_end_height = next.unmarked_end_height;
        }
        self.batch.append(next.batch);
        self.blocks.extend(next.blocks);
        self.head = next.head;
    }
}

/// How far a chain has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head {
    /// The height of the newest block.
    pub tip_height: u64,
    /// The newest block that no fork should remove.
    pub finalized: Option<BlockRef>,
}

impl Head {
    /// The height of the finalized block.
    pub fn finalized_height(&self) -> Option<u64> {
        self.finalized.map(|block| block.height)
    }
}

/// What a source says of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    /// It is on the chain.
    Canonical,
    /// Another block has its height.
    Orphaned,
    /// The source has not reached its height.
    AboveTip,
    /// The source keeps no hash for that height.
    Unknown,
}

impl Standing {
    /// The standing of `block`, given the hash that the source has at its height.
    pub fn of(block: BlockRef, canonical_hash: Option<BlockHash>) -> Self {
        match canonical_hash {
            Some(hash) if hash == block.hash => Self::Canonical,
            Some(_) => Self::Orphaned,
            None => Self::AboveTip,
        }
    }
}

/// A chain's identity.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Network {
    /// The kind of chain and its id, such as `evm:1`; or the kind alone, where the source cannot tell.
    pub id: String,
    /// The first block's hash, where the source can tell. It tells apart test chains that share an id.
    pub genesis: Option<BlockHash>,
    /// Each time that an index on the way was rewound, by hand or to mend it. What it gave above that height may have been wrong.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub rewinds: BTreeSet<Rewind>,
}

/// One rewind of an index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Rewind {
    /// The last height that it kept.
    pub height: u64,
    /// When it was made, in microseconds since 1970, which tells it from others.
    pub at_us: u64,
}

impl Rewind {
    /// A rewind to `height` that is made now.
    pub fn now(height: u64) -> Self {
        Self { height, at_us: std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64 }
    }
}

impl Network {
    /// The kind of chain.
    pub fn kind(&self) -> &str {
        self.id.split(':').next().unwrap_or_default()
    }

    /// Fails unless a source of the kind `found` can give records of the kind `wanted`.
    pub fn expect_kind(wanted: &str, found: &str) -> Result<()> {
        if wanted == found {
            Ok(())
        } else {
            Err(Error::Refused(format!("the source is a chain of the kind `{found}`, not `{wanted}`")))
        }
    }

    /// Adds whatever else `found`, which is this same chain, knows of it.
    pub(crate) fn learn(&mut self, found: &Self) {
        if self.id == self.kind() {
            self.id.clone_from(&found.id);
        }
        self.genesis = self.genesis.or(found.genesis);
    }

    /// Fails unless `found` can be this same chain.
    pub fn expect(&self, found: &Self) -> Result<()> {
        let difference = match (self.genesis, found.genesis) {
            _ if self.id != found.id && self.id != found.kind() && found.id != self.kind() => {
                format!("it is {}, not {}", found.id, self.id)
            }
            (Some(ours), Some(theirs)) if ours != theirs => {
                format!("its first block is {theirs}, not {ours}, as when a local chain is restarted")
            }
            _ => return Ok(()),
        };
        Err(Error::NeedsReset(format!("the source is another network than the stored one: {difference}")))
    }
}

#[async_trait]
impl<B: Batch> Source for Arc<dyn Source<Batch = B>> {
    type Batch = B;

    fn selections(&self) -> BTreeMap<String, String> {
        (**self).selections()
    }

    fn walks(&self) -> bool {
        (**self).walks()
    }

    async fn network(&self) -> Result<Network> {
        (**self).network().await
    }

    async fn first_height(&self) -> Result<u64> {
        (**self).first_height().await
    }

    async fn height_at(&self, seconds: u64) -> Result<u64> {
        (**self).height_at(seconds).await
    }

    fn concern(&self) -> Option<String> {
        (**self).concern()
    }

    fn trust(&self) -> Trust {
        (**self).trust()
    }

    async fn release(&self, floor: Cursor) -> Result<()> {
        (**self).release(floor).await
    }

    async fn head(&self) -> Result<Head> {
        (**self).head().await
    }

    async fn standing(&self, block: BlockRef) -> Result<Standing> {
        (**self).standing(block).await
    }

    fn read(&self, span: Span) -> Box<dyn Reader<Batch = B>> {
        (**self).read(span)
    }

    fn reread(&self, span: Span) -> Box<dyn Reader<Batch = B>> {
        (**self).reread(span)
    }
}
