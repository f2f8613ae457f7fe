//! Filling a table's columns, row by row.

use super::{Chunk, ColumnType, Schema, Wide};
use arrow_array::{
    ArrayRef,
    builder::{BooleanBuilder, FixedSizeBinaryBuilder, Int64Builder, LargeStringBuilder},
};
use ruint::aliases::U256;
use std::{borrow::Cow, sync::Arc};

/// A value on its way into a column.
#[derive(Clone, Debug, PartialEq)]
pub enum Cell<'a> {
    /// No value, for a nullable column.
    Null,
    /// For a `Bool` column.
    Bool(bool),
    /// For a `Time` column, or an integer column that is not wide.
    Int(i64),
    /// For a wide integer column: big-endian two's complement.
    Wide([u8; 32]),
    /// For a `Text` column: bytes, stored as lowercase `0x` text.
    Hex(&'a [u8]),
    /// For a `Text` or `Json` column. It must hold no NUL: see [`escape`](super::escape).
    Text(Cow<'a, str>),
}

impl Cell<'_> {
    /// Its plain text in a column of the type `ty`, unless it is null.
    pub fn text(&self, ty: ColumnType) -> Option<Cow<'_, str>> {
        Some(match self {
            Self::Null => return None,
            Self::Bool(value) => u8::from(*value).to_string().into(),
            Self::Int(number) => number.to_string().into(),
            Self::Wide(word) => {
                Wide { bits: U256::from_be_bytes(*word), signed: matches!(ty, ColumnType::Int(_)) }
                    .to_string()
                    .into()
            }
            Self::Hex(bytes) => const_hex::encode_prefixed(bytes).into(),
            Self::Text(text) => Cow::Borrowed(text),
        })
    }
}

enum ColumnBuilder {
    Bool(BooleanBuilder),
    Int(Int64Builder),
    Wide(FixedSizeBinaryBuilder),
    Text(LargeStringBuilder),
}

/// Builds one [`Chunk`].
pub struct ChunkBuilder {
    schema: Arc<Schema>,
    columns: Vec<ColumnBuilder>,
    hex: Vec<u8>,
    has_room: bool,
}

impl ChunkBuilder {
    /// An empty chunk with room for about `rows`.
    pub fn new(schema: Arc<Schema>, rows: usize) -> Self {
        let builder = |ty: ColumnType| match ty {
            ColumnType::Bool => ColumnBuilder::Bool(BooleanBuilder::with_capacity(rows)),
            ColumnType::Text | ColumnType::Json => {
                ColumnBuilder::Text(LargeStringBuilder::with_capacity(rows, rows * 42))
            }
            _ if ty.is_wide() => ColumnBuilder::Wide(FixedSizeBinaryBuilder::with_capacity(rows, 32)),
            _ => ColumnBuilder::Int(Int64Builder::with_capacity(rows)),
        };
        let columns = schema.columns.iter().map(|column| builder(column.ty)).collect();
        Self { schema, columns, hex: Vec::new(), has_room: rows > 0 }
    }

    /// Makes room for about `rows`, if it was made with none and is still empty.
    #[inline]
    pub fn expect(&mut self, rows: usize) -> &mut Self {
        if !self.has_room {
            *self = Self::new(self.schema.clone(), rows.max(1));
        }
        self
    }

    /// Adds a row.
    ///
    /// # Panics
    /// If the cells do not fit the schema's columns, which is a bug in the decoder.
    pub fn push(&mut self, row: &[Cell<'_>]) {
        assert_eq!(row.len(), self.columns.len(), "a row has one cell for each column");
        self.has_room = true;
        for (column, cell) in self.columns.iter_mut().zip(row) {
            match (column, cell) {
                (ColumnBuilder::Bool(column), Cell::Bool(value)) => column.append_value(*value),
                (ColumnBuilder::Int(column), Cell::Int(value)) => column.append_value(*value),
                (ColumnBuilder::Wide(column), Cell::Wide(value)) => {
                    column.append_value(value).expect("the column is 32 bytes wide");
                }
                (ColumnBuilder::Text(column), Cell::Text(value)) => column.append_value(value),
                (ColumnBuilder::Text(column), Cell::Hex(bytes)) => {
                    self.hex.resize(self.hex.len().max(bytes.len() * 2), 0);
                    let digits = const_hex::encode_to_str(bytes, &mut self.hex[..bytes.len() * 2]);
                    std::fmt::Write::write_str(column, "0x").expect("writing to memory");
                    column.append_value(digits.expect("the buffer has two digits for each byte"));
                }
                (ColumnBuilder::Bool(column), Cell::Null) => column.append_null(),
                (ColumnBuilder::Int(column), Cell::Null) => column.append_null(),
                (ColumnBuilder::Wide(column), Cell::Null) => column.append_null(),
                (ColumnBuilder::Text(column), Cell::Null) => column.append_null(),
                (_, cell) => panic!("{cell:?} does not fit its column in `{}`", self.schema.name),
            }
        }
    }

    /// The rows so far.
    pub fn finish(self) -> Chunk {
        let finish = |column| -> ArrayRef {
            match column {
                ColumnBuilder::Bool(mut column) => Arc::new(column.finish()),
                ColumnBuilder::Int(mut column) => Arc::new(column.finish()),
                ColumnBuilder::Wide(mut column) => Arc::new(column.finish()),
                ColumnBuilder::Text(mut column) => Arc::new(column.finish()),
            }
        };
        Chunk { schema: self.schema, arrays: self.columns.into_iter().map(finish).collect() }
    }
}
