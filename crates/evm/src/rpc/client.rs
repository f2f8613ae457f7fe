//! JSON-RPC calls, one at a time or in batches: paced, counted, and tried again after a passing fault.

use super::{
    Endpoint,
    fault::{Fault, Kind},
    limits::{Limits, Refusal},
    reply::{self, Answer, Outcome},
    socket::Socket,
};
use counterfoil_core::Error;
use counterfoil_net::{Load, Method, Pace, Remote, Trouble, Turn};
use futures::future::join_all;
use parking_lot::Mutex;
use serde_json::{Value, json, value::RawValue};
use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};
use tokio::{sync::watch, time::Instant};

/// The most that is read of an answer which could have been asked for in parts.
pub(super) const DIVISIBLE_ANSWER_BYTES: usize = 24 << 20;
/// The most that is read of an answer about a single block.
pub(super) const SINGLE_BLOCK_ANSWER_BYTES: usize = 256 << 20;
const BATCHES_IN_FLIGHT: usize = 4;
/// The waits before each further try of a call. A fault that outlasts them is reported.
const WAITS_MS: [u64; 4] = [50, 100, 300, 600];
/// Once an endpoint has let nothing through for this long, health hears of it, and another is turned to.
const LONGEST_QUIET_WAIT: Duration = Duration::from_secs(2);
/// Long enough to outlast a quota for each minute.
const LONGEST_PATIENT_WAIT: Duration = Duration::from_secs(130);
const MOST_UNLUCKY_TRIES: usize = 12;
const MOST_SLOW_DOWNS: u32 = 24;

tokio::task_local! {
    /// The read that the current task's calls belong to, if any.
    pub(super) static JOB: Arc<Job>;
}

/// One read of some blocks.
pub(super) struct Job {
    /// Whether its calls give way to those for the tip.
    pub is_backfill: bool,
    /// Whether it waits out a spent quota, so as to keep what it has. With another endpoint to turn to, it does not.
    pub is_patient: bool,
    pub calls: AtomicU64,
}

pub(super) struct Client {
    pub remote: Remote,
    pub limits: Mutex<Limits>,
    pub pace: Pace,
    /// Set for a `ws(s)://` URL.
    pub socket: Option<Socket>,
    timeout: Duration,
    next_id: AtomicU64,
    /// How many calls have had a result.
    results: AtomicU64,
    /// Since when every call has been told to slow down, and in what words.
    throttled: Mutex<Option<(Instant, Fault)>>,
}

/// What a call of `method` costs, where a header costs 1. These are about the ratios of Alchemy and Infura.
pub(super) fn units_of(method: &str) -> f64 {
    match method {
        "eth_getLogs" => 3.0,
        "eth_getBlockReceipts" => 15.0,
        _ => 1.0,
    }
}

impl Client {
    /// `news` is told whenever the node announces a head.
    pub fn new(endpoint: &Endpoint, timeout: Duration, news: watch::Sender<()>) -> Result<Self, Error> {
        let as_http = endpoint.url.trim().strip_prefix("ws").map(|rest| format!("http{rest}"));
        let url = as_http.as_ref().unwrap_or(&endpoint.url).trim();
        if !url.to_ascii_lowercase().starts_with("http") {
            let cause = if url.is_empty() { "is empty, and " } else { "" };
            return Err(Error::Refused(format!(
                "the node's URL {cause}must start with http://, https://, ws:// or wss://"
            )));
        }
        let mut remote = Remote::new("node", url, timeout)?;
        endpoint.headers.iter().try_for_each(|(name, value)| remote.add_header(name, value))?;
        Ok(Self {
            remote,
            limits: Mutex::default(),
            pace: Pace::new(endpoint.max_rps),
            socket: as_http.is_some().then(|| Socket::new(endpoint.clone(), news)),
            timeout,
            next_id: 1.into(),
            results: 0.into(),
            throttled: Mutex::default(),
        })
    }

    /// `what` the endpoint did, in words that are safe to show.
    pub fn describe(&self, what: &str) -> String {
        self.remote.describe(what)
    }

    pub fn fault(&self, kind: Kind, what: &str) -> Fault {
        reply::fault(&self.remote, kind, what)
    }

    /// The provider's words, if it has let nothing through for a while or asks for a long wait.
    pub fn rate_limit(&self) -> Option<String> {
        let throttled = self.throttled.lock();
        let (since, fault) = throttled.as_ref()?;
        (since.elapsed().max(fault.wait()) >= LONGEST_QUIET_WAIT).then(|| fault.text.clone())
    }

    /// The result of one call, as `read` makes it out. Any fault is tried again for about a second.
    pub async fn call<T>(
        &self,
        method: &'static str,
        params: &Value,
        read: impl Fn(&RawValue) -> Result<T, Fault>,
    ) -> Outcome<T> {
        self.call_until(method, params, read, |_| false).await
    }

    /// The same, but a refusal in words is given back at once, where it is as likely as not.
    pub async fn call_unless_denied<T>(
        &self,
        method: &'static str,
        params: &Value,
        read: impl Fn(&RawValue) -> Result<T, Fault>,
    ) -> Outcome<T> {
        self.call_until(method, params, read, Fault::is_denial).await
    }

    async fn call_until<T>(
        &self,
        method: &'static str,
        params: &Value,
        read: impl Fn(&RawValue) -> Result<T, Fault>,
        is_last: fn(&Fault) -> bool,
    ) -> Outcome<T> {
        let read = |answer: &Answer<'_>| answer.result()?.map(&read).transpose();
        let mut retries = Retries::new(self);
        loop {
            match self.try_call(method, params, SINGLE_BLOCK_ANSWER_BYTES, read).await {
                Err(fault) if !is_last(&fault) => retries.wait(fault).await?,
                outcome => return outcome,
            }
        }
    }

    /// One try of one call.
    pub async fn try_call<T>(
        &self,
        method: &'static str,
        params: &Value,
        most_bytes: usize,
        read: impl FnOnce(&Answer<'_>) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let (turn, answer) = self.send(method, &[params], most_bytes).await?;
        let outcome = read(&answer);
        self.settle(&turn, &[outcome.as_ref().err()]);
        outcome
    }

    /// Makes one call for each of `params`, in batches as large as the endpoint takes, and gives `keep` each result
    /// with its place as it comes. Only calls that failed are sent again.
    pub async fn call_each(
        &self,
        method: &'static str,
        params: &[Value],
        mut keep: impl FnMut(usize, Option<&RawValue>) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let mut left = Vec::from_iter(0..params.len());
        let mut retries = Retries::new(self);
        // The batch that was refused whole, and the size to try next.
        let mut shrunk: Option<(Refusal, u64)> = None;
        let mut batches = BATCHES_IN_FLIGHT;
        while !left.is_empty() {
            let wanted = self.pace.batch_calls(units_of(method)).min(left.len() as u64);
            let size = match shrunk {
                Some((_, size)) => size.min(wanted),
                None => self.limits.lock().batch_calls.allow(wanted),
            };
            let asked_at = Instant::now();
            let round = Vec::from_iter(left.drain(..left.len().min(size as usize * batches)));
            let send = async |places: &[usize]| {
                let params = Vec::from_iter(places.iter().map(|place| &params[*place]));
                let (turn, answer) = self.send(method, &params, DIVISIBLE_ANSWER_BYTES).await?;
                let outcomes = Vec::from_iter(
                    answer
                        .outcomes(params.len())
                        .into_iter()
                        .map(|outcome| Ok(outcome?.map(RawValue::to_owned))),
                );
                self.settle(&turn, &Vec::from_iter(outcomes.iter().map(|outcome| outcome.as_ref().err())));
                Ok(outcomes)
            };
            let sending = Vec::from_iter(round.chunks(size as usize).map(send));
            let mut faults = Vec::new();
            for (places, outcomes) in round.chunks(size as usize).zip(join_all(sending).await) {
                let outcomes = outcomes.unwrap_or_else(|fault: Fault| vec![Err(fault); places.len()]);
                for (place, outcome) in places.iter().zip(outcomes) {
                    if let Err(fault) = outcome.and_then(|result| keep(*place, result.as_deref())) {
                        faults.push((*place, fault));
                    }
                }
            }
            left.splice(..0, faults.iter().map(|(place, _)| *place));
            // A short last batch may get through where the full ones do not.
            let has_first_batch_failed =
                faults.get(size as usize - 1).is_some_and(|(place, _)| *place == round[size as usize - 1]);
            if !has_first_batch_failed {
                self.limits.lock().batch_calls.answered(size, shrunk.take().map(|(refusal, _)| refusal));
            }
            batches = if has_first_batch_failed { 1 } else { BATCHES_IN_FLIGHT };
            if faults.len() < round.len() {
                retries = Retries::new(self);
            }
            let Some((_, fault)) = faults.into_iter().next().filter(|_| has_first_batch_failed) else {
                continue;
            };
            if size > 1
                && !matches!(
                    fault.kind,
                    Kind::SlowDown(_) | Kind::Pruned | Kind::UnknownBlock | Kind::Unproven
                )
            {
                let refusal = Refusal::after(shrunk.map(|(refusal, _)| refusal), size, asked_at, None);
                shrunk = Some((refusal, self.limits.lock().batch_calls.after_refusal(size, None)));
                if fault.kind != Kind::TimedOut || asked_at.elapsed() < LONGEST_QUIET_WAIT {
                    continue;
                }
            }
            retries.wait(fault).await?;
        }
        Ok(())
    }

    /// Sends one call for each of `params`, as a batch if there are several.
    async fn send(
        &self,
        method: &'static str,
        params: &[&Value],
        most_bytes: usize,
    ) -> Result<(Turn<'_>, Answer<'_>), Fault> {
        let calls = params.len() as u64;
        let job = JOB.try_with(Arc::clone).ok();
        let is_backfill = job.as_ref().is_some_and(|job| job.is_backfill);
        let turn = self.pace.turn(Load { calls, units_each: units_of(method), is_backfill }).await;
        job.inspect(|job| _ = job.calls.fetch_add(calls, Relaxed));
        self.remote.vitals.called(method, calls);

        let first_id = self.next_id.fetch_add(calls, Relaxed);
        let call = |(params, id)| {
            format!(r#"{{"jsonrpc":"2.0","id":{id},"method":{},"params":{params}}}"#, json!(method))
        };
        let request = Vec::from_iter(params.iter().zip(first_id..).map(call)).join(",");
        let request = if calls > 1 { format!("[{request}]") } else { request };
        let answer =
            Answer { remote: &self.remote, first_id, status: 200, retry_after: None, body: Vec::new() };
        if let Some(socket) = &self.socket {
            let body = self.over_socket(socket, request, first_id..first_id + calls, most_bytes).await?;
            return Ok((turn, Answer { body, ..answer }));
        }
        let request = self
            .remote
            .request(Method::POST, "", None)
            .header("content-type", "application/json")
            .body(request);
        let http = self.remote.fetch(request, most_bytes).await.map_err(|trouble| {
            let kind = match trouble {
                Trouble::TooLarge(_) => Kind::TooManyResults,
                Trouble::TimedOut => Kind::TimedOut,
                Trouble::Transport(_) => Kind::Broken,
            };
            self.fault(kind, &trouble.to_string())
        })?;
        Ok((
            turn,
            Answer { status: http.status.as_u16(), retry_after: http.retry_after, body: http.body, ..answer },
        ))
    }

    async fn over_socket(
        &self,
        socket: &Socket,
        request: String,
        ids: std::ops::Range<u64>,
        most_bytes: usize,
    ) -> Result<Vec<u8>, Fault> {
        let began_at = Instant::now();
        let body = tokio::time::timeout(self.timeout, socket.ask(request, ids)).await;
        self.remote.vitals.asked(began_at.elapsed());
        let Ok(body) = body else {
            socket.hang_up().await;
            return Err(self.fault(Kind::TimedOut, &format!("did not answer in {:?}", self.timeout)));
        };
        let body = body.map_err(|cause| self.fault(Kind::Broken, &cause))?;
        if body.len() > most_bytes {
            return Err(self.fault(Kind::TooManyResults, &Trouble::TooLarge(most_bytes).to_string()));
        }
        Ok(body)
    }

    /// Tells the pace what became of each call of a request.
    fn settle(&self, turn: &Turn<'_>, faults: &[Option<&Fault>]) {
        let is_slow_down =
            |fault: &&Option<&Fault>| fault.is_some_and(|fault| matches!(fault.kind, Kind::SlowDown(_)));
        let accepted = faults.len() - faults.iter().filter(is_slow_down).count();
        turn.accepted(accepted as u64);
        self.results.fetch_add(faults.iter().filter(|fault| fault.is_none()).count() as u64, Relaxed);
        let mut throttled = self.throttled.lock();
        throttled.take_if(|_| accepted > 0);
        // A meter that has run out refuses the rest of a batch. A refusal before a success was mere chance.
        let refused_last = faults.iter().rev().take_while(is_slow_down).count();
        if let Some(Some(fault)) = faults.last().filter(|_| refused_last > 0) {
            turn.refused(refused_last as u64, Some(fault.wait()).filter(|wait| !wait.is_zero()));
            let since = throttled.take().map_or_else(Instant::now, |(since, _)| since);
            *throttled = Some((since, (*fault).clone()));
        }
    }
}

/// The tries of one call.
pub(super) struct Retries<'a> {
    client: &'a Client,
    began_at: Instant,
    faults: usize,
    /// How many results the endpoint had given before the first try.
    results_before: u64,
    pub slow_downs: u32,
}

impl<'a> Retries<'a> {
    pub fn new(client: &'a Client) -> Self {
        Self {
            client,
            began_at: Instant::now(),
            faults: 0,
            results_before: client.results.load(Relaxed),
            slow_downs: 0,
        }
    }

    pub fn is_first(&self) -> bool {
        self.faults == 0
    }

    /// The same as [`wait`](Self::wait), before a smaller question, which is always worth a try.
    pub async fn wait_for_smaller(&mut self, fault: Fault) -> Result<(), Fault> {
        match fault.kind {
            Kind::TimedOut if self.began_at.elapsed() < self.client.timeout => Ok(()),
            _ => self.wait(fault).await,
        }
    }

    /// Waits until it is time for another try, or gives `fault` back if there is to be none.
    pub async fn wait(&mut self, fault: Fault) -> Result<(), Fault> {
        match fault.kind {
            // The pace does the waiting.
            Kind::SlowDown(_) => {
                self.slow_downs += 1;
                let is_patient = JOB.try_with(|job| job.is_patient) == Ok(true)
                    && self.began_at.elapsed() < LONGEST_PATIENT_WAIT;
                let is_stuck = !is_patient && self.client.rate_limit().is_some();
                if is_stuck || self.slow_downs > MOST_SLOW_DOWNS { Err(fault) } else { Ok(()) }
            }
            Kind::Forked | Kind::Caught | Kind::Fatal => Err(fault),
            // It has taken long enough that health should hear of it.
            Kind::TimedOut if self.began_at.elapsed() >= self.client.timeout => Err(fault),
            _ => {
                // While other calls succeed, this one has only met the wrong backends so far.
                let others = self.client.results.load(Relaxed) - self.results_before;
                let is_unlucky = others > 2 * self.faults as u64 && self.faults < MOST_UNLUCKY_TRIES;
                let Some(wait_ms) = WAITS_MS.get(self.faults).or(WAITS_MS.first().filter(|_| is_unlucky))
                else {
                    return Err(fault);
                };
                self.faults += 1;
                tokio::time::sleep(Duration::from_millis(*wait_ms)).await;
                Ok(())
            }
        }
    }
}
