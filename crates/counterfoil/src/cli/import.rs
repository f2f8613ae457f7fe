//! `import`: recorded blocks into an index.

use crate::{
    Exit,
    config::{ChainConfig, Config, Family},
    run, say,
};
use counterfoil::{
    Batch, BlockRef, Error, Failure, Runner, Shutdown, Source, Standing,
    evm::{self, LogCatalog, read_recorded},
    index::{Import, Index, Lines, Snapshot},
    local::Worker,
    stacks::{Inbox, Pushed, read_archive_line},
};
use std::{path::Path, time::Duration};

/// A recording says nothing of finality, so this many of its last blocks can still be undone.
const DEFAULT_FINALITY_DEPTH: u64 = 256;
/// Pushes are stored this many bytes at a time, which is enough for the index to seal at once.
const PUSHED_BYTES: usize = 40 << 20;

#[derive(Clone, Copy)]
struct Importer<'a> {
    config: &'a Config,
    name: &'a str,
    chain: &'a ChainConfig,
    index: &'a Index,
    path: &'a Path,
}

pub async fn run(config: &Config, name: &str, path: &Path) -> Result<(), Exit> {
    let (chain, index) = config.index(name)?;
    let importer = Importer { config, name, chain, index, path };
    match &chain.family {
        Family::Evm(catalog) => importer.recording(catalog).await?,
        Family::Stacks => importer.pushes().await?,
    }
    index.sync_archive().await.map_err(|_| Exit::Reported)?;
    let held = index.snapshot().map_err(|error| importer.failure(error))?;
    say(match held.heights.clone().next_back() {
        Some(last) => format!(
            "{name}: the index holds blocks {} to {last}, with {} records",
            held.heights.start,
            held.record_count()
        ),
        None => format!("{name}: the index holds no block yet, and needs block {} first", held.heights.start),
    });
    Ok(())
}

impl Importer<'_> {
    fn failure(&self, error: Error) -> Failure {
        self.config.index_failure(self.name, error)
    }

    /// EVM blocks, from a file that is checked whole first.
    async fn recording(&self, catalog: &LogCatalog) -> Result<(), Exit> {
        let (Self { name, chain, index, .. }, failure) = (*self, |error| self.failure(error));
        let (filter, depth) = (catalog.filter(), chain.finality_depth.unwrap_or(DEFAULT_FINALITY_DEPTH));
        let import =
            Import::check(self.path, evm::KIND, depth, move |line| read_recorded(line, &filter).map(Some))
                .map_err(failure)?;
        let (first_height, last_height) = (import.first().height, import.last().height);
        let is_new = index.stored().map_err(failure)?.is_none();
        let start_height =
            if is_new { chain.given_height() } else { chain.first_height() }.unwrap_or(first_height);
        index.open(start_height).await.map_err(failure)?;

        let before = index.snapshot().ok();
        let next_height = before.as_ref().map_or(start_height, |snapshot| snapshot.heights.end);
        if next_height < first_height {
            let cure = if is_new {
                "Set the chain's start_height to that, or leave it out"
            } else {
                "Import the blocks between first"
            };
            return Err(failure(Error::Refused(format!(
                "the index needs block {next_height} next, and the file begins at {first_height}. {cure}"
            )))
            .into());
        }
        if before.map(|snapshot| is_held(&snapshot, &import)).transpose().map_err(failure)? == Some(true) {
            say(format!("{name}: the index already holds blocks {first_height} to {last_height}"));
            return Ok(());
        }
        let filling = index
            .pipeline(import)
            .start_height(start_height)
            .once(true)
            .locator(self.config.index_locator(name));
        Ok(Runner::new().index(index.clone(), filling).run().await?)
    }

    /// A Stacks node's pushes. They go through the inbox as live ones do, so that side branches are kept too.
    async fn pushes(&self) -> Result<(), Exit> {
        let (Self { name, chain, index, .. }, failure) = (*self, |error| self.failure(error));
        let lines = Worker::new(Lines::open(self.path).map_err(failure)?);
        let first = lines.run(read_pushes).await.map_err(failure)?;
        if first.is_empty() {
            return Err(failure(Error::Refused(format!(
                "{} holds no block. Nothing was imported",
                self.path.display()
            )))
            .into());
        }
        index.open(chain.first_height()).await.map_err(failure)?;
        let inbox = run::inbox(chain, index).map_err(failure)?;
        inbox.push(first).await.map_err(failure)?;

        let filling =
            index.pipeline(inbox.clone()).start(chain.start()).locator(self.config.index_locator(name));
        let (shutdown, runner) = (Shutdown::new(), Runner::new().index(index.clone(), filling));
        let feeding = async {
            let _stop_filling = shutdown.clone().drop_guard();
            loop {
                // The next blocks are read while the index takes the last.
                let blocks = lines.run(read_pushes).await;
                self.drained(&inbox).await?;
                match blocks? {
                    blocks if blocks.is_empty() => return Ok(()),
                    blocks => inbox.push(blocks).await?,
                };
            }
        };
        let filling = async { runner.run_until(shutdown.clone()).await.map_err(Exit::from) };
        tokio::try_join!(filling, async { feeding.await.map_err(|error| Exit::from(failure(error))) })?;
        inbox.concern().map_or(Ok(()), |gap| Err(failure(Error::Refused(gap)).into()))
    }

    /// Waits until the index has all of the inbox's winning branch.
    async fn drained(&self, inbox: &Inbox) -> Result<(), Error> {
        loop {
            if let Some((tip, snapshot)) = inbox.tip().zip(self.index.snapshot().ok())
                && tip
                    .map(|tip| snapshot.standing(tip))
                    .transpose()?
                    .is_none_or(|standing| standing == Standing::Canonical)
            {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }
}

fn read_pushes(lines: &mut Lines) -> Result<Vec<Pushed>, Error> {
    let (mut blocks, mut bytes) = (Vec::new(), 0);
    while bytes < PUSHED_BYTES
        && let Some(block) = lines.next_parsed(read_archive_line)?
    {
        bytes += block.records.size_bytes();
        blocks.push(block);
    }
    Ok(blocks)
}

/// Whether the index has all of the file's branch. Fails if that branch does not join the index's.
fn is_held(snapshot: &Snapshot, import: &Import) -> Result<bool, Error> {
    let (first, last) = (import.first(), import.last());
    if last.height < snapshot.heights.start {
        return Err(Error::NeedsReset(format!(
            "the file ends at block {}, before the index begins at {}",
            last.height, snapshot.heights.start
        )));
    }
    let parent =
        first.height.checked_sub(1).zip(first.parent_hash).map(|(height, hash)| BlockRef { height, hash });
    if let Some(parent) = parent.filter(|parent| snapshot.heights.contains(&parent.height))
        && snapshot.standing(parent)? == Standing::Orphaned
    {
        return Err(Error::Refused(format!(
            "the file's first block, {}, is not a child of the index's block {}. Nothing was imported",
            first.height, parent.height
        )));
    }
    Ok(matches!(snapshot.standing(last.id())?, Standing::Canonical | Standing::Unknown))
}
