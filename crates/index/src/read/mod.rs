//! Reading a snapshot: what matches a filter after a position.

mod candidates;
mod walker;

use crate::store::{Snapshot, blocks, frame_range};
use candidates::Candidates;
use counterfoil_core::{
    Batch, BlockHash, BlockRef, Error, Page, Plan, Position, Query, Result, Span, Standing, Tally,
    local::is_simulated,
    records::{Block, Header, Records},
};
use parking_lot::Mutex;
use std::{
    ops::Range,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};
use walker::Walker;

/// A page names at most this many of its unfinalized blocks that have no match.
const MOST_QUIET_BLOCKS_NAMED: usize = 128;
/// A plan with more terms than this begins by scanning: for about as long as looking them all up would
/// take, and no longer.
const MANY_TERMS: usize = 256;
const RECORDS_SCANNED_PER_TERM: u64 = 64;
/// A read of fewer records than this is too short to be worth a thread.
const QUICK_RECORDS: u64 = 32_768;

/// A read is thin if it keeps less than one part in this many.
const THIN_RATIO: usize = 12;
/// A thin filter's page is read from this many segments at once.
const THIN_SEGMENTS: usize = 4;

/// How much work one read may do before it answers with what it has covered.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Budget {
    pub bytes: usize,
    pub frames: u32,
    pub leaps: u32,
}

/// A filter that is ready to run, and what has been learned of it.
pub struct Prepared {
    query: Box<dyn Query>,
    pub(crate) plan: Plan,
    budget: Budget,
    /// No final record matches from this position up to this height. It makes a poll of a quiet feed cost
    /// the same at any age of cursor, even where common terms never meet.
    quiet: Mutex<(Position, u64)>,
    /// Whether the last read decompressed far more than it kept. Then it is the cores that limit the next.
    is_thin: AtomicBool,
}

impl Prepared {
    pub(crate) fn new(query: Box<dyn Query>, budget: Budget) -> Self {
        Self {
            plan: query.plan(),
            query,
            budget,
            quiet: Mutex::new((Position::start_of(0), 0)),
            is_thin: false.into(),
        }
    }

    fn takes_everything(&self) -> bool {
        self.plan.iter().any(Vec::is_empty)
    }

    fn term_count(&self) -> usize {
        self.plan.iter().flatten().map(Vec::len).sum()
    }

    /// `from`, or the end of the quiet stretch that it lies in.
    fn skip_quiet(&self, from: Position) -> Position {
        let (quiet_from, quiet_end_height) = *self.quiet.lock();
        if quiet_from <= from { from.max(Position::start_of(quiet_end_height)) } else { from }
    }

    fn learn_quiet(&self, from: Position, end_height: u64) {
        let mut quiet = self.quiet.lock();
        if from <= Position::start_of(quiet.1) && quiet.0 <= Position::start_of(end_height) {
            *quiet = (from.min(quiet.0), end_height.max(quiet.1));
        } else if from.height < end_height && quiet.1 < end_height {
            *quiet = (from, end_height);
        }
    }
}

/// What a read found.
#[derive(Debug)]
pub struct Found {
    /// The matching records, under their blocks' headers.
    pub records: Records,
    /// Every match below this height is among them. Those of a block that the limit cut lie past it.
    pub end_height: u64,
}

impl Snapshot {
    /// Whether a read from `from` is sure to take well under a millisecond.
    pub fn is_quick(&self, prepared: &Prepared, from: Position) -> bool {
        let height = prepared.skip_quiet(from).height;
        let chunk = self.tail.iter().find(|chunk| chunk.extent.heights.end > height);
        let before = chunk.map_or(self.record_count(), |chunk| {
            let frame = &chunk.frames[chunk.frames.partition_point(|frame| frame.last_height < height)];
            chunk.extent.ordinals.start + u64::from(frame.records_before)
        });
        self.segments.last().is_none_or(|last| last.extent.heights.end <= height)
            && self.record_count() - before < QUICK_RECORDS
            && (prepared.term_count() <= MANY_TERMS || self.record_count() == before)
    }

    /// The records that match, from `from` (inclusive) up to `end_height` (exclusive), and at most
    /// `most_records` of them. An expensive read stops early, at the end of a block, and says where.
    ///
    /// Fails if `from` is below what the index holds.
    pub fn find(
        &self,
        prepared: &Prepared,
        from: Position,
        end_height: u64,
        most_records: usize,
    ) -> Result<Found> {
        self.expect_held(from.height)?;
        let mut found = Found { records: Records::default(), end_height: end_height.min(self.heights.end) };
        let mut walker = Walker::new(self);
        self.collect(prepared, &mut walker, prepared.skip_quiet(from), most_records, &mut found)?;
        prepared.is_thin.store(
            walker.bytes_read > prepared.budget.bytes.max(found.records.size_bytes() * THIN_RATIO),
            Relaxed,
        );
        if !prepared.takes_everything() {
            let after_last =
                found.records.tally(u64::MAX).last.map(|last| Position { index: last.index + 1, ..last });
            let final_end_height = self.head.finalized_height().map_or(0, |height| height + 1);
            prepared.learn_quiet(after_last.unwrap_or(from), found.end_height.min(final_end_height));
        }
        Ok(found)
    }

    /// The matches in whole blocks from the start of `heights`. A thin filter reads a few segments side by side.
    fn find_blocks(&self, prepared: &Prepared, heights: Range<u64>) -> Result<Found> {
        let find = |first_height, end_height| {
            self.find(prepared, Position::start_of(first_height), end_height, usize::MAX)
        };
        let first_height = prepared.skip_quiet(Position::start_of(heights.start)).height;
        let ahead = &self.segments
            [self.segments.partition_point(|segment| segment.extent.heights.end <= first_height)..];
        let ends = Vec::from_iter(ahead.iter().take(THIN_SEGMENTS).map(|segment| segment.extent.heights.end));
        // Which of the threads ends last would be beyond a simulation's seed.
        if !prepared.is_thin.load(Relaxed)
            || is_simulated()
            || ends.len() < 2
            || ends[ends.len() - 1] > heights.end
        {
            return find(heights.start, heights.end);
        }
        std::thread::scope(|scope| {
            let later = Vec::from_iter(
                ends.windows(2).map(|pair| (pair[0], scope.spawn(move || find(pair[0], pair[1])))),
            );
            let mut found = find(heights.start, ends[0])?;
            // What lies past a read that stopped early, or that failed, is for the next page.
            for (first_height, thread) in later {
                if let (true, Ok(Ok(next))) = (found.end_height == first_height, thread.join()) {
                    found.records.append(next.records);
                    found.end_height = next.end_height;
                }
            }
            Ok(found)
        })
    }

    /// Fails if `height` is below what the index holds.
    pub fn expect_held(&self, height: u64) -> Result<()> {
        let first = self.heights.start;
        // No chain has a transaction of a user's in its genesis block, and few sources have that block at all.
        if height >= first || first == 1 {
            return Ok(());
        }
        Err(Error::Refused(format!(
            "the index begins at block {first}, so it does not hold block {height}. Start at {first} or later"
        )))
    }

    fn collect(
        &self,
        prepared: &Prepared,
        walker: &mut Walker<'_>,
        from: Position,
        most_records: usize,
        found: &mut Found,
    ) -> Result<()> {
        let Found { records, end_height } = found;
        let Budget { bytes, mut frames, leaps } = prepared.budget;
        if from.height >= *end_height || !walker.go_to_heights(from.height..*end_height)? {
            return Ok(());
        }
        let (everything, mut candidates) =
            (prepared.takes_everything(), Candidates::new(self, &prepared.plan, leaps));
        let scan_until = match prepared.term_count() {
            _ if everything => u64::MAX,
            terms if terms > MANY_TERMS => walker.ordinals().start + terms as u64 * RECORDS_SCANNED_PER_TERM,
            _ => 0,
        };
        loop {
            if walker.ordinals().start >= scan_until {
                let Some(ordinal) = candidates.seek(walker.ordinals().start)? else { return Ok(()) };
                if !walker.go_to_ordinal(ordinal, *end_height)? {
                    return Ok(());
                }
            }
            frames = frames.saturating_sub(1);
            let is_spent = frames == 0 || walker.ordinals().end > candidates.gave_up_at;
            for block in blocks(walker.read()?).filter(|block| block.header.height >= from.height) {
                let height = block.header.height;
                if height >= *end_height {
                    return Ok(());
                }
                if everything {
                    records.continue_block(&block);
                }
                let first_index = if height == from.height { from.index } else { 0 };
                for record in block
                    .records()
                    .filter(|record| record.index >= first_index && prepared.query.matches(*record))
                {
                    if records.record_count() == most_records {
                        *end_height = height;
                        return Ok(());
                    }
                    records.continue_block(&block);
                    records.push_record(record.index, &[record.bytes]);
                }
                // The block may go on in the next frame, so the read does too.
                if is_spent || records.size_bytes() >= bytes || records.record_count() == most_records {
                    *end_height = height + 1;
                }
            }
            if !walker.go_on(*end_height)? {
                return Ok(());
            }
        }
    }

    /// The page that follows the span's cursor. It is empty if the index has nothing past the cursor yet.
    pub fn page(&self, prepared: &Prepared, span: Span) -> Result<Page<Records>> {
        let first_height = span.after.next_height;
        self.expect_held(first_height)?;
        match span.after.anchor().map(|anchor| self.standing(anchor)).transpose()? {
            None | Some(Standing::Canonical) => {}
            Some(Standing::Unknown) if span.anchor_is_final => {}
            Some(_) => return Err(Error::Unanchored),
        }
        let Found { mut records, end_height } =
            self.find_blocks(prepared, first_height..span.limit_exclusive(&self.head))?;
        if end_height <= first_height {
            return Ok(Page::empty(self.head));
        }
        let mut last = None;
        self.block_at_or_below(end_height - 1, |block| {
            if block.header.height >= first_height {
                records.continue_block(&block);
                last = Some(block.header.id());
            }
        })?;
        let finalized_height = self.head.finalized_height();
        let mut blocks: Vec<_> = records
            .blocks()
            .map(|block| block.header.id())
            .filter(|block| Some(block.height) > finalized_height)
            .collect();
        let quiet =
            self.newest_headers().map(|header| header.id()).skip_while(|block| block.height >= end_height);
        blocks.extend(
            quiet
                .take_while(|block| block.height >= first_height && Some(block.height) > finalized_height)
                .take(MOST_QUIET_BLOCKS_NAMED),
        );
        blocks.extend(
            last.into_iter().chain(
                self.head.finalized.filter(|block| (first_height..end_height).contains(&block.height)),
            ),
        );
        blocks.sort_by_key(|block| block.height);
        blocks.dedup();
        // With no hash to anchor the next read on, only final blocks can be claimed.
        let is_unmarked = blocks.last().is_none_or(|last| last.height < end_height - 1)
            && Some(end_height - 1) <= finalized_height;
        Ok(Page {
            batch: records,
            blocks,
            unmarked_end_height: is_unmarked.then_some(end_height - 1),
            head: self.head,
        })
    }

    /// The headers held among `heights`, ascending. It reads every frame there.
    pub fn headers(&self, heights: Range<u64>) -> Result<Vec<Header>> {
        let (mut walker, mut headers) = (Walker::new(self), Vec::new());
        let mut is_at_frame = !heights.is_empty() && walker.go_to_heights(heights.clone())?;
        while is_at_frame {
            headers.extend(
                blocks(walker.read()?)
                    .map(|block| block.header)
                    .filter(|header| heights.contains(&header.height)),
            );
            is_at_frame = walker.go_on(heights.end)?;
        }
        headers.dedup();
        Ok(headers)
    }

    /// The tail's headers, newest first.
    fn newest_headers(&self) -> impl Iterator<Item = Header> {
        self.tail.iter().rev().flat_map(|chunk| {
            let header =
                |place| Some(Block::split_off(&mut &chunk.bytes[frame_range(&chunk.frames, place)])?.header);
            (0..chunk.frames.len()).rev().filter_map(header)
        })
    }

    /// Calls `take` with the newest block held at or below `height`, if there is one. Its records may not be
    /// all there. An index may lack the headers of blocks in which it holds no record.
    pub fn block_at_or_below<T>(&self, height: u64, take: impl FnOnce(Block<'_>) -> T) -> Result<Option<T>> {
        let mut walker = Walker::new(self);
        let mut is_at_frame = walker.go_near_height(height)?;
        while is_at_frame {
            if let Some(block) =
                blocks(walker.read()?).take_while(|block| block.header.height <= height).last()
            {
                return Ok(Some(take(block)));
            }
            is_at_frame = walker.go_back()?;
        }
        Ok(None)
    }

    /// The hash of the block at `height`, if its header or its child's is held.
    pub fn hash_at(&self, height: u64) -> Result<Option<BlockHash>> {
        if let Some(finalized) = self.head.finalized.filter(|finalized| finalized.height == height) {
            return Ok(Some(finalized.hash));
        }
        let header_at = |height| {
            Ok::<_, Error>(
                self.block_at_or_below(height, |block| block.header)?
                    .filter(|header| header.height == height),
            )
        };
        match header_at(height)? {
            Some(header) => Ok(Some(header.hash)),
            None => Ok(header_at(height + 1)?.and_then(|child| child.parent_hash)),
        }
    }

    /// Whether `block` is on the chain as the index has it.
    pub fn standing(&self, block: BlockRef) -> Result<Standing> {
        if block.height >= self.heights.end {
            return Ok(Standing::AboveTip);
        }
        Ok(self.hash_at(block.height)?.map_or(Standing::Unknown, |hash| Standing::of(block, Some(hash))))
    }

    /// Counts the records at or below `height`.
    pub(crate) fn tally(&self, height: u64) -> Result<Tally> {
        let (mut walker, mut tally) = (Walker::new(self), Tally::default());
        // A block may go on over several frames, so this begins at the first frame past it.
        let mut is_at_frame = walker.go_near_height(height)?;
        while is_at_frame
            && blocks(walker.read()?).all(|block| block.header.height <= height)
            && walker.go_on(height + 1)?
        {}
        while is_at_frame && tally.last.is_none() {
            tally.events = walker.ordinals().start;
            for block in blocks(walker.read()?).filter(|block| block.header.height <= height) {
                for record in block.records() {
                    (tally.last, tally.events) = (
                        Some(Position { height: block.header.height, index: record.index }),
                        tally.events + 1,
                    );
                }
            }
            is_at_frame = tally.last.is_none() && walker.go_back()?;
        }
        Ok(tally)
    }
}
