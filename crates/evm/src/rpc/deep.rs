//! Logs that prove themselves: each header against its hash, and its receipts against its receipts root.

use super::{
    client::SINGLE_BLOCK_ANSWER_BYTES,
    fault::Kind,
    fetch::{Fetched, Fetcher},
    node::{View, hex},
};
use crate::Log;
use alloy_primitives::{Address, B256, Bloom, Bytes, U64, U256, keccak256};
use alloy_rlp::Encodable;
use counterfoil_core::{
    BlockHash, Error, Result,
    records::{Header, Records},
};
use futures::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use std::ops::Range;

const BLOCKS_PER_PAGE: u64 = 32;
const BLOCKS_IN_FLIGHT: usize = 8;
/// A header's fields in their encoded order, each with whether it is a number. Later forks added the last ones.
const HEADER_FIELDS: [(&str, bool); 21] = [
    ("parentHash", false),
    ("sha3Uncles", false),
    ("miner", false),
    ("stateRoot", false),
    ("transactionsRoot", false),
    ("receiptsRoot", false),
    ("logsBloom", false),
    ("difficulty", true),
    ("number", true),
    ("gasLimit", true),
    ("gasUsed", true),
    ("timestamp", true),
    ("extraData", false),
    ("mixHash", false),
    ("nonce", false),
    ("baseFeePerGas", true),
    ("withdrawalsRoot", false),
    ("blobGasUsed", true),
    ("excessBlobGas", true),
    ("parentBeaconBlockRoot", false),
    ("requestsHash", false),
];
/// The newest of Ethereum's types of transaction.
const LAST_TYPE: u8 = 4;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Receipt {
    #[serde(default)]
    r#type: U64,
    status: Option<U64>,
    /// In place of the status, before Byzantium.
    root: Option<Bytes>,
    cumulative_gas_used: U64,
    transaction_hash: B256,
    logs: Vec<ReceiptLog>,
}

#[derive(Deserialize)]
struct ReceiptLog {
    address: Address,
    topics: Vec<B256>,
    data: Bytes,
}

/// Why a block's logs are not proven.
#[derive(Debug, PartialEq)]
pub enum Unproven {
    /// It is not encoded as on Ethereum, or else has been altered. There is no telling which.
    CannotJudge(String),
    /// Its header is sound, and does not commit to these receipts.
    WrongReceipts,
}

fn rlp(item: impl Encodable) -> Vec<u8> {
    alloy_rlp::encode(item)
}

fn rlp_list(items: impl IntoIterator<Item = Vec<u8>>) -> Vec<u8> {
    let (payload, mut out) = (Vec::from_iter(items).concat(), Vec::new());
    alloy_rlp::Header { list: true, payload_length: payload.len() }.encode(&mut out);
    [out, payload].concat()
}

fn sound_header(json: &Value) -> Option<Header> {
    let field = |(name, is_number): &(&str, bool)| {
        let text = json[*name].as_str()?;
        if *is_number {
            text.parse::<U256>().ok().map(|number| rlp(&number.to_be_bytes_trimmed_vec()[..]))
        } else {
            text.parse::<Bytes>().ok().map(|bytes| rlp(&bytes[..]))
        }
    };
    let (hash, number) = (keccak256(rlp_list(HEADER_FIELDS.iter().map_while(field))), |name: &str| {
        json[name].as_str()?.parse::<U64>().ok().map(|number| number.to::<u64>())
    });
    let header = Header {
        height: number("number")?,
        hash: BlockHash(hash.0),
        parent_hash: json["parentHash"].as_str()?.parse().ok(),
        timestamp: number("timestamp")?,
    };
    (json["hash"].as_str()?.parse() == Ok(hash) && header.height >> 63 == 0).then_some(header)
}

impl Receipt {
    fn encoded(&self) -> Vec<u8> {
        let mut bloom = Bloom::ZERO;
        self.logs.iter().for_each(|log| bloom.accrue_raw_log(log.address, &log.topics));
        let log = |log: &ReceiptLog| {
            rlp_list([
                rlp(&log.address[..]),
                rlp_list(log.topics.iter().map(|topic| rlp(&topic[..]))),
                rlp(&log.data[..]),
            ])
        };
        let outcome = self
            .root
            .as_ref()
            .filter(|root| root.len() == 32)
            .map_or_else(|| rlp(self.status.unwrap_or_default().to::<u64>()), |root| rlp(&root[..]));
        let body = rlp_list([
            outcome,
            rlp(self.cumulative_gas_used.to::<u64>()),
            rlp(&bloom[..]),
            rlp_list(self.logs.iter().map(log)),
        ]);
        Some(self.r#type.byte(0)).filter(|kind| *kind > 0).into_iter().chain(body).collect()
    }
}

/// Every log of a block, if its `header` hashes to its own hash and commits to `receipts`, both in a node's JSON.
/// A log's place follows from the receipts' order. Its transaction's hash is taken on trust.
pub fn prove(header: &Value, receipts: &Value) -> Result<Records, Unproven> {
    let cannot_judge = |why: &str| Unproven::CannotJudge(why.into());
    let sound = sound_header(header)
        .ok_or_else(|| cannot_judge("its header does not hash to its hash in Ethereum's encoding"))?;
    let receipts = Vec::<Receipt>::deserialize(receipts)
        .map_err(|error| cannot_judge(&format!("its receipts are not like Ethereum's: {error}")))?;
    if receipts.iter().any(|receipt| {
        receipt.r#type > U64::from(LAST_TYPE) || receipt.logs.iter().any(|log| log.topics.len() > 4)
    }) {
        return Err(cannot_judge("it has a type of transaction that Ethereum does not"));
    }
    let root = alloy_trie::root::ordered_trie_root_with_encoder(&receipts, |receipt, out| {
        out.extend(receipt.encoded())
    });
    if header["receiptsRoot"].as_str().and_then(|text| text.parse().ok()) != Some(root) {
        return Err(Unproven::WrongReceipts);
    }
    let (mut records, mut scratch) = (Records::default(), Vec::new());
    records.push_block(&sound, &[]);
    let logs = receipts.iter().zip(0..).flat_map(|(receipt, place)| {
        receipt.logs.iter().map(move |log| (&receipt.transaction_hash, place, log))
    });
    for ((transaction_hash, transaction_index, log), log_index) in logs.zip(0..) {
        let topics = Vec::from_iter(log.topics.iter().map(|topic| topic.0));
        Log {
            log_index,
            transaction_index,
            transaction_hash,
            address: &log.address,
            topics: &topics,
            data: &log.data,
        }
        .write(&mut records, &mut scratch);
    }
    Ok(records)
}

impl Fetcher {
    /// A page of the first of `heights`, each block proven and the parent of the next.
    pub async fn proven(&self, heights: Range<u64>, view: View) -> Result<Fetched> {
        let blocks =
            Vec::from_iter(heights.take(BLOCKS_PER_PAGE as usize).map(|height| self.proven_block(height)));
        let blocks: Vec<_> = stream::iter(blocks).buffered(BLOCKS_IN_FLIGHT).try_collect().await?;
        self.linked_page(blocks.iter().flat_map(Records::blocks), view)
    }

    async fn proven_block(&self, height: u64) -> Result<Records> {
        let client = &self.node.client;
        let missing =
            || client.fault(Kind::UnknownBlock, &format!("has no block {height}, or not its receipts"));
        let header: Value =
            client.call("eth_getBlockByNumber", json!([hex(height), false])).await?.ok_or_else(missing)?;
        let answer = client
            .send("eth_getBlockReceipts", &[json!([header["hash"]])], SINGLE_BLOCK_ANSWER_BYTES)
            .await?;
        let receipts = match client.result::<Value>(&answer) {
            Err(fault) if fault.may_be_size() => {
                return Err(Error::Refused(format!(
                    "a deep check needs eth_getBlockReceipts, but {}",
                    fault.text
                )));
            }
            receipts => receipts?.ok_or_else(missing)?,
        };
        let what = match prove(&header, &receipts) {
            Ok(records) if records.last_height() == Some(height) => return Ok(records),
            Ok(_) => return Err(missing().into()),
            Err(Unproven::WrongReceipts) => {
                format!("sent receipts of block {height} that do not match its receipts root")
            }
            Err(Unproven::CannotJudge(why)) => {
                format!("has a block {height} that a deep check cannot judge: {why}")
            }
        };
        Err(Error::Refused(client.describe(&what)))
    }
}
