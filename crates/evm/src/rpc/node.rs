//! A node's headers: its tip, its finality, and the block at each height.

use super::{
    RpcOptions,
    client::Client,
    fault::{Fault, Kind},
    limits::Limits,
    wire::WireHeader,
};
use crate::scalars::Quantity;
use counterfoil_core::{
    BlockHash, BlockRef, Error, Head, Network, Result,
    records::{Header, Records},
};
use serde_json::{Value, json};
use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};
use tokio::{sync::Mutex, time::Instant};

/// Finality is asked for once in this many polls of the tip.
const POLLS_PER_FINALITY: u32 = 5;
/// With no `finalized` tag, a block is final when it is both this many blocks and this long behind the tip.
const UNTAGGED_FINALITY: (u64, Duration) = (256, Duration::from_secs(3600));

/// How far behind the tip a backend is taken to be able to lag: at first, and at most once one has been seen to.
const LAG_BLOCKS: (u64, u64) = (512, 8192);

/// The longest run of heights with no block that is bridged.
const MOST_NULL_ROUNDS: u64 = 32;

/// What a header says of its block's contents.
#[derive(Clone, Copy)]
pub(super) struct Outline {
    pub bloom: [u8; 256],
    pub has_transactions: bool,
}

/// The chain at one poll.
#[derive(Clone, Copy)]
pub(super) struct View {
    pub tip: Header,
    pub finalized: Option<BlockRef>,
    pub polled_at: Instant,
    /// A head that is announced after this may be newer.
    asked_at: Instant,
}

impl View {
    pub fn head(&self) -> Head {
        Head { tip_height: self.tip.height, finalized: self.finalized }
    }
}

/// One endpoint, shared by every pipeline on its chain, so that they poll it as one.
pub(super) struct Node {
    pub client: Client,
    pub options: RpcOptions,
    pub limits: parking_lot::Mutex<Limits>,
    /// The lowest height whose logs it is known to hold.
    pub held_from: AtomicU64,
    /// How far behind the tip an answer may stop short in silence.
    pub lag_blocks: AtomicU64,
    /// Each reader holds a clone.
    pub readers: Arc<()>,
    /// Every log of the newest blocks, by height, while several read.
    pub recent_logs: Mutex<BTreeMap<u64, Records>>,
    highest_tip: AtomicU64,
    outlines: parking_lot::Mutex<HashMap<BlockHash, Outline>>,
    has_answered: AtomicBool,
    poll: Mutex<Poll>,
    /// Recent headers by height. They may be stale: one is used only where its child names its hash.
    pub recent: Mutex<BTreeMap<u64, Header>>,
}

#[derive(Default)]
struct Poll {
    view: Option<View>,
    finality_at: Option<Instant>,
    has_finalized_tag: bool,
}

impl Node {
    pub fn new(client: Client, options: RpcOptions) -> Self {
        let (limits, readers, recent_logs, highest_tip, outlines, poll, recent) = Default::default();
        let (held_from, lag_blocks) = (u64::MAX.into(), LAG_BLOCKS.0.into());
        Self {
            client,
            options,
            limits,
            held_from,
            lag_blocks,
            readers,
            recent_logs,
            highest_tip,
            outlines,
            has_answered: false.into(),
            poll,
            recent,
        }
    }

    /// The header, with its outline kept for later.
    fn keep(&self, wire: WireHeader) -> Header {
        let bloom = wire.logs_bloom.as_ref().and_then(|bloom| bloom[..].try_into().ok()).unwrap_or([0; 256]);
        let outline = Outline {
            bloom,
            has_transactions: wire.transactions.as_ref().is_some_and(|all| !all.is_empty()),
        };
        let (header, mut outlines) = (Header::from(wire), self.outlines.lock());
        if outlines.len() as u64 > 2 * LAG_BLOCKS.1 {
            outlines.clear();
        }
        outlines.insert(header.hash, outline);
        header
    }

    pub async fn outline(&self, header: &Header) -> Result<Outline> {
        let kept = || self.outlines.lock().get(&header.hash).copied();
        if kept().is_none() {
            self.headers(&[header.height]).await?;
        }
        kept().ok_or(Error::Unanchored)
    }

    /// Takes note of a backend that had no block above `height`.
    fn saw_backend_at(&self, height: u64) {
        let lag_blocks = self.highest_tip.fetch_max(height, Relaxed).saturating_sub(height);
        self.lag_blocks.fetch_max(lag_blocks.saturating_mul(2).min(LAG_BLOCKS.1), Relaxed);
    }

    pub async fn network(&self) -> Result<Network> {
        let (id, genesis) =
            tokio::join!(self.client.call("eth_chainId", json!([])), self.optional_header(json!("0x0")));
        let id = match id {
            Ok(Some(Quantity(id))) => id,
            Ok(None) => return Err(self.client.fault(Kind::Broken, "has no chain id").into()),
            // Later on, the same status is more likely a passing fault of the provider's.
            Err(Fault { kind: Kind::Denied, text }) if !self.has_answered.load(Relaxed) => {
                return Err(Error::Refused(format!("{text}. Check the RPC URL and its key")));
            }
            Err(Fault { kind: Kind::Broken | Kind::Refused, text }) if !self.has_answered.load(Relaxed) => {
                return Err(Error::Unavailable(format!(
                    "{text}. Check that it is up, and that this is its JSON-RPC URL"
                )));
            }
            Err(fault) => return Err(fault.into()),
        };
        self.has_answered.store(true, Relaxed);
        // Whoever asks which chain this is has reason to doubt what was seen before.
        self.poll.lock().await.view.take_if(|view| view.polled_at.elapsed() > Duration::from_millis(20));
        let genesis = genesis?.filter(|header| header.height == 0);
        Ok(Network {
            id: format!("{}:{id}", crate::KIND),
            genesis: genesis.map(|header| header.hash),
            ..Network::default()
        })
    }

    /// Waits until it is time to poll again, or the node has announced a head that `view` may lack.
    pub async fn news_after(&self, view: &View) {
        let mut announced_at = self.client.announced_at.subscribe();
        let announcement = async { announced_at.wait_for(|at| *at > view.asked_at).await.is_ok() };
        let _announced_or_not =
            tokio::time::timeout_at(view.polled_at + self.options.poll_interval, announcement).await;
    }

    /// The chain as it was at most one poll interval ago.
    pub async fn view(&self) -> Result<View> {
        let mut poll = self.poll.lock().await;
        let (last, announced_at) = (poll.view, *self.client.announced_at.borrow());
        if let Some(view) = last.filter(|view| {
            view.polled_at.elapsed() < self.options.poll_interval && announced_at <= view.asked_at
        }) {
            return Ok(view);
        }
        let asked_at = Instant::now();
        let finality_interval = (self.options.poll_interval * POLLS_PER_FINALITY).min(Duration::from_secs(3));
        let finality_due =
            last.is_none() || poll.finality_at.is_none_or(|at| at.elapsed() >= finality_interval);
        // Finality is asked for first, so that the tip which follows descends from it.
        let tagged = match self.options.finality_depth {
            None if finality_due => self.optional_header(json!("finalized")).await?,
            _ => None,
        };
        let tip = self.client.call::<WireHeader>("eth_getBlockByNumber", json!(["latest", false])).await?;
        let tip = self.keep(tip.ok_or_else(|| self.client.fault(Kind::Broken, "has no latest block"))?);
        self.saw_backend_at(tip.height);
        poll.has_finalized_tag |= tagged.is_some();
        let known = last.and_then(|view| view.finalized);
        let finalized = match self.options.finality_depth {
            Some(_) if last.is_some_and(|view| view.tip == tip) => known,
            Some(0) => Some(tip.id()),
            Some(depth) => match tip.height.checked_sub(depth) {
                Some(height) => self.optional_header(hex(height)).await?.map(|header| header.id()).or(known),
                None => None,
            },
            None if poll.has_finalized_tag || !finality_due => tagged.map(|header| header.id()).or(known),
            None => self.untagged_finality(&tip, known).await?,
        };
        if finality_due {
            poll.finality_at = Some(Instant::now());
        }
        let finalized = finalized.filter(|block| block.height < tip.height || *block == tip.id());
        Ok(*poll.view.insert(View { tip, finalized, polled_at: Instant::now(), asked_at }))
    }

    /// The newest block that is old and deep enough, found by striding up from the `known` one.
    async fn untagged_finality(&self, tip: &Header, known: Option<BlockRef>) -> Result<Option<BlockRef>> {
        let (depth, age) = UNTAGGED_FINALITY;
        let Some(deepest) = tip.height.checked_sub(depth) else { return Ok(None) };
        let (mut found, mut low, mut high) = (known, known.map_or(0, |block| block.height + 1), deepest + 1);
        let mut stride = if known.is_some() { 1 } else { high };
        while low < high {
            let height = if stride > 0 { (low + stride - 1).min(high - 1) } else { low.midpoint(high) };
            match self.optional_header(hex(height)).await? {
                Some(header) if header.timestamp + age.as_secs() > tip.timestamp => {
                    (high, stride) = (height, 0)
                }
                // A header that the node has pruned is old.
                header => {
                    (found, low, stride) =
                        (header.map(|header| header.id()).or(found), height + 1, stride * 2)
                }
            }
        }
        Ok(found)
    }

    /// The headers at `heights`, which the node should have, from whichever backends answer.
    pub async fn headers(&self, heights: &[u64]) -> Result<Vec<Header>> {
        let mut headers = Vec::with_capacity(heights.len());
        for (header, &height) in self.headers_if_any(heights).await?.into_iter().zip(heights) {
            headers.push(match header {
                Some(header) => header,
                None => self.null_round(height).await?,
            });
        }
        Ok(headers)
    }

    async fn headers_if_any(&self, heights: &[u64]) -> Result<Vec<Option<Header>>> {
        let params: Vec<_> = heights.iter().map(|&height| json!([hex(height), false])).collect();
        let headers = self.client.call_each::<WireHeader>("eth_getBlockByNumber", &params).await?;
        Ok(headers
            .into_iter()
            .zip(heights)
            .map(|(wire, height)| wire.map(|wire| self.keep(wire)).filter(|header| header.height == *height))
            .collect())
    }

    /// What stands for a height with no block: the block before it once more, as its own child. Fails unless
    /// the next block names that one as its parent.
    async fn null_round(&self, height: u64) -> Result<Header> {
        for reach in [1, 8, MOST_NULL_ROUNDS] {
            let near =
                self.headers_if_any(&Vec::from_iter(height.saturating_sub(reach)..=height + reach)).await?;
            let near = || near.iter().flatten();
            match (
                near().rfind(|header| header.height < height),
                near().find(|header| header.height >= height),
            ) {
                (_, Some(found)) if found.height == height => return Ok(*found),
                (Some(before), Some(after)) if after.parent_hash == Some(before.hash) => {
                    return Ok(Header { height, parent_hash: Some(before.hash), ..*before });
                }
                (Some(_), Some(_)) => break,
                _ => {}
            }
        }
        self.saw_backend_at(height.saturating_sub(1));
        Err(self
            .client
            .fault(
                Kind::UnknownBlock,
                &format!("has no block {height}: it is lagging, or that history is pruned"),
            )
            .into())
    }

    /// A header that a healthy node may well not have, or not know by that tag.
    async fn optional_header(&self, tag: Value) -> Result<Option<Header>> {
        match self.client.call::<WireHeader>("eth_getBlockByNumber", json!([tag, false])).await {
            Ok(header) => Ok(header.map(Header::from)),
            Err(fault) if fault.may_be_size() || matches!(fault.kind, Kind::Pruned | Kind::UnknownBlock) => {
                Ok(None)
            }
            Err(fault) => Err(fault.into()),
        }
    }
}

pub(super) fn hex(number: u64) -> Value {
    format!("{number:#x}").into()
}

/// Whether `header` stands for a height with no block.
pub(super) fn is_null_round(header: &Header) -> bool {
    header.parent_hash == Some(header.hash)
}
