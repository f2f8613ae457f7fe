//! Rows reduced to what it takes to compare them, whatever holds them.

use super::{Chunk, ColumnType};
use crate::Position;

/// A row's place, and a hash of all its values.
pub type Fingerprint = (Position, u64);

/// The hash that a fingerprint has of `bytes`.
pub fn hash(bytes: &[u8]) -> u64 {
    xxhash_rust::xxh3::xxh3_64(bytes)
}

impl Chunk {
    /// Those of its rows.
    pub fn fingerprints(&self) -> Vec<Fingerprint> {
        let (views, mut bytes, mut scratch) = (self.views(), Vec::new(), String::new());
        let fingerprint = |row| {
            bytes.clear();
            for (view, column) in views.iter().zip(&self.schema.columns) {
                let text = view.text(row, &mut scratch);
                // A database may order a JSON object's keys, and space it, as it likes.
                let json = text.filter(|_| column.ty == ColumnType::Json);
                match json.and_then(|text| serde_json::from_str::<serde_json::Value>(text).ok()) {
                    Some(mut json) => {
                        json.sort_all_objects();
                        bytes.extend(json.to_string().bytes());
                    }
                    None => bytes.extend_from_slice(text.map_or(&[0xfe], str::as_bytes)),
                }
                // No text has this byte, nor the one for null.
                bytes.push(0xff);
            }
            (self.position(row), hash(&bytes))
        };
        (0..self.row_count()).map(fingerprint).collect()
    }
}
