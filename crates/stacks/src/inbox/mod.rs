//! The inbox: where a node's pushes wait, durably, until the index holds them for good.
//!
//! A node never sends a block again once it has its 200, so side branches are kept too, until the index has
//! final blocks at their heights.

mod tree;

use crate::{KIND, Pushed};
use counterfoil_core::{
    Batch, BlockHash, BlockRef, Cursor, Error, Head, Network, Page, Reader, Result, Source, Span, Standing,
    async_trait, local::Worker, records::Records,
};
use parking_lot::Mutex;
use rusqlite::{Connection, ErrorCode};
use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};
use tokio::sync::watch;
use tree::{Node, Tree};

const FORMAT: u32 = 1;
const SCHEMA: &str = "CREATE TABLE blocks (arrival INTEGER PRIMARY KEY AUTOINCREMENT, height INTEGER NOT NULL, hash BLOB NOT NULL,
    parent_hash BLOB NOT NULL, burn_height INTEGER NOT NULL, records BLOB NOT NULL)";
const PAGE_BYTES: usize = 4 << 20;
const MOST_PAGE_BLOCKS: u64 = 4096;
/// This much room is kept for the next pushes.
const MOST_FREE_PAGES: u32 = 128;
const WAIT: Duration = Duration::from_millis(500);

/// A durable inbox of pushed blocks, and the source of the one index that it feeds. Clones share it.
#[derive(Clone)]
pub struct Inbox(Arc<Shared>);

struct Shared {
    path: PathBuf,
    finality_depth: Option<u64>,
    database: Worker<Connection>,
    /// Changed only within a call to `database`, after what it says is stored.
    tree: Mutex<Tree>,
    changes: watch::Sender<()>,
}

fn failure(path: &Path, error: &rusqlite::Error) -> Error {
    let text = format!("cannot use the inbox {}: {error}", path.display());
    match error.sqlite_error_code() {
        Some(
            ErrorCode::DatabaseBusy
            | ErrorCode::DiskFull
            | ErrorCode::SystemIoFailure
            | ErrorCode::OutOfMemory,
        ) => Error::Unavailable(text),
        _ => Error::Damaged(format!("{text}. Check its permissions, or restore it from a backup")),
    }
}

/// Shrinks the file after a backlog or an import.
fn give_back_room(connection: &Connection) -> rusqlite::Result<()> {
    let free_pages: u32 = connection.pragma_query_value(None, "freelist_count", |row| row.get(0))?;
    // It frees one page for each row that is read of it.
    if free_pages > MOST_FREE_PAGES {
        connection.pragma_query(None, "incremental_vacuum", |_| Ok(()))
    } else {
        Ok(())
    }
}

impl Inbox {
    /// Opens or creates the inbox in the file at `path`. The caller holds the lock of the index that it feeds.
    ///
    /// A block is final six Bitcoin blocks after its own, or else `finality_depth` Stacks blocks.
    pub fn open(path: &Path, finality_depth: Option<u64>) -> Result<Self> {
        let failed = |error| failure(path, &error);
        let connection = Connection::open(path).map_err(failed)?;
        match connection.query_row("PRAGMA user_version", [], |row| row.get(0)).map_err(failed)? {
            0 => {
                let settings =
                    "PRAGMA page_size = 16384; PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL";
                connection
                    .execute_batch(&format!(
                        "{settings}; BEGIN; {SCHEMA}; PRAGMA user_version = {FORMAT}; COMMIT"
                    ))
                    .map_err(failed)?;
            }
            FORMAT => {}
            later => {
                return Err(Error::Refused(format!(
                    "the inbox {} has format {later}, and this release reads up to {FORMAT}. Upgrade Counterfoil",
                    path.display()
                )));
            }
        }
        let node = |row: &rusqlite::Row<'_>| {
            let (arrival, height, hash, parent_hash, burn_height): (_, i64, _, _, i64) = row.try_into()?;
            let id = BlockRef { height: height as u64, hash: BlockHash(hash) };
            Ok(Node {
                row: arrival,
                id,
                parent_hash: BlockHash(parent_hash),
                burn_height: burn_height as u64,
            })
        };
        let nodes = || {
            connection.execute_batch(
                "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA journal_size_limit = 33554432",
            )?;
            let mut query =
                connection.prepare("SELECT arrival, height, hash, parent_hash, burn_height FROM blocks")?;
            query.query_map([], node)?.collect::<rusqlite::Result<_>>()
        };
        let tree = Mutex::new(Tree::new(None, nodes().map_err(failed)?));
        Ok(Self(Arc::new(Shared {
            path: path.to_owned(),
            finality_depth,
            database: Worker::new(connection),
            tree,
            changes: watch::Sender::new(()),
        })))
    }

    async fn with_database<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Connection, &Shared) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let shared = self.0.clone();
        self.0
            .database
            .run(move |connection| work(connection, &shared).map_err(|error| failure(&shared.path, &error)))
            .await
    }

    /// Stores `blocks`, and returns how many were new. Once it has returned, they would survive a power cut.
    pub async fn push(&self, blocks: Vec<Pushed>) -> Result<usize> {
        self.with_database(move |connection, shared| {
            let (tx, mut added) = (connection.transaction()?, BTreeMap::<[u8; 32], Node>::new());
            for Pushed { header, burn_block_height, transactions, records, .. } in &blocks {
                let tree = shared.tree.lock();
                let is_known = added.contains_key(&header.hash.0) || tree.get(&header.hash).is_some();
                let is_before_start = tree
                    .floor()
                    .is_some_and(|floor| floor.parent_hash.is_none() && header.height < floor.next_height);
                drop(tree);
                // At each restart a node announces its genesis block again, empty. That is no place to begin.
                if is_before_start || is_known || (header.height, *transactions) == (0, 0) {
                    continue;
                }
                let parent_hash = header.parent_hash.unwrap_or_default();
                let values = (
                    header.height as i64,
                    header.hash.0,
                    parent_hash.0,
                    *burn_block_height as i64,
                    records.as_bytes(),
                );
                let row =
                    tx.prepare_cached("INSERT INTO blocks VALUES (NULL, ?, ?, ?, ?, ?)")?.insert(values)?;
                added.insert(
                    header.hash.0,
                    Node { row, id: header.id(), parent_hash, burn_height: *burn_block_height },
                );
            }
            tx.commit()?;
            let (mut added, mut tree) = (Vec::from_iter(added.into_values()), shared.tree.lock());
            added.sort_by_key(|node| node.row);
            added.iter().for_each(|node| tree.insert(*node));
            shared.changes.send_replace(());
            Ok(added.len())
        })
        .await
    }

    /// The winning branch's newest block, if it has one. `None` until the index's pipeline has started.
    pub fn tip(&self) -> Option<Option<BlockRef>> {
        let tree = self.0.tree.lock();
        tree.floor().map(|_| tree.at(tree.end_height().wrapping_sub(1)).map(|node| node.id))
    }

    /// The page after the span's cursor, on the winning branch.
    async fn page(&self, span: Span) -> Result<Page<Records>> {
        let read = self.with_database(move |connection, shared| {
            let tree = shared.tree.lock();
            if let Some(rival) = tree.overtaking_rival() {
                let orphaned_height = rival.id.height.min(tree.floor().and_then(Cursor::height).unwrap_or(0));
                return Ok(Err(Error::ForkBelowFinality {
                    orphaned_height,
                    safe_height: orphaned_height.checked_sub(1),
                }));
            }
            if span.after.anchor().is_some_and(|anchor| tree.standing(anchor) != Standing::Canonical) {
                return Ok(Err(Error::Unanchored));
            }
            let (mut page, first_height) =
                (Page::<Records>::empty(tree.head(shared.finality_depth)), span.after.next_height);
            let heights = first_height..span.limit_exclusive(&page.head).min(first_height + MOST_PAGE_BLOCKS);
            let nodes: Vec<_> = heights.map_while(|height| tree.at(height).copied()).collect();
            drop(tree);
            let mut query = connection.prepare_cached("SELECT records FROM blocks WHERE arrival = ?")?;
            for node in nodes {
                let Some(records) = Records::from_bytes(query.query_row([node.row], |row| row.get(0))?)
                else {
                    return Ok(Err(Error::Damaged(format!(
                        "block {} in the inbox {} is damaged. Restore it from a backup",
                        node.id.height,
                        shared.path.display()
                    ))));
                };
                page.batch.append(records);
                page.blocks.push(node.id);
                if page.batch.size_bytes() >= PAGE_BYTES {
                    break;
                }
            }
            Ok(Ok(page))
        });
        read.await?
    }
}

#[async_trait]
impl Source for Inbox {
    type Batch = Records;

    fn selections(&self) -> BTreeMap<String, String> {
        BTreeMap::new()
    }

    fn walks(&self) -> bool {
        false
    }

    async fn network(&self) -> Result<Network> {
        Ok(Network { id: KIND.into(), ..Network::default() })
    }

    async fn first_height(&self) -> Result<u64> {
        let first = self.0.tree.lock().nodes().min_by_key(|node| node.row);
        Ok(first.ok_or_else(|| Error::Behind("no block has been pushed or imported yet".into()))?.id.height)
    }

    async fn head(&self) -> Result<Head> {
        Ok(self.0.tree.lock().head(self.0.finality_depth))
    }

    async fn standing(&self, block: BlockRef) -> Result<Standing> {
        Ok(self.0.tree.lock().standing(block))
    }

    fn concern(&self) -> Option<String> {
        let tree = self.0.tree.lock();
        let (gap, next_height) = (tree.gap()?, tree.end_height());
        Some(format!(
            "there is a gap: block {} is kept, but its parent {} has not come, and block {next_height} is needed next. \
             If the node has already sent it, import an archive that has it",
            gap.id.height, gap.parent_hash
        ))
    }

    async fn release(&self, floor: Cursor) -> Result<()> {
        if self.0.tree.lock().floor() == Some(floor) {
            return Ok(());
        }
        self.with_database(move |connection, shared| {
            // Nothing is removed at a start: a rival branch that has won must outlive the rewind that it calls for.
            let (nodes, is_first) = {
                let tree = shared.tree.lock();
                (Vec::from_iter(tree.nodes()), tree.floor().is_none())
            };
            let (settled, kept): (Vec<_>, Vec<_>) =
                nodes.into_iter().partition(|node| !is_first && node.id.height < floor.next_height);
            // Losing this in a power cut only keeps the blocks a while longer.
            connection.execute_batch("PRAGMA synchronous = NORMAL")?;
            let removed = connection.transaction().and_then(|tx| {
                settled.iter().try_for_each(|node| {
                    tx.prepare_cached("DELETE FROM blocks WHERE arrival = ?")?.execute([node.row]).map(drop)
                })?;
                give_back_room(&tx)?;
                tx.commit()
            });
            connection.execute_batch("PRAGMA synchronous = FULL").and(removed)?;
            *shared.tree.lock() = Tree::new(Some(floor), kept);
            Ok(())
        })
        .await
    }

    fn read(&self, span: Span) -> Box<dyn Reader<Batch = Records>> {
        Box::new(InboxReader {
            inbox: self.clone(),
            span,
            changes: self.0.changes.subscribe(),
            is_caught_up: false,
        })
    }
}

struct InboxReader {
    inbox: Inbox,
    span: Span,
    changes: watch::Receiver<()>,
    is_caught_up: bool,
}

#[async_trait]
impl Reader for InboxReader {
    type Batch = Records;

    async fn next(&mut self) -> Result<Page<Records>> {
        if self.is_caught_up {
            let _changed_or_not = tokio::time::timeout(WAIT, self.changes.changed()).await;
        }
        self.changes.mark_unchanged();
        let page = self.inbox.page(self.span).await?;
        self.span.pass(&page);
        self.is_caught_up =
            page.end().is_none() || self.span.after.next_height >= self.span.limit_exclusive(&page.head);
        Ok(page)
    }
}
