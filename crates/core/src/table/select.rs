//! Questions that readers ask of a stored table.

use super::{Chunk, Schema};
use crate::Result;
use async_trait::async_trait;
use std::{sync::Arc, time::Duration};

/// How a column must compare with a value.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Relation {
    Equal,
    Above,
    AtLeast,
    Below,
    AtMost,
}

/// Some rows of one table, in order. Columns are known by their places, and values by their plain text.
#[derive(Clone, Debug)]
pub struct Select {
    /// The pipeline that owns the table.
    pub pipeline: String,
    /// The table.
    pub schema: Arc<Schema>,
    /// All must hold. A column must stand in the relation to any one of the values.
    pub conditions: Vec<(usize, Relation, Vec<String>)>,
    /// Columns that together tell every row from every other. Only the first may be null, which sorts last.
    pub order: Vec<usize>,
    /// Whether the greatest comes first.
    pub is_descending: bool,
    /// The values in `order` of the row that these come after.
    pub after: Option<Vec<Option<String>>>,
    /// The most rows wanted.
    pub limit: usize,
}

impl Select {
    /// No more rows are read once they have reached this size.
    pub const MOST_BYTES: usize = 4 << 20;
    /// The database is told to give up after this long.
    pub const TIME_LIMIT: Duration = Duration::from_secs(5);
}

/// Rows, and the checkpoint that they reflect.
pub struct Selected {
    /// The rows.
    pub rows: Chunk,
    /// Whether there may be more, though the limit was not reached.
    pub is_cut: bool,
    /// The last event stored at that moment, as `HEIGHT:INDEX`.
    pub receipt: Option<String>,
}

/// Reads a sink's tables beside its writer, and can change nothing.
#[async_trait]
pub trait TableReader: Send + Sync {
    /// The rows, all as of one commit.
    async fn select(&self, select: Select) -> Result<Selected>;
}
