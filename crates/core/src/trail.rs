//! The verified chain, as the places that a consumer can go back to.

use crate::{Batch, BlockRef, Cursor, Page, Position, Tally, trust::Assurance};
use serde::{Deserialize, Serialize};
use std::ops::Range;

/// This many of the newest unfinalized marks are all kept. Older ones thin out with distance, so that
/// a trail stays a few kilobytes on any chain.
const DENSE_MARKS: usize = 128;

/// A cursor, with everything that was delivered before it.
pub(crate) type Place = (Cursor, Tally);

/// A place to go back to, with everything that was delivered before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Mark {
    #[serde(flatten)]
    cursor: Cursor,
    #[serde(flatten)]
    tally: Tally,
}

/// How far a consumer has read, and the blocks that it passed on the way.
///
/// Going back to any mark is right, because each knows its own receipt. Thinning therefore costs only
/// some re-reading after a very deep fork. The finalized marks that remain let a fork below finality
/// name a height that still holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trail {
    /// Where reading began.
    start: Mark,
    /// Blocks read since, ascending.
    marks: Vec<Mark>,
    /// The newest verified block that the source has called final. It never falls.
    finalized: Option<BlockRef>,
    #[serde(default, skip_serializing_if = "Assurance::is_default")]
    pub(crate) assurance: Assurance,
}

impl From<Cursor> for Trail {
    fn from(start: Cursor) -> Self {
        let start = Mark { cursor: start, tally: Tally::default() };
        Self { start, marks: Vec::new(), finalized: None, assurance: Assurance::default() }
    }
}

impl Trail {
    /// A trail from blocks that the caller stored itself, ascending. It resumes after the last, and can
    /// go back as far as the first. `None` if there are no blocks.
    pub fn from_blocks(blocks: &[BlockRef]) -> Option<Self> {
        let mark = |block: &BlockRef| Mark { cursor: Cursor::after(*block), tally: Tally::default() };
        let (first, rest) = blocks.split_first()?;
        Some(Self { marks: rest.iter().map(mark).collect(), ..Cursor::after(*first).into() })
    }

    /// Where reading goes on.
    pub fn cursor(&self) -> Cursor {
        self.newest().cursor
    }

    /// The last event delivered.
    pub fn receipt(&self) -> Option<Position> {
        self.tally().last
    }

    /// Everything delivered so far.
    pub fn tally(&self) -> Tally {
        self.newest().tally
    }

    /// The newest verified block that is final.
    pub fn finalized(&self) -> Option<BlockRef> {
        self.finalized
    }

    /// The lowest place that a fork can send the consumer back to. What lies before it needs no undo.
    pub fn floor(&self) -> Cursor {
        self.marks[..self.final_marks()].last().unwrap_or(&self.start).cursor
    }

    /// Every block whose hash is known, ascending.
    pub fn known_blocks(&self) -> Vec<BlockRef> {
        let marked = std::iter::once(&self.start).chain(&self.marks).filter_map(|mark| mark.cursor.anchor());
        let mut blocks: Vec<_> = marked.chain(self.finalized).collect();
        blocks.sort_by_key(|block| block.height);
        blocks.dedup();
        blocks
    }

    /// A final block that `page` may part from, though it is anchored, as a backend's does that is stuck on a lost
    /// branch. That is the cursor's block if its hash is not known, or one past the cursor that is read again.
    pub(crate) fn unproven_final_height<B>(&self, page: &Page<B>) -> Option<u64> {
        let (cursor, end_height) = (self.cursor(), page.end()?.height()?);
        let unhashed = cursor.height().filter(|_| cursor.parent_hash.is_none() && !self.marks.is_empty());
        let ahead =
            self.finalized.filter(|block| block.height >= cursor.next_height && !page.blocks.contains(block));
        let height = unhashed.max(ahead.map(|block| block.height.min(end_height)));
        height.filter(|_| page.head.finalized_height() < height)
    }

    /// The newest place that it knows at or below `height`, with everything that was delivered before it.
    pub fn place_at(&self, height: u64) -> (Cursor, Tally) {
        let mark =
            self.marks.iter().rfind(|mark| mark.cursor.height() <= Some(height)).unwrap_or(&self.start);
        (mark.cursor, mark.tally)
    }

    /// The first height that it covers.
    pub(crate) fn start_height(&self) -> u64 {
        self.start.cursor.next_height
    }

    /// The fewest consecutive places that enclose `heights`, as far as it has got.
    pub(crate) fn places(&self, heights: Range<u64>) -> Vec<Place> {
        let marks = std::iter::once(&self.start).chain(&self.marks);
        let mut places = Vec::from_iter(marks.map(|mark| (mark.cursor, mark.tally)));
        places.truncate(places.partition_point(|(cursor, _)| cursor.next_height < heights.end) + 1);
        let first = places.partition_point(|(cursor, _)| cursor.next_height <= heights.start);
        places.split_off(first.saturating_sub(1))
    }

    /// Moves past `page`, which must follow the cursor.
    pub fn advance<B: Batch>(&mut self, page: &Page<B>) {
        self.advance_with_finality_up_to(page, u64::MAX);
    }

    /// The same, but no block above `final_height` becomes final.
    pub(crate) fn advance_with_finality_up_to<B: Batch>(&mut self, page: &Page<B>, final_height: u64) {
        let before = self.tally();
        let cursors = page
            .blocks
            .iter()
            .copied()
            .map(Cursor::after)
            .chain(page.unmarked_end_height.map(Cursor::after_height));
        self.marks.extend(
            cursors
                .map(|cursor| Mark { cursor, tally: before.plus(page.batch.tally(cursor.next_height - 1)) }),
        );
        // Finality counts only as far as we have verified: in a backfill, that is the cursor itself.
        let linked = page.head.finalized.and_then(|finalized| match self.cursor() {
            cursor if finalized.height < cursor.next_height => Some(finalized),
            cursor => cursor.anchor().or(page.blocks.last().copied()),
        });
        let linked = match linked {
            Some(block) if block.height > final_height => self.place_at(final_height).0.anchor(),
            linked => linked,
        };
        let is_ours = |block: BlockRef| {
            self.marks
                .iter()
                .filter_map(|mark| mark.cursor.anchor())
                .all(|ours| ours.height != block.height || ours == block)
        };
        if linked.map(|block| block.height) > self.finalized.map(|block| block.height)
            && linked.is_some_and(is_ours)
        {
            self.finalized = linked;
        }
        self.thin();
    }

    /// Forgets the orphaned block at `height` and all after it. Returns false, changing nothing, if
    /// that would pass finality or the start.
    pub(crate) fn retreat_below(&mut self, height: u64) -> bool {
        let fixed = [self.start.cursor.anchor(), self.finalized];
        let allowed = fixed.iter().flatten().all(|block| height > block.height);
        if allowed {
            self.marks.retain(|mark| mark.cursor.next_height <= height);
            self.assurance.truncate(self.cursor().next_height);
        }
        allowed
    }

    /// Goes back to a place that it has passed, past finality if need be.
    pub(crate) fn go_back_to(&mut self, (cursor, tally): Place) {
        self.marks.retain(|mark| mark.cursor.next_height < cursor.next_height);
        if cursor.next_height > self.start_height() {
            self.marks.push(Mark { cursor, tally });
        }
        self.forget_above(cursor.height());
    }

    /// Forgets what it knew of the blocks above `height`, whose marks have gone.
    fn forget_above(&mut self, height: Option<u64>) {
        if self.finalized.is_some_and(|finalized| Some(finalized.height) > height) {
            self.finalized = self.marks.iter().rev().find_map(|mark| mark.cursor.anchor());
        }
        self.assurance.truncate(self.cursor().next_height);
    }

    /// Goes back to `height` at a person's request, past finality if need be. `kept` counts the stored
    /// events at or below it.
    pub fn rewind(&mut self, height: u64, kept: Tally) {
        let was_final = |at: u64| self.finalized.is_some_and(|finalized| at <= finalized.height);
        let unmarked_final_row = kept.last.filter(|last| was_final(last.height));
        self.marks.retain(|mark| mark.cursor.height() <= Some(height));
        // No hash is kept for most final blocks, so this one mark is taken on trust.
        if let Some(last) = unmarked_final_row.filter(|last| last.height >= self.cursor().next_height) {
            self.marks.push(Mark { cursor: Cursor::after_height(last.height), tally: kept });
        }
        self.forget_above(Some(height));
    }

    /// Counts `batch` too, whose events lie behind the cursor.
    pub(crate) fn count_in<B: Batch>(&mut self, batch: &B) {
        for mark in &mut self.marks {
            mark.tally = mark.tally.plus(batch.tally(mark.cursor.next_height - 1));
        }
    }

    /// Makes it a trail that began at `height`, if that is lower than it did.
    pub(crate) fn lower_start(&mut self, height: u64) {
        self.start.cursor.next_height = self.start.cursor.next_height.min(height);
    }

    /// A trail from the same start that knows only these places, ascending, each with all that lies before it.
    /// The first must be final.
    pub fn through(&self, places: &[(Cursor, Tally)]) -> Self {
        let mut marks = Vec::from_iter(places.iter().map(|&(cursor, tally)| Mark { cursor, tally }));
        let finalized = self.finalized.into_iter().chain(marks.first().and_then(|mark| mark.cursor.anchor()));
        let finalized = finalized.max_by_key(|block| block.height);
        marks.retain(|mark| mark.cursor != self.start.cursor);
        marks.dedup();
        self.with(marks, finalized)
    }

    /// The same for a copy whose holder has no part in this one's dealings with its source.
    pub fn without_doubts(self) -> Self {
        Self { assurance: Assurance::default(), ..self }
    }

    fn with(&self, marks: Vec<Mark>, finalized: Option<BlockRef>) -> Self {
        let mut trail = Self { start: self.start, marks, finalized, assurance: self.assurance };
        trail.assurance.truncate(trail.cursor().next_height);
        trail
    }

    /// What is worth storing: the marks up to the receipt, and the final ones beyond it (the scan mark).
    pub(crate) fn durable(&self) -> Self {
        let through_receipt = match self.receipt() {
            Some(receipt) => 1 + self.marks.partition_point(|mark| mark.cursor.next_height <= receipt.height),
            None => 0,
        };
        let marks = self.marks[..through_receipt.max(self.final_marks()).min(self.marks.len())].to_vec();
        self.with(marks, self.finalized)
    }

    fn newest(&self) -> &Mark {
        self.marks.last().unwrap_or(&self.start)
    }

    fn final_marks(&self) -> usize {
        let finalized_height = self.finalized.map(|block| block.height);
        self.marks.partition_point(|mark| mark.cursor.height() <= finalized_height)
    }

    /// Keeps the floor, the dense marks, and of the rest the oldest in each stretch, where stretches
    /// double in length with the distance from the cursor.
    fn thin(&mut self) {
        let final_marks = self.final_marks();
        let dense_from = final_marks.max(self.marks.len().saturating_sub(DENSE_MARKS));
        let newest_height = self.cursor().next_height;
        let (mut place, mut kept_height) = (0, None);
        self.marks.retain(|mark| {
            place += 1;
            let height = mark.cursor.next_height;
            let stretch_bits = (newest_height - height).max(2).ilog2() - 1;
            let keep = place > dense_from
                || place == final_marks
                || kept_height.is_none_or(|kept: u64| kept >> stretch_bits != height >> stretch_bits);
            if keep {
                kept_height = Some(height);
            }
            keep
        });
    }
}
