//! Counterfoil's destinations, one module and cargo feature each. They know tables, not chains.

#[cfg(feature = "clickhouse")]
pub mod clickhouse;
#[cfg(feature = "parquet")]
pub mod parquet;
#[cfg(feature = "postgres")]
pub mod postgres;
#[cfg(feature = "sqlite")]
pub mod sqlite;

mod destination;
// Each sink uses its own part of these.
#[allow(dead_code)]
mod outbox;
#[allow(dead_code)]
mod pool;
#[allow(dead_code)]
mod shared;
#[allow(dead_code)]
mod sql;
#[cfg(feature = "tls")]
mod tls;
#[allow(dead_code)]
mod upkeep;

pub use destination::Destination;
pub use outbox::{Errand, Message};

use counterfoil_core::{
    Checkpoint, Error, Result, Tally, async_trait,
    table::{Recall, Schema},
};
use std::{ops::RangeInclusive, sync::Arc};

/// The tables that a sink fills with decoded rows.
#[derive(Clone, Debug, Default)]
pub struct Tables(pub Vec<Arc<Schema>>);

/// A built-in sink, with what an operator needs besides. These go by the tables that the stored
/// checkpoint names, whatever the sink was made for.
#[async_trait]
pub trait TableSink: Recall {
    /// Counts the stored events and rejects at `heights`.
    async fn tally(&mut self, stored: &Checkpoint, heights: RangeInclusive<u64>) -> Result<Tally>;

    /// Drops all of `stored` that `kept`, which follows it, does not have, and stores that. With no `kept`, the
    /// checkpoint goes too, and tables that a handler keeps are emptied. Refused beside a live writer.
    async fn remove(&mut self, stored: &Checkpoint, kept: Option<&Checkpoint>) -> Result<()>;

    /// The next webhooks of one queue, with its length if that was counted.
    async fn outbox(&mut self, _errand: Errand) -> Result<(Vec<Message>, Option<u64>)> {
        Err(Error::Refused("this sink has no transactions, and so no outbox".into()))
    }

    /// Drops the pipeline's tables, its rejects and its checkpoint.
    async fn reset(&mut self, stored: &Checkpoint) -> Result<()> {
        self.remove(stored, None).await
    }

    /// Drops `tables`, which must include all that are made from them, and leaves the pipeline's others.
    async fn drop_tables(&mut self, stored: &Checkpoint, tables: &[String]) -> Result<()> {
        self.claim(stored).await?;
        let stored =
            self.load(&stored.pipeline).await?.ok_or_else(|| Error::stale_writer(&stored.pipeline))?;
        let mut kept = stored.next_whole(&stored.trail);
        kept.question = stored.question.without(tables);
        kept.backfills
            .iter_mut()
            .for_each(|backfill| backfill.held.0.retain(|name, _| !tables.contains(name)));
        let mut places = [stored.trail.floor(), stored.cursor()].map(|cursor| (cursor, Tally::default()));
        for (cursor, tally) in &mut places {
            if let Some(height) = cursor.height() {
                *tally = self.tally(&kept, 0..=height).await?;
            }
        }
        kept.trail = stored.trail.through(&places);
        self.remove(&stored, Some(&kept).filter(|kept| !kept.question.tables.is_empty())).await
    }

    /// Undoes every block above `height`, final or not, and returns the new checkpoint. Refused beside a
    /// live writer.
    async fn rewind(&mut self, stored: &Checkpoint, height: u64) -> Result<Checkpoint> {
        let pipeline = &stored.pipeline;
        let tables = &stored.question.tables;
        if tables.is_empty() || tables.iter().any(|table| table.position_columns.is_none()) {
            return Err(Error::NeedsReset("what a handler wrote cannot be rewound".into()));
        }
        self.claim(stored).await?;
        let stored = self.load(pipeline).await?.ok_or_else(|| Error::stale_writer(pipeline))?;
        let (mut trail, (mark, before)) = (stored.trail.clone(), stored.trail.place_at(height));
        trail.rewind(height, before.plus(self.tally(&stored, mark.next_height..=height).await?));
        let rewound = stored.next(&trail);
        self.rollback(&rewound).await?;
        Ok(rewound)
    }
}
