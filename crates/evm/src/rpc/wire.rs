//! A node's JSON, read with no allocation for each log.

use crate::{
    Log, LogFilter,
    scalars::{Digits, Fixed, Quantity, Topics},
};
use alloy_primitives::{Bytes, hex};
use counterfoil_core::{
    BlockHash, BlockRef,
    records::{Header, Records},
};
use serde::{Deserialize, de::IgnoredAny};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct WireHeader {
    number: Quantity,
    hash: Fixed<32>,
    parent_hash: Fixed<32>,
    timestamp: Quantity,
    pub logs_bloom: Option<Bytes>,
    pub transactions: Option<Vec<IgnoredAny>>,
}

impl From<WireHeader> for Header {
    fn from(wire: WireHeader) -> Self {
        Self {
            height: wire.number.0,
            hash: BlockHash(wire.hash.0),
            parent_hash: Some(BlockHash(wire.parent_hash.0)),
            timestamp: wire.timestamp.0,
        }
    }
}

#[derive(Deserialize)]
pub(crate) struct WireReceipt<'a> {
    #[serde(borrow)]
    pub logs: Vec<WireLog<'a>>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "camelCase")]
pub(crate) struct WireLog<'a> {
    block_number: Quantity,
    log_index: Quantity,
    transaction_index: Quantity,
    block_hash: Fixed<32>,
    block_timestamp: Option<Quantity>,
    transaction_hash: Fixed<32>,
    address: Fixed<20>,
    topics: Topics,
    #[serde(borrow)]
    data: Digits<'a>,
    removed: Option<bool>,
}

impl WireLog<'_> {
    /// Its block, unless the node says that it has left the chain.
    pub fn block(&self) -> Option<BlockRef> {
        (self.removed != Some(true))
            .then_some(BlockRef { height: self.block_number.0, hash: BlockHash(self.block_hash.0) })
    }
}

/// Why a node's logs cannot be used.
#[derive(Debug)]
pub(crate) enum Unusable {
    /// They come from two branches.
    Mixed,
    Malformed(String),
}

/// The logs that `filter` selects, each once and in chain order. A block whose logs carry no time gets
/// the time 0.
pub(crate) fn to_records(mut logs: Vec<WireLog<'_>>, filter: &LogFilter) -> Result<Records, Unusable> {
    logs.retain(|log| log.block().is_some());
    if !logs.is_sorted_by(|a, b| (a.block_number, a.log_index) < (b.block_number, b.log_index)) {
        logs = put_in_order(logs);
    }
    let (mut records, mut data, mut scratch) = (Records::default(), Vec::new(), Vec::new());
    records.reserve(logs.iter().map(|log| 64 + log.topics.count * 32 + log.data.0.len() / 2).sum());
    for block in logs.chunk_by(|a, b| a.block_number == b.block_number) {
        let (height, hash) = (block[0].block_number.0, block[0].block_hash);
        let timestamp = block[0].block_timestamp.map_or(0, |time| time.0);
        for wire in block {
            if wire.block_hash != hash {
                return Err(Unusable::Mixed);
            }
            data.resize(wire.data.0.len() / 2, 0);
            hex::decode_to_slice(wire.data.0, &mut data).map_err(|error| {
                Unusable::Malformed(format!("a log of block {height} has bad data: {error}"))
            })?;
            let log = Log {
                log_index: wire.log_index.0,
                transaction_index: wire.transaction_index.0,
                transaction_hash: (&wire.transaction_hash.0).into(),
                address: (&wire.address.0).into(),
                topics: &wire.topics.words[..wire.topics.count],
                data: &data,
            };
            if filter.matches(&log) {
                if records.last_height() != Some(height) {
                    records.push_block(
                        &Header { height, hash: BlockHash(hash.0), parent_hash: None, timestamp },
                        &[],
                    );
                }
                log.write(&mut records, &mut scratch);
            }
        }
    }
    Ok(records)
}

/// Sorts logs and drops repeats. Where different logs of a block share an index, as on chains that count
/// within each transaction, that block's logs are numbered afresh in transaction order.
fn put_in_order(mut logs: Vec<WireLog<'_>>) -> Vec<WireLog<'_>> {
    logs.sort_by_key(|log| (log.block_number, log.log_index, log.transaction_index));
    let mut distinct: Vec<WireLog<'_>> = Vec::with_capacity(logs.len());
    for log in logs {
        let place = |log: &WireLog<'_>| (log.block_number, log.log_index, log.transaction_index);
        if !distinct.iter().rev().take_while(|kept| place(kept) == place(&log)).any(|kept| *kept == log) {
            distinct.push(log);
        }
    }
    for block in distinct.chunk_by_mut(|a, b| a.block_number == b.block_number) {
        if block.windows(2).any(|pair| pair[0].log_index == pair[1].log_index) {
            block.sort_by_key(|log| log.transaction_index);
            block.iter_mut().zip(0..).for_each(|(log, index)| log.log_index = Quantity(index));
        }
    }
    distinct
}
