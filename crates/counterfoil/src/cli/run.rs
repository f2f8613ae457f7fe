//! From a config to running pipelines.

use crate::{
    Exit,
    config::{ChainConfig, Config, Origin, PipelineConfig},
    notify::Sender,
};
use counterfoil::{
    Error, Failure, Observer, Pipeline, Runner, ServedChain, ServedTables, Shutdown, Sink, Source, Start,
    evm::parse_address,
    index::Index,
    sinks::{TableSink, Tables},
    stacks::Inbox,
    table::{Contracts, Derived, RecordSource},
};
use futures::future::join_all;
use std::{
    net::{Ipv4Addr, SocketAddr, SocketAddrV4},
    sync::Arc,
    time::Duration,
};
use tokio::task::JoinSet;

pub const DEFAULT_LISTEN: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 3800));
/// How long the question of whether a total begins late may take.
const ADVICE_TIME_LIMIT: Duration = Duration::from_secs(10);
/// Of a long list of contracts, only this many are asked about.
const MOST_CONTRACTS_CHECKED: usize = 20;

#[derive(clap::Args, Clone, Copy, Default)]
pub struct Mode {
    /// Catch up with the chain, then exit
    #[arg(long)]
    pub once: bool,
    /// Wait for the writer's place while another process has it, rather than fail
    #[arg(long)]
    pub standby: bool,
}

/// Runs everything in `config`, until it has ended or `shutdown` is cancelled.
pub async fn run(config: &Config, mode: Mode, shutdown: Shutdown) -> Result<(), Exit> {
    let mut runner = match config.listen {
        Some(address) => Runner::new().listen(address),
        None if mode.once => Runner::new(),
        // An index is there to be served, so it does not go on without its address.
        None if config.pipelines.is_empty() || mode.standby => Runner::new().listen(DEFAULT_LISTEN),
        None => Runner::new().listen_if_free(DEFAULT_LISTEN),
    };
    runner = runner.token(config.token.clone()).cors(config.cors.clone()).standby(mode.standby);
    let mut all_well = true;
    for (name, chain) in &config.chains {
        let pipelines =
            config.pipelines.iter().filter(|spec| spec.chain == *name).map(|spec| spec.name.clone());
        runner = runner
            .chain(name, ServedChain { pipelines: pipelines.collect(), endpoints: chain.vitals.clone() });
        let Some(index) = &chain.index else { continue };
        let Some(opened) = shutdown.run_until_cancelled(open(chain, index, mode)).await else {
            return Ok(());
        };
        let source = match (&chain.origin, chain.filling_way()) {
            // If the index did not open, its pipeline meets the same error, and reports or waits it out.
            (_, Some(way)) => Ok(Some(way.everything())),
            (Some(Origin::Observer(address, allowed)), _) => {
                match opened.and_then(|()| inbox(chain, index)) {
                    Ok(inbox) if mode.once => Ok(Some(Arc::new(inbox) as RecordSource)),
                    Ok(inbox) => {
                        runner = runner
                            .observer(*address, Observer { inbox: inbox.clone(), allowed: allowed.clone() });
                        Ok(Some(Arc::new(inbox) as RecordSource))
                    }
                    Err(error) => Err(error),
                }
            }
            _ if opened.is_ok() && index.snapshot().is_err() => {
                let cure = "Add one, or fill it with `counterfoil import`";
                return Err(Exit::Failed(format!("{name}: the index is empty and has no source. {cure}")));
            }
            _ => opened.map(|()| None),
        };
        match source {
            Ok(Some(source)) => {
                let filling = tuned(index.pipeline(source), chain, mode).start(chain.start());
                runner = runner.index(index.clone(), filling.locator(config.index_locator(name)));
            }
            Ok(None) if mode.once => {}
            Ok(None) => runner = runner.serve_index(index.clone()),
            Err(error) => {
                tracing::error!("{name}: {}", config.index_failure(name, error));
                all_well = false;
            }
        }
    }
    let (has_ended, mut senders) = (Shutdown::new(), JoinSet::new());
    for spec in &config.pipelines {
        let chain = &config.chains[&spec.chain];
        let pipeline =
            tuned(spec.plan(chain, chain.way()).pipeline(&spec.name, sink(config, spec)?), chain, mode);
        for receiver in spec.receivers.iter().cloned() {
            let sender = Sender { receiver, sink: sink(config, spec)?, health: pipeline.health() };
            senders.spawn(sender.run(has_ended.clone(), shutdown.clone()));
        }
        if let Some(reader) = spec.sink.reader() {
            let (events, derived, public) =
                (spec.tables.schemas(), spec.derived_schemas(), spec.public.clone());
            runner = runner.tables(&spec.name, ServedTables { reader, events, derived, public });
        }
        let pipeline = pipeline.end_height(spec.end_height).finalized_only(spec.finalized_only);
        runner = runner.pipeline(pipeline.locator(config.locator.clone()));
    }
    let advice = join_all(config.pipelines.iter().map(|spec| warn_of_late_sums(config, spec)));
    let advice =
        async { Ok(shutdown.run_until_cancelled(tokio::time::timeout(ADVICE_TIME_LIMIT, advice)).await) };
    let outcome = tokio::try_join!(biased; runner.run_until(shutdown.clone()), advice);
    has_ended.cancel();
    senders.join_all().await;
    outcome?;
    for index in
        config.chains.values().filter_map(|chain| chain.index.as_ref()).filter(|_| !shutdown.is_cancelled())
    {
        all_well &= index.sync_archive().await.is_ok();
    }
    if all_well { Ok(()) } else { Err(Exit::Reported) }
}

async fn open(chain: &ChainConfig, index: &Index, mode: Mode) -> Result<(), Error> {
    let mut opened = index.open(chain.given_height()).await;
    if mode.standby && matches!(opened, Err(Error::Occupied(_))) {
        tracing::info!("{}: standing by, because another process is the writer", index.name());
        while let Err(Error::Occupied(_)) = opened {
            opened = index.open(chain.given_height()).await;
        }
    }
    opened
}

/// The inbox of a Stacks index, which must be open.
pub fn inbox(chain: &ChainConfig, index: &Index) -> Result<Inbox, Error> {
    Inbox::open(&index.folder().join("inbox.db"), chain.finality_depth)
}

fn tuned<S: Source, K: Sink<Batch = S::Batch>>(
    pipeline: Pipeline<S, K>,
    chain: &ChainConfig,
    mode: Mode,
) -> Pipeline<S, K> {
    chain.stall_after.into_iter().fold(pipeline.once(mode.once).standby(mode.standby), Pipeline::stall_after)
}

pub fn sink(config: &Config, spec: &PipelineConfig) -> Result<Box<dyn TableSink>, Failure> {
    spec.sink.open(Tables(spec.tables.schemas())).map_err(|error| config.failure(&spec.name, error))
}

/// Says which totals leave out what their contracts did before they begin. Whatever goes wrong here, the
/// pipeline meets too, and reports.
async fn warn_of_late_sums(config: &Config, spec: &PipelineConfig) -> Option<()> {
    let (chain, mut sums) = (
        &config.chains[&spec.chain],
        spec.derived.iter().filter(|derived| matches!(derived, Derived::Sum(_))).peekable(),
    );
    sums.peek()?;
    let mut plan = spec.plan(chain, chain.way());
    plan.starts.values_mut().filter(|start| **start == Start::First).for_each(|start| *start = chain.start());
    let stored = sink(config, spec).ok()?.load(&spec.name).await.ok()?;
    let coverage = plan.asked(stored.as_ref().map(|stored| &stored.question)).await.ok()?.coverage;
    'sums: for sum in sums {
        for table in sum.sources() {
            let line = Vec::from_iter(
                std::iter::successors(Some(table), |table| coverage.parent(table))
                    .map(|table| &coverage.0[table]),
            );
            let Some(start) = line.iter().map(|reach| reach.start_height).max().filter(|start| *start > 1)
            else {
                continue;
            };
            let mut was_there = None;
            if let (Some(node), Contracts::Listed(list)) = (&chain.node, &line.last()?.contracts) {
                let addresses = list
                    .names
                    .iter()
                    .take(MOST_CONTRACTS_CHECKED)
                    .filter_map(|name| parse_address(name).ok());
                let answers = join_all(addresses.map(|address| node.has_code(address, start - 1))).await;
                let is_whole = answers.len() == list.names.len() && !answers.contains(&None);
                was_there = Some(answers.contains(&Some(true))).filter(|was_there| *was_there || is_whole);
            }
            let verdict = match was_there {
                Some(false) => continue,
                Some(true) => "after its contract did, so its totals leave out",
                None => "perhaps after its contract did, so its totals may leave out",
            };
            tracing::warn!(
                "{}: `{}` begins at block {start}, {verdict} what came before. Lower `start_height` to count it",
                spec.name,
                sum.name()
            );
            continue 'sums;
        }
    }
    Some(())
}
