//! An index on disk: opening it, filling it, and undoing it.

use crate::{
    Archive, ArchiveReport, IndexSink, Prepared, Snapshot,
    bells::Bells,
    chores::{Chore, Desk},
    read::Budget,
    store::{
        directory::Run,
        manifest::{self, Manifest},
        writer::{DIRECTORY, SEGMENTS, Writer},
    },
};
use counterfoil_core::{
    Catalog, Checkpoint, Decode, Decoded, Error, Pipeline, Question, Result, Rewind, Source,
    local::{Worker, file_error, is_simulated, lock_writer},
    records::Records,
};
use parking_lot::Mutex;
use std::{
    collections::{BTreeMap, HashMap},
    fs::{self, File},
    path::{Path, PathBuf},
    sync::Arc,
};
use tokio::sync::watch;

/// Filters are kept ready, with what is known of them, up to about this much of their text.
const PREPARED_BYTES: usize = 32 << 20;

/// Sizes that trade speed against memory. They may differ from one run to the next.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// Final blocks are sealed into a segment once there are this many bytes of them.
    pub segment_bytes: usize,
    /// The size of a segment's frames, before compression.
    pub frame_bytes: usize,
    /// A read ends at the block where its records reach this size.
    pub page_bytes: usize,
    /// A read ends at the block where it has looked through this many frames.
    pub scan_frames: u32,
}

impl Default for Tuning {
    fn default() -> Self {
        Self { segment_bytes: 32 << 20, frame_bytes: 32 << 10, page_bytes: 2 << 20, scan_frames: 8192 }
    }
}

/// An index in a folder. Clones share it. One process at a time may have it open.
#[derive(Clone)]
pub struct Index(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    name: String,
    folder: PathBuf,
    catalog: Arc<dyn Catalog>,
    pub tuning: Tuning,
    pub archive: Option<Arc<Archive>>,
    /// `None` until the index has been opened and has a checkpoint.
    pub snapshots: watch::Sender<Option<Arc<Snapshot>>>,
    pub bells: Bells,
    /// Why there will be no snapshot, so that consumers need not wait for one.
    pub refusal: Mutex<Option<String>>,
    /// Each by its filter's text, and the size of all those texts.
    pub prepared: Mutex<(HashMap<String, Arc<Prepared>>, usize)>,
    pub keeper: Worker<Keeper>,
}

/// Whoever may change the folder. Its fields are dropped in order: the merge ends before the lock goes.
pub(crate) struct Keeper {
    merging: Option<Chore>,
    syncing: Option<Chore>,
    pub writer: Arc<Mutex<Option<Writer>>>,
    lock: Option<File>,
}

impl Drop for Keeper {
    fn drop(&mut self) {
        // A sync that is still at work must find no writer once the lock has gone.
        self.merging = None;
        *self.writer.lock() = None;
    }
}

impl Index {
    /// The index called `name` in `folder`, of the records that `catalog` describes. Nothing is touched
    /// until it is opened or filled.
    pub fn new(name: &str, folder: impl AsRef<Path>, catalog: impl Catalog) -> Self {
        Self::with_options(name, folder, catalog, Tuning::default(), None)
    }

    /// The same, with other than the default sizes, or with its sealed files in an archive.
    pub fn with_options(
        name: &str,
        folder: impl AsRef<Path>,
        catalog: impl Catalog,
        tuning: Tuning,
        archive: Option<Archive>,
    ) -> Self {
        Self(Arc::new(Shared {
            name: name.to_owned(),
            folder: folder.as_ref().to_owned(),
            catalog: Arc::new(catalog),
            tuning,
            archive: archive.map(Arc::new),
            snapshots: watch::Sender::new(None),
            bells: Bells::new(),
            refusal: Mutex::default(),
            prepared: Mutex::default(),
            keeper: Worker::new(Keeper { merging: None, syncing: None, writer: Arc::default(), lock: None }),
        }))
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Its folder.
    pub fn folder(&self) -> &Path {
        &self.0.folder
    }

    /// The kind of its chain.
    pub fn kind(&self) -> &'static str {
        self.0.catalog.kind()
    }

    /// What the index asks of its chain, if it begins at `start_height`.
    pub fn question(&self, start_height: u64) -> Question {
        Question {
            start_height,
            selections: Scope(self.0.catalog.clone()).selections(),
            ..Question::default()
        }
    }

    /// The stored checkpoint, if any. Changes nothing, and works beside the process that has the index open.
    pub fn stored(&self) -> Result<Option<Checkpoint>> {
        Manifest::open(self.folder())?.map(|manifest| Ok(manifest.checkpoint()?.0)).transpose()
    }

    /// Takes the index's lock, and makes what it already holds readable without waiting for its source.
    /// Refused if it holds other records than are now asked for, or begins at another height than one
    /// that is given.
    pub async fn open(&self, start_height: impl Into<Option<u64>>) -> Result<()> {
        let start_height = start_height.into();
        let is_asked_for = |stored: Checkpoint| {
            stored.question.expect(&self.question(start_height.unwrap_or(stored.question.start_height)))
        };
        let opened = async {
            self.stored()?.map(is_asked_for).transpose()?;
            self.write(None, |_| Ok(())).await.map(drop)
        };
        let opened = opened.await;
        *self.0.refusal.lock() =
            opened.as_ref().err().filter(|error| !error.is_transient()).map(Error::to_string);
        opened
    }

    /// The pipeline that fills the index from `source`, which must give every record in the catalog's scope.
    pub fn pipeline<S: Source<Batch = Records>>(
        &self,
        source: S,
    ) -> Pipeline<Decoded<S, impl Decode<Records, Batch = Records> + use<S>>, IndexSink> {
        Pipeline::new(self.name(), self.scoped(source), IndexSink(self.clone()))
    }

    /// `source` as that pipeline reads it.
    pub fn scoped<S>(&self, source: S) -> Decoded<S, impl Decode<Records, Batch = Records> + use<S>> {
        Decoded::new(source, Scope(self.0.catalog.clone()))
    }

    /// The index as it is now.
    pub fn snapshot(&self) -> Result<Arc<Snapshot>> {
        let missing = || match &*self.0.refusal.lock() {
            Some(cause) => Error::Refused(format!("the index `{}` cannot be read: {cause}", self.name())),
            None => Error::Unavailable(format!("the index `{}` holds nothing yet", self.name())),
        };
        self.0.snapshots.borrow().clone().ok_or_else(missing)
    }

    /// How it stands with its archive, if it has one.
    pub fn archive_report(&self) -> Option<ArchiveReport> {
        self.0.archive.as_ref().map(|archive| archive.report.lock().clone())
    }

    /// Brings its archive up to date now, as it otherwise does every second.
    pub async fn sync_archive(&self) -> Result<()> {
        let index = self.clone();
        self.0
            .keeper
            .run(move |keeper| {
                index.0.archive.iter().try_for_each(|archive| index.desk(keeper).sync(archive))
            })
            .await
    }

    fn desk(&self, keeper: &Keeper) -> Desk {
        Desk { writer: keeper.writer.clone(), snapshots: self.0.snapshots.clone() }
    }

    /// Tells of each new snapshot.
    pub fn changes(&self) -> watch::Receiver<Option<Arc<Snapshot>>> {
        self.0.snapshots.subscribe()
    }

    /// Reads a filter in its chain's JSON form. Refused if it is malformed or asks for what is not held.
    pub fn prepare(&self, filter: &str) -> Result<Arc<Prepared>> {
        if let Some(prepared) = self.0.prepared.lock().0.get(filter) {
            return Ok(prepared.clone());
        }
        let Tuning { page_bytes, scan_frames, .. } = self.0.tuning;
        let budget =
            Budget { bytes: page_bytes, frames: scan_frames, leaps: scan_frames.saturating_mul(512) };
        let prepared = Arc::new(Prepared::new(self.0.catalog.query(filter)?, budget));
        let (kept, bytes) = &mut *self.0.prepared.lock();
        *bytes += filter.len() + 512;
        if *bytes > PREPARED_BYTES {
            (*kept, *bytes) = (HashMap::new(), filter.len());
        }
        kept.insert(filter.to_owned(), prepared.clone());
        Ok(prepared)
    }

    /// Undoes every block above `height`, final or not, and returns the new checkpoint if there is an index.
    pub async fn rewind(&self, height: u64) -> Result<Option<Checkpoint>> {
        let rewound = self.write(None, move |writer| {
            let mut trail = writer.checkpoint.trail.clone();
            trail.rewind(height, writer.snapshot.tally(height)?);
            let mut next = writer.checkpoint.next_whole(&trail);
            next.network.rewinds.insert(Rewind::now(height));
            writer.undo(&next).map(|()| writer.checkpoint.clone())
        });
        let rewound = rewound.await;
        // What was learned of final blocks no longer holds.
        *self.0.prepared.lock() = Default::default();
        rewound
    }

    /// Removes the index's files, and no others.
    pub async fn reset(&self) -> Result<()> {
        let index = self.clone();
        self.0
            .keeper
            .run(move |keeper| {
                index.lock(keeper)?;
                (keeper.merging, *keeper.writer.lock()) = (None, None);
                index.0.snapshots.send_replace(None);
                *index.0.prepared.lock() = Default::default();
                // The manifest goes first, and what is left after a crash is then cleared by the next start.
                let manifest = ["", "-wal", "-shm"].map(|suffix| {
                    fs::remove_file(index.folder().join(format!("{}{suffix}", manifest::FILE_NAME)))
                });
                let files = [SEGMENTS, DIRECTORY].map(|name| fs::remove_dir_all(index.folder().join(name)));
                let failure = manifest
                    .into_iter()
                    .chain(files)
                    .filter_map(Result::err)
                    .find(|error| error.kind() != std::io::ErrorKind::NotFound);
                failure.map_or(Ok(()), |error| Err(file_error(index.folder(), &error)))
            })
            .await
    }

    fn lock(&self, keeper: &mut Keeper) -> Result<()> {
        if keeper.lock.is_none() {
            keeper.lock = Some(lock_writer(&self.folder().join("lock"), self.name())?);
        }
        Ok(())
    }

    /// Runs `change` as the one writer and publishes the result. If there is no index yet it is begun with
    /// `first`, and failing that nothing is done.
    pub(crate) async fn write<T: Send + 'static>(
        &self,
        first: Option<Checkpoint>,
        change: impl FnOnce(&mut Writer) -> Result<T> + Send + 'static,
    ) -> Result<Option<T>> {
        let index = self.clone();
        self.0
            .keeper
            .run(move |keeper| {
                index.lock(keeper)?;
                let Shared { folder, catalog, tuning, snapshots, bells, archive, .. } = &*index.0;
                let mut slot = keeper.writer.lock();
                if slot.is_none() {
                    let begin = || first.map(|first| Manifest::create(folder, &first)).transpose();
                    let manifest =
                        Manifest::open(folder)?.map_or_else(begin, |manifest| Ok(Some(manifest)))?;
                    *slot = manifest
                        .map(|manifest| {
                            Writer::load(folder, manifest, catalog.clone(), *tuning, archive.clone())
                        })
                        .transpose()?;
                }
                let Some(writer) = slot.as_mut() else { return Ok(None) };
                let outcome = change(writer);
                let before = snapshots.send_replace(Some(Arc::new(writer.snapshot.clone())));
                bells.ring(before.as_deref(), &writer.snapshot);
                let wants_merge = Run::due_for_merge(&writer.snapshot.runs, &writer.snapshot.shelf).is_some();
                drop(slot);
                if outcome.is_err() {
                    // A failed commit may have been made all the same, so the next call reads the manifest afresh.
                    keeper.merging = None;
                    *keeper.writer.lock() = None;
                } else if wants_merge && keeper.merging.as_ref().is_none_or(Chore::is_done) {
                    keeper.merging = Some(index.desk(keeper).merge(folder.join(DIRECTORY)));
                }
                // A simulation chooses when to sync.
                if let Some(archive) = archive.clone().filter(|_| keeper.syncing.is_none() && !is_simulated())
                {
                    keeper.syncing = Some(index.desk(keeper).keep_in_sync(archive));
                }
                outcome.map(Some)
            })
            .await
    }
}

/// Passes records through, and says that they are the catalog's scope whichever source gave them.
struct Scope(Arc<dyn Catalog>);

impl Decode<Records> for Scope {
    type Batch = Records;

    fn selections(&self) -> BTreeMap<String, String> {
        [("index".to_owned(), self.0.scope())].into()
    }

    fn decode(&self, mut records: Records) -> Records {
        records.count_rejects(|record| self.0.is_unreadable(record));
        records
    }
}
