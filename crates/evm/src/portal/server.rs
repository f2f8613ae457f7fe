//! A Portal's routes and statuses.

use super::{
    PortalOptions,
    answer::{Lines, Run},
};
use crate::{KIND, LogFilter};
use counterfoil_core::{BlockHash, BlockRef, Cursor, Error, Head, Network, Result, Standing};
use counterfoil_net::{Load, Method, Pace, Remote, RequestBuilder, Response, Trouble, read};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use std::{ops::RangeInclusive, sync::Arc, time::Duration};
use tokio::{
    sync::Mutex,
    time::{Instant, timeout},
};

const MOST_SMALL_ANSWER_BYTES: usize = 1 << 20;
/// A hosted Portal takes no more selectors than this, and no request above 256 KiB.
const MOST_SELECTORS: usize = 100;
const MOST_SELECTOR_BYTES: usize = 250 << 10;
/// The highest height that records hold.
pub(super) const NO_END: u64 = i64::MAX as u64;

pub(super) struct Server {
    pub remote: Remote,
    pub options: PortalOptions,
    pace: Pace,
    /// The last head seen and when, shared so that a chain's pipelines poll as one.
    head: Mutex<Option<(Head, Instant)>>,
}

/// One request for blocks.
#[derive(Clone)]
pub(super) struct Ask {
    pub after: Cursor,
    pub last_height: u64,
    pub finalized_only: bool,
    pub every_block: bool,
    /// With none, only headers come.
    pub filter: Option<Arc<LogFilter>>,
}

/// What a request for blocks met.
pub(super) struct Opened {
    /// `None` if the server has nothing there yet.
    pub lines: Option<Lines>,
    /// The head, if the answer told it.
    pub head: Option<Head>,
}

#[derive(Deserialize)]
struct Numbered {
    number: u64,
    hash: BlockHash,
}

impl Ask {
    pub fn heights(&self) -> RangeInclusive<u64> {
        self.after.next_height..=self.last_height
    }

    fn body(&self) -> String {
        let mut body = json!({"type": KIND, "fromBlock": self.after.next_height});
        body["fields"]["block"] =
            json!({"number": true, "hash": true, "parentHash": true, "timestamp": true});
        if let Some(filter) = &self.filter {
            body["fields"]["log"] = json!({"logIndex": true, "transactionIndex": true, "transactionHash": true, "address": true, "topics": true, "data": true});
            body["logs"] = selectors(filter);
        }
        let optional = [
            ("toBlock", (self.last_height < NO_END).then(|| json!(self.last_height))),
            ("parentBlockHash", self.after.anchor().map(|anchor| json!(anchor.hash))),
            ("includeAllBlocks", self.every_block.then_some(json!(true))),
        ];
        optional.into_iter().for_each(|(key, value)| value.into_iter().for_each(|value| body[key] = value));
        body.to_string()
    }
}

/// The selectors of `filter`; or, if a request has no room for them, its events from every contract.
fn selectors(filter: &LogFilter) -> Value {
    let json = filter.to_json();
    if filter.0.len() <= MOST_SELECTORS && json.len() <= MOST_SELECTOR_BYTES {
        return serde_json::from_str(&json).expect("a filter is JSON");
    }
    let events: std::collections::BTreeSet<_> =
        filter.0.iter().flat_map(|selector| &selector.topics[0]).collect();
    let names_events = events.len() < 3000 && filter.0.iter().all(|selector| !selector.topics[0].is_empty());
    if names_events { json!([{"topic0": events}]) } else { json!([{}]) }
}

fn head_of(response: &Response) -> Option<Head> {
    let header = |name: &str| response.headers().get(name)?.to_str().ok();
    let height = |name| header(name)?.parse().ok().filter(|height| *height < NO_END);
    let finalized = BlockRef {
        height: height("x-sqd-finalized-head-number")?,
        hash: header("x-sqd-finalized-head-hash")?.parse().ok()?,
    };
    Some(Head { tip_height: height("x-sqd-head-number")?.max(finalized.height), finalized: Some(finalized) })
}

impl Server {
    pub fn new(url: &str, options: PortalOptions) -> Result<Self> {
        // A body may flow for as long as it likes. Silence is what is timed.
        let mut remote = Remote::new("Portal", url, Duration::from_secs(24 * 3600))?;

        options.key.iter().try_for_each(|key| remote.add_header("x-api-key", key))?;
        Ok(Self { remote, options, pace: Pace::new(None), head: Mutex::default() })
    }

    /// Awaits the server, for as long as it may be silent.
    pub async fn patiently<T>(
        &self,
        answer: impl Future<Output = Result<T, impl Into<Trouble>>>,
    ) -> Result<T> {
        let limit = self.options.silence_timeout;
        let answer = timeout(limit, answer)
            .await
            .map_err(|_| self.remote.unavailable(format!("was silent for {limit:?}")))?;
        answer.map_err(|trouble| self.remote.unavailable(trouble.into()))
    }

    /// Sends `request`, and again after a short "slow down", so that the ranges beside it are not given up.
    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        for request in std::iter::from_fn(|| request.try_clone()).take(2) {
            match self.send_once(request).await {
                Err(Error::RateLimited { retry_after, .. })
                    if retry_after <= Some(Duration::from_secs(5)) => {}
                outcome => return outcome,
            }
        }
        self.send_once(request).await
    }

    /// A 200 or a 204, or else the error that the status calls for.
    async fn send_once(&self, request: RequestBuilder) -> Result<Response> {
        let turn = self.pace.turn(Load::default()).await;
        let response = self.patiently(self.remote.send(request)).await?;
        let status = response.status().as_u16();
        if matches!(status, 200 | 204 | 409) {
            turn.accepted(1);
            // Its hints are not needed: the fork is found by asking after the blocks that we hold.
            return if status == 409 { Err(Error::Unanchored) } else { Ok(response) };
        }
        let answer = self.patiently(read(response, MOST_SMALL_ANSWER_BYTES)).await?;
        let body: Value = serde_json::from_slice(&answer.body).unwrap_or_default();
        let message = body["error"]["message"]
            .as_str()
            .or(body["error"].as_str())
            .map_or(String::from_utf8_lossy(&answer.body), Into::into);
        let said = self.remote.describe(format!("(HTTP {status}) said: {message}"));
        Err(match status {
            429 | 529 => {
                turn.refused(1, answer.retry_after);
                Error::RateLimited { reason: said, retry_after: answer.retry_after }
            }
            400 | 413 | 422 => Error::Refused(said),
            // Once it has answered, the same status is more likely a passing fault.
            401 | 403 | 404 if self.head.try_lock().is_ok_and(|head| head.is_none()) => Error::Refused(
                format!("{said}. Check the Portal's URL, which ends in /datasets/NAME, and its key"),
            ),
            _ => Error::Unavailable(said),
        })
    }

    async fn get<T: DeserializeOwned>(&self, route: &str, query: Option<&str>) -> Result<T> {
        let response = self.send(self.remote.request(Method::GET, route, query)).await?;
        let answer = self.patiently(read(response, MOST_SMALL_ANSWER_BYTES)).await?;
        serde_json::from_slice(&answer.body)
            .map_err(|error| self.remote.unavailable(format!("sent a /{route} that makes no sense: {error}")))
    }

    pub async fn network(&self) -> Result<Network> {
        let about = self.get::<Value>("metadata", Some("expand[]=metadata")).await?["metadata"].clone();
        Network::expect_kind(KIND, about["kind"].as_str().unwrap_or(KIND))?;
        // Whoever asks which chain this is has reason to doubt what was seen before.
        self.head.lock().await.iter_mut().for_each(|(_, seen_at)| {
            *seen_at = seen_at.checked_sub(self.options.poll_interval).unwrap_or(*seen_at)
        });
        Ok(Network {
            id: about["evm"]["chain_id"].as_u64().map_or(KIND.into(), |id| format!("{KIND}:{id}")),
            ..Network::default()
        })
    }

    /// The head, at most one poll interval old.
    pub async fn head(&self) -> Result<Head> {
        let mut seen = self.head.lock().await;
        if let Some((head, _)) = seen.filter(|(_, seen_at)| seen_at.elapsed() < self.options.poll_interval) {
            return Ok(head);
        }
        let block = |block: Option<Numbered>| {
            block
                .filter(|block| block.number < NO_END)
                .map(|block| BlockRef { height: block.number, hash: block.hash })
        };
        let (finalized, tip) =
            (block(self.get("finalized-head", None).await?), block(self.get("head", None).await?));
        let tip_height = tip.into_iter().chain(finalized).map(|block| block.height).max();
        let tip_height =
            tip_height.ok_or_else(|| Error::Behind(self.remote.describe("holds no block yet")))?;
        Ok(seen.insert((Head { tip_height, finalized }, Instant::now())).0)
    }

    /// Takes note of a head that an answer told, which saves asking for it.
    pub async fn saw(&self, head: Head) {
        *self.head.lock().await = Some((head, Instant::now()));
    }

    pub async fn open(&self, ask: Ask) -> Result<Opened> {
        let request = self.remote.request(
            Method::POST,
            if ask.finalized_only { "finalized-stream" } else { "stream" },
            None,
        );
        let response = self.send(request.header("content-type", "application/json").body(ask.body())).await?;
        Ok(Opened {
            head: head_of(&response),
            lines: (response.status() == 200).then(|| Lines::new(response, ask)),
        })
    }

    /// Where `block` stands on the branch of the finalized block of `head`. A backend that is stuck on another
    /// cannot say: it has not called a final block final, and refuses a request that is anchored on one.
    pub async fn standing(&self, head: Head, block: BlockRef) -> Result<Standing> {
        let (after, finalized_only) = match head.finalized {
            _ if block.height > head.tip_height => return Ok(Standing::AboveTip),
            Some(finalized) if finalized.height == block.height => {
                return Ok(Standing::of(block, Some(finalized.hash)));
            }
            Some(finalized) if finalized.height < block.height => (Cursor::after(finalized), false),
            finalized => (Cursor::starting_at(block.height), finalized.is_some()),
        };
        let every_block = after.next_height == block.height;
        let mut ask = Ask { after, last_height: block.height, finalized_only, every_block, filter: None };
        self.read_through(&mut ask, |_| async {}).await?;
        Ok(ask.after.parent_hash.map_or(Standing::Unknown, |hash| Standing::of(block, Some(hash))))
    }

    /// Gives `take` the blocks of `ask`, which the server should have, asking again for as long as answers end early.
    pub async fn read_through<F: Future>(&self, ask: &mut Ask, take: impl Fn(Run) -> F) -> Result<()> {
        while !ask.heights().is_empty() {
            let gap = || {
                self.remote.unavailable(format!(
                    "has nothing at block {}, which is below its head",
                    ask.after.next_height
                ))
            };
            let mut lines = self.open(ask.clone()).await?.lines.ok_or_else(gap)?;
            while let Some(run) = lines.next(self).await? {
                ask.after = run.end;
                take(run).await;
            }
        }
        Ok(())
    }
}
