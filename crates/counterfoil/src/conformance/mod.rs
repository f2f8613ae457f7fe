//! The conformance kit: one call that tests a sink together with the loop.
//!
//! Implement [`Subject`] for your store and call [`check`]. The kit runs real pipelines on a scripted
//! chain. It crashes them at each point where the sink awaits, loses replies, forks the chain away and
//! back, and starts rival writers. After each, the store must equal the chain.
//!
//! A crash here drops the sink's future and then the sink. It cannot stop a thread or a server, so a
//! store that is not transactional also deserves a test with a real `kill -9`.

mod faults;
mod script;

pub use script::Probe;

use counterfoil_core::{Checkpoint, Error, Pipeline, Shutdown, Sink, async_trait};
use faults::{Call, Fault, Faulty};
use script::Script;
use std::{sync::atomic::Ordering::Relaxed, time::Duration};

/// The name under which the kit's pipeline stores its receipt.
pub const PIPELINE: &str = "conformance";
/// A run that takes longer than this is taken to be stuck.
const RUN_LIMIT: Duration = Duration::from_secs(120);

/// A store under test.
#[async_trait]
pub trait Subject: Send {
    /// The sink that writes it.
    type Sink: Sink;

    /// The batch that stores `probes`, which are in chain order.
    fn batch(probes: Vec<Probe>) -> <Self::Sink as Sink>::Batch;

    /// Switches to an empty store: no rows, and no checkpoint.
    async fn clear(&mut self);

    /// A new sink on the store, as a new process would make it.
    async fn open(&mut self) -> Self::Sink;

    /// The probes that a reader of the store sees, in chain order.
    async fn stored(&mut self) -> Vec<Probe>;

    /// Makes the present writer lose its lock without knowing it, if that can happen in this store.
    async fn expire_lock(&mut self) {}
}

/// A guarantee that the sink broke.
#[derive(Debug, thiserror::Error)]
#[error("{scene}: {what}")]
pub struct Violation {
    /// What the kit was doing.
    pub scene: String,
    /// What went wrong.
    pub what: String,
}

/// Tests the subject's sink, and returns the first guarantee that it breaks.
pub async fn check<S: Subject>(subject: S) -> Result<(), Violation> {
    let mut kit = Kit { subject, chain: Script::default(), scene: String::new(), undoes: true };
    kit.restarts().await?;
    kit.crashes_in_the_first_batch().await?;
    kit.interrupted(Call::Commit).await?;
    if kit.undoes {
        kit.forks().await?;
        kit.interrupted(Call::Rollback).await?;
    }
    kit.rival_writers().await
}

struct Kit<S> {
    subject: S,
    chain: Script,
    scene: String,
    /// Whether the sink takes unfinalized blocks.
    undoes: bool,
}

/// Every await at first, and fewer of the later ones, so that a chatty sink's test stays short.
fn crash_points() -> impl Iterator<Item = u32> {
    std::iter::successors(Some(1), |awaits| Some(awaits + 1 + awaits / 8))
}

impl<S: Subject> Kit<S> {
    async fn restarts(&mut self) -> Result<(), Violation> {
        self.start_over("in an empty store").await;
        let mut sink = self.subject.open().await;
        self.undoes = !sink.profile().finalized_only;
        if sink.load(PIPELINE).await.map_err(|error| self.violation(error))?.is_some() {
            return Err(self.violation("it has a checkpoint"));
        }
        drop(sink);
        self.start_over("after a restart").await;
        for blocks in [3, 0, 4] {
            self.chain.mine(blocks);
            self.converge().await?;
        }
        Ok(())
    }

    async fn crashes_in_the_first_batch(&mut self) -> Result<(), Violation> {
        for call in [Call::Claim, Call::Commit] {
            for awaits in crash_points().step_by(if call == Call::Claim { 3 } else { 1 }) {
                self.start_over(&format!("after a crash at await {awaits} of the very first {call:?}")).await;
                self.chain.mine(3);
                let crashed = self.run(call, Fault::Crash { awaits }).await?;
                self.replace_newest(3);
                self.converge().await?;
                if !crashed {
                    break;
                }
            }
        }
        Ok(())
    }

    /// Branch A, then B, then A again; a branch with no events; and a fork of everything.
    async fn forks(&mut self) -> Result<(), Violation> {
        self.start_over("after a fork").await;
        self.chain.mine(6);
        self.converge().await?;
        let (a, b) = (self.chain.clone(), self.chain.clone().orphan(3).mine(3).clone());
        let (quiet, wholly_new) =
            (a.clone().orphan(2).mine_empty(2).clone(), a.clone().orphan(6).mine_empty(6).clone());
        for (name, branch) in [
            ("B", &b),
            ("A again", &a),
            ("B again", &b),
            ("a quiet branch", &quiet),
            ("A", &a),
            ("an empty chain", &wholly_new),
            ("A", &a),
        ] {
            (self.scene, self.chain) = (format!("after a fork to {name}"), branch.clone());
            self.converge().await?;
        }
        Ok(())
    }

    async fn interrupted(&mut self, call: Call) -> Result<(), Violation> {
        self.start_over("before any fault").await;
        self.chain.mine(4);
        self.converge().await?;
        let faults = [Fault::LoseReply, Fault::Abandon { awaits: 2 }, Fault::Abandon { awaits: 5 }];
        let faults = faults.into_iter().chain(crash_points().map(|awaits| Fault::Crash { awaits }));
        for (fault, chain_changes) in faults.flat_map(|fault| [(fault, false), (fault, true)]) {
            self.scene = format!("after {fault:?} in a {call:?}");
            let before = self.chain.clone();
            match call {
                Call::Rollback => self.replace_newest(2),
                _ => _ = self.chain.mine(2),
            }
            let struck = self.run(call, fault).await?;
            // What was left half done may now belong to a branch that has lost, or that has won again.
            match call {
                Call::Rollback if chain_changes => self.chain = before,
                _ if chain_changes => self.replace_newest(2),
                _ => {}
            }
            self.converge().await?;
            if !struck && matches!(fault, Fault::Crash { .. }) {
                break;
            }
        }
        Ok(())
    }

    async fn rival_writers(&mut self) -> Result<(), Violation> {
        for expired in [false, true] {
            self.start_over(if expired {
                "with a writer whose lock expired"
            } else {
                "with a second writer"
            })
            .await;
            self.chain.mine(3);
            self.converge().await?;
            let mut first = self.subject.open().await;
            let stored = self.load(&mut first).await?;
            first.claim(&stored).await.map_err(|error| self.violation(error))?;
            if expired {
                self.subject.expire_lock().await;
            }
            self.chain.mine(2);
            match self.attempt(Call::Claim, Fault::None).await? {
                Err(Error::Occupied(_)) => continue,
                outcome => outcome.map_err(|error| self.violation(error))?,
            };
            let mut rival_chain = self.chain.clone();
            let page = rival_chain.orphan(2).mine(4).page::<S>(stored.cursor().next_height, u64::MAX);
            let mut trail = stored.trail.clone();
            trail.advance(&page);
            if first.commit(page.batch, &stored.next(&trail)).await.is_ok() {
                return Err(self.violation("the stale writer's commit was accepted"));
            }
            if first.rollback(&stored.emptied()).await.is_ok() {
                return Err(self.violation("the stale writer's rollback was accepted"));
            }
            self.expect_chain().await?;
        }
        Ok(())
    }

    async fn start_over(&mut self, scene: &str) {
        self.subject.clear().await;
        (self.scene, self.chain) = (scene.to_owned(), Script::new(!self.undoes));
    }

    fn replace_newest(&mut self, blocks: usize) {
        if self.undoes {
            self.chain.orphan(blocks).mine(blocks);
        }
    }

    /// Runs a pipeline until it has caught up or crashed. Returns whether the fault struck.
    async fn run(&mut self, call: Call, fault: Fault) -> Result<bool, Violation> {
        self.attempt(call, fault).await?.map_err(|error| self.violation(error))
    }

    async fn attempt(&mut self, call: Call, fault: Fault) -> Result<Result<bool, Error>, Violation> {
        let sink = Faulty::new(self.subject.open().await, call, fault);
        let struck = sink.struck.clone();
        let pipeline = Pipeline::new(PIPELINE, self.chain.source::<S>(), sink).once(true);
        let health = pipeline.health();
        match tokio::time::timeout(RUN_LIMIT, pipeline.run(Shutdown::new())).await {
            Err(_) => {
                Err(self
                    .violation(format!("the run is stuck: {}", health.report().reason.unwrap_or_default())))
            }
            Ok(Err(failure)) if !matches!(&failure.error, Error::Refused(why) if why == faults::CRASH) => {
                Ok(Err(failure.error))
            }
            Ok(_) => Ok(Ok(struck.load(Relaxed))),
        }
    }

    async fn converge(&mut self) -> Result<(), Violation> {
        self.run(Call::Claim, Fault::None).await?;
        self.expect_chain().await
    }

    /// The rows and the receipt must be the chain's.
    async fn expect_chain(&mut self) -> Result<(), Violation> {
        let (stored, expected) = (self.subject.stored().await, self.chain.probes(0, u64::MAX));
        if stored != expected {
            return Err(self.violation(format!("the store holds {stored:?}, but the chain has {expected:?}")));
        }
        let mut sink = self.subject.open().await;
        let (receipt, last) =
            (self.load(&mut sink).await?.receipt(), expected.last().map(|probe| probe.position));
        if receipt != last {
            return Err(self.violation(format!("the receipt is {receipt:?}, but the last row is {last:?}")));
        }
        Ok(())
    }

    async fn load(&mut self, sink: &mut S::Sink) -> Result<Checkpoint, Violation> {
        let stored = sink.load(PIPELINE).await.map_err(|error| self.violation(error))?;
        stored.ok_or_else(|| self.violation("no checkpoint is stored"))
    }

    fn violation(&self, what: impl ToString) -> Violation {
        Violation { scene: self.scene.clone(), what: what.to_string() }
    }
}
