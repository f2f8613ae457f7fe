//! The one source of chance, and the record of what happened.

use fastrand::Rng;
use parking_lot::Mutex;
use std::{
    collections::BTreeMap,
    fmt::Arguments,
    hash::{DefaultHasher, Hash, Hasher},
    ops::RangeBounds,
    sync::Arc,
    time::Duration,
};
use tokio::time::Instant;

/// How often each kind of thing happened.
pub type Counts = BTreeMap<&'static str, u64>;

/// A kind of trouble. Each seed gives each its own rate, which is often zero, so that rare mixes get their turn.
#[derive(Clone, Copy)]
pub enum Trouble {
    Fork,
    ProviderFault,
    StaleAnswer,
    SinkFault,
    Crash,
    ConfigChange,
    ShortAnswer,
    TimeOut,
}

#[derive(Clone)]
pub struct Fate(Arc<Mutex<State>>);

struct State {
    rng: Rng,
    rates: [f64; 8],
    is_verbose: bool,
    began_at: Option<Instant>,
    digest: DefaultHasher,
    counts: Counts,
    violation: Option<String>,
}

impl Fate {
    pub fn new(seed: u64, is_verbose: bool) -> Self {
        let mut rng = Rng::with_seed(Rng::with_seed(seed).u64(..));
        let rates = [0.7, 0.2, 0.4, 0.2, 0.15, 0.35, 0.3, 0.01]
            .map(|most: f64| if rng.u8(..4) == 0 { 0.0 } else { most * rng.f64() });
        let (began_at, digest, counts, violation) = Default::default();
        Self(Arc::new(Mutex::new(State { rng, rates, is_verbose, began_at, digest, counts, violation })))
    }

    pub fn number(&self, range: impl RangeBounds<u64>) -> u64 {
        self.0.lock().rng.u64(range)
    }

    pub fn one_in(&self, count: u64) -> bool {
        self.number(..count) == 0
    }

    pub fn pick<T: Clone>(&self, choices: &[T]) -> T {
        choices[self.number(..choices.len() as u64) as usize].clone()
    }

    pub fn strikes(&self, trouble: Trouble) -> bool {
        let State { rng, rates, .. } = &mut *self.0.lock();
        rng.f64() < rates[trouble as usize]
    }

    pub fn may_strike(&self, trouble: Trouble) -> bool {
        self.0.lock().rates[trouble as usize] > 0.0
    }

    /// Ends all trouble.
    pub fn calm(&self) {
        self.0.lock().rates = Default::default();
    }

    pub async fn pause(&self, most_ms: u64) {
        tokio::time::sleep(Duration::from_millis(self.number(..=most_ms))).await;
    }

    /// Counts what happens out of sight of the clock.
    pub fn count(&self, what: &'static str) {
        *self.0.lock().counts.entry(what).or_default() += 1;
    }

    pub fn note(&self, what: &'static str, detail: Arguments<'_>) {
        self.count(what);
        let mut state = self.0.lock();
        let time = state.began_at.get_or_insert_with(Instant::now).elapsed();
        (time, what).hash(&mut state.digest);
        if state.is_verbose {
            println!("{:8.3} {what} {detail}", time.as_secs_f64());
        }
    }

    pub fn has_seen(&self, what: &str) -> bool {
        self.0.lock().counts.contains_key(what)
    }

    /// Keeps the first guarantee that was broken.
    pub fn judge(&self, verdict: Result<(), String>) {
        if let Err(violation) = verdict {
            self.note("violation", format_args!("{violation}"));
            self.0.lock().violation.get_or_insert(violation);
        }
    }

    pub fn verdict(&self) -> Result<(), String> {
        self.0.lock().violation.clone().map_or(Ok(()), Err)
    }

    /// Adds its counts to `counts`, and returns a digest of what happened when.
    pub fn sum_up(&self, counts: &mut Counts) -> u64 {
        let state = self.0.lock();
        state.counts.iter().for_each(|(what, count)| *counts.entry(what).or_default() += count);
        state.digest.finish()
    }
}
