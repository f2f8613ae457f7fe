//! The feed's client.

use super::{
    Info, Request, VERSION, decode,
    peers::{Peer, Peers},
};
use counterfoil_core::{
    BlockRef, Error, Head, Network, Page, Reader, Result, Searchable, Source, Span, Standing, async_trait,
    records::Records,
};
use counterfoil_net::{Method, Vitals};
use parking_lot::Mutex;
use serde_json::value::RawValue;
use std::{collections::BTreeMap, sync::Arc, time::Duration};
use tokio::time::Instant;

/// How long the server may hold a request. It keeps a quiet consumer's heights under five seconds old.
const WAIT: Duration = Duration::from_millis(4500);

/// Another process's index, or several of one chain, through the feed.
#[derive(Clone)]
pub struct Upstream {
    peers: Arc<Peers>,
    every_block: bool,
}

impl Upstream {
    /// The index at a URL such as `http://host:3800/chains/mainnet`. A token goes before the host, as in
    /// `http://TOKEN@host:3800/…`. Nothing is sent until a source reads.
    pub fn new(url: &str) -> Result<Self> {
        Self::any_of(&[(url, None)])
    }

    /// Indexes of one chain, each with its token unless its URL has that. One that fails or lags is left for
    /// another. Every read is anchored, so a consumer sees no gap and no repeat.
    pub fn any_of(urls: &[(&str, Option<String>)]) -> Result<Self> {
        let peer = |(url, token): &(&str, Option<String>)| {
            let mut peer = Peer::new(url)?;
            token.iter().for_each(|token| peer.remote.hide(token));
            Ok(Peer { token: token.clone().or(peer.token), ..peer })
        };
        let peers: Vec<_> = urls.iter().map(peer).collect::<Result<_>>()?;
        peers
            .first()
            .ok_or_else(|| Error::Refused("the list of upstreams is empty. Give an index's URL".into()))?;
        Ok(Self { peers: Arc::new(Peers::new(peers)), every_block: false })
    }

    /// Hears of every new block at once, and not only of those with a match, as a replica must.
    pub fn every_block(self) -> Self {
        Self { every_block: true, ..self }
    }

    /// How each has been answering.
    pub fn vitals(&self) -> Vec<Vitals> {
        self.peers.all.iter().map(|peer| peer.remote.vitals.clone()).collect()
    }

    /// What the upstream holds, and where `block` stands there.
    pub async fn info(&self, block: Option<BlockRef>) -> Result<Info> {
        let place = self.in_use();
        self.peers.ask(place, self.peers.info(place, block)).await
    }

    fn in_use(&self) -> usize {
        *self.peers.in_use.borrow()
    }
}

impl Searchable for Upstream {
    fn select(
        &self,
        kind: &'static str,
        filter: String,
        description: String,
    ) -> Arc<dyn Source<Batch = Records>> {
        let filter = RawValue::from_string(filter).expect("a chain's filter is JSON");
        Arc::new(Feed(Arc::new(Subscription {
            checked: Mutex::default(),
            upstream: self.clone(),
            kind,
            filter,
            description,
            head: Mutex::default(),
        })))
    }
}

struct Feed(Arc<Subscription>);

struct Subscription {
    /// The upstream whose chain its consumer has checked, and how many rewinds that one told of.
    checked: Mutex<Option<(usize, usize)>>,
    upstream: Upstream,
    kind: &'static str,
    filter: Box<RawValue>,
    description: String,
    /// The head in the last page, and when it came.
    head: Mutex<Option<(Head, Instant)>>,
}

impl Subscription {
    /// The upstream that was checked. Only it is asked for pages, blocks and finality, so that all are of one branch.
    fn place(&self) -> usize {
        self.checked.lock().map_or_else(|| self.upstream.in_use(), |(place, _)| place)
    }
}

#[async_trait]
impl Source for Feed {
    type Batch = Records;

    fn selections(&self) -> BTreeMap<String, String> {
        [("records".to_owned(), self.0.description.clone())].into()
    }

    fn walks(&self) -> bool {
        false
    }

    async fn network(&self) -> Result<Network> {
        let (place, peers) = (self.0.upstream.in_use(), &self.0.upstream.peers);
        let network = peers.ask(place, peers.info(place, None)).await?.network;
        (*self.0.checked.lock(), *self.0.head.lock()) = (Some((place, network.rewinds.len())), None);
        Network::expect_kind(self.0.kind, network.kind()).map(|()| network)
    }

    async fn first_height(&self) -> Result<u64> {
        Ok(self.0.upstream.info(None).await?.first_height)
    }

    async fn head(&self) -> Result<Head> {
        let recent =
            self.0.head.lock().filter(|(_, heard_at)| heard_at.elapsed() < WAIT + Duration::from_millis(500));
        match recent {
            Some((head, _)) => Ok(head),
            None => {
                let (peers, place) = (&self.0.upstream.peers, self.0.upstream.in_use());
                let Head { tip_height, finalized } = peers.ask(place, peers.info(place, None)).await?.head;
                Ok(Head { tip_height, finalized: finalized.filter(|_| place == self.0.place()) })
            }
        }
    }

    async fn standing(&self, block: BlockRef) -> Result<Standing> {
        let (peers, place) = (&self.0.upstream.peers, self.0.place());
        let standing = peers.ask(place, peers.info(place, Some(block))).await?.standing;
        standing.ok_or_else(|| Error::Unavailable("the upstream did not say where a block stands".into()))
    }

    fn read(&self, span: Span) -> Box<dyn Reader<Batch = Records>> {
        Box::new(FeedReader { subscription: self.0.clone(), span, wait: Duration::ZERO })
    }
}

struct FeedReader {
    subscription: Arc<Subscription>,
    span: Span,
    /// The first answer does not wait, so that a restart is caught up at once.
    wait: Duration,
}

#[async_trait]
impl Reader for FeedReader {
    type Batch = Records;

    async fn next(&mut self) -> Result<Page<Records>> {
        let (Subscription { upstream, filter, head, .. }, span) = (&*self.subscription, self.span);
        let (place, rewinds) = self.subscription.checked.lock().unzip();
        let place = place.unwrap_or_else(|| upstream.in_use());
        let request = Request {
            version: VERSION,
            filter,
            next_height: span.after.next_height,
            parent_hash: span.after.parent_hash,
            parent_is_final: span.anchor_is_final,
            end_height: span.end_height,
            finalized_only: span.finalized_only,
            wait_ms: self.wait.as_millis() as u64,
            every_block: upstream.every_block,
            rewinds,
        };
        let body = serde_json::to_vec(&request).expect("a request is JSON");
        let peer = &upstream.peers.all[place];
        let request = peer
            .remote
            .request(Method::POST, "feed", None)
            .header("content-type", "application/json")
            .body(body);
        let damaged = || peer.remote.unavailable("sent a page that is damaged or out of order");
        let page = upstream
            .peers
            .ask(place, async { decode(peer.send(request).await?, &span).ok_or_else(damaged) })
            .await?;
        *head.lock() = Some((page.head, Instant::now()));
        self.span.pass(&page);
        self.wait = if self.span.reaches_past(&page) { Duration::ZERO } else { WAIT };
        Ok(page)
    }
}
