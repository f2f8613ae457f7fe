//! Headers by height, from whichever backend answers, and the chains whose headers are odd.

use super::{
    client::Retries,
    fault::{Fault, Kind},
    node::{Node, hex},
    wire::{BlockHeader, WireHeader},
};
use counterfoil_core::{BlockHash, BlockRef, records::Header};
use parking_lot::Mutex;
use serde_json::{Value, json, value::RawValue};
use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};
use tokio::{sync::OnceCell, time::Instant};

const BY_NUMBER: &str = "eth_getBlockByNumber";
/// The longest run of heights with no block that is bridged.
const MOST_NULL_ROUNDS: u64 = 32;
const MOST_OLD_HEADERS_KEPT: usize = 8192;
/// A parent's hash is taken to be wrong for good once it has been so for this long, and this many times.
const BROKEN_LINK_EVIDENCE: (Duration, u32) = (Duration::from_secs(5), 8);

#[derive(Default)]
pub(super) struct Headers {
    /// Those near the tip. They may be stale: one is used only where its child names its hash.
    pub recent: Mutex<BTreeMap<u64, BlockHeader>>,
    /// Held while they are linked, so that readers do not ask for the same ones side by side.
    pub linking: tokio::sync::Mutex<()>,
    /// Some final ones, for the reads beside each other that need them.
    old: Mutex<BTreeMap<u64, Arc<OnceCell<BlockHeader>>>>,
    /// The chain has no block below this, or only an empty one that the node does not serve.
    pub first_height: AtomicU64,
    has_served_genesis: AtomicBool,
    /// For each block whose header names a wrong parent, the right one.
    true_parents: Mutex<HashMap<BlockHash, BlockHash>>,
    broken_link: Mutex<Option<BrokenLink>>,
}

/// A block and the hash of a child that does not name it, since when, and how many times that was seen.
type BrokenLink = ((BlockRef, BlockHash), Instant, u32);

impl Headers {
    pub fn forget_old(&self) {
        self.old.lock().clear();
    }

    fn old_cell(&self, height: u64) -> Arc<OnceCell<BlockHeader>> {
        let mut old = self.old.lock();
        if old.len() >= MOST_OLD_HEADERS_KEPT && !old.contains_key(&height) {
            // Reading goes upwards, so the header furthest from it is the least likely to be needed.
            let is_low = old.range(..height).nth(MOST_OLD_HEADERS_KEPT / 2).is_none();
            if is_low {
                old.pop_last()
            } else {
                old.pop_first()
            };
        }
        old.entry(height).or_default().clone()
    }
}

impl Node {
    pub fn read_header(&self, result: &RawValue) -> Result<BlockHeader, Fault> {
        let wire = serde_json::from_str::<WireHeader<'_>>(result.get()).map_err(|error| {
            self.fault(Kind::Broken, &format!("sent a header that makes no sense: {error}"))
        })?;
        let header =
            wire.read().map_err(|cause| self.fault(Kind::Unproven, &format!("sent nonsense: {cause}")))?;
        Ok(self.with_true_parent(header))
    }

    pub fn with_true_parent(&self, mut header: BlockHeader) -> BlockHeader {
        header.header.parent_hash =
            self.headers.true_parents.lock().get(&header.hash).copied().or(header.parent_hash);
        header
    }

    /// The header that a tag or a number stands for.
    pub async fn header_of(&self, tag: Value) -> Result<Option<BlockHeader>, Fault> {
        self.client.call(BY_NUMBER, &json!([tag, false]), |result| self.read_header(result)).await
    }

    /// The header at `height`, or `None` as soon as a backend says that it lacks or withholds it.
    pub async fn header_if_served(&self, height: u64) -> Result<Option<BlockHeader>, Fault> {
        let params = json!([hex(height), false]);
        match self.client.call_unless_denied(BY_NUMBER, &params, |result| self.read_header(result)).await {
            Err(fault) if fault.is_denial() => Ok(None),
            header => Ok(header?.filter(|header| header.height == height)),
        }
    }

    /// The hash of block 0, which a healthy node may well not serve.
    pub async fn genesis(&self) -> Result<Option<BlockHash>, Fault> {
        let mut retries = Retries::new(&self.client);
        for tries in 1.. {
            if let Some(genesis) = self.header_if_served(0).await? {
                self.headers.has_served_genesis.store(true, Relaxed);
                self.headers.first_height.store(0, Relaxed);
                return Ok(Some(genesis.hash));
            }
            let has_asked_enough = tries >= 3 && !self.headers.has_served_genesis.load(Relaxed);
            if has_asked_enough || retries.wait(Fault::new(Kind::UnknownBlock, String::new())).await.is_err()
            {
                break;
            }
        }
        self.headers.first_height.fetch_max(1, Relaxed);
        Ok(None)
    }

    /// The header at a final `height`.
    pub async fn old_header(&self, height: u64) -> Result<BlockHeader, Fault> {
        let cell = self.headers.old_cell(height);
        cell.get_or_try_init(|| self.header(height)).await.copied()
    }

    /// The headers at final `heights`. Those that come are kept, even if others do not.
    pub async fn old_headers(&self, heights: &[u64]) -> Result<Vec<BlockHeader>, Fault> {
        let cells: HashMap<_, _> =
            heights.iter().map(|height| (*height, self.headers.old_cell(*height))).collect();
        let missing = Vec::from_iter(heights.iter().copied().filter(|height| !cells[height].initialized()));
        self.each_header(&missing, |header| _ = cells[&header.height].set(header)).await?;
        let mut headers = Vec::with_capacity(heights.len());
        for height in heights {
            headers.push(*cells[height].get_or_try_init(|| self.header(*height)).await?);
        }
        Ok(headers)
    }

    /// The header at `height`, asked for afresh.
    pub async fn header(&self, height: u64) -> Result<BlockHeader, Fault> {
        Ok(self.fresh_headers(&[height]).await?[0])
    }

    pub async fn fresh_headers(&self, heights: &[u64]) -> Result<Vec<BlockHeader>, Fault> {
        let mut headers = BTreeMap::new();
        self.each_header(heights, |header| _ = headers.insert(header.height, header)).await?;
        Ok(heights.iter().map(|height| headers[height]).collect())
    }

    /// Gives `keep` the header at each of `heights`, which the node should have, in any order.
    pub async fn each_header(&self, heights: &[u64], mut keep: impl FnMut(BlockHeader)) -> Result<(), Fault> {
        let mut missing = heights.to_vec();
        let mut stalls = 0;
        while !missing.is_empty() && stalls < 3 {
            if missing.len() < heights.len() || stalls > 0 {
                tokio::time::sleep(Duration::from_millis(20 << stalls)).await;
            }
            let left = self.headers_if_any(&missing, &mut keep).await?;
            let has_been_missing = missing.len() < heights.len() || stalls > 0;
            if let Some(found) =
                missing.iter().filter(|height| has_been_missing && !left.contains(height)).min()
            {
                self.saw_backend_at(found.saturating_sub(1));
            }
            stalls = if left.len() < missing.len() { 0 } else { stalls + 1 };
            missing = left;
        }
        for height in missing {
            keep(self.null_round(height).await?);
        }
        Ok(())
    }

    /// Returns the heights for which it has none.
    async fn headers_if_any(
        &self,
        heights: &[u64],
        keep: &mut impl FnMut(BlockHeader),
    ) -> Result<Vec<u64>, Fault> {
        let params = Vec::from_iter(heights.iter().map(|height| json!([hex(*height), false])));
        let mut missing = Vec::new();
        let take = |place: usize, result: Option<&RawValue>| {
            match result.map(|result| self.read_header(result)).transpose()? {
                Some(header) if header.height == heights[place] => keep(header),
                _ => missing.push(heights[place]),
            }
            Ok(())
        };
        self.client.call_each(BY_NUMBER, &params, take).await?;
        Ok(missing)
    }

    /// What stands for a height with no block: the block before it once more, as its own child. Fails unless
    /// the next block names that one as its parent.
    async fn null_round(&self, height: u64) -> Result<BlockHeader, Fault> {
        for reach in [1, 8, MOST_NULL_ROUNDS] {
            let mut near = BTreeMap::new();
            let heights = Vec::from_iter(height.saturating_sub(reach)..=height + reach);
            self.headers_if_any(&heights, &mut |header| _ = near.insert(header.height, header)).await?;
            match (near.range(..height).next_back(), near.range(height..).next()) {
                (_, Some((_, found))) if found.height == height => return Ok(*found),
                (Some((_, before)), Some((_, after))) if after.parent_hash == Some(before.hash) => {
                    let header = Header { height, parent_hash: Some(before.hash), ..before.header };
                    return Ok(BlockHeader {
                        header,
                        bloom: None,
                        has_transactions: Some(false),
                        state_sync: None,
                    });
                }
                (Some(_), Some(_)) => break,
                _ => {}
            }
        }
        self.saw_backend_at(height.saturating_sub(1));
        Err(self.fault(
            Kind::UnknownBlock,
            &format!("has no block {height}: it is lagging, or that history is pruned"),
        ))
    }

    /// Fails unless `child` follows `parent`. A header that names no parent, or always a wrong one, follows whichever
    /// block the node has before it.
    pub async fn expect_link(&self, parent: BlockRef, child: &BlockHeader) -> Result<(), Fault> {
        if self.with_true_parent(*child).parent_hash == Some(parent.hash) {
            return Ok(());
        }
        let fresh = self.fresh_headers(&[parent.height, child.height]).await?;
        if fresh[0].hash != parent.hash || fresh[1].hash != child.hash {
            *self.headers.broken_link.lock() = None;
            return Err(Fault::forked());
        }
        let Some(named) = fresh[1].parent_hash.filter(|named| *named != parent.hash) else {
            self.headers.recent.lock().entry(child.height).and_modify(|kept| *kept = fresh[1]);
            return Ok(());
        };
        // If any backend has the block that it names, there are two branches.
        if parent.height > 0 && self.has_block(named, parent.height).await? {
            *self.headers.broken_link.lock() = None;
            return Err(Fault::forked());
        }
        let link = (parent, child.hash);
        let mut suspected = self.headers.broken_link.lock();
        suspected.take_if(|(other, ..)| *other != link);
        let (_, since, times) = suspected.get_or_insert((link, Instant::now(), 0));
        *times += 1;
        let what = format!(
            "has a block {} that names another parent than its block {}",
            child.height, parent.height
        );
        // No fork replaces the first block.
        if parent.height > 0 && (since.elapsed() < BROKEN_LINK_EVIDENCE.0 || *times < BROKEN_LINK_EVIDENCE.1)
        {
            return Err(self.fault(Kind::Broken, &format!("{what}. Waiting to see if it always does")));
        }
        tracing::warn!("{}, and always does. Going on", self.client.describe(&what));
        self.headers.true_parents.lock().insert(child.hash, parent.hash);
        Ok(())
    }

    async fn has_block(&self, hash: BlockHash, height: u64) -> Result<bool, Fault> {
        let params = json!([hash, false]);
        match self
            .client
            .call_unless_denied("eth_getBlockByHash", &params, |result| self.read_header(result))
            .await
        {
            Err(fault) if fault.is_denial() => Ok(false),
            header => Ok(header?.is_some_and(|header| header.id() == BlockRef { height, hash })),
        }
    }
}
