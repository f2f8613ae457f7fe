//! A filter, with what has been learned of how best to ask for it.

use super::{
    limits::Window,
    query::{Grouping, LogQuery},
};
use crate::LogFilter;
use parking_lot::Mutex;
use std::{collections::BTreeSet, sync::Arc};
use tokio::time::Instant;

pub(super) struct Selection {
    pub filter: LogFilter,
    /// How many contracts it names.
    pub addresses: usize,
    pub habits: Mutex<Habits>,
    queries: Mutex<Option<Queries>>,
}

/// The queries that cover a filter, after the number of addresses in a call and the grouping that they were made for.
type Queries = ((usize, Grouping), Arc<[LogQuery]>);

/// What one read of a filter leaves for the next.
#[derive(Clone, Copy, Default)]
pub(super) struct Habits {
    pub window: Window,
    /// The most blocks that a page should cover, where each block with logs takes a call of its own.
    pub most_page_blocks: Option<u64>,
    pub grouping: Grouping,
    /// Whether the last page was large.
    pub is_heavy: bool,
    /// Whether to stop asking for its contracts' other events: its own form of question has been seen to work, or
    /// they are too many.
    pub skips_wide_question: bool,
    pub pages_read: u64,
    /// When a reader of it last failed.
    pub failed_at: Option<Instant>,
}

impl Selection {
    pub fn new(filter: LogFilter) -> Self {
        let addresses = BTreeSet::from_iter(filter.0.iter().flat_map(|selector| &selector.addresses)).len();
        Self { filter, addresses, habits: Mutex::default(), queries: Mutex::default() }
    }

    /// All that any of `parts` selects, asked for as warily as the wariest of them is.
    pub fn union(parts: &[Arc<Self>]) -> Self {
        let mut selectors = Vec::new();
        for selector in parts.iter().flat_map(|part| &part.filter.0) {
            if !selectors.contains(selector) {
                selectors.push(selector.clone());
            }
        }
        let union = Self::new(LogFilter(selectors));
        // One that has read nothing yet has only a guess.
        let habits = parts.iter().map(|part| *part.habits.lock());
        let wariest = habits.min_by_key(|habits| (habits.pages_read == 0, habits.window.blocks));
        *union.habits.lock() = Habits { skips_wide_question: false, ..wariest.unwrap_or_default() };
        union
    }

    pub fn queries(&self, addresses_per_call: usize, grouping: Grouping) -> Arc<[LogQuery]> {
        let key = (addresses_per_call.min(self.addresses).max(1), grouping);
        let mut kept = self.queries.lock();
        kept.take_if(|(made_for, _)| *made_for != key);
        kept.get_or_insert_with(|| (key, LogQuery::covering(&self.filter, key.0, grouping).into())).1.clone()
    }
}
