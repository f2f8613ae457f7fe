//! A node's JSON. Logs that are spelled as the standard has it are read with no allocation for each. Any others are
//! first spelled afresh.

use crate::scalars::{Digits, Fixed, Quantity, Topics};
use alloy_primitives::{hex, keccak256};
use counterfoil_core::{BlockHash, records::Header, table::LATEST_TIME};
use serde::Deserialize;
use serde_json::{Map, Value, value::RawValue};
use std::ops::{Deref, Range};

/// A time that is too late for seconds is taken to be in a finer unit if that puts it in the years 2009 to 2099.
const LIKELY_TIMES: Range<u64> = 1_230_768_000..4_102_444_800;

/// A header, with what it says of its block's contents.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct BlockHeader {
    pub header: Header,
    pub bloom: Option<[u8; 256]>,
    /// `None` if it has no list of them, as in an announcement.
    pub has_transactions: Option<bool>,
    /// The hash of Polygon's state-sync transaction, if it lists one of the kind that no bloom covers.
    pub state_sync: Option<[u8; 32]>,
}

impl Deref for BlockHeader {
    type Target = Header;

    fn deref(&self) -> &Header {
        &self.header
    }
}

impl BlockHeader {
    /// Whether it stands for a height with no block.
    pub fn is_null_round(&self) -> bool {
        self.parent_hash == Some(self.hash)
    }

    /// Its bloom, unless that says nothing. Some nodes leave it empty for blocks that have logs.
    pub fn telling_bloom(&self) -> Option<&[u8; 256]> {
        self.bloom.as_ref().filter(|bloom| **bloom != [0; 256] || self.has_transactions == Some(false))
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct WireHeader<'a> {
    number: Value,
    hash: Value,
    parent_hash: Value,
    timestamp: Value,
    logs_bloom: Value,
    #[serde(borrow)]
    transactions: Option<&'a RawValue>,
}

impl WireHeader<'_> {
    /// Fails, naming the block and the field, if one that is needed cannot be read.
    pub fn read(&self) -> Result<BlockHeader, String> {
        let height = quantity(&self.number).ok_or_else(|| unreadable("a header", "number", &self.number))?;
        let fault = |field, value| unreadable(&format!("the header of block {height}"), field, value);
        let hash = BlockHash(fixed(&self.hash).ok_or_else(|| fault("hash", &self.hash))?);
        let time = quantity(&self.timestamp).and_then(in_seconds);
        let header = Header {
            height,
            hash,
            parent_hash: fixed(&self.parent_hash).filter(|hash| *hash != [0; 32]).map(BlockHash),
            timestamp: time.ok_or_else(|| fault("timestamp", &self.timestamp))?,
        };
        let transactions = self.transactions.map(RawValue::get).filter(|list| list.starts_with('['));
        let state_sync_hash =
            || keccak256([b"matic-bor-receipt-", &height.to_be_bytes()[..], &hash.0].concat()).0;
        let is_listed = |hash: &[u8; 32]| transactions.is_some_and(|list| list.contains(&hex::encode(hash)));
        Ok(BlockHeader {
            header,
            bloom: fixed(&self.logs_bloom),
            has_transactions: transactions.map(|list| list.contains('"')),
            state_sync: height.is_multiple_of(16).then(state_sync_hash).filter(is_listed),
        })
    }
}

/// `time` in seconds since 1970, if it is in those, or plainly in milli-, micro- or nanoseconds.
pub(super) fn in_seconds(time: u64) -> Option<u64> {
    let mut in_finer_units =
        [1_000, 1_000_000, 1_000_000_000].into_iter().map(|per_second| time / per_second);
    (time <= LATEST_TIME).then_some(time).or_else(|| in_finer_units.find(|time| LIKELY_TIMES.contains(time)))
}

#[derive(Deserialize)]
pub(crate) struct WireReceipt<'a> {
    #[serde(borrow)]
    pub logs: Vec<WireLog<'a>>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "camelCase")]
pub(crate) struct WireLog<'a> {
    pub block_number: Quantity,
    pub log_index: Quantity,
    pub transaction_index: Quantity,
    pub block_hash: Fixed<32>,
    pub block_timestamp: Option<Quantity>,
    pub transaction_hash: Fixed<32>,
    pub address: Fixed<20>,
    pub topics: Topics,
    #[serde(borrow)]
    pub data: Digits<'a>,
    pub removed: Option<bool>,
}

/// Why a node's logs cannot be used.
#[derive(Debug)]
pub(crate) enum Unusable {
    /// They come from two branches.
    Mixed,
    Malformed(String),
}

/// `logs` as the standard spells them. One that cannot be read is left out unless it `may_be_wanted`, going by its
/// height and its address as far as those can be read.
pub(super) fn respell(
    logs: &[Value],
    may_be_wanted: impl Fn(Option<u64>, Option<[u8; 20]>) -> bool,
) -> Result<Vec<u8>, Unusable> {
    let mut respelled = Vec::new();
    for log in logs.iter().filter(|log| !is_true(&log["removed"])) {
        match respell_log(log) {
            Ok(log) => respelled.push(log),
            Err(_) if !may_be_wanted(quantity(&log["blockNumber"]), address(&log["address"])) => {}
            Err(field) => {
                let block = quantity(&log["blockNumber"]).map(|height| format!("a log of block {height}"));
                return Err(Unusable::Malformed(unreadable(
                    block.as_deref().unwrap_or("a log"),
                    field,
                    &log[field],
                )));
            }
        }
    }
    Ok(Value::from(respelled).to_string().into_bytes())
}

/// Fails with the name of the field that cannot be read.
fn respell_log(log: &Value) -> Result<Value, &'static str> {
    type Respell = fn(&Value) -> Option<Value>;
    let number: Respell = |value| quantity(value).map(Value::from);
    let hash: Respell = |value| fixed::<32>(value).map(|hash| hex::encode_prefixed(hash).into());
    let fields: [(&str, Respell); 8] = [
        ("blockNumber", number),
        ("blockHash", hash),
        ("logIndex", number),
        ("transactionIndex", number),
        ("transactionHash", hash),
        ("address", |value| address(value).map(|address| hex::encode_prefixed(address).into())),
        ("topics", topics),
        ("data", data),
    ];
    let mut respelled = Map::new();
    for (field, respell) in fields {
        respelled.insert(field.into(), respell(&log[field]).ok_or(field)?);
    }
    // A time that cannot be read comes from the header instead.
    respelled.extend(number(&log["blockTimestamp"]).map(|time| ("blockTimestamp".into(), time)));
    Ok(respelled.into())
}

fn unreadable(what: &str, field: &str, value: &Value) -> String {
    format!("{what} has a `{field}` that cannot be read: {:.80}", value.to_string())
}

fn is_true(value: &Value) -> bool {
    *value == true || *value == "true" || quantity(value) == Some(1)
}

/// The digits after `0x`, or after the `xdc` of that chain's addresses, or with no prefix.
fn digits(value: &Value) -> Option<&str> {
    let text = value.as_str()?.trim();
    Some(["0x", "0X", "xdc", "XDC"].iter().find_map(|prefix| text.strip_prefix(prefix)).unwrap_or(text))
}

/// A number below 2^63: hex after its `0x`, or else decimal.
pub(super) fn quantity(value: &Value) -> Option<u64> {
    let number = match value.as_str().map(str::trim) {
        Some("0x") => 0,
        Some(text) if text.starts_with("0x") || text.starts_with("0X") => {
            u64::from_str_radix(&text[2..], 16).ok()?
        }
        Some(text) => text.parse().ok()?,
        None => value.as_u64()?,
    };
    (number >> 63 == 0).then_some(number)
}

pub(super) fn fixed<const N: usize>(value: &Value) -> Option<[u8; N]> {
    hex::decode_to_array(digits(value).filter(|digits| digits.len() == N * 2)?).ok()
}

/// Some nodes pad an address to a word.
fn address(value: &Value) -> Option<[u8; 20]> {
    fixed(value).or_else(|| fixed::<32>(value)?.strip_prefix(&[0; 12])?.try_into().ok())
}

fn topics(value: &Value) -> Option<Value> {
    let mut list = if value.is_null() { &[][..] } else { value.as_array()? };
    // Some nodes fill the list up to four.
    while let [rest @ .., last] = list
        && (last.is_null() || digits(last) == Some(""))
    {
        list = rest;
    }
    let topic = |topic: &Value| {
        // Some write a topic as a number, with no zeros in front. Any other short one may have been cut.
        let digits = digits(topic)
            .filter(|digits| digits.len() == 64 || *digits == "0" || !digits.starts_with('0'))?;
        let word = format!("0x{digits:0>64}").into();
        fixed::<32>(&word).map(|_| word)
    };
    list.iter().map(topic).collect::<Option<Value>>().filter(|_| list.len() <= 4)
}

fn data(value: &Value) -> Option<Value> {
    // `0x0` is how some nodes write no data.
    let digits = if value.is_null() { "" } else { digits(value)? };
    let bytes = hex::decode(if digits == "0" { "" } else { digits }).ok()?;
    Some(hex::encode_prefixed(bytes).into())
}
