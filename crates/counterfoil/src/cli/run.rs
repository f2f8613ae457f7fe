//! From a config to running pipelines.

use crate::{
    Exit,
    config::{ChainConfig, Config, Family, Origin, PipelineConfig, RowDecoder, Selection},
};
use counterfoil::{
    Decoded, Error, Failure, Observer, Pipeline, Runner, Sink, Source,
    evm::EvmChain,
    index::Index,
    records::Records,
    sinks::{TableSink, Tables},
    stacks::{Inbox, Selector, StacksChain},
};
use std::{
    net::{Ipv4Addr, SocketAddr, SocketAddrV4},
    sync::Arc,
};

pub const DEFAULT_LISTEN: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 3800));

pub type RecordSource = Arc<dyn Source<Batch = Records>>;

/// Runs everything in `config`.
pub async fn run(config: &Config, once: bool) -> Result<(), Exit> {
    counterfoil::init_logging();
    let mut runner = match config.listen {
        Some(address) => Runner::new().listen(address),
        None if once => Runner::new(),
        // An index is there to be served, so it does not go on without its address.
        None if config.pipelines.is_empty() => Runner::new().listen(DEFAULT_LISTEN),
        None => Runner::new().listen_if_free(DEFAULT_LISTEN),
    };
    let mut all_opened = true;
    for (name, chain) in &config.chains {
        let Some(index) = &chain.index else { continue };
        let opened = index.open(chain.first_height()).await;
        let source = match (&chain.origin, origin_records(chain, everything(chain), true)) {
            // If the index did not open, its pipeline meets the same error, and reports or waits it out.
            (_, Some(source)) => Ok(Some(source)),
            (Some(Origin::Observer(address, allowed)), _) => {
                match opened.and_then(|()| inbox(chain, index)) {
                    Ok(inbox) if once => Ok(Some(Arc::new(inbox) as RecordSource)),
                    Ok(inbox) => {
                        runner = runner
                            .observer(*address, Observer { inbox: inbox.clone(), allowed: allowed.clone() });
                        Ok(Some(Arc::new(inbox) as RecordSource))
                    }
                    Err(error) => Err(error),
                }
            }
            _ if opened.is_ok() && index.snapshot().is_err() => {
                return Err(Exit::Failed(format!(
                    "{name}: the index is empty and has no source. Add one, or fill it with `counterfoil import`"
                )));
            }
            _ => opened.map(|()| None),
        };
        match source {
            Ok(Some(source)) => {
                let filling = for_chain(index.pipeline(source), chain, chain.first_height());
                runner = runner.index(index.clone(), filling.once(once).locator(config.index_locator(name)));
            }
            Ok(None) if once => {}
            Ok(None) => runner = runner.serve_index(index.clone()),
            Err(error) => {
                tracing::error!("{name}: {}", config.index_failure(name, error));
                all_opened = false;
            }
        }
    }
    for spec in &config.pipelines {
        runner = runner.pipeline(pipeline(config, spec)?.once(once));
    }
    runner.token(config.token.clone()).run().await?;
    if all_opened { Ok(()) } else { Err(Exit::Reported) }
}

/// The inbox of a Stacks index, which must be open.
pub fn inbox(chain: &ChainConfig, index: &Index) -> Result<Inbox, Error> {
    Inbox::open(&index.folder().join("inbox.db"), chain.finality_depth)
}

/// All that the chain's index holds.
pub fn everything(chain: &ChainConfig) -> Selection {
    match &chain.family {
        Family::Evm(catalog) => Selection::Logs(catalog.filter()),
        Family::Stacks => Selection::Entries(Selector::default().into()),
    }
}

pub fn select(chain: &(impl EvmChain + StacksChain), selection: Selection) -> RecordSource {
    match selection {
        Selection::Logs(filter) => chain.logs(filter),
        Selection::Entries(filter) => chain.entries(filter),
    }
}

/// The selected records from the chain's origin, if that is something that can be asked.
pub fn origin_records(chain: &ChainConfig, selection: Selection, every_block: bool) -> Option<RecordSource> {
    match (chain.origin.as_ref()?, selection) {
        (Origin::Upstream(upstream), selection) if every_block => {
            Some(select(&upstream.clone().every_block(), selection))
        }
        (Origin::Upstream(upstream), selection) => Some(select(upstream, selection)),
        (Origin::Evm(chain), Selection::Logs(filter)) => Some(chain.logs(filter)),
        (Origin::Secondlayer(api), Selection::Entries(filter)) => Some(api.entries(filter)),
        _ => None,
    }
}

pub fn for_chain<S: Source, K: Sink<Batch = S::Batch>>(
    pipeline: Pipeline<S, K>,
    chain: &ChainConfig,
    start_height: Option<u64>,
) -> Pipeline<S, K> {
    chain.stall_after.into_iter().fold(pipeline.start_height_or_first(start_height), Pipeline::stall_after)
}

pub fn sink(config: &Config, spec: &PipelineConfig) -> Result<Box<dyn TableSink>, Failure> {
    spec.sink.open(Tables(spec.tables.schemas())).map_err(|error| config.failure(&spec.name, error))
}

type TablePipeline = Pipeline<Decoded<RecordSource, RowDecoder>, Box<dyn TableSink>>;

pub fn pipeline(config: &Config, spec: &PipelineConfig) -> Result<TablePipeline, Failure> {
    let (chain, (selection, decoder)) =
        (&config.chains[&spec.chain], spec.tables.decoder(spec.sink.latest_time()));
    let records = match &chain.index {
        Some(index) => select(index, selection),
        None => origin_records(chain, selection, false).expect("a chain with no index has an origin to ask"),
    };
    let pipeline = for_chain(
        Pipeline::new(&spec.name, Decoded::new(records, decoder), sink(config, spec)?),
        chain,
        spec.start_height,
    );
    Ok(pipeline
        .end_height(spec.end_height)
        .finalized_only(spec.finalized_only)
        .locator(config.locator.clone()))
}
