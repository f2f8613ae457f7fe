//! One asking of a range of blocks: as many as the endpoint takes at once, and never an answer that a cap has cut.

use super::{
    block::LogsAnswer,
    client::{DIVISIBLE_ANSWER_BYTES, Retries, SINGLE_BLOCK_ANSWER_BYTES},
    credit::Strictness,
    fault::{Fault, Kind},
    head::View,
    limits::{AnswerSize, Refusal},
    logs::{BlockLogs, Logs},
    node::{Node, hex},
    query::LogQuery,
    selection::Habits,
};
use serde_json::json;
use std::{collections::BTreeMap, ops::RangeInclusive, sync::atomic::Ordering::Relaxed};
use tokio::time::Instant;

/// A margin of a block at each end is worth its place in a call of this many blocks, or of the second number where
/// every block has logs.
const LEAST_BLOCKS_WITH_MARGINS: (u64, u64) = (32, 5);
/// While the longest answer is shorter than this, a block's every log is asked for, in the hope of a longer one.
const MOST_LOGS_PROBED: usize = 100;
/// A call that has been told to slow down this many times may be too dear ever to be let through.
const SLOW_DOWNS_BEFORE_SHRINKING: u32 = 5;

/// What one call said of some blocks.
pub(super) struct Account {
    /// The blocks that it covers.
    pub heights: RangeInclusive<u64>,
    /// Those that its call named.
    pub asked: RangeInclusive<u64>,
    pub logs: Logs,
    /// The blocks between its first log's and its last's, which no cut at either end can have touched.
    pub inner_heights: std::ops::Range<u64>,
    pub size: AnswerSize,
}

/// Asks one node about one query.
pub(super) struct Asker<'a> {
    pub node: &'a Node,
    pub query: &'a LogQuery,
    pub view: &'a View,
    pub strictness: Strictness,
    pub habits: &'a mut Habits,
    /// Whether an answer that is as long as the longest is checked for a cap.
    pub checks_caps: bool,
    /// The last answer that may have been cut after its last block: its length, the blocks left, and its logs there.
    pub maybe_cut: Option<(usize, RangeInclusive<u64>, usize)>,
    /// How many logs the first and last blocks of answers had, until an account covers them.
    pub answer_ends: BTreeMap<u64, usize>,
}

impl Asker<'_> {
    /// An account of the blocks from `first` to some height up to `last`. With `margins`, the call takes in one more
    /// block at each end, whose logs show that it was not cut there.
    pub async fn ask(
        &mut self,
        query: &LogQuery,
        first: u64,
        last: u64,
        margins: bool,
    ) -> Result<Account, Fault> {
        let account = self.ask_uncut(query, first, last, margins).await?;
        // Logs that were set aside, as a margin's or as maybe cut, must not go missing when their turn comes.
        let ends = Vec::from_iter(self.answer_ends.extract_if(..=*account.heights.end(), |_, _| true));
        let is_short = |(height, count): &(u64, usize)| {
            let has = account.logs.blocks.get(height).map_or(0, |block| self.own_count(block));
            *height >= first && has < *count && !self.is_near_tip(*height)
        };
        if let Some((height, _)) =
            ends.into_iter().find(is_short).filter(|_| self.strictness == Strictness::Usual)
        {
            self.was_short(height)?;
        }
        Ok(account)
    }

    /// How many of the logs of `block`, which may answer a wider question, are the query's own.
    fn own_count(&self, block: &BlockLogs) -> usize {
        block.logs().filter(|log| self.query.selector.matches(log)).count()
    }

    fn note_ends(&mut self, logs: &Logs) {
        for (height, block) in logs.blocks.first_key_value().into_iter().chain(logs.blocks.last_key_value()) {
            let count = self.own_count(block);
            self.answer_ends.entry(*height).and_modify(|most| *most = count.max(*most)).or_insert(count);
        }
    }

    async fn ask_uncut(
        &mut self,
        query: &LogQuery,
        first: u64,
        mut last: u64,
        mut margins: bool,
    ) -> Result<Account, Fault> {
        loop {
            let (asked, answer) = match self.ask_what_fits(query, first, last, margins).await {
                Err(fault) if fault.may_be_size() && self.must_not_split(&fault) => {
                    return self.receipts_instead(query, first, fault).await;
                }
                outcome => outcome?,
            };
            let has_upper_margin =
                margins && *asked.end() > first && *asked.end() != last && self.has_room_for_margins(&asked);
            let mut end = (asked.end() - u64::from(has_upper_margin)).min(last);
            self.expect_no_cut_before(&asked, &answer)?;
            self.note_ends(&answer.logs);
            if let Some((head, tail)) = answer.logs.extent().filter(|_| self.checks_caps)
                && self.may_be_cut(&answer, head).await?
            {
                if head == tail && asked != (head..=head) && (head != first || *asked.start() < first) {
                    // Its one block must begin a call, to be told apart from those before it.
                    last = if head > first { last.min(head - 1) } else { last };
                    margins = false;
                    continue;
                }
                if head == tail {
                    self.maybe_cut =
                        (head < *asked.end()).then(|| (answer.length, head + 1..=*asked.end(), 0));
                    return self.with_receipts(query, head, answer).await;
                }
                if tail <= first {
                    margins = false;
                    continue;
                }
                if head >= first && !self.is_whole_at_start(query, *asked.start(), &answer).await? {
                    last = first.midpoint(end);
                    continue;
                }
                if tail <= end {
                    self.maybe_cut =
                        Some((answer.length, tail..=*asked.end(), answer.logs.blocks[&tail].count()));
                    end = tail - 1;
                }
            }
            return Ok(account(first..=end, &asked, answer));
        }
    }

    /// Whether `fault` cannot be a refusal of the number of addresses, which a caller would split.
    pub fn must_not_split(&self, fault: &Fault) -> bool {
        let may_be_addresses = matches!(fault.kind, Kind::TooManyAddresses | Kind::Refused);
        !(may_be_addresses && self.query.selector.addresses.len() > 1)
    }

    fn has_room_for_margins(&self, asked: &RangeInclusive<u64>) -> bool {
        self.takes_margins(asked.end() - asked.start() + 1)
    }

    fn takes_margins(&self, blocks: u64) -> bool {
        blocks
            >= if self.habits.window.is_dense {
                LEAST_BLOCKS_WITH_MARGINS.1
            } else {
                LEAST_BLOCKS_WITH_MARGINS.0
            }
    }

    /// Asks for less after each refusal, whatever its words. Fails with a refusal of the size only at a single block.
    async fn ask_what_fits(
        &mut self,
        query: &LogQuery,
        first: u64,
        last: u64,
        margins: bool,
    ) -> Result<(RangeInclusive<u64>, LogsAnswer), Fault> {
        let client = &self.node.client;
        let wanted = last - first + 1 + if margins { 2 } else { 0 };
        let window = self.habits.window.blocks;
        // A little more than the window is better than a second call for the rest.
        let mut blocks = client.limits.lock().span_blocks.allow(if wanted <= window + window / 4 {
            wanted
        } else {
            window
        });
        let mut retries = Retries::new(client);
        let mut refusal: Option<Refusal> = None;
        loop {
            let margin = u64::from(margins && self.takes_margins(blocks));
            // The block before the first may be one that the node has dropped.
            let from = if first > self.node.held_from.load(Relaxed) { first - margin } else { first };
            let to = (from + blocks - 1).min(last + margin).min(self.view.tip.height.max(last));
            let size = to - from + 1;
            let most_bytes = if size == 1 { SINGLE_BLOCK_ANSWER_BYTES } else { DIVISIBLE_ANSWER_BYTES };
            let asked_at = Instant::now();
            let scope = json!({"fromBlock": hex(from), "toBlock": hex(to)});
            let fault = match self.node.try_logs(query, scope, from..=to, most_bytes).await {
                Ok(answer) => {
                    // One block less for want of a margin says nothing new of the limit.
                    client
                        .limits
                        .lock()
                        .span_blocks
                        .answered(if size + 2 >= blocks { blocks } else { size }, refusal);
                    return Ok((from..=to, answer));
                }
                Err(fault) => fault,
            };
            let is_too_much = match fault.kind {
                Kind::TooManyAddresses if query.selector.addresses.len() > 1 => return Err(fault),
                Kind::TooManyResults | Kind::TimedOut => true,
                Kind::SlowDown(_) => {
                    retries.slow_downs % SLOW_DOWNS_BEFORE_SHRINKING == SLOW_DOWNS_BEFORE_SHRINKING - 1
                }
                _ => false,
            };
            if size > 1 && is_too_much {
                self.habits
                    .window
                    .refused(size, if fault.kind == Kind::TooManyResults { &fault.numbers } else { &[] });
                blocks = size / 2;
                if fault.kind != Kind::TooManyResults {
                    retries.wait_for_smaller(fault).await?;
                }
            } else if size > 1 && (fault.may_be_size() && !(fault.is_internal && retries.is_first())) {
                refusal = Some(Refusal::after(refusal, size, asked_at, fault.stated_span(from, to)));
                blocks = client.limits.lock().span_blocks.after_refusal(size, fault.stated_span(from, to));
            } else if fault.kind == Kind::TooManyResults {
                return Err(fault);
            } else if let Err(fault) = retries.wait(fault).await {
                // Any fault that lasts may be how this endpoint refuses a wide range.
                if matches!(fault.kind, Kind::Broken | Kind::Denied | Kind::Pruned) {
                    self.habits.window.refused(size, &[]);
                }
                return Err(fault);
            }
        }
    }

    /// How many of the query's logs the block at `height` has when just the blocks `asked` are asked about.
    pub async fn count_again(
        &self,
        query: &LogQuery,
        asked: &RangeInclusive<u64>,
        height: u64,
    ) -> Result<usize, Fault> {
        let scope = json!({"fromBlock": hex(*asked.start()), "toBlock": hex(*asked.end())});
        let mut retries = Retries::new(&self.node.client);
        loop {
            match self.node.try_logs(query, scope.clone(), asked.clone(), SINGLE_BLOCK_ANSWER_BYTES).await {
                Ok(answer) => {
                    let logs = answer.logs.blocks.get(&height).into_iter().flat_map(|block| block.logs());
                    return Ok(logs.filter(|log| self.query.selector.matches(log)).count());
                }
                Err(fault) => retries.wait(fault).await?,
            }
        }
    }

    /// Whether `answer`, which has logs at `height`, is as long as a cap might be.
    async fn may_be_cut(&self, answer: &LogsAnswer, height: u64) -> Result<bool, Fault> {
        let is_worth_a_probe = {
            let mut credit = self.node.credit.lock();
            let is_new = credit.may_be_cut(answer.length) && credit.probed_logs < credit.longest_logs;
            credit.probed_logs = if is_new { credit.longest_logs } else { credit.probed_logs };
            is_new && credit.longest_logs < MOST_LOGS_PROBED
        };
        if is_worth_a_probe {
            let scope = json!({"fromBlock": hex(height), "toBlock": hex(height)});
            // All that matters is the length of its answer, if there is one.
            drop(
                self.node
                    .try_logs(&LogQuery::everything(), scope, height..=height, DIVISIBLE_ANSWER_BYTES)
                    .await,
            );
        }
        Ok(self.node.credit.lock().may_be_cut(answer.length))
    }

    /// Whether asking again, from `from` through the first block of `answer`, finds no more than that has.
    async fn is_whole_at_start(
        &mut self,
        query: &LogQuery,
        from: u64,
        answer: &LogsAnswer,
    ) -> Result<bool, Fault> {
        let Some((&head, head_logs)) = answer.logs.blocks.first_key_value() else { return Ok(true) };
        let (_, start) = self.ask_what_fits(query, from, head, false).await?;
        let is_whole = start.logs.count() <= head_logs.count();
        if !is_whole {
            self.found_cap(answer.length, head)?;
        }
        Ok(is_whole)
    }

    /// Looks in `answer` for logs that the one before should have had.
    fn expect_no_cut_before(&self, asked: &RangeInclusive<u64>, answer: &LogsAnswer) -> Result<(), Fault> {
        match self.maybe_cut.clone().filter(|(_, left, _)| asked.contains(left.start())) {
            Some((length, left, had))
                if answer.logs.blocks.range(left.clone()).map(|(_, block)| block.count()).sum::<usize>()
                    > had =>
            {
                self.found_cap(length, *left.start())
            }
            _ => Ok(()),
        }
    }

    fn found_cap(&self, length: usize, height: u64) -> Result<(), Fault> {
        // Near the tip, a fork or a backend that is a moment late would look the same.
        if self.is_near_tip(height) {
            return Ok(());
        }
        self.node.credit.lock().caps.insert(length);
        if self.node.strictness() == Strictness::Usual {
            return Err(self.node.catch(
                Strictness::Repeated,
                &format!("cut an answer at {length} logs, near block {height}"),
            ));
        }
        Ok(())
    }

    /// A block whose logs are as many as a cap might be. Only its receipts can tell.
    async fn with_receipts(
        &self,
        query: &LogQuery,
        height: u64,
        mut answer: LogsAnswer,
    ) -> Result<Account, Fault> {
        let header = self.node.header_in(self.view, height).await?;
        let is_known_cap = self.node.credit.lock().caps.contains(&answer.length);
        match self.node.logs_from_receipts(&query.selector, &header).await {
            // Some chains have logs that no receipt shows, so the longer account stands.
            Ok(Some(logs)) if logs.count() > answer.logs.count() => {
                self.found_cap(answer.length, height)?;
                answer.logs.blocks.insert(height, logs);
            }
            Err(fault) if fault.kind != Kind::Unproven || is_known_cap => return Err(fault),
            _ => {}
        }
        Ok(Account {
            inner_heights: height..height + 1,
            ..account(height..=height, &(height..=height), answer)
        })
    }

    /// A block whose logs the node refuses, with `fault`, to give in one answer.
    async fn receipts_instead(&self, query: &LogQuery, height: u64, fault: Fault) -> Result<Account, Fault> {
        let header = self.node.header_in(self.view, height).await?;
        // Unless it is the block's size that is refused, the next would be refused as well.
        let logs = self.node.logs_from_receipts(&query.selector, &header).await.map_err(|other| {
            if other.kind == Kind::Unproven && fault.kind != Kind::TooManyResults { fault } else { other }
        })?;
        let logs = Logs { blocks: logs.map(|logs| (height, logs)).into_iter().collect() };
        let size = AnswerSize { blocks: 1, logs: logs.count(), bytes: logs.size_bytes() * 3 };
        Ok(Account {
            heights: height..=height,
            asked: height..=height,
            logs,
            inner_heights: height..height + 1,
            size,
        })
    }

    pub fn is_near_tip(&self, height: u64) -> bool {
        height + super::credit::USUAL_LAG_BLOCKS > self.view.tip.height
    }
}

fn account(heights: RangeInclusive<u64>, asked: &RangeInclusive<u64>, answer: LogsAnswer) -> Account {
    let LogsAnswer { mut logs, length, bytes } = answer;
    let inner_heights = logs.extent().map_or(0..0, |(head, tail)| head + 1..tail);
    logs.retain_heights(&heights);
    let size = AnswerSize { blocks: asked.end() - asked.start() + 1, logs: length, bytes };
    Account { heights, asked: asked.clone(), logs, inner_heights, size }
}
