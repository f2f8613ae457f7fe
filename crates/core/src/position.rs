//! Places on a chain.

use serde::{Deserialize, Serialize};
use std::fmt;

/// The 32 bytes that name a block, and through it all of its ancestors.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BlockHash(#[serde(with = "const_hex::serde")] pub [u8; 32]);

impl fmt::Display for BlockHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&const_hex::encode_prefixed(self.0))
    }
}

impl fmt::Debug for BlockHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::str::FromStr for BlockHash {
    type Err = const_hex::FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const_hex::decode_to_array(text).map(Self)
    }
}

/// One particular block: a height on one branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BlockRef {
    /// The block's height.
    pub height: u64,
    /// The block's hash.
    pub hash: BlockHash,
}

/// An event's place in chain order. Shown as `HEIGHT:INDEX`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Position {
    /// The height of the event's block.
    pub height: u64,
    /// The event's index within that block.
    pub index: u64,
}

impl Position {
    /// The place before every event of the block at `height`.
    pub fn start_of(height: u64) -> Self {
        Self { height, index: 0 }
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.height, self.index)
    }
}

/// The boundary between two blocks: everything before it has been read, and nothing after it.
///
/// With a hash, a read from here is *anchored*: it fails if the block before the boundary has left
/// the chain. Without one, whichever block the source has there is taken on trust.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    /// The first height that has not been read.
    pub next_height: u64,
    /// The hash of the block at `next_height - 1`.
    pub parent_hash: Option<BlockHash>,
}

impl Cursor {
    /// Reading begins with the block at `height`.
    pub fn starting_at(height: u64) -> Self {
        Self { next_height: height, parent_hash: None }
    }

    /// Reading begins after whichever block is at `height`.
    pub fn after_height(height: u64) -> Self {
        Self::starting_at(height.saturating_add(1))
    }

    /// Reading begins after `block`, and only while it is canonical.
    pub fn after(block: BlockRef) -> Self {
        Self { parent_hash: Some(block.hash), ..Self::after_height(block.height) }
    }

    /// The last height that has been read; `None` before the genesis block.
    pub fn height(self) -> Option<u64> {
        self.next_height.checked_sub(1)
    }

    /// The same, except that a start above the chain's tip proves nothing of the blocks between.
    pub fn proven_height(self, tip_height: Option<u64>) -> Option<u64> {
        self.height()
            .into_iter()
            .chain(tip_height.filter(|_| self.parent_hash.is_none() && self.next_height > 0))
            .min()
    }

    /// The block that a read from here is anchored on.
    pub fn anchor(self) -> Option<BlockRef> {
        Some(BlockRef { height: self.height()?, hash: self.parent_hash? })
    }

    /// Whether a block whose parent is `parent_hash` may come next.
    pub fn admits(self, parent_hash: BlockHash) -> bool {
        self.parent_hash.is_none_or(|ours| ours == parent_hash)
    }
}
