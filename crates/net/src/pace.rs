//! Spacing out requests to a server that has said to slow down.

use std::{sync::Mutex, time::Duration};
use tokio::time::Instant;

/// The first gap after a complaint: 50 requests in 10 seconds, a common limit of free endpoints.
const FIRST_GAP: Duration = Duration::from_millis(200);
const LONGEST_GAP: Duration = Duration::from_secs(1);
/// A server's own hint is obeyed up to this.
const LONGEST_HINT: Duration = Duration::from_secs(600);

/// One server's request budget, shared by all who ask it. There is no gap between requests until it
/// complains; the gap then doubles with each round of complaints, and narrows again with each answer.
pub struct Pace {
    least_gap: Duration,
    state: Mutex<State>,
}

struct State {
    gap: Duration,
    next_turn_at: Instant,
    slowed_at: Instant,
}

/// When a request was let go.
#[derive(Clone, Copy)]
pub struct Turn(Instant);

impl Pace {
    /// A pace of at most `max_rps` requests a second, if that is given.
    pub fn new(max_rps: Option<u32>) -> Self {
        let (least_gap, now) =
            (max_rps.map_or(Duration::ZERO, |rate| Duration::from_secs(1) / rate.max(1)), Instant::now());
        Self { least_gap, state: Mutex::new(State { gap: least_gap, next_turn_at: now, slowed_at: now }) }
    }

    fn state(&self) -> std::sync::MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    /// Waits until a request that counts as `calls` may go. Cancel-safe.
    pub async fn turn(&self, calls: u32) -> Turn {
        loop {
            let next_turn_at = {
                let (mut state, now) = (self.state(), Instant::now());
                if state.next_turn_at <= now {
                    state.next_turn_at = now + state.gap.max(self.least_gap * calls);
                    return Turn(now);
                }
                state.next_turn_at
            };
            tokio::time::sleep_until(next_turn_at).await;
        }
    }

    /// Hears that a request was answered.
    pub fn answered(&self) {
        let mut state = self.state();
        let kept = if state.gap > FIRST_GAP { 0.75 } else { 0.95 };
        state.gap = state.gap.mul_f32(kept).saturating_sub(Duration::from_micros(500)).max(self.least_gap);
    }

    /// Hears that the request of `turn` was told to slow down, and for how long if the server said.
    pub fn refused(&self, turn: Turn, retry_after: Option<Duration>) {
        let (mut state, now) = (self.state(), Instant::now());
        // Requests that were already on their way are part of the same complaint.
        if turn.0 >= state.slowed_at {
            (state.gap, state.slowed_at) =
                ((state.gap * 2).clamp(FIRST_GAP, LONGEST_GAP).max(self.least_gap), now);
        }
        state.next_turn_at = state.next_turn_at.max(now + retry_after.unwrap_or(state.gap).min(LONGEST_HINT));
    }
}
