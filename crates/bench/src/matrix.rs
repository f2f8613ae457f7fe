//! The transfer workload, and a Stacks marketplace's calls, from every source into every sink.

use crate::{
    floors::floor,
    measure::Comparison,
    sources::{Source, Sources, transfers_pipeline},
    stacks,
    transfers::chain,
};
use counterfoil_testkit::{Kind, Store};

const SINKS: [Kind; 4] = [Kind::Sqlite, Kind::Postgres, Kind::ClickHouse, Kind::Parquet];

/// Prints `pipelines` from each of `ways` into a store of `kind`, below its floor.
pub async fn compare(
    title: &str,
    sources: &Sources,
    ways: &[Source],
    kind: Kind,
    pipelines: &str,
    events: u64,
) {
    let (mut store, mut comparison) = (Store::start(kind).await, Comparison::new(events));
    for _ in 0..if events > 1_000_000 { 1 } else { 3 } {
        let mut runs = Vec::new();
        for source in ways {
            runs.push((source.name(), sources.copy(*source, &mut store, pipelines, events).await));
        }
        [floor(&store).await].into_iter().chain(runs).for_each(|(job, usage)| comparison.add(job, usage));
    }
    comparison.print_as(&format!("{title} into {kind:?}"));
}

pub async fn every_source_and_sink() {
    let (sources, ways) = (
        Sources::new(chain(400_000).stored()).await,
        [Source::Index, Source::Upstream, Source::Rpc, Source::Portal],
    );
    for kind in SINKS {
        compare("", &sources, &ways, kind, &transfers_pipeline(), 400_000).await;
    }
    let (sources, ways) = (
        stacks::imported(10_000, "finality_depth = 0").await.0,
        [Source::Index, Source::Upstream, Source::Secondlayer],
    );
    for kind in SINKS {
        compare(" of Stacks", &sources, &ways, kind, &stacks::sales_pipeline(), stacks::sales(10_000)).await;
    }
}

/// A hundredth of that size, and ten times it.
pub async fn floors() {
    for events in [4_000, 4_000_000] {
        let sources = Sources::new(chain(events)).await;
        for kind in [Kind::Sqlite, Kind::Postgres] {
            compare("", &sources, &[Source::Index], kind, &transfers_pipeline(), events).await;
        }
    }
}
