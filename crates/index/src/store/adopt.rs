//! The writer's part in archiving: noting which files the store has, letting them go, and taking the store's.

use super::{
    Extent,
    directory::Run,
    manifest::FileKind,
    segment::Segment,
    split_blocks, tail,
    writer::{DIRECTORY, Writer},
};
use crate::archive::{Object, sync::Listing};
use counterfoil_core::{Error, Result, Standing};
use std::{
    collections::{HashMap, HashSet},
    fs,
    sync::Arc,
    time::{Duration, Instant},
};

/// A segment that was replaced stays on disk this long, for reads that began before.
const READER_GRACE: Duration = Duration::from_secs(10);

impl Writer {
    pub fn note_archived(&mut self, id: u64, object: &Object) -> Result<()> {
        self.manifest.change(|change| change.put_object(id, object))?;
        self.snapshot.shelf.note_object(id, object.clone());
        Ok(())
    }

    /// Takes the archive's files in place of the sealed ones, unless those reach further. If the archive reaches
    /// past the final blocks held, that is done only if the cursor `may_jump`. Returns whether the two are now alike.
    pub fn adopt(&mut self, listing: &Listing, may_jump: bool) -> Result<bool> {
        let (theirs, ours) = (&listing.checkpoint, &self.checkpoint);
        let (end, mut checkpoint, mut next) = (theirs.cursor(), ours.clone(), self.snapshot.clone());
        let files = next.segments.iter().map(|segment| segment.id).chain(next.runs.iter().map(|run| run.id));
        let mut ids: HashMap<_, _> = files.filter_map(|id| Some((next.shelf.object(id)?.name, id))).collect();
        let listed = || listing.segments.iter().chain(&listing.runs);
        let is_alike = theirs.network.rewinds == ours.network.rewinds;
        if is_alike
            && next.segments.len() + next.runs.len() == listed().count()
            && listed().all(|(_, file)| ids.contains_key(&file.name))
        {
            return Ok(true);
        }
        if may_jump && end.next_height > ours.cursor().next_height && (is_alike || next.heights.is_empty()) {
            checkpoint = ours.next_whole(&theirs.trail);
            checkpoint.network.rewinds.clone_from(&theirs.network.rewinds);
        } else if !is_alike
            || end.next_height > ours.trail.floor().next_height
            || next.segments.last().is_some_and(|last| last.extent.heights.end > end.next_height)
        {
            return Ok(false);
        } else if let Some(last) = end.anchor()
            && (next.standing(last)? == Standing::Orphaned
                || next.tally(last.height)?.events != theirs.trail.tally().events)
        {
            return Err(Error::Refused(format!(
                "the archive and this index differ at or before block {}. `verify` both against a node",
                last.height
            )));
        }

        let (replaced_segments, replaced_runs) = (next.segments.clone(), next.runs.clone());
        let mut objects = Vec::new();
        let mut id_of = |writer: &mut Self, object: &Object| {
            let id = ids.remove(&object.name).unwrap_or_else(|| writer.take_file_id());
            next.shelf.note_object(id, object.clone());
            objects.push((id, object.clone()));
            id
        };
        let segment =
            |(extent, object): &(Extent, Object)| Segment { id: id_of(self, object), extent: extent.clone() };
        next.segments = Arc::new(listing.segments.iter().map(segment).collect());
        let run = |(extent, object): &(Extent, Object)| {
            let id = id_of(self, object);
            let held = replaced_runs.iter().find(|run| run.id == id && run.extent == *extent).cloned();
            held.unwrap_or_else(|| {
                Arc::new(Run::open(&self.folder.join(DIRECTORY), id, extent.clone(), &next.shelf))
            })
        };
        next.runs = Arc::new(listing.runs.iter().map(run).collect());
        let unsealed =
            std::mem::take(&mut next.tail).iter().map(|chunk| &chunk.bytes[..]).collect::<Vec<_>>().concat();
        let (first_ordinal, unsealed) = (
            next.sealed_count(),
            split_blocks(&unsealed, |block, _| block.header.height >= end.next_height).1,
        );
        tail::extend(&mut next.tail, unsealed, first_ordinal, &*self.catalog);

        let kept: HashSet<_> = objects.iter().map(|(id, _)| *id).collect();
        let replaced: HashSet<_> = replaced_segments
            .iter()
            .map(|segment| segment.id)
            .chain(replaced_runs.iter().map(|run| run.id))
            .collect();
        self.manifest.change(|change| {
            replaced.difference(&kept).try_for_each(|id| change.drop_file(*id))?;
            let mut segments = next.segments.iter().filter(|segment| !replaced.contains(&segment.id));
            segments
                .try_for_each(|segment| change.put_file(FileKind::Segment, segment.id, &segment.extent))?;
            next.runs.iter().try_for_each(|run| change.put_file(FileKind::Run, run.id, &run.extent))?;
            objects
                .iter()
                .filter(|(id, _)| !replaced.contains(id))
                .try_for_each(|(id, object)| change.put_object(*id, object))?;
            change.cut_tail("<", end.next_height)?;
            change.store(&checkpoint)
        })?;
        self.install(next, &checkpoint);
        self.remove_files([], replaced_runs.iter().map(|run| run.id).filter(|id| !kept.contains(id)));
        let gone = replaced_segments.iter().filter(|segment| !kept.contains(&segment.id));
        self.replaced.extend(gone.map(|segment| (segment.clone(), Instant::now())));
        Ok(true)
    }

    /// Removes the local copies of `published` files, all but the newest segment and the newest `kept_bytes`.
    pub fn evict(&mut self, published: &HashSet<&str>, kept_bytes: u64) {
        let expired = Vec::from_iter(
            self.replaced
                .extract_if(.., |(_, since)| since.elapsed() > READER_GRACE)
                .map(|(segment, _)| segment),
        );
        self.remove_files(&expired, []);
        let (shelf, segments) = (self.snapshot.shelf.clone(), self.snapshot.segments.clone());
        let size = |id| {
            shelf.object(id).filter(|object| published.contains(&*object.name)).map(|object| object.bytes)
        };
        let mut room_bytes = Some(kept_bytes);
        let mut fits = |bytes: u64| {
            room_bytes = room_bytes.and_then(|room| room.checked_sub(bytes));
            room_bytes.is_some()
        };
        // Every read needs the runs, so they have first claim.
        for run in Arc::make_mut(&mut self.snapshot.runs).iter_mut().rev().filter(|run| run.is_local()) {
            if size(run.id).is_some_and(|bytes| !fits(bytes)) && fs::remove_file(run.path()).is_ok() {
                *run = Arc::new(Run::open(&self.folder.join(DIRECTORY), run.id, run.extent.clone(), &shelf));
            }
        }
        let evicted = segments.iter().rev().skip(1).take_while(|segment| shelf.is_local(segment));
        let evicted =
            Vec::from_iter(evicted.filter(|segment| size(segment.id).is_some_and(|bytes| !fits(bytes))));
        self.remove_files(evicted.into_iter().rev(), []);
    }
}
