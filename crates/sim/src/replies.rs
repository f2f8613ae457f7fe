//! What an honest node says to each call.

use crate::{
    Block, Chain, History, NodeLimits, Refusal, SimLog,
    recording::{number, word},
};
use alloy_primitives::{Address, B256, Bloom, hex};
use serde_json::{Value, json};
use std::{collections::HashSet, io::Write, sync::Arc};

pub(crate) fn put(out: &mut Vec<u8>, text: impl std::fmt::Display) {
    write!(out, "{text}").expect("writing to memory");
}

/// A block's logs as JSON objects, each with a comma after it, and where each one ends.
#[derive(Debug)]
pub(crate) struct Rendered {
    json: Vec<u8>,
    ends: Vec<usize>,
}

type Answer = Result<(), Refusal>;

pub(crate) struct Answerer<'a> {
    pub chain: &'a Chain,
    pub limits: NodeLimits,
    pub out: &'a mut Vec<u8>,
}

impl Answerer<'_> {
    pub fn answer(mut self, method: &str, params: &Value) -> Answer {
        let result = match method {
            "eth_chainId" => quantity(self.chain.id),
            "eth_blockNumber" => quantity(self.chain.tip_height()),
            "eth_getBlockByNumber" | "eth_getBlockByHash" => self.header(self.height(&params[0])?),
            "eth_getBlockReceipts" => return self.receipts(self.height(&params[0])?),
            "eth_getTransactionReceipt" => self.receipt(word(&params[0])),
            "eth_getLogs" => return self.logs(&params[0]),
            _ => return Err(Refusal::new(-32601, format!("the method {method} does not exist"))),
        };
        put(self.out, result);
        Ok(())
    }

    /// The height that a tag, a number or a hash stands for.
    fn height(&self, block: &Value) -> Result<Option<u64>, Refusal> {
        let height = match block.as_str() {
            None | Some("latest" | "pending") => Some(self.chain.tip_height()),
            Some("earliest") => Some(0),
            Some("finalized" | "safe") if self.chain.finality_depth.is_none() => {
                return Err(Refusal::new(-32602, "invalid block tag"));
            }
            Some("finalized" | "safe") => self.chain.finalized_height(),
            Some(text) if text.len() == 66 => word(block).and_then(|hash| self.chain.height_of(hash)),
            Some(_) => number(block),
        };
        match self.limits.history {
            History::Newest(blocks)
                if height.is_some_and(|height| height + blocks <= self.chain.tip_height()) =>
            {
                let words = "Archive, Debug and Trace requests are not available on your current plan.";
                Err(Refusal { status: 403, ..Refusal::new(-32002, words) })
            }
            History::From(first) if height.is_some_and(|height| height < first) => {
                Err(Refusal::new(4444, "pruned history unavailable"))
            }
            _ => Ok(height),
        }
    }

    pub fn header(&self, height: Option<u64>) -> Value {
        let wants_logs = |height| self.limits.true_blooms || self.chain.is_stored(height);
        let block = |height| {
            if wants_logs(height) {
                self.chain.block(height)
            } else {
                self.chain.header(height).map(Arc::new)
            }
        };
        let Some(block) = height.and_then(block) else { return Value::Null };
        if let Some(recorded) = &block.recorded_header {
            return recorded.clone();
        }
        let bloom = block.bloom.get_or_init(|| {
            let mut bloom = if self.limits.true_blooms { Bloom::ZERO } else { Bloom::repeat_byte(0xff) };
            block.logs.iter().for_each(|log| bloom.accrue_raw_log(log.address, &log.topics));
            bloom
        });
        let mut transactions: Vec<_> = block.logs.iter().map(|log| log.transaction_hash).collect();
        transactions.dedup();
        json!({
            "number": quantity(block.height), "hash": block.hash, "parentHash": block.parent_hash,
            "timestamp": quantity(block.timestamp), "logsBloom": bloom, "transactions": transactions,
            "miner": Address::ZERO, "stateRoot": B256::ZERO, "transactionsRoot": B256::ZERO, "receiptsRoot": B256::ZERO,
            "sha3Uncles": B256::ZERO, "mixHash": B256::ZERO, "nonce": "0x0000000000000000", "extraData": "0x", "uncles": [],
            "difficulty": "0x0", "totalDifficulty": "0x0", "gasLimit": "0x1c9c380", "gasUsed": "0x0", "size": "0x400",
            "baseFeePerGas": "0x1",
        })
    }

    /// It searches the whole chain, so it is for short ones.
    fn receipt(&self, hash: Option<B256>) -> Value {
        let Some(block) =
            self.chain.blocks().find(|block| block.logs.iter().any(|log| Some(log.transaction_hash) == hash))
        else {
            return Value::Null;
        };
        let mut logs: Vec<Value> = serde_json::from_str(&logs_json(&block)).expect("a list of logs");
        logs.retain(|log| word(&log["transactionHash"]) == hash);
        json!({"logs": logs})
    }

    fn receipts(&mut self, height: Option<u64>) -> Answer {
        let Some(block) = height.and_then(|height| self.chain.block(height)) else {
            put(self.out, "null");
            return Ok(());
        };
        self.out.push(b'[');
        if block.logs.is_empty()
            && block.recorded_header.as_ref().is_some_and(|header| !header["transactions"][0].is_null())
        {
            self.out.extend(br#"{"status":"0x1","logs":[]}"#);
        }
        for logs in block.logs.chunk_by(|a, b| a.transaction_index == b.transaction_index) {
            let (hash, index) = (logs[0].transaction_hash, logs[0].transaction_index);
            put(
                self.out,
                format_args!(
                    r#"{{"blockHash":"{}","blockNumber":"{:#x}","transactionHash":"{hash}","transactionIndex":"{index:#x}","status":"0x1","logs":["#,
                    block.hash, block.height
                ),
            );
            let place = block_fields(&block, self.limits.stamps_logs);
            logs.iter().for_each(|log| write_log(self.out, &place, log));
            close_list(self.out);
            self.out.extend(b"},");
        }
        close_list(self.out);
        Ok(())
    }

    fn logs(&mut self, filter: &Value) -> Answer {
        let unknown = || Refusal::new(-32000, "unknown block");
        let (first, last) = match filter.get("blockHash") {
            Some(hash) => self.height(hash)?.map(|height| (height, height)).ok_or_else(unknown)?,
            None => self
                .height(&filter["fromBlock"])?
                .zip(self.height(&filter["toBlock"])?)
                .ok_or_else(unknown)?,
        };
        if last > self.chain.tip_height() && !self.limits.clamps_ranges {
            return Err(Refusal::new(-32602, "block range extends beyond current head block"));
        }
        if last.saturating_sub(first) >= self.limits.span_blocks {
            return Err((self.limits.span_refusal)(self.limits.span_blocks));
        }
        let wanted = Wanted::new(&filter["address"], [0, 1, 2, 3].map(|place| &filter["topics"][place]));
        let is_wanted = |log: &SimLog| wanted.matches(log);

        let mut count = 0;
        self.out.push(b'[');
        for block in (first..=last)
            .filter_map(|height| self.chain.block(height))
            .filter(|block| !block.logs.is_empty())
        {
            let room = self.limits.silent_results.saturating_sub(count);
            count += block.logs.iter().filter(|log| is_wanted(log)).count();
            if count > self.limits.results {
                return Err((self.limits.results_refusal)(self.limits.results));
            }
            let place = block_fields(&block, self.limits.stamps_logs);
            let is_kept = self.limits.stamps_logs && self.chain.is_stored(block.height);
            let rendered = is_kept.then(|| block.rendered.get_or_init(|| render(&block, &place)));
            for (index, log) in block.logs.iter().enumerate().filter(|(_, log)| is_wanted(log)).take(room) {
                match rendered {
                    Some(Rendered { json, ends }) => self.out.extend_from_slice(
                        &json[index.checked_sub(1).map_or(0, |before| ends[before])..ends[index]],
                    ),
                    None => write_log(self.out, &place, log),
                }
            }
        }
        close_list(self.out);
        Ok(())
    }
}

/// The addresses and topics that a request allows. An empty set allows any.
pub(crate) struct Wanted(HashSet<Address>, [Vec<B256>; 4]);

impl Wanted {
    pub fn new(addresses: &Value, topics: [&Value; 4]) -> Self {
        fn each<T: std::str::FromStr, C: FromIterator<T>>(value: &Value) -> C {
            let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            values.iter().filter_map(|value| value.as_str()?.parse().ok()).collect()
        }
        Self(each::<Address, _>(addresses), topics.map(each::<B256, _>))
    }

    pub fn matches(&self, log: &SimLog) -> bool {
        let allows = |(place, allowed): (usize, &Vec<B256>)| {
            allowed.is_empty() || log.topics.get(place).is_some_and(|topic| allowed.contains(topic))
        };
        (self.0.is_empty() || self.0.contains(&log.address)) && self.1.iter().enumerate().all(allows)
    }
}

fn quantity(number: u64) -> Value {
    format!("{number:#x}").into()
}

pub(crate) fn close_list(out: &mut Vec<u8>) {
    out.pop_if(|last| *last == b',');
    out.push(b']');
}

fn render(block: &Block, block_fields: &str) -> Rendered {
    let mut json = Vec::new();
    let end = |log| {
        write_log(&mut json, block_fields, log);
        json.len()
    };
    let ends = block.logs.iter().map(end).collect();
    Rendered { json, ends }
}

/// A block's logs as a JSON list.
pub(crate) fn logs_json(block: &Block) -> String {
    let mut json = [b"[", &render(block, &block_fields(block, false)).json[..]].concat();
    close_list(&mut json);
    String::from_utf8(json).expect("JSON is text")
}

/// The fields that all of a block's logs share.
fn block_fields(block: &Block, stamped: bool) -> String {
    let stamp =
        if stamped { format!(r#","blockTimestamp":"{:#x}""#, block.timestamp) } else { String::new() };
    format!(
        r#""blockHash":"{}","blockNumber":"{:#x}"{stamp}"#,
        hex::encode_prefixed(block.hash),
        block.height
    )
}

pub(crate) fn put_hex(out: &mut Vec<u8>, before: &str, bytes: &[u8], after: &str) {
    out.extend_from_slice(before.as_bytes());
    let start = out.len();
    out.resize(start + bytes.len() * 2, 0);
    hex::encode_to_slice(bytes, &mut out[start..]).expect("two digits for each byte");
    out.extend_from_slice(after.as_bytes());
}

fn write_log(out: &mut Vec<u8>, block_fields: &str, log: &SimLog) {
    put_hex(out, r#"{"address":"0x"#, log.address.as_slice(), r#"","topics":["#);
    log.topics.iter().for_each(|topic| put_hex(out, r#""0x"#, topic.as_slice(), r#"","#));
    close_list(out);
    put_hex(out, r#","data":"0x"#, &log.data, r#"","#);
    out.extend_from_slice(block_fields.as_bytes());
    put_hex(out, r#","transactionHash":"0x"#, log.transaction_hash.as_slice(), "");
    put(
        out,
        format_args!(
            r#"","transactionIndex":"{:#x}","logIndex":"{:#x}","removed":false}},"#,
            log.transaction_index, log.log_index
        ),
    );
}
