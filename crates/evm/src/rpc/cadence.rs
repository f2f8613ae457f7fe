//! When to ask for the tip.
//!
//! A chain with a steady beat is asked when its next block is due, and otherwise only often enough to keep heights
//! fresh. One that makes blocks faster than it is polled is read in ranges. Any other is asked every poll interval.

use std::{collections::VecDeque, time::Duration};
use tokio::time::Instant;

/// However quiet the chain, its heights are never older than this, or than the poll interval.
const LONGEST_GAP: Duration = Duration::from_millis(4900);
/// Blocks that come faster than this are not waited for one by one.
const LEAST_PERIOD: Duration = Duration::from_millis(900);
const SIGHTINGS_KEPT: usize = 9;
/// A chain is fast once its tip has moved at this many polls in a row.
const SIGHTINGS_OF_A_FAST_CHAIN: usize = 5;

/// How a chain makes its blocks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Beat {
    Irregular,
    /// One in this long.
    Regular(Duration),
    /// One in this long, which is less than about a second.
    Fast(Duration),
}

pub(super) struct Cadence {
    poll_interval: Duration,
    /// The time between blocks that recent headers give, if it is steady.
    header_period: Option<Duration>,
    /// The newest tips, and when each was first seen.
    sightings: VecDeque<(u64, Instant)>,
    /// The tip's height, and when it was last asked for or announced.
    tip: Option<(u64, Instant)>,
    /// When to ask for the next block of a regular chain.
    due_at: Option<Instant>,
    /// Polls since then that did not find it.
    misses: u32,
    /// Blocks in a row that the first poll found, which may then have come long before it.
    hits: u32,
    /// Whether `due_at` is only a time before which the block will not come.
    is_searching: bool,
    /// Whether the headers' times are the clock's.
    keeps_time: bool,
    /// For this many more blocks the chain counts as jittery, and `due_at` is kept near the middle of their times.
    jittery_blocks: u32,
}

impl Cadence {
    pub fn new(poll_interval: Duration) -> Self {
        Self {
            poll_interval,
            header_period: None,
            sightings: VecDeque::new(),
            tip: None,
            due_at: None,
            misses: 0,
            hits: 0,
            is_searching: false,
            keeps_time: false,
            jittery_blocks: 0,
        }
    }

    /// Learns from the times of the newest consecutive headers, in seconds since 1970, and the clock's.
    pub fn learn_from_headers(&mut self, times: &[u64], now: Duration) {
        let mut gaps = Vec::from_iter(times.windows(2).map(|pair| pair[1].saturating_sub(pair[0])));
        gaps.sort_unstable();
        let Some((median, newest)) = gaps.get(gaps.len() / 2).zip(times.last()) else { return };
        // A missed slot leaves one gap longer.
        let is_steady = *median > 0 && gaps.iter().filter(|gap| *gap != median).count() <= gaps.len() / 4;
        self.header_period = is_steady.then(|| Duration::from_secs(*median));
        // Only a chain whose times are the clock's tells by them when its next block is due.
        let age = (now + Duration::from_secs(1)).checked_sub(Duration::from_secs(*newest));
        if let Some((period, age)) = self.header_period.zip(age).filter(|_| self.sightings.is_empty())
            && age < period * 3 / 2 + Duration::from_secs(1)
        {
            self.due_at = Some(Instant::now() + (period + Duration::from_secs(1)).saturating_sub(age));
            self.is_searching = true;
            self.keeps_time = true;
        }
    }

    pub fn beat(&self) -> Beat {
        let per_block =
            |from: &(u64, Instant), to: &(u64, Instant)| (to.1 - from.1).div_f64((to.0 - from.0) as f64);
        let sightings = Vec::from_iter(&self.sightings);
        if let Some(recent) = sightings.last_chunk::<SIGHTINGS_OF_A_FAST_CHAIN>() {
            let (first, last) = (recent[0], recent[recent.len() - 1]);
            let longest_pause = self.quiet_gap() + LEAST_PERIOD;
            let has_kept_moving = recent.windows(2).all(|pair| pair[1].1 - pair[0].1 < longest_pause)
                && self.tip.is_some_and(|(_, at)| at - last.1 < LEAST_PERIOD);
            if has_kept_moving && per_block(first, last) < LEAST_PERIOD {
                return Beat::Fast(per_block(first, last));
            }
        }
        let gaps = Vec::from_iter(sightings.windows(2).map(|pair| per_block(pair[0], pair[1])));
        let fitting = |period: Duration| {
            let fits =
                |gap: &&Duration| gap.abs_diff(period) <= self.poll_interval.min(period / 2).max(period / 3);
            Vec::from_iter(gaps.iter().filter(fits))
        };
        let is_beat = |period: &Duration| {
            *period >= LEAST_PERIOD && fitting(*period).len() >= gaps.len() - gaps.len() / 4
        };
        let mut sorted = gaps.clone();
        sorted.sort_unstable();
        let seen =
            sorted.get(sorted.len() / 2).copied().filter(|median| gaps.len() >= 3 && is_beat(median)).map(
                |median| {
                    let fitting = fitting(median);
                    fitting.iter().copied().sum::<Duration>() / fitting.len() as u32
                },
            );
        let told = self
            .header_period
            .filter(|told| is_beat(told) && seen.is_none_or(|seen| seen.abs_diff(*told) < *told / 8));
        match told.or(seen).filter(|_| self.due_at.is_some() || !sightings.is_empty()) {
            // A chain that has missed three beats has stopped, or mines on demand.
            Some(period)
                if self.due_at.zip(self.tip).is_none_or(|(due_at, (_, at))| at < due_at + period * 3) =>
            {
                Beat::Regular(period)
            }
            _ => Beat::Irregular,
        }
    }

    /// Hears that the tip was at `height` at the time `at`.
    pub fn saw(&mut self, height: u64, at: Instant) {
        let planned_at = self.next_poll(false);
        let Some((last_height, _)) = self.tip.replace((height, at)) else { return };
        if height <= last_height {
            self.misses += u32::from(self.due_at.is_some_and(|due_at| at >= due_at));
            self.sightings.retain(|(seen, _)| *seen <= height);
            return;
        }
        // No one was asking, as during a backfill, so when the block came is not known.
        if planned_at.is_some_and(|planned_at| at > planned_at + self.poll_interval.max(LEAST_PERIOD)) {
            self.sightings.clear();
            self.due_at = None;
            return;
        }
        self.sightings.push_back((height, at));
        (self.sightings.len() > SIGHTINGS_KEPT).then(|| self.sightings.pop_front());
        let due_at = self.due_at.take();
        let misses = std::mem::take(&mut self.misses);
        let Beat::Regular(period) = self.beat() else { return };
        let step = self.step();
        self.jittery_blocks = self.jittery_blocks.saturating_sub(1);
        let came_at = match due_at {
            Some(due_at) if at >= due_at && misses == 0 && height == last_height + 1 => {
                // Ask a little sooner each time, until that is too soon.
                self.hits += 1;
                due_at
                    - if self.is_searching || self.jittery_blocks > 0 || self.hits > 10 {
                        step
                    } else {
                        step / 8
                    }
            }
            Some(due_at) if misses > 0 && at < due_at + period / 2 && !self.is_searching => {
                self.hits = 0;
                self.jittery_blocks = if misses > 1 { 8 } else { self.jittery_blocks };
                due_at + step
            }
            // Its slot was missed.
            Some(due_at)
                if misses > 0 && !self.is_searching && (at - due_at).abs_diff(period) < period / 3 =>
            {
                due_at + period
            }
            // It came sooner than was thought, by how much is not known. Polling through the next gap finds out.
            Some(due_at) if at < due_at || misses == 0 => {
                self.is_searching = true;
                at - LONGEST_GAP.min(period / 2)
            }
            _ => {
                self.hits = 0;
                self.is_searching = false;
                at - step / 2
            }
        };
        self.due_at = Some(came_at + period);
    }

    /// When to ask next; `None` before the first poll. A chain `is_busy` while its blocks bring wanted logs.
    pub fn next_poll(&self, is_busy: bool) -> Option<Instant> {
        let (_, polled_at) = self.tip?;
        Some(match (self.beat(), self.due_at) {
            (Beat::Fast(_), _) if is_busy => polled_at + self.poll_interval * 3 / 5,
            (Beat::Fast(_), _) => polled_at + self.quiet_gap(),
            (Beat::Regular(period), Some(due_at)) if self.poll_interval < period => match self.misses {
                0 => due_at.min(polled_at + self.gap_before_due(polled_at)).max(polled_at + self.step()),
                1 => polled_at + self.step(),
                _ => polled_at + self.poll_interval,
            },
            _ => polled_at + self.poll_interval,
        })
    }

    /// Until a second block bears out the headers, it may be a chain that mines on demand, so gaps widen gradually.
    fn gap_before_due(&self, polled_at: Instant) -> Duration {
        match self.sightings.front().filter(|_| self.sightings.len() == 1 && !self.keeps_time) {
            Some((_, seen_at)) => ((polled_at - *seen_at) / 2).clamp(self.poll_interval, self.longest_gap()),
            None => self.longest_gap(),
        }
    }

    /// The longest time between polls.
    pub fn longest_gap(&self) -> Duration {
        LONGEST_GAP.min(self.poll_interval * 10).max(self.poll_interval)
    }

    /// The time between polls of a fast chain that brings nothing.
    fn quiet_gap(&self) -> Duration {
        (self.poll_interval * 4).min(self.longest_gap())
    }

    fn step(&self) -> Duration {
        self.poll_interval / 2
    }
}

#[cfg(test)]
mod tests {
    use super::Cadence;
    use std::time::Duration;
    use tokio::time::{Instant, sleep_until};

    /// Follows blocks that come at `times_ms`. Returns the polls for each block, and the median and the longest
    /// delay in milliseconds, all from the fourth block on.
    async fn follow(header_period_s: u64, times_ms: &[u64], is_busy: bool) -> (f64, u64, u64) {
        let mut cadence = Cadence::new(Duration::from_millis(500));
        let began_at = Instant::now();
        cadence.learn_from_headers(&[0, 1, 2, 3, 4].map(|block| block * header_period_s), Duration::MAX / 2);
        let mut delays = Vec::new();
        let mut polls = 0;
        while delays.len() < times_ms.len() {
            sleep_until(cadence.next_poll(is_busy).unwrap_or(began_at)).await;
            let now_ms = began_at.elapsed().as_millis() as u64;
            let height = times_ms.partition_point(|time| *time <= now_ms);
            polls += usize::from(delays.len() >= 3);
            delays.extend(times_ms[delays.len()..height].iter().map(|time| now_ms - time));
            cadence.saw(height as u64, Instant::now());
        }
        let mut delays = delays.split_off(3);
        delays.sort_unstable();
        (polls as f64 / delays.len() as f64, delays[delays.len() / 2], delays[delays.len() - 1])
    }

    fn beat(period_ms: u64, jitter_ms: u64, seed: u64) -> Vec<u64> {
        let mut rng = fastrand::Rng::with_seed(seed);
        let phase_ms = rng.u64(1..period_ms);
        (0..200).map(|block| phase_ms + block * period_ms + rng.u64(..=jitter_ms)).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn g14_a_regular_chain_is_polled_little_and_seen_soon() {
        for seed in 0..20 {
            for (header_period_s, period_ms, jitter_ms, most_polls) in [
                (12, 12_000, 0, 3.3),
                (12, 12_000, 200, 3.5),
                (12, 12_000, 3000, 5.5),
                (2, 2000, 100, 1.5),
                (1, 1000, 50, 1.5),
                // Headers that tell nothing, or the wrong thing.
                (0, 4000, 0, 1.6),
                (12, 2000, 0, 1.6),
            ] {
                let (polls, median_ms, longest_ms) =
                    follow(header_period_s, &beat(period_ms, jitter_ms, seed), false).await;
                let case = format!("seed {seed}, {period_ms} ms with {jitter_ms} of jitter");
                let most_ms = if jitter_ms < 1000 { 300 } else { 500 };
                assert!(
                    polls < most_polls && median_ms < most_ms && longest_ms < 5000,
                    "{case}: {polls}, {median_ms}"
                );
            }
        }
    }

    #[tokio::test(start_paused = true)]
    async fn g14_a_fast_chain_is_polled_often_only_while_it_is_busy() {
        let (polls, ..) = follow(0, &beat(250, 20, 1), false).await;
        assert!(polls < 0.16, "{polls}");
        let (_, median_ms, _) = follow(0, &beat(250, 20, 1), true).await;
        assert!(median_ms < 200, "{median_ms}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_chain_that_mines_on_demand_is_seen_within_a_poll_interval() {
        for seed in 0..20 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut time_ms = 0;
            let times = Vec::from_iter((0..200).map(|_| {
                time_ms += 1 << rng.u8(8..16);
                time_ms
            }));
            let (_, median_ms, _) = follow(12, &times, true).await;
            assert!(median_ms < 300, "seed {seed}: {median_ms}");
        }
    }
}
