//! Tables of contract calls and of events.

mod field;
mod table;

pub use table::StacksTable;

use crate::{Entry, Filter, Kind, Selector, StacksChain};
use counterfoil_core::{
    Decode, Position,
    records::{Header, Records},
    table::{
        ChainTables, ChunkBuilder, Gate, LATEST_TIME, RecordSource, Reject, RejectLog, Rows, Schema,
        TableOutline, Wanted,
    },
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

    /// The records that any table may take.
    pub fn filter(&self) -> Filter {
        filter(self.tables.iter().map(|(table, ..)| table.clone()).collect())
    }

    fn rows(&self, records: &Records, gate: Gate<'_>) -> Rows {
        let rows_each = records.record_count() / self.tables.len().max(1);
        let mut chunks: Vec<_> =
            self.tables.iter().map(|(_, schema, _)| ChunkBuilder::new(schema.clone(), 0)).collect();
        let mut rejects = Vec::new();
        for block in records.blocks() {
            let Header { height, timestamp, .. } = block.header;
            for (record, entry) in block.records().filter_map(|record| Some((record, Entry::read(record)?))) {
                for (place, ((table, schema, log), chunk)) in self.tables.iter().zip(&mut chunks).enumerate()
                {
                    let is_unreadable =
                        matches!(entry, Entry::Transaction(tx) if tx.kind == Kind::Unreadable);
                    let taken =
                        if is_unreadable && table.kind == Kind::ContractCall && gate(place, None, height) {
                            Err("the transaction does not decode, so it may be a call for this table".into())
                        } else if !table.selector.matches(record)
                            || !gate(place, Some(table.contract_of(&entry).as_bytes()), height)
                        {
                            Ok(())
                        } else if timestamp > self.latest_time {
                            Err(Reject::too_late(timestamp))
                        } else {
                            table.take(&block.header, &entry, chunk.expect(rows_each))
                        };
                    if let Err(reason) = taken {
                        let (table, position) =
                            (schema.name.clone(), Position { height, index: entry.index() });
                        rejects.push(log.note(Reject { table, position, reason, raw: entry.raw_json() }));
                    }
                }
            }
        }
        rejects.sort_by_key(|reject| reject.position);
        Rows { chunks: chunks.into_iter().map(ChunkBuilder::finish).collect(), rejects }
    }
}

/// A transaction that does not decode might have been a call.
fn filter(tables: Vec<StacksTable>) -> Filter {
    let unreadable =
        tables.iter().any(|table| table.kind == Kind::ContractCall).then(|| Selector::of(Kind::Unreadable));
    Filter(tables.into_iter().map(|table| table.selector).chain(unreadable).collect())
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
        self.rows(&records, &|_, _, _| true)
    }
}

/// Tables of calls and events and their chain, for a [`TablePlan`](counterfoil_core::table::TablePlan).
pub struct EntryTables {
    /// The chain.
    pub chain: Arc<dyn StacksChain>,
    /// The tables.
    pub decoder: StacksDecoder,
}

impl ChainTables for EntryTables {
    fn outlines(&self) -> Vec<TableOutline> {
        self.decoder.tables.iter().map(|(table, ..)| table.outline()).collect()
    }

    fn emitter_column(&self) -> &'static str {
        "contract_id"
    }

    fn key(&self, name: &str) -> Box<[u8]> {
        name.as_bytes().into()
    }

    fn records(&self, wanted: &Wanted) -> RecordSource {
        let mut tables = Vec::new();
        for (&place, keys) in wanted {
            let mut table = self.decoder.tables[place].0.clone();
            table.contracts().retain(|name| keys.as_ref().is_none_or(|keys| keys.contains(name.as_bytes())));
            tables.push(table);
        }
        self.chain.entries(filter(tables))
    }

    fn decode(&self, records: &Records, gate: Gate<'_>) -> Rows {
        self.decoder.rows(records, gate)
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
