//! The feed's client.

use super::{Info, Request, VERSION, decode};
use counterfoil_core::{
    BlockRef, Error, Head, Network, Page, Reader, Result, Searchable, Source, Span, Standing, async_trait,
    records::Records,
};
use counterfoil_net::{Method, Remote, RequestBuilder, StatusCode, fetch};
use parking_lot::Mutex;
use serde_json::value::RawValue;
use std::{collections::BTreeMap, sync::Arc, time::Duration};
use tokio::time::Instant;

/// How long the server may hold a request. It keeps a quiet consumer's heights under five seconds old.
const WAIT: Duration = Duration::from_millis(4500);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
/// A page is a few megabytes, and at worst one enormous block.
const MOST_PAGE_BYTES: usize = 512 << 20;

/// Another process's index, through its feed.
#[derive(Clone)]
pub struct Upstream {
    remote: Remote,
    token: Option<String>,
    every_block: bool,
}

impl Upstream {
    /// The index at a URL such as `http://host:3800/chains/mainnet`. A token goes before the host, as in
    /// `http://TOKEN@host:3800/…`. Nothing is sent until a source reads.
    pub fn new(url: &str) -> Result<Self> {
        let mut remote = Remote::new("upstream", url, REQUEST_TIMEOUT)?;
        Ok(Self { token: remote.take_token(), remote, every_block: false })
    }

    /// Sends this token, if there is one, in place of the URL's.
    pub fn token(mut self, token: Option<String>) -> Self {
        token.iter().for_each(|token| self.remote.hide(token));
        Self { token: token.or(self.token), ..self }
    }

    /// Hears of every new block at once, and not only of those with a match, as a replica must.
    pub fn every_block(self) -> Self {
        Self { every_block: true, ..self }
    }

    /// What the upstream holds, and where `block` stands there.
    pub async fn info(&self, block: Option<BlockRef>) -> Result<Info> {
        let query = block.map(|block| format!("height={}&hash={}", block.height, block.hash));
        let body = self.send(self.remote.request(Method::GET, "feed", query.as_deref())).await?;
        let info: Info = serde_json::from_slice(&body)
            .map_err(|error| self.remote.unavailable(format!("is not a Counterfoil feed: {error}")))?;
        match info.version {
            VERSION => Ok(info),
            other => Err(Error::Refused(self.remote.describe(format!(
                "speaks version {other} of the feed, and this release {VERSION}. Upgrade the older one"
            )))),
        }
    }

    async fn send(&self, request: RequestBuilder) -> Result<Vec<u8>> {
        let request = self.token.iter().fold(request, RequestBuilder::bearer_auth);
        let answer =
            fetch(request, MOST_PAGE_BYTES).await.map_err(|trouble| self.remote.unavailable(trouble))?;
        if answer.status == StatusCode::OK {
            return Ok(answer.body);
        }
        let body: serde_json::Value = serde_json::from_slice(&answer.body).unwrap_or_default();
        let said = self.remote.describe(format!(
            "(HTTP {}) said: {}",
            answer.status.as_u16(),
            body["error"].as_str().unwrap_or("nothing")
        ));
        // Only the feed's own refusals are final. Any other may be a proxy's, for a moment.
        Err(match body["code"].as_str() {
            Some("UNANCHORED") => Error::Unanchored,
            Some("VALIDATION_ERROR") => Error::Refused(said),
            Some("AUTHENTICATION_ERROR") => {
                Error::Refused(format!("{said}. Put it in the URL, as in http://TOKEN@host:3800/chains/NAME"))
            }
            Some("NOT_FOUND") => Error::Refused(format!("{said}. The URL should end in /chains/NAME")),
            _ => Error::Unavailable(said),
        })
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
            rewinds: Mutex::default(),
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
    /// How many rewinds its consumer has been told of.
    rewinds: Mutex<Option<usize>>,
    upstream: Upstream,
    kind: &'static str,
    filter: Box<RawValue>,
    description: String,
    /// The head in the last page, and when it came.
    head: Mutex<Option<(Head, Instant)>>,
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
        let network = self.0.upstream.info(None).await?.network;
        *self.0.rewinds.lock() = Some(network.rewinds.len());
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
            None => Ok(self.0.upstream.info(None).await?.head),
        }
    }

    async fn standing(&self, block: BlockRef) -> Result<Standing> {
        self.0
            .upstream
            .info(Some(block))
            .await?
            .standing
            .ok_or_else(|| self.0.upstream.remote.unavailable("did not say where a block stands"))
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
            rewinds: *self.subscription.rewinds.lock(),
        };
        let body = serde_json::to_vec(&request).expect("a request is JSON");
        let bytes = upstream
            .send(
                upstream
                    .remote
                    .request(Method::POST, "feed", None)
                    .header("content-type", "application/json")
                    .body(body),
            )
            .await?;
        let page = decode(bytes, &span)
            .ok_or_else(|| upstream.remote.unavailable("sent a page that is damaged or out of order"))?;
        *head.lock() = Some((page.head, Instant::now()));
        self.span.pass(&page);
        let is_catching_up =
            page.end().is_some() && self.span.after.next_height < self.span.limit_exclusive(&page.head);
        self.wait = if is_catching_up { Duration::ZERO } else { WAIT };
        Ok(page)
    }
}
