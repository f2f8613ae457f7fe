//! An index as the source of consumers in the same process.

use crate::{Index, Prepared, Snapshot};
use counterfoil_core::{
    BlockRef, Error, Head, Network, Page, Position, Reader, Result, Searchable, Source, Span, Standing,
    async_trait, records::Records,
};
use parking_lot::Mutex;
use std::{
    collections::BTreeMap,
    sync::{Arc, LazyLock},
    time::Duration,
};
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout, timeout_at},
};

/// How long a local reader waits for a block before it reports that nothing is new.
const LOCAL_WAIT: Duration = Duration::from_millis(500);

const LONGEST_WAIT_FOR_TURN: Duration = Duration::from_secs(3);

/// Long reads under way at once. More would only share the same cores, and hold more memory.
static LONG_READS: LazyLock<Arc<Semaphore>> = LazyLock::new(|| {
    Arc::new(Semaphore::new(2 * std::thread::available_parallelism().map_or(1, usize::from)))
});

/// What a reader that has caught up waits for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Awaited {
    /// A record that its filter matches.
    Match,
    /// Any new block.
    Block,
    /// Any new block, or another head than this.
    BlockOrOtherHead(Option<Head>),
}

impl Snapshot {
    /// Runs `read`, which begins at `from`: at once if it is sure to be short, or else on another thread.
    pub async fn reading<T: Send + 'static>(
        self: Arc<Self>,
        prepared: Arc<Prepared>,
        from: Position,
        read: impl FnOnce(&Self, &Prepared) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        if self.is_quick(&prepared, from) {
            return read(&self, &prepared);
        }
        self.reading_at_length(move |snapshot| read(snapshot, &prepared)).await
    }

    /// Runs `read` off the runtime's threads, in turn with other long reads.
    pub async fn reading_at_length<T: Send + 'static>(
        self: Arc<Self>,
        read: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn = timeout(LONGEST_WAIT_FOR_TURN, LONG_READS.clone().acquire_owned()).await;
        let turn = turn
            .map_err(|_| Error::Unavailable("the index has more reads than it can do. Try again".into()))?;
        let outcome = counterfoil_core::local::blocking(move || (read(&self), turn).0).await;
        outcome
            .unwrap_or_else(|error| Err(Error::Unavailable(format!("a read of the index failed: {error}"))))
    }
}

impl Index {
    /// The page after the span's cursor. If that is not what it `awaits`, this waits up to `wait` for a page that is.
    /// A fork ends the wait at once.
    pub async fn next_page(
        &self,
        prepared: &Arc<Prepared>,
        span: Span,
        rewinds: Option<usize>,
        wait: Duration,
        awaits: Awaited,
    ) -> Result<Page<Records>> {
        let (deadline, mut changes) = (Instant::now() + wait, self.changes());
        loop {
            // A match may become final with no new block that has one.
            let is_choosy = awaits == Awaited::Match && !span.finalized_only && !wait.is_zero();
            let bell = is_choosy.then(|| self.0.bells.listen(&prepared.plan)).flatten();
            let (from, snapshot) = (Position::start_of(span.after.next_height), self.snapshot()?);
            // The reader's hashes may all still hold, and yet not its rows.
            if rewinds.is_some_and(|known| known != snapshot.network.rewinds.len()) {
                return Err(Error::Unanchored);
            }
            let page = snapshot
                .reading(prepared.clone(), from, move |snapshot, prepared| snapshot.page(prepared, span))
                .await?;
            let has_come = match awaits {
                // A page that stops short of the head is news even with no match: there is more to ask for.
                Awaited::Match => page.batch.record_count() > 0 || span.reaches_past(&page),
                Awaited::Block => page.end().is_some(),
                Awaited::BlockOrOtherHead(known) => page.end().is_some() || Some(page.head) != known,
            };
            if has_come || Instant::now() >= deadline {
                return Ok(page);
            }
            // However the wait ends, the page is read again.
            let _ = match bell {
                Some(bell) => timeout_at(deadline, bell).await.map(drop),
                None => timeout_at(deadline, changes.changed()).await.map(drop),
            };
        }
    }
}

impl Searchable for Index {
    fn select(
        &self,
        kind: &'static str,
        filter: String,
        description: String,
    ) -> Arc<dyn Source<Batch = Records>> {
        Arc::new(Local {
            index: self.clone(),
            kind,
            filter: filter.into(),
            description,
            rewinds: Arc::default(),
        })
    }
}

#[derive(Clone)]
struct Local {
    index: Index,
    kind: &'static str,
    filter: Arc<str>,
    description: String,
    /// How many rewinds its consumer has been told of.
    rewinds: Arc<Mutex<Option<usize>>>,
}

#[async_trait]
impl Source for Local {
    type Batch = Records;

    fn selections(&self) -> BTreeMap<String, String> {
        [("records".to_owned(), self.description.clone())].into()
    }

    fn walks(&self) -> bool {
        false
    }

    async fn network(&self) -> Result<Network> {
        Network::expect_kind(self.kind, self.index.kind())?;
        // A filter that the index cannot answer is refused before the consumer has stored anything.
        self.index.prepare(&self.filter)?;
        let _ = timeout(LOCAL_WAIT * 4, self.index.changes().wait_for(Option::is_some)).await;
        let network = self.index.snapshot()?.network.clone();
        *self.rewinds.lock() = Some(network.rewinds.len());
        Ok(network)
    }

    async fn first_height(&self) -> Result<u64> {
        self.network().await.and(self.index.snapshot()).map(|snapshot| snapshot.heights.start)
    }

    async fn head(&self) -> Result<Head> {
        Ok(self.index.snapshot()?.head)
    }

    async fn standing(&self, block: BlockRef) -> Result<Standing> {
        self.index.snapshot()?.standing(block)
    }

    fn read(&self, span: Span) -> Box<dyn Reader<Batch = Records>> {
        Box::new(LocalReader { source: self.clone(), prepared: None, span, told_of: None })
    }
}

struct LocalReader {
    source: Local,
    prepared: Option<Arc<Prepared>>,
    span: Span,
    /// The head in the last page.
    told_of: Option<Head>,
}

#[async_trait]
impl Reader for LocalReader {
    type Batch = Records;

    async fn next(&mut self) -> Result<Page<Records>> {
        let Local { index, filter, .. } = &self.source;
        let prepared = self.prepared.take().map_or_else(|| index.prepare(filter), Ok)?;
        let (awaits, rewinds) = (Awaited::BlockOrOtherHead(self.told_of), *self.source.rewinds.lock());
        let page =
            index.next_page(self.prepared.insert(prepared), self.span, rewinds, LOCAL_WAIT, awaits).await?;
        self.span.pass(&page);
        self.told_of = Some(page.head);
        Ok(page)
    }
}
