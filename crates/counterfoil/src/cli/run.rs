//! From a config to running pipelines.

use crate::{
    Exit,
    config::{Config, PipelineConfig},
};
use counterfoil::{
    Decoded, Failure, Pipeline, Runner,
    evm::{EvmChain, LogSource, TableDecoder},
    sinks::{TableSink, Tables},
};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};

const DEFAULT_LISTEN: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 3800));

pub type TableSource = Decoded<LogSource, TableDecoder>;

/// Everything in `config`, ready to run.
pub fn runner(config: &Config, once: bool) -> Result<Runner, Exit> {
    let mut runner = match config.listen {
        Some(address) => Runner::new().listen(address),
        None if once => Runner::new(),
        None => Runner::new().listen_if_free(DEFAULT_LISTEN),
    };
    for spec in &config.pipelines {
        runner = runner.pipeline(pipeline(config, spec)?.once(once));
    }
    Ok(runner)
}

pub fn source(config: &Config, spec: &PipelineConfig) -> TableSource {
    let decoder = TableDecoder::new(spec.tables.clone()).latest_time(spec.sink.latest_time());
    config.chains[&spec.chain].rpc.tables(decoder)
}

pub fn sink(config: &Config, spec: &PipelineConfig) -> Result<Box<dyn TableSink>, Failure> {
    let tables = Tables(spec.tables.iter().map(|table| table.schema()).collect());
    spec.sink.open(tables).map_err(|error| config.failure(&spec.name, error))
}

pub fn pipeline(
    config: &Config,
    spec: &PipelineConfig,
) -> Result<Pipeline<TableSource, Box<dyn TableSink>>, Failure> {
    let pipeline = Pipeline::new(&spec.name, source(config, spec), sink(config, spec)?)
        .start_height(spec.start_height)
        .end_height(spec.end_height)
        .finalized_only(spec.finalized_only)
        .locator(config.locator.clone());
    Ok(match config.chains[&spec.chain].stall_after {
        Some(patience) => pipeline.stall_after(patience),
        None => pipeline,
    })
}
