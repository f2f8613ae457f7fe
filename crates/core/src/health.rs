//! What a pipeline says about itself.

use crate::{Cursor, Error, Head, Tally, Trail};
use parking_lot::Mutex;
use serde::Serialize;
use std::{sync::Arc, time::Duration};
use tokio::time::Instant;

/// By default, a tip that stands still this long is stalled, and a pipeline with no page this long is
/// not `ok`.
const DEFAULT_PATIENCE: Duration = Duration::from_secs(60);
/// Heights older than this are refreshed.
const HEAD_AGE: Duration = Duration::from_secs(2);
/// A pipeline that was caught up this recently is still tailing, so that a fast chain cannot make it flap.
const TAILING_GRACE: Duration = Duration::from_secs(10);

/// What a pipeline is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// It has had no page yet.
    Starting,
    /// It is catching up.
    Backfilling,
    /// It is caught up, and following the chain.
    Tailing,
    /// The source lacks blocks that were already read.
    SourceBehind,
    /// The source answers, but its tip has stopped moving.
    SourceStalled,
    /// The provider asked us to slow down.
    RateLimited,
    /// The source or the sink is failing, and is being retried.
    Retrying,
    /// It finished or failed.
    Stopped,
}

/// A pipeline's health at one moment.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// Whether a page was handled recently. Lag and event age play no part.
    pub ok: bool,
    /// The last event stored, as `HEIGHT:INDEX`.
    pub checkpoint: Option<String>,
    /// The height of that event. On a quiet feed it stays put.
    pub last_delivered_height: Option<u64>,
    /// The height up to which every matching event is proven stored.
    pub scanned_height: Option<u64>,
    /// The source's newest block.
    pub tip_height: Option<u64>,
    /// The backlog: `tip_height - scanned_height`.
    pub blocks_behind: Option<u64>,
    /// The newest block that the source has called final.
    pub finalized_height: Option<u64>,
    /// Seconds since the last page.
    pub idle_s: u64,
    /// Seconds since the start.
    pub uptime_s: u64,
    /// Events stored.
    pub events: u64,
    /// Events kept raw because they would not decode.
    pub rejects: u64,
    /// Forks that undid stored events, since the start.
    pub rollbacks: u64,
    /// What the pipeline is doing.
    pub state: State,
    /// Why, when it is waiting or has stopped.
    pub reason: Option<String>,
    /// The height that it is working towards.
    #[serde(skip)]
    pub goal_height: Option<u64>,
    /// Whether it is tailing, or has finished its work.
    #[serde(skip)]
    pub ready: bool,
}

/// A shared handle on one pipeline's health. It also writes the log line for each change of state.
#[derive(Clone)]
pub struct Health {
    name: Arc<str>,
    facts: Arc<Mutex<Facts>>,
}

struct Facts {
    patience: Duration,
    started_at: Instant,
    page_at: Instant,
    head_at: Instant,
    /// When the tip or the scanned height last moved.
    news_at: Instant,
    caught_up_at: Option<Instant>,
    stored: Tally,
    scanned_height: Option<u64>,
    tip_height: Option<u64>,
    finalized_height: Option<u64>,
    goal_height: Option<u64>,
    rollbacks: u64,
    state: State,
    reason: Option<String>,
    failed: bool,
}

impl Health {
    /// The health of a pipeline that is starting.
    pub fn new(name: &str) -> Self {
        let now = Instant::now();
        let facts = Facts {
            patience: DEFAULT_PATIENCE,
            started_at: now,
            page_at: now,
            head_at: now,
            news_at: now,
            caught_up_at: None,
            stored: Tally::default(),
            scanned_height: None,
            tip_height: None,
            finalized_height: None,
            goal_height: None,
            rollbacks: 0,
            state: State::Starting,
            reason: None,
            failed: false,
        };
        Self { name: name.into(), facts: Arc::new(Mutex::new(facts)) }
    }

    /// The pipeline's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The health now.
    pub fn report(&self) -> Report {
        let facts = self.facts.lock();
        let idle = facts.page_at.elapsed();
        let finished = facts.state == State::Stopped && !facts.failed;
        let ok = finished || (!facts.failed && idle <= facts.patience);
        Report {
            ok,
            checkpoint: facts.stored.last.map(|receipt| receipt.to_string()),
            last_delivered_height: facts.stored.last.map(|receipt| receipt.height),
            scanned_height: facts.scanned_height,
            tip_height: facts.tip_height,
            blocks_behind: facts.tip_height.map(|tip| tip.saturating_sub(facts.scanned_height.unwrap_or(0))),
            finalized_height: facts.finalized_height,
            idle_s: idle.as_secs(),
            uptime_s: facts.started_at.elapsed().as_secs(),
            events: facts.stored.events,
            rejects: facts.stored.rejects,
            rollbacks: facts.rollbacks,
            state: facts.state,
            reason: facts.reason.clone(),
            goal_height: facts.goal_height,
            ready: finished || (ok && facts.state == State::Tailing),
        }
    }

    pub(crate) fn set_patience(&self, patience: Duration) {
        self.facts.lock().patience = patience;
    }

    /// The consumer holds everything up to the end of `trail`.
    pub(crate) fn stored(&self, trail: &Trail) {
        let mut facts = self.facts.lock();
        if facts.scanned_height != trail.cursor().height() {
            facts.news_at = Instant::now();
        }
        (facts.stored, facts.scanned_height) = (trail.tally(), trail.cursor().height());
    }

    pub(crate) fn rolled_back(&self, to: Cursor, events: u64) {
        self.facts.lock().rollbacks += 1;
        // An index undoes quiet blocks too, which is no news.
        if events > 0 {
            tracing::info!("{}: fork at block {}: undid {events} events", self.name, to.next_height);
        }
    }

    pub(crate) fn wants_head(&self) -> bool {
        let facts = self.facts.lock();
        facts.head_at.elapsed() >= HEAD_AGE && facts.state != State::RateLimited
    }

    pub(crate) fn head_seen(&self, head: Head) {
        self.facts.lock().see(head);
    }

    /// The consumer has dealt with a page, and would be caught up at `limit_exclusive`.
    pub(crate) fn page_handled(
        &self,
        trail: &Trail,
        mut head: Head,
        limit_exclusive: u64,
        concern: Option<String>,
    ) {
        let mut facts = self.facts.lock();
        let caught_up = trail.cursor().next_height >= limit_exclusive;
        if caught_up {
            facts.caught_up_at = Some(Instant::now());
        } else {
            // A page that was read ahead carries an old tip.
            head.tip_height = head.tip_height.max(facts.tip_height.unwrap_or(0));
        }
        facts.see(head);
        facts.goal_height = limit_exclusive.checked_sub(1);
        if facts.news_at.elapsed() > facts.patience && concern.is_none() {
            // A frozen source's answers bring no news, so they do not count as pages.
            let height = if caught_up { head.tip_height } else { facts.scanned_height.unwrap_or(0) };
            let reason = format!("the source has stood at block {height}. Check that it is syncing");
            return self.enter(&mut facts, State::SourceStalled, Some(reason));
        }
        facts.page_at = Instant::now();
        if concern.is_some() && caught_up {
            return self.enter(&mut facts, State::SourceBehind, concern);
        }
        let tailing = facts.caught_up_at.is_some_and(|at| at.elapsed() < TAILING_GRACE);
        self.enter(&mut facts, if tailing { State::Tailing } else { State::Backfilling }, None);
    }

    pub(crate) fn waiting(&self, error: &Error) {
        let state = match error {
            Error::Behind(_) => State::SourceBehind,
            Error::RateLimited { .. } => State::RateLimited,
            _ => State::Retrying,
        };
        self.enter(&mut self.facts.lock(), state, Some(error.to_string()));
    }

    pub(crate) fn stopped(&self, reason: String, failed: bool) {
        let mut facts = self.facts.lock();
        (facts.state, facts.reason, facts.failed) = (State::Stopped, Some(reason), failed);
    }

    /// Logs only a change of state, so that neither a long outage nor a quiet feed fills the log.
    fn enter(&self, facts: &mut Facts, state: State, reason: Option<String>) {
        let name = &self.name;
        match &reason {
            _ if state == facts.state => {}
            Some(reason) => tracing::warn!("{name}: {reason}"),
            None if state == State::Tailing => {
                let (height, events) = (facts.scanned_height.unwrap_or(0), facts.stored.events);
                tracing::info!("{name}: caught up at block {height} with {events} events stored");
            }
            None if facts.reason.is_some() => tracing::info!("{name}: working again"),
            None => {}
        }
        (facts.state, facts.reason) = (state, reason);
    }
}

impl Facts {
    fn see(&mut self, head: Head) {
        self.head_at = Instant::now();
        if self.tip_height.replace(head.tip_height) != Some(head.tip_height) {
            self.news_at = self.head_at;
        }
        self.finalized_height = self.finalized_height.max(head.finalized_height());
    }
}
