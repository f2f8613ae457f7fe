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
mod shared;
#[cfg(feature = "tls")]
mod tls;

pub use destination::Destination;

use counterfoil_core::{
    Checkpoint, Error, Result, Sink, Tally, async_trait,
    table::{Fingerprint, Rows, Schema},
};
use std::{ops::RangeInclusive, sync::Arc};

/// The tables that a sink fills with decoded rows.
#[derive(Clone, Debug, Default)]
pub struct Tables(pub Vec<Arc<Schema>>);

/// A built-in sink, with what an operator needs besides. These go by the tables that the stored
/// checkpoint names, whatever the sink was made for.
#[async_trait]
pub trait TableSink: Sink<Batch = Rows> {
    /// Counts the stored events and rejects at or below `height`.
    async fn tally(&mut self, stored: &Checkpoint, height: u64) -> Result<Tally>;

    /// Those of a table's rows at `heights`, in any order.
    async fn fingerprints(
        &mut self,
        stored: &Checkpoint,
        schema: &Arc<Schema>,
        heights: RangeInclusive<u64>,
    ) -> Result<Vec<Fingerprint>>;

    /// Drops the pipeline's tables, its rejects and its checkpoint. Tables that a handler keeps are
    /// emptied instead. Refused beside a live writer.
    async fn reset(&mut self, stored: &Checkpoint) -> Result<()>;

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
        let mut trail = stored.trail.clone();
        trail.rewind(height, self.tally(&stored, height).await?);
        let rewound = stored.next(&trail);
        self.rollback(&rewound).await?;
        Ok(rewound)
    }
}
