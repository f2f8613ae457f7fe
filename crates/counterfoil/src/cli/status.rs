//! `status`: what is stored, and what a run would do. It changes nothing, and works beside a live writer.

use crate::{
    Exit,
    config::{Config, PipelineConfig},
    run, say,
};
use counterfoil::{Checkpoint, Error, Failure, Source};
use futures::future::join_all;
use serde::Serialize;
use std::{collections::BTreeMap, time::Duration};
use tokio::time::timeout;

const SOURCE_PATIENCE: Duration = Duration::from_secs(3);
const SINK_PATIENCE: Duration = Duration::from_secs(15);

#[derive(Default, Serialize)]
struct PipelineStatus {
    chain: String,
    sink: String,
    checkpoint: Option<String>,
    last_delivered_height: Option<u64>,
    /// As stored. A running pipeline has verified more, and tells it in health.
    scanned_height: Option<u64>,
    finalized_height: Option<u64>,
    /// `None` if the source does not answer.
    tip_height: Option<u64>,
    events: u64,
    rejects: u64,
    tables: BTreeMap<String, TableStatus>,
    /// Why the sink could not be read.
    error: Option<String>,
}

#[derive(Serialize)]
struct TableStatus {
    /// `resume`, `backfill` or `refuse`.
    action: &'static str,
    reason: Option<String>,
}

pub async fn show(config: &Config, json: bool) -> Result<(), Exit> {
    let statuses =
        config.pipelines.iter().map(|spec| async { (spec.name.as_str(), status(config, spec).await) });
    let pipelines: BTreeMap<_, _> = join_all(statuses).await.into_iter().collect();
    if json {
        say(format_args!("{:#}", serde_json::json!({"pipelines": pipelines})));
    } else {
        pipelines.iter().for_each(|(name, status)| print(name, status));
    }
    if pipelines.values().any(|status| status.error.is_some()) { Err(Exit::Reported) } else { Ok(()) }
}

async fn status(config: &Config, spec: &PipelineConfig) -> PipelineStatus {
    let mut status =
        PipelineStatus { chain: spec.chain.clone(), sink: spec.sink.to_string(), ..Default::default() };
    if let Err(failure) = fill(&mut status, config, spec).await {
        status.error = Some(failure.to_string());
    }
    status
}

async fn fill(status: &mut PipelineStatus, config: &Config, spec: &PipelineConfig) -> Result<(), Failure> {
    let (source, asked) = (run::source(config, spec), run::pipeline(config, spec)?.question());
    let seen =
        timeout(SOURCE_PATIENCE, async { Ok::<_, Error>((source.network().await?, source.head().await?)) });
    let (network, head) = seen.await.ok().and_then(Result::ok).unzip();
    status.tip_height = head.map(|head| head.tip_height);
    let stored = timeout(SINK_PATIENCE, run::sink(config, spec)?.load(&spec.name)).await;
    let stored = stored.unwrap_or_else(|_| Err(Error::Unavailable("the sink does not answer".into())));
    let stored: Option<Checkpoint> = stored.map_err(|error| config.failure(&spec.name, error))?;

    let action = if stored.is_some() { "resume" } else { "backfill" };
    status.tables =
        asked.tables.iter().map(|table| (table.name.clone(), TableStatus { action, reason: None })).collect();
    status.finalized_height = head.and_then(|head| head.finalized_height());
    let Some(stored) = stored else { return Ok(()) };
    let tally = stored.trail.tally();
    status.checkpoint = tally.last.map(|receipt| receipt.to_string());
    status.last_delivered_height = tally.last.map(|receipt| receipt.height);
    status.scanned_height = stored.cursor().height();
    status.finalized_height = status.finalized_height.max(stored.trail.finalized().map(|block| block.height));
    (status.events, status.rejects) = (tally.events, tally.rejects);

    let mut changes = stored.question.changes(&asked);
    if let Some(Err(error)) = network.map(|network| stored.network.expect(&network)) {
        changes = status.tables.keys().map(|table| (table.clone(), error.to_string())).collect();
    }
    for (table, change) in changes {
        let reason = config.failure(&spec.name, Error::NeedsReset(change)).to_string();
        status.tables.insert(table, TableStatus { action: "refuse", reason: Some(reason) });
    }
    Ok(())
}

fn print(name: &str, status: &PipelineStatus) {
    let shown = |height: Option<u64>| height.map_or("unknown".into(), |height| height.to_string());
    say(format!("{name}: {} -> {}", status.chain, status.sink));
    if let Some(error) = &status.error {
        return say(format!("  error       {error}"));
    }
    let checkpoint = status.checkpoint.as_deref().unwrap_or("none");
    say(format!("  checkpoint  {checkpoint} ({} events, {} rejects)", status.events, status.rejects));
    let scanned = status.scanned_height.map_or("nothing".into(), |height| height.to_string());
    say(format!(
        "  heights     scanned {scanned}, finalized {}, tip {}",
        shown(status.finalized_height),
        shown(status.tip_height)
    ));
    for (table, TableStatus { action, reason }) in &status.tables {
        say(format!(
            "  table       {table}: {action}{}",
            reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default()
        ));
    }
}
