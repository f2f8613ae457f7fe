//! `verify`: what is stored, against its source or another. It changes nothing, and works beside a live writer.

use crate::{
    Exit,
    config::{ChainConfig, Config, Family, Mistake, PipelineConfig, Way, parse_height},
    run, say,
};
use clap::Args;
use counterfoil::{
    Checkpoint, Cursor, Error, Inquiry, Page, Position, Source, Span, Standing, Step, Stream, StreamOptions,
    evm::{Portal, Rpc},
    index::{Index, feed::Upstream},
    records::Records,
    table::{Fingerprint, Recall, RecordSource, hash},
};
use std::{collections::BTreeSet, ops::RangeInclusive, sync::Arc};

/// A report names at most this many blocks.
const MOST_BLOCKS_NAMED: usize = 20;

#[derive(Args)]
pub struct Options {
    /// A pipeline, or the chain whose index is meant [default: all]
    name: Option<String>,
    /// Compare with this node, Portal dataset or index, rather than with the source
    #[arg(long, value_name = "URL")]
    against: Option<String>,
    /// The first height [default: the start]
    #[arg(long, value_name = "HEIGHT", value_parser = parse_height)]
    from: Option<u64>,
    /// The last height [default: all that is stored]
    #[arg(long, value_name = "HEIGHT", value_parser = parse_height)]
    to: Option<u64>,
    /// Trust no node: recompute each header's hash and its receipts root
    #[arg(long)]
    deep: bool,
}

#[derive(Default)]
struct Findings {
    compared: u64,
    /// How many rows are missing, extra and altered.
    counts: [u64; 3],
    /// The lowest blocks that differ.
    heights: BTreeSet<u64>,
    /// What else there is to say.
    remarks: Vec<String>,
}

impl Findings {
    /// Compares what one table should hold of some blocks with what it does.
    fn compare(&mut self, expected: Vec<Fingerprint>, mut stored: Vec<Fingerprint>) {
        self.compared += expected.len() as u64;
        stored.sort_unstable();
        let (mut expected, mut stored) = (expected.into_iter().peekable(), stored.into_iter().peekable());
        loop {
            let (kind, row) = match (expected.peek(), stored.peek()) {
                (None, None) => return,
                (Some(right), Some(held)) if right.0 == held.0 => (
                    2,
                    expected
                        .next()
                        .zip(stored.next())
                        .filter(|(right, held)| right != held)
                        .map(|(right, _)| right),
                ),
                (Some(right), held) if held.is_none_or(|held| right.0 < held.0) => (0, expected.next()),
                _ => (1, stored.next()),
            };
            if let Some((position, _)) = row {
                self.counts[kind] += 1;
                self.heights.insert(position.height);
                (self.heights.len() > MOST_BLOCKS_NAMED).then(|| self.heights.pop_last());
            }
        }
    }

    /// Prints them, and returns whether all is well.
    fn report(&self, name: &str, locator: &str) -> bool {
        let [missing, extra, altered] = self.counts;
        match self.heights.first() {
            None => say(format!("{name}: {} events compared, and none differs", self.compared)),
            Some(first) => {
                let more =
                    if self.heights.len() == MOST_BLOCKS_NAMED { " and perhaps later ones" } else { "" };
                let blocks = Vec::from_iter(self.heights.iter().map(u64::to_string)).join(", ");
                say(format!(
                    "{name}: of {} events, {missing} missing, {extra} extra and {altered} altered, in blocks {blocks}{more}",
                    self.compared
                ));
                let cure = first
                    .checked_sub(1)
                    .map_or(format!("reset {name}"), |height| format!("rewind {name} --to {height}"));
                say(format!("{name}: to mend it, stop the run and run `counterfoil {cure}{locator}`"));
            }
        }
        self.remarks.iter().for_each(|remark| say(format!("{name}: {remark}")));
        self.heights.is_empty()
    }
}

pub async fn run(config: &Config, options: &Options) -> Result<(), Exit> {
    let is_meant = |name: &String| options.name.as_ref().is_none_or(|meant| meant == name);
    if let Some(name) = options.name.as_ref().filter(|name| config.index(name).is_err()) {
        config.pipeline(name)?;
    }
    let mut all_well = true;
    for (name, chain) in config.chains.iter().filter(|(name, chain)| is_meant(name) && chain.index.is_some())
    {
        let Some(truth) = options.truth(chain)?.or_else(|| chain.origin_way()) else {
            say(format!(
                "{name}: not compared, since the index has no source to ask. Name one with --against"
            ));
            all_well &= options.name.is_none();
            continue;
        };
        let findings = verify_index(config, name, chain, truth.everything(), options)
            .await
            .map_err(|error| config.index_failure(name, error))?;
        all_well &= findings.report(name, &config.index_locator(name));
    }
    for spec in config.pipelines.iter().filter(|spec| is_meant(&spec.name)) {
        let truth = options.truth(&config.chains[&spec.chain])?;
        let findings = verify_pipeline(config, spec, truth, options)
            .await
            .map_err(|error| config.failure(&spec.name, error))?;
        all_well &= findings.report(&spec.name, &config.locator);
    }
    if all_well { Ok(()) } else { Err(Exit::Reported) }
}

impl Options {
    /// What to compare with, if the options say.
    fn truth(&self, chain: &ChainConfig) -> Result<Option<Way>, Mistake> {
        let needs_node =
            || Mistake::new("--deep needs an EVM node. Give the chain an `rpc`, or name one with --against");
        let url = self.against.as_deref().unwrap_or_default();
        let is_node = !url.contains("/datasets/")
            && !url.contains("/chains/")
            && matches!(chain.family, Family::Evm(_));
        let node = if url.is_empty() {
            chain.node.clone()
        } else {
            is_node.then(|| Rpc::new(url)).transpose().map_err(Mistake::new)?
        };
        Ok(Some(match &chain.family {
            Family::Evm(catalog) if self.deep => {
                Way::Evm(Arc::new(node.ok_or_else(needs_node)?.deep()), catalog.clone())
            }
            _ if self.deep => return Err(needs_node()),
            _ if url.is_empty() => return Ok(None),
            Family::Evm(catalog) if is_node => {
                Way::Evm(Arc::new(node.ok_or_else(needs_node)?), catalog.clone())
            }
            Family::Evm(catalog) if url.contains("/datasets/") => {
                Way::Evm(Arc::new(Portal::new(url).map_err(Mistake::new)?), catalog.clone())
            }
            family => family.through(Upstream::new(url).map_err(Mistake::new)?),
        }))
    }
}

/// The way to `index`: through its files, or through its server while that has them.
async fn way_to_index(config: &Config, name: &str, index: &Index) -> Result<Way, Error> {
    let chain = &config.chains[name];
    let Err(error) = index.open(chain.given_height()).await else { return Ok(chain.way()) };
    let url = format!("http://{}/chains/{name}", config.listen.unwrap_or(run::DEFAULT_LISTEN));
    let served = Upstream::any_of(&[(&url, config.token.clone())])?;
    served.info(None).await.map(|_| chain.family.through(served)).map_err(|_| error)
}

/// Gives `compare` each page of `truth` that `stored` covers, with its heights. If `truth` is caught answering short
/// meanwhile, it starts over.
async fn walk<S: Source + Clone>(
    truth: S,
    stored: &Checkpoint,
    options: &Options,
    mut compare: impl AsyncFnMut(Page<S::Batch>, RangeInclusive<u64>, &mut Findings) -> Result<(), Error>,
) -> Result<Findings, Error> {
    loop {
        let strictness = truth.trust().strictness;
        let findings = walk_once(truth.clone(), stored, options, &mut compare).await?;
        if truth.trust().strictness <= strictness {
            return Ok(findings);
        }
    }
}

async fn walk_once<S: Source + Clone>(
    truth: S,
    stored: &Checkpoint,
    options: &Options,
    mut compare: impl AsyncFnMut(Page<S::Batch>, RangeInclusive<u64>, &mut Findings) -> Result<(), Error>,
) -> Result<Findings, Error> {
    stored
        .network
        .expect(&truth.network().await?)
        .map_err(|_| Error::Refused("it would be compared with another chain".into()))?;
    let (mut findings, mut first) =
        (Findings::default(), options.from.unwrap_or(0).max(stored.question.start_height));
    let Some(wanted_last) = stored.whole_height().map(|held| held.min(options.to.unwrap_or(u64::MAX))) else {
        return Ok(findings);
    };
    // While a writer is undoing a fork, its newest rows are rightly not the chain's.
    let is_on_chain = async || {
        Ok::<_, Error>(match stored.cursor().anchor() {
            Some(anchor) => matches!(truth.standing(anchor).await?, Standing::Canonical | Standing::Unknown),
            None => true,
        })
    };
    let settled_height = stored.trail.floor().height().unwrap_or(0);
    let last = wanted_last
        .min(if is_on_chain().await? { u64::MAX } else { settled_height })
        .min(truth.head().await?.tip_height);
    let mut stream = Stream::new(
        truth.clone(),
        Cursor::starting_at(first),
        StreamOptions { end_height: Some(last), once: true, ..StreamOptions::default() },
    );
    while first <= last
        && let Some(Step::Page(page)) = stream.next().await?
    {
        let Some(end) = page.end().map(|end| end.next_height) else { continue };
        compare(page, first..=end - 1, &mut findings).await?;
        first = end;
    }
    if findings.heights.first().is_some_and(|height| *height > settled_height) && !is_on_chain().await? {
        (first, findings.heights) = (settled_height + 1, BTreeSet::new());
    }
    if first <= wanted_last {
        findings.remarks.push(format!("blocks from {first} on were not compared: the chain has forked there, or the source has not got that far"));
    } else if let Some(anchor) = stream.trail().cursor().anchor().filter(|_| options.deep) {
        findings.remarks.push(format!(
            "the proof ends at block {}, with the hash {}. Check that against a source that you trust",
            anchor.height, anchor.hash
        ));
    }
    Ok(findings)
}

async fn verify_pipeline(
    config: &Config,
    spec: &PipelineConfig,
    truth: Option<Way>,
    options: &Options,
) -> Result<Findings, Error> {
    let (chain, mut sink) =
        (&config.chains[&spec.chain], run::sink(config, spec).map_err(|failure| failure.error)?);
    let Some(stored) = sink.load(&spec.name).await? else { return Ok(Findings::default()) };
    let way = match (truth, &chain.index) {
        (Some(truth), _) => truth,
        (None, Some(index)) => way_to_index(config, &spec.chain, index).await?,
        (None, None) => chain.way(),
    };
    let plan = spec.plan(chain, way);
    plan.question(&mut sink, Some(&stored)).await?;
    // What the config has gained since the last run is not there to be compared.
    let truth = plan.sieve(&mut sink, &stored.question.coverage, &[], options.from.unwrap_or(0)).await?;
    let mut schemas = plan.schemas();
    schemas.retain(|schema| stored.question.coverage.0.contains_key(&schema.name));
    let findings = walk(truth, &stored, options, async |page, heights, findings| {
        for schema in &schemas {
            let chunks = Vec::from_iter(
                page.batch.chunks.iter().filter(|chunk| chunk.schema.name == schema.name).cloned(),
            );
            let expected = tokio::task::spawn_blocking(move || {
                chunks.iter().flat_map(|chunk| chunk.fingerprints()).collect()
            });
            let held = sink.scan(schema, heights.clone()).await?.fingerprints();
            findings.compare(expected.await.expect("hashing does not panic"), held);
        }
        Ok(())
    })
    .await?;

    // Final rows stay put beside a writer, so their count must be the one that the checkpoint keeps.
    if let Some(height) = stored
        .trail
        .floor()
        .height()
        .filter(|_| findings.heights.is_empty() && options.from.or(options.to).is_none())
    {
        let (held, (_, counted)) = (sink.tally(&stored, 0..=height).await?, stored.trail.place_at(height));
        if (held.events, held.rejects) != (counted.events, counted.rejects) {
            let totals = format!(
                "{} events and {} rejects, and its checkpoint counts {} and {}",
                held.events, held.rejects, counted.events, counted.rejects
            );
            return Err(Error::NeedsReset(format!(
                "the totals are wrong: up to block {height} the sink holds {totals}"
            )));
        }
    }
    Ok(findings)
}

fn fingerprints(records: &Records) -> impl Iterator<Item = Fingerprint> {
    records.blocks().flat_map(|block| {
        let of_block = hash(&block.header.hash.0) ^ block.header.timestamp;
        block.records().map(move |record| {
            (Position { height: block.header.height, index: record.index }, hash(record.bytes) ^ of_block)
        })
    })
}

async fn verify_index(
    config: &Config,
    name: &str,
    chain: &ChainConfig,
    truth: RecordSource,
    options: &Options,
) -> Result<Findings, Error> {
    let index = chain.index.as_ref().expect("only chains with an index come here");
    let Some(stored) = index.stored()? else { return Ok(Findings::default()) };
    let held = way_to_index(config, name, index).await?.everything();
    walk(truth, &stored, options, async |page, heights, findings| {
        let mut span = Span {
            after: Cursor::starting_at(*heights.start()),
            anchor_is_final: false,
            end_height: Some(*heights.end()),
            finalized_only: false,
            confirmed_only: true,
        };
        let (mut reader, mut rows) = (held.read(span), Vec::new());
        while heights.contains(&span.after.next_height) {
            let page = reader.next().await?;
            rows.extend(fingerprints(&page.batch));
            span.pass(&page);
        }
        findings.compare(fingerprints(&page.batch).collect(), rows);
        Ok(())
    })
    .await
}
