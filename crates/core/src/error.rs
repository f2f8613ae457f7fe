//! Errors, sorted by what the caller should do about them.

use std::{fmt, time::Duration};

/// Any error that a handler may return.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// A result whose error says what to do next.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. Messages never hold a password, a key or the path of a provider's URL.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Wait and try again: the source or sink is down, busy, full or talking nonsense.
    #[error("{0}")]
    Unavailable(String),
    /// Wait, for `retry_after` if the provider said how long, and try again.
    #[error("{reason}")]
    RateLimited {
        /// What the provider said.
        reason: String,
        /// How long it asked us to wait.
        retry_after: Option<Duration>,
    },
    /// Wait: the source is short of blocks that were already read, or has only just replaced them.
    #[error("{0}")]
    Behind(String),
    /// Wait, but give up after a while if the run is only to catch up: the source answers, but what it says cannot
    /// be read, or be known to be whole.
    #[error("{0}")]
    Unproven(String),
    /// Look for a fork: the source does not confirm the block that the read was anchored on.
    #[error("the source's chain changed during a read")]
    Unanchored,
    /// Stop: a person must fix the cause. The message says how.
    #[error("{0}")]
    Refused(String),
    /// Stop: stored data cannot be read back. The message names the file.
    #[error("{0}")]
    Damaged(String),
    /// Stop: what is stored answers another question, and only starting over can change that.
    #[error("{0}")]
    NeedsReset(String),
    /// Stop: some tables hold rows that are no longer asked for, and only dropping those can change that.
    #[error("{reason}")]
    NeedsDrop {
        /// What has changed.
        reason: String,
        /// The tables.
        tables: Vec<String>,
    },
    /// Stop, or stand by: another process has the writer's place.
    #[error("{0}")]
    Occupied(String),
    /// Stop: finalized data has left the chain, and only a person may undo it.
    #[error("the source no longer has block {orphaned_height}, which it had called final")]
    ForkBelowFinality {
        /// The oldest known block that the source has replaced.
        orphaned_height: u64,
        /// The newest known block that it still has.
        safe_height: Option<u64>,
    },
    /// Stop: the user's handler failed, and nothing of its batch was kept.
    #[error("the handler failed: {}", causes(&**.0))]
    Handler(BoxError),
}

impl Error {
    /// Whether trying again later can succeed with no person's help.
    pub fn is_transient(&self) -> bool {
        matches!(
            self,
            Self::Unavailable(_)
                | Self::RateLimited { .. }
                | Self::Behind(_)
                | Self::Unproven(_)
                | Self::Unanchored
        )
    }

    /// The writer's place is taken.
    pub fn second_writer(pipeline: &str) -> Self {
        Self::Occupied(format!(
            "another process is already writing `{pipeline}`, and there can be only one writer. Stop that \
             process first"
        ))
    }

    /// This writer has lost its place: the stored checkpoint is no longer the one it wrote.
    pub fn stale_writer(pipeline: &str) -> Self {
        Self::Refused(format!(
            "another writer has taken over `{pipeline}`, so this one stops. Run only one process for it"
        ))
    }
}

/// An error and its causes on one line. Libraries often keep the useful part in the last cause.
pub fn causes(error: &(dyn std::error::Error + 'static)) -> String {
    let mut line = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()) {
        let cause = cause.to_string();
        if !line.contains(&cause) {
            line = format!("{line}: {cause}");
        }
    }
    line
}

/// Why a pipeline stopped, with the command that recovers it.
#[derive(Debug)]
pub struct Failure {
    /// The pipeline's name.
    pub pipeline: String,
    /// What `counterfoil rewind` and `reset` need, after the name, to find this pipeline.
    pub locator: String,
    /// The cause.
    pub error: Error,
}

impl std::error::Error for Failure {}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { pipeline, locator, error } = self;
        match error {
            Error::ForkBelowFinality { safe_height: Some(height), .. } => write!(
                f,
                "{error}. Nothing was changed. If the source is right, undo the blocks above the last one \
                 that still holds with `counterfoil rewind {pipeline} --to {height}{locator}`"
            ),
            Error::ForkBelowFinality { safe_height: None, .. } => write!(
                f,
                "{error}. Nothing was changed. If the source is right, undo the blocks above the fork with \
                 `counterfoil rewind {pipeline} --to HEIGHT{locator}`, or start over with `counterfoil \
                 reset {pipeline}{locator}`"
            ),
            Error::NeedsReset(_) => write!(
                f,
                "{error}. Nothing was changed. Put it back as it was, or drop the rows and start over with \
                 `counterfoil reset {pipeline}{locator}`"
            ),
            Error::NeedsDrop { tables, .. } => write!(
                f,
                "{error}. Nothing was changed. Put it back as it was, or drop those rows with `counterfoil \
                 reset {pipeline} --table {}{locator}`",
                tables.join(",")
            ),
            _ => error.fmt(f),
        }
    }
}
