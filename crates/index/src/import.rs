//! A file of recorded blocks as a source, so that importing is the one loop again.
//!
//! The file is read twice. The first reading checks every line and picks the canonical branch, before
//! anything is stored. The second delivers that branch.

use counterfoil_core::{
    Batch, BlockHash, BlockRef, Error, Head, Network, Page, Reader, Result, Source, Span, Standing,
    async_trait,
    local::Worker,
    records::{Header, Records},
};
use std::{
    collections::{BTreeMap, HashMap},
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::{Path, PathBuf},
    sync::Arc,
};

/// No line of a recording is longer than this.
const MOST_LINE_BYTES: u64 = 512 << 20;
const PAGE_BYTES: usize = 4 << 20;

/// One line of a recording: a header with its parent's hash, and the block with its records if they were
/// recorded.
pub type RecordedBlock = (Header, Option<Records>);

type Parse = dyn Fn(&[u8]) -> Result<Option<RecordedBlock>, String> + Send + Sync;

/// A recording, gzipped or plain, that has been checked.
#[derive(Clone)]
pub struct Import {
    path: PathBuf,
    kind: &'static str,
    parse: Arc<Parse>,
    /// The canonical branch, ascending, with the number of each block's line.
    branch: Arc<[(Header, u64)]>,
    finality_depth: u64,
}

/// The lines of a file, gzipped or plain.
pub struct Lines {
    path: PathBuf,
    file: Box<dyn BufRead + Send>,
    line: Vec<u8>,
    number: u64,
}

impl Lines {
    /// Opens the file at `path`.
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            let mut file = BufReader::with_capacity(1 << 20, File::open(path)?);
            io::Result::Ok(match file.fill_buf()?.starts_with(&[0x1f, 0x8b]) {
                true => {
                    Box::new(BufReader::with_capacity(1 << 20, flate2::bufread::MultiGzDecoder::new(file)))
                        as Box<dyn BufRead + Send>
                }
                false => Box::new(file),
            })
        };
        let file =
            open().map_err(|error| Error::Refused(format!("cannot read {}: {error}", path.display())))?;
        Ok(Self { path: path.to_owned(), file, line: Vec::new(), number: 0 })
    }

    /// The next line that `parse` makes something of; `None` at the end. An error names its line.
    pub fn next_parsed<T>(
        &mut self,
        parse: impl Fn(&[u8]) -> Result<Option<T>, String>,
    ) -> Result<Option<T>> {
        loop {
            self.line.clear();
            self.number += 1;
            match self
                .file
                .by_ref()
                .take(MOST_LINE_BYTES)
                .read_until(b'\n', &mut self.line)
                .map_err(|error| self.mistake(error))? as u64
            {
                0 => return Ok(None),
                MOST_LINE_BYTES => {
                    return Err(self.mistake(format!("it is longer than {} MiB", MOST_LINE_BYTES >> 20)));
                }
                _ => {}
            }
            let line = self.line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.line).trim_ascii();
            if !line.is_empty()
                && let Some(parsed) = parse(line).map_err(|cause| self.mistake(cause))?
            {
                return Ok(Some(parsed));
            }
        }
    }

    fn mistake(&self, cause: impl std::fmt::Display) -> Error {
        Error::Refused(format!("{}, line {}: {cause}", self.path.display(), self.number))
    }
}

impl Import {
    /// Checks the file at `path`, whose lines `parse` reads as blocks of a chain of `kind`, or passes over.
    ///
    /// The canonical branch ends at the highest block, or the later of two. Blocks more than
    /// `finality_depth` below that are taken to be final.
    pub fn check(
        path: &Path,
        kind: &'static str,
        finality_depth: u64,
        parse: impl Fn(&[u8]) -> Result<Option<RecordedBlock>, String> + Send + Sync + 'static,
    ) -> Result<Self> {
        let refuse =
            |cause: String| Err(Error::Refused(format!("{} {cause}. Nothing was imported", path.display())));
        // Each block by its hash, with its line if its records are there.
        let (mut lines, mut seen) = (Lines::open(path)?, HashMap::<BlockHash, (Header, Option<u64>)>::new());
        let (mut tip, mut lowest_height) = (None::<Header>, u64::MAX);
        while let Some((header, records)) = lines.next_parsed(&parse)? {
            let line = &mut seen.entry(header.hash).or_insert((header, None)).1;
            *line = line.or(records.map(|_| lines.number));
            tip = tip.filter(|tip| tip.height > header.height).or(Some(header));
            lowest_height = lowest_height.min(header.height);
        }
        let Some(tip) = tip else { return refuse("holds no block".into()) };
        let (mut branch, mut hash) = (Vec::new(), Some(tip.hash));
        for height in (lowest_height..=tip.height).rev() {
            match hash.and_then(|hash| seen.get(&hash)).filter(|(header, _)| header.height == height) {
                Some(&(header, Some(line))) => {
                    branch.push((header, line));
                    hash = header.parent_hash;
                }
                Some(_) => return refuse(format!("has no events recorded for block {height}")),
                None => {
                    return refuse(format!(
                        "has a gap: it lacks block {height}, the parent of its block {}",
                        height + 1
                    ));
                }
            }
        }
        branch.reverse();
        Ok(Self {
            path: path.to_owned(),
            kind,
            parse: Arc::new(parse),
            branch: branch.into(),
            finality_depth,
        })
    }

    /// The first block of the canonical branch.
    pub fn first(&self) -> Header {
        self.branch[0].0
    }

    /// Its last block.
    pub fn last(&self) -> Header {
        self.branch[self.branch.len() - 1].0
    }

    fn entry(&self, height: u64) -> Option<&(Header, u64)> {
        self.branch.get(height.checked_sub(self.first().height)? as usize)
    }

    /// Whether `block` is on the canonical branch, or is the parent of its first.
    pub fn standing_of(&self, block: BlockRef) -> Standing {
        let by_child = || self.entry(block.height + 1).and_then(|(child, _)| child.parent_hash);
        match self.entry(block.height).map(|(header, _)| header.hash).or_else(by_child) {
            None if block.height < self.first().height => Standing::Unknown,
            hash => Standing::of(block, hash),
        }
    }

    fn head_of_file(&self) -> Head {
        let finalized =
            self.last().height.checked_sub(self.finality_depth).and_then(|height| self.entry(height));
        Head { tip_height: self.last().height, finalized: finalized.map(|(header, _)| header.id()) }
    }
}

#[async_trait]
impl Source for Import {
    type Batch = Records;

    fn selections(&self) -> BTreeMap<String, String> {
        BTreeMap::new()
    }

    fn walks(&self) -> bool {
        true
    }

    async fn network(&self) -> Result<Network> {
        Ok(Network {
            id: self.kind.into(),
            genesis: self.entry(0).map(|(header, _)| header.hash),
            ..Network::default()
        })
    }

    async fn head(&self) -> Result<Head> {
        Ok(self.head_of_file())
    }

    async fn standing(&self, block: BlockRef) -> Result<Standing> {
        Ok(self.standing_of(block))
    }

    fn read(&self, span: Span) -> Box<dyn Reader<Batch = Records>> {
        Box::new(ImportReader(Worker::new(Replay {
            import: self.clone(),
            span,
            lines: None,
            early: HashMap::new(),
        })))
    }
}

struct ImportReader(Worker<Replay>);

struct Replay {
    import: Import,
    span: Span,
    lines: Option<Lines>,
    /// Canonical blocks that were recorded before their turn, by height.
    early: HashMap<u64, Records>,
}

#[async_trait]
impl Reader for ImportReader {
    type Batch = Records;

    async fn next(&mut self) -> Result<Page<Records>> {
        self.0.run(Replay::page).await
    }
}

impl Replay {
    fn page(&mut self) -> Result<Page<Records>> {
        let (first_height, path) = (self.span.after.next_height, self.import.path.display().to_string());
        if first_height < self.import.first().height {
            return Err(Error::Refused(format!(
                "{path} begins at block {}, so it cannot give block {first_height}",
                self.import.first().height
            )));
        }
        if self
            .span
            .after
            .anchor()
            .is_some_and(|anchor| self.import.standing_of(anchor) != Standing::Canonical)
        {
            return Err(Error::Unanchored);
        }
        let mut page = Page::<Records>::empty(self.import.head_of_file());
        for height in first_height..self.span.limit_exclusive(&page.head) {
            let (header, line) = *self.import.entry(height).expect("the height is within the branch");
            let lines = match &mut self.lines {
                Some(lines) => lines,
                None => self.lines.insert(Lines::open(&self.import.path)?),
            };
            while lines.number < line
                && let Some((header, records)) = lines.next_parsed(&*self.import.parse)?
            {
                let is_wanted = header.height >= height
                    && self.import.entry(header.height) == Some(&(header, lines.number));
                self.early.extend(records.filter(|_| is_wanted).map(|records| (header.height, records)));
            }
            page.batch.append(
                self.early
                    .remove(&height)
                    .ok_or_else(|| Error::Refused(format!("{path} changed while it was being imported")))?,
            );
            page.blocks.push(header.id());
            if page.batch.size_bytes() >= PAGE_BYTES {
                break;
            }
        }
        self.span.pass(&page);
        Ok(page)
    }
}
