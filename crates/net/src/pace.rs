//! Sending requests no faster than a server lets them through.
//!
//! There is no limit until the server refuses. The rate is then set a little below what it accepted, and rises
//! with each request that had to wait. Rates are in units of cost, so that a dear call waits longer than a cheap one.

use parking_lot::Mutex;
use std::time::Duration;
use tokio::{sync::Notify, time::Instant};

/// Calls that may be in flight before any has been accepted. One more may be for each `ACCEPTED_PER_CALL_IN_FLIGHT`
/// since, so that the first refusal wastes a small share of all calls.
const FIRST_CALLS_IN_FLIGHT: u64 = 12;
const ACCEPTED_PER_CALL_IN_FLIGHT: u64 = 10;
/// Units a second after the first refusal. What was accepted until then was a burst, and says nothing of the rate.
const FIRST_RATE: f64 = 10.0;
const LEAST_RATE: f64 = 0.2;
/// A batch holds this long's worth of calls.
const BATCH_TIME: Duration = Duration::from_millis(200);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
/// A server's own hint is obeyed up to this.
const LONGEST_HINT: Duration = Duration::from_secs(600);
/// A rate is forgotten after this long with no refusal.
const MEMORY: Duration = Duration::from_secs(900);
const LEAST_CALLS_MEASURED: u64 = 6;
const MOST_TOLERANCE: u32 = 3;
/// The weight that the share of refused calls keeps with each new call.
const KEPT_SHARE: f64 = 31.0 / 32.0;

/// One server's request budget, shared by all who ask it.
pub struct Pace {
    /// The least time for each call, if the user set a limit.
    least_gap: Duration,
    state: Mutex<State>,
    /// Requests wait here in order.
    queue: tokio::sync::Mutex<()>,
    /// Those of backfills wait here first, so that at most one of them is ever ahead of another request.
    backfill_queue: tokio::sync::Mutex<()>,
    landed: Notify,
}

/// What a request asks of the budget.
#[derive(Clone, Copy)]
pub struct Load {
    /// How many calls it holds.
    pub calls: u64,
    /// What each costs, where the cheapest kind costs 1.
    pub units_each: f64,
    /// Whether it gives way to other requests.
    pub is_backfill: bool,
}

impl Default for Load {
    fn default() -> Self {
        Self { calls: 1, units_each: 1.0, is_backfill: false }
    }
}

/// A request that was let go. It is in flight until this is dropped.
pub struct Turn<'a> {
    pace: &'a Pace,
    load: Load,
    sent_at: Instant,
    /// Whether the rate held it back.
    has_waited: bool,
}

struct State {
    next_turn_at: Instant,
    calls_in_flight: u64,
    calls_accepted: u64,
    refusals_in_a_row: u32,
    /// The share of recent calls that were refused.
    refused_share: f64,
    throttle: Option<Throttle>,
}

struct Throttle {
    rate: f64,
    /// Whether the rate comes from a measurement, or is still climbing from [`FIRST_RATE`].
    is_measured: bool,
    /// The highest rate that was measured.
    best_rate: f64,
    /// Raises the evidence that a cut takes, for a server that refuses some calls at any rate.
    tolerance: u32,
    cut_at: Instant,
    measured_from: Instant,
    calls_since_cut: u64,
    units_since_cut: f64,
    pause: Duration,
}

impl Pace {
    /// A pace of at most `max_rps` calls a second, if that is given.
    pub fn new(max_rps: Option<u32>) -> Self {
        let state = State {
            next_turn_at: Instant::now(),
            calls_in_flight: 0,
            calls_accepted: 0,
            refusals_in_a_row: 0,
            refused_share: 0.0,
            throttle: None,
        };
        Self {
            least_gap: max_rps.map_or(Duration::ZERO, |rate| Duration::from_secs(1) / rate.max(1)),
            state: Mutex::new(state),
            queue: Default::default(),
            backfill_queue: Default::default(),
            landed: Notify::new(),
        }
    }

    /// How many calls of this cost go through in a second; infinite if there is no known limit.
    pub fn calls_per_s(&self, units_each: f64) -> f64 {
        let rate = self.state.lock().throttle.as_ref().map_or(f64::INFINITY, |throttle| throttle.rate);
        (rate / units_each).min(1.0 / self.least_gap.as_secs_f64())
    }

    /// How many calls of this cost one request should hold at most.
    pub fn batch_calls(&self, units_each: f64) -> u64 {
        let by_rate = (self.calls_per_s(units_each) * BATCH_TIME.as_secs_f64()) as u64;
        by_rate.clamp(1, self.state.lock().most_calls_in_flight())
    }

    /// Waits until a request may go. Cancel-safe.
    pub async fn turn(&self, load: Load) -> Turn<'_> {
        let _behind_backfills = match load.is_backfill || load.calls > 1 {
            true => Some(self.wait_for_room(load).await),
            false => None,
        };
        let _place = self.queue.lock().await;
        let mut has_waited = false;
        loop {
            let next_turn_at = self.state.lock().next_turn_at;
            if next_turn_at <= Instant::now() {
                break;
            }
            has_waited = true;
            tokio::time::sleep_until(next_turn_at).await;
        }
        let gap = Duration::from_secs_f64(load.calls as f64 / self.calls_per_s(load.units_each));
        let sent_at = Instant::now();
        let mut state = self.state.lock();
        // A timer fires up to a millisecond late, which must not count against a high rate.
        let due_at = if has_waited && self.least_gap.is_zero() { state.next_turn_at } else { sent_at };
        state.next_turn_at = due_at + gap;
        state.calls_in_flight += load.calls;
        Turn { pace: self, load, sent_at, has_waited }
    }

    async fn wait_for_room(&self, load: Load) -> Option<tokio::sync::MutexGuard<'_, ()>> {
        let place = if load.is_backfill { Some(self.backfill_queue.lock().await) } else { None };
        loop {
            let landed = self.landed.notified();
            if self.state.lock().has_room_for(load) {
                return place;
            }
            landed.await;
        }
    }
}

impl Turn<'_> {
    /// Hears that the server let this many of the request's calls through.
    pub fn accepted(&self, calls: u64) {
        if calls == 0 {
            return;
        }
        let mut state = self.pace.state.lock();
        state.calls_accepted += calls;
        state.refusals_in_a_row = 0;
        state.refused_share *= KEPT_SHARE.powi(calls as i32);
        if state.throttle.take_if(|throttle| throttle.cut_at.elapsed() > MEMORY).is_some() {
            state.calls_accepted = 0;
        }
        let Some(throttle) = &mut state.throttle else { return };
        throttle.calls_since_cut += calls;
        throttle.units_since_cut += calls as f64 * self.load.units_each;
        if self.has_waited {
            // The longer it goes well, the likelier it is that the limit has risen.
            let slow_step = 0.002 * (1.0 + throttle.calls_since_cut as f64 / 40.0);
            let step = if throttle.is_measured { slow_step.min(0.03) } else { 0.06 };
            throttle.rate *= 1.0 + (step * calls as f64).min(0.2);
        }
    }

    /// Hears that the server told this many of the request's calls to slow down, and for how long if it said.
    pub fn refused(&self, calls: u64, retry_after: Option<Duration>) {
        let mut state = self.pace.state.lock();
        let now = Instant::now();
        if let Some(hint) = retry_after {
            state.next_turn_at = state.next_turn_at.max(now + hint.min(LONGEST_HINT));
        }
        // Requests that were already on their way are part of the same complaint.
        if state.throttle.as_ref().is_some_and(|throttle| self.sent_at <= throttle.cut_at) {
            return;
        }
        state.refusals_in_a_row += calls as u32;
        state.refused_share = 1.0 - (1.0 - state.refused_share) * KEPT_SHARE.powi(calls as i32);
        let tolerance = state.throttle.as_ref().map_or(0, |throttle| throttle.tolerance);
        let is_limit = state.refusals_in_a_row >= 2 + 2 * tolerance
            || state.refused_share > 0.16 + 0.15 * f64::from(tolerance);
        if is_limit {
            let pause = state.cut();
            state.next_turn_at = state.next_turn_at.max(now + pause);
        } else if retry_after.is_none() {
            // One refusal may be chance. If it was the limit, a call that follows at once is refused too.
            state.next_turn_at = state.next_turn_at.min(now + self.pace.least_gap);
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.pace.state.lock().calls_in_flight -= self.load.calls;
        self.pace.landed.notify_waiters();
    }
}

impl State {
    fn most_calls_in_flight(&self) -> u64 {
        FIRST_CALLS_IN_FLIGHT + self.calls_accepted / ACCEPTED_PER_CALL_IN_FLIGHT
    }

    fn has_room_for(&self, load: Load) -> bool {
        self.calls_in_flight <= 2 || self.calls_in_flight + load.calls <= self.most_calls_in_flight()
    }

    /// Lowers the rate, and returns how long to pause.
    fn cut(&mut self) -> Duration {
        let now = Instant::now();
        let throttle = self.throttle.get_or_insert(Throttle {
            rate: FIRST_RATE,
            is_measured: false,
            best_rate: 0.0,
            tolerance: 0,
            cut_at: now,
            measured_from: now,
            calls_since_cut: 0,
            units_since_cut: 0.0,
            pause: FIRST_PAUSE / 2,
        });
        throttle.cut_at = now;
        self.refused_share = 0.0;
        // Nothing has got through, as when a quota is spent. That says little of the rate.
        if throttle.calls_since_cut == 0 {
            throttle.rate = throttle.rate.min(FIRST_RATE.max(throttle.rate / 2.0));
            throttle.pause = (throttle.pause * 2).min(LONGEST_PAUSE);
            return throttle.pause;
        }
        // A token bucket was empty then and is empty now, so it was refilled with just what it accepted.
        let accepted_rate =
            throttle.units_since_cut / throttle.measured_from.elapsed().as_secs_f64().max(0.001);
        let accepted_rate = accepted_rate.min(throttle.rate);
        throttle.rate = (accepted_rate.max(throttle.rate * 0.5) * 0.9).max(LEAST_RATE);
        throttle.is_measured = true;
        if throttle.calls_since_cut >= LEAST_CALLS_MEASURED {
            throttle.best_rate = throttle.best_rate.max(accepted_rate);
        }
        if throttle.rate < throttle.best_rate / 2.5 {
            // It still refuses at far less than it has taken, so it refuses at random, or its limit has fallen.
            if throttle.tolerance < MOST_TOLERANCE {
                throttle.rate = throttle.best_rate;
                throttle.is_measured = false;
            }
            throttle.tolerance = (throttle.tolerance + 1) % (MOST_TOLERANCE + 1);
            throttle.best_rate = 0.0;
        }
        throttle.measured_from = now;
        throttle.calls_since_cut = 0;
        throttle.units_since_cut = 0.0;
        throttle.pause = FIRST_PAUSE;
        throttle.pause
    }
}
