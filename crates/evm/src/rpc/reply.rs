//! The envelope of JSON-RPC's answers: which call each is to, and whether it is a result or a refusal.

use super::fault::{Fault, Kind, numbers_in};
use counterfoil_net::Remote;
use serde::Deserialize;
use serde_json::{Value, value::RawValue};
use std::time::Duration;

/// One call's result, which is `None` if it is null.
pub(super) type Outcome<T> = Result<Option<T>, Fault>;

/// The answer to a request, not yet parsed, so that results can borrow from it.
pub(super) struct Answer<'a> {
    pub remote: &'a Remote,
    pub first_id: u64,
    pub status: u16,
    pub retry_after: Option<Duration>,
    pub body: Vec<u8>,
}

#[derive(Deserialize)]
struct Reply<T> {
    id: Option<Value>,
    result: Option<T>,
    error: Option<Value>,
}

/// An id, which some nodes give back as text.
pub(super) fn id_of(id: &Value) -> Option<u64> {
    id.as_u64().or_else(|| id.as_str()?.parse().ok())
}

/// `what` a node did, in words that are safe to show.
pub(super) fn fault(remote: &Remote, kind: Kind, what: &str) -> Fault {
    let is_failure = matches!(kind, Kind::Broken | Kind::TimedOut | Kind::Denied | Kind::SlowDown(_));
    Fault::new(kind, if is_failure { remote.blame(what) } else { remote.describe(what) })
}

impl Answer<'_> {
    /// The result of a single call, read in one pass, if all is as it should be.
    pub fn plain_result<'a, T: Deserialize<'a>>(&'a self) -> Option<T> {
        let reply: Reply<T> = serde_json::from_slice(&self.body).ok()?;
        let is_ours = reply.id.as_ref().and_then(id_of) == Some(self.first_id);
        reply.result.filter(|_| is_ours && self.status == 200 && reply.error.is_none())
    }

    /// The outcome of a single call.
    pub fn result(&self) -> Outcome<&RawValue> {
        self.outcomes(1).remove(0)
    }

    /// What became of each of `calls` calls, in the order asked. One with no reply of its own shares any refusal that
    /// is addressed to none.
    pub fn outcomes(&self, calls: usize) -> Vec<Outcome<&RawValue>> {
        let replies = match self.body.trim_ascii_start().first() {
            Some(b'[') => serde_json::from_slice::<Vec<&RawValue>>(&self.body),
            _ => serde_json::from_slice(&self.body).map(|reply| vec![reply]),
        };
        let mut outcomes = Vec::from_iter((0..calls).map(|_| None));
        let mut unaddressed = None;
        for text in replies.iter().flatten().map(|reply| reply.get()) {
            let Ok(reply) = serde_json::from_str::<Reply<&RawValue>>(text) else { continue };
            let place = reply.id.as_ref().and_then(id_of).and_then(|id| id.checked_sub(self.first_id));
            let slot = place.and_then(|place| outcomes.get_mut(usize::try_from(place).ok()?));
            // A refusal may come bare, with its code and message where the envelope should be.
            let bare =
                || serde_json::from_str::<Value>(text).ok().filter(|bare| bare.get("result").is_none());
            match (slot, reply.error.or_else(|| reply.result.is_none().then(bare).flatten())) {
                (Some(slot), Some(error)) if is_null_round(&error) => *slot = Some(Ok(None)),
                (Some(slot), Some(error)) => *slot = Some(Err(self.refusal(&error))),
                (Some(slot), None) => *slot = Some(Ok(reply.result)),
                (None, error) => unaddressed = unaddressed.or(error),
            }
        }
        let mut shared = None;
        let mut of_the_rest = || match (&unaddressed, &replies) {
            (Some(error), _) => self.refusal(error),
            _ if self.status != 200 => self.refusal(&String::from_utf8_lossy(&self.body).into()),
            (None, Err(error)) => {
                fault(self.remote, Kind::Broken, &format!("sent an answer that makes no sense: {error}"))
            }
            (None, Ok(_)) => fault(self.remote, Kind::Broken, "answered with a wrong id, or left a call out"),
        };
        let mut share = || Err(shared.get_or_insert_with(&mut of_the_rest).clone());
        outcomes.into_iter().map(|outcome| outcome.unwrap_or_else(&mut share)).collect()
    }

    fn refusal(&self, error: &Value) -> Fault {
        let mut message = error["message"].as_str().or(error.as_str()).unwrap_or("no reason").to_owned();
        if let Some(detail) = error["data"].as_str() {
            message = format!("{message} {detail}");
        }
        if (300..400).contains(&self.status) {
            let what = format!("(HTTP {}) redirects to another origin, where no key is sent", self.status);
            return fault(self.remote, Kind::Denied, &what);
        }
        let backoff =
            [&error["data"]["rate"], &error["data"]].iter().find_map(|data| data["backoff_seconds"].as_f64());
        let backoff = backoff.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let kind = Kind::of(self.status, error["code"].as_i64(), &message, self.retry_after.or(backoff));
        let status = if self.status == 200 { String::new() } else { format!("(HTTP {}) ", self.status) };
        let is_internal = error["code"] == -32603 || self.status >= 500;
        Fault {
            numbers: numbers_in(&message),
            is_internal,
            ..fault(self.remote, kind, &format!("{status}said: {message}"))
        }
    }
}

/// Filecoin says this of a height with no block.
fn is_null_round(error: &Value) -> bool {
    error["message"].as_str().is_some_and(|message| message.contains("null round"))
}
