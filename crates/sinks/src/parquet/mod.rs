//! Parquet: finalized blocks only, in files named for the blocks that they cover.
//!
//! A commit publishes each table's file and then the checkpoint, each by a rename. Every start cuts away
//! what lies past the checkpoint. A file that a crash left there held final rows, so no reader was misled.

mod file;

use crate::{
    TableSink, Tables,
    shared::{Found, Ownership, Positioned, Shape},
};
use counterfoil_core::{
    Checkpoint, Error, Gather, Result, Sink, SinkProfile, Tally, async_trait,
    local::{Worker, file_error, lock_writer},
    table::{Chunk, RESERVED_PREFIX, Recall, Rows, Schema, TextRows},
};
use std::{
    fs::{self, File},
    io::{self, Write},
    ops::RangeInclusive,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

/// Each commit makes a file, so a backfill waits for a good many rows.
const GATHER: Gather = Gather { bytes: 32 << 20, linger: Duration::from_secs(20), ahead_bytes: 16 << 20 };

/// A directory of Parquet files as a sink: `DIR/TABLE/FIRST-LAST.parquet`.
pub struct Parquet {
    path: PathBuf,
    tables: Tables,
    directory: Worker<Directory>,
}

impl Parquet {
    /// A sink under `directory`, which is created when first needed.
    pub fn new(directory: impl AsRef<Path>, tables: Tables) -> Self {
        let path = directory.as_ref().to_owned();
        Self { directory: Worker::new(Directory { path: path.clone(), lock: None }), path, tables }
    }
}

struct Directory {
    path: PathBuf,
    lock: Option<File>,
}

/// One published file.
struct Part {
    path: PathBuf,
    first_height: u64,
    last_height: u64,
    /// For a backfill's file, which may overlap others, the sequence of the checkpoint that it came with.
    sequence: Option<u64>,
}

impl Part {
    fn overlaps(&self, heights: &RangeInclusive<u64>) -> bool {
        self.first_height <= *heights.end() && self.last_height >= *heights.start()
    }
}

fn at<T>(path: &Path, result: io::Result<T>) -> Result<T> {
    result.map_err(|error| file_error(path, &error))
}

/// The entries of `folder`; none if it does not exist.
fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        found => at(folder, found.and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())),
    }
}

fn read_if_any(path: &Path) -> Result<Option<String>> {
    match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        text => at(path, text).map(Some),
    }
}

fn sync_folder(folder: &Path) -> Result<()> {
    at(folder, File::open(folder).and_then(|folder| folder.sync_all()))
}

impl Directory {
    fn take_lock(&mut self, pipeline: &str) -> Result<()> {
        if self.lock.is_none() {
            self.lock = Some(lock_writer(&self.own_file(pipeline, "lock"), pipeline)?);
        }
        Ok(())
    }

    fn own_file(&self, pipeline: &str, extension: &str) -> PathBuf {
        self.path.join(format!("{RESERVED_PREFIX}{pipeline}.{extension}"))
    }

    /// What a file's name ends in. Pipelines share the folder of rejects, so there it names its pipeline.
    fn suffix(pipeline: Option<&str>) -> String {
        pipeline.map_or(".parquet".into(), |pipeline| format!(".{pipeline}.parquet"))
    }

    fn part_path(
        &self,
        rows: &Positioned<'_>,
        heights: RangeInclusive<u64>,
        sequence: Option<u64>,
    ) -> PathBuf {
        let sequence = sequence.map(|sequence| format!("-{sequence}")).unwrap_or_default();
        let name =
            format!("{:012}-{:012}{sequence}{}", heights.start(), heights.end(), Self::suffix(rows.pipeline));
        self.path.join(rows.table).join(name)
    }

    fn parts(&self, table: &str, pipeline: Option<&str>) -> Result<Vec<Part>> {
        let suffix = Self::suffix(pipeline);
        let part = |path: PathBuf| {
            let numbers = path.file_name()?.to_str()?.strip_suffix(&suffix)?.split('-');
            let numbers: Vec<u64> = numbers.map(|number| number.parse().ok()).collect::<Option<_>>()?;
            Some(Part {
                first_height: numbers[0],
                last_height: *numbers.get(1)?,
                sequence: numbers.get(2).copied(),
                path,
            })
        };
        Ok(entries(&self.path.join(table))?.into_iter().filter_map(part).collect())
    }

    /// Makes `path` appear whole, or not at all, even across a power cut.
    fn publish(
        &self,
        pipeline: &str,
        path: &Path,
        write: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> Result<()> {
        let draft = self.own_file(pipeline, "draft");
        let written =
            File::create(&draft).and_then(|mut file| write(&mut file).and_then(|()| file.sync_all()));
        at(&draft, written)?;
        let folder = path.parent().expect("a file is in a folder");
        if !folder.exists() {
            at(folder, fs::create_dir_all(folder))?;
            sync_folder(&self.path)?;
        }
        at(path, fs::rename(&draft, path))?;
        sync_folder(folder)
    }

    fn checkpoint(&self, path: &Path) -> Result<Option<Checkpoint>> {
        read_if_any(path)?.as_deref().map(Checkpoint::from_json).transpose()
    }

    fn store(&self, checkpoint: &Checkpoint) -> Result<()> {
        let path = self.own_file(&checkpoint.pipeline, "json");
        self.publish(&checkpoint.pipeline, &path, |file| file.write_all(checkpoint.to_json().as_bytes()))
    }

    /// The stored checkpoint, if `next` is the one to follow it.
    fn predecessor(&self, next: &Checkpoint) -> Result<Checkpoint> {
        let stored = self.checkpoint(&self.own_file(&next.pipeline, "json"))?;
        stored
            .filter(|stored| stored.sequence + 1 == next.sequence)
            .ok_or_else(|| Error::stale_writer(&next.pipeline))
    }

    /// Removes every row from `first_height` on, and those of a backfill that `checkpoint` does not count.
    fn cut(&self, checkpoint: &Checkpoint, first_height: u64) -> Result<()> {
        for rows in Positioned::all(checkpoint) {
            let is_counted = |part: &Part| part.sequence <= Some(checkpoint.sequence);
            for part in self
                .parts(rows.table, rows.pipeline)?
                .into_iter()
                .filter(|part| part.last_height >= first_height || !is_counted(part))
            {
                if part.first_height < first_height && is_counted(&part) {
                    // The contents change first, so that no row is ever in two files.
                    self.publish(&checkpoint.pipeline, &part.path, |out| {
                        file::copy_below(&part.path, &rows, first_height, out)
                    })?;
                    at(
                        &part.path,
                        fs::rename(
                            &part.path,
                            self.part_path(&rows, part.first_height..=first_height - 1, part.sequence),
                        ),
                    )?;
                } else {
                    at(&part.path, fs::remove_file(&part.path))?;
                }
                sync_folder(&self.path.join(rows.table))?;
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Sink for Parquet {
    type Batch = Rows;

    async fn load(&mut self, pipeline: &str) -> Result<Option<Checkpoint>> {
        let pipeline = pipeline.to_owned();
        self.directory
            .run(move |directory| directory.checkpoint(&directory.own_file(&pipeline, "json")))
            .await
    }

    async fn claim(&mut self, first: &Checkpoint) -> Result<()> {
        let (first, tables) = (first.clone(), self.tables.clone());
        self.directory
            .run(move |directory| {
                directory.take_lock(&first.pipeline)?;
                // Pipelines that start together take turns, so that only one can take a table.
                let _turn = at(
                    &directory.path,
                    File::open(&directory.path).and_then(|folder| folder.lock().map(|()| folder)),
                )?;
                let is_checkpoint = |path: &PathBuf| {
                    path.file_name()
                        .and_then(|name| name.to_str())
                        .is_some_and(|name| name.starts_with(RESERVED_PREFIX) && name.ends_with(".json"))
                };
                let paths = entries(&directory.path)?.into_iter().filter(is_checkpoint);
                let checkpoints = paths
                    .filter_map(|path| directory.checkpoint(&path).transpose())
                    .collect::<Result<_>>()?;
                let ownership = Ownership { pipeline: &first.pipeline, checkpoints };
                let folders: Vec<_> =
                    tables.0.iter().map(|schema| directory.path.join(&schema.name)).collect();
                for (schema, folder) in tables.0.iter().zip(&folders) {
                    let found = Found { shape: Shape::default(), has_rows: !entries(folder)?.is_empty() };
                    ownership.check(&schema.name, folder.exists().then_some(&found), None)?;
                }
                folders.iter().try_for_each(|folder| at(folder, fs::create_dir_all(folder)))?;
                match ownership.stored() {
                    Some(stored) => directory.cut(stored, stored.cursor().next_height),
                    None => directory.store(&first),
                }
            })
            .await
    }

    async fn commit(&mut self, rows: Rows, checkpoint: &Checkpoint) -> Result<()> {
        let checkpoint = checkpoint.clone();
        self.directory
            .run(move |directory| {
                let first_height = directory.predecessor(&checkpoint)?.cursor().next_height;
                let chunks = rows.into_chunks(&checkpoint.pipeline);
                for rows in Positioned::all(&checkpoint) {
                    let chunks: Vec<_> =
                        chunks.iter().filter(|chunk| chunk.schema.name == rows.table).collect();
                    if let (Some(first), Some(last)) = (chunks.first(), chunks.last()) {
                        let path = match *first.heights().start()..=*last.heights().end() {
                            heights if *heights.start() < first_height => {
                                directory.part_path(&rows, heights, Some(checkpoint.sequence))
                            }
                            _ => directory.part_path(
                                &rows,
                                first_height..=checkpoint.cursor().next_height - 1,
                                None,
                            ),
                        };
                        directory.publish(&checkpoint.pipeline, &path, |out| file::write(&chunks, out))?;
                    }
                }
                directory.store(&checkpoint)
            })
            .await
    }

    async fn rollback(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let checkpoint = checkpoint.clone();
        self.directory
            .run(move |directory| {
                directory.predecessor(&checkpoint)?;
                directory.store(&checkpoint)?;
                directory.cut(&checkpoint, checkpoint.cursor().next_height)
            })
            .await
    }

    fn profile(&self) -> SinkProfile {
        let tables = self.tables.0.iter().map(|schema| schema.owned()).collect();
        let locator = format!(" --sink parquet:{}", self.path.display());
        SinkProfile { tables, finalized_only: true, gather: GATHER, locator, ..SinkProfile::default() }
    }
}

#[async_trait]
impl TableSink for Parquet {
    async fn tally(&mut self, stored: &Checkpoint, heights: RangeInclusive<u64>) -> Result<Tally> {
        let stored = stored.clone();
        self.directory
            .run(move |directory| {
                let mut sum = Tally::default();
                for rows in Positioned::all(&stored) {
                    for part in directory
                        .parts(rows.table, rows.pipeline)?
                        .into_iter()
                        .filter(|part| part.overlaps(&heights))
                    {
                        sum = sum.plus(rows.tally(at(&part.path, file::tally(&part.path, &rows, &heights))?));
                    }
                }
                Ok(sum)
            })
            .await
    }

    async fn remove(&mut self, stored: &Checkpoint, kept: Option<&Checkpoint>) -> Result<()> {
        if kept.is_some() && stored.trail.tally().rejects > 0 {
            return Err(Error::NeedsReset(
                "in Parquet, one table's rejects cannot be told from the others'".into(),
            ));
        }
        let (stored, kept) = (stored.clone(), kept.cloned());
        self.directory
            .run(move |directory| {
                directory.take_lock(&stored.pipeline)?;
                // The checkpoint goes first, so that a removal which is cut short leaves a pipeline that can run.
                directory.store(kept.as_ref().unwrap_or(&stored.emptied()))?;
                let mut gone = stored.clone();
                gone.question
                    .tables
                    .retain(|table| kept.as_ref().is_none_or(|kept| !kept.question.tables.contains(table)));
                directory.cut(&gone, 0)?;
                for table in &gone.question.tables {
                    // A folder that holds other files stays.
                    let _ = fs::remove_dir(directory.path.join(&table.name));
                }
                let path = directory.own_file(&stored.pipeline, "json");
                if kept.is_some() { Ok(()) } else { at(&path, fs::remove_file(&path)) }
            })
            .await
    }
}

#[async_trait]
impl Recall for Parquet {
    async fn scan(&mut self, schema: &Arc<Schema>, heights: RangeInclusive<u64>) -> Result<Chunk> {
        let schema = schema.clone();
        self.directory
            .run(move |directory| {
                let mut held = TextRows::new(schema.clone());
                for part in directory.parts(&schema.name, None)? {
                    if part.overlaps(&heights) {
                        at(&part.path, file::read(&part.path, &schema, &heights, &mut held))?;
                    }
                }
                Ok(held.finish())
            })
            .await
    }

    async fn keep(&mut self, digest: &str, text: &str) -> Result<()> {
        let (digest, text) = (digest.to_owned(), text.to_owned());
        let write = move |file: &mut File| file.write_all(text.as_bytes());
        self.directory
            .run(move |directory| directory.publish(&digest, &directory.own_file(&digest, "list"), write))
            .await
    }

    async fn kept(&mut self, digest: &str) -> Result<Option<String>> {
        let digest = digest.to_owned();
        self.directory.run(move |directory| read_if_any(&directory.own_file(&digest, "list"))).await
    }
}
