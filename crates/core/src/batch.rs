//! What a page carries.

use crate::Position;
use serde::{Deserialize, Serialize};

/// The events of a page, in whatever form suits its sink.
pub trait Batch: Default + Send + Sync + 'static {
    /// Counts the events at or below `height`.
    fn tally(&self, height: u64) -> Tally;

    /// About how much memory the batch holds. Queues are bounded by this.
    fn size_bytes(&self) -> usize;

    /// Adds the events of later blocks.
    fn append(&mut self, later: Self);

    /// The time of its newest block, in seconds since 1970, if it keeps that.
    fn newest_time(&self) -> Option<u64> {
        None
    }
}

/// A count of events, and the place of the last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    /// The last event, a rejected one included.
    pub last: Option<Position>,
    /// Events that were delivered.
    pub events: u64,
    /// Events that were kept raw because they would not decode.
    pub rejects: u64,
}

impl Tally {
    /// The tally of both sets of events.
    pub fn plus(self, other: Self) -> Self {
        Self {
            last: self.last.max(other.last),
            events: self.events + other.events,
            rejects: self.rejects + other.rejects,
        }
    }
}
