//! Connections for readers.

use counterfoil_core::{Error, Result};
use parking_lot::Mutex;
use std::time::Duration;
use tokio::sync::{Semaphore, SemaphorePermit};

/// More queries at once would only take the database from its writer.
const CONNECTIONS: usize = 4;
const LONGEST_WAIT: Duration = Duration::from_secs(2);

/// A few connections, each used by one query at a time.
pub(crate) struct Pool<T> {
    idle: Mutex<Vec<T>>,
    turns: Semaphore,
}

impl<T> Pool<T> {
    pub fn new() -> Self {
        Self { idle: Mutex::default(), turns: Semaphore::new(CONNECTIONS) }
    }

    /// Waits for a turn. With it comes an idle connection, if there is one.
    pub async fn take(&self) -> Result<(SemaphorePermit<'_>, Option<T>)> {
        let turn = tokio::time::timeout(LONGEST_WAIT, self.turns.acquire()).await.ok().and_then(Result::ok);
        let turn = turn.ok_or_else(|| {
            Error::Unavailable("the database has more queries than it can answer. Try again".into())
        })?;
        Ok((turn, self.idle.lock().pop()))
    }

    pub fn give_back(&self, connection: T) {
        self.idle.lock().push(connection);
    }
}
