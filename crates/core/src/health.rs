//! Keeping track of how a pipeline is doing.

use crate::{
    Checkpoint, Cursor, Error, ForkReport, Head, HookReport, News, Report, State, TableReport, Tally, Trail,
};
use parking_lot::Mutex;
use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};
use tokio::{sync::broadcast, time::Instant};

const MOST_FORKS_KEPT: usize = 10;
/// A listener that falls further behind than this is told so.
const MOST_NEWS_KEPT: usize = 256;
/// Rates are taken over about this long.
const RATE_WINDOW: Duration = Duration::from_secs(10);
/// By default, a tip that stands still this long is stalled, and a pipeline with no page this long is
/// not `ok`.
const DEFAULT_PATIENCE: Duration = Duration::from_secs(60);
/// Heights older than this are refreshed.
const HEAD_AGE: Duration = Duration::from_secs(2);
/// A pipeline that was caught up this recently is still tailing, so that a fast chain cannot make it flap.
const TAILING_GRACE: Duration = Duration::from_secs(10);

/// A shared handle on one pipeline's health. It also writes the log line for each change of state.
#[derive(Clone)]
pub struct Health {
    name: Arc<str>,
    facts: Arc<Mutex<Facts>>,
    news: broadcast::Sender<News>,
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
    forks: VecDeque<ForkReport>,
    /// Each table, and whether it lacks rows below the cursor.
    tables: BTreeMap<String, bool>,
    /// The first height at which any does, and the health of the reading that mends it.
    owed_height: Option<u64>,
    growth: Option<Health>,
    /// The first height that is in doubt, why, and the health of the reading that rechecks it.
    doubted_height: Option<u64>,
    doubt: Option<String>,
    recheck: Option<Health>,
    /// Whether this is the health of either such reading, whose catching up is no news.
    is_growth: bool,
    /// Set while this process is the writer.
    is_writer: bool,
    hooks: BTreeMap<String, HookReport>,
    /// The events and the proven height at moments about a second apart.
    samples: VecDeque<(Instant, u64, u64)>,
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
            forks: VecDeque::new(),
            tables: BTreeMap::new(),
            owed_height: None,
            growth: None,
            doubted_height: None,
            doubt: None,
            recheck: None,
            is_growth: false,
            is_writer: false,
            hooks: BTreeMap::new(),
            samples: VecDeque::new(),
        };
        Self {
            name: name.into(),
            facts: Arc::new(Mutex::new(facts)),
            news: broadcast::Sender::new(MOST_NEWS_KEPT),
        }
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
        let scanned_height = facts.proven_height();
        let (mut state, mut reason) = (facts.state, facts.reason.clone());
        if facts.owed_height.is_some() && matches!(state, State::Tailing | State::Backfilling) {
            let trouble = facts.growth.as_ref().map(Self::report).filter(|growth| growth.reason.is_some());
            (state, reason) =
                trouble.map_or((State::Backfilling, None), |growth| (growth.state, growth.reason));
        }
        if let Some(height) =
            facts.doubted_height.filter(|_| matches!(state, State::Tailing | State::Backfilling))
        {
            let trouble = facts.recheck.as_ref().map(Self::report).filter(|recheck| recheck.reason.is_some());
            let cause =
                facts.doubt.as_ref().map(|doubt| format!("{doubt}. Reading again from block {height}"));
            (state, reason) =
                trouble.map_or((State::Backfilling, cause), |recheck| (recheck.state, recheck.reason));
        }
        let of_hooks = || {
            facts
                .hooks
                .iter()
                .find_map(|(queue, hook)| Some(format!("webhooks of `{queue}`: {}", hook.reason.as_ref()?)))
        };
        let reason = reason.or_else(of_hooks);
        let table = |(name, is_owed): (&String, &bool)| match *is_owed || facts.doubted_height.is_some() {
            true => (name.clone(), TableReport { state, scanned_height }),
            false => (name.clone(), TableReport { state: facts.state, scanned_height: facts.scanned_height }),
        };
        let (events_per_s, blocks_per_s) = facts.rates();
        let blocks_left = facts.goal_height.unwrap_or(0).saturating_sub(scanned_height.unwrap_or(0));
        Report {
            ok,
            checkpoint: facts.stored.last.map(|receipt| receipt.to_string()),
            last_delivered_height: facts.stored.last.map(|receipt| receipt.height),
            scanned_height,
            tip_height: facts.tip_height,
            blocks_behind: facts.tip_height.map(|tip| tip.saturating_sub(scanned_height.unwrap_or(0))),
            finalized_height: facts.finalized_height,
            idle_s: idle.as_secs(),
            uptime_s: facts.started_at.elapsed().as_secs(),
            events: facts.stored.events,
            rejects: facts.stored.rejects,
            rollbacks: facts.rollbacks,
            state,
            reason,
            events_per_s: events_per_s as u64,
            time_left_s: (state == State::Backfilling && blocks_per_s > 0.0)
                .then(|| (blocks_left as f64 / blocks_per_s) as u64),
            forks: facts.forks.iter().cloned().collect(),
            tables: facts.tables.iter().map(table).collect(),
            hooks: facts.hooks.clone(),
            goal_height: facts.goal_height,
            ready: finished || (ok && state == State::Tailing),
        }
    }

    /// Tells of each commit that stores events, and of each rollback, from now on.
    pub fn news(&self) -> broadcast::Receiver<News> {
        self.news.subscribe()
    }

    /// Whether this process has become the pipeline's writer, and has not failed since.
    pub fn is_writer(&self) -> bool {
        self.facts.lock().is_writer
    }

    /// Changes what is said of the receiver of webhooks called `name`.
    pub fn update_hook(&self, name: &str, update: impl FnOnce(&mut HookReport)) {
        update(self.facts.lock().hooks.entry(name.to_owned()).or_default());
    }

    pub(crate) fn set_patience(&self, patience: Duration) {
        self.facts.lock().patience = patience;
    }

    /// The health of a backfill that runs beside this pipeline.
    pub(crate) fn of_growth(&self) -> Self {
        let growth = self.of_side_reading();
        self.facts.lock().growth.insert(growth).clone()
    }

    /// The health of a recheck that runs beside this pipeline.
    pub(crate) fn of_recheck(&self) -> Self {
        let recheck = self.of_side_reading();
        self.facts.lock().recheck.insert(recheck).clone()
    }

    fn of_side_reading(&self) -> Self {
        let health = Self::new(&self.name);
        health.facts.lock().is_growth = true;
        health
    }

    /// The blocks from `height` on are in doubt, for `reason`; or none is.
    pub(crate) fn doubts(&self, height: Option<u64>, reason: Option<&str>) {
        let mut facts = self.facts.lock();
        facts.doubted_height = height;
        facts.doubt = reason.map(str::to_owned);
    }

    pub(crate) fn recheck_failed(&self, error: &Error) {
        let recheck = self.facts.lock().recheck.clone();
        recheck.inspect(|recheck| recheck.waiting(error));
    }

    /// The consumer holds everything up to the end of `trail`, but for what a backfill owes.
    pub(crate) fn verified(&self, trail: &Trail) {
        let mut facts = self.facts.lock();
        facts.see_trail(trail);
        facts.samples.pop_front_if(|(at, ..)| at.elapsed() > RATE_WINDOW);
        if facts.samples.back().is_none_or(|(at, ..)| at.elapsed().as_secs() > 0) {
            let sample = (Instant::now(), facts.stored.events, facts.proven_height().unwrap_or(0));
            facts.samples.push_back(sample);
        }
    }

    /// The sink was found to hold `stored`.
    pub(crate) fn stored(&self, stored: &Checkpoint) {
        self.facts.lock().see_tables(stored);
        self.verified(&stored.trail);
    }

    /// This process is the writer, and goes on from `stored`.
    pub(crate) fn opened(&self, stored: &Checkpoint) {
        self.stored(stored);
        let mut facts = self.facts.lock();
        let owed = Vec::from_iter(
            facts.tables.iter().filter(|(_, is_owed)| **is_owed).map(|(name, _)| name.as_str()),
        );
        if let Some(height) = facts.owed_height.filter(|_| !facts.is_writer) {
            tracing::info!("{}: backfilling {} from block {height}", self.name, owed.join(", "));
        }
        facts.is_writer = true;
        facts.samples.clear();
    }

    pub(crate) fn committed(&self, before: &Checkpoint, now: &Checkpoint) {
        if !before.backfills.is_empty() {
            self.stored(now);
            if now.backfills.is_empty() {
                tracing::info!(
                    "{}: the backfill is done, with {} events stored",
                    self.name,
                    now.trail.tally().events
                );
            }
        }
        if before.trail.tally() != now.trail.tally() {
            self.tell(now, None);
        }
    }

    pub(crate) fn rolled_back(&self, before: &Checkpoint, now: &Checkpoint, to: Cursor) {
        let events = before.trail.tally().events.saturating_sub(now.trail.tally().events);
        let mut facts = self.facts.lock();
        facts.see_tables(now);
        facts.rollbacks += 1;
        self.tell(now, Some(to.next_height));
        // An index undoes quiet blocks too, which is no news.
        if events > 0 {
            tracing::info!("{}: fork at block {}: undid {events} events", self.name, to.next_height);
            let fork = ForkReport {
                height: to.next_height,
                events,
                at_uptime_s: facts.started_at.elapsed().as_secs(),
            };
            facts.forks.push_back(fork);
            (facts.forks.len() > MOST_FORKS_KEPT).then(|| facts.forks.pop_front());
        }
    }

    fn tell(&self, now: &Checkpoint, undone_from_height: Option<u64>) {
        let (checkpoint, events) =
            (now.receipt().map(|receipt| receipt.to_string()), now.trail.tally().events);
        // It is no fault if no one is listening.
        let _ = self.news.send(News { undone_from_height, checkpoint, events, sequence: now.sequence });
    }

    pub(crate) fn standing_by(&self) {
        let (mut facts, reason) = (self.facts.lock(), "standing by, because another process is the writer");
        if facts.reason.as_deref() != Some(reason) {
            tracing::info!("{}: {reason}", self.name);
        }
        (facts.state, facts.reason, facts.is_writer) = (State::Starting, Some(reason.into()), false);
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
        facts.see_trail(trail);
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
        facts.is_writer &= !failed;
    }

    /// Logs only a change of state, so that neither a long outage nor a quiet feed fills the log.
    fn enter(&self, facts: &mut Facts, state: State, reason: Option<String>) {
        let name = &self.name;
        match &reason {
            _ if state == facts.state => {}
            Some(reason) => tracing::warn!("{name}: {reason}"),
            None if state == State::Tailing && !facts.is_growth && facts.owed_height.is_none() => {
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
    /// The height up to which every table is whole.
    fn proven_height(&self) -> Option<u64> {
        let first_unproven = self.owed_height.into_iter().chain(self.doubted_height).min();
        first_unproven.map_or(self.scanned_height, |height| height.checked_sub(1))
    }

    /// Events and blocks in a second.
    fn rates(&self) -> (f64, f64) {
        let Some((at, events, height)) = self.samples.front() else { return (0.0, 0.0) };
        let per_s = |count: u64| count as f64 / at.elapsed().as_secs_f64().max(0.2);
        (
            per_s(self.stored.events.saturating_sub(*events)),
            per_s(self.proven_height().unwrap_or(0).saturating_sub(*height)),
        )
    }

    fn see_trail(&mut self, trail: &Trail) {
        let scanned_height = trail.cursor().proven_height(self.tip_height);
        if self.scanned_height != scanned_height {
            self.news_at = Instant::now();
        }
        (self.stored, self.scanned_height) = (trail.tally(), scanned_height);
    }

    fn see_tables(&mut self, stored: &Checkpoint) {
        self.tables =
            stored.question.table_names().map(|name| (name.to_owned(), stored.owes(name))).collect();
        self.owed_height = stored.owed_heights().map(|owed| owed.start);
    }

    fn see(&mut self, head: Head) {
        self.head_at = Instant::now();
        if self.tip_height.replace(head.tip_height) != Some(head.tip_height) {
            self.news_at = self.head_at;
        }
        self.finalized_height = self.finalized_height.max(head.finalized_height());
    }
}
