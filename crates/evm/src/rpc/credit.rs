//! How far an endpoint is believed, and what becomes of that when it is caught leaving out logs.

use super::{
    fault::{Fault, Kind},
    node::Node,
};
use counterfoil_core::Doubt;
use parking_lot::Mutex;
use std::{collections::BTreeSet, time::Duration};
use tokio::time::Instant;

/// An endpoint is believed as at first after this long with no short answer.
const PROBATION: Duration = Duration::from_secs(6 * 3600);
/// A backend that was seen to lag is reckoned with for this long.
const LAG_MEMORY: Duration = Duration::from_secs(1800);
/// How far behind the tip a backend is taken to be able to lag: at first, and at most once one has been seen to.
const LAG_BLOCKS: (u64, u64) = (512, 8192);
/// A backend this near the tip is only a moment late, as any may be.
pub(super) const USUAL_LAG_BLOCKS: u64 = 16;
/// A caught endpoint is asked until the chance that every answer was short is below this.
const ACCEPTED_RISK: f64 = 1e-6;
const MOST_ASKINGS: u32 = 16;
const MOST_DOUBTS_KEPT: usize = 16;

/// How an endpoint's answers are checked. Each step is taken when the one before has let a short answer through.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Strictness {
    /// Silence and the ends of an answer are asked about twice.
    #[default]
    Usual,
    /// Everything is asked twice, and silence as often as its rate of short answers calls for.
    Repeated,
    /// The same, in calls that have no lists of alternatives.
    Plain,
    /// Every header is read, and the receipts of each block whose bloom allows a wanted log.
    Receipts,
}

#[derive(Default)]
pub(super) struct Credit {
    strictness: Strictness,
    was_short_at: Option<Instant>,
    /// Answers about blocks that have logs, and how many of them were short.
    answers: u32,
    short_answers: u32,
    /// The length of its longest answer. One that is shorter cannot have been cut by a cap that all are subject to.
    pub longest_logs: usize,
    /// That length when a longer answer was last sought.
    pub probed_logs: usize,
    /// The lengths at which it has cut answers.
    pub caps: BTreeSet<usize>,
    /// Whether a block has had a log that its bloom lacks.
    pub has_short_blooms: bool,
    /// Whether a block with no logs has had a bloom with bits set.
    pub has_idle_blooms: bool,
    /// The most that a backend has been seen to lag, and when one last was.
    lag: Option<(u64, Instant)>,
}

impl Credit {
    /// Whether an answer of this many logs may have been cut by a cap.
    pub fn may_be_cut(&self, logs: usize) -> bool {
        logs > 0 && (logs >= self.longest_logs || self.caps.contains(&logs))
    }

    pub fn count_answer(&mut self, is_short: bool) {
        if self.answers == 10_000 {
            self.answers /= 2;
            self.short_answers /= 2;
        }
        self.answers += 1;
        self.short_answers += u32::from(is_short);
        self.was_short_at = is_short.then(Instant::now).or(self.was_short_at);
    }

    /// The share of its answers that are short, erring on the high side while they are few.
    fn short_share(&self) -> f64 {
        f64::from(self.short_answers + 2) / f64::from(self.answers + 8)
    }

    /// How many times a caught endpoint must be silent about a block.
    pub fn askings(&self) -> u32 {
        (ACCEPTED_RISK.log(self.short_share().min(0.9)).ceil() as u32).clamp(3, MOST_ASKINGS)
    }

    /// Whether so many of its answers are short that asking again is no use.
    pub fn is_mostly_short(&self) -> bool {
        self.short_answers >= 16 && self.short_share() > 0.45
    }

    /// The most that a backend has lately been seen to lag, if that is more than is usual.
    pub fn lag_seen(&self) -> Option<u64> {
        self.lag.filter(|(_, seen_at)| seen_at.elapsed() < LAG_MEMORY).map(|(blocks, _)| blocks)
    }

    /// This near the tip, a backend may have nothing, or a branch that has lost.
    pub fn doubtful_blocks(&self) -> u64 {
        (self.lag_seen().unwrap_or(0) * 2).clamp(LAG_BLOCKS.0, LAG_BLOCKS.1)
    }
}

/// The times that any endpoint of a chain put earlier pages in doubt.
#[derive(Default)]
pub(super) struct Doubts(Mutex<Vec<Doubt>>);

impl Doubts {
    pub fn list(&self) -> Vec<Doubt> {
        self.0.lock().clone()
    }

    /// Puts the blocks from `from_height` on in doubt or, with none, all that were read less strictly than now.
    pub fn raise(&self, from_height: Option<u64>, reason: String) {
        let mut doubts = self.0.lock();
        let number = doubts.last().map_or(0, |last| last.number) + 1;
        doubts.push(Doubt { number, from_height, reason });
        if doubts.len() > MOST_DOUBTS_KEPT {
            let oldest = doubts.remove(0);
            doubts[0].from_height = doubts[0].from_height.min(oldest.from_height);
        }
    }
}

impl Node {
    pub fn strictness(&self) -> Strictness {
        let mut credit = self.credit.lock();
        if credit.was_short_at.take_if(|at| at.elapsed() > PROBATION).is_some() {
            *credit = Credit { longest_logs: credit.longest_logs, lag: credit.lag, ..Credit::default() };
            self.client.remote.vitals.set_caught(None);
        }
        credit.strictness
    }

    /// Hears that it did `what`, which calls for at least this `strictness`. Returns the fault that ends the read.
    pub fn catch(&self, strictness: Strictness, what: &str) -> Fault {
        let fault = self.fault(Kind::Caught, what);
        let mut credit = self.credit.lock();
        credit.was_short_at = Some(Instant::now());
        if strictness > credit.strictness {
            if credit.strictness > Strictness::Usual {
                // Its answers to the questions that are asked from now on may be better.
                credit.answers = 0;
                credit.short_answers = 0;
            }
            credit.strictness = strictness;
            let check = match strictness {
                Strictness::Usual | Strictness::Repeated => "by asking again",
                Strictness::Plain => "by asking again, for one event at a time",
                Strictness::Receipts => "against every block's header and receipts, which takes many calls",
            };
            tracing::warn!(
                "{}. It was caught answering short, so all that it says is now checked {check}",
                fault.text
            );
            self.client.remote.vitals.set_caught(Some(fault.text.clone()));
            self.doubts.raise(None, format!("{}, and was caught", fault.text));
        }
        fault
    }

    /// Takes note of a backend that had no block above `height`, though the chain has.
    pub fn saw_backend_at(&self, height: u64) {
        let lag_blocks = self.tip.highest().saturating_sub(height);
        if !(USUAL_LAG_BLOCKS..=LAG_BLOCKS.1).contains(&lag_blocks) {
            return;
        }
        let was_doubtful = self.credit.lock().doubtful_blocks();
        self.expect_lag(lag_blocks);
        if lag_blocks > was_doubtful {
            let reason = self.client.describe(&format!("has a backend that is {lag_blocks} blocks behind"));
            self.doubts.raise(Some(height + 1), reason);
        }
    }

    /// From now on, and for a while, blocks near the tip are tied to their hashes at any cost.
    pub fn expect_lag(&self, blocks: u64) {
        let mut credit = self.credit.lock();
        credit.lag = Some((blocks.max(credit.lag_seen().unwrap_or(0)), Instant::now()));
    }
}
