//! Waking only the readers that new blocks may have a match for, so that thousands of others cost nothing.

use crate::{Snapshot, store::tail::PLACE_BITS};
use counterfoil_core::Plan;
use futures::future::select_all;
use std::sync::Arc;
use tokio::sync::Notify;

/// Terms share bells. A block of Ethereum's rings about one in twenty.
const BELLS: usize = 1 << 14;
/// A reader that would listen for more terms than this is woken by every change.
const MOST_TERMS_HEARD: usize = 32;
/// A change that adds more records than this wakes everyone.
const MOST_RECORDS_RUNG: u64 = 32_768;

pub(crate) struct Bells {
    by_term: Box<[Notify]>,
    /// For a change that may matter to any reader, such as a fork.
    for_all: Notify,
}

impl Bells {
    pub fn new() -> Self {
        Self { by_term: (0..BELLS).map(|_| Notify::new()).collect(), for_all: Notify::new() }
    }

    fn of(&self, key: u64) -> &Notify {
        &self.by_term[key as usize % BELLS]
    }

    /// Ends at the first change after this call that may bring a match of `plan`, or undo a block. `None` if the plan
    /// is too broad to tell.
    pub fn listen(&self, plan: &Plan) -> Option<impl Future + use<'_>> {
        let mut bells = vec![&self.for_all];
        for groups in plan {
            // A match has a term of every group, so any one group will do.
            let terms = groups.first().filter(|terms| bells.len() + terms.len() <= MOST_TERMS_HEARD)?;
            bells.extend(terms.iter().map(|term| self.of(term.key())));
        }
        Some(select_all(bells.into_iter().map(|bell| Box::pin(bell.notified()))))
    }

    /// Tells that `now` has been published in place of `before`.
    pub fn ring(&self, before: Option<&Snapshot>, now: &Snapshot) {
        let only_grew =
            |before: &&Snapshot| Arc::ptr_eq(&before.forks, &now.forks) && before.network == now.network;
        let first_new = before.filter(only_grew).map(Snapshot::record_count);
        let is_in_tail =
            |first: &u64| *first >= now.sealed_count() && now.record_count() <= first + MOST_RECORDS_RUNG;
        let Some(first_new) = first_new.filter(is_in_tail) else { return self.for_all.notify_waiters() };
        for chunk in now.tail.iter().filter(|chunk| chunk.extent.ordinals.end > first_new) {
            let is_new =
                |posting: &&u64| chunk.extent.ordinals.start + *posting % (1 << PLACE_BITS) >= first_new;
            chunk
                .postings
                .iter()
                .filter(is_new)
                .for_each(|posting| self.of(posting >> PLACE_BITS).notify_waiters());
        }
    }
}
