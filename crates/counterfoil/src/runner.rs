//! Pipelines as a process: health over HTTP, progress, and a clean stop on a signal.

use crate::progress;
use counterfoil_core::{Failure, Pipeline, Shutdown, Sink, Source, records::Records};
use counterfoil_index::{Index, IndexSink};
use counterfoil_server::{Observer, ServedChain, ServedTables, Server};
use futures::future::{BoxFuture, FutureExt, join_all};
use std::{io, net::SocketAddr, time::Duration};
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
    /// The HTTP address is open to other machines, and there is no token. No pipeline was started.
    #[error("other machines could reach {0}. Set a token too, or listen on 127.0.0.1")]
    Unguarded(SocketAddr),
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
    stands_by: bool,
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

    /// Lets pages of these origins, such as `https://app.example`, call the server. `*` stands for any.
    pub fn cors(mut self, origins: Vec<String>) -> Self {
        self.server.cors = origins;
        self
    }

    /// Serves the tables of the pipeline called `pipeline`, read-only.
    pub fn tables(mut self, pipeline: &str, tables: ServedTables) -> Self {
        self.server.tables.insert(pipeline.to_owned(), tables);
        self
    }

    /// Shows a chain on the status page.
    pub fn chain(mut self, name: &str, chain: ServedChain) -> Self {
        self.server.chains.insert(name.to_owned(), chain);
        self
    }

    /// Whether to wait for an address that another process has, rather than fail.
    pub fn standby(mut self, stands_by: bool) -> Self {
        self.stands_by = stands_by;
        self
    }

    /// Serves health, metrics, the status page, the indexes and the tables at `address`. Any interface but loopback
    /// needs a token.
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
        self.run_until(shutdown_on_signal()).await
    }

    /// Runs until every pipeline has ended or `shutdown` is cancelled, leaving signals and the `tracing`
    /// subscriber alone.
    pub async fn run_until(self, shutdown: Shutdown) -> Result<(), RunError> {
        let of_indexes = self.server.indexes.iter().filter_map(|(_, health)| health.clone());
        let healths = of_indexes.chain(self.server.pipelines.iter().cloned()).collect();
        let _progress = AbortOnDropHandle::new(tokio::spawn(progress::show(healths)));
        let mut servers = Vec::new();
        for (address, observer) in self.observers {
            let serve = move |listener| observer.serve(listener);
            servers.push(listen(address, self.stands_by, "taking a node's pushes on ", serve).await?);
        }
        if let Some((address, is_optional)) = self.listen {
            if !address.ip().is_loopback() && self.server.token.is_none() {
                return Err(RunError::Unguarded(address));
            }
            let serve = move |listener| self.server.serve(listener);
            match listen(address, self.stands_by, "listening on http://", serve).await {
                Err(RunError::Listen(_, error)) if is_optional => {
                    tracing::warn!(
                        "running without HTTP, because {address} cannot be used: {error}. Set `listen`"
                    );
                }
                server => servers.push(server?),
            }
        }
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

/// Starts `serve` at `address`: now, or if it `waits`, as soon as the process that has the address lets go.
async fn listen<F: Future<Output = ()> + Send>(
    address: SocketAddr,
    waits: bool,
    saying: &'static str,
    serve: impl FnOnce(TcpListener) -> F + Send + 'static,
) -> Result<AbortOnDropHandle<()>, RunError> {
    let mut bound = match TcpListener::bind(address).await {
        Err(error) if !waits || error.kind() != io::ErrorKind::AddrInUse => {
            return Err(RunError::Listen(address, error));
        }
        bound => bound,
    };
    Ok(AbortOnDropHandle::new(tokio::spawn(async move {
        loop {
            if let Ok(listener) = bound {
                tracing::info!("{saying}{}", listener.local_addr().unwrap_or(address));
                return serve(listener).await;
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
            bound = TcpListener::bind(address).await;
        }
    })))
}

/// A token that SIGINT or SIGTERM cancels. A second signal ends the process at once, which is as safe as any crash.
pub fn shutdown_on_signal() -> Shutdown {
    use tokio::signal::unix::{SignalKind, signal};
    // Registered before this returns, so that no early signal finds the default action in place.
    let [mut interrupt, mut terminate] = [SignalKind::interrupt(), SignalKind::terminate()]
        .map(|kind| signal(kind).expect("signals can be handled"));
    let shutdown = Shutdown::new();
    let asked = shutdown.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
            if asked.is_cancelled() {
                std::process::exit(1);
            }
            asked.cancel();
        }
    });
    shutdown
}
