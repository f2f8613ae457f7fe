//! How a server has been answering.

use parking_lot::Mutex;
use serde::Serialize;
use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};
use tokio::time::Instant;

/// The rate of calls is taken over this long, from samples this far apart.
const RATE_WINDOW: Duration = Duration::from_secs(300);
const SAMPLE_GAP: Duration = Duration::from_secs(10);

/// A handle on how one server has been answering.
#[derive(Clone)]
pub struct Vitals(Arc<Mutex<Facts>>);

struct Facts {
    report: EndpointReport,
    asked_at: Option<Instant>,
    /// How many calls had been made at each of these moments.
    samples: VecDeque<(Instant, u64)>,
}

/// How one server has been answering.
#[derive(Clone, Debug, Default, Serialize)]
pub struct EndpointReport {
    /// What it is and where, with no key.
    pub name: String,
    /// Requests sent to it.
    pub requests: u64,
    /// Those that failed.
    pub failures: u64,
    /// JSON-RPC calls sent to it, by method. Each call of a batch counts.
    pub calls: BTreeMap<&'static str, u64>,
    /// How many calls a day would take, at the rate of the last five minutes.
    pub calls_per_day: u64,
    /// Seconds since the last request.
    pub idle_s: Option<u64>,
    /// How long its last answer took to begin.
    pub latency_ms: Option<u64>,
    /// Why the last request failed, if it did.
    pub reason: Option<String>,
    /// How it was caught answering with less than the truth, for as long as it is believed less.
    pub caught: Option<String>,
}

impl Vitals {
    pub(crate) fn new(name: String) -> Self {
        let report = EndpointReport { name, ..EndpointReport::default() };
        Self(Arc::new(Mutex::new(Facts { report, asked_at: None, samples: VecDeque::new() })))
    }

    /// How it stands now.
    pub fn report(&self) -> EndpointReport {
        let Facts { report, asked_at, samples } = &*self.0.lock();
        let calls_per_day = samples.front().map_or(0.0, |(at, before)| {
            let calls = report.calls.values().sum::<u64>() - before;
            calls as f64 * 86_400.0 / at.elapsed().as_secs_f64().max(1.0)
        });
        let idle_s = asked_at.map(|at| at.elapsed().as_secs());
        EndpointReport { idle_s, calls_per_day: calls_per_day as u64, ..report.clone() }
    }

    /// Counts `count` calls of `method`.
    pub fn called(&self, method: &'static str, count: u64) {
        let Facts { report, samples, .. } = &mut *self.0.lock();
        if samples.back().is_none_or(|(at, _)| at.elapsed() >= SAMPLE_GAP) {
            samples.retain(|(at, _)| at.elapsed() < RATE_WINDOW);
            samples.push_back((Instant::now(), report.calls.values().sum()));
        }
        *report.calls.entry(method).or_default() += count;
    }

    /// Counts a request that took this long, as answered unless a failure follows.
    pub fn asked(&self, took: Duration) {
        let Facts { report, asked_at, .. } = &mut *self.0.lock();
        *asked_at = Some(Instant::now());
        report.latency_ms = Some(took.as_millis() as u64);
        report.reason = None;
        report.requests += 1;
    }

    /// Says how it was caught answering with less than the truth, or that it is believed again.
    pub fn set_caught(&self, how: Option<String>) {
        self.0.lock().report.caught = how;
    }

    /// Counts the last request as failed.
    pub(crate) fn failed(&self, reason: String) {
        let report = &mut self.0.lock().report;
        report.failures += u64::from(report.reason.replace(reason).is_none());
    }
}
