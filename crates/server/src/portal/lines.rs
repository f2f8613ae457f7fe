//! One snapshot's answer to a query.

use super::query::Query;
use counterfoil_core::{
    BlockHash, BlockRef, Position, Result, Standing,
    json::Json,
    records::{Block, Header, Records},
};
use counterfoil_evm::{Log, LogFilter};
use counterfoil_index::{Found, Prepared, Snapshot};
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

/// The most blocks that an answer sends whether or not they match, and the most hints in a conflict.
const MOST_HEADERS: u64 = 1024;

pub(super) enum Outcome {
    Lines(Vec<u8>),
    /// The query's parent is not on the chain. These blocks are, ascending.
    Conflict(Vec<BlockRef>),
    NothingYet,
}

/// A query with its filters ready to run.
pub(super) struct Reading {
    pub query: Query,
    pub finalized_only: bool,
    /// `None` if the query can match no log.
    pub matches: Option<Arc<Prepared>>,
    /// Every log, where matches bring their siblings.
    pub everything: Option<Arc<Prepared>>,
}

fn first_unfinalized(snapshot: &Snapshot) -> u64 {
    snapshot.head.finalized_height().map_or(0, |height| height + 1).min(snapshot.heights.end)
}

/// The block at `height`, with zeros for what the index does not keep.
fn header_at(snapshot: &Snapshot, height: u64) -> Result<Header> {
    match snapshot.block_at_or_below(height, |block| block.header)?.filter(|header| header.height == height) {
        Some(header) => Ok(header),
        None => Ok(Header { hash: snapshot.hash_at(height)?.unwrap_or_default(), ..unknown(height) }),
    }
}

fn unknown(height: u64) -> Header {
    Header { height, hash: BlockHash::default(), parent_hash: None, timestamp: 0 }
}

impl Reading {
    pub fn answer(&self, snapshot: &Snapshot) -> Result<Outcome> {
        let (query, first, first_unfinalized) =
            (&self.query, self.query.first_height, first_unfinalized(snapshot));
        snapshot.expect_held(first)?;
        if let Some(hints) = self.conflict(snapshot)? {
            return Ok(Outcome::Conflict(hints));
        }
        // A client can go back only to a block that it was sent, so it is sent every unfinalized one.
        let first_quiet = if query.every_block { first } else { first.max(first_unfinalized) };
        let limit = if self.finalized_only { first_unfinalized } else { snapshot.heights.end };
        let end_height = limit.min(query.end_height).min(first_quiet + MOST_HEADERS);
        if first >= end_height {
            return Ok(Outcome::NothingYet);
        }
        let Found { records, end_height } = match &self.matches {
            Some(matches) => snapshot.find(matches, Position::start_of(first), end_height, usize::MAX)?,
            None => Found { records: Records::default(), end_height },
        };
        let held = snapshot
            .headers(first_quiet..end_height)?
            .into_iter()
            .chain(records.blocks().map(|block| block.header));
        let mut headers: BTreeMap<_, _> = held.map(|header| (header.height, header)).collect();
        // The last line tells how far the answer goes. Only a final block may do that without its hash.
        let last_final = end_height.min(first_unfinalized).checked_sub(1).filter(|height| *height >= first);
        if let Some(height) = last_final.filter(|height| headers.range(height..).next().is_none()) {
            headers.insert(height, header_at(snapshot, height)?);
        }
        let Some(&last) = headers.keys().next_back() else { return Ok(Outcome::NothingYet) };
        (first..last)
            .take_while(|_| query.every_block)
            .for_each(|height| _ = headers.entry(height).or_insert(unknown(height)));

        let (mut json, mut blocks, mut before) = (
            Json(Vec::with_capacity(records.as_bytes().len() * 3)),
            records.blocks().peekable(),
            None::<Header>,
        );
        for mut header in headers.into_values() {
            if header.parent_hash.is_none() && header.height > 0 && query.block_fields[2] {
                header.parent_hash = match before.filter(|before| before.height + 1 == header.height) {
                    Some(before) => Some(before.hash),
                    None => snapshot.hash_at(header.height - 1)?,
                };
            }
            self.write_header(&mut json, &header);
            if let Some(block) = blocks.next_if(|block| block.header.height == header.height) {
                self.write_items(&mut json, block, snapshot)?;
            }
            json.raw("}\n");
            before = Some(header);
        }
        Ok(Outcome::Lines(json.0))
    }

    /// The hints for a client whose parent block is not on the chain.
    fn conflict(&self, snapshot: &Snapshot) -> Result<Option<Vec<BlockRef>>> {
        let Some((height, text)) =
            self.query.first_height.checked_sub(1).zip(self.query.parent_hash.as_ref())
        else {
            return Ok(None);
        };
        let hash = text.parse().unwrap_or(BlockHash([0xff; 32]));
        let is_placeholder = hash == BlockHash::default() && height < first_unfinalized(snapshot);
        // A hash that the index cannot judge may be an orphan's, unless it is from before the index began.
        match snapshot.standing(BlockRef { height, hash })? {
            Standing::Orphaned if !is_placeholder => {}
            Standing::Unknown if !is_placeholder && height >= snapshot.heights.start => {}
            _ => return Ok(None),
        }
        // Pipes finds its way back only if the lowest hint is a block that it holds, or the one that it knows as final.
        let newest_fork = snapshot.forks_at(height).pop().map_or(u64::MAX, |fork| fork.first.height);
        let lowest = newest_fork
            .min(first_unfinalized(snapshot))
            .min(height + 1)
            .saturating_sub(1)
            .max(height.saturating_sub(MOST_HEADERS));
        let held = snapshot.headers(lowest + 1..height + 1)?;
        Ok(Some([header_at(snapshot, lowest)?].iter().chain(&held).map(Header::id).collect()))
    }

    fn write_header(&self, json: &mut Json, header: &Header) {
        let [number, hash, parent_hash, timestamp] = self.query.block_fields;
        json.raw("{\"header\":{");
        field(json, number, "\"number\":", |json| json.number(header.height));
        field(json, hash, "\"hash\":", |json| json.hex(&header.hash.0));
        field(json, parent_hash, "\"parentHash\":", |json| {
            json.hex(&header.parent_hash.unwrap_or_default().0)
        });
        field(json, timestamp, "\"timestamp\":", |json| json.number(header.timestamp));
        json.close(b'}');
    }

    fn write_items(&self, json: &mut Json, block: Block<'_>, snapshot: &Snapshot) -> Result<()> {
        let (query, height) = (&self.query, block.header.height);
        let transactions = |filter: &LogFilter| -> BTreeSet<_> {
            let logs = block.records().take_while(|_| !filter.0.is_empty()).filter_map(Log::read);
            logs.filter(|log| filter.matches(log))
                .map(|log| (log.transaction_index, *log.transaction_hash))
                .collect()
        };
        let (parents, families) = (transactions(&query.with_transaction), transactions(&query.with_siblings));
        if !parents.is_empty() {
            json.raw(",\"transactions\":[");
            for (index, hash) in parents {
                field(json.raw("{"), query.transaction_fields[0], "\"transactionIndex\":", |json| {
                    json.number(index)
                });
                field(json, query.transaction_fields[1], "\"hash\":", |json| json.hex(hash.as_slice()));
                json.close(b'}').raw(",");
            }
            json.close(b']');
        }
        match self.everything.as_ref().filter(|_| !families.is_empty()) {
            Some(everything) => {
                let all =
                    snapshot.find(everything, Position::start_of(height), height + 1, usize::MAX)?.records;
                let logs = all.blocks().flat_map(|block| block.records()).filter_map(Log::read);
                self.write_logs(
                    json,
                    logs.filter(|log| {
                        query.filter.matches(log)
                            || families.contains(&(log.transaction_index, *log.transaction_hash))
                    }),
                );
            }
            None if block.has_records() => self.write_logs(json, block.records().filter_map(Log::read)),
            None => {}
        }
        Ok(())
    }

    fn write_logs<'a>(&self, json: &mut Json, logs: impl Iterator<Item = Log<'a>>) {
        let [log_index, transaction_index, transaction_hash, address, data, topics] = self.query.log_fields;
        json.raw(",\"logs\":[");
        for log in logs {
            field(json.raw("{"), log_index, "\"logIndex\":", |json| json.number(log.log_index));
            field(json, transaction_index, "\"transactionIndex\":", |json| {
                json.number(log.transaction_index)
            });
            field(json, transaction_hash, "\"transactionHash\":", |json| {
                json.hex(log.transaction_hash.as_slice())
            });
            field(json, address, "\"address\":", |json| json.hex(log.address.as_slice()));
            field(json, data, "\"data\":", |json| json.hex(log.data));
            field(json, topics, "\"topics\":[", |json| {
                log.topics.iter().fold(json, |json, topic| json.hex(topic).raw(",")).close(b']')
            });
            json.close(b'}').raw(",");
        }
        json.close(b']');
    }
}

#[inline]
fn field(json: &mut Json, is_selected: bool, key: &str, write: impl FnOnce(&mut Json) -> &mut Json) {
    if is_selected {
        write(json.raw(key)).raw(",");
    }
}
