//! The batch that every built-in sink takes.

use super::{Cell, ChunkBuilder, Column, ColumnType, ColumnView, Schema, Value, escape};
use crate::{Batch, Position, Tally};
use arrow_array::{Array, ArrayRef, Int64Array, cast::AsArray};
use foldhash::{HashMap, HashSet};
use std::sync::{
    Arc, LazyLock,
    atomic::{AtomicU64, Ordering::Relaxed},
};

/// More than the logs of any block.
const MOVED_INDEX_OFFSET: u64 = 1_000_000;

/// Where events that will not decode are kept raw. Pipelines in one database share it.
pub static REJECTS_TABLE: LazyLock<Arc<Schema>> = LazyLock::new(|| {
    let columns = vec![
        Column::new("pipeline", ColumnType::Text),
        Column::new("table_name", ColumnType::Text),
        Column::new("block_number", ColumnType::ORDINAL),
        Column::new("event_index", ColumnType::ORDINAL),
        Column::new("reason", ColumnType::Text),
        Column::new("raw", ColumnType::Json),
    ];
    Arc::new(Schema { name: "_counterfoil_rejects".into(), columns, key: vec![0, 2, 3, 1] })
});

/// An event that was meant for a table but does not fit it.
#[derive(Clone, Debug, PartialEq)]
pub struct Reject {
    /// The table that it was meant for.
    pub table: String,
    /// Its place.
    pub position: Position,
    /// Why it does not fit.
    pub reason: String,
    /// The event as the chain has it, as JSON.
    pub raw: String,
}

/// Warns of one table's rejects: the 1st, 10th, 100th and so on, which is enough to be seen and never a flood.
#[derive(Debug, Default)]
pub struct RejectLog(AtomicU64);

impl RejectLog {
    /// Counts `reject`, and gives it back.
    pub fn note(&self, reject: Reject) -> Reject {
        let (count, Reject { table, position, reason, .. }) = (self.0.fetch_add(1, Relaxed) + 1, &reject);
        if count == 10u64.pow(count.ilog10()) {
            tracing::warn!(
                "{table}: the event at {position} does not decode, and is kept in _counterfoil_rejects ({count} so far): {reason}"
            );
        }
        reject
    }
}

impl Reject {
    /// The reason for an event whose block's time, in `seconds`, the sink cannot hold.
    pub fn too_late(seconds: u64) -> String {
        format!("its block's time, {seconds}, is later than the sink can hold")
    }

    /// `rejects` as rows of [`REJECTS_TABLE`], if there are any.
    pub fn chunk(pipeline: &str, rejects: &[Self]) -> Option<Chunk> {
        let mut chunk =
            (!rejects.is_empty()).then(|| ChunkBuilder::new(REJECTS_TABLE.clone(), rejects.len()))?;
        for reject in rejects {
            chunk.push(&[
                Cell::Text(pipeline.into()),
                Cell::Text(reject.table.as_str().into()),
                Cell::Int(reject.position.height as i64),
                Cell::Int(reject.position.index as i64),
                Cell::Text(escape(reject.reason.as_bytes())),
                Cell::Text(reject.raw.as_str().into()),
            ]);
        }
        Some(chunk.finish())
    }

    /// The tally of those `rejects`, in chain order, that are at or below `height`.
    pub fn tally(rejects: &[Self], height: u64) -> Tally {
        let rejects = &rejects[..rejects.partition_point(|reject| reject.position.height <= height)];
        Tally { last: rejects.last().map(|reject| reject.position), events: 0, rejects: rejects.len() as u64 }
    }

    /// About how much memory `rejects` hold.
    pub fn size_bytes(rejects: &[Self]) -> usize {
        rejects.iter().map(|reject| size_of::<Self>() + reject.reason.len() + reject.raw.len()).sum()
    }
}

/// Rows of one table in chain order, as Arrow arrays: `Boolean`, `Int64` (times and narrow integers),
/// `FixedSizeBinary(32)` (wide integers) or `LargeUtf8`. Rows that were read back from a sink are all `LargeUtf8`.
#[derive(Clone, Debug)]
pub struct Chunk {
    /// The table.
    pub schema: Arc<Schema>,
    /// One array for each column.
    pub arrays: Vec<ArrayRef>,
}

impl Chunk {
    /// How many rows there are.
    pub fn row_count(&self) -> usize {
        self.arrays[0].len()
    }

    /// The columns, for reading value by value.
    pub fn views(&self) -> Vec<ColumnView<'_>> {
        let columns = self.schema.columns.iter().zip(&self.arrays);
        columns.map(|(column, array)| ColumnView::new(column.ty, array)).collect()
    }

    /// The column called `name`.
    ///
    /// # Panics
    /// If there is none.
    pub fn view(&self, name: &str) -> ColumnView<'_> {
        let place =
            self.schema.columns.iter().position(|column| column.name == name).expect("a checked column");
        ColumnView::new(self.schema.columns[place].ty, &self.arrays[place])
    }

    /// The place in the chain of the event in `row`.
    pub fn position(&self, row: usize) -> Position {
        let part =
            |part: usize| match ColumnView::new(ColumnType::ORDINAL, &self.arrays[self.schema.key[part]])
                .get(row)
            {
                Value::Int(number) => number as u64,
                _ => 0,
            };
        Position { height: part(0), index: part(1) }
    }

    /// The heights of its first row and its last. It must not be empty.
    pub fn heights(&self) -> std::ops::RangeInclusive<u64> {
        self.position(0).height..=self.position(self.row_count() - 1).height
    }

    /// Moves the indexes of a block's rows out of the way if `held` has one of their keys for another contract. That
    /// happens where a chain numbers its logs within each transaction, and the held rows were numbered by their filter.
    pub(super) fn avoid_keys_of(&mut self, held: &Chunk, emitter_column: &str) {
        let holders: HashMap<_, _> = (0..held.row_count()).map(|row| (held.position(row), row)).collect();
        let (ours, theirs) = (self.view(emitter_column), held.view(emitter_column));
        let collides = |row: &usize| {
            holders.get(&self.position(*row)).is_some_and(|holder| theirs.get(*holder) != ours.get(*row))
        };
        let heights: HashSet<_> =
            (0..self.row_count()).filter(collides).map(|row| self.position(row).height).collect();
        if !heights.is_empty() {
            let index = |row| {
                let Position { height, index } = self.position(row);
                (if heights.contains(&height) { index + MOVED_INDEX_OFFSET } else { index }) as i64
            };
            let indexes = Int64Array::from_iter_values((0..self.row_count()).map(index));
            self.arrays[self.schema.key[1]] = Arc::new(indexes);
        }
    }

    fn tally(&self, height: u64) -> Tally {
        let heights: &Int64Array = self.arrays[self.schema.key[0]].as_primitive();
        let rows = heights.values().partition_point(|&at| at as u64 <= height);
        Tally { last: rows.checked_sub(1).map(|row| self.position(row)), events: rows as u64, rejects: 0 }
    }
}

/// Decoded events for a pipeline's tables, and those that would not decode.
#[derive(Debug, Default)]
pub struct Rows {
    /// The rows. A table may have several chunks, which are then in chain order.
    pub chunks: Vec<Chunk>,
    /// The rejects, in chain order.
    pub rejects: Vec<Reject>,
}

impl Rows {
    /// Everything to insert, the rejects included.
    pub fn into_chunks(mut self, pipeline: &str) -> Vec<Chunk> {
        self.chunks.retain(|chunk| chunk.row_count() > 0);
        self.chunks.extend(Reject::chunk(pipeline, &self.rejects));
        self.chunks
    }
}

impl Batch for Rows {
    fn tally(&self, height: u64) -> Tally {
        let tallies = self.chunks.iter().map(|chunk| chunk.tally(height));
        tallies.fold(Reject::tally(&self.rejects, height), Tally::plus)
    }

    fn size_bytes(&self) -> usize {
        let arrays = self.chunks.iter().flat_map(|chunk| &chunk.arrays);
        arrays.map(|array| array.get_buffer_memory_size()).sum::<usize>() + Reject::size_bytes(&self.rejects)
    }

    fn append(&mut self, later: Self) {
        self.chunks.extend(later.chunks);
        self.rejects.extend(later.rejects);
    }
}
