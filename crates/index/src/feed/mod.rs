//! The feed: an index's pages over HTTP. `docs/feed.md` describes the protocol.

mod client;
mod peers;

pub use client::Upstream;

use counterfoil_core::{
    BlockHash, BlockRef, Cursor, Head, Network, Page, Span, Standing,
    records::{Records, take},
};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// The version of the protocol.
pub const VERSION: u32 = 1;
/// The longest that a server holds a request while it waits for events.
pub const LONGEST_WAIT_MS: u64 = 20_000;

const MAGIC: &[u8; 4] = b"CFP1";
/// Stands for "none" in place of a height.
const NO_HEIGHT: u64 = u64::MAX;

/// The body of `POST /chains/{name}/feed`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Request<'a> {
    /// [`VERSION`].
    pub version: u32,
    /// The filter, in its chain's JSON form.
    #[serde(borrow)]
    pub filter: &'a RawValue,
    /// The first height wanted.
    pub next_height: u64,
    /// The hash of the block before it.
    #[serde(default)]
    pub parent_hash: Option<BlockHash>,
    /// Whether that block is known to be final.
    #[serde(default)]
    pub parent_is_final: bool,
    /// The last height wanted, inclusive.
    #[serde(default)]
    pub end_height: Option<u64>,
    /// Whether to stop at the finalized block.
    #[serde(default)]
    pub finalized_only: bool,
    /// How long to wait for a matching event, if there is none yet.
    #[serde(default)]
    pub wait_ms: u64,
    /// Whether any new block ends the wait, as a replica needs.
    #[serde(default)]
    pub every_block: bool,
    /// How many of the index's rewinds the client knows of. With any other count, the read is not anchored.
    #[serde(default)]
    pub rewinds: Option<usize>,
}

impl Request<'_> {
    /// The blocks that it asks for.
    pub fn span(&self) -> Span {
        let after = Cursor { next_height: self.next_height, parent_hash: self.parent_hash };
        Span {
            after,
            anchor_is_final: self.parent_is_final,
            end_height: self.end_height,
            finalized_only: self.finalized_only,
            confirmed_only: false,
        }
    }
}

/// The answer to `GET /chains/{name}/feed`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Info {
    /// [`VERSION`].
    pub version: u32,
    /// The chain.
    pub network: Network,
    /// The first height that the index holds.
    pub first_height: u64,
    /// The last, if any.
    pub scanned_height: Option<u64>,
    /// The chain's head.
    #[serde(flatten)]
    pub head: Head,
    /// That of the block given by `?height=&hash=`.
    pub standing: Option<Standing>,
}

/// A page in its binary form.
pub fn encode(page: &Page<Records>) -> Vec<u8> {
    let records = page.batch.as_bytes();
    let mut out = Vec::with_capacity(records.len() + 40 * page.blocks.len() + 80);
    let put_block = |out: &mut Vec<u8>, block: &BlockRef| {
        out.extend(block.height.to_le_bytes().iter().chain(&block.hash.0))
    };
    out.extend(MAGIC);
    out.extend(
        [page.head.tip_height, page.unmarked_end_height.unwrap_or(NO_HEIGHT)]
            .map(u64::to_le_bytes)
            .as_flattened(),
    );
    put_block(
        &mut out,
        &page.head.finalized.unwrap_or(BlockRef { height: NO_HEIGHT, hash: BlockHash::default() }),
    );
    out.extend((page.blocks.len() as u32).to_le_bytes());
    page.blocks.iter().for_each(|block| put_block(&mut out, block));
    out.extend_from_slice(records);
    out.extend(crc32fast::hash(&out).to_le_bytes());
    out
}

/// The page in `bytes`; `None` unless it is whole, in order, and within `span`.
pub fn decode(mut bytes: Vec<u8>, span: &Span) -> Option<Page<Records>> {
    let (mut rest, checksum) = bytes.split_last_chunk()?;
    if crc32fast::hash(rest).to_le_bytes() != *checksum || take(&mut rest)? != *MAGIC {
        return None;
    }
    let take_height = |rest: &mut &[u8]| {
        take(rest).map(u64::from_le_bytes).filter(|height| *height >> 63 == 0 || *height == NO_HEIGHT)
    };
    let take_block =
        |rest: &mut &[u8]| Some(BlockRef { height: take_height(rest)?, hash: BlockHash(take(rest)?) });
    let (tip_height, unmarked_end_height) =
        (take_height(&mut rest).filter(|height| *height != NO_HEIGHT)?, take_height(&mut rest)?);
    let head = Head {
        tip_height,
        finalized: Some(take_block(&mut rest)?).filter(|block| block.height != NO_HEIGHT),
    };
    let blocks: Vec<_> =
        (0..u32::from_le_bytes(take(&mut rest)?)).map(|_| take_block(&mut rest)).collect::<Option<_>>()?;
    let records_end = bytes.len() - 4;
    let records_start = records_end - rest.len();
    bytes.truncate(records_end);
    bytes.drain(..records_start);
    let unmarked_end_height = Some(unmarked_end_height).filter(|height| *height != NO_HEIGHT);
    let page = Page { batch: Records::from_bytes(bytes)?, blocks, unmarked_end_height, head };

    let heights =
        span.after.next_height..span.limit_exclusive(&head).min(page.end().map_or(0, |end| end.next_height));
    let marked = || page.blocks.iter().map(|block| block.height).chain(unmarked_end_height);
    let is_sound = marked().is_sorted_by(|a, b| a < b)
        && marked()
            .chain(page.batch.blocks().map(|block| block.header.height))
            .all(|height| heights.contains(&height));
    is_sound.then_some(page)
}
