//! Planning reads, so that readers of the same blocks share them.
//!
//! Each reader has a queue of reads that lie ahead of its cursor. The first to find a gap in its queue starts a read
//! for all who have the same gap, with the union of their filters. In a backfill, a reader waits for those that are
//! not far behind it, so that they go on as one.

use super::{fault::Fault, fetch::page_blocks, head::View, node::Node, page::Fetched, selection::Selection};
use counterfoil_core::Span;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, OnceLock},
    time::Duration,
};
use tokio::{sync::watch, time::Instant};

/// Reads in flight for one reader: of large pages, of small ones, and of new blocks.
const READS_IN_FLIGHT: (usize, usize, usize) = (4, 8, 16);
/// A reader that has not asked for a page for this long, or that failed within the second time, is not waited for.
const READER_PATIENCE: (Duration, Duration) = (Duration::from_secs(5), Duration::from_secs(30));
/// At the start, a backfill waits for the chain's other pipelines for this long after the last came, and at most
/// for the second time.
const START_PATIENCE: (Duration, Duration) = (Duration::from_millis(400), Duration::from_secs(5));
/// Final blocks fewer than this are not worth a read apart from the unfinalized ones after them.
const LEAST_FINAL_BLOCKS: u64 = 16;

pub(super) type Fetching = Shared<BoxFuture<'static, Result<Arc<Fetched>, Fault>>>;

/// One read, which is given up when its last reader lets go of it.
#[derive(Clone)]
pub(super) struct Read {
    pub first: u64,
    pub last: u64,
    /// Where it really ends, once it is done.
    pub end: Arc<OnceLock<u64>>,
    pub selection: Arc<Selection>,
    pub fetching: Fetching,
}

impl Read {
    fn reach(&self) -> u64 {
        self.end.get().copied().unwrap_or(self.last)
    }
}

/// What a new read is to cover, and for whom.
pub(super) struct Order {
    pub first: u64,
    pub last: u64,
    pub selection: Arc<Selection>,
    pub is_second: bool,
    /// Whether any of its readers takes confirmed blocks only, as final ones are.
    pub is_confirmed_only: bool,
}

pub(super) struct Member {
    selection: Arc<Selection>,
    span: Span,
    /// Whether it is a second reading, which is stricter.
    is_second: bool,
    /// By their first heights.
    queue: VecDeque<Read>,
    /// When it last had a page; `None` while it is asking for one.
    idle_since: Option<Instant>,
}

/// The first stretch after a reader's cursor that no read covers.
#[derive(Clone, Copy)]
struct Gap {
    first: u64,
    end_exclusive: u64,
    /// How many reads come before it.
    place: usize,
}

impl Member {
    fn gap(&self, view: &View) -> Gap {
        let mut first = self.span.after.next_height;
        let limit = self.span.limit_exclusive(&view.head());
        for (place, read) in self.queue.iter().enumerate() {
            if read.first > first {
                return Gap { first, end_exclusive: read.first.min(limit), place };
            }
            first = first.max(read.reach() + 1);
        }
        Gap { first, end_exclusive: limit, place: self.queue.len() }
    }

    fn is_worth_waiting_for(&self) -> bool {
        self.idle_since.is_none_or(|since| since.elapsed() < READER_PATIENCE.0)
            && self.selection.habits.lock().failed_at.is_none_or(|at| at.elapsed() > READER_PATIENCE.1)
    }
}

/// The readers of one chain.
#[derive(Default)]
pub(super) struct Readers {
    state: Mutex<State>,
    /// Told whenever a reader comes, goes, or gets a read.
    changes: watch::Sender<()>,
}

#[derive(Default)]
struct State {
    members: BTreeMap<u64, Member>,
    joined: u64,
    /// How many sources had been made when the chain was first used, and when that was.
    expected: Option<(usize, Instant)>,
    joined_at: Option<Instant>,
    /// The last few unions, with their parts.
    unions: VecDeque<(Vec<Arc<Selection>>, Arc<Selection>)>,
}

impl Readers {
    /// Hears that the chain is in use, and has this many sources.
    pub fn expect(&self, sources: usize) {
        self.state.lock().expected.get_or_insert((sources, Instant::now()));
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Returns the new reader's id.
    pub fn join(&self, selection: Arc<Selection>, span: Span, is_second: bool) -> u64 {
        let mut state = self.state.lock();
        state.joined += 1;
        state.joined_at = Some(Instant::now());
        let id = state.joined;
        state
            .members
            .insert(id, Member { selection, span, is_second, queue: VecDeque::new(), idle_since: None });
        self.changes.send_replace(());
        id
    }

    pub fn leave(&self, id: u64) {
        let member = self.state.lock().members.remove(&id);
        drop(member);
        self.changes.send_replace(());
    }

    /// Hears that a reader has had a page, after which `span` is left.
    pub fn pass(&self, id: u64, span: Span) {
        if let Some(member) = self.state.lock().members.get_mut(&id) {
            member.span = span;
            member.idle_since = Some(Instant::now());
        }
    }

    pub fn has_reads(&self, id: u64) -> bool {
        self.state.lock().members.get(&id).is_some_and(|member| {
            member.queue.iter().any(|read| read.reach() >= member.span.after.next_height)
        })
    }

    /// Fills a reader's queue with reads that `start` makes, and returns the one that goes on from its cursor. There
    /// is none if it has caught up, or is waiting for others.
    pub fn plan(&self, id: u64, node: &Node, view: &View, start: impl Fn(Order) -> Read) -> Option<Read> {
        let mut state = self.state.lock();
        let member = state.members.get_mut(&id)?;
        let cursor = member.span.after.next_height;
        member.idle_since = None;
        member.queue.retain(|read| read.reach() >= cursor);
        while let Some((order, ids)) = state.next_order(id, node, view) {
            let read = start(order);
            for id in ids {
                let queue = &mut state.members.get_mut(&id).expect("it was just found").queue;
                queue.insert(queue.partition_point(|other| other.first <= read.first), read.clone());
                // Reads that an early end has left far ahead are not kept without bound.
                queue.truncate(2 * READS_IN_FLIGHT.2);
            }
            self.changes.send_replace(());
        }
        state.members[&id].queue.front().filter(|read| read.first <= cursor).cloned()
    }
}

impl State {
    /// The next read that the reader `id` needs, if it may start one, and all who will share it.
    fn next_order(&mut self, id: u64, node: &Node, view: &View) -> Option<(Order, Vec<u64>)> {
        let member = &self.members[&id];
        let gap = member.gap(view);
        let habits = *member.selection.habits.lock();
        let most_in_flight = match habits.pages_read {
            _ if gap.first >= view.first_live_height.max(view.first_doubtful_height) && view.links => {
                READS_IN_FLIGHT.2
            }
            // The first pages go alone, because their size is a guess.
            pages @ 0..2 => 1 + 2 * pages as usize,
            _ if habits.is_heavy => READS_IN_FLIGHT.0,
            _ => READS_IN_FLIGHT.1,
        };
        if gap.first >= gap.end_exclusive || gap.place >= most_in_flight {
            return None;
        }
        let others = self
            .members
            .iter()
            .filter(|(other_id, other)| **other_id != id && other.is_second == member.is_second);
        let others = Vec::from_iter(others.map(|(id, other)| (*id, other, other.gap(view))));
        let is_backfill = view.is_final(gap.first + LEAST_FINAL_BLOCKS);
        let has_room = |gap: &Gap| gap.place < most_in_flight.max(READS_IN_FLIGHT.0) + 2;
        if is_backfill && gap.place == member.queue.len() {
            // Waiting must not take longer than reading the rest would.
            let is_awaited = |(_, other, its): &(u64, &Member, Gap)| {
                let is_behind =
                    its.first < gap.first && gap.first - its.first <= gap.end_exclusive - gap.first;
                let needs_these = other.span.limit_exclusive(&view.head()) > gap.first;
                needs_these
                    && (is_behind || (its.first == gap.first && !has_room(its)))
                    && other.is_worth_waiting_for()
            };
            if self.awaits_others_to_start() || others.iter().any(is_awaited) {
                return None;
            }
        }

        let mut limit = gap.end_exclusive;
        if let Some(finalized) = view.finalized.filter(|_| is_backfill) {
            limit = limit.min(finalized.height + 1);
        }
        let sharers = |last: u64| {
            let shares = |(_, _, its): &&(u64, &Member, Gap)| match view.is_final(last) {
                true => (gap.first..=last).contains(&its.first) && its.first < its.end_exclusive,
                false => its.first == gap.first && its.end_exclusive > last,
            };
            let sharing = others.iter().filter(shares).filter(|(.., its)| has_room(its));
            let mut ids = Vec::from_iter(sharing.map(|(id, ..)| *id).chain([id]));
            ids.sort_unstable();
            ids
        };
        let reach = |selection: &Selection| {
            let first = gap.first.max(node.headers.first_height.load(std::sync::atomic::Ordering::Relaxed));
            (first + page_blocks(node, selection)).min(limit) - 1
        };
        let is_second = member.is_second;
        let mut last = reach(&member.selection);
        let mut ids = sharers(last);
        let parts = |ids: &[u64]| Vec::from_iter(ids.iter().map(|id| self.members[id].selection.clone()));
        let mut selection = union(&mut self.unions, parts(&ids));
        // Together they may fill a page sooner, and then some begin beyond it.
        if reach(&selection) < last {
            last = reach(&selection);
            ids = sharers(last);
            selection = union(&mut self.unions, parts(&ids));
        }
        let mut spans = ids.iter().map(|id| self.members[id].span);
        let is_confirmed_only = spans.any(|span| span.finalized_only || span.confirmed_only);
        Some((Order { first: gap.first, last, selection, is_second, is_confirmed_only }, ids))
    }

    fn awaits_others_to_start(&self) -> bool {
        self.expected.is_some_and(|(sources, since)| {
            (self.joined as usize) < sources
                && since.elapsed() < START_PATIENCE.1
                && self.joined_at.is_some_and(|at| at.elapsed() < START_PATIENCE.0)
        })
    }
}

fn union(
    known: &mut VecDeque<(Vec<Arc<Selection>>, Arc<Selection>)>,
    mut parts: Vec<Arc<Selection>>,
) -> Arc<Selection> {
    if parts.len() == 1 {
        return parts.remove(0);
    }
    let is_same = |others: &[Arc<Selection>]| {
        others.len() == parts.len()
            && parts.iter().all(|part| others.iter().any(|other| Arc::ptr_eq(part, other)))
    };
    if let Some((_, union)) = known.iter().find(|(others, _)| is_same(others)) {
        return union.clone();
    }
    let union = Arc::new(Selection::union(&parts));
    known.truncate(7);
    known.push_front((parts, union.clone()));
    union
}
