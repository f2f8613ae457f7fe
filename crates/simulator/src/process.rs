//! Simulated processes: an index with its server, a pipeline, or both.

use crate::{
    bucket::Bucket,
    checks::{self, Inspector},
    config::Config,
    fate::Fate,
    flaky::{CRASH, Flaky},
    network::Network,
    tripwire::CrashPoints,
    truth::Truth,
    world::{Way, World},
};
use counterfoil_core::{Error, Health, Pipeline, Result, Shutdown, Sink, Source, Start};
use counterfoil_index::{Archive, Index, IndexSink, Tuning, feed::Upstream};
use counterfoil_server::Server;
use counterfoil_sinks::{TableSink, Tables};
use parking_lot::Mutex;
use std::{collections::BTreeMap, path::PathBuf, sync::Arc};
use tokio::task::JoinSet;

pub const PIPELINE: &str = "pipeline";

/// Where something reads: at these hosts' indexes, or with none, at the nearest thing that has the chain.
pub type Upstreams = &'static [&'static str];

/// What one process does.
#[derive(Clone, Copy, Debug)]
pub struct Role {
    pub host: &'static str,
    pub index: Option<Upstreams>,
    pub pipeline: Option<Upstreams>,
}

/// What all the processes of a story share.
pub struct Stage {
    pub fate: Fate,
    pub network: Network,
    pub world: Box<dyn World>,
    pub folder: PathBuf,
    /// Whether an index is read through its feed, or else as if it were a Portal or Secondlayer.
    pub has_feed: bool,
    /// Where the indexes have their archive, if they do.
    pub bucket: Option<Arc<Bucket>>,
    /// Why each host's last sync failed, if it did.
    pub sync_failures: Mutex<BTreeMap<&'static str, Option<String>>>,
    pub truth: Mutex<Truth>,
    pub config: Mutex<Config>,
    pub inspector: Mutex<Inspector>,
    /// That of the pipeline's newest run.
    pub health: Mutex<Option<Health>>,
}

/// Lets an outage pass.
pub fn tolerate(error: Error) -> Result<()> {
    if error.is_transient() { Ok(()) } else { Err(error) }
}

fn spawn<S: Source, K: Sink<Batch = S::Batch>>(
    tasks: &mut JoinSet<Result<()>>,
    pipeline: Pipeline<S, K>,
    shutdown: &Shutdown,
) {
    let running = pipeline.run(shutdown.clone());
    tasks.spawn(async { running.await.map_err(|failure| failure.error) });
}

impl Stage {
    /// Small sizes, so that a short chain fills many segments, frames and pages.
    pub fn index(&self, role: Role) -> Index {
        let size = |range| self.fate.number(range) as usize;
        let (segment_bytes, frame_bytes, page_bytes) = (size(2000..20_000), size(200..3000), size(300..9000));
        let tuning = Tuning { segment_bytes, frame_bytes, page_bytes, scan_frames: size(1..40) as u32 };
        let is_replica = role.index.is_some_and(|hosts| !hosts.is_empty());
        let archive = self
            .bucket
            .clone()
            .map(|bucket| Archive::in_store(bucket, self.fate.pick(&[0, 20_000, 2 << 20]), is_replica));
        self.world.index(&self.folder.join(role.host), tuning, archive)
    }

    pub fn sink(&self, tables: Tables) -> Box<dyn TableSink> {
        self.inspector.lock().store.sink(tables)
    }

    /// The way to the indexes at `hosts`, if there are any.
    fn way_to(&self, hosts: Upstreams) -> Option<Way> {
        let (first, urls) =
            (hosts.first()?, Vec::from_iter(hosts.iter().map(|host| format!("http://{host}/chains/main"))));
        let upstream =
            Upstream::any_of(&Vec::from_iter(urls.iter().map(|url| (url.as_str(), None)))).expect("URLs");
        Some(if self.has_feed { Way::Upstream(upstream) } else { Way::Foreign(first) })
    }

    pub fn inspect(&self) -> Result<(), String> {
        let may_go_back =
            ["rewind", "rewind of an index", "drop"].iter().any(|what| self.fate.has_seen(what));
        self.inspector.lock().step(self.world.layout(), &self.truth.lock(), may_go_back).map(drop)
    }

    /// Runs a process until it crashes or `shutdown` stops it. Any other end is a violation.
    pub async fn run(self: Arc<Self>, role: Role, shutdown: Shutdown) {
        self.fate.note("start", format_args!("of {}", role.host));
        let ended =
            self.work(role, shutdown).await.map_err(|error| format!("{} stopped: {error}", role.host));
        self.fate.judge(ended.or_else(|error| if error.contains(CRASH) { Ok(()) } else { Err(error) }));
    }

    async fn keep_in_sync(self: Arc<Self>, index: Index, host: &'static str) -> Result<()> {
        loop {
            self.fate.pause(2000).await;
            let outcome = index.sync_archive().await;
            self.fate.note("sync", format_args!("of {host} to {:?}", index.archive_report()));
            self.sync_failures.lock().insert(host, outcome.as_ref().err().map(Error::to_string));
            outcome.or_else(tolerate)?;
            self.fate.judge(
                checks::index(&index, &self.truth.lock())
                    .map_err(|violation| format!("after a sync of {host}, {violation}")),
            );
        }
    }

    async fn work(self: &Arc<Self>, role: Role, shutdown: Shutdown) -> Result<()> {
        let (mut tasks, mut nearest, mut _serving) = (JoinSet::new(), Way::Origin, None);
        if let Some(hosts) = role.index {
            let index = self.index(role);
            index.open(None).await?;
            let way = match self.way_to(hosts) {
                Some(Way::Upstream(upstream)) => Way::Upstream(upstream.every_block()),
                way => way.unwrap_or(Way::Origin),
            };
            let source = index.scoped(self.world.filling(way, &index, &mut tasks)?);
            let (stage, checked) = (self.clone(), index.clone());
            let sink = Flaky {
                sink: IndexSink::from(index.clone()),
                fate: self.fate.clone(),
                name: role.host.into(),
                crash_points: CrashPoints::Changes(
                    index.folder().join("manifest.db"),
                    ["UPDATE OF state ON checkpoint", "INSERT ON files"].map(String::from).into(),
                ),
                check: Box::new(move || checks::index(&checked, &stage.truth.lock())),
            };
            spawn(&mut tasks, Pipeline::new(index.name(), source, sink).start(Start::First), &shutdown);
            if self.bucket.is_some() {
                tasks.spawn(self.clone().keep_in_sync(index.clone(), role.host));
            }
            let server = Server { indexes: vec![(index.clone(), None)], ..Server::default() };
            _serving = role.pipeline.is_none().then(|| self.network.serve(role.host, server.routes()));
            nearest = Way::Index(index);
        }
        if let Some(hosts) = role.pipeline {
            let (config, layout, stage) = (*self.config.lock(), self.world.layout(), self.clone());
            let plan = config.plan(layout, self.world.tables(self.way_to(hosts).unwrap_or(nearest), &config));
            let crash_points = self.inspector.lock().store.crash_points(layout);
            let sink = Flaky {
                sink: self.sink(Tables(plan.schemas())),
                fate: self.fate.clone(),
                name: PIPELINE.into(),
                crash_points,
                check: Box::new(move || stage.inspect()),
            };
            let pipeline = plan.pipeline(PIPELINE, sink).finalized_only(config.finalized_only);
            *self.health.lock() = Some(pipeline.health());
            spawn(&mut tasks, pipeline, &shutdown);
        }
        tasks.join_next().await.expect("a role has work").expect("no task panics")
    }
}
