//! One page of logs, all from one branch: by ranges, or at the tip, block by block.

use super::{
    ask::Asker,
    cadence::Beat,
    check::{Found, PAGE_BYTES, calls_per_page},
    credit::Strictness,
    fault::{Fault, Kind},
    head::View,
    limits::Refusal,
    logs::Logs,
    node::Node,
    page::Fetched,
    provisional::{Basis, Unconfirmed},
    query::{Grouping, Hint, LogQuery},
    selection::{Habits, Selection},
    wire::BlockHeader,
};
use futures::future::try_join_all;
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, atomic::Ordering::Relaxed},
};
use tokio::time::Instant;

/// Up to this many new blocks are each asked for by hash. More cost less as a range.
const MOST_BLOCKS_BY_HASH: u64 = 4;
/// Unfinalized blocks this near the tip are all kept, with or without logs, so that a fork of any is found exactly.
const KEPT_BLOCKS: u64 = 256;
/// Where blocks take calls of their own, a page has about this many, or under a meter, this many seconds' worth.
const HEADERS_PER_PAGE: (f64, f64) = (1000.0, 4.0);
/// After the first few, one page in this many has a sample of its silence audited.
const PAGES_PER_SAMPLE: u64 = 8;
/// A silence this long may be a gap in the node's index of logs.
const LONG_SILENCE_BLOCKS: u64 = 256;

/// One read of some blocks for one selection.
pub(super) struct Fetcher {
    pub node: Arc<Node>,
    pub selection: Arc<Selection>,
    pub view: View,
    pub strictness: Strictness,
    /// Whether it may deliver blocks that have been asked about once, to be confirmed later.
    pub may_be_provisional: bool,
}

/// How many blocks the next page of `selection` should cover.
pub(super) fn page_blocks(node: &Node, selection: &Selection) -> u64 {
    let habits = *selection.habits.lock();
    let span_blocks = node.client.limits.lock().span_blocks.believed();
    // A call's margins are not its own blocks.
    let own_blocks = |blocks: u64| {
        if blocks >= 32 || (habits.window.is_dense && blocks >= 5) { blocks - 2 } else { blocks }
    };
    let calls = if habits.window.blocks < 16 { calls_per_page(node) } else { 1 };
    let by_size = own_blocks(habits.window.blocks) * if habits.is_heavy { 1 } else { calls };
    let blocks = by_size.min(own_blocks(span_blocks) * calls_per_page(node));
    let by_receipts = (node.strictness() == Strictness::Receipts).then(|| headers_per_page(node) / 8);
    [Some(blocks), habits.most_page_blocks, by_receipts].into_iter().flatten().min().unwrap_or(blocks).max(1)
}

fn headers_per_page(node: &Node) -> u64 {
    (node.client.pace.calls_per_s(1.0) * HEADERS_PER_PAGE.1).clamp(16.0, HEADERS_PER_PAGE.0) as u64
}

impl Fetcher {
    /// A page from `first` towards `last`. It may end early.
    pub async fn fetch(mut self, first: u64, last: u64) -> Result<Fetched, Fault> {
        // A copy, because what a dense stretch teaches does not hold for the ranges beside it.
        let mut habits = *self.selection.habits.lock();
        let is_live = self.may_be_provisional && first >= self.view.first_live_height;
        self.may_be_provisional &= self.strictness == Strictness::Usual;
        if !self.view.links && !is_live {
            self.view.links = self.node.can_afford_links();
        }
        let first = first.max(self.node.headers.first_height.load(Relaxed)).min(last);
        let fetched = match self.with_addresses_that_fit(first, last, &mut habits).await {
            Err(fault) if fault.is_denial() && first < self.node.held_from.load(Relaxed) => Err(self
                .node
                .explain_denial(first, &self.view, fault.clone())
                .await
                .unwrap_or(Fault { kind: Kind::Caught, ..fault })),
            fetched => fetched,
        };
        let mut kept = self.selection.habits.lock();
        *kept = Habits {
            pages_read: kept.pages_read + u64::from(fetched.is_ok()),
            failed_at: kept.failed_at,
            ..habits
        };
        fetched
    }

    /// Names fewer addresses in a call after each refusal that nothing else explains.
    async fn with_addresses_that_fit(
        &mut self,
        first: u64,
        last: u64,
        habits: &mut Habits,
    ) -> Result<Fetched, Fault> {
        let node = self.node.clone();
        let limits = &node.client.limits;
        let mut per_call = limits.lock().addresses.allow(self.selection.addresses.max(1) as u64);
        let mut refusal: Option<Refusal> = None;
        loop {
            let grouping =
                if self.strictness >= Strictness::Plain { Grouping::Plain } else { habits.grouping };
            let queries = self.selection.queries(per_call as usize, grouping);
            let size = queries.iter().map(|query| query.selector.addresses.len() as u64).max().unwrap_or(0);
            let asked_at = Instant::now();
            let is_new = first >= self.view.first_live_height && last - first < MOST_BLOCKS_BY_HASH;
            let fetched = if is_new && self.view.links && first >= self.view.first_doubtful_height {
                self.by_hash(&queries, first, last, habits).await
            } else {
                self.by_ranges(&queries, first, last, habits).await
            };
            match fetched {
                Err(fault) if size > 1 && matches!(fault.kind, Kind::TooManyAddresses | Kind::Refused) => {
                    refusal = Some(Refusal::after(refusal, size, asked_at, None));
                    per_call = limits.lock().addresses.after_refusal(size, None);
                }
                // What a quiet fast chain could do without is needed to be sure of a log's branch.
                Ok(fetched) if !self.view.links && fetched.has_logs() && node.can_afford_links() => {
                    self.view.links = true
                }
                fetched => return fetched.inspect(|_| limits.lock().addresses.answered(size, refusal)),
            }
        }
    }

    pub fn asker<'a>(&'a self, query: &'a LogQuery, habits: &'a mut Habits) -> Asker<'a> {
        Asker {
            node: &self.node,
            query,
            view: &self.view,
            strictness: self.strictness,
            habits,
            checks_caps: true,
            maybe_cut: None,
            answer_ends: BTreeMap::new(),
        }
    }

    /// New blocks, each asked for by its hash, so that no fork can mix in.
    async fn by_hash(
        &self,
        queries: &[LogQuery],
        first: u64,
        last: u64,
        habits: &Habits,
    ) -> Result<Fetched, Fault> {
        let headers = self.node.headers_in(&self.view, &Vec::from_iter(first..=last)).await?;
        // Where blocks come steadily, one range now and then confirms them all for less than a second call for each.
        let is_steady = self.may_be_provisional && self.node.tip.beat() != Beat::Irregular;
        let heeds_blooms = is_steady && !self.node.credit.lock().has_short_blooms;
        let read = async |query: &LogQuery, header: &BlockHeader| {
            let mut habits = *habits;
            let asker = self.asker(query, &mut habits);
            let hint = query.hint(header);
            let mut logs = Logs::default();
            if hint == Hint::None && heeds_blooms {
                return Ok((logs, true));
            }
            let mut is_provisional = is_steady;
            match asker.ask_by_hash(header, !is_steady && hint > Hint::None).await? {
                (Some(block), length) => {
                    asker.test_bloom(&block, header);
                    is_provisional |= self.may_be_provisional && self.node.credit.lock().may_be_cut(length);
                    let block = if is_provisional { block } else { asker.uncut(block, header).await? };
                    logs.blocks.insert(header.height, block);
                }
                (None, _) if hint == Hint::Likely && self.strictness < Strictness::Receipts => {
                    asker.expect_silence(header).await?
                }
                (None, _) => {}
            }
            if self.strictness == Strictness::Receipts {
                asker.audit(&mut logs, &[header], false).await?;
            }
            Ok::<_, Fault>((logs, is_provisional))
        };
        let reading = headers.values().flat_map(|header| queries.iter().map(|query| read(query, header)));
        let mut logs = Logs::default();
        let mut is_provisional = false;
        for (found, is_unconfirmed) in try_join_all(Vec::from_iter(reading)).await? {
            logs.merge(found).map_err(|_| Fault::forked())?;
            is_provisional |= is_unconfirmed;
        }
        self.finish(logs, first, last, headers, is_provisional.then_some(Basis::Hash)).await
    }

    async fn by_ranges(
        &self,
        queries: &[LogQuery],
        first: u64,
        last: u64,
        habits: &mut Habits,
    ) -> Result<Fetched, Fault> {
        let (node, view) = (&*self.node, &self.view);
        let is_provisional = !view.links
            && self.may_be_provisional
            && first >= view.first_doubtful_height.max(view.first_live_height);
        // With no links, if the last block is the same before and after, no fork came between the calls.
        let is_unlinked = !view.is_final(last) && last < view.first_linked_height();
        let before = if is_unlinked { Some(node.header_in(view, last).await?) } else { None };
        // Final headers cannot change, so they need not wait for the logs.
        let early = Vec::from_iter(
            [first, last, last + 1]
                .into_iter()
                .filter(|height| view.is_final(*height) && *height < view.first_linked_height()),
        );
        let early = try_join_all(early.iter().map(|height| node.old_header(*height)));
        let (mut found, _) =
            tokio::try_join!(self.ask_each(queries, first, last, is_provisional, habits), early)?;
        let end = self.affordable_end(&found, first, habits);
        found.iter_mut().for_each(|found| found.logs.retain_heights(&(first..=end)));
        node.expect_logs_held(first, end, view).await?;

        let is_sampled =
            !is_provisional && (habits.pages_read < 3 || habits.pages_read.is_multiple_of(PAGES_PER_SAMPLE));
        let mut heights = self.heights_to_check(&found, first, end, is_sampled);
        let long_silences = found
            .iter()
            .filter_map(|found| middle_of_longest_silence(&found.logs, first, end, LONG_SILENCE_BLOCKS));
        let long_silences = BTreeSet::from_iter(long_silences.filter(|height| view.is_final(*height)));
        heights.extend(&long_silences);
        let headers = node.headers_in(view, &Vec::from_iter(heights)).await?;
        if let Some(before) = before.filter(|_| !is_provisional)
            && node.header(last).await?.hash != before.hash
        {
            return Err(Fault::forked());
        }
        self.expect_next_block(&headers[&end]).await?;
        let mut logs = Logs::default();
        for (query, mut found) in queries.iter().zip(found) {
            let is_orphaned = |block: &counterfoil_core::BlockRef| {
                headers.get(&block.height).is_some_and(|header| header.hash != block.hash)
            };
            if let Some(orphan) = found.witnesses.iter().find(|block| is_orphaned(block)) {
                node.saw_backend_at(orphan.height);
                return Err(Fault::forked());
            }
            let asker = self.asker(query, habits);
            for height in found.disputed_heights() {
                asker.settle_dispute(&mut found.logs, &headers[&height]).await?;
            }
            asker.audit(&mut found.logs, &Vec::from_iter(headers.values()), is_sampled).await?;
            logs.merge(found.logs).map_err(|_| Fault::forked())?;
        }
        let silences = long_silences.into_iter().filter_map(|height| headers.get(&height));
        for header in silences.filter(|header| !logs.blocks.contains_key(&header.height)) {
            node.expect_logs_indexed(header).await?;
        }
        let fetched_count = logs.count();
        let fetched = self.finish(logs, first, end, headers, is_provisional.then_some(Basis::Range)).await?;
        habits.is_heavy = fetched.size_bytes() > PAGE_BYTES / 8;
        // One contract's rare event beside another's common one would fetch the first's common events too.
        if fetched_count > 2000 && fetched.count() < fetched_count / 4 {
            habits.grouping = Grouping::ByTopics;
        }
        Ok(fetched)
    }

    /// Each query's logs. They all reach at least as far as the last one's.
    async fn ask_each(
        &self,
        queries: &[LogQuery],
        first: u64,
        mut last: u64,
        once: bool,
        habits: &mut Habits,
    ) -> Result<Vec<Found>, Fault> {
        let mut all = Vec::<Found>::new();
        let mut narrowest = None;
        let window = habits.window;
        for query in queries {
            habits.window = window;
            let mut asker = Asker { checks_caps: !once, ..self.asker(query, habits) };
            let asking = if once {
                asker.ask_once(first, last, true, false).await
            } else {
                asker.ask_and_check(first, last, true).await
            };
            let found = asking?;
            last = found.end;
            all.push(found);
            narrowest = narrowest.into_iter().chain([habits.window]).min_by_key(|window| window.blocks);
            // Many queries together must fit in a page too.
            while last > first
                && all.len() > 1
                && all.iter().map(|found| found.logs.size_bytes()).sum::<usize>() > 2 * PAGE_BYTES
            {
                last = first.midpoint(last);
                all.iter_mut().for_each(|found| found.logs.retain_heights(&(first..=last)));
                all.iter_mut().for_each(|found| found.end = last);
                narrowest.iter_mut().for_each(|window| window.blocks = window.blocks.min(last - first + 1));
            }
        }
        habits.window = narrowest.unwrap_or(window);
        Ok(all)
    }

    /// Where the page ends, so that the blocks which take calls of their own are not too many.
    fn affordable_end(&self, found: &[Found], first: u64, habits: &mut Habits) -> u64 {
        let end = found.iter().map(|found| found.end).min().unwrap_or(first);
        let is_by_transaction = self.node.numbering.lock().is_by_transaction();
        let blocks = found.iter().flat_map(|found| found.logs.blocks.range(..=end));
        let costly = blocks
            .filter(|(_, block)| is_by_transaction || block.block().header.timestamp == 0)
            .map(|(height, _)| *height);
        let costly = BTreeSet::from_iter(costly.chain(self.node.state_sync_heights(first..=end)));
        let most = headers_per_page(&self.node) / if is_by_transaction { 8 } else { 1 };
        habits.most_page_blocks = ((end - first + 1) * most).checked_div(costly.len() as u64);
        costly.iter().nth(2 * most as usize).map_or(end, |height| height - 1)
    }

    /// The heights whose headers the page needs, or is checked against.
    fn heights_to_check(&self, found: &[Found], first: u64, end: u64, is_sampled: bool) -> BTreeSet<u64> {
        let view = &self.view;
        let first_linked = view.first_linked_height().max(first);
        let is_silent = |height: &u64| found.iter().any(|found| !found.logs.blocks.contains_key(height));
        let is_kept = |height: &u64| !view.is_final(*height) && height + KEPT_BLOCKS > view.tip.height;
        let mut heights = BTreeSet::from([first, end]);
        heights.extend((first_linked..=end).filter(|height| is_silent(height) || is_kept(height)));
        heights.extend(self.node.state_sync_heights(first..=end));
        if self.strictness == Strictness::Receipts {
            heights.extend(first..=end);
        }
        for found in found {
            let untimed = found.logs.blocks.iter().filter(|(_, block)| block.block().header.timestamp == 0);
            heights.extend(untimed.map(|(height, _)| *height));
            let witnesses = found.witnesses.iter().map(|block| block.height.min(end));
            let last_block = found.logs.blocks.keys().next_back().copied();
            let is_in_doubt =
                |height: &u64| found.was_disputed || *height >= first_linked || !view.is_final(*height);
            heights.extend(witnesses.chain(last_block).filter(is_in_doubt));
            heights.extend(found.disputed_heights());
            heights.extend(middle_of_longest_silence(&found.logs, first, end, 1).filter(|_| is_sampled));
        }
        heights
    }

    /// A final header that nothing else ties to the chain may be that of a backend which is stuck on a lost branch.
    async fn expect_next_block(&self, end: &BlockHeader) -> Result<(), Fault> {
        if end.height >= self.view.first_linked_height() || !self.view.is_final(end.height + 1) {
            return Ok(());
        }
        self.node.expect_link(end.id(), &self.node.old_header(end.height + 1).await?).await
    }

    async fn finish(
        &self,
        mut logs: Logs,
        first: u64,
        end: u64,
        headers: BTreeMap<u64, BlockHeader>,
        basis: Option<Basis>,
    ) -> Result<Fetched, Fault> {
        let Self { node, selection, view, .. } = self;
        let unconfirmed = basis
            .map(|basis| Unconfirmed::new(selection.clone(), basis, &headers[&first], &headers[&end], &logs));
        let sprints = node.state_sync_heights(first..=end);
        let state_syncs = node
            .state_sync_logs(sprints.iter().filter_map(|height| headers.get(height)), &selection.filter)
            .await?;
        logs.merge(state_syncs).map_err(|_| Fault::forked())?;
        if selection.filter.0.len() > 1 || self.strictness >= Strictness::Plain {
            let wanted = logs.blocks.iter().filter_map(|(height, block)| {
                Some((*height, block.select(|log| selection.filter.matches(log))?))
            });
            logs = Logs { blocks: wanted.collect() };
        }
        node.number(&mut logs, &selection.filter, view).await?;
        logs.extent().inspect(|(_, newest)| node.tip.saw_log(*newest));
        let fetched = Fetched::new(logs, first, end, headers, node, view).await?;
        Ok(Fetched { unconfirmed, ..fetched })
    }
}

fn middle_of_longest_silence(logs: &Logs, first: u64, end: u64, least_blocks: u64) -> Option<u64> {
    let starts = [first].into_iter().chain(logs.blocks.keys().map(|height| height + 1));
    let ends = logs.blocks.keys().copied().chain([end + 1]);
    let longest = starts.zip(ends).max_by_key(|(start, end)| end - start)?;
    (longest.1 - longest.0 >= least_blocks).then(|| longest.0.midpoint(longest.1 - 1))
}
