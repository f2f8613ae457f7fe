//! One table for each event.

use super::{Intake, Signature, distribute, value};
use crate::{Log, LogFilter, Selector};
use alloy_primitives::Address;
use alloy_sol_types::abi::Decoder;
use counterfoil_core::{
    Decode,
    records::{Header, Records},
    table::{
        Cell, ChunkBuilder, Column, ColumnType, LATEST_TIME, Reject, Rows, Schema, check_name,
        free_column_name,
    },
};
use std::{collections::BTreeMap, sync::Arc};

const LOG_COLUMNS: [(&str, ColumnType); 6] = [
    ("block_number", ColumnType::ORDINAL),
    ("block_timestamp", ColumnType::Time),
    ("transaction_hash", ColumnType::Text),
    ("transaction_index", ColumnType::ORDINAL),
    ("log_index", ColumnType::ORDINAL),
    ("contract_address", ColumnType::Text),
];

/// A table with a row for each log of one event.
#[derive(Clone, Debug)]
pub struct EventTable {
    schema: Arc<Schema>,
    signature: Signature,
    selector: Selector,
}

impl EventTable {
    /// A table of the event's logs from `addresses`, or from every contract if there are none.
    pub fn new(name: &str, signature: Signature, addresses: &[Address]) -> Result<Self, String> {
        check_name(name)?;
        let mut columns: Vec<_> = LOG_COLUMNS.iter().map(|&(name, ty)| Column::new(name, ty)).collect();
        for (place, (input, ty)) in signature.event.inputs.iter().zip(&signature.types).enumerate() {
            let name = free_column_name(&input.name, place, &columns)?;
            let hashed = input.indexed && !value::is_word(ty);
            let note =
                hashed.then_some("keccak-256 hash of the value: the chain does not log the value itself");
            columns.push(Column { note, ..Column::new(name, value::column_type(ty, input.indexed)) });
        }
        let selector = Selector::event(addresses.iter().copied(), signature.event.selector());
        Ok(Self {
            schema: Arc::new(Schema { name: name.into(), columns, key: vec![0, 4] }),
            signature,
            selector,
        })
    }

    /// The table's columns.
    pub fn schema(&self) -> Arc<Schema> {
        self.schema.clone()
    }

    fn decode<'a>(&self, header: &Header, log: &Log<'a>, row: &mut Vec<Cell<'a>>) -> Result<(), String> {
        row.clear();
        row.extend([
            Cell::Int(header.height as i64),
            Cell::Int(header.timestamp as i64),
            Cell::Hex(log.transaction_hash.as_slice()),
            Cell::Int(log.transaction_index as i64),
            Cell::Int(log.log_index as i64),
            Cell::Hex(log.address.as_slice()),
        ]);
        let (mut topics, mut data) = (log.topics[1..].iter(), Decoder::new(log.data));
        for (input, ty) in self.signature.event.inputs.iter().zip(&self.signature.types) {
            let cell = match input.indexed.then(|| topics.next()).flatten() {
                Some(topic) => value::word_cell(ty, topic),
                None => value::data_cell(ty, &input.components, &mut data, log.data.len()),
            };
            row.push(cell.map_err(|cause| format!("`{}`: {cause}", self.schema.columns[row.len()].name))?);
        }
        Ok(())
    }
}

/// Sorts logs into a pipeline's tables.
pub struct TableDecoder {
    tables: Vec<EventTable>,
    intakes: Vec<Intake>,
    latest_time: u64,
}

impl TableDecoder {
    /// A decoder for `tables`. A log goes into every table that selects it.
    pub fn new(tables: Vec<EventTable>) -> Self {
        let intake = |table: &EventTable| {
            Intake::new(&table.schema.name, table.selector.clone(), table.signature.event.num_topics())
        };
        Self { intakes: tables.iter().map(intake).collect(), tables, latest_time: LATEST_TIME }
    }

    /// Rejects the logs of blocks after this time, in seconds since 1970, which the sink could not hold.
    pub fn latest_time(mut self, seconds: u64) -> Self {
        self.latest_time = seconds.min(LATEST_TIME);
        self
    }

    /// The tables' schemas, for the sink.
    pub fn schemas(&self) -> Vec<Arc<Schema>> {
        self.tables.iter().map(EventTable::schema).collect()
    }

    /// The logs that any table may take.
    pub fn filter(&self) -> LogFilter {
        LogFilter(self.tables.iter().map(|table| table.selector.clone()).collect())
    }
}

impl Decode<Records> for TableDecoder {
    type Batch = Rows;

    fn selections(&self) -> BTreeMap<String, String> {
        let selection =
            |table: &EventTable| format!("{} of {}", table.signature, table.selector.describe_addresses());
        self.tables.iter().map(|table| (table.schema.name.clone(), selection(table))).collect()
    }

    fn decode(&self, records: Records) -> Rows {
        let rows_each = records.record_count() / self.tables.len().max(1);
        let mut chunks: Vec<_> =
            self.tables.iter().map(|table| ChunkBuilder::new(table.schema(), rows_each)).collect();
        let mut row = Vec::new();
        let rejects = distribute(&records, &self.intakes, |place, header, log| {
            if header.timestamp > self.latest_time {
                return Err(Reject::too_late(header.timestamp));
            }
            self.tables[place].decode(header, log, &mut row).map(|()| chunks[place].push(&row))
        });
        Rows { chunks: chunks.into_iter().map(ChunkBuilder::finish).collect(), rejects }
    }
}
