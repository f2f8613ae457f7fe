//! New blocks that were delivered after one asking, and are confirmed together by one range a little later.
//!
//! Until then they do not count as final, so that any consumer can undo them.

use super::{
    ask::Asker,
    cadence::Beat,
    credit::{Strictness, USUAL_LAG_BLOCKS},
    fault::{Fault, Kind},
    head::View,
    logs::Logs,
    node::Node,
    query::Hint,
    selection::Selection,
    wire::BlockHeader,
};
use counterfoil_core::{BlockRef, Head, Standing};
use parking_lot::Mutex;
use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    time::Duration,
};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

/// A steady chain's blocks are confirmed once in this many, or in this many poll intervals if that is longer.
const BLOCKS_PER_CONFIRMATION: u32 = 10;
const POLLS_PER_CONFIRMATION: u32 = 20;
/// With this many reads to confirm, no more are delivered unconfirmed.
const MOST_UNCONFIRMED: usize = 1024;

/// How blocks were asked about.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Basis {
    /// Each by its hash, unless its bloom ruled out any wanted log.
    Hash,
    /// As a range, with nothing to tie their headers together.
    Range,
}

/// One read that is yet to be confirmed.
#[derive(Clone)]
pub(super) struct Unconfirmed {
    selection: Arc<Selection>,
    basis: Basis,
    first_height: u64,
    /// The block before the first, if its header names one.
    anchor: Option<BlockRef>,
    end: BlockRef,
    /// The wanted logs that each block had.
    counts: BTreeMap<u64, (BlockRef, usize)>,
    read_at: Instant,
}

fn counts(selection: &Selection, logs: &Logs) -> BTreeMap<u64, (BlockRef, usize)> {
    let wanted = logs.blocks.values().filter_map(|block| block.select(|log| selection.filter.matches(log)));
    wanted.map(|block| (block.id().height, (block.id(), block.count()))).collect()
}

impl Unconfirmed {
    pub fn new(
        selection: Arc<Selection>,
        basis: Basis,
        first: &BlockHeader,
        end: &BlockHeader,
        logs: &Logs,
    ) -> Self {
        let anchor = first
            .parent_hash
            .zip(first.height.checked_sub(1))
            .map(|(hash, height)| BlockRef { height, hash });
        let counts = counts(&selection, logs);
        Self {
            selection,
            basis,
            first_height: first.height,
            anchor,
            end: end.id(),
            counts,
            read_at: Instant::now(),
        }
    }
}

/// A chain's unconfirmed reads, oldest first.
#[derive(Default)]
pub(super) struct Provisional {
    reads: Mutex<Vec<Arc<Unconfirmed>>>,
    /// The finalized blocks that have been seen, ascending, from the newest that lies below those reads.
    finals: Mutex<Vec<BlockRef>>,
    /// The confirmation under way, and when it began.
    confirming: Mutex<Option<(AbortOnDropHandle<()>, Instant)>>,
}

impl Provisional {
    pub fn add(&self, read: Unconfirmed) {
        self.reads.lock().push(Arc::new(read));
    }

    pub fn has_room(&self) -> bool {
        self.reads.lock().len() < MOST_UNCONFIRMED
    }

    pub fn lowest_height(&self) -> Option<u64> {
        self.reads.lock().iter().map(|read| read.first_height).min()
    }

    /// `head`, with no unconfirmed block called final.
    pub fn cap(&self, head: Head) -> Head {
        let lowest = self.lowest_height();
        let mut finals = self.finals.lock();
        let Some(own) = head.finalized else { return head };
        match finals.binary_search_by_key(&own.height, |block| block.height) {
            Ok(place) => finals[place] = own,
            Err(place) => finals.insert(place, own),
        }
        let confirmed = finals.iter().rposition(|block| {
            block.height <= own.height && lowest.is_none_or(|lowest| block.height < lowest)
        });
        finals.drain(..confirmed.unwrap_or(0));
        finals.truncate(MOST_UNCONFIRMED);
        Head { finalized: confirmed.and(finals.first().copied()), ..head }
    }

    /// Confirms the older reads if that is due, beside the work.
    pub fn keep_up(self: &Arc<Self>, node: &Arc<Node>, view: &View) {
        let Some(oldest) = self.reads.lock().first().cloned() else { return };
        let shortest = (node.options.poll_interval * POLLS_PER_CONFIRMATION).min(Duration::from_secs(10));
        // A read is left to age, so that a backend which was late for it has caught up.
        let (interval, least_age) = match node.tip.beat() {
            Beat::Irregular if view.is_final(oldest.first_height) => (Duration::ZERO, Duration::ZERO),
            Beat::Irregular => (shortest / 4, Duration::ZERO),
            Beat::Regular(period) => (
                (period * BLOCKS_PER_CONFIRMATION).min(node.options.poll_interval * 240).max(shortest),
                shortest / 10,
            ),
            Beat::Fast(_) => (shortest * 3 / 2, shortest / 2),
        };
        let mut confirming = self.confirming.lock();
        let is_free =
            confirming.as_ref().is_none_or(|(task, at)| task.is_finished() && at.elapsed() >= shortest / 10);
        if is_free && oldest.read_at.elapsed() >= interval {
            let task = tokio::spawn(confirm_all(Arc::downgrade(self), node.clone(), *view, least_age));
            *confirming = Some((AbortOnDropHandle::new(task), Instant::now()));
        }
    }

    /// The oldest read and those that go on from it, as far as they are `least_age` old.
    fn next_run(&self, least_age: Duration) -> Vec<Arc<Unconfirmed>> {
        let mut run = Vec::<Arc<Unconfirmed>>::new();
        for read in self.reads.lock().iter().take_while(|read| read.read_at.elapsed() >= least_age) {
            let goes_on = |last: &Arc<Unconfirmed>| {
                Arc::ptr_eq(&last.selection, &read.selection) && read.first_height == last.end.height + 1
            };
            if run.last().is_none_or(goes_on) {
                run.push(read.clone());
            }
        }
        run
    }
}

async fn confirm_all(provisional: Weak<Provisional>, node: Arc<Node>, view: View, least_age: Duration) {
    let began_at = Instant::now();
    let next_run = || {
        Some(provisional.upgrade()?.next_run(least_age + began_at.elapsed())).filter(|run| !run.is_empty())
    };
    while let Some(run) = next_run() {
        // After a failure they are tried again at the next turn. Readers meet the same outage, and report it.
        let Ok(()) = confirm(&run, &node, &view).await else { return };
        if let Some(provisional) = provisional.upgrade() {
            provisional.reads.lock().retain(|read| !run.iter().any(|done| Arc::ptr_eq(done, read)));
        }
    }
}

/// Asks about consecutive reads again, and raises a doubt if they lacked anything.
async fn confirm(run: &[Arc<Unconfirmed>], node: &Node, view: &View) -> Result<(), Fault> {
    let selection = &run[0].selection;
    let first = run[0].first_height;
    // Any above the tip have been orphaned.
    let last = run[run.len() - 1].end.height.min(view.tip.height);
    let mut habits = *selection.habits.lock();
    let queries = selection.queries(node.client.limits.lock().addresses.believed() as usize, habits.grouping);
    let mut logs = Logs::default();
    for query in queries.iter() {
        let strictness = node.strictness();
        let mut asker = Asker {
            node,
            query,
            view,
            strictness,
            habits: &mut habits,
            checks_caps: true,
            maybe_cut: None,
            answer_ends: BTreeMap::new(),
        };
        let mut next = first;
        while next <= last {
            let account = asker.ask_in_other_words(next, last).await?;
            next = account.heights.end() + 1;
            logs.merge(account.logs).map_err(|_| Fault::forked())?;
        }
    }
    let found = counts(selection, &logs);
    let is_canonical = async |block| Ok::<_, Fault>(node.standing(view, block).await? == Standing::Canonical);
    let doubt = |height: u64, what: &str| node.doubts.raise(Some(height), node.client.describe(what));

    // With no links, a backend on a lost branch may have hidden a fork.
    let unlinked = run.iter().find(|read| read.basis == Basis::Range);
    if let Some(anchor) = unlinked.and_then(|read| read.anchor)
        && !is_canonical(anchor).await?
    {
        node.expect_lag(USUAL_LAG_BLOCKS);
        let unfinalized = view.finalized.map_or(0, |block| block.height + 1);
        doubt(unfinalized.min(anchor.height), &format!("has replaced block {}", anchor.height));
        return Ok(());
    }
    for read in run {
        let heights = read.first_height..=read.end.height;
        let is_more = |(height, (block, count)): &(&u64, &(BlockRef, usize))| {
            read.counts.get(height).is_none_or(|(had, had_count)| had != block || had_count < count)
        };
        let Some((&height, (block, _))) = found.range(heights).find(is_more) else {
            // An answer that lacks what was delivered is short itself, and confirms nothing.
            let is_lacking = read.counts.iter().any(|(height, had)| found.get(height) != Some(had));
            if is_lacking && is_canonical(read.end).await? {
                return Err(node.fault(Kind::Broken, "left out logs that it had given"));
            }
            continue;
        };
        let what = format!("left out logs of block {height}");
        if read.basis == Basis::Range {
            node.expect_lag(USUAL_LAG_BLOCKS);
            doubt(read.first_height, &what);
            return Ok(());
        }
        // If either account is of a block that has been orphaned, a fork explains the difference.
        if is_canonical(*block).await? && is_canonical(read.end).await? {
            let header = node.header_in(view, height).await?;
            if queries.iter().all(|query| query.hint(&header) == Hint::None) {
                node.credit.lock().has_short_blooms = true;
                doubt(height, &format!("has a bloom that lacks logs of block {height}"));
            } else {
                node.catch(Strictness::Repeated, &what);
                doubt(height, &what);
            }
            return Ok(());
        }
    }
    Ok(())
}
