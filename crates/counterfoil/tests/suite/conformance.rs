//! Every built-in sink passes the conformance kit, and broken ones fail it.

use counterfoil::{
    Checkpoint, Error, Events, Position, Result, Sink, async_trait,
    conformance::{self, PIPELINE, Probe, Subject},
    sinks::{Destination, TableSink, Tables},
    table::Rows,
};
use counterfoil_testkit::{Kind, Store};
use std::{
    path::Path,
    sync::{Arc, Mutex},
};

/// Takes the writer's lock from under it, as a lost connection or another host would.
pub async fn expire_lock(store: &Store, pipeline: &str) {
    let path = store.path().display().to_string();
    let lock = match &store.clickhouse {
        _ if store.kind == Kind::Postgres => {
            let sql = "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE application_name = 'counterfoil'";
            return drop(store.query(sql).await);
        }
        Some(server) => {
            let name =
                format!("counterfoil-localhost%3A{}%2F{}-{pipeline}.lock", server.port, store.database());
            std::env::temp_dir().join(name)
        }
        None if store.kind == Kind::Sqlite => format!("{path}-{pipeline}.lock").into(),
        None => format!("{path}/_counterfoil_{pipeline}.lock").into(),
    };
    std::fs::remove_file(lock).unwrap();
}

pub async fn stored_probes(store: &Store) -> Vec<Probe> {
    let probe = |row: Vec<String>| {
        let [height, index, value] = [0, 1, 2].map(|column| row[column].parse().unwrap());
        Probe { position: Position { height, index }, value: value as u32 }
    };
    store.select("probes", "height position value").await.into_iter().map(probe).collect()
}

/// A store, and how to make a sink on it.
pub struct Real<K>(pub Store, pub fn(&Store) -> K);

/// A batch that can be made of probes.
pub trait OfProbes {
    fn of(probes: Vec<Probe>) -> Self;
}

impl OfProbes for Rows {
    fn of(probes: Vec<Probe>) -> Self {
        Probe::rows(probes)
    }
}

impl OfProbes for Events<Probe> {
    fn of(probes: Vec<Probe>) -> Self {
        Probe::events(probes)
    }
}

#[async_trait]
impl<K: Sink<Batch: OfProbes>> Subject for Real<K> {
    type Sink = K;

    fn batch(probes: Vec<Probe>) -> K::Batch {
        OfProbes::of(probes)
    }

    async fn clear(&mut self) {
        self.0.clear().await;
    }

    async fn open(&mut self) -> K {
        self.1(&self.0)
    }

    async fn stored(&mut self) -> Vec<Probe> {
        stored_probes(&self.0).await
    }

    async fn expire_lock(&mut self) {
        expire_lock(&self.0, PIPELINE).await;
    }
}

async fn the_built_in_sink_conforms(kind: Kind) {
    fn open(store: &Store) -> Box<dyn TableSink> {
        Destination::parse(&store.sink(), Path::new("")).unwrap().open(Tables(vec![Probe::schema()])).unwrap()
    }
    conformance::check(Real(Store::start(kind).await, open)).await.unwrap();
}
on_sinks!(the_built_in_sink_conforms: all);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Bug {
    None,
    RowsThenReceipt,
    ReceiptThenRows,
    NoRepairWithoutAReceipt,
    RollbackKeepsTheForkBlock,
    RollbackKeepsTheOldReceipt,
    RollbackInTwoSteps,
    NoCompareAndSet,
    DeduplicatesInserts,
}

#[derive(Default)]
struct Memory {
    rows: Vec<Probe>,
    ever_inserted: Vec<Probe>,
    checkpoint: Option<Checkpoint>,
}

#[derive(Clone)]
struct Buggy(Bug, Arc<Mutex<Memory>>);

impl Buggy {
    fn remove_from(&self, height: u64) {
        self.1.lock().unwrap().rows.retain(|probe| probe.position.height < height);
    }

    fn store(&self, checkpoint: &Checkpoint) {
        self.1.lock().unwrap().checkpoint = Some(checkpoint.clone());
    }

    fn expect_turn(&self, next: &Checkpoint) -> Result<()> {
        let is_next = self
            .1
            .lock()
            .unwrap()
            .checkpoint
            .as_ref()
            .is_some_and(|stored| stored.sequence + 1 == next.sequence);
        if is_next || self.0 == Bug::NoCompareAndSet {
            Ok(())
        } else {
            Err(Error::stale_writer(&next.pipeline))
        }
    }

    async fn pause_if(&self, bugs: &[Bug]) {
        if bugs.contains(&self.0) {
            tokio::task::yield_now().await;
        }
    }
}

#[async_trait]
impl Sink for Buggy {
    type Batch = Events<Probe>;

    async fn load(&mut self, _: &str) -> Result<Option<Checkpoint>> {
        Ok(self.1.lock().unwrap().checkpoint.clone())
    }

    async fn claim(&mut self, first: &Checkpoint) -> Result<()> {
        let stored = self.1.lock().unwrap().checkpoint.get_or_insert_with(|| first.clone()).clone();
        if self.0 == Bug::NoRepairWithoutAReceipt && stored.receipt().is_some() {
            self.remove_from(stored.cursor().next_height);
        }
        Ok(())
    }

    async fn commit(&mut self, batch: Events<Probe>, checkpoint: &Checkpoint) -> Result<()> {
        self.expect_turn(checkpoint)?;
        if self.0 == Bug::ReceiptThenRows {
            self.store(checkpoint);
        }
        self.pause_if(&[Bug::ReceiptThenRows]).await;
        for probe in batch.events {
            let mut memory = self.1.lock().unwrap();
            if self.0 != Bug::DeduplicatesInserts || !memory.ever_inserted.contains(&probe) {
                memory.rows.push(probe);
                memory.ever_inserted.push(probe);
            }
        }
        self.pause_if(&[Bug::RowsThenReceipt, Bug::NoRepairWithoutAReceipt]).await;
        self.store(checkpoint);
        Ok(())
    }

    async fn rollback(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        self.expect_turn(checkpoint)?;
        self.remove_from(
            checkpoint.cursor().next_height + u64::from(self.0 == Bug::RollbackKeepsTheForkBlock),
        );
        self.pause_if(&[Bug::RollbackInTwoSteps]).await;
        let mut stored = checkpoint.clone();
        if self.0 == Bug::RollbackKeepsTheOldReceipt {
            stored.trail = self.1.lock().unwrap().checkpoint.clone().unwrap().trail;
        }
        self.store(&stored);
        Ok(())
    }
}

#[async_trait]
impl Subject for Buggy {
    type Sink = Self;

    fn batch(probes: Vec<Probe>) -> Events<Probe> {
        Probe::events(probes)
    }

    async fn clear(&mut self) {
        self.1 = Arc::default();
    }

    async fn open(&mut self) -> Self {
        self.clone()
    }

    async fn stored(&mut self) -> Vec<Probe> {
        self.1.lock().unwrap().rows.clone()
    }
}

#[tokio::test]
async fn the_kit_passes_a_right_sink_and_fails_each_broken_one() {
    conformance::check(Buggy(Bug::None, Arc::default())).await.unwrap();
    for (bug, scene) in [
        (Bug::RowsThenReceipt, "very first Commit"),
        (Bug::ReceiptThenRows, "in a Commit"),
        (Bug::NoRepairWithoutAReceipt, "very first Commit"),
        (Bug::RollbackKeepsTheForkBlock, "after a "),
        (Bug::RollbackKeepsTheOldReceipt, "after a "),
        (Bug::RollbackInTwoSteps, "in a Rollback"),
        (Bug::NoCompareAndSet, "with a second writer"),
        (Bug::DeduplicatesInserts, "fork to A again"),
    ] {
        let violation =
            conformance::check(Buggy(bug, Arc::default())).await.expect_err(&format!("{bug:?} passed"));
        assert!(violation.scene.contains(scene), "{bug:?}: {violation}");
    }
}
