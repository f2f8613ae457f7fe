//! Several upstreams of one chain: the one in use is left when it fails, or when another is further on.

use super::{Info, VERSION};
use counterfoil_core::{BlockRef, Error, Network, Result};
use counterfoil_net::{Method, Remote, RequestBuilder, StatusCode};
use futures::future::join_all;
use parking_lot::Mutex;
use std::{sync::Arc, time::Duration};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
/// A page is a few megabytes, and at worst one enormous block.
const MOST_PAGE_BYTES: usize = 512 << 20;
/// An upstream is left if it takes longer than this to get where another already was.
const MOST_LAG: Duration = Duration::from_secs(1);
const LOOK_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(super) struct Peer {
    pub remote: Remote,
    pub token: Option<String>,
}

pub(super) struct Peers {
    pub all: Vec<Peer>,
    pub in_use: watch::Sender<usize>,
    /// The chain, as the first to answer told it.
    network: Mutex<Option<Network>>,
    looked_at: Mutex<Option<Instant>>,
}

impl Peer {
    pub fn new(url: &str) -> Result<Self> {
        let mut remote = Remote::new("upstream", url, REQUEST_TIMEOUT)?;
        Ok(Self { token: remote.take_token(), remote })
    }

    pub async fn send(&self, request: RequestBuilder) -> Result<Vec<u8>> {
        let request = self.token.iter().fold(request, RequestBuilder::bearer_auth);
        let answer = self
            .remote
            .fetch(request, MOST_PAGE_BYTES)
            .await
            .map_err(|trouble| self.remote.unavailable(trouble))?;
        if answer.status == StatusCode::OK {
            return Ok(answer.body);
        }
        let body: serde_json::Value = serde_json::from_slice(&answer.body).unwrap_or_default();
        let said = format!(
            "(HTTP {}) said: {}",
            answer.status.as_u16(),
            body["error"].as_str().unwrap_or("nothing")
        );
        let said = self.remote.describe(said);
        // Only the feed's own refusals are final. Any other may be a proxy's, for a moment.
        Err(match body["code"].as_str() {
            Some("UNANCHORED") => Error::Unanchored,
            Some("VALIDATION_ERROR" | "AUTHORIZATION_ERROR") => Error::Refused(said),
            Some("AUTHENTICATION_ERROR") => {
                Error::Refused(format!("{said}. Put it in the URL, as in http://TOKEN@host:3800/chains/NAME"))
            }
            Some("NOT_FOUND") => Error::Refused(format!(
                "{said}. The URL should end in /chains/NAME, with the name that the chain has in the upstream's config"
            )),
            _ => Error::Unavailable(said),
        })
    }
}

impl Peers {
    pub fn new(all: Vec<Peer>) -> Self {
        Self { all, in_use: watch::Sender::new(0), network: Mutex::default(), looked_at: Mutex::default() }
    }

    /// Has `ask` put a question to the upstream at `place`. If another is turned to meanwhile, it is given up.
    pub async fn ask<T>(self: &Arc<Self>, place: usize, ask: impl Future<Output = Result<T>>) -> Result<T> {
        if self.all.len() == 1 {
            return ask.await;
        }
        self.look_around();
        let (mut in_use, next) = (self.in_use.subscribe(), (place + 1) % self.all.len());
        let outcome = tokio::select! {
            biased;
            _ = in_use.wait_for(|in_use| *in_use != place) => return Err(Error::Unanchored),
            outcome = ask => outcome,
        };
        match outcome {
            // The next may hold the history, or take the token, that this one does not.
            Err(Error::Refused(cause)) if next == 0 => Err(Error::Refused(cause)),
            Err(Error::Refused(cause) | Error::Unavailable(cause)) => {
                self.switch(place, next, &cause);
                Err(Error::Unavailable(cause))
            }
            outcome => outcome,
        }
    }

    /// What the upstream at `place` holds, and where `block` stands there.
    pub async fn info(&self, place: usize, block: Option<BlockRef>) -> Result<Info> {
        let (peer, query) =
            (&self.all[place], block.map(|block| format!("height={}&hash={}", block.height, block.hash)));
        let body = peer.send(peer.remote.request(Method::GET, "feed", query.as_deref())).await?;
        let info: Info = serde_json::from_slice(&body)
            .map_err(|error| peer.remote.unavailable(format!("is not a Counterfoil feed: {error}")))?;
        if info.version != VERSION {
            let versions = format!("speaks version {} of the feed, and this release {VERSION}", info.version);
            return Err(Error::Refused(peer.remote.describe(versions + ". Upgrade the older one")));
        }
        match self.network.lock().get_or_insert_with(|| info.network.clone()).expect(&info.network) {
            Err(_) if self.all.len() > 1 => {
                Err(peer.remote.unavailable("is another chain than the other upstreams. Remove its URL"))
            }
            _ => Ok(info),
        }
    }

    fn switch(&self, from: usize, to: usize, reason: &str) {
        if self.in_use.send_if_modified(|in_use| (*in_use == from).then(|| *in_use = to).is_some()) {
            tracing::warn!("{}: {reason}", self.all[to].remote.describe("is used from now on"));
        }
    }

    /// Now and then, and beside the work, compares the upstreams.
    fn look_around(self: &Arc<Self>) {
        let mut looked_at = self.looked_at.lock();
        if looked_at.is_some_and(|at| at.elapsed() < LOOK_INTERVAL) {
            return;
        }
        *looked_at = Some(Instant::now());
        let (peers, from) = (self.clone(), *self.in_use.borrow());
        tokio::spawn(async move {
            let height = async |place| {
                timeout(LOOK_INTERVAL, peers.info(place, None)).await.ok()?.ok()?.scanned_height
            };
            let heights = join_all((0..peers.all.len()).map(height)).await;
            let (furthest, to) = heights.iter().copied().zip(0..).max().unwrap_or_default();
            if furthest > heights[from] {
                sleep(MOST_LAG).await;
                (height(from).await < furthest).then(|| peers.switch(from, to, "the other lags"));
            }
        });
    }
}
