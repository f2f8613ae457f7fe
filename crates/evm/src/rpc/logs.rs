//! The logs of some blocks, kept block by block so that two accounts of them can be compared.

use super::wire::{Unusable, WireLog, in_seconds, respell};
use crate::{Log, Selector, scalars::Quantity};
use alloy_primitives::{Address, hex};
use counterfoil_core::{
    Batch, BlockHash, BlockRef,
    records::{Block, Header, Records},
};
use serde_json::Value;
use std::{collections::BTreeMap, ops::RangeInclusive};

/// The logs of one block. It has at least one.
#[derive(Clone)]
pub(crate) struct BlockLogs {
    /// Just that block, with the time 0 if its logs carry none.
    pub records: Records,
    /// Whether different logs shared an index, and so were numbered afresh.
    pub is_renumbered: bool,
}

impl BlockLogs {
    pub fn block(&self) -> Block<'_> {
        self.records.blocks().next().expect("there is one block")
    }

    pub fn id(&self) -> BlockRef {
        self.block().header.id()
    }

    pub fn count(&self) -> usize {
        self.records.record_count()
    }

    pub fn logs(&self) -> impl Iterator<Item = Log<'_>> {
        self.block().records().filter_map(Log::read)
    }

    /// Those that `is_wanted` picks, if there are any.
    pub fn select(&self, is_wanted: impl Fn(&Log<'_>) -> bool) -> Option<Self> {
        let mut records = Records::default();
        records.copy_block(&self.block(), |record| Log::read(record).is_some_and(|log| is_wanted(&log)));
        (records.record_count() > 0).then_some(Self { records, is_renumbered: self.is_renumbered })
    }

    /// Adds the logs of `other`, which is of the same block.
    pub fn merge(&mut self, other: &Self) {
        let mut by_index = BTreeMap::new();
        let mut shares_an_index = false;
        for record in self.block().records().chain(other.block().records()) {
            shares_an_index |= *by_index.entry(record.index).or_insert(record.bytes) != record.bytes;
        }
        let mut records = Records::default();
        records.push_block(&self.block().header, &[]);
        by_index.iter().for_each(|(index, bytes)| records.push_record(*index, &[bytes]));
        *self = Self { records, is_renumbered: self.is_renumbered || other.is_renumbered || shares_an_index };
    }
}

/// The blocks that have logs, by height.
#[derive(Clone, Default)]
pub(crate) struct Logs {
    pub blocks: BTreeMap<u64, BlockLogs>,
}

impl Logs {
    /// The logs that `is_wanted` picks, each once and in chain order.
    pub fn of(mut logs: Vec<WireLog<'_>>, is_wanted: impl Fn(&Log<'_>) -> bool) -> Result<Self, Unusable> {
        logs.retain(|log| log.removed != Some(true));
        if !logs.is_sorted_by(|a, b| (a.block_number, a.log_index) < (b.block_number, b.log_index)) {
            logs = sort_and_dedup(logs);
        }
        let mut blocks = BTreeMap::new();
        let mut data = Vec::new();
        let mut scratch = Vec::new();
        for block in logs.chunk_by_mut(|a, b| a.block_number == b.block_number) {
            let is_renumbered = renumber(block);
            let header = Header {
                height: block[0].block_number.0,
                hash: BlockHash(block[0].block_hash.0),
                parent_hash: None,
                timestamp: block[0].block_timestamp.and_then(|time| in_seconds(time.0)).unwrap_or(0),
            };
            let mut records = Records::default();
            records.reserve(block.iter().map(|log| 160 + log.topics.count * 32 + log.data.0.len() / 2).sum());
            records.push_block(&header, &[]);
            for wire in block {
                if wire.block_hash.0 != header.hash.0 {
                    return Err(Unusable::Mixed);
                }
                data.resize(wire.data.0.len() / 2, 0);
                hex::decode_to_slice(wire.data.0, &mut data).map_err(|error| {
                    Unusable::Malformed(format!("a log of block {} has bad data: {error}", header.height))
                })?;
                let log = Log {
                    log_index: wire.log_index.0,
                    transaction_index: wire.transaction_index.0,
                    transaction_hash: (&wire.transaction_hash.0).into(),
                    address: (&wire.address.0).into(),
                    topics: &wire.topics.words[..wire.topics.count],
                    data: &data,
                };
                if is_wanted(&log) {
                    log.write(&mut records, &mut scratch);
                }
            }
            if records.record_count() > 0 {
                blocks.insert(header.height, BlockLogs { records, is_renumbered });
            }
        }
        Ok(Self { blocks })
    }

    /// The same from logs in any spelling. Those of other blocks than `heights` need not be readable.
    pub fn of_json(
        logs: &[Value],
        heights: &RangeInclusive<u64>,
        selector: &Selector,
    ) -> Result<Self, Unusable> {
        let names =
            |address| selector.addresses.is_empty() || selector.addresses.contains(&Address::new(address));
        let json = respell(logs, |height, address| {
            height.is_none_or(|height| heights.contains(&height)) && address.is_none_or(names)
        })?;
        let logs = serde_json::from_slice(&json).map_err(|error| Unusable::Malformed(error.to_string()))?;
        Self::of(logs, |log| selector.matches(log))
    }

    pub fn count(&self) -> usize {
        self.blocks.values().map(BlockLogs::count).sum()
    }

    pub fn size_bytes(&self) -> usize {
        self.blocks.values().map(|block| block.records.size_bytes()).sum()
    }

    /// The heights of its first block and its last.
    pub fn extent(&self) -> Option<(u64, u64)> {
        Some((*self.blocks.first_key_value()?.0, *self.blocks.last_key_value()?.0))
    }

    pub fn retain_heights(&mut self, heights: &RangeInclusive<u64>) {
        self.blocks.retain(|height, _| heights.contains(height));
    }

    /// Adds the logs of `other`.
    pub fn merge(&mut self, other: Self) -> Result<(), Unusable> {
        for (height, block) in other.blocks {
            match self.blocks.get_mut(&height) {
                Some(own) if own.id() != block.id() => return Err(Unusable::Mixed),
                Some(own) => own.merge(&block),
                None => _ = self.blocks.insert(height, block),
            }
        }
        Ok(())
    }
}

fn sort_and_dedup(mut logs: Vec<WireLog<'_>>) -> Vec<WireLog<'_>> {
    let place = |log: &WireLog<'_>| (log.block_number, log.log_index, log.transaction_index);
    logs.sort_by_key(place);
    let mut distinct: Vec<WireLog<'_>> = Vec::with_capacity(logs.len());
    for log in logs {
        if !distinct.iter().rev().take_while(|kept| place(kept) == place(&log)).any(|kept| *kept == log) {
            distinct.push(log);
        }
    }
    distinct
}

/// Where different logs of a block share an index, as on chains that count within each transaction, numbers them
/// afresh in the order of their transactions. Returns whether it did.
fn renumber(block: &mut [WireLog<'_>]) -> bool {
    let shares_an_index = block.windows(2).any(|pair| pair[0].log_index == pair[1].log_index);
    if shares_an_index {
        block.sort_by_key(|log| log.transaction_index);
        block.iter_mut().zip(0..).for_each(|(log, index)| log.log_index = Quantity(index));
    }
    shares_an_index
}
