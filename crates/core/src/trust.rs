//! How far a source is believed, and what a consumer has to read again because of that.

use serde::{Deserialize, Serialize};

/// What a source says of its own answers. Only one that reads from providers which it cannot vouch for says anything.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Trust {
    /// How strictly it checks what it reads now. 0 is the usual.
    pub strictness: u8,
    /// The times that it found earlier pages to be in doubt, oldest first. Old ones may be merged.
    pub doubts: Vec<Doubt>,
    /// The lowest block that it has delivered and has yet to confirm. If that fails, a doubt follows.
    pub provisional_height: Option<u64>,
    /// Whether the node calls its newest block final, which is not believed.
    pub calls_tip_final: bool,
    /// Whether it is a developer's own chain, which may be reverted or started afresh.
    pub is_local: bool,
    /// Why its reads stand still, if a provider refuses them for now. It goes on trying by itself.
    pub rate_limit: Option<String>,
}

/// A finding that pages may have lacked events.
#[derive(Clone, Debug, PartialEq)]
pub struct Doubt {
    /// Rises with each doubt of one source, from 1.
    pub number: u64,
    /// The lowest height in doubt; `None` for all that was read less strictly than now.
    pub from_height: Option<u64>,
    /// What was found.
    pub reason: String,
}

/// What a trail remembers of its source's [`Trust`], so that a restart neither forgets a doubt nor repeats its work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Assurance {
    /// Blocks from this height on must be read again and compared.
    pub recheck_height: Option<u64>,
    /// Blocks from this height on had yet to be confirmed. If the process has ended since, they never were.
    pub provisional_height: Option<u64>,
    /// Every block below `strict_height` was read with at least this strictness.
    pub strictness: u8,
    pub strict_height: u64,
}

impl Assurance {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    /// The lowest block that was never confirmed and has yet to be read again. It must not become final before then, or
    /// some consumers could not mend it.
    pub fn unconfirmed_height(&self) -> Option<u64> {
        self.provisional_height.filter(|_| self.recheck_height.is_some())
    }

    /// Takes note that the blocks from `height` on are in doubt, where those below `next_height` have been read.
    pub fn doubt(&mut self, height: u64, next_height: u64) {
        if height < next_height {
            self.recheck_height = Some(self.recheck_height.map_or(height, |lowest| lowest.min(height)));
        }
    }

    /// Forgets all that it says of the blocks from `next_height` on, which are undone.
    pub fn truncate(&mut self, next_height: u64) {
        self.recheck_height.take_if(|height| *height >= next_height);
        self.provisional_height.take_if(|height| *height >= next_height);
        self.strict_height = self.strict_height.min(next_height);
    }
}
