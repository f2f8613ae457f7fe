//! Real blocks, replayed as a node first saw them.

use crate::{Block, Chain, SimLog};
use alloy_primitives::{B256, hex};
use serde_json::Value;
use std::{
    collections::HashMap,
    io::{self, BufRead, BufReader},
    path::Path,
    sync::Arc,
};

/// A file of lines `{"block", "receipts"}` or `{"block", "logs"}`, gzipped or plain, in the order in which
/// the blocks were first seen. It may hold several branches.
pub struct Recording {
    /// The blocks, in the file's order.
    pub blocks: Vec<Arc<Block>>,
}

impl Recording {
    /// Reads the file at `path`.
    pub fn read(path: &Path) -> io::Result<Self> {
        let mut file = BufReader::new(std::fs::File::open(path)?);
        let lines: Box<dyn BufRead> = match file.fill_buf()?.starts_with(&[0x1f, 0x8b]) {
            true => Box::new(BufReader::new(flate2::bufread::MultiGzDecoder::new(file))),
            false => Box::new(file),
        };
        let block = |line: io::Result<String>| {
            let block = block(serde_json::from_str(&line?)?);
            block.map(Arc::new).ok_or_else(|| io::Error::other("a line is not a recorded block"))
        };
        Ok(Self { blocks: lines.lines().map(block).collect::<io::Result<_>>()? })
    }

    /// `chain` as the text of a recording.
    pub fn text(chain: &Chain) -> String {
        let line = |block: Arc<Block>| {
            let (number, time) = (format!("{:#x}", block.height), format!("{:#x}", block.timestamp));
            let header = serde_json::json!({"number": number, "hash": block.hash, "parentHash": block.parent_hash, "timestamp": time, "transactions": []});
            format!("{{\"block\":{header},\"logs\":{}}}\n", crate::replies::logs_json(&block))
        };
        chain.blocks().map(line).collect()
    }

    /// The chain after each new tip, in order. A replaced ancestor is recorded after its child, so it is
    /// looked for in the whole file.
    pub fn states(&self) -> Vec<Chain> {
        let by_hash: HashMap<_, _> = self.blocks.iter().map(|block| (block.hash, block)).collect();
        let mut tip_height = None;
        let tips = self.blocks.iter().filter(|block| {
            let is_new_tip = tip_height < Some(block.height);
            tip_height = tip_height.max(Some(block.height));
            is_new_tip
        });
        let chain = |tip: &Arc<Block>| {
            let branch = std::iter::successors(Some(tip), |block| by_hash.get(&block.parent_hash).copied());
            let mut blocks: Vec<_> = branch.cloned().collect();
            blocks.reverse();
            Chain::of_blocks(blocks)
        };
        tips.map(chain).collect()
    }
}

fn block(mut line: Value) -> Option<Block> {
    let receipts = line["receipts"].as_array().into_iter().flatten();
    let lists = receipts.map(|receipt| &receipt["logs"]).chain([&line["logs"]]);
    let logs = lists.filter_map(Value::as_array).flatten().map(log).collect::<Option<_>>()?;
    let mut header = line["block"].take();
    for transaction in
        header["transactions"].as_array_mut()?.iter_mut().filter(|transaction| transaction.is_object())
    {
        *transaction = transaction["hash"].take();
    }
    Some(Block {
        height: number(&header["number"])?,
        hash: word(&header["hash"])?,
        parent_hash: word(&header["parentHash"])?,
        timestamp: number(&header["timestamp"])?,
        logs,
        recorded_header: Some(header),
        ..Block::default()
    })
}

fn log(log: &Value) -> Option<SimLog> {
    Some(SimLog {
        address: log["address"].as_str()?.parse().ok()?,
        topics: log["topics"].as_array()?.iter().map(word).collect::<Option<_>>()?,
        data: hex::decode(log["data"].as_str()?).ok()?,
        transaction_index: number(&log["transactionIndex"])?,
        transaction_hash: word(&log["transactionHash"])?,
        log_index: number(&log["logIndex"])?,
    })
}

pub(crate) fn number(value: &Value) -> Option<u64> {
    u64::from_str_radix(value.as_str()?.strip_prefix("0x")?, 16).ok()
}

pub(crate) fn word(value: &Value) -> Option<B256> {
    value.as_str()?.parse().ok()
}
