//! From a config to running pipelines.

use crate::{
    Exit,
    config::{ChainConfig, Config, Origin, PipelineConfig},
};
use counterfoil::{
    Decoded, Failure, Pipeline, Runner, Sink, Source,
    evm::{EvmChain, LogFilter, LogSource, TableDecoder},
    sinks::{TableSink, Tables},
};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};

const DEFAULT_LISTEN: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 3800));

pub type TableSource = Decoded<LogSource, TableDecoder>;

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
        let start_height = chain.first_height();
        let opened = index.open(start_height).await;
        match (origin_logs(chain, chain.catalog.filter(), true), opened) {
            // Its pipeline meets the same error, and reports or waits it out.
            (Some(logs), _) => {
                let filling = index
                    .pipeline(logs)
                    .start_height(start_height)
                    .once(once)
                    .locator(config.index_locator(name));
                runner = runner.index(index.clone(), patient(filling, chain));
            }
            (None, Ok(())) if index.snapshot().is_err() => {
                return Err(Exit::Failed(format!(
                    "{name}: the index is empty and has no source. Add `rpc` or `upstream`, or fill it with `counterfoil import`"
                )));
            }
            (None, Ok(())) if once => {}
            (None, Ok(())) => runner = runner.serve_index(index.clone()),
            (None, Err(error)) => {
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

/// The logs that match `filter`, from the chain's origin rather than its index.
pub fn origin_logs(chain: &ChainConfig, filter: LogFilter, every_block: bool) -> Option<LogSource> {
    Some(match chain.origin.as_ref()? {
        Origin::Rpc(rpc) => rpc.logs(filter),
        Origin::Upstream(upstream) if every_block => upstream.clone().every_block().logs(filter),
        Origin::Upstream(upstream) => upstream.logs(filter),
    })
}

fn patient<S: Source, K: Sink<Batch = S::Batch>>(
    pipeline: Pipeline<S, K>,
    chain: &ChainConfig,
) -> Pipeline<S, K> {
    chain.stall_after.into_iter().fold(pipeline, Pipeline::stall_after)
}

pub fn sink(config: &Config, spec: &PipelineConfig) -> Result<Box<dyn TableSink>, Failure> {
    let tables = Tables(spec.tables.iter().map(|table| table.schema()).collect());
    spec.sink.open(tables).map_err(|error| config.failure(&spec.name, error))
}

pub fn pipeline(
    config: &Config,
    spec: &PipelineConfig,
) -> Result<Pipeline<TableSource, Box<dyn TableSink>>, Failure> {
    let (chain, decoder) = (
        &config.chains[&spec.chain],
        TableDecoder::new(spec.tables.clone()).latest_time(spec.sink.latest_time()),
    );
    let logs = chain
        .index
        .as_ref()
        .map(|index| index.logs(decoder.filter()))
        .or_else(|| origin_logs(chain, decoder.filter(), false));
    let pipeline = Pipeline::new(
        &spec.name,
        Decoded::new(logs.expect("a chain has an index or an origin"), decoder),
        sink(config, spec)?,
    )
    .start_height(spec.start_height)
    .end_height(spec.end_height)
    .finalized_only(spec.finalized_only)
    .locator(config.locator.clone());
    Ok(patient(pipeline, chain))
}
