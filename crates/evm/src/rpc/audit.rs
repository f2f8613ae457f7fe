//! Checking a query's logs against headers. A bloom raises the doubt, and never settles it by itself.

use super::{
    ask::Asker,
    credit::{Strictness, USUAL_LAG_BLOCKS},
    fault::Fault,
    logs::{BlockLogs, Logs},
    query::{Hint, is_in_bloom},
    wire::BlockHeader,
};
use futures::{StreamExt, TryStreamExt, stream};
use std::cmp::Reverse;

const BLOCKS_IN_FLIGHT: usize = 8;
/// In a page that is sampled, this many silent blocks whose blooms allow a log by mere chance are looked into.
const BLOCKS_SAMPLED: usize = 2;

impl Asker<'_> {
    /// Looks into the blocks of `headers` that have no logs in `logs` and whose blooms suggest some. If `is_sampled`,
    /// that includes a few where the suggestion is probably chance.
    pub async fn audit(
        &self,
        logs: &mut Logs,
        headers: &[&BlockHeader],
        is_sampled: bool,
    ) -> Result<(), Fault> {
        if self.strictness == Strictness::Receipts {
            return self.read_receipts(logs, headers).await;
        }
        // A caught node's silence has been asked about often enough to allow for a backend that lags.
        let lag_seen = self.node.credit.lock().lag_seen().filter(|_| self.strictness == Strictness::Usual);
        let lag_blocks = lag_seen.map_or(0, |blocks| blocks * 2).max(USUAL_LAG_BLOCKS);
        let is_linked = |header: &BlockHeader| header.height >= self.view.first_linked_height();
        let silent = headers.iter().filter(|header| !logs.blocks.contains_key(&header.height));
        let mut hints = Vec::from_iter(silent.map(|header| (self.query.hint(header), *header)));
        hints.sort_by_key(|(hint, _)| Reverse(*hint));
        let mut samples = if is_sampled { BLOCKS_SAMPLED } else { 0 };
        let mut inquiries = Vec::new();
        for (hint, header) in hints.into_iter().filter(|(hint, _)| *hint > Hint::None) {
            let may_have_lagged = is_linked(header) && header.height + lag_blocks > self.view.tip.height;
            let is_sample = hint == Hint::Possible && samples > 0;
            samples -= usize::from(is_sample);
            let is_likely = hint == Hint::Likely;
            if may_have_lagged || is_sample || is_likely {
                inquiries.push(self.look_into(header, may_have_lagged || is_likely, is_sample || is_likely));
            }
        }
        let mut findings = stream::iter(inquiries).buffered(BLOCKS_IN_FLIGHT);
        while let Some(finding) = findings.try_next().await? {
            logs.blocks.extend(finding.map(|block| (block.id().height, block)));
        }
        Ok(())
    }

    /// The logs of a block that ranges were silent about: `by_hash`, and then `by_other_means`.
    async fn look_into(
        &self,
        header: &BlockHeader,
        by_hash: bool,
        by_other_means: bool,
    ) -> Result<Option<BlockLogs>, Fault> {
        if by_hash && let Some(logs) = self.ask_by_hash(header, true).await?.0 {
            // Ranges went to a backend that lags, which near the tip is to be expected.
            if !self.is_near_tip(header.height) {
                self.was_short(header.height)?;
            }
            return self.uncut(logs, header).await.map(Some);
        }
        if by_other_means { self.expect_silence(header).await.map(|()| None) } else { Ok(None) }
    }

    /// Keeps the longer of a block's account in `logs` and those by its hash.
    pub async fn settle_dispute(&self, logs: &mut Logs, header: &BlockHeader) -> Result<(), Fault> {
        let had = logs.blocks.get(&header.height).map_or(0, BlockLogs::count);
        if let Some(whole) = self.ask_by_hash(header, true).await?.0.filter(|whole| whole.count() > had) {
            logs.blocks.insert(header.height, whole);
            self.was_short(header.height)?;
        }
        Ok(())
    }

    /// Fails, with the node caught, if a block has logs of the query after all.
    pub async fn expect_silence(&self, header: &BlockHeader) -> Result<(), Fault> {
        let is_wanted = |logs: &BlockLogs| logs.logs().any(|log| self.query.selector.matches(&log));
        let is_likely = self.query.hint(header) == Hint::Likely;
        let every_log = self.node.every_log_if_allowed(header).await?;
        let needs_receipts = match &every_log {
            Some(Some(logs)) if is_wanted(logs) => return Err(self.was_short_every_time(header.height)),
            _ if header.has_transactions == Some(false) || header.bloom == Some([0xff; 256]) => false,
            // Other logs explain the bloom, unless it has been caught.
            Some(Some(_)) | None => self.strictness > Strictness::Usual,
            // Its bloom says that the block has logs of some kind.
            Some(None) => {
                is_likely || (header.has_transactions.is_some() && !self.node.credit.lock().has_idle_blooms)
            }
        };
        if !needs_receipts {
            return Ok(());
        }
        match self.node.receipts(header).await? {
            Some(Some(logs)) if is_wanted(&logs) => Err(self.was_short_every_time(header.height)),
            None if is_likely && matches!(every_log, Some(None)) => Err(self.node.lacks_receipts(header)),
            Some(Some(_)) => Ok(()),
            Some(None) | None => {
                self.node.credit.lock().has_idle_blooms = true;
                Ok(())
            }
        }
    }

    /// The longest account of a block by its hash, and the length of that answer. It is asked once, or `twice` side by
    /// side; and of a caught node, as often as it takes.
    pub async fn ask_by_hash(
        &self,
        header: &BlockHeader,
        twice: bool,
    ) -> Result<(Option<BlockLogs>, usize), Fault> {
        let askings =
            if self.strictness == Strictness::Usual { 1 + u32::from(twice) } else { self.askings() };
        let asking = (0..askings).map(|_| self.node.logs_by_hash(self.query, header));
        let answers = match futures::future::try_join_all(asking).await {
            Err(fault) if fault.may_be_size() && self.must_not_split(&fault) => {
                return Ok((self.node.logs_from_receipts(&self.query.selector, header).await?, 0));
            }
            answers => answers?,
        };
        let count = |answer: &(Option<BlockLogs>, usize)| answer.0.as_ref().map_or(0, BlockLogs::count);
        let most = answers.iter().map(count).max().unwrap_or(0);
        for answer in answers.iter().filter(|_| most > 0) {
            if count(answer) < most {
                self.was_short(header.height)?;
            } else {
                self.node.credit.lock().count_answer(false);
            }
        }
        Ok(answers.into_iter().max_by_key(count).unwrap_or_default())
    }

    /// `logs`, or the block's receipts if they are as many as a cap might be.
    pub async fn uncut(&self, logs: BlockLogs, header: &BlockHeader) -> Result<BlockLogs, Fault> {
        let is_known_cap = self.node.credit.lock().caps.contains(&logs.count());
        let whole = match self.node.credit.lock().may_be_cut(logs.count()) {
            true => self.node.logs_from_receipts(&self.query.selector, header),
            false => return Ok(logs),
        };
        match whole.await {
            Ok(Some(whole)) if whole.count() > logs.count() => {
                self.node.credit.lock().caps.insert(logs.count());
                self.was_short(header.height).map(|()| whole)
            }
            Err(fault) if fault.kind != super::fault::Kind::Unproven || is_known_cap => Err(fault),
            _ => Ok(logs),
        }
    }

    /// Replaces `logs` with those in the receipts of each block that may have any.
    async fn read_receipts(&self, logs: &mut Logs, headers: &[&BlockHeader]) -> Result<(), Fault> {
        let may_have_logs = |header: &&&BlockHeader| {
            self.query.hint(header) > Hint::None || logs.blocks.contains_key(&header.height)
        };
        let reading = headers
            .iter()
            .filter(may_have_logs)
            .map(|header| self.node.logs_from_receipts(&self.query.selector, header));
        let blocks: Vec<_> =
            stream::iter(Vec::from_iter(reading)).buffered(BLOCKS_IN_FLIGHT).try_collect().await?;
        for block in blocks.into_iter().flatten() {
            let height = block.id().height;
            // Some chains have logs that no receipt shows, so the longer account stands.
            if logs.blocks.get(&height).is_none_or(|answered| answered.count() < block.count()) {
                self.node.credit.lock().count_answer(true);
                logs.blocks.insert(height, block);
            }
        }
        Ok(())
    }

    /// Takes note if `header` has a bloom that lacks one of its `logs`, since then no bloom may spare a call.
    pub fn test_bloom(&self, logs: &BlockLogs, header: &BlockHeader) {
        let lacks_a_log = |bloom| logs.logs().take(4).any(|log| !is_in_bloom(&log, bloom));
        self.node.credit.lock().has_short_blooms |= header.telling_bloom().is_some_and(lacks_a_log);
    }
}
