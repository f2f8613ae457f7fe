//! What stores on the local disk have in common: the writer's lock, and blocking work.

use crate::{Error, Result};
use std::{
    fs::{File, TryLockError},
    io::{self, ErrorKind},
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::{sync::Mutex, task::JoinError};

/// How long a new writer waits for one that was just killed to let go.
pub const HANDOVER: Duration = Duration::from_secs(1);

/// Locks `path` for as long as the returned file is open. The system lets go when the process dies.
/// Blocks for up to [`HANDOVER`].
pub fn lock_writer(path: &Path, pipeline: &str) -> Result<File> {
    let failed = |error| file_error(path, &error);
    path.parent().map(std::fs::create_dir_all).transpose().map_err(failed)?;
    // Another user's lock file can be locked too, but only opened for reading.
    let file = File::open(path).or_else(|_| File::create(path)).map_err(failed)?;
    let asked_at = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) if asked_at.elapsed() > HANDOVER || is_simulated() => {
                return Err(Error::second_writer(pipeline));
            }
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(5)),
            Err(TryLockError::Error(error)) => return Err(failed(error)),
        }
    }
}

/// A full or failing disk is waited out; a path that cannot be used needs a person.
pub fn file_error(path: &Path, error: &io::Error) -> Error {
    use ErrorKind::{
        AlreadyExists, IsADirectory, NotADirectory, NotFound, PermissionDenied, ReadOnlyFilesystem,
    };
    let text = format!("cannot use {}: {error}", path.display());
    match error.kind() {
        AlreadyExists | IsADirectory | NotADirectory | NotFound | PermissionDenied | ReadOnlyFilesystem => {
            Error::Refused(format!("{text}. Check the path and its permissions"))
        }
        _ => Error::Unavailable(text),
    }
}

/// State that is only worked on off the runtime's threads, one call at a time and in order. A call that is
/// abandoned still finishes before the next begins, and keeps the state, with any lock in it, until then.
pub struct Worker<T>(Arc<Mutex<T>>);

impl<T: Send + 'static> Worker<T> {
    /// A worker on `state`.
    pub fn new(state: T) -> Self {
        Self(Arc::new(Mutex::new(state)))
    }

    /// Runs `work` after all the calls before it. A panic in it becomes an error.
    pub async fn run<R: Send + 'static>(
        &self,
        work: impl FnOnce(&mut T) -> Result<R> + Send + 'static,
    ) -> Result<R> {
        let mut state = self.0.clone().lock_owned().await;
        blocking(move || work(&mut state)).await.unwrap_or_else(|error| Err(Error::Handler(error.into())))
    }
}

/// Runs `work` off the runtime's threads.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, JoinError> {
    if is_simulated() {
        // Others get their turn, as they would while a thread worked.
        tokio::task::yield_now().await;
        return Ok(work());
    }
    tokio::task::spawn_blocking(work).await
}

#[cfg(feature = "simulation")]
thread_local! {
    /// Set by a simulation, which must decide the order of everything, and so allows no other thread.
    pub static IS_SIMULATED: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// Whether this thread is a simulation's.
pub fn is_simulated() -> bool {
    #[cfg(feature = "simulation")]
    return IS_SIMULATED.get();
    #[cfg(not(feature = "simulation"))]
    false
}
