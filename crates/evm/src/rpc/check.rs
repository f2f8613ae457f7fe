//! The logs of a range of blocks, believed only as far as they are borne out.
//!
//! A block's logs are believed at once if the same answer has logs before and after them, since then no cut has
//! touched them. All else, which is silence and the ends of an answer, is asked about again in other words.

use super::{
    ask::{Account, Asker},
    client::units_of,
    credit::Strictness,
    fault::{Fault, Kind},
    logs::{BlockLogs, Logs},
    query::LogQuery,
};
use counterfoil_core::{Batch, BlockRef};
use std::{collections::BTreeSet, ops::RangeInclusive, sync::atomic::Ordering::Relaxed};

/// A page ends early once its records reach this size.
pub(super) const PAGE_BYTES: usize = 4 << 20;
/// A page's first asking takes at most this many calls. Its headers are then a small part of its cost, even where a
/// call covers ten blocks.
const CALLS_PER_PAGE: u64 = 16;
/// Under a meter, a page has no more calls than go through in this many seconds, so that pages keep coming.
const PAGE_SECONDS: f64 = 1.5;
/// Rather than fetch more than this of believed logs again, a second asking takes another call.
const MOST_BYTES_ASKED_AGAIN: usize = 256 << 10;

/// A filter's first pages are asked about once more, since a short history gives few chances to catch a lie.
const PAGES_ON_TRIAL: u64 = 2;
/// For answers near the tip that differ as a fork, or a backend that is a moment late, would have them.
const ASKINGS_IN_A_DISPUTE: u32 = 6;

/// A call of `eth_getLogs`.
type Call<'a> = (&'a LogQuery, RangeInclusive<u64>);

/// The logs of one query in some blocks.
#[derive(Default)]
pub(super) struct Found {
    pub logs: Logs,
    /// The last height that it covers.
    pub end: u64,
    /// The last block of each answer that it has logs from. If that is on the chain, so is all that the backend sent.
    pub witnesses: Vec<BlockRef>,
    /// Whether any two answers differed.
    pub was_disputed: bool,
    /// The blocks whose logs are believed without asking again.
    believed: BTreeSet<u64>,
    /// Those that two answers gave alike.
    agreed: BTreeSet<u64>,
    /// The blocks that each call of the first asking covers, and those that it named.
    calls: Vec<(RangeInclusive<u64>, RangeInclusive<u64>)>,
    widest_call_blocks: u64,
}

/// How many calls a page's first asking may take.
pub(super) fn calls_per_page(node: &super::node::Node) -> u64 {
    ((node.client.pace.calls_per_s(units_of("eth_getLogs")) * PAGE_SECONDS) as u64).clamp(4, CALLS_PER_PAGE)
}

impl Asker<'_> {
    /// The logs from `first` towards `last`, from one asking. If it `may_end_early`, it does once it has a page's worth.
    pub async fn ask_once(
        &mut self,
        first: u64,
        last: u64,
        may_end_early: bool,
        margins: bool,
    ) -> Result<Found, Fault> {
        let mut found = Found::default();
        let mut next = first;
        let most_calls = 2 * calls_per_page(self.node);
        while next <= last
            && !(may_end_early
                && (found.calls.len() as u64 == most_calls || found.logs.size_bytes() >= PAGE_BYTES))
        {
            let account = match self.ask(self.query, next, last, margins).await {
                // What has come is kept. If the fault lasts, the next page meets it.
                Err(fault) if may_end_early && next > first && is_passing(&fault) => break,
                account => account?,
            };
            self.learn_window(&account);
            next = account.heights.end() + 1;
            found.calls.push((account.heights.clone(), account.asked.clone()));
            found.widest_call_blocks = found.widest_call_blocks.max(account.size.blocks);
            found
                .believed
                .extend(account.logs.blocks.keys().filter(|height| account.inner_heights.contains(height)));
            found.witnesses.extend(account.logs.blocks.values().next_back().map(|block| block.id()));
            found.logs.blocks.extend(account.logs.blocks);
        }
        found.end = next - 1;
        Ok(found)
    }

    fn learn_window(&mut self, account: &Account) {
        let mut credit = self.node.credit.lock();
        self.habits.window.answered(&account.size, credit.longest_logs, credit.caps.first().copied());
        self.habits.window.is_dense = account.logs.blocks.len() == account.heights.clone().count();
        if let Some((head, _)) = account.logs.extent() {
            credit.count_answer(false);
            self.node.held_from.fetch_min(head, Relaxed);
        }
    }

    /// The same, asked as often as it takes to believe it.
    pub async fn ask_and_check(
        &mut self,
        first: u64,
        last: u64,
        may_end_early: bool,
    ) -> Result<Found, Fault> {
        let mut found = self.ask_once(first, last, may_end_early, true).await?;
        let mut asking = 1;
        while asking < self.askings_of(&found) {
            // A caught endpoint is asked about everything once more.
            let is_about_all = asking == 1 && self.strictness > Strictness::Usual;
            let stretches =
                if is_about_all { vec![first..=found.end] } else { found.unbelieved_stretches(first) };
            match self.ask_again(&mut found, stretches, asking).await {
                // What has been checked is kept, unless it has yet to be asked about more.
                Err((height, fault)) if may_end_early && height > first && is_passing(&fault) => {
                    found.end = height - 1;
                    found.logs.retain_heights(&(first..=found.end));
                    found.witnesses.retain(|block| block.height < height);
                    found.witnesses.extend(found.logs.blocks.values().next_back().map(|block| block.id()));
                }
                outcome => outcome.map_err(|(_, fault)| fault)?,
            }
            asking += 1;
        }
        Ok(found)
    }

    fn askings_of(&self, found: &Found) -> u32 {
        match self.strictness {
            Strictness::Usual if found.was_disputed => ASKINGS_IN_A_DISPUTE,
            Strictness::Usual if self.habits.pages_read < PAGES_ON_TRIAL => self.askings() + 1,
            _ => self.askings(),
        }
    }

    pub fn askings(&self) -> u32 {
        match self.strictness {
            Strictness::Usual => 2,
            Strictness::Repeated | Strictness::Plain => self.node.credit.lock().askings(),
            Strictness::Receipts => 1,
        }
    }

    /// Compares `found` with new answers about `stretches`. Fails with the height that it got to.
    async fn ask_again(
        &mut self,
        found: &mut Found,
        stretches: Vec<RangeInclusive<u64>>,
        asking: u32,
    ) -> Result<(), (u64, Fault)> {
        // The calls begin at other blocks than before, or a fault that goes by the question would be repeated.
        let mut shift = Some((found.widest_call_blocks / 2 / u64::from(asking).min(3)).max(1));
        for stretch in stretches {
            let mut next = *stretch.start();
            while let Some(from) = (next..=*stretch.end()).find(|height| {
                asking == 1 && self.strictness > Strictness::Usual || !found.believed.contains(height)
            }) {
                let blocks = stretch.end() - from + 1;
                let is_like_first_asking = blocks > found.widest_call_blocks * 3 / 4;
                let last = shift
                    .take_if(|_| is_like_first_asking)
                    .map_or(*stretch.end(), |shift| (from + shift - 1).min(*stretch.end()));
                let was_wide = !self.habits.skips_wide_question;
                let account = self.ask_in_other_words(from, last).await.map_err(|fault| (from, fault))?;
                next = account.heights.end() + 1;
                self.compare(found, account, was_wide).await.map_err(|fault| (from, fault))?;
            }
        }
        Ok(())
    }

    /// Some nodes find nothing for a list of topics. Until this one has, the contracts' every log is asked for.
    pub async fn ask_in_other_words(&mut self, first: u64, last: u64) -> Result<Account, Fault> {
        let Some(wide) = self.query.without_topics().filter(|_| !self.habits.skips_wide_question) else {
            return self.ask(self.query, first, last, false).await;
        };
        let window = self.habits.window;
        self.maybe_cut = None;
        let account = self.ask(&wide, first, last, false).await;
        self.maybe_cut = None;
        let is_heavy = account.as_ref().is_ok_and(|account| account.size.bytes > PAGE_BYTES / 4);
        self.habits.skips_wide_question |= is_heavy || self.habits.window.blocks < window.blocks;
        self.habits.window = window;
        let mut account = account?;
        let selector = &self.query.selector;
        let blocks = std::mem::take(&mut account.logs.blocks).into_iter();
        account.logs.blocks = blocks
            .filter_map(|(height, block)| Some((height, block.select(|log| selector.matches(log))?)))
            .collect();
        Ok(account)
    }

    /// Keeps the longer account of each block, and holds any difference against the node.
    async fn compare(
        &mut self,
        found: &mut Found,
        mut account: Account,
        was_wide: bool,
    ) -> Result<(), Fault> {
        let had = found.logs.blocks.range(account.heights.clone()).map(|(height, _)| *height);
        let heights = BTreeSet::from_iter(had.chain(account.logs.blocks.keys().copied()));
        let witness = account.logs.blocks.values().next_back().map(|block| block.id());
        let mut first_difference = None;
        // Up to this block the two answers are of one branch, which both their backends had.
        let mut last_shared = None;
        for height in &heights {
            let new = account.logs.blocks.remove(height);
            let counts =
                [found.logs.blocks.get(height), new.as_ref()].map(|logs| logs.map_or(0, BlockLogs::count));
            last_shared = (!counts.contains(&0)).then_some(*height).or(last_shared);
            match (found.logs.blocks.get(height), new) {
                (Some(old), Some(new)) if old.id() != new.id() => {
                    self.node.saw_backend_at(*height);
                    return Err(Fault::forked());
                }
                (Some(old), Some(new)) if old.block().has_records_of(&new.block()) => {
                    // The wide question agrees with the query's own, which therefore works.
                    self.habits.skips_wide_question = true;
                    found.agreed.insert(*height);
                    continue;
                }
                (old, Some(new)) if old.is_none_or(|old| old.count() < new.count()) => {
                    found.logs.blocks.insert(*height, new);
                    found.agreed.remove(height);
                    found.witnesses.extend(witness);
                }
                _ => {}
            }
            first_difference.get_or_insert((*height, counts));
            found.was_disputed = true;
        }
        let is_a_lie = |height: u64| Some(height) <= last_shared || !self.is_near_tip(height);
        let Some((height, [had, has])) = first_difference.filter(|(height, _)| is_a_lie(*height)) else {
            if !heights.is_empty() {
                self.node.credit.lock().count_answer(false);
            }
            return Ok(());
        };
        let first_call = found.calls.iter().find(|(heights, _)| heights.contains(&height));
        let first_asked = first_call.map_or(account.asked.clone(), |(_, asked)| asked.clone());
        let wide = self.query.without_topics().filter(|_| was_wide);
        let mut calls = [(self.query, first_asked), (wide.as_ref().unwrap_or(self.query), account.asked)];
        if has < had {
            calls.reverse();
        }
        if self.is_always_short(&calls[0], &calls[1], height, had.max(has)).await? {
            return Err(self.escalate(Strictness::Repeated, height));
        }
        self.was_short(height)
    }

    /// Whether the `short` call never gives the `count` logs of the block at `height`, while the `whole` one does. Asking
    /// again is then no use.
    async fn is_always_short(
        &self,
        short: &Call<'_>,
        whole: &Call<'_>,
        height: u64,
        count: usize,
    ) -> Result<bool, Fault> {
        let askings = self.node.credit.lock().askings();
        for asking in 0..askings {
            // If both fail now, it is a spell that will pass.
            if asking == askings / 2 && self.count_again(whole.0, &whole.1, height).await? < count {
                return Ok(false);
            }
            if self.count_again(short.0, &short.1, height).await? >= count {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Hears that one of two answers about the block at `height` was short.
    pub fn was_short(&self, height: u64) -> Result<(), Fault> {
        self.node.credit.lock().count_answer(true);
        let what = format!("left out logs of block {height}");
        if self.node.strictness() == Strictness::Usual {
            return Err(self.node.catch(Strictness::Repeated, &what));
        }
        if self.node.credit.lock().is_mostly_short() {
            return Err(self.was_short_every_time(height));
        }
        Ok(())
    }

    /// Hears that the block at `height` has logs which every asking left out.
    pub fn was_short_every_time(&self, height: u64) -> Fault {
        self.escalate(Strictness::Usual, height)
    }

    /// Has the node checked more strictly than now, and than `failed`.
    fn escalate(&self, failed: Strictness, height: u64) -> Fault {
        let strictness = match self.strictness.max(failed) {
            Strictness::Usual => Strictness::Repeated,
            Strictness::Repeated if !self.query.is_plain() => Strictness::Plain,
            _ => Strictness::Receipts,
        };
        self.node.catch(strictness, &format!("left out logs of block {height} each time that it was asked"))
    }
}

impl Found {
    /// The blocks whose logs rest on the end of one answer, which the others did not bear out.
    pub fn disputed_heights(&self) -> Vec<u64> {
        let is_alone = |height: &u64| !self.believed.contains(height) && !self.agreed.contains(height);
        self.logs.blocks.keys().copied().filter(|height| self.was_disputed && is_alone(height)).collect()
    }

    /// Ranges that cover the blocks from `first` on which are not believed yet, and few bytes of those that are.
    fn unbelieved_stretches(&self, first: u64) -> Vec<RangeInclusive<u64>> {
        let mut stretches = Vec::<RangeInclusive<u64>>::new();
        let mut next = first;
        let mut bytes_between = 0;
        for believed in self.believed.range(..=self.end).copied().chain([self.end + 1]) {
            if next < believed {
                let joined = stretches.pop_if(|_| bytes_between <= MOST_BYTES_ASKED_AGAIN);
                stretches.push(joined.map_or(next, |joined| *joined.start())..=believed - 1);
                bytes_between = 0;
            }
            bytes_between += self.logs.blocks.get(&believed).map_or(0, |block| block.records.size_bytes());
            next = believed + 1;
        }
        stretches
    }
}

fn is_passing(fault: &Fault) -> bool {
    matches!(fault.kind, Kind::Broken | Kind::TimedOut | Kind::SlowDown(_) | Kind::UnknownBlock)
}
