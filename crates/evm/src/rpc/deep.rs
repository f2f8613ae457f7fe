//! Logs that prove themselves: each header against its hash, and its receipts against its receipts root.

use super::{
    failover::{Asked, Endpoints},
    fault::{Fault, Kind},
    node::{Node, hex},
};
use crate::{Log, LogFilter};
use alloy_primitives::{Address, B256, Bloom, Bytes, U64, U256, keccak256};
use alloy_rlp::Encodable;
use counterfoil_core::{
    BlockHash, Page, Query, Reader, Result, Span, Standing, async_trait,
    records::{Header, Records},
};
use futures::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use std::sync::Arc;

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

/// Pages whose blocks are each proven, and the parent of the next.
pub(super) struct DeepReader {
    pub endpoints: Arc<Endpoints>,
    pub filter: LogFilter,
    pub span: Span,
}

#[async_trait]
impl Reader for DeepReader {
    type Batch = Records;

    async fn next(&mut self) -> Result<Page<Records>> {
        let place = self.endpoints.checked().await?;
        let page = self.next_page(&self.endpoints.nodes[place]).await;
        let page = self.endpoints.judge(place, Asked::Blocks(self.span.after.next_height), page)?;
        self.span.pass(&page);
        Ok(page)
    }
}

impl DeepReader {
    async fn next_page(&self, node: &Arc<Node>) -> Result<Page<Records>, Fault> {
        let mut news = node.tip.news();
        let view = node.view().await?;
        let heights = self.span.after.next_height..self.span.limit_exclusive(&view.head());
        if heights.is_empty() {
            if let Some(anchor) = self.span.after.anchor()
                && node.standing(&view, anchor).await? != Standing::Canonical
            {
                return Err(Fault::forked());
            }
            node.tip.wait(&mut news).await;
        }
        let proving =
            Vec::from_iter(heights.take(BLOCKS_PER_PAGE as usize).map(|height| proven_block(node, height)));
        let proven: Vec<_> = stream::iter(proving).buffered(BLOCKS_IN_FLIGHT).try_collect().await?;
        let mut cursor = self.span.after;
        let mut records = Records::default();
        for block in proven.iter().flat_map(Records::blocks) {
            if !cursor.admits(block.header.parent_hash.unwrap_or_default()) {
                return Err(Fault::forked());
            }
            cursor = counterfoil_core::Cursor::after(block.header.id());
            records.copy_block(&block, |record| Query::matches(&self.filter, record));
        }
        let blocks = records.blocks().map(|block| block.header.id()).collect();
        Ok(Page::new(records, blocks, view.head()))
    }
}

async fn proven_block(node: &Node, height: u64) -> Result<Records, Fault> {
    let missing = || node.fault(Kind::UnknownBlock, &format!("has no block {height}, or not its receipts"));
    let call =
        async |method, params| node.client.call(method, &params, |result| node.read_value(result)).await;
    let header = call("eth_getBlockByNumber", json!([hex(height), false])).await?.ok_or_else(missing)?;
    let receipts = match call("eth_getBlockReceipts", json!([header["hash"]])).await {
        Err(fault) if fault.may_be_size() => {
            return Err(Fault::new(
                Kind::Fatal,
                format!("a deep check needs eth_getBlockReceipts, but {}", fault.text),
            ));
        }
        receipts => receipts?.ok_or_else(missing)?,
    };
    let what = match prove(&header, &receipts) {
        Ok(records) if records.last_height() == Some(height) => return Ok(records),
        Ok(_) => return Err(missing()),
        Err(Unproven::WrongReceipts) => {
            format!("sent receipts of block {height} that do not match its receipts root")
        }
        Err(Unproven::CannotJudge(why)) => {
            format!("has a block {height} that a deep check cannot judge: {why}")
        }
    };
    Err(node.fault(Kind::Fatal, &what))
}
