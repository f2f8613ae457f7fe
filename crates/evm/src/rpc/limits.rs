//! How much to ask for at once. A limit is believed when it repeats, and is probed upwards again later.

use tokio::time::Instant;

/// About this much JSON for each call: few calls, and little memory with several in flight.
const TARGET_ANSWER_BYTES: u64 = 8 << 20;
const FIRST_WINDOW_BLOCKS: u64 = 100;
const WIDEST_WINDOW_BLOCKS: u64 = 10_000_000;
/// geth takes no more than this.
pub(crate) const ADDRESSES_PER_CALL: usize = 1000;
const CALLS_PER_BATCH: u64 = 100;

/// A limit is probed after this many calls at it. Each probe that fails multiplies that by four, up to the second.
const CALLS_BEFORE_PROBE: (u32, u32) = (4, 512);
/// A limit on results is forgotten after this many calls.
const CALLS_UNDER_RESULTS_LIMIT: u32 = 128;

/// What an endpoint allows. Shared by all that use it.
pub(super) struct Limits {
    pub span_blocks: Limit,
    pub addresses: Limit,
    pub batch_calls: Limit,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            span_blocks: Limit::new(WIDEST_WINDOW_BLOCKS),
            addresses: Limit::new(ADDRESSES_PER_CALL as u64),
            batch_calls: Limit::new(CALLS_PER_BATCH),
        }
    }
}

/// A size that was refused, where a smaller one was then answered.
#[derive(Clone, Copy)]
pub(super) struct Refusal {
    size: u64,
    /// When the first refused request was sent.
    asked_at: Instant,
    /// The limit that the provider's words gave.
    stated: Option<u64>,
}

impl Refusal {
    /// The refusal of `size`, in a run of tries that may have had an `earlier` one.
    pub fn after(earlier: Option<Self>, size: u64, asked_at: Instant, stated: Option<u64>) -> Self {
        Self { size, asked_at: earlier.map_or(asked_at, |earlier| earlier.asked_at), stated }
    }

    /// The least size that is known to be too much, now that `answered` has worked.
    fn least_refused(&self, answered: u64) -> u64 {
        if self.stated == Some(answered) { answered + 1 } else { self.size }
    }
}

/// The most of something that an endpoint takes in one request.
pub(super) struct Limit {
    ceiling: u64,
    believed: u64,
    /// The least size above that which was refused.
    refused: Option<u64>,
    /// A single refusal, which may have been a passing fault: its size, the size that worked, and when that did.
    suspected: Option<(u64, u64, Instant)>,
    calls_at_limit: u32,
    calls_before_probe: u32,
}

impl Limit {
    fn new(ceiling: u64) -> Self {
        Self {
            ceiling,
            believed: ceiling,
            refused: None,
            suspected: None,
            calls_at_limit: 0,
            calls_before_probe: CALLS_BEFORE_PROBE.0,
        }
    }

    pub fn believed(&self) -> u64 {
        self.believed
    }

    /// How much of `wanted` to ask for now. Now and then that is more than the limit, to see if it has risen.
    pub fn allow(&mut self, wanted: u64) -> u64 {
        if wanted > self.believed && self.calls_at_limit >= self.calls_before_probe {
            self.calls_at_limit = 0;
            let probe =
                self.unexplored().map_or(self.believed * 2, |refused| self.believed.midpoint(refused));
            return wanted.min(probe).min(self.ceiling);
        }
        wanted.min(self.believed)
    }

    /// The size that was refused, if the true limit may be well between the believed one and that.
    fn unexplored(&self) -> Option<u64> {
        self.refused.filter(|refused| *refused > self.believed + 1 + self.believed / 10)
    }

    /// What to try after a refusal of `size`, which must be above 1.
    pub fn after_refusal(&self, size: u64, stated: Option<u64>) -> u64 {
        let known = [Some(self.believed), stated, self.suspected.map(|(_, worked, _)| worked)];
        known.into_iter().flatten().find(|known| (1..size).contains(known)).unwrap_or(size / 2)
    }

    /// Learns from the answer to a request of `size`, which came after `refusal` or at the first try.
    pub fn answered(&mut self, size: u64, refusal: Option<Refusal>) {
        self.suspected.take_if(|(refused, ..)| size >= *refused);
        match refusal {
            None if size > self.believed => {
                self.believed = size;
                self.refused.take_if(|refused| size >= *refused);
                self.calls_before_probe = CALLS_BEFORE_PROBE.0;
                self.calls_at_limit = CALLS_BEFORE_PROBE.0;
            }
            None => self.calls_at_limit += u32::from(size > self.believed / 2),
            Some(refusal) if refusal.size > self.believed => {
                let factor = if self.unexplored().is_some() { 1 } else { 4 };
                self.calls_before_probe = (self.calls_before_probe * factor).min(CALLS_BEFORE_PROBE.1);
                self.refused = Some(refusal.size.min(self.refused.unwrap_or(u64::MAX)));
            }
            // Requests that were refused side by side are one piece of evidence.
            Some(refusal) => match self.suspected {
                Some((_, worked, at)) if at <= refusal.asked_at => {
                    self.believed = size.max(worked).min(refusal.size - 1);
                    self.refused = Some(refusal.least_refused(self.believed));
                    self.suspected = None;
                    self.calls_at_limit = 0;
                }
                Some(_) => {}
                None => self.suspected = Some((refusal.size, size, Instant::now())),
            },
        }
    }
}

/// How many blocks make a good answer for one filter, going by the last answers.
#[derive(Clone, Copy, Debug)]
pub(super) struct Window {
    pub blocks: u64,
    /// Whether every block of the last answer had logs.
    pub is_dense: bool,
    /// Calls left in which to grow gently, after a refusal.
    wary_calls: u32,
    /// The most logs that a refusal said an answer may have, and for how many more calls that is heeded.
    most_logs: Option<(u64, u32)>,
}

impl Default for Window {
    fn default() -> Self {
        Self { blocks: FIRST_WINDOW_BLOCKS, is_dense: false, wary_calls: 0, most_logs: None }
    }
}

/// The size of one answer.
pub(super) struct AnswerSize {
    pub blocks: u64,
    pub logs: usize,
    pub bytes: usize,
}

impl Window {
    /// `longest_logs` is the length of the endpoint's longest answer, and `cap_logs` that at which it cuts answers.
    pub fn answered(&mut self, size: &AnswerSize, longest_logs: usize, cap_logs: Option<usize>) {
        let fitting = |room: u64, used: usize| (size.blocks as f64 * room as f64 / used.max(1) as f64) as u64;
        let mut fits = fitting(TARGET_ANSWER_BYTES, size.bytes);
        for most_logs in
            self.most_logs.map(|(logs, _)| logs).into_iter().chain(cap_logs.map(|logs| logs as u64))
        {
            fits = fits.min(fitting(most_logs * 3, size.logs * 4));
        }
        // An answer that is shorter than the longest needs no check for a cap.
        if size.bytes as u64 > TARGET_ANSWER_BYTES / 4 * 3 {
            fits = fits.min(fitting(longest_logs as u64 / 16 * 15, size.logs));
        }
        let grown = if self.wary_calls > 0 { self.blocks + self.blocks.div_ceil(4) } else { self.blocks * 8 };
        // A few blocks at the tip say little about a long range, so they widen the window only so far.
        let ceiling = grown.min(self.blocks.max(size.blocks * 64));
        self.blocks = fits.min(ceiling).clamp(1, WIDEST_WINDOW_BLOCKS);
        self.wary_calls = self.wary_calls.saturating_sub(1);
        self.most_logs = self.most_logs.and_then(|(logs, calls)| Some((logs, calls.checked_sub(1)?)));
    }

    /// Hears that `blocks` blocks hold too much, or take too long. `numbers` are those in the provider's words.
    pub fn refused(&mut self, blocks: u64, numbers: &[u64]) {
        self.blocks = self.blocks.min(blocks / 2).max(1);
        self.wary_calls = 8;
        let stated = numbers.iter().find(|number| (100..=1_000_000).contains(*number));
        self.most_logs = stated.map(|logs| (*logs, CALLS_UNDER_RESULTS_LIMIT)).or(self.most_logs);
    }
}
