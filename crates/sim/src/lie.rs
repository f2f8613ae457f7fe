//! The ways in which a provider says "success" with fewer logs than there are.

use serde_json::Value;

/// One way to leave logs out of an answer.
#[derive(Clone, Copy, Debug)]
pub enum Lie {
    /// An empty list.
    Empty,
    /// `null`.
    Null,
    /// Only this many of the oldest logs.
    KeepOldest(usize),
    /// Only this many of the newest.
    KeepNewest(usize),
    /// Without the logs of the first block that has any.
    DropFirstBlock,
    /// Without the logs of the middle third of the blocks that have any.
    DropMiddleBlocks,
}

impl Lie {
    /// Changes the true `result` of an `eth_getLogs`.
    pub fn tell(self, result: &mut Value) {
        let Some(logs) = result.as_array_mut() else { return };
        let mut blocks = Vec::from_iter(logs.iter().map(|log| log["blockNumber"].clone()));
        blocks.dedup();
        let mut drop_blocks = |dropped: &[Value]| logs.retain(|log| !dropped.contains(&log["blockNumber"]));
        match self {
            Self::DropFirstBlock => drop_blocks(&blocks[..blocks.len().min(1)]),
            Self::DropMiddleBlocks if blocks.len() < 3 => {}
            Self::DropMiddleBlocks => drop_blocks(&blocks[blocks.len() / 3..blocks.len() * 2 / 3]),
            Self::Empty => logs.clear(),
            Self::KeepOldest(count) => logs.truncate(count),
            Self::KeepNewest(count) => drop(logs.drain(..logs.len().saturating_sub(count))),
            Self::Null => *result = Value::Null,
        }
    }
}
