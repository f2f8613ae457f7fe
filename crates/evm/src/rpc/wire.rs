//! A node's JSON, read with no allocation for each log.

use crate::{Log, LogFilter};
use alloy_primitives::hex;
use counterfoil_core::{
    BlockHash,
    records::{Header, Records},
};
use serde::{
    Deserialize, Deserializer,
    de::{self, SeqAccess, Visitor},
};
use std::fmt;

/// The digits of a `0x` string, not yet checked.
#[derive(Clone, Copy, PartialEq)]
struct Digits<'a>(&'a [u8]);

impl<'de: 'a, 'a> Deserialize<'de> for Digits<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // As bytes, because hex needs no check for UTF-8.
        let text = <&[u8]>::deserialize(deserializer)?;
        text.strip_prefix(b"0x").map(Self).ok_or_else(|| de::Error::custom("a string lacks its 0x"))
    }
}

#[derive(Clone, Copy, PartialEq)]
struct Fixed<const N: usize>([u8; N]);

impl<'de, const N: usize> Deserialize<'de> for Fixed<N> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        hex::decode_to_array(Digits::deserialize(deserializer)?.0).map(Self).map_err(de::Error::custom)
    }
}

/// A number below 2^63: hex in a string or, from some nodes, a plain JSON number.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Quantity(pub u64);

impl<'de> Deserialize<'de> for Quantity {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Expected;
        impl Visitor<'_> for Expected {
            type Value = Quantity;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a hex number below 2^63")
            }

            fn visit_u64<E: de::Error>(self, value: u64) -> Result<Quantity, E> {
                i64::try_from(value).map(|_| Quantity(value)).map_err(E::custom)
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Quantity, E> {
                match text.strip_prefix("0x").and_then(|digits| u64::from_str_radix(digits, 16).ok()) {
                    Some(value) => self.visit_u64(value),
                    None => Err(E::invalid_value(de::Unexpected::Str(text), &self)),
                }
            }
        }
        deserializer.deserialize_any(Expected)
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Topics {
    words: [[u8; 32]; 4],
    count: usize,
}

impl<'de> Deserialize<'de> for Topics {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de> Visitor<'de> for Topics {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("at most four topics")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(Fixed(word)) = items.next_element()? {
            *self.words.get_mut(self.count).ok_or_else(|| de::Error::custom("a log has five topics"))? = word;
            self.count += 1;
        }
        Ok(self)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct WireHeader {
    number: Quantity,
    hash: Fixed<32>,
    parent_hash: Fixed<32>,
    timestamp: Quantity,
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
    logs.retain(|log| log.removed != Some(true));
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
