//! Secondlayer's list routes.

use crate::{BlockFacts, Filter, Kind, Selector};
use counterfoil_core::{BlockHash, Error, Position, Result, records::Header};
use counterfoil_net::{Method, Remote, RequestBuilder};
use serde::{
    Deserialize,
    de::{self, DeserializeOwned},
};
use serde_json::Value;
use std::collections::BTreeSet;

/// The most rows that it gives at once.
pub(super) const PAGE_ROWS: u64 = 1000;
const MOST_ANSWER_BYTES: usize = 256 << 20;
/// The most contracts in one list of its `/events`.
const CONTRACTS_PER_QUERY: usize = 20;
/// Past this many contracts, it is cheaper to take every contract's rows and sort them out here.
const MOST_CONTRACTS_ASKED_FOR: usize = 40;

pub(super) struct Api {
    pub remote: Remote,
    pub key: Option<String>,
}

#[derive(Deserialize)]
#[serde(bound = "R: DeserializeOwned")]
pub(super) struct Listing<R> {
    #[serde(alias = "events", alias = "transactions", alias = "blocks", alias = "canonical")]
    pub rows: Vec<R>,
    pub next_cursor: Option<String>,
    pub tip: Tip,
    /// Only Counterfoil sends it, and its tip holds for every type of event.
    pub scanned_height: Option<u64>,
    #[serde(default)]
    pub reorgs: Vec<Reorg>,
}

/// A fork that the server has been through.
#[derive(Deserialize, PartialEq)]
pub(super) struct Reorg {
    id: String,
}

impl<R> Listing<R> {
    /// Fails unless the server's tip is at `height` or above. It falls while a new branch is decoded, and a page
    /// then stops short in silence.
    pub fn reaching(self, height: u64) -> Result<Self> {
        if self.tip.block_height < height { Err(Error::Unanchored) } else { Ok(self) }
    }
}

/// Where a page begins.
#[derive(Clone, Copy)]
pub(super) enum Bound {
    From { height: u64 },
    After(Position),
}

impl Bound {
    pub fn query(self, last_height: u64, most_rows: u64) -> String {
        let from = match self {
            Self::From { height } => format!("from_height={height}"),
            Self::After(cursor) => format!("cursor={cursor}"),
        };
        format!("{from}&to_height={last_height}&limit={most_rows}")
    }
}

/// A row of any list, read no further than it takes to ask for the next page.
#[derive(Deserialize)]
pub(super) struct Skimmed {
    pub block_height: u64,
}

#[derive(Clone, Copy, Deserialize)]
pub(super) struct Tip {
    pub block_height: u64,
    pub finalized_height: u64,
}

/// A row of `/blocks` or of `/canonical`.
#[derive(Clone, Deserialize)]
pub(super) struct BlockRow {
    pub block_height: u64,
    pub block_hash: BlockHash,
    pub parent_hash: BlockHash,
    index_block_hash: Option<BlockHash>,
    burn_block_hash: Option<BlockHash>,
    burn_block_height: u64,
    block_time: Option<String>,
}

impl BlockRow {
    /// The hash that a node's pushes name the block by, where Secondlayer has kept it.
    pub fn hash(&self) -> BlockHash {
        self.index_block_hash.unwrap_or(self.block_hash)
    }

    pub fn header(&self, parent: Option<&Self>) -> Header {
        Header {
            height: self.block_height,
            hash: self.hash(),
            parent_hash: parent.map(Self::hash),
            timestamp: seconds(self.block_time.as_deref()),
        }
    }

    pub fn facts(&self) -> BlockFacts {
        let Self { block_hash, parent_hash: parent_block_hash, burn_block_height, .. } = *self;
        BlockFacts {
            block_hash,
            parent_block_hash,
            burn_block_hash: self.burn_block_hash.unwrap_or_default(),
            burn_block_height,
        }
    }
}

pub(super) fn seconds(time: Option<&str>) -> u64 {
    time.and_then(|time| chrono::DateTime::parse_from_rfc3339(time).ok())
        .map_or(0, |time| time.timestamp().max(0) as u64)
}

impl Api {
    pub async fn list<R: DeserializeOwned>(&self, route: &str, query: &str) -> Result<Listing<R>> {
        self.parse(&self.list_body(route, query).await?)
    }

    /// Where the page after `listing`, which began at `bound`, begins. One may be short, or even empty, and not be
    /// the last.
    pub fn next_bound<R>(
        &self,
        bound: Bound,
        listing: &Listing<R>,
        last_height: u64,
    ) -> Result<Option<Bound>> {
        let Some(text) = &listing.next_cursor else { return Ok(None) };
        let cursor = text.split_once(':').and_then(|(height, index)| {
            Some(Position { height: height.parse().ok()?, index: index.parse().ok()? })
        });
        match (bound, cursor) {
            (Bound::After(before), Some(cursor)) if cursor == before => Ok(None),
            (Bound::After(before), Some(cursor)) if cursor < before => {
                Err(self.remote.unavailable("sent a cursor that goes back"))
            }
            (_, Some(cursor)) => Ok((cursor.height <= last_height).then_some(Bound::After(cursor))),
            (_, None) => Err(self.remote.unavailable("sent a cursor that is not HEIGHT:INDEX")),
        }
    }

    pub async fn list_body(&self, route: &str, query: &str) -> Result<Vec<u8>> {
        self.get(&format!("v1/index/{route}"), query).await
    }

    pub fn parse<T: DeserializeOwned>(&self, body: &[u8]) -> Result<T> {
        // Checked as text once, it need not be again for each string.
        let parsed = str::from_utf8(body).map_err(de::Error::custom).and_then(serde_json::from_str);
        parsed
            .map_err(|error| self.remote.unavailable(format!("sent an answer that makes no sense: {error}")))
    }

    /// The height below which events of all of `kinds` have been decoded.
    ///
    /// Each type has a decoder of its own, the tip follows only one of them, and a page past a decoder is
    /// simply empty. A decoder's checkpoint may lie within its block, so that block does not count.
    pub async fn decoded_end_height(&self, kinds: &BTreeSet<Kind>) -> Result<u64> {
        // A cached status could be from before a fork.
        let fresh = format!("at={}", std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros());
        let status: Value = self.parse(&self.get("public/status", &fresh).await?)?;
        kinds.iter().try_fold(u64::MAX, |lowest, kind| {
            let decoder = status["index"]["decoders"]
                .as_array()
                .into_iter()
                .flatten()
                .find(|decoder| decoder["eventType"] == kind.name());
            let decoder = decoder.ok_or_else(|| {
                self.remote.unavailable(format!(
                    "does not say in /public/status how far it has decoded `{}` events",
                    kind.name()
                ))
            })?;
            Ok(lowest.min(decoder["checkpointBlockHeight"].as_u64().unwrap_or(0)))
        })
    }

    async fn get(&self, route: &str, query: &str) -> Result<Vec<u8>> {
        let request = self.remote.request(Method::GET, route, Some(query));
        let request = self.key.iter().fold(request, RequestBuilder::bearer_auth);
        let answer = self
            .remote
            .fetch(request, MOST_ANSWER_BYTES)
            .await
            .map_err(|trouble| self.remote.unavailable(trouble))?;
        if answer.status.is_success() {
            return Ok(answer.body);
        }
        let body: Value = serde_json::from_slice(&answer.body).unwrap_or_default();
        let said = self.remote.describe(format!(
            "(HTTP {}) said: {}",
            answer.status.as_u16(),
            body["error"].as_str().unwrap_or("nothing")
        ));
        // Only its own refusals are final. One with no code may be a proxy's, for a moment.
        Err(match (answer.status.as_u16(), body["code"].is_string()) {
            (429, _) => Error::RateLimited { reason: said, retry_after: answer.retry_after },
            (401 | 403, true) => Error::Refused(format!("{said}. Check the key")),
            (402, true) => Error::Refused(format!(
                "{said}. This key does not reach that far back: use another, or a later start_height"
            )),
            (400 | 404, true) => Error::Refused(format!("{said}, when asked for /{route}")),
            _ => Error::Unavailable(said),
        })
    }
}

/// The routes and parameters that together give every transaction and event that `filter` could match.
///
/// Calls come from `/transactions`, because `/contract-calls` has only their arguments' lossy JSON.
pub(super) fn queries(filter: &Filter) -> BTreeSet<(&'static str, String)> {
    let encoded = |name: &str, values: &[&String]| {
        let list = values.iter().map(|value| value.as_str()).collect::<Vec<_>>().join(",");
        format!("&{name}={}", form_urlencoded::byte_serialize(list.as_bytes()).collect::<String>())
    };
    let of_kind = |selector: &Selector, kind: Kind| -> Vec<(&'static str, String)> {
        let (route, mut base, per_query) = match kind {
            Kind::Block => return Vec::new(),
            _ if kind.is_event() => ("events", format!("event_type={}", kind.name()), CONTRACTS_PER_QUERY),
            _ if selector.kinds().filter(|kind| kind.is_transaction()).count() > 2 => {
                ("transactions", String::new(), 1)
            }
            _ => ("transactions", format!("type={}", kind.name()), 1),
        };
        for (name, values, applies) in [
            ("sender", &selector.sender, kind.has_sender()),
            ("recipient", &selector.recipient, kind.has_recipient()),
        ] {
            base.extend((applies && values.len() == 1).then(|| encoded(name, &Vec::from_iter(values))));
        }
        let contracts = Vec::from_iter(&selector.contract_id);
        if !(1..=MOST_CONTRACTS_ASKED_FOR).contains(&contracts.len())
            || (kind.is_event() && !kind.has_contract())
        {
            return vec![(route, base)];
        }
        contracts
            .chunks(per_query)
            .map(|contracts| (route, format!("{base}{}", encoded("contract_id", contracts))))
            .collect()
    };
    // It calls both Bitcoin operations and transactions that it cannot read `unknown`, with no bytes to keep.
    let kinds =
        |selector: &'_ Selector| Vec::from_iter(selector.kinds().filter(|kind| *kind != Kind::Unreadable));
    filter
        .0
        .iter()
        .flat_map(|selector| kinds(selector).into_iter().flat_map(|kind| of_kind(selector, kind)))
        .collect()
}
