//! What a provider's refusal means.
//!
//! No code or status decides alone: -32005 is both "slow down" and "ask for less". Nor is a wording more than a hint
//! at what to try first: whatever a refusal says, the call is tried again, and smaller if it can be.

use counterfoil_core::Error;
use std::time::Duration;

/// A failed call. The text is safe to show.
#[derive(Clone, Debug)]
pub(super) struct Fault {
    pub kind: Kind,
    pub text: String,
    /// The numbers in the provider's words, one of which may be its limit.
    pub numbers: Vec<u64>,
    /// Whether its code is JSON-RPC's for an internal error, which says nothing of the question.
    pub is_internal: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    /// Ask for fewer blocks.
    SpanTooWide,
    /// Ask for less: these blocks hold too much.
    TooManyResults,
    /// Name fewer addresses in a call.
    TooManyAddresses,
    /// Put fewer calls in a batch.
    BatchTooLarge,
    /// Wait, for this long if the provider said.
    SlowDown(Option<Duration>),
    /// The node has dropped this history.
    Pruned,
    /// The node has not got this block, or no longer has it.
    UnknownBlock,
    /// The URL or its key is not accepted.
    Denied,
    /// No answer came in time. The question may have been too large.
    TimedOut,
    /// The endpoint is down, or its answer made no sense.
    Broken,
    /// The node refused, in words that we do not know.
    Refused,
    /// The node's answer cannot be read, or cannot be known to be whole.
    Unproven,
    /// The answers were of different branches, or not of the one that was read before.
    Forked,
    /// The node has just been caught leaving out logs, so the read must be done again, more strictly.
    Caught,
    /// No endpoint and no wait can help.
    Fatal,
}

const SLOW_DOWN: &[&str] = &[
    "rate limit",
    "rate-limit",
    "ratelimit",
    "rate exceeded",
    "too many requests",
    "request limit",
    "request count",
    "compute units",
    "credits",
    "capacity",
    "quota",
    "reached the free tier",
    "too many concurrent",
    "throughput",
];
const TOO_MANY_RESULTS: &[&str] =
    &["results", "many logs", "logs matched", "response size", "response too large", "response is too big"];
const SPAN_TOO_WIDE: &[&str] = &["range", "blocks distance", "many blocks", "at most", "requested blocks"];
const PRUNED: &[&str] = &["pruned", "history unavailable", "earliest available", "archive"];
const UNKNOWN_BLOCK: &[&str] =
    &["beyond current head", "header not found", "unknown block", "block not found"];
const BROKEN: &[&str] = &["no nodes available", "no backend is"];

impl Kind {
    /// Reads an HTTP status, a JSON-RPC code and a message together.
    pub fn of(status: u16, code: Option<i64>, message: &str, retry_after: Option<Duration>) -> Self {
        let message = message.to_lowercase();
        let says = |phrases: &[&str]| phrases.iter().any(|phrase| message.contains(phrase));
        match (status, code) {
            // A proxy's page may hold any word at all.
            (500..=503 | 505..=523 | 525.., None) if retry_after.is_none() => Self::Broken,
            _ if says(PRUNED) || code == Some(4444) => Self::Pruned,
            _ if says(UNKNOWN_BLOCK) => Self::UnknownBlock,
            _ if says(TOO_MANY_RESULTS) => Self::TooManyResults,
            _ if says(SLOW_DOWN) => Self::SlowDown(retry_after.or_else(|| stated_wait(&message))),
            _ if says(&["addresses"]) => Self::TooManyAddresses,
            _ if says(&["batch"]) => Self::BatchTooLarge,
            _ if says(SPAN_TOO_WIDE) => Self::SpanTooWide,
            (402 | 429, _) | (_, Some(429 | 1008 | -32007 | -32009 | -32090)) => {
                Self::SlowDown(retry_after.or_else(|| stated_wait(&message)))
            }
            _ if retry_after.is_some() => Self::SlowDown(retry_after),
            (408 | 504 | 524, _) => Self::TimedOut,
            // From a proxy, those words are of its own connection.
            (200, _) if says(&["timed out", "timeout"]) => Self::TimedOut,
            (401 | 403 | 404, _) => Self::Denied,
            _ if says(BROKEN) || code == Some(-32055) => Self::Broken,
            (400 | 413, _) | (_, Some(_)) => Self::Refused,
            _ => Self::Broken,
        }
    }
}

impl Fault {
    pub fn new(kind: Kind, text: String) -> Self {
        Self { kind, text, numbers: Vec::new(), is_internal: false }
    }

    pub fn forked() -> Self {
        Self::new(Kind::Forked, Error::Unanchored.to_string())
    }

    /// The same, with what the user can do about it.
    pub fn advising(self, cure: &str) -> Self {
        Self { text: format!("{}. {cure}", self.text.trim_end_matches('.')), ..self }
    }

    /// The same, for a call that any working node answers, so that no denial of it is for good.
    pub fn into_outage(self) -> Self {
        if self.is_denial() { Self { kind: Kind::Broken, ..self } } else { self }
    }

    /// Whether the node answered, and said that it lacks or withholds what was asked for.
    pub fn is_denial(&self) -> bool {
        self.may_be_size() || matches!(self.kind, Kind::Pruned | Kind::UnknownBlock | Kind::Denied)
    }

    /// Whether a smaller question might be answered at once.
    pub fn may_be_size(&self) -> bool {
        matches!(
            self.kind,
            Kind::SpanTooWide
                | Kind::TooManyResults
                | Kind::TooManyAddresses
                | Kind::BatchTooLarge
                | Kind::Refused
        )
    }

    /// The limit on blocks that it states, if it refuses those from `first` to `last` for their number.
    pub fn stated_span(&self, first: u64, last: u64) -> Option<u64> {
        let blocks = last - first + 1;
        let may_be_limit = |number: &&u64| ![first, last].contains(number) && (1..=blocks).contains(*number);
        let stated = self.numbers.iter().rfind(may_be_limit).filter(|_| self.kind == Kind::SpanTooWide)?;
        // A limit equal to what was refused counts one end of the range less than we do.
        Some(*stated.min(&(blocks - 1)))
    }

    /// How long the provider asks us to wait.
    pub fn wait(&self) -> Duration {
        if let Kind::SlowDown(Some(wait)) = self.kind { wait } else { Duration::ZERO }
    }
}

/// The decimal numbers in a provider's words, reading `10,000` and `10k` as people do.
pub(super) fn numbers_in(message: &str) -> Vec<u64> {
    let number = |word: &str| {
        let word = word.replace(',', "").to_lowercase();
        let (digits, scale) = word.strip_suffix('k').map_or((word.as_str(), 1), |digits| (digits, 1000));
        digits.parse::<u64>().ok()?.checked_mul(scale)
    };
    message.split(|c: char| !c.is_ascii_alphanumeric() && c != ',').filter_map(number).take(16).collect()
}

/// The wait in "retry in 10s", "retry in 10m0s" or "try again in 4ms".
fn stated_wait(message: &str) -> Option<Duration> {
    let (_, rest) = message.split_once("retry in ").or_else(|| message.split_once("again in "))?;
    let (digits, unit) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit())?);
    let unit_ms = [("ms", 1), ("s", 1000), ("m", 60_000), ("h", 3_600_000)];
    let (_, unit_ms) = unit_ms.iter().find(|(name, _)| unit.trim_start().starts_with(name))?;
    Some(Duration::from_millis(digits.parse::<u64>().ok()?.checked_mul(*unit_ms)?))
}

#[cfg(test)]
mod tests {
    use super::{Fault, Kind, Kind::*};
    use std::time::Duration;

    /// Each line is a status, a code or `-`, the limit in blocks that is stated or `-`, and the provider's words.
    fn expect(table: &str, is_right: impl Fn(Kind) -> bool) {
        for line in table.trim().lines() {
            let [status, code, limit, message] = Vec::from_iter(line.trim().splitn(4, ' '))[..] else {
                panic!("{line}")
            };
            let fault = Fault {
                kind: Kind::of(status.parse().unwrap(), code.parse().ok(), message, None),
                text: String::new(),
                numbers: super::numbers_in(message),
                is_internal: false,
            };
            assert!(is_right(fault.kind), "{line}: {:?}", fault.kind);
            if let Ok(limit) = limit.parse::<u64>() {
                assert_eq!(fault.stated_span(7_000_000, 7_999_999), Some(limit), "{line}");
            }
        }
    }

    #[test]
    fn providers_that_want_fewer_blocks() {
        let table = "
            400 -32600 10 Under the Free tier plan, you can make eth_getLogs requests with up to a 10 block range. Based on your parameters, this block range should work: [0xA, 0xB].
            400 -32600 500 You can make eth_getLogs requests with up to a 500 block range.
            200 -32602 10000 range 1000000 exceeds limit of 10000
            413 -32614 10000 eth_getLogs is limited to a 10,000 range
            413 - 10000 eth_getLogs and eth_newFilter are limited to a 10,000 blocks range
            200 -32600 - block range is too wide
            200 - 10000 maximum [from, to] blocks distance: 10000
            200 - 800 Max range: 800
            200 35 10000 ranges over 10000 blocks are not supported on freetier
            200 - 50000 exceed maximum block range: 50000
            200 - - Block range limit exceeded.
            200 - 1000 please limit the query to at most 1000 blocks
            200 - 1024 eth_getLogs is limited to 1024 block range
            200 - 1000 eth_getLogs is limited to a 1000 blocks range
            200 - 100 Maximum allowed number of requested blocks is 100
            200 - 10000 eth_getLogs range is too large, max is 10k blocks
            200 - - block range too large
            200 - - Block range is too large
            200 - 2048 requested too many blocks from 7000000 to 7999999, maximum is set to 2048
            200 -32000 5000 block range is larger than max block range, block range = 5120, max block range = 5000
            200 -32012 - range too large
            200 -32602 2000 exceed maximum block range 2000
            200 -32602 100000 query exceeds max block range 100000
            200 -32602 1000 query block range exceeds server limit, narrow your filter: 1000
            200 -32005 - Requested range exceeds maximum RPC range limit
            200 - 1024 block range is too wide (maximum 1024)";
        expect(table, |kind| kind == SpanTooWide);
    }

    #[test]
    fn providers_that_want_less_of_something_else() {
        let table = "
            200 - - Log response size exceeded.
            200 -32005 - query returned more than 10000 results. Try with this block range [0xA, 0xB]
            200 - - query exceeds max results
            200 - - response size should not greater than 2097152 bytes
            200 - - backend response too large
            200 - - logs matched by query exceeds limit of 10000
            200 -32003 - response too large
            200 -32602 - query exceeds max results 20000, retry with the range 5-9
            200 -32008 - Response is too big
            200 -32602 - query returns too many logs, narrow your filter: 20000
            200 -32005 - Too many logs requested. Max logs per response is 20000.
            200 -32602 - Query returned more than 10000 results. Try with this block range [0xA, 0xB].";
        expect(table, |kind| kind == TooManyResults);
        expect("200 -32000 - exceed max addresses or topics per search position", |kind| {
            kind == TooManyAddresses
        });
        expect("200 - - batch too large\n200 -32005 - Number of requests exceeds max batch size", |kind| {
            kind == BatchTooLarge
        });
    }

    #[test]
    fn providers_that_want_us_to_wait() {
        let table = "
            200 429 - Your app has exceeded its compute units per second capacity.
            200 -32016 - over rate limit
            200 -32005 - project ID request rate exceeded
            200 -32005 - daily request count exceeded, request rate limited
            200 -32007 - 100/second request limit reached
            200 -32012 - credits limited to 6000/sec
            200 -32009 - no reason
            429 - - no reason
            200 -32005 - rate limit
            200 1008 - Too many concurrent requests
            402 - - Monthly capacity limit
            402 - - You have reached the free tier";
        expect(table, |kind| kind == SlowDown(None));
        for (hint, wait_ms) in
            [("retry in 10s", 10_000), ("retry in 10m0s", 600_000), ("try again in 4ms", 4)]
        {
            let line = format!("429 -32090 - Too many requests, reason: call rate limit exhausted, {hint}");
            expect(&line, |kind| kind == SlowDown(Some(Duration::from_millis(wait_ms))));
        }
        expect(
            "200 -32055 - No nodes available\n200 - - no backend is currently healthy to serve traffic\n502 - - <html>",
            |kind| kind == Broken,
        );
        expect(
            "200 -32602 - block range extends beyond current head block\n200 -32000 - header not found",
            |kind| kind == UnknownBlock,
        );
        let table = "
            200 4444 - pruned history unavailable
            403 -32002 - Archive, Debug and Trace requests are not available on your current plan.";
        expect(table, |kind| kind == Pruned);
        let table = "
            200 -32002 - request timed out
            200 -32016 - eth_getLogs request was canceled due to enabled timeout.";
        expect(table, |kind| kind == TimedOut);
        expect("522 - - <title>Connection timed out</title> in range 5", |kind| kind == Broken);
    }
}
