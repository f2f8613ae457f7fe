//! Keeping an index and its archive alike.
//!
//! An archiver may publish its sealed files only if they begin with the segments that the archive has, and only
//! in place of the very listing that it read. So a second archiver can add to the archive, or fail to, but
//! never damage it. Any index takes the archive's files in place of its own once those reach as far.

use super::{Archive, ArchiveReport, Object, READ_TIME_LIMIT, UPLOAD_TIME_LIMIT};
use crate::{
    Snapshot,
    store::{Extent, writer::Writer},
};
use counterfoil_core::{Checkpoint, Cursor, Error, Result};
use object_store::{GetOptions, ObjectStore, ObjectStoreExt, PutMode, UpdateVersion};
use serde::{Deserialize, Serialize};
use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

const LISTING: &str = "manifest.json";
/// The version of the listing, and of the files that it names.
const FORMAT: u32 = 1;
/// A file that has been replaced stays this long, for replicas that have not heard yet.
const GRACE: Duration = Duration::from_secs(3600);

/// What the archive holds.
#[derive(Serialize, Deserialize)]
pub(crate) struct Listing {
    format: u32,
    /// That of an index which holds the segments and nothing after.
    pub checkpoint: Checkpoint,
    pub segments: Vec<(Extent, Object)>,
    pub runs: Vec<(Extent, Object)>,
    /// The names of replaced files, each with when it was, in seconds since 1970.
    retired: Vec<(Arc<str>, u64)>,
}

/// The listing as last seen, with its version.
#[derive(Default)]
pub(crate) struct Progress(Option<(Arc<Listing>, UpdateVersion)>);

/// Runs a change with the index's writer, if it has one, and publishes the result.
pub(crate) type WithWriter<'a> = &'a dyn Fn(&mut dyn FnMut(&mut Writer) -> Result<()>) -> Result<()>;

impl Listing {
    fn files(&self) -> impl Iterator<Item = &(Extent, Object)> {
        self.segments.iter().chain(&self.runs)
    }

    /// Fails unless it is an archive of what `ours` asks.
    pub fn expect(&self, ours: &Checkpoint) -> Result<()> {
        let same = self
            .checkpoint
            .question
            .expect(&ours.question)
            .and(self.checkpoint.network.expect(&ours.network));
        same.map_err(|error| {
            Error::Refused(format!(
                "the archive is of another index: {error}. Make this one alike, or name another archive"
            ))
        })
    }
}

impl Archive {
    /// The listing as it is now.
    pub(crate) fn listing(&self, progress: &mut Progress) -> Result<Option<Arc<Listing>>> {
        let (store, path) = (self.store.clone(), self.path(LISTING));
        let if_none_match = progress.0.as_ref().and_then(|(_, version)| version.e_tag.clone());
        let fetched = self.wait(READ_TIME_LIMIT * 2, async move {
            match store.get_opts(&path, GetOptions { if_none_match, ..GetOptions::default() }).await {
                Err(object_store::Error::NotModified { .. }) => Ok(None),
                Err(error @ object_store::Error::NotFound { .. })
                    if !error.to_string().contains("NoSuchBucket") =>
                {
                    Ok(Some(None))
                }
                found => {
                    let found = found?;
                    let version = UpdateVersion {
                        e_tag: found.meta.e_tag.clone(),
                        version: found.meta.version.clone(),
                    };
                    Ok(Some(Some((found.bytes().await?, version))))
                }
            }
        })?;
        *self.outage.lock() = None;
        if let Some(changed) = fetched {
            progress.0 = changed
                .map(|(json, version)| Ok::<_, Error>((Arc::new(self.parse(&json)?), version)))
                .transpose()?;
        }
        Ok(progress.0.as_ref().map(|(listing, _)| listing.clone()))
    }

    fn parse(&self, json: &[u8]) -> Result<Listing> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let damaged = |why: &dyn std::fmt::Display| {
            Error::Damaged(format!("{}/{LISTING} is damaged ({why}). Restore it from a backup", self.label))
        };
        let Versioned { format } = serde_json::from_slice(json).map_err(|error| damaged(&error))?;
        if format > FORMAT {
            return Err(Error::Refused(format!(
                "the archive at {} has format {format}, and this release reads up to {FORMAT}. Upgrade Counterfoil",
                self.label
            )));
        }
        let listing: Listing = serde_json::from_slice(json).map_err(|error| damaged(&error))?;
        let end = |files: &[(Extent, Object)]| {
            files.iter().try_fold((0, 0), |(height, ordinal), (Extent { heights, ordinals }, _)| {
                let follows = height <= heights.start
                    && !heights.is_empty()
                    && ordinal == ordinals.start
                    && ordinals.start <= ordinals.end;
                (follows && heights.end <= listing.checkpoint.cursor().next_height)
                    .then_some((heights.end, ordinals.end))
            })
        };
        let is_whole = end(&listing.segments).is_some() && end(&listing.segments) == end(&listing.runs);
        if is_whole { Ok(listing) } else { Err(damaged(&"its files do not follow one another")) }
    }

    /// Publishes what is new, or takes what is, and then makes room on the local disk.
    pub(crate) fn sync(&self, with_writer: WithWriter<'_>) -> Result<()> {
        let mut progress = self.progress.lock();
        let outcome = self.exchange(&mut progress, with_writer);
        let archived_height =
            progress.0.as_ref().and_then(|(listing, _)| listing.checkpoint.cursor().height());
        let reason = outcome.as_ref().err().map(Error::to_string);
        match (
            std::mem::replace(
                &mut *self.report.lock(),
                ArchiveReport { archived_height, reason: reason.clone() },
            )
            .reason,
            reason,
        ) {
            (None, Some(reason)) => tracing::warn!("{reason}"),
            (Some(_), None) => tracing::info!("the archive at {} is in use again", self.label),
            _ => {}
        }
        outcome
    }

    fn exchange(&self, progress: &mut Progress, with_writer: WithWriter<'_>) -> Result<()> {
        let (listing, mut ours) = (self.listing(progress)?, None);
        with_writer(&mut |writer| {
            ours = Some((writer.snapshot.clone(), writer.checkpoint.clone()));
            Ok(())
        })?;
        let Some((snapshot, checkpoint)) = ours else { return Ok(()) };
        listing.iter().try_for_each(|listing| listing.expect(&checkpoint))?;
        let has_news = !self.is_replica && has_news(&snapshot, listing.as_deref());
        if has_news && listing.as_deref().is_none_or(|listing| may_replace(&snapshot, listing)) {
            self.publish(progress, &snapshot, &checkpoint, with_writer)?;
        } else if let Some(listing) = listing {
            let mut is_adopted = false;
            with_writer(&mut |writer| writer.adopt(&listing, false).map(|adopted| is_adopted = adopted))?;
            if has_news && !is_adopted {
                return Err(Error::Unavailable(format!(
                    "another archiver has written to {}, so this index keeps its new files to itself. Run only one; if \
                     the other is gone for good, `reset` this index, and it goes on from the archive",
                    self.label
                )));
            }
        }
        let published = progress
            .0
            .iter()
            .flat_map(|(listing, _)| listing.files())
            .map(|(_, object)| &*object.name)
            .collect();
        with_writer(&mut |writer| {
            writer.evict(&published, self.local_bytes / 2);
            Ok(())
        })
    }

    fn publish(
        &self,
        progress: &mut Progress,
        snapshot: &Snapshot,
        checkpoint: &Checkpoint,
        with_writer: WithWriter<'_>,
    ) -> Result<()> {
        let stored = |id: u64, kind: &str, extent: &Extent, open: &dyn Fn() -> Result<_>| {
            let object = match snapshot.shelf.object(id) {
                Some(object) => object,
                None => {
                    let object = self.upload(
                        &format!("{kind}/{:012}-{:012}", extent.heights.start, extent.heights.end - 1),
                        &open()?,
                    )?;
                    with_writer(&mut |writer| writer.note_archived(id, &object))?;
                    object
                }
            };
            Ok((extent.clone(), object))
        };
        let segments = snapshot.segments.iter().map(|segment| {
            stored(segment.id, "segments", &segment.extent, &|| snapshot.shelf.blob_of(segment))
        });
        let segments: Vec<_> = segments.collect::<Result<_>>()?;
        let runs = snapshot.runs.iter().map(|run| stored(run.id, "directory", &run.extent, &|| run.blob()));
        let runs = runs.collect::<Result<_>>()?;

        let mut sealed =
            Checkpoint::first(&checkpoint.pipeline, checkpoint.network.clone(), checkpoint.question.clone());
        if let Some(height) = segments.last().map(|(extent, _)| extent.heights.end - 1) {
            let end = Cursor { next_height: height + 1, parent_hash: snapshot.hash_at(height)? };
            sealed.trail = sealed.trail.through(&[(end, snapshot.tally(height)?)]).without_doubts();
        }
        let mut listing = Listing { format: FORMAT, checkpoint: sealed, segments, runs, retired: Vec::new() };
        let (now, before) = (UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(), progress.0.take());
        let kept: HashSet<_> = listing.files().map(|(_, object)| object.name.clone()).collect();
        let earlier = before.iter().flat_map(|(listing, _)| {
            listing
                .files()
                .map(move |(_, object)| (object.name.clone(), now))
                .chain(listing.retired.iter().cloned())
        });
        let (retired, expired): (Vec<_>, Vec<_>) = earlier
            .filter(|(name, _)| !kept.contains(name))
            .partition(|(_, since)| since + GRACE.as_secs() > now);
        listing.retired = retired;

        let mode = before.map_or(PutMode::Create, |(_, version)| PutMode::Update(version));
        let (store, path, json) = (
            self.store.clone(),
            self.path(LISTING),
            serde_json::to_vec(&listing).expect("it has only string keys"),
        );
        let written = self.wait(UPLOAD_TIME_LIMIT, async move {
            match store.put_opts(&path, json.into(), mode.into()).await {
                Err(object_store::Error::Precondition { .. } | object_store::Error::AlreadyExists { .. }) => {
                    Ok(None)
                }
                written => written.map(Some),
            }
        })?;
        let written = written.ok_or_else(|| {
            Error::Unavailable(format!("another archiver has just written to {}", self.label))
        })?;
        progress.0 = Some((Arc::new(listing), written.into()));
        for (store, path) in expired.iter().map(|(name, _)| (self.store.clone(), self.path(name))) {
            self.wait(READ_TIME_LIMIT, async move { store.delete(&path).await })?;
        }
        Ok(())
    }
}

/// Whether the index has a file, or a rewind, that the archive has never heard of.
fn has_news(snapshot: &Snapshot, listing: Option<&Listing>) -> bool {
    let Some(listing) = listing else { return !snapshot.segments.is_empty() };
    let known = known_names(listing);
    let mut ids =
        snapshot.segments.iter().map(|segment| segment.id).chain(snapshot.runs.iter().map(|run| run.id));
    !snapshot.network.rewinds.is_subset(&listing.checkpoint.network.rewinds)
        || ids.any(|id| snapshot.shelf.object(id).is_none_or(|object| !known.contains(&*object.name)))
}

/// Whether the index's files go on from the archive's, and those of them that it no longer has itself are still there.
fn may_replace(snapshot: &Snapshot, listing: &Listing) -> bool {
    let (ours, theirs, known) =
        (&snapshot.network.rewinds, &listing.checkpoint.network.rewinds, known_names(listing));
    let is_rewound = ours != theirs;
    let held =
        |place: usize| snapshot.segments.get(place).and_then(|segment| snapshot.shelf.object(segment.id));
    let is_kept = |place: usize, object: &Object| held(place).as_ref() == Some(object) || is_rewound;
    let is_there = |id: u64| snapshot.shelf.object(id).is_some_and(|object| known.contains(&*object.name));
    ours.is_superset(theirs)
        && listing.segments.iter().enumerate().all(|(place, (_, object))| is_kept(place, object))
        && snapshot.runs.iter().all(|run| run.is_local() || is_there(run.id))
        && snapshot.segments.iter().all(|segment| is_there(segment.id) || snapshot.shelf.is_local(segment))
}

fn known_names(listing: &Listing) -> HashSet<&str> {
    listing
        .files()
        .map(|(_, object)| &*object.name)
        .chain(listing.retired.iter().map(|(name, _)| &**name))
        .collect()
}
