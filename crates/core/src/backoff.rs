//! Waiting out an outage, however long it lasts, and noticing one that makes no sound.

use crate::{Error, Health};
use std::{pin::pin, time::Duration};
use tokio::time::{Instant, timeout};

const FIRST_WAIT: Duration = Duration::from_millis(50);
const LONGEST_WAIT: Duration = Duration::from_secs(3);
/// A provider's own hint is obeyed up to this.
const LONGEST_HINT: Duration = Duration::from_secs(600);
/// One that gives up does so when the truth could not be had for this long.
const UNPROVEN_PATIENCE: Duration = Duration::from_secs(15);

/// Counts failures in a row.
#[derive(Default)]
pub(crate) struct Backoff {
    failures: u32,
    /// Whether [`Error::Unproven`] becomes fatal if it lasts.
    pub gives_up: bool,
    unproven_since: Option<Instant>,
}

impl Backoff {
    /// Shows a transient `error` in health and sleeps; gives any other back.
    pub(crate) async fn wait(&mut self, error: Error, health: &Health) -> Result<(), Error> {
        if !error.is_transient() {
            return Err(error);
        }
        match &error {
            Error::Unproven(cause) if self.gives_up => {
                if self.unproven_since.get_or_insert_with(Instant::now).elapsed() >= UNPROVEN_PATIENCE {
                    return Err(Error::Refused(cause.clone()));
                }
            }
            _ => self.unproven_since = None,
        }
        let mut wait = (FIRST_WAIT * (1 << self.failures.min(8))).min(LONGEST_WAIT);
        match error {
            Error::RateLimited { retry_after: Some(hint), .. } => wait = wait.max(hint.min(LONGEST_HINT)),
            // A lagging source is healthy, and is polled at the usual pace.
            Error::Behind(_) => wait = wait.min(Duration::from_millis(500)),
            _ => {}
        }
        // One failure is weather; only a second in a row is news.
        if self.failures > 0 || wait > FIRST_WAIT {
            health.waiting(&error);
        }
        self.failures = self.failures.saturating_add(1);
        tokio::time::sleep(wait).await;
        Ok(())
    }

    pub(crate) fn reset(&mut self) {
        self.failures = 0;
        self.unproven_since = None;
    }
}

/// A call to the sink that takes this long shows in health.
const SLOW_CALL: Duration = Duration::from_secs(10);
const FIRST_TIME_LIMIT: Duration = Duration::from_secs(120);
const LONG_TIME_LIMIT: Duration = Duration::from_secs(24 * 3600);

/// The time limit on calls to a sink. It doubles each time it is hit, so that a dead connection is given
/// up, and work that is merely slow gets through in the end.
pub(crate) struct Deadline {
    limit: Duration,
    health: Health,
}

impl Deadline {
    pub(crate) fn new(health: Health) -> Self {
        Self { limit: FIRST_TIME_LIMIT, health }
    }

    /// The same for work that grows with the stored rows, such as building an index.
    pub(crate) async fn watch_long<T>(
        &self,
        call: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        Self { limit: LONG_TIME_LIMIT, health: self.health.clone() }.watch(call).await
    }

    pub(crate) async fn watch<T>(
        &mut self,
        call: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let silent_for = |time: Duration| {
            Error::Unavailable(format!("the sink has not answered for {} s", time.as_secs()))
        };
        let mut call = pin!(call);
        if let Ok(result) = timeout(SLOW_CALL, &mut call).await {
            return result;
        }
        self.health.waiting(&silent_for(SLOW_CALL));
        timeout(self.limit - SLOW_CALL, call).await.unwrap_or_else(|_| {
            let error = silent_for(self.limit);
            self.limit = self.limit.saturating_mul(2);
            Err(error)
        })
    }
}
