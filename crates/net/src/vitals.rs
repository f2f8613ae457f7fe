//! How a server has been answering.

use parking_lot::Mutex;
use serde::Serialize;
use std::{sync::Arc, time::Duration};
use tokio::time::Instant;

/// A handle on how one server has been answering.
#[derive(Clone)]
pub struct Vitals(Arc<Mutex<(EndpointReport, Option<Instant>)>>);

/// How one server has been answering.
#[derive(Clone, Debug, Default, Serialize)]
pub struct EndpointReport {
    /// What it is and where, with no key.
    pub name: String,
    /// Requests sent to it.
    pub requests: u64,
    /// Those that failed.
    pub failures: u64,
    /// Seconds since the last one.
    pub idle_s: Option<u64>,
    /// How long its last answer took to begin.
    pub latency_ms: Option<u64>,
    /// Why the last request failed, if it did.
    pub reason: Option<String>,
}

impl Vitals {
    pub(crate) fn new(name: String) -> Self {
        Self(Arc::new(Mutex::new((EndpointReport { name, ..EndpointReport::default() }, None))))
    }

    /// How it stands now.
    pub fn report(&self) -> EndpointReport {
        let (report, asked_at) = &*self.0.lock();
        EndpointReport { idle_s: asked_at.map(|at| at.elapsed().as_secs()), ..report.clone() }
    }

    /// Counts a request that took this long, as answered unless [`failed`](Self::failed) follows.
    pub fn asked(&self, took: Duration) {
        let (report, asked_at) = &mut *self.0.lock();
        (report.latency_ms, report.reason, *asked_at) =
            (Some(took.as_millis() as u64), None, Some(Instant::now()));
        report.requests += 1;
    }

    /// Counts the last request as failed.
    pub(crate) fn failed(&self, reason: String) {
        let (report, _) = &mut *self.0.lock();
        report.failures += u64::from(report.reason.replace(reason).is_none());
    }
}
