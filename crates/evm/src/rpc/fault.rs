//! What a provider's refusal means.
//!
//! No code or status decides alone: -32005 is both "slow down" and "ask for less".

use counterfoil_core::Error;
use std::time::Duration;

/// A failed call. The text is safe to show.
#[derive(Clone, Debug)]
pub(super) struct Fault {
    pub kind: Kind,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    /// Ask for fewer blocks, from now on.
    SpanTooWide,
    /// Ask for less: these blocks hold too much.
    TooManyResults,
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
const PRUNED: &[&str] = &["pruned", "history unavailable", "earliest available"];
const UNKNOWN_BLOCK: &[&str] =
    &["beyond current head", "header not found", "unknown block", "block not found"];
const BROKEN: &[&str] = &["no nodes available", "no backend is"];

impl Kind {
    /// Reads an HTTP status, a JSON-RPC code and a message together.
    pub fn of(status: u16, code: Option<i64>, message: &str, retry_after: Option<Duration>) -> Self {
        let message = message.to_lowercase();
        let says = |phrases: &[&str]| phrases.iter().any(|phrase| message.contains(phrase));
        match (status, code) {
            _ if says(PRUNED) || code == Some(4444) => Self::Pruned,
            _ if says(UNKNOWN_BLOCK) => Self::UnknownBlock,
            _ if says(TOO_MANY_RESULTS) => Self::TooManyResults,
            _ if says(SLOW_DOWN) => Self::SlowDown(retry_after.or_else(|| stated_wait(&message))),
            _ if says(&["batch"]) => Self::BatchTooLarge,
            _ if says(SPAN_TOO_WIDE) => Self::SpanTooWide,
            (402 | 429, _) | (_, Some(429 | 1008 | -32007 | -32009 | -32016 | -32090)) => {
                Self::SlowDown(retry_after.or_else(|| stated_wait(&message)))
            }
            _ if retry_after.is_some() => Self::SlowDown(retry_after),
            (408 | 504 | 524, _) => Self::TimedOut,
            _ if says(&["timed out", "timeout"]) => Self::TooManyResults,
            (401 | 403 | 404, _) => Self::Denied,
            _ if says(BROKEN) || code == Some(-32055) => Self::Broken,
            (400 | 413, _) | (_, Some(_)) => Self::Refused,
            _ => Self::Broken,
        }
    }
}

impl Fault {
    /// Whether a smaller question might be answered at once.
    pub fn may_be_size(&self) -> bool {
        matches!(self.kind, Kind::SpanTooWide | Kind::TooManyResults | Kind::BatchTooLarge | Kind::Refused)
    }

    /// The decimal numbers in the provider's words, reading `10,000` and `10k` as people do.
    pub fn numbers(&self) -> Vec<u64> {
        let said = self.text.split_once(" said: ").map_or("", |(_, said)| said).to_lowercase();
        let number = |word: &str| {
            let word = word.replace(',', "");
            let (digits, scale) = word.strip_suffix('k').map_or((word.as_str(), 1), |digits| (digits, 1000));
            digits.parse::<u64>().ok()?.checked_mul(scale)
        };
        said.split(|c: char| !c.is_ascii_alphanumeric() && c != ',').filter_map(number).collect()
    }
}

/// The wait in "retry in 10s", "retry in 10m0s" or "try again in 4ms".
fn stated_wait(message: &str) -> Option<Duration> {
    let (_, rest) = message.split_once("retry in ").or_else(|| message.split_once("again in "))?;
    let (digits, unit) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit())?);
    let unit_ms = [("ms", 1), ("s", 1000), ("m", 60_000), ("h", 3_600_000)];
    let (_, unit_ms) = unit_ms.iter().find(|(name, _)| unit.trim_start().starts_with(name))?;
    Some(Duration::from_millis(digits.parse::<u64>().ok()?.checked_mul(*unit_ms)?))
}

impl From<Fault> for Error {
    fn from(Fault { kind, text }: Fault) -> Self {
        match kind {
            Kind::SlowDown(retry_after) => Self::RateLimited { reason: text, retry_after },
            Kind::Pruned => Self::Refused(format!(
                "the node no longer holds the history that is needed ({text}). Use an archive node, or a later \
                 start_height"
            )),
            _ => Self::Unavailable(text),
        }
    }
}
