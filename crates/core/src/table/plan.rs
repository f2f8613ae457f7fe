//! A pipeline of tables that may grow: by a table, by a contract, or by an earlier start.

use super::{ChainTables, Chunk, Coverage, Derived, Reach, RecordSource, Rows, Schema, Sieve, hash};
use crate::{
    Checkpoint, Error, Gather, Hook, Inquiry, Pipeline, Question, Result, Sink, Source, Start, TableIndex,
};
use async_trait::async_trait;
use std::{collections::BTreeMap, ops::RangeInclusive, sync::Arc, time::Duration};

/// A commit writes each key of a sum once, so in a backfill larger ones are less work.
const DERIVED_GATHER: Gather =
    Gather { bytes: 96 << 20, linger: Duration::from_millis(100), ahead_bytes: 96 << 20 };

/// A sink that can give back what it holds.
#[async_trait]
pub trait Recall: Sink<Batch = Rows> {
    /// The rows at `heights`, in any order, of the table and the columns that `schema` names.
    async fn scan(&mut self, schema: &Arc<Schema>, heights: RangeInclusive<u64>) -> Result<Chunk>;

    /// Keeps `text` for good, under a `digest` of it. Only a writer calls this.
    async fn keep(&mut self, digest: &str, text: &str) -> Result<()>;

    /// The text that was kept under `digest`.
    async fn kept(&mut self, digest: &str) -> Result<Option<String>>;
}

#[async_trait]
impl<K: Recall + ?Sized> Recall for Box<K> {
    async fn scan(&mut self, schema: &Arc<Schema>, heights: RangeInclusive<u64>) -> Result<Chunk> {
        (**self).scan(schema, heights).await
    }

    async fn keep(&mut self, digest: &str, text: &str) -> Result<()> {
        (**self).keep(digest, text).await
    }

    async fn kept(&mut self, digest: &str) -> Result<Option<String>> {
        (**self).kept(digest).await
    }
}

/// All that a pipeline of tables is to keep in its sink.
#[derive(Clone)]
pub struct TablePlan {
    /// The tables of events, and their chain.
    pub tables: Arc<dyn ChainTables>,
    /// Where each of them begins, by name. One that is not here begins at block 0.
    pub starts: BTreeMap<String, Start>,
    /// The tables that follow from them.
    pub derived: Vec<Derived>,
    /// The indexes on either kind.
    pub indexes: Vec<TableIndex>,
    /// Each receiver of webhooks: its table and its URL.
    pub hooks: Vec<(String, String)>,
    /// What knows the chain's true tip and its times, where the tables read an index that may lag.
    pub origin: Option<RecordSource>,
}

impl TablePlan {
    /// A plan of `tables` alone, each from block 0.
    pub fn new(tables: impl ChainTables) -> Self {
        let (starts, derived, indexes, hooks) = Default::default();
        Self { tables: Arc::new(tables), starts, derived, indexes, hooks, origin: None }
    }

    /// The columns of each table of events.
    pub fn schemas(&self) -> Vec<Arc<Schema>> {
        self.tables.outlines().into_iter().map(|outline| outline.schema).collect()
    }

    /// The pipeline that fills `sink`, which must have been made for [`schemas`](Self::schemas).
    pub fn pipeline<K: Recall>(self, name: &str, sink: K) -> Pipeline<Sieve, K> {
        let mut pipeline = Pipeline::new(name, self.chain(), sink);
        // A sink that lingers has chosen its own size.
        if !self.derived.is_empty() && pipeline.options.gather.linger.is_zero() {
            pipeline.options.gather = DERIVED_GATHER;
        }
        pipeline.inquiry(self)
    }

    fn chain(&self) -> Sieve {
        Sieve::new(self.tables.clone(), &Coverage::default(), &[])
    }

    /// The question that the plan asks after `stored`, whether or not that can grow into it.
    pub async fn asked(&self, stored: Option<&Question>) -> Result<Question> {
        let (before, chain) = (stored.cloned().unwrap_or_default(), self.chain());
        let mut asked = Question { start_times: before.start_times, ..Question::default() };
        let mut tip_height = None;
        for outline in self.tables.outlines() {
            let name = &outline.schema.name;
            let start = self.starts.get(name).copied().unwrap_or(Start::Height(0));
            let known = before.coverage.0.get(name).map(|reach| reach.start_height);
            // Tables that begin at the tip together begin at the same one.
            let known = known.or(tip_height.filter(|_| start == Start::Latest));
            let start_height = match self.origin.as_ref().filter(|_| start != Start::First) {
                Some(origin) => start.resolve(&**origin, known, &mut asked.start_times).await?,
                None => start.resolve(&chain, known, &mut asked.start_times).await?,
            };
            tip_height = tip_height.or((start == Start::Latest && known.is_none()).then_some(start_height));
            asked.coverage.0.insert(name.clone(), Reach { start_height, contracts: outline.contracts });
            asked.selections.insert(name.clone(), outline.selection);
            asked.tables.push(outline.schema.owned());
        }
        let starts = asked.coverage.0.values().map(|reach| reach.start_height);
        asked.start_height = starts.chain(stored.map(|stored| stored.start_height)).min().unwrap_or(0);
        asked
            .selections
            .extend(self.derived.iter().map(|derived| (derived.name().into(), derived.to_string())));
        Ok(Question { derived: self.derived.clone(), indexes: self.indexes.clone(), ..asked })
    }

    /// What tells the receiver at `url` from others.
    pub fn receiver_digest(url: &str) -> String {
        format!("{:016x}", hash(url.as_bytes()))
    }

    /// Gives each receiver its queue. One whose URL has changed keeps the queue that it had.
    async fn hooks(&self, stored: Option<&Question>) -> Result<BTreeMap<String, Hook>> {
        let mut before = stored.map(|stored| stored.hooks.clone()).unwrap_or_default();
        let (mut hooks, mut moved) = (BTreeMap::new(), Vec::new());
        for (table, url) in &self.hooks {
            let digest = Self::receiver_digest(url);
            match before
                .extract_if(.., |_, hook| hook.table == *table && hook.receiver_digest == digest)
                .next()
            {
                Some((queue, hook)) => _ = hooks.insert(queue, hook),
                None => moved.push((table, digest)),
            }
        }
        for (table, receiver_digest) in moved {
            let inherited = before.extract_if(.., |_, hook| hook.table == *table).next();
            let (queue, first_height) = match inherited {
                Some((queue, hook)) => (queue, hook.first_height),
                None => {
                    let head = match &self.origin {
                        Some(origin) => origin.head().await?,
                        None => self.chain().head().await?,
                    };
                    let mut names =
                        std::iter::once(table.clone()).chain((2..).map(|number| format!("{table}.{number}")));
                    (
                        names.find(|name| !hooks.contains_key(name)).expect("the names never end"),
                        head.tip_height + 1,
                    )
                }
            };
            hooks.insert(queue, Hook { table: table.clone(), receiver_digest, first_height });
        }
        Ok(hooks)
    }

    /// `coverage`, which was read from a checkpoint, with its long lists whole again.
    pub async fn recall_lists(&self, sink: &mut impl Recall, coverage: &Coverage) -> Result<Coverage> {
        let reach = |outline: super::TableOutline| {
            (outline.schema.name.clone(), Reach { start_height: 0, contracts: outline.contracts })
        };
        let (mut whole, mut planned) =
            (coverage.clone(), Coverage(self.tables.outlines().into_iter().map(reach).collect()));
        for list in whole.lists().filter(|list| list.names.is_empty()) {
            let known = planned.lists().find(|planned| *planned == list).map(|planned| planned.names.clone());
            list.names = match known {
                Some(names) => names,
                None => {
                    let gone = || Error::NeedsReset("the stored list of a table's contracts is gone".into());
                    Arc::new(
                        sink.kept(&list.digest)
                            .await?
                            .ok_or_else(gone)?
                            .split(' ')
                            .map(str::to_owned)
                            .collect(),
                    )
                }
            };
        }
        Ok(whole)
    }

    /// The rows that `asked` covers and `held` does not, for a reader that begins at or below `height`.
    pub async fn sieve(
        &self,
        sink: &mut impl Recall,
        asked: &Coverage,
        held: &[(u64, Coverage)],
        height: u64,
    ) -> Result<Arc<dyn Source<Batch = Rows>>> {
        let sieve = Sieve::new(self.tables.clone(), &self.recall_lists(sink, asked).await?, held);
        for (place, schema) in sieve.memories().iter().enumerate().filter(|_| height > 0) {
            sieve.recall(place, &sink.scan(schema, 0..=height - 1).await?);
        }
        Ok(Arc::new(sieve))
    }
}

#[async_trait]
impl<K: Recall> Inquiry<K> for TablePlan {
    async fn question(&self, sink: &mut K, stored: Option<&Checkpoint>) -> Result<Question> {
        let stored = stored.map(|stored| &stored.question);
        let asked = self.asked(stored).await?;
        if let Some(stored) = stored {
            Question { coverage: self.recall_lists(sink, &stored.coverage).await?, ..stored.clone() }
                .expect(&asked)?;
        }
        Ok(Question { hooks: self.hooks(stored).await?, ..asked })
    }

    async fn adopt(&self, sink: &mut K, question: &Question) -> Result<()> {
        for list in question.coverage.clone().lists() {
            if let Some(text) = list.kept_text()
                && sink.kept(&list.digest).await?.is_none()
            {
                sink.keep(&list.digest, &text).await?;
            }
        }
        Ok(())
    }

    async fn source(&self, sink: &mut K, stored: &Checkpoint) -> Result<Arc<dyn Source<Batch = Rows>>> {
        let followed = stored.backfills.last().map_or(&stored.question.coverage, |least| &least.held);
        self.sieve(sink, followed, &[], stored.cursor().next_height).await
    }

    async fn fit(&self, sink: &mut K, stored: &Checkpoint, mut batch: Rows) -> Result<Rows> {
        let has_rows =
            |table: &str| stored.backfills.iter().any(|backfill| backfill.held.0.contains_key(table));
        let emitter = self.tables.emitter_column();
        for chunk in &mut batch.chunks {
            if chunk.row_count() > 0 && has_rows(&chunk.schema.name) {
                let held = sink.scan(&chunk.schema.project([emitter]), chunk.heights()).await?;
                chunk.avoid_keys_of(&held, emitter);
            }
        }
        Ok(batch)
    }

    async fn owed(&self, sink: &mut K, stored: &Checkpoint) -> Result<Arc<dyn Source<Batch = Rows>>> {
        let mut held = Vec::new();
        for backfill in &stored.backfills {
            held.push((backfill.next_height, self.recall_lists(sink, &backfill.held).await?));
        }
        self.sieve(sink, &stored.question.coverage, &held, held.first().map_or(0, |(height, _)| *height))
            .await
    }
}
