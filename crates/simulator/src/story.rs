//! One seed's story: a stormy phase, a calm one, and the verdict.

use crate::{
    bucket::Bucket,
    checks::Inspector,
    config::{Config, MAIN},
    evm::Evm,
    fate::{Fate, Trouble},
    liar::may_lack_rows,
    network::Network,
    process::{PIPELINE, Role, Stage, tolerate},
    stacks::Stacks,
    store::Store,
    truth::Truth,
    world::{LONG_HISTORY_BLOCKS, World},
};
use counterfoil_core::{Result, Shutdown, State};
use counterfoil_sinks::Tables;
use std::{path::Path, sync::Arc, time::Duration};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

/// After the storm, the pipeline must be exact within this many seconds.
const PATIENCE_S: u32 = 900;

const INDEXER: Role = Role { host: "10.0.0.1", index: Some(&[]), pipeline: None };
const REPLICA: Role = Role { host: "10.0.0.2", index: Some(&[INDEXER.host]), pipeline: None };
const fn consumer(upstreams: &'static [&'static str]) -> Role {
    Role { host: "consumer", index: None, pipeline: Some(upstreams) }
}
/// The pipeline's process is the last of each. Only an EVM chain can do without an index.
const DEPLOYMENTS: [&[Role]; 6] = [
    &[Role { pipeline: Some(&[]), ..INDEXER }],
    &[Role { pipeline: Some(&[]), ..INDEXER }],
    &[INDEXER, consumer(&[INDEXER.host])],
    &[INDEXER, REPLICA, consumer(&[REPLICA.host, INDEXER.host])],
    &[consumer(&[])],
    &[consumer(&[])],
];

struct Process {
    role: Role,
    running: Option<(AbortOnDropHandle<()>, Shutdown)>,
}

struct Story {
    stage: Arc<Stage>,
    processes: Vec<Process>,
    is_evm: bool,
    finality_depth: u64,
}

pub async fn tell(fate: &Fate, folder: &Path) -> Result<(), String> {
    let mut story = Story::begin(fate, folder);
    for _ in 0..fate.number(5..25) {
        story.mine(fate.pick(&[1, 1, 1, 2, 5]));
        story.start_processes();
        fate.pause(1500).await;
        if fate.strikes(Trouble::Crash) {
            story.stop(fate.number(..story.processes.len() as u64) as usize).await;
        }
        if fate.strikes(Trouble::ConfigChange) {
            story.operate().await.map_err(|error| format!("an operator's command failed: {error}"))?;
        }
        fate.verdict()?;
    }
    fate.calm();
    fate.note("calm", format_args!(""));
    story.settle().await
}

impl Story {
    fn begin(fate: &Fate, folder: &Path) -> Self {
        let (network, is_evm) = (Network::new(fate), !fate.one_in(3));
        // More than 256 unfinalized blocks are read by ranges.
        let (finality_depth, history) =
            if fate.one_in(100) { (290, 300) } else { (fate.pick(&[0, 2, 5, 5, 12]), fate.number(1..40)) };
        let is_long = is_evm && finality_depth < 100 && fate.one_in(40);
        let history = if is_long { LONG_HISTORY_BLOCKS + fate.number(1..150) } else { history };
        if is_long {
            fate.note("long history", format_args!(""));
        }
        let world: Box<dyn World> = match is_evm {
            true => Box::new(Evm::new(fate, &network, finality_depth)),
            false => Box::new(Stacks::new(fate, finality_depth)),
        };
        let has_sql = !fate.one_in(6);
        let mut config = Config { has_sql, finalized_only: !has_sql || fate.one_in(8), ..Config::default() };
        (0..fate.number(1..12)).for_each(|_| config.grow(fate, world.layout(), history));
        // What an operator undoes or backfills is not announced.
        config.has_hook = has_sql && !fate.may_strike(Trouble::ConfigChange);
        let roles = fate.pick(&DEPLOYMENTS[..if is_evm { 6 } else { 4 }]);
        fate.note("deployment", format_args!("{roles:?}, {config:?}, final at a depth of {finality_depth}"));
        let store =
            if has_sql { Store::sqlite(folder.join("rows.db")) } else { Store::Parquet(folder.join("rows")) };
        fate.note(if has_sql { "SQLite sink" } else { "Parquet sink" }, format_args!(""));
        let has_feed = roles.len() == 1 || !fate.one_in(3);
        if !has_feed {
            fate.note(if is_evm { "index as a Portal" } else { "index as Secondlayer" }, format_args!(""));
        }
        let bucket = (has_feed && fate.one_in(3)).then(|| Arc::new(Bucket(fate.clone(), Default::default())));
        let stage = Stage {
            fate: fate.clone(),
            network,
            folder: folder.into(),
            has_feed,
            bucket,
            sync_failures: Default::default(),
            truth: Truth::new(world.genesis()).into(),
            world,
            config: config.into(),
            inspector: Inspector { store, fate: fate.clone(), floor_height: 0 }.into(),
            health: None.into(),
        };
        let processes = roles.iter().map(|&role| Process { role, running: None }).collect();
        let story = Self { stage: Arc::new(stage), processes, is_evm, finality_depth };
        story.mine(history);
        story
    }

    /// Adds blocks: on the tip, on an ancestor of it, or on a branch that had lost.
    fn mine(&self, mut count: u64) {
        let Stage { fate, world, truth, .. } = &*self.stage;
        let mut truth = truth.lock();
        let mut base = truth.canonical.clone();
        if fate.strikes(Trouble::Fork) {
            match truth.orphans.is_empty() || !fate.one_in(3) {
                true => base.truncate(
                    fate.number(
                        truth
                            .final_height
                            .max(truth.tip_height().saturating_sub(15))
                            .max(1)
                            .min(truth.tip_height())..=truth.tip_height(),
                    ) as usize
                        + 1,
                ),
                false => base = fate.pick(&truth.orphans),
            }
            // On an EVM chain, a branch that is no longer may win.
            let lacking = (truth.tip_height() + 1).saturating_sub(base.len() as u64);
            count += if self.is_evm && fate.one_in(3) { 0 } else { lacking };
        }
        let (parent, is_fork) = (
            base[base.len() - 1].id,
            base.last().map(|block| block.id) != truth.canonical.last().map(|block| block.id),
        );
        fate.note(if is_fork { "fork" } else { "mining" }, format_args!("of {count} on {parent:?}"));
        truth.extend(base, world.mine(parent, count), self.finality_depth);
        world.drift();
    }

    fn start_processes(&mut self) {
        for Process { role, running } in &mut self.processes {
            running.take_if(|(task, _)| task.is_finished());
            running.get_or_insert_with(|| {
                let shutdown = Shutdown::new();
                (
                    AbortOnDropHandle::new(tokio::spawn(self.stage.clone().run(*role, shutdown.clone()))),
                    shutdown,
                )
            });
        }
    }

    /// Kills a process, or asks it to stop.
    async fn stop(&mut self, place: usize) {
        let (fate, Process { role, running }) = (&self.stage.fate, &mut self.processes[place]);
        if let Some((task, shutdown)) = running.take() {
            let is_asked = fate.one_in(3);
            fate.note(if is_asked { "stop" } else { "kill" }, format_args!("of {}", role.host));
            if is_asked {
                shutdown.cancel();
                task.await.expect("no process panics");
            }
        }
        // Its tasks let go of their files.
        sleep(Duration::from_millis(1)).await;
    }

    /// Stops the pipeline to grow its config, rewind it or drop a table; or rewinds or resets an index.
    async fn operate(&mut self) -> Result<()> {
        let stage = self.stage.clone();
        let (fate, layout, tip_height) = (&stage.fate, stage.world.layout(), stage.truth.lock().tip_height());
        let (choice, height) = (fate.number(..8), fate.number(1..=tip_height));
        // A Stacks node does not send a block twice, so its index could not be filled again.
        if choice == 0 && self.is_evm && self.processes[0].role.index.is_some() {
            self.stop(0).await;
            fate.note("rewind of an index", format_args!("to {height}"));
            return stage.index(INDEXER).rewind(height).await.map(drop).or_else(tolerate);
        }
        if choice == 3 && self.processes.len() == 3 {
            self.stop(1).await;
            fate.note("reset of a replica", format_args!(""));
            return stage.index(REPLICA).reset().await;
        }
        self.stop(self.processes.len() - 1).await;
        let mut sink = stage.sink(Tables::default());
        match (sink.load(PIPELINE).await?, choice) {
            (Some(stored), 1) => {
                fate.note("rewind", format_args!("to {height}"));
                sink.rewind(&stored, height).await?;
            }
            (Some(stored), 2) if stored.question.coverage.0.contains_key(layout.tables[MAIN].name) => {
                fate.note("drop", format_args!("of {}", layout.tables[MAIN].name));
                sink.drop_tables(
                    &stored,
                    &stored.question.with_dependents(vec![layout.tables[MAIN].name.into()]),
                )
                .await?;
            }
            _ => {
                let mut config = stage.config.lock();
                (0..fate.number(1..4)).for_each(|_| config.grow(fate, layout, tip_height));
                fate.note("config change", format_args!("to {config:?}"));
                return Ok(());
            }
        }
        fate.judge(stage.inspect());
        Ok(())
    }

    /// Lets the chain pass every height that it or the config has named, and waits for the pipeline to equal it.
    async fn settle(&mut self) -> Result<(), String> {
        let stage = self.stage.clone();
        let config = *stage.config.lock();
        let lacking = {
            let truth = stage.truth.lock();
            truth.highest_height - truth.tip_height()
        };
        self.mine(lacking + 3 + if config.finalized_only { self.finality_depth } else { 0 });
        let mut outcome = Ok(());
        for _ in 0..PATIENCE_S {
            self.start_processes();
            sleep(Duration::from_secs(1)).await;
            stage.fate.verdict()?;
            let (truth, report) =
                (stage.truth.lock(), stage.health.lock().as_ref().map(|health| health.report()));
            let height = if config.finalized_only { truth.final_height } else { truth.tip_height() };
            let sync_failure = stage.sync_failures.lock().values().flatten().next().cloned();
            outcome = match report {
                _ if sync_failure.is_some() => Err(format!("an archive is stuck: {sync_failure:?}")),
                // The chain stands still now, so one that takes minutes to catch up rightly calls it stalled.
                Some(report)
                    if report.scanned_height == Some(height)
                        && (report.ready || report.state == State::SourceStalled) =>
                {
                    let verdict = stage.inspector.lock().end(stage.world.layout(), &truth, &config, height);
                    if verdict.is_ok() || (report.ready && !may_lack_rows(&stage.fate)) {
                        return verdict;
                    }
                    verdict
                }
                report => Err(format!("it is stuck short of block {height}: {report:?}")),
            };
        }
        outcome
    }
}
