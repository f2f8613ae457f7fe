//! Sorting logs into a pipeline's tables.

use super::{EventTable, Intake, distribute, table::LOG_COLUMNS};
use crate::{EvmChain, LogFilter, Selector};
use alloy_primitives::{Address, hex};
use counterfoil_core::{
    Decode,
    records::Records,
    table::{
        ChainTables, ChunkBuilder, Gate, LATEST_TIME, RecordSource, Reject, Rows, Schema, TableOutline,
        Wanted,
    },
};
use std::{collections::BTreeMap, sync::Arc};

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
            let signature = table.signature.clone().among(tables.iter().map(|other| &other.signature));
            Intake {
                is_named: table.factory.is_some() || !table.selector.addresses.is_empty(),
                overloads: signature.overloads.clone(),
                anonymous: signature.event.anonymous.then(|| signature.clone()),
                ..Intake::new(&table.schema.name, table.selector.clone(), signature.event.num_topics())
            }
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

    fn rows(&self, records: &Records, gate: Gate<'_>) -> Rows {
        let mut chunks: Vec<_> =
            self.tables.iter().map(|table| ChunkBuilder::new(table.schema(), 0)).collect();
        let (mut row, rows_each) = (Vec::new(), records.record_count() / self.tables.len().max(1));
        let rejects = distribute(records, &self.intakes, gate, |place, header, log| {
            if header.timestamp > self.latest_time {
                return Err(Reject::too_late(header.timestamp));
            }
            if self.tables[place].decode(header, log, &mut row)? {
                chunks[place].expect(rows_each).push(&row);
            }
            Ok(())
        });
        Rows { chunks: chunks.into_iter().map(ChunkBuilder::finish).collect(), rejects }
    }
}

impl Decode<Records> for TableDecoder {
    type Batch = Rows;

    fn selections(&self) -> BTreeMap<String, String> {
        let selection = |table: &EventTable| {
            format!("{} of {}", table.outline().selection, table.selector.describe_addresses())
        };
        self.tables.iter().map(|table| (table.schema.name.clone(), selection(table))).collect()
    }

    fn decode(&self, records: Records) -> Rows {
        self.rows(&records, &|place, _, _| self.tables[place].factory.is_none())
    }
}

/// Tables of logs and their chain, for a [`TablePlan`](counterfoil_core::table::TablePlan).
pub struct LogTables {
    /// The chain.
    pub chain: Arc<dyn EvmChain>,
    /// The tables. A factory's must come before its children's.
    pub decoder: TableDecoder,
}

impl ChainTables for LogTables {
    fn outlines(&self) -> Vec<TableOutline> {
        self.decoder.tables.iter().map(EventTable::outline).collect()
    }

    fn emitter_column(&self) -> &'static str {
        LOG_COLUMNS[LOG_COLUMNS.len() - 1].0
    }

    fn key(&self, name: &str) -> Box<[u8]> {
        hex::decode_to_array::<_, 20>(name).unwrap_or_default().into()
    }

    fn most_children_named(&self) -> usize {
        self.chain.most_addresses()
    }

    fn records(&self, wanted: &Wanted) -> RecordSource {
        let selector = |(&place, contracts): (&usize, &Option<std::collections::BTreeSet<Box<[u8]>>>)| {
            let own = &self.decoder.tables[place].selector;
            match contracts {
                Some(keys) => Selector {
                    addresses: keys.iter().map(|key| Address::from_slice(key)).collect(),
                    topics: own.topics.clone(),
                },
                None => own.clone(),
            }
        };
        self.chain.logs(LogFilter(wanted.iter().map(selector).collect()))
    }

    fn decode(&self, records: &Records, gate: Gate<'_>) -> Rows {
        self.decoder.rows(records, gate)
    }
}
