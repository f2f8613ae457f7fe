//! Pipelines as a process: health over HTTP, progress, and a clean stop on a signal.

use crate::progress;
use counterfoil_core::{Failure, Pipeline, Shutdown, Sink, Source, records::Records};
use counterfoil_index::{Index, IndexSink};
use counterfoil_server::{Observer, Server};
use futures::future::{BoxFuture, FutureExt, join_all};
use std::{io, net::SocketAddr};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

type Job = Box<dyn FnOnce(Shutdown) -> BoxFuture<'static, Result<(), Failure>> + Send>;

fn job<S: Source, K: Sink<Batch = S::Batch>>(pipeline: Pipeline<S, K>) -> Job {
    Box::new(|shutdown| Box::pin(pipeline.run(shutdown)))
}

/// Why a run did not end well.
#[derive(thiserror::Error)]
pub enum RunError {
    /// The HTTP address could not be used. No pipeline was started.
    #[error(
        "cannot listen on {0}: {1}. If another Counterfoil is already running there, stop it or choose another address"
    )]
    Listen(SocketAddr, io::Error),
    /// These pipelines stopped on something that needs a person. The others ran on to their end.
    #[error("{}", .0.iter().map(|failure| format!("{}: {failure}", failure.pipeline)).collect::<Vec<_>>().join("\n"))]
    Failed(Vec<Failure>),
}

/// The same as `Display`, since this is what `main` prints when it returns the error.
impl std::fmt::Debug for RunError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

/// Runs pipelines side by side, as the `counterfoil` command does. One's failure does not stop the others.
#[derive(Default)]
pub struct Runner {
    jobs: Vec<Job>,
    /// Those that fill an index and end on catching up. They go first, so that its consumers find it full.
    first_jobs: Vec<Job>,
    server: Server,
    observers: Vec<(SocketAddr, Observer)>,
    /// The address, and whether the run may go on without it.
    listen: Option<(SocketAddr, bool)>,
}

impl Runner {
    /// A runner with no pipelines, that does not listen.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a pipeline.
    pub fn pipeline<S: Source, K: Sink<Batch = S::Batch>>(mut self, pipeline: Pipeline<S, K>) -> Self {
        self.server.pipelines.push(pipeline.health());
        self.jobs.push(job(pipeline));
        self
    }

    /// Adds an index and the pipeline that fills it, which [`Index::pipeline`] makes.
    pub fn index<S: Source<Batch = Records>>(
        mut self,
        index: Index,
        filling: Pipeline<S, IndexSink>,
    ) -> Self {
        self.server.indexes.push((index, Some(filling.health())));
        if filling.is_once() { &mut self.first_jobs } else { &mut self.jobs }.push(job(filling));
        self
    }

    /// Adds an open index that nothing fills, and serves it until the run is stopped.
    pub fn serve_index(mut self, index: Index) -> Self {
        self.server.indexes.push((index, None));
        self.jobs.push(Box::new(|shutdown| Box::pin(shutdown.cancelled_owned().map(Ok))));
        self
    }

    /// Takes a Stacks node's pushes at `address`.
    pub fn observer(mut self, address: SocketAddr, observer: Observer) -> Self {
        self.observers.push((address, observer));
        self
    }

    /// Makes every route but those of health want `token`, as `Authorization: Bearer`.
    pub fn token(mut self, token: impl Into<Option<String>>) -> Self {
        self.server.token = token.into();
        self
    }

    /// Serves the indexes, `/health`, `/health/{pipeline}` and `/ready` at `address`.
    pub fn listen(mut self, address: SocketAddr) -> Self {
        self.listen = Some((address, false));
        self
    }

    /// The same, but if the address is taken the pipelines still run, with a warning.
    pub fn listen_if_free(mut self, address: SocketAddr) -> Self {
        self.listen = Some((address, true));
        self
    }

    /// Runs until every pipeline has ended, or until SIGINT or SIGTERM, which finish the commits in hand.
    /// Logs and progress go to standard error, unless the program has a `tracing` subscriber of its own.
    pub async fn run(self) -> Result<(), RunError> {
        progress::init_logging();
        let shutdown = Shutdown::new();
        let _signals = AbortOnDropHandle::new(tokio::spawn(stop_on_signal(shutdown.clone())));
        self.run_until(shutdown).await
    }

    /// Runs until every pipeline has ended or `shutdown` is cancelled, leaving signals and the `tracing`
    /// subscriber alone.
    pub async fn run_until(self, shutdown: Shutdown) -> Result<(), RunError> {
        let of_indexes = self.server.indexes.iter().filter_map(|(_, health)| health.clone());
        let healths = of_indexes.chain(self.server.pipelines.iter().cloned()).collect();
        let _progress = AbortOnDropHandle::new(tokio::spawn(progress::show(healths)));
        let mut observers = Vec::new();
        for (address, observer) in self.observers {
            let listener =
                TcpListener::bind(address).await.map_err(|error| RunError::Listen(address, error))?;
            tracing::info!("taking a node's pushes on {}", listener.local_addr().unwrap_or(address));
            observers.push(AbortOnDropHandle::new(tokio::spawn(observer.serve(listener))));
        }
        let _server = match self.listen {
            None => None,
            Some((address, optional)) => match TcpListener::bind(address).await {
                Ok(listener) => {
                    tracing::info!("listening on http://{}", listener.local_addr().unwrap_or(address));
                    Some(AbortOnDropHandle::new(tokio::spawn(self.server.serve(listener))))
                }
                Err(error) if optional => {
                    tracing::warn!(
                        "running without HTTP, because {address} cannot be used: {error}. Set `listen`"
                    );
                    None
                }
                Err(error) => return Err(RunError::Listen(address, error)),
            },
        };
        let mut failures = Vec::new();
        for jobs in [self.first_jobs, self.jobs] {
            let tasks =
                jobs.into_iter().map(|job| AbortOnDropHandle::new(tokio::spawn(job(shutdown.clone()))));
            failures.extend(
                join_all(tasks)
                    .await
                    .into_iter()
                    .filter_map(|ended| ended.expect("a pipeline catches panics").err()),
            );
        }
        if failures.is_empty() { Ok(()) } else { Err(RunError::Failed(failures)) }
    }
}

/// The first signal asks for a clean stop. A second does not wait, which is as safe as any crash.
fn stop_on_signal(shutdown: Shutdown) -> impl Future<Output = ()> {
    // Registered before this returns, so that no early signal finds the default action in place.
    let mut signals = {
        use tokio::signal::unix::{SignalKind, signal};
        [SignalKind::interrupt(), SignalKind::terminate()]
            .map(|kind| signal(kind).expect("signals can be handled"))
    };
    async move {
        let [interrupt, terminate] = &mut signals;
        loop {
            tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
            if shutdown.is_cancelled() {
                std::process::exit(1);
            }
            shutdown.cancel();
        }
    }
}
