//! How many blocks to ask for at once: shrink on a refusal, remember, and grow back.

use super::fault::{Fault, Kind};

/// About this much JSON for each call: few calls, and little memory with several in flight.
const TARGET_ANSWER_BYTES: u64 = 8 << 20;
const FIRST_WINDOW_BLOCKS: u64 = 100;
const WIDEST_WINDOW_BLOCKS: u64 = 10_000_000;
/// A limit that the provider stated is tried again only after this many calls at it.
const STATED_LIMIT_CALLS: u32 = 4096;

/// No provider cuts answers shorter than this.
const LEAST_SILENT_CAP_LOGS: usize = 10;

/// geth takes no more than this.
pub(crate) const ADDRESSES_PER_CALL: usize = 1000;

/// What an endpoint allows, as learned from its refusals. Shared by all that use it.
#[derive(Debug)]
pub(super) struct Limits {
    /// The most blocks to ask for in one call.
    pub span_blocks: u64,
    /// The most addresses to name in one call.
    pub addresses: usize,
    most_addresses_answered: usize,
    results: u64,
    longest_answer_logs: usize,
    widest_answered_blocks: u64,
    /// How many calls at the full span must succeed before a wider one is tried, and how many have.
    calls_before_probe: u32,
    calls_at_span: u32,
    probing: bool,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            span_blocks: WIDEST_WINDOW_BLOCKS,
            addresses: ADDRESSES_PER_CALL,
            most_addresses_answered: 1,
            results: u64::MAX,
            longest_answer_logs: LEAST_SILENT_CAP_LOGS,
            widest_answered_blocks: 0,
            calls_before_probe: 4,
            calls_at_span: 0,
            probing: false,
        }
    }
}

impl Limits {
    pub fn answered_addresses(&mut self, addresses: usize) {
        self.most_addresses_answered = self.most_addresses_answered.max(addresses.min(self.addresses));
    }

    /// Learns from the refusal of `blocks` blocks of `addresses` addresses. Returns whether those were to blame.
    pub fn refused_addresses(&mut self, addresses: usize, blocks: u64, fault: &Fault) -> bool {
        let named = addresses.min(self.addresses);
        // With no span left to blame, any wording at all may mean the addresses.
        let is_blamed = named > self.most_addresses_answered
            && (fault.kind == Kind::TooManyAddresses || (fault.kind == Kind::Refused && blocks == 1));
        if is_blamed {
            *self = Self {
                addresses: named / 2,
                longest_answer_logs: self.longest_answer_logs,
                ..Self::default()
            };
        }
        is_blamed
    }

    /// Whether an answer of this many logs may have been cut by a cap. One that is shorter than another from
    /// the same endpoint cannot have been.
    pub fn may_be_cut(&mut self, logs: usize) -> bool {
        self.longest_answer_logs = self.longest_answer_logs.max(logs);
        logs == self.longest_answer_logs
    }

    pub fn answered(&mut self, blocks: u64) {
        self.widest_answered_blocks = self.widest_answered_blocks.max(blocks);
        if blocks < self.span_blocks {
            return;
        }
        if std::mem::take(&mut self.probing) {
            self.calls_before_probe = 1;
        }
        self.calls_at_span += 1;
        if self.calls_at_span >= self.calls_before_probe {
            self.span_blocks = (self.span_blocks * 2).min(WIDEST_WINDOW_BLOCKS);
            (self.calls_at_span, self.probing) = (0, true);
        }
    }

    /// Learns from the refusal of `first..=last`. Returns whether the span was to blame, rather than what
    /// those blocks hold.
    pub fn refused(&mut self, first: u64, last: u64, fault: &Fault) -> bool {
        let blocks = last - first + 1;
        let numbers = fault.numbers().into_iter().filter(|number| ![first, last].contains(number));
        let stated = match fault.kind {
            Kind::SpanTooWide => numbers.rev().find(|number| (1..=blocks).contains(number)),
            // Any wording at all may mean the span, unless as wide a call has been answered.
            Kind::Refused if blocks > self.widest_answered_blocks => None,
            Kind::TooManyResults => {
                self.results = numbers.into_iter().find(|&number| number >= 100).unwrap_or(self.results);
                return false;
            }
            _ => return false,
        };
        // A limit equal to what was refused counts one end of the range less than we do.
        self.span_blocks =
            self.span_blocks.min(stated.map_or(blocks / 2, |limit| limit.min(blocks - 1))).max(1);
        self.calls_at_span = 0;
        if stated.is_some() {
            self.calls_before_probe = STATED_LIMIT_CALLS;
        } else if self.probing {
            self.calls_before_probe = (self.calls_before_probe * 4).clamp(16, 256);
        }
        self.probing = false;
        true
    }
}

/// How many blocks make a good answer for one filter, going by the last answers.
#[derive(Clone, Copy, Debug)]
pub(super) struct Window {
    pub blocks: u64,
    /// Calls left in which to grow gently, after a refusal.
    wary_calls: u32,
}

impl Default for Window {
    fn default() -> Self {
        Self { blocks: FIRST_WINDOW_BLOCKS, wary_calls: 0 }
    }
}

impl Window {
    pub fn answered(&mut self, blocks: u64, logs: usize, bytes: usize, limits: &Limits) {
        let fitting = |room: u64, used: usize| (blocks as f64 * room as f64 / used.max(1) as f64) as u64;
        let fits = fitting(TARGET_ANSWER_BYTES, bytes).min(fitting(limits.results / 4 * 3, logs));
        // An answer that is shorter than the longest needs no check for a cap.
        let is_near_target = bytes as u64 > TARGET_ANSWER_BYTES / 4 * 3;
        let fits = if is_near_target {
            fits.min(fitting(limits.longest_answer_logs as u64 / 16 * 15, logs))
        } else {
            fits
        };
        let grown =
            if self.wary_calls > 0 { self.blocks + self.blocks.div_ceil(10) } else { self.blocks * 8 };
        // A few blocks at the tip say little about a long range, so they widen the window only so far.
        let ceiling = grown.min(self.blocks.max(blocks * 64));
        self.blocks = fits.min(ceiling).clamp(1, WIDEST_WINDOW_BLOCKS);
        self.wary_calls = self.wary_calls.saturating_sub(1);
    }

    pub fn refused(&mut self, blocks: u64) {
        (self.blocks, self.wary_calls) = (self.blocks.min(blocks / 2).max(1), 12);
    }
}
