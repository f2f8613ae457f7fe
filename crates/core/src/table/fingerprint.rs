//! Rows reduced to what it takes to compare them, whatever holds them.

use super::{Chunk, ColumnType, Schema, Value};
use crate::Position;

/// A row's place, and a hash of all its values.
pub type Fingerprint = (Position, u64);

/// Takes one row after another, each value as text: a bool as 0 or 1, and a time as seconds since 1970.
pub struct Fingerprinter<'a> {
    schema: &'a Schema,
    column: usize,
    key: [u64; 2],
    row: Vec<u8>,
    /// Those of the rows that are complete.
    pub fingerprints: Vec<Fingerprint>,
}

impl<'a> Fingerprinter<'a> {
    /// For rows of `schema`.
    pub fn new(schema: &'a Schema) -> Self {
        Self { schema, column: 0, key: [0; 2], row: Vec::new(), fingerprints: Vec::new() }
    }

    /// Takes the next column's value, or its null.
    pub fn text(&mut self, text: Option<&str>) {
        if let Some(part) = self.schema.key.iter().take(2).position(|column| *column == self.column) {
            self.key[part] = text.and_then(|text| text.parse().ok()).unwrap_or(0);
        }
        // A database may order a JSON object's keys, and space it, as it likes.
        let is_json = self.schema.columns[self.column].ty == ColumnType::Json;
        match text.filter(|_| is_json).and_then(|text| serde_json::from_str::<serde_json::Value>(text).ok()) {
            Some(mut json) => {
                json.sort_all_objects();
                self.row.extend(json.to_string().bytes());
            }
            None => self.row.extend_from_slice(text.map_or(&[0xfe], str::as_bytes)),
        }
        // No text has this byte, nor the one for null.
        self.row.push(0xff);
        self.column = (self.column + 1) % self.schema.columns.len();
        if self.column == 0 {
            self.fingerprints.push((Position { height: self.key[0], index: self.key[1] }, hash(&self.row)));
            self.row.clear();
        }
    }

    /// The same for an integer.
    pub fn integer(&mut self, number: Option<impl itoa::Integer>) {
        let mut digits = itoa::Buffer::new();
        self.text(number.map(|number| digits.format(number)));
    }
}

/// The hash that a fingerprint has of `bytes`.
pub fn hash(bytes: &[u8]) -> u64 {
    xxhash_rust::xxh3::xxh3_64(bytes)
}

impl Chunk {
    /// Those of its rows.
    pub fn fingerprints(&self) -> Vec<Fingerprint> {
        let (mut rows, views, mut decimal) = (Fingerprinter::new(&self.schema), self.views(), String::new());
        for value in (0..self.row_count()).flat_map(|row| views.iter().map(move |view| view.get(row))) {
            match value {
                Value::Null => rows.text(None),
                Value::Bool(value) => rows.integer(Some(u8::from(value))),
                Value::Int(number) | Value::Time(number) => rows.integer(Some(number)),
                Value::Text(text) => rows.text(Some(text)),
                Value::Wide(wide) => {
                    decimal.clear();
                    wide.write_decimal(&mut decimal);
                    rows.text(Some(&decimal));
                }
            }
        }
        rows.fingerprints
    }
}
