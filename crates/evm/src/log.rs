//! A log as a record.

use alloy_primitives::{Address, B256, hex};
use counterfoil_core::records::{Record, Records, put_varint, take_varint};

/// One log, borrowed from its record.
///
/// A record holds the transaction's index (LEB128) and hash, the address, the number of topics (one
/// byte), the topics and the data, in that order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Log<'a> {
    /// Its index in its block.
    pub log_index: u64,
    /// Its transaction's index in the block.
    pub transaction_index: u64,
    /// Its transaction's hash.
    pub transaction_hash: &'a B256,
    /// The contract that emitted it.
    pub address: &'a Address,
    /// At most four.
    pub topics: &'a [[u8; 32]],
    /// The fields that are not indexed, ABI-encoded.
    pub data: &'a [u8],
}

impl<'a> Log<'a> {
    /// The log in `record`; `None` if it does not hold one.
    #[inline]
    pub fn read(record: Record<'a>) -> Option<Self> {
        let mut rest = record.bytes;
        let transaction_index = take_varint(&mut rest)?;
        let (transaction_hash, rest) = rest.split_first_chunk::<32>()?;
        let (address, rest) = rest.split_first_chunk::<20>()?;
        let (&topic_count, rest) = rest.split_first().filter(|(count, _)| **count <= 4)?;
        let (topics, data) = rest.split_at_checked(usize::from(topic_count) * 32)?;
        Some(Self {
            log_index: record.index,
            transaction_index,
            transaction_hash: transaction_hash.into(),
            address: address.into(),
            topics: topics.as_chunks().0,
            data,
        })
    }

    /// Adds this log to the last block of `records`. `scratch` saves an allocation for each log.
    #[inline]
    pub fn write(&self, records: &mut Records, scratch: &mut Vec<u8>) {
        scratch.clear();
        put_varint(scratch, self.transaction_index);
        let (hash, address) = (self.transaction_hash.as_slice(), self.address.as_slice());
        let topic_count = [self.topics.len() as u8];
        records.push_record(
            self.log_index,
            &[scratch, hash, address, &topic_count, self.topics.as_flattened(), self.data],
        );
    }

    /// The log as a node would show it, for the table of rejects.
    pub(crate) fn raw_json(&self) -> String {
        let topics: Vec<_> = self.topics.iter().map(hex::encode_prefixed).collect();
        serde_json::json!({
            "address": hex::encode_prefixed(self.address),
            "topics": topics,
            "data": hex::encode_prefixed(self.data),
            "transaction_hash": self.transaction_hash,
            "transaction_index": self.transaction_index,
        })
        .to_string()
    }
}
