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
    /// The page after the span's cursor. While `is_dull` holds for it, this waits up to `wait` for the index
    /// to change. A fork ends the wait at once.
    pub async fn next_page(
        &self,
        prepared: &Arc<Prepared>,
        span: Span,
        rewinds: Option<usize>,
        wait: Duration,
        is_dull: impl Fn(&Page<Records>) -> bool,
    ) -> Result<Page<Records>> {
        let (deadline, mut changes) = (Instant::now() + wait, self.changes());
        loop {
            let from = Position::start_of(span.after.next_height);
            let snapshot = self.snapshot()?;
            // The reader's hashes may all still hold, and yet not its rows.
            if rewinds.is_some_and(|known| known != snapshot.network.rewinds.len()) {
                return Err(Error::Unanchored);
            }
            let page = snapshot
                .reading(prepared.clone(), from, move |snapshot, prepared| snapshot.page(prepared, span))
                .await?;
            if wait.is_zero()
                || !is_dull(&page)
                || !matches!(timeout_at(deadline, changes.changed()).await, Ok(Ok(())))
            {
                return Ok(page);
            }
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
        let (told_of, rewinds) = (self.told_of, *self.source.rewinds.lock());
        let is_dull = move |page: &Page<Records>| page.end().is_none() && Some(page.head) == told_of;
        let page =
            index.next_page(self.prepared.insert(prepared), self.span, rewinds, LOCAL_WAIT, is_dull).await?;
        self.span.pass(&page);
        self.told_of = Some(page.head);
        Ok(page)
    }
}
