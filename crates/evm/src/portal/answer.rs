//! The body of a 200: lines, each checked before it counts.

use super::server::{Ask, Server};
use crate::{
    Log,
    scalars::{Digits, Fixed, Quantity, Topics},
};
use alloy_primitives::hex;
use counterfoil_core::{
    Batch, BlockHash, BlockRef, Cursor, Error, Head, Page, Result,
    records::{Header, Records},
};
use counterfoil_net::Response;
use serde::Deserialize;

/// A run of blocks ends once its records reach this size.
const RUN_BYTES: usize = 1 << 20;
const MOST_LINE_BYTES: usize = 256 << 20;

#[derive(Deserialize)]
struct Line<'a> {
    header: LineHeader,
    #[serde(borrow, default)]
    logs: Vec<LineLog<'a>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct LineHeader {
    number: Quantity,
    hash: Fixed<32>,
    parent_hash: Fixed<32>,
    timestamp: Quantity,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct LineLog<'a> {
    log_index: Quantity,
    transaction_index: Quantity,
    transaction_hash: Fixed<32>,
    address: Fixed<20>,
    topics: Topics,
    #[serde(borrow)]
    data: Digits<'a>,
}

/// Whole blocks, and where they end.
pub(super) struct Run {
    pub records: Records,
    pub end: Cursor,
}

impl Run {
    pub fn into_page(self, mut head: Head) -> Result<Page<Records>> {
        let end_height = self.end.next_height - 1;
        head.tip_height = head.tip_height.max(end_height);
        let blocks = Vec::from_iter(self.records.blocks().map(|block| block.header.id()));
        let is_final = |height| Some(height) <= head.finalized_height();
        let contradicts = |finalized: BlockRef| {
            blocks.iter().any(|block| block.height == finalized.height && *block != finalized)
        };
        if head.finalized.is_some_and(contradicts)
            || (self.end.parent_hash.is_none() && !is_final(end_height))
        {
            return Err(Error::Unanchored);
        }
        let named = blocks
            .iter()
            .copied()
            .filter(|block| !is_final(block.height) || Some(block) == blocks.last())
            .collect();
        Ok(Page {
            batch: self.records,
            blocks: named,
            unmarked_end_height: self.end.parent_hash.is_none().then_some(end_height),
            head,
        })
    }
}

pub(super) struct Lines {
    /// `None` once it has ended.
    response: Option<Response>,
    ask: Ask,
    /// Just past the last good line.
    cursor: Cursor,
    /// The start of a line whose end has not come.
    partial: Vec<u8>,
    scratch: [Vec<u8>; 2],
}

impl Lines {
    pub fn new(response: Response, ask: Ask) -> Self {
        Self {
            response: Some(response),
            cursor: ask.after,
            ask,
            partial: Vec::new(),
            scratch: Default::default(),
        }
    }

    /// The next blocks; `None` at the body's end, which says nothing of the range's.
    ///
    /// A body that is cut or stalls has merely ended, unless it has given nothing: that is an error.
    pub async fn next(&mut self, server: &Server) -> Result<Option<Run>> {
        let (mut records, before) = (Records::default(), self.cursor);
        while let Some(response) = self.response.as_mut().filter(|_| records.size_bytes() < RUN_BYTES) {
            let (chunk, mut line) =
                (server.patiently(response.chunk()).await, std::mem::take(&mut self.partial));
            let Ok(Some(chunk)) = chunk else {
                self.response = None;
                // The last line may lack its newline.
                if serde_json::from_slice::<serde::de::IgnoredAny>(&line).is_ok() {
                    self.take(&line, &mut records, server)?;
                }
                if self.cursor == self.ask.after {
                    return Err(chunk.err().unwrap_or_else(|| {
                        server.remote.unavailable(format!(
                            "sent no whole block when asked for block {}",
                            before.next_height
                        ))
                    }));
                }
                break;
            };
            let mut start = 0;
            for end in memchr::memchr_iter(b'\n', &chunk) {
                line.extend_from_slice(&chunk[start..end]);
                self.take(&line, &mut records, server)?;
                line.clear();
                start = end + 1;
            }
            line.extend_from_slice(&chunk[start..]);
            if line.len() > MOST_LINE_BYTES {
                return Err(
                    self.malformed(server, format!("it is longer than {} MiB", MOST_LINE_BYTES >> 20))
                );
            }
            self.partial = line;
        }
        Ok((self.cursor != before).then_some(Run { records, end: self.cursor }))
    }

    fn malformed(&self, server: &Server, cause: impl std::fmt::Display) -> Error {
        server.remote.unavailable(format!(
            "sent a malformed line where block {} or a later one was due: {cause}",
            self.cursor.next_height
        ))
    }

    fn take(&mut self, line: &[u8], records: &mut Records, server: &Server) -> Result<()> {
        if line.trim_ascii().is_empty() {
            return Ok(());
        }
        let Line { header, logs } =
            serde_json::from_slice(line).map_err(|error| self.malformed(server, error))?;
        // A Counterfoil index sends zeros for a hash that it does not keep.
        let [hash, parent_hash] = [header.hash, header.parent_hash]
            .map(|hash| Some(BlockHash(hash.0)).filter(|hash| *hash != BlockHash::default()));
        let height = header.number.0;
        if height < self.cursor.next_height || !self.ask.heights().contains(&height) {
            return Err(self.malformed(
                server,
                format!("it is block {height}, which is out of order or was not asked for"),
            ));
        }
        if height == self.cursor.next_height && parent_hash.is_some_and(|parent| !self.cursor.admits(parent))
        {
            return Err(Error::Unanchored);
        }
        if !logs.is_sorted_by(|a, b| a.log_index < b.log_index) || (hash.is_none() && !logs.is_empty()) {
            return Err(self.malformed(server, format!("block {height} has logs out of order, or no hash")));
        }
        hash.into_iter().for_each(|hash| {
            records.push_block(&Header { height, hash, parent_hash, timestamp: header.timestamp.0 }, &[])
        });
        for wire in &logs {
            let [data, scratch] = &mut self.scratch;
            data.resize(wire.data.0.len() / 2, 0);
            if let Err(error) = hex::decode_to_slice(wire.data.0, data) {
                return Err(self.malformed(server, format!("a log of block {height} has bad data: {error}")));
            }
            let log = Log {
                log_index: wire.log_index.0,
                transaction_index: wire.transaction_index.0,
                transaction_hash: (&wire.transaction_hash.0).into(),
                address: (&wire.address.0).into(),
                topics: &wire.topics.words[..wire.topics.count],
                data,
            };
            if self.ask.filter.as_ref().is_some_and(|filter| filter.matches(&log)) {
                log.write(records, scratch);
            }
        }
        self.cursor = Cursor { next_height: height + 1, parent_hash: hash };
        Ok(())
    }
}
