//! `status`: what is stored, and what a run would do. It changes nothing, and works beside a live writer.

use crate::{
    Exit,
    config::{ChainConfig, Config, PipelineConfig},
    run, say,
};
use counterfoil::{Change, Checkpoint, Error, Failure, Head, Network, Question, Source, Start};
use futures::future::join_all;
use serde::Serialize;
use std::{collections::BTreeMap, time::Duration};
use tokio::time::timeout;

const SOURCE_PATIENCE: Duration = Duration::from_secs(3);
const SINK_PATIENCE: Duration = Duration::from_secs(15);

/// Of a pipeline or an index.
#[derive(Default, Serialize)]
struct Status {
    chain: String,
    sink: String,
    checkpoint: Option<String>,
    /// `None` if only the source could tell, and it has not.
    start_height: Option<u64>,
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

impl TableStatus {
    fn new(action: &'static str) -> Self {
        Self { action, reason: None }
    }
}

type Seen = Option<(Network, Head)>;

pub async fn show(config: &Config, json: bool) -> Result<(), Exit> {
    let (mut indexes, mut seen) = (BTreeMap::new(), BTreeMap::new());
    for ((name, chain), of_origin) in
        config.chains.iter().zip(join_all(config.chains.values().map(look_at_origin)).await)
    {
        seen.insert(name, of_origin.clone());
        let Some(index) = &chain.index else { continue };
        let stored = index.stored();
        if let Ok(Some(stored)) = &stored {
            let head = Head {
                tip_height: stored.cursor().height().unwrap_or(0),
                finalized: stored.trail.finalized(),
            };
            seen.insert(name, Some((stored.network.clone(), head)));
        }
        let status =
            Status::new(&index.question(chain.first_height().unwrap_or(0)), stored, &of_origin, |error| {
                config.index_failure(name, error)
            });
        indexes.insert(
            name,
            Status { chain: name.clone(), sink: format!("index:{}", index.folder().display()), ..status },
        );
    }
    let of_pipeline = async |spec: &PipelineConfig| {
        let (chain, mut sink) = (&config.chains[&spec.chain], run::sink(config, spec)?);
        let mut plan = spec.plan(chain, chain.way());
        let load = async {
            let Some(mut stored) = sink.load(&spec.name).await? else { return Ok(None) };
            stored.question.coverage = plan.recall_lists(&mut sink, &stored.question.coverage).await?;
            Ok(Some(stored))
        };
        let stored = timeout(SINK_PATIENCE, load).await;
        let stored = stored.unwrap_or_else(|_| Err(Error::Unavailable("the sink does not answer".into())));
        let before = stored.as_ref().ok().and_then(|stored| Some(&stored.as_ref()?.question));
        let mut is_start_known = true;
        let asked = match timeout(SOURCE_PATIENCE, plan.asked(before)).await {
            Ok(Ok(asked)) => asked,
            // What only the source could tell is taken to be as it was.
            _ => {
                for (table, start) in &mut plan.starts {
                    let stored = before.and_then(|before| Some(before.coverage.0.get(table)?.start_height));
                    let times = before.map(|before| before.start_times.clone()).unwrap_or_default();
                    let height = start.known(stored, &times).or(stored);
                    is_start_known &= height.is_some();
                    *start = Start::Height(height.unwrap_or(0));
                }
                plan.asked(before).await.map_err(|error| config.failure(&spec.name, error))?
            }
        };
        let status =
            Status::new(&asked, stored, &seen[&spec.chain], |error| config.failure(&spec.name, error));
        let start_height = status.start_height.filter(|_| is_start_known);
        Ok((
            spec.name.clone(),
            Status { chain: spec.chain.clone(), sink: spec.sink.to_string(), start_height, ..status },
        ))
    };
    let pipelines: BTreeMap<_, _> = join_all(config.pipelines.iter().map(of_pipeline))
        .await
        .into_iter()
        .collect::<Result<_, Failure>>()?;

    let all = || indexes.iter().map(|(name, status)| (*name, status)).chain(&pipelines);
    if json {
        say(format_args!("{:#}", serde_json::json!({"pipelines": pipelines, "indexes": indexes})));
    } else {
        all().for_each(|(name, status)| status.print(name));
    }
    if all().any(|(_, status)| status.error.is_some()) { Err(Exit::Reported) } else { Ok(()) }
}

async fn look_at_origin(chain: &ChainConfig) -> Seen {
    let source = chain.origin_way()?.everything();
    timeout(SOURCE_PATIENCE, async { source.network().await.ok().zip(source.head().await.ok()) })
        .await
        .ok()?
}

impl Status {
    fn new(
        asked: &Question,
        stored: Result<Option<Checkpoint>, Error>,
        seen: &Seen,
        failure: impl Fn(Error) -> Failure,
    ) -> Self {
        let (network, head) = seen.clone().unzip();
        let of_source = Self {
            start_height: Some(asked.start_height),
            tip_height: head.map(|head| head.tip_height),
            finalized_height: head.and_then(|head| head.finalized_height()),
            ..Self::default()
        };
        let all_tables =
            |action| asked.selections.keys().map(|name| (name.clone(), TableStatus::new(action))).collect();
        let stored = match stored {
            Err(error) => return Self { error: Some(failure(error).to_string()), ..of_source },
            Ok(None) => return Self { tables: all_tables("backfill"), ..of_source },
            Ok(Some(stored)) => stored,
        };
        let mut tables: BTreeMap<_, _> = all_tables("resume");
        let backfill = |reason| TableStatus { action: "backfill", reason: Some(reason) };
        let refuse = |error| TableStatus { action: "refuse", reason: Some(failure(error).to_string()) };
        if let Some(owed) = stored.owed_heights() {
            let unfinished = tables.iter_mut().filter(|(table, _)| stored.owes(table));
            unfinished
                .for_each(|(_, status)| *status = backfill(format!("goes on from block {}", owed.start)));
        }
        for (table, change) in stored.question.changes(asked) {
            let status = match change {
                Change::Backfill(reason) => backfill(reason),
                Change::Refuse(reason) if stored.question.coverage.is_empty() => {
                    refuse(Error::NeedsReset(reason))
                }
                Change::Refuse(reason) => refuse(Error::NeedsDrop { reason, tables: vec![table.clone()] }),
            };
            tables.insert(table, status);
        }
        if let Some(Err(error)) = network.map(|network| stored.network.expect(&network)) {
            tables.values_mut().for_each(|status| *status = refuse(Error::NeedsReset(error.to_string())));
        }
        let tally = stored.trail.tally();
        Self {
            checkpoint: tally.last.map(|receipt| receipt.to_string()),
            last_delivered_height: tally.last.map(|receipt| receipt.height),
            scanned_height: stored.whole_height().min(stored.cursor().proven_height(of_source.tip_height)),
            finalized_height: of_source
                .finalized_height
                .max(stored.trail.finalized().map(|block| block.height)),
            events: tally.events,
            rejects: tally.rejects,
            tables,
            ..of_source
        }
    }

    fn print(&self, name: &str) {
        let shown = |height: Option<u64>, otherwise: &str| {
            height.map_or(otherwise.into(), |height| height.to_string())
        };
        say(format!("{name}: {} -> {}", self.chain, self.sink));
        if let Some(error) = &self.error {
            return say(format!("  error       {error}"));
        }
        let checkpoint = self.checkpoint.as_deref().unwrap_or("none");
        say(format!("  checkpoint  {checkpoint} ({} events, {} rejects)", self.events, self.rejects));
        let (scanned, finalized, tip) = (
            shown(self.scanned_height, "nothing"),
            shown(self.finalized_height, "unknown"),
            shown(self.tip_height, "unknown"),
        );
        say(format!(
            "  heights     start {}, scanned {scanned}, finalized {finalized}, tip {tip}",
            shown(self.start_height, "unknown")
        ));
        for (table, TableStatus { action, reason }) in &self.tables {
            say(format!(
                "  next run    {table}: {action}{}",
                reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default()
            ));
        }
    }
}
