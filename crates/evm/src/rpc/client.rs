//! JSON-RPC over HTTP: one call or a batch, with limits on time and size.

use super::{
    Endpoint,
    fault::{Fault, Kind},
    socket::Socket,
};
use counterfoil_core::{Error, Result};
use counterfoil_net::{Method, Pace, Remote, Trouble, Turn};
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json, value::RawValue};
use std::{
    sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    time::Duration,
};
use tokio::{
    sync::{Semaphore, watch},
    time::Instant,
};

/// The most that is read of an answer which could have been asked for in parts.
pub(super) const DIVISIBLE_ANSWER_BYTES: usize = 24 << 20;
/// The most that is read of an answer about a single block.
pub(super) const SINGLE_BLOCK_ANSWER_BYTES: usize = 256 << 20;
/// Requests in flight at once, over all pipelines of a chain.
const CONCURRENT_REQUESTS: usize = 16;
pub(super) const BATCHES_IN_FLIGHT: usize = 4;
const FIRST_BATCH_CALLS: usize = 100;
/// A longer wait than this is one that health should hear of.
const LONGEST_QUIET_WAIT: Duration = Duration::from_secs(2);

/// One call's result, which is `None` if it is null.
type Outcome<T> = Result<Option<T>, Fault>;

pub(super) struct Client {
    pub remote: Remote,
    /// Set for a `ws(s)://` URL, with the time limit on its calls.
    socket: Option<(Socket, Duration)>,
    /// When the node last announced a head.
    pub announced_at: watch::Sender<Instant>,
    slots: Semaphore,
    pace: Pace,
    next_id: AtomicU64,
    batch_calls: AtomicUsize,
}

/// An HTTP answer, not yet parsed, so that results can borrow from it.
pub(super) struct Answer {
    first_id: u64,
    turn: Turn,
    status: u16,
    retry_after: Option<Duration>,
    pub body: Vec<u8>,
}

#[derive(Deserialize)]
struct Reply<T> {
    id: Option<Value>,
    result: Option<T>,
    error: Option<Value>,
}

impl Client {
    pub fn new(endpoint: &Endpoint, timeout: Duration) -> Result<Self> {
        let (as_http, announced_at) = (
            endpoint.url.trim().strip_prefix("ws").map(|rest| format!("http{rest}")),
            watch::Sender::new(Instant::now()),
        );
        let socket =
            as_http.is_some().then(|| (Socket::new(endpoint.clone(), announced_at.clone()), timeout));
        let url = as_http.as_ref().unwrap_or(&endpoint.url).trim();
        if !url.to_ascii_lowercase().starts_with("http") {
            let cause = if url.is_empty() { "is empty, and " } else { "" };
            return Err(Error::Refused(format!(
                "the node's URL {cause}must start with http://, https://, ws:// or wss://"
            )));
        }
        let mut remote = Remote::new("node", url, timeout)?;
        endpoint.headers.iter().try_for_each(|(name, value)| remote.add_header(name, value))?;
        let batch_calls =
            endpoint.max_rps.map_or(FIRST_BATCH_CALLS, |rate| FIRST_BATCH_CALLS.min(rate.max(1) as usize));
        Ok(Self {
            remote,
            socket,
            announced_at,
            slots: Semaphore::new(CONCURRENT_REQUESTS),
            pace: Pace::new(endpoint.max_rps),
            next_id: 1.into(),
            batch_calls: batch_calls.into(),
        })
    }

    /// `what` the endpoint did, in words that are safe to show.
    pub fn describe(&self, what: &str) -> String {
        self.remote.describe(what)
    }

    pub async fn call<T: DeserializeOwned>(&self, method: &str, params: Value) -> Outcome<T> {
        let answer = self.send(method, &[params], DIVISIBLE_ANSWER_BYTES).await?;
        self.result(&answer)
    }

    /// The results of one call for each of `params`, in order, in batches as large as the endpoint takes. Calls that
    /// fail among others that do not are sent again, since a long batch might otherwise never get through whole.
    pub async fn call_each<T: DeserializeOwned + Send>(
        &self,
        method: &str,
        params: &[Value],
    ) -> Result<Vec<Option<T>>, Fault> {
        let mut results = Vec::from_iter(params.iter().map(|_| None));
        let mut left = Vec::from_iter(0..params.len());
        while !left.is_empty() {
            let (calls, asked) = (
                self.batch_calls().min(left.len()),
                Vec::from_iter(left.iter().map(|&place| params[place].clone())),
            );
            let batches = Vec::from_iter(asked.chunks(calls).map(|params| self.batch(method, params)));
            let outcomes = match stream::iter(batches).buffered(BATCHES_IN_FLIGHT).try_concat().await {
                Err(fault) if fault.kind == Kind::BatchTooLarge && calls > 1 => continue,
                outcomes => outcomes?,
            };
            for (place, outcome) in std::mem::take(&mut left).into_iter().zip(outcomes) {
                match outcome {
                    Ok(result) => results[place] = result,
                    Err(_) => left.push(place),
                }
            }
        }
        Ok(results)
    }

    /// Fails unless some of the calls succeed, and the others may soon be sent again.
    async fn batch<T: DeserializeOwned>(
        &self,
        method: &str,
        params: &[Value],
    ) -> Result<Vec<Outcome<T>>, Fault> {
        let outcomes =
            self.outcomes(&self.send(method, params, DIVISIBLE_ANSWER_BYTES).await?, params.len())?;
        let is_stuck = outcomes.iter().all(Result::is_err);
        let mut faults = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
        faults.find(|fault| is_stuck || fault.wait() > LONGEST_QUIET_WAIT).cloned().map_or(Ok(outcomes), Err)
    }

    /// How many calls one request may hold.
    pub fn batch_calls(&self) -> usize {
        self.batch_calls.load(Relaxed)
    }

    /// Sends one call for each of `params`, as a batch if there are several.
    pub async fn send(&self, method: &str, params: &[Value], most_bytes: usize) -> Result<Answer, Fault> {
        let first_id = self.next_id.fetch_add(params.len() as u64, Relaxed);
        let call = |(params, id)| json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params});
        let request = match params {
            [params] => call((params, first_id)),
            _ => params.iter().zip(first_id..).map(call).collect(),
        };
        let _slot = self.slots.acquire().await;
        let turn = self.pace.turn(params.len() as u32).await;
        if let Some((socket, limit)) = &self.socket {
            let began_at = Instant::now();
            let body = tokio::time::timeout(*limit, socket.ask(request.to_string(), first_id)).await;
            self.remote.vitals.asked(began_at.elapsed());
            let Ok(body) = body else {
                socket.hang_up().await;
                return Err(self.fault(Kind::TimedOut, &format!("did not answer in {limit:?}")));
            };
            let body = body.map_err(|cause| self.fault(Kind::Broken, &cause))?;
            if body.len() > most_bytes {
                return Err(self.fault(Kind::TooManyResults, &Trouble::TooLarge(most_bytes).to_string()));
            }
            self.pace.answered();
            return Ok(Answer { first_id, turn, status: 200, retry_after: None, body });
        }
        let request = self
            .remote
            .request(Method::POST, "", None)
            .header("content-type", "application/json")
            .body(request.to_string());
        let answer = self.remote.fetch(request, most_bytes).await.map_err(|trouble| {
            let kind = match trouble {
                Trouble::TooLarge(_) => Kind::TooManyResults,
                _ if trouble.is_slow_answer() => Kind::TimedOut,
                _ => Kind::Broken,
            };
            self.fault(kind, &trouble.to_string())
        })?;
        self.pace.answered();
        Ok(Answer {
            first_id,
            turn,
            status: answer.status.as_u16(),
            retry_after: answer.retry_after,
            body: answer.body,
        })
    }

    /// The result in the answer to a single call.
    pub fn result<'a, T: Deserialize<'a>>(&self, answer: &'a Answer) -> Outcome<T> {
        self.unwrap(answer, self.parse(answer)?, answer.first_id)
    }

    /// What became of each of the `calls` calls that `answer` is to, in the order asked. A batch that is refused for
    /// its size lowers the limit on batches.
    pub fn outcomes<'a, T: Deserialize<'a>>(
        &self,
        answer: &'a Answer,
        calls: usize,
    ) -> Result<Vec<Outcome<T>>, Fault> {
        if calls == 1 {
            return Ok(vec![self.result(answer)]);
        }
        self.batch_outcomes(answer, calls).inspect_err(|fault| {
            if fault.kind == Kind::BatchTooLarge {
                self.batch_calls.fetch_min(calls / 2, Relaxed);
            }
        })
    }

    fn batch_outcomes<'a, T: Deserialize<'a>>(
        &self,
        answer: &'a Answer,
        calls: usize,
    ) -> Result<Vec<Outcome<T>>, Fault> {
        let as_batch_fault = |fault: Fault| match fault.may_be_size() {
            true => Fault { kind: Kind::BatchTooLarge, ..fault },
            false => fault,
        };
        if !answer.body.trim_ascii_start().starts_with(b"[") {
            let reply: Reply<&RawValue> = self.parse(answer).map_err(as_batch_fault)?;
            return Err(as_batch_fault(self.refusal(answer, &reply.error.unwrap_or_default())));
        }
        let mut replies: Vec<Reply<T>> = self.parse(answer)?;
        if replies.len() != calls {
            let error =
                replies.into_iter().find_map(|reply| reply.error).unwrap_or("the batch was cut short".into());
            return Err(as_batch_fault(self.refusal(answer, &error)));
        }
        replies.sort_by_key(|reply| reply.id.as_ref().and_then(Value::as_u64));
        let outcome = |(reply, id)| match self.unwrap(answer, reply, id) {
            Err(fault) if fault.kind == Kind::BatchTooLarge => Err(fault),
            outcome => Ok(outcome),
        };
        replies.into_iter().zip(answer.first_id..).map(outcome).collect()
    }

    fn parse<'a, T: Deserialize<'a>>(&self, answer: &'a Answer) -> Result<T, Fault> {
        serde_json::from_slice(&answer.body).map_err(|error| match answer.status {
            200 => self.fault(Kind::Broken, &format!("sent an answer that makes no sense: {error}")),
            _ => self.refusal(answer, &String::from_utf8_lossy(&answer.body).into()),
        })
    }

    fn unwrap<T>(&self, answer: &Answer, reply: Reply<T>, id: u64) -> Outcome<T> {
        match reply.error {
            // Filecoin says this of a height with no block.
            Some(error)
                if error["message"].as_str().is_some_and(|message| message.contains("null round")) =>
            {
                Ok(None)
            }
            Some(error) => Err(self.refusal(answer, &error)),
            None if answer.status != 200 => {
                Err(self.refusal(answer, &String::from_utf8_lossy(&answer.body).into()))
            }
            None if reply.id != Some(id.into()) => Err(self.fault(Kind::Broken, "answered with a wrong id")),
            None => Ok(reply.result),
        }
    }

    fn refusal(&self, answer: &Answer, error: &Value) -> Fault {
        let mut message = error["message"].as_str().or(error.as_str()).unwrap_or("no reason").to_owned();
        if let Some(detail) = error["data"].as_str() {
            message = format!("{message} {detail}");
        }
        let backoff = error["data"]["rate"]["backoff_seconds"]
            .as_f64()
            .and_then(|s| Duration::try_from_secs_f64(s).ok());
        let kind = Kind::of(answer.status, error["code"].as_i64(), &message, answer.retry_after.or(backoff));
        if let Kind::SlowDown(wait) = kind {
            self.pace.refused(answer.turn, wait);
        }
        let status = if answer.status == 200 { String::new() } else { format!("(HTTP {}) ", answer.status) };
        self.fault(kind, &format!("{status}said: {message}"))
    }

    pub fn fault(&self, kind: Kind, what: &str) -> Fault {
        let is_failure = matches!(kind, Kind::Broken | Kind::TimedOut | Kind::Denied | Kind::SlowDown(_));
        Fault { kind, text: if is_failure { self.remote.blame(what) } else { self.remote.describe(what) } }
    }
}
