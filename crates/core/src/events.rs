//! Typed events, as handlers get them.

use crate::{Batch, Position, Tally, table::Reject};

/// An event that knows its place.
pub trait Located: Send + Sync + 'static {
    /// The event's place in chain order.
    fn position(&self) -> Position;
}

/// Typed events in chain order, and those that would not decode.
#[derive(Debug)]
pub struct Events<T> {
    /// The events.
    pub events: Vec<T>,
    /// The events that were kept raw.
    pub rejects: Vec<Reject>,
    /// About how much memory the events hold outside themselves.
    pub heap_bytes: usize,
}

impl<T> Default for Events<T> {
    fn default() -> Self {
        Self { events: Vec::new(), rejects: Vec::new(), heap_bytes: 0 }
    }
}

impl<T: Located> Events<T> {
    /// The events in the runs that must be undone separately: first all that lie before `floor_height`,
    /// which never will be, and then each later block's, with its height.
    pub fn undo_units(&self, floor_height: u64) -> impl Iterator<Item = (Option<u64>, &[T])> {
        let unit = move |event: &T| Some(event.position().height).filter(|&height| height >= floor_height);
        self.events.chunk_by(move |a, b| unit(a) == unit(b)).map(move |run| (unit(&run[0]), run))
    }
}

impl<T: Located> Batch for Events<T> {
    fn tally(&self, height: u64) -> Tally {
        let events = &self.events[..self.events.partition_point(|event| event.position().height <= height)];
        let tally = Tally { last: events.last().map(T::position), events: events.len() as u64, rejects: 0 };
        tally.plus(Reject::tally(&self.rejects, height))
    }

    fn size_bytes(&self) -> usize {
        size_of_val(self.events.as_slice()) + self.heap_bytes + Reject::size_bytes(&self.rejects)
    }

    fn append(&mut self, later: Self) {
        self.events.extend(later.events);
        self.rejects.extend(later.rejects);
        self.heap_bytes += later.heap_bytes;
    }
}
