//! Tables of contract calls and of events.

mod field;
mod table;

pub use table::StacksTable;

use crate::{Entry, Filter, Kind, Selector};
use counterfoil_core::{
    Decode, Position,
    records::Records,
    table::{ChunkBuilder, LATEST_TIME, Reject, RejectLog, Rows, Schema},
};
use sha2::{Digest, Sha256};
use std::{collections::BTreeMap, sync::Arc};

/// Sorts calls and events into a pipeline's tables.
pub struct StacksDecoder {
    tables: Vec<(StacksTable, Arc<Schema>, RejectLog)>,
    latest_time: u64,
}

impl StacksDecoder {
    /// A decoder for `tables`. A record goes into every table that selects it.
    pub fn new(tables: Vec<StacksTable>) -> Self {
        let with_schema = |table: StacksTable| (table.clone(), table.schema(), RejectLog::default());
        Self { tables: tables.into_iter().map(with_schema).collect(), latest_time: LATEST_TIME }
    }

    /// Rejects the records of blocks after this time, in seconds since 1970, which the sink could not hold.
    pub fn latest_time(mut self, seconds: u64) -> Self {
        self.latest_time = seconds.min(LATEST_TIME);
        self
    }

    /// The tables' schemas, for the sink.
    pub fn schemas(&self) -> Vec<Arc<Schema>> {
        self.tables.iter().map(|(_, schema, _)| schema.clone()).collect()
    }

    /// The records that any table may take. A transaction that does not decode might have been a call.
    pub fn filter(&self) -> Filter {
        let unreadable = self
            .tables
            .iter()
            .any(|(table, ..)| table.kind == Kind::ContractCall)
            .then(|| Selector::of(Kind::Unreadable));
        Filter(self.tables.iter().map(|(table, ..)| table.selector.clone()).chain(unreadable).collect())
    }
}

impl Decode<Records> for StacksDecoder {
    type Batch = Rows;

    fn selections(&self) -> BTreeMap<String, String> {
        self.tables
            .iter()
            .map(|(table, schema, _)| (schema.name.clone(), abridged(table.to_string())))
            .collect()
    }

    fn decode(&self, records: Records) -> Rows {
        let rows_each = records.record_count() / self.tables.len().max(1);
        let mut chunks: Vec<_> =
            self.tables.iter().map(|(_, schema, _)| ChunkBuilder::new(schema.clone(), rows_each)).collect();
        let mut rejects = Vec::new();
        for block in records.blocks() {
            for (record, entry) in block.records().filter_map(|record| Some((record, Entry::read(record)?))) {
                for ((table, schema, log), chunk) in self.tables.iter().zip(&mut chunks) {
                    let taken = match entry {
                        Entry::Transaction(tx)
                            if tx.kind == Kind::Unreadable && table.kind == Kind::ContractCall =>
                        {
                            Err("the transaction does not decode, so it may be a call for this table".into())
                        }
                        _ if !table.selector.matches(record) => Ok(()),
                        _ if block.header.timestamp > self.latest_time => {
                            Err(Reject::too_late(block.header.timestamp))
                        }
                        _ => table.take(&block.header, &entry, chunk),
                    };
                    if let Err(reason) = taken {
                        rejects.push(log.note(Reject {
                            table: schema.name.clone(),
                            position: Position { height: block.header.height, index: entry.index() },
                            reason,
                            raw: entry.raw_json(),
                        }));
                    }
                }
            }
        }
        rejects.sort_by_key(|reject| reject.position);
        Rows { chunks: chunks.into_iter().map(ChunkBuilder::finish).collect(), rejects }
    }
}

/// A description that is stored with every commit: whole if it is short, or else its start and a digest.
pub(crate) fn abridged(text: String) -> String {
    if text.len() <= 600 {
        return text;
    }
    format!(
        "{}… (digest {})",
        &text[..text.floor_char_boundary(200)],
        const_hex::encode(&Sha256::digest(&text)[..16])
    )
}
