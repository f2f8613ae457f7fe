//! The ordinals that a plan's terms allow, found by seeking in the directory and in the tail.

use crate::store::{
    Snapshot,
    directory::Run,
    tail::{Chunk, PLACE_BITS},
};
use counterfoil_core::{Plan, Result, Term};
use std::{cmp::Reverse, collections::BinaryHeap};

/// Stands for "no more".
const NONE: u64 = u64::MAX;

/// A stretch of ordinals with postings of its own.
#[derive(Clone, Copy)]
enum Stretch<'a> {
    Sealed(&'a Run),
    Tail(&'a Chunk),
}

pub(super) struct Candidates<'a> {
    snapshot: &'a Snapshot,
    plan: &'a Plan,
    /// The stretch in hand: where it ends, and the plan's alternatives in it.
    end_ordinal: u64,
    alternatives: Vec<Alternative<'a>>,
    /// How many more times the groups of an alternative may leap past each other.
    leaps_left: u32,
    /// The lowest ordinal at which a search was given up. What lies past it is not known.
    pub gave_up_at: u64,
}

impl<'a> Candidates<'a> {
    pub fn new(snapshot: &'a Snapshot, plan: &'a Plan, most_leaps: u32) -> Self {
        Self {
            snapshot,
            plan,
            end_ordinal: 0,
            alternatives: Vec::new(),
            leaps_left: most_leaps,
            gave_up_at: NONE,
        }
    }

    /// The lowest ordinal from `from` on that may match. `from` must not fall from call to call.
    pub fn seek(&mut self, mut from: u64) -> Result<Option<u64>> {
        loop {
            if from >= self.end_ordinal && !self.enter_stretch(from) {
                return Ok(None);
            }
            let mut lowest = NONE;
            for alternative in &mut self.alternatives {
                lowest = lowest.min(alternative.seek(from, &mut self.leaps_left, &mut self.gave_up_at)?);
            }
            if lowest != NONE {
                return Ok(Some(lowest));
            }
            from = self.end_ordinal;
        }
    }

    fn enter_stretch(&mut self, ordinal: u64) -> bool {
        let Snapshot { runs, tail, .. } = self.snapshot;
        let run = runs.get(runs.partition_point(|run| run.extent.ordinals.end <= ordinal));
        let chunk = tail.get(tail.partition_point(|chunk| chunk.extent.ordinals.end <= ordinal));
        let stretch;
        (stretch, self.end_ordinal) = match (run, chunk) {
            (Some(run), _) => (Stretch::Sealed(run), run.extent.ordinals.end),
            (_, Some(chunk)) => (Stretch::Tail(chunk), chunk.extent.ordinals.end),
            _ => return false,
        };
        let group = |terms: &'a Vec<Term>| Group {
            stretch,
            unopened: terms,
            postings: Vec::new(),
            by_next: BinaryHeap::new(),
        };
        self.alternatives = self
            .plan
            .iter()
            .map(|groups| Alternative { groups: groups.iter().map(group).collect(), next: None })
            .collect();
        true
    }
}

/// The ordinals that all of its groups have.
struct Alternative<'a> {
    groups: Vec<Group<'a>>,
    next: Option<u64>,
}

impl Alternative<'_> {
    fn seek(&mut self, mut from: u64, leaps_left: &mut u32, gave_up_at: &mut u64) -> Result<u64> {
        if let Some(next) = self.next.filter(|next| *next >= from) {
            return Ok(next);
        }
        let mut agreeing = 0;
        for place in (0..self.groups.len()).cycle() {
            let found = self.groups[place].seek(from)?;
            agreeing = if found == from { agreeing + 1 } else { 1 };
            from = found;
            if agreeing == self.groups.len() || from == NONE {
                break;
            }
            let Some(left) = leaps_left.checked_sub(1) else {
                *gave_up_at = from.min(*gave_up_at);
                break;
            };
            *leaps_left = left;
        }
        Ok(*self.next.insert(from))
    }
}

/// The ordinals that any of its terms has.
struct Group<'a> {
    stretch: Stretch<'a>,
    unopened: &'a [Term],
    postings: Vec<Postings<'a>>,
    by_next: BinaryHeap<Reverse<(u64, usize)>>,
}

impl Group<'_> {
    fn seek(&mut self, from: u64) -> Result<u64> {
        for term in std::mem::take(&mut self.unopened) {
            let mut postings = Postings::new(self.stretch, term.key());
            let next = postings.seek(from)?;
            if next != NONE {
                self.by_next.push(Reverse((next, self.postings.len())));
                self.postings.push(postings);
            }
        }
        while let Some(mut lowest) = self.by_next.peek_mut() {
            let Reverse((next, place)) = *lowest;
            if next >= from {
                return Ok(next);
            }
            *lowest = Reverse((self.postings[place].seek(from)?, place));
        }
        Ok(NONE)
    }
}

/// One term's ordinals.
enum Postings<'a> {
    Sealed { run: &'a Run, key: u64, ordinals: Vec<u64>, place: usize },
    Tail { first_ordinal: u64, key: u64, rest: &'a [u64] },
}

impl<'a> Postings<'a> {
    fn new(stretch: Stretch<'a>, key: u64) -> Self {
        match stretch {
            Stretch::Sealed(run) => Self::Sealed { run, key, ordinals: Vec::new(), place: 0 },
            Stretch::Tail(chunk) => {
                Self::Tail { first_ordinal: chunk.extent.ordinals.start, key, rest: &chunk.postings }
            }
        }
    }

    fn seek(&mut self, from: u64) -> Result<u64> {
        Ok(match self {
            Self::Sealed { run, key, ordinals, place } => {
                if ordinals.last().is_none_or(|last| *last < from) {
                    run.look_up(*key, from, ordinals)?;
                    *place = 0;
                }
                *place += count_below(&ordinals[*place..], from);
                ordinals.get(*place).copied().unwrap_or(NONE)
            }
            Self::Tail { first_ordinal, key, rest } => {
                *rest = &rest[count_below(rest, *key << PLACE_BITS | from.saturating_sub(*first_ordinal))..];
                let posting = rest.first().filter(|posting| *posting >> PLACE_BITS == *key);
                posting.map_or(NONE, |posting| *first_ordinal + posting % (1 << PLACE_BITS))
            }
        })
    }
}

/// How many of `sorted` are below `bound`. Most seeks go only a short way, so those are tried first.
#[inline]
fn count_below(sorted: &[u64], bound: u64) -> usize {
    let near = sorted.iter().take(8).position(|&value| value >= bound);
    near.unwrap_or_else(|| sorted.partition_point(|&value| value < bound))
}
