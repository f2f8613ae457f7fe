//! `import`: recorded blocks into an index.

use crate::{Exit, config::Config, say};
use counterfoil::{
    BlockRef, Error, Runner, Standing,
    evm::{self, read_recorded},
    index::{Import, Snapshot},
};
use std::path::Path;

/// A recording says nothing of finality, so this many of its last blocks can still be undone.
const DEFAULT_FINALITY_DEPTH: u64 = 256;

pub async fn run(config: &Config, name: &str, path: &Path) -> Result<(), Exit> {
    let ((chain, index), failure) = (config.index(name)?, |error| config.index_failure(name, error));
    let (filter, depth) = (chain.catalog.filter(), chain.finality_depth.unwrap_or(DEFAULT_FINALITY_DEPTH));
    let import = Import::check(path, evm::KIND, depth, move |line| read_recorded(line, &filter).map(Some))
        .map_err(failure)?;
    let (first_height, last_height) = (import.first().height, import.last().height);
    let is_new = index.stored().map_err(failure)?.is_none();
    let start_height = if is_new { chain.start_height.unwrap_or(first_height) } else { chain.first_height() };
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
    if let Some(snapshot) = &before
        && is_held(snapshot, &import).map_err(failure)?
    {
        say(format!("{name}: the index already holds blocks {first_height} to {last_height}"));
        return Ok(());
    }
    let filling =
        index.pipeline(import).start_height(start_height).once(true).locator(config.index_locator(name));
    Runner::new().index(index.clone(), filling).run().await?;
    let after = index.snapshot().map_err(failure)?;
    say(format!(
        "{name}: the index holds blocks {} to {}, with {} events",
        after.heights.start,
        after.heights.end.saturating_sub(1),
        after.record_count()
    ));
    Ok(())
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
