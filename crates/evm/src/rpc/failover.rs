//! Several endpoints of one chain, in order of preference.

use super::{fetch::Fetcher, node::Node, reader::RpcReader};
use crate::LogFilter;
use counterfoil_core::{
    BlockRef, Error, Head, Network, Page, Reader, Result, Source, Span, Standing, async_trait,
    records::Records,
};
use parking_lot::Mutex;
use std::{collections::BTreeMap, sync::Arc};
use tokio::time::Instant;

/// An endpoint that was left is looked at again after this many poll intervals.
const POLLS_BEFORE_RETURN: u32 = 20;
/// An endpoint whose tip stands still for this many is left for one that is further on.
const POLLS_BEFORE_STALL: u32 = 40;

pub(super) struct Endpoints {
    pub nodes: Vec<Arc<Node>>,
    state: Mutex<State>,
}

struct State {
    in_use: usize,
    /// Whether that endpoint has been seen to be the right chain since it was turned to.
    is_checked: bool,
    /// The chain, as the first endpoint to answer told it.
    network: Option<Network>,
    /// The tip of the endpoint in use, and since when.
    tip: (u64, Instant),
    looked_around_at: Instant,
}

impl Endpoints {
    pub fn new(nodes: Vec<Arc<Node>>) -> Self {
        let now = Instant::now();
        let state = State {
            in_use: 0,
            is_checked: nodes.len() == 1,
            network: None,
            tip: (0, now),
            looked_around_at: now,
        };
        Self { nodes, state: Mutex::new(state) }
    }

    fn in_use(&self) -> usize {
        self.state.lock().in_use
    }

    /// The endpoint in use.
    pub fn node(&self) -> &Node {
        &self.nodes[self.in_use()]
    }

    /// Turns from the endpoint at `from` to the one at `to`, unless another pipeline has already left it.
    fn switch(&self, from: usize, to: usize, reason: impl std::fmt::Display) {
        let mut state = self.state.lock();
        if state.in_use == from && to != from {
            tracing::warn!("{}: {reason}", self.nodes[to].client.describe("is used from now on"));
            (state.in_use, state.is_checked, state.looked_around_at) = (to, false, Instant::now());
        }
    }

    /// Passes `outcome` on, and leaves the endpoint at `place` for the next if it is a failure of its own.
    fn judge<T>(&self, place: usize, outcome: Result<T>) -> Result<T> {
        let next = (place + 1) % self.nodes.len();
        match outcome {
            // The next may hold the history, or take the key, that this one does not.
            Err(Error::Refused(cause)) if next > 0 => self.judge(place, Err(Error::Unavailable(cause))),
            Err(error @ (Error::Unavailable(_) | Error::RateLimited { .. })) if next != place => {
                self.switch(place, next, &error);
                // Only once all have been tried is there reason to wait as long as this one asks.
                Err(match error {
                    Error::RateLimited { reason, .. } if next > 0 => {
                        Error::RateLimited { reason, retry_after: None }
                    }
                    error => error,
                })
            }
            outcome => outcome,
        }
    }

    /// The chain of the endpoint at `place`, which must be that of the others.
    async fn network_at(&self, place: usize) -> Result<Network> {
        let found = self.nodes[place].network().await?;
        let mut state = self.state.lock();
        if state.network.get_or_insert_with(|| found.clone()).expect(&found).is_err() && self.nodes.len() > 1
        {
            let cause = "is another chain than the other endpoints. Remove its URL";
            return Err(Error::Unavailable(self.nodes[place].client.describe(cause)));
        }
        state.is_checked |= place == state.in_use;
        Ok(found)
    }

    /// Now and then, and beside the work, turns to a preferred endpoint that has recovered, or away from one
    /// that has stalled, or that `is_behind` what was already read.
    fn look_around(self: &Arc<Self>, from: usize, tip_height: u64, is_behind: bool) {
        let (mut state, interval) = (self.state.lock(), self.nodes[0].options.poll_interval);
        if state.tip.0 != tip_height {
            state.tip = (tip_height, Instant::now());
        }
        let candidates = if is_behind || state.tip.1.elapsed() > interval * POLLS_BEFORE_STALL {
            self.nodes.len()
        } else {
            from
        };
        if state.looked_around_at.elapsed() < interval * POLLS_BEFORE_RETURN {
            return;
        }
        state.looked_around_at = Instant::now();
        for place in (0..candidates).filter(|place| *place != from) {
            let endpoints = self.clone();
            tokio::spawn(async move {
                let view = endpoints.network_at(place).await.and(endpoints.nodes[place].view().await);
                if view.is_ok_and(|view| view.tip.height >= tip_height + u64::from(place > from)) {
                    endpoints.switch(
                        from,
                        place,
                        if place < from { "it has recovered" } else { "the other's tip stands still" },
                    );
                }
            });
        }
    }
}

/// One filter's logs, from whichever endpoint is in use.
#[derive(Clone)]
pub(super) struct RpcSource {
    endpoints: Arc<Endpoints>,
    fetchers: Arc<[Arc<Fetcher>]>,
}

impl RpcSource {
    pub fn new(endpoints: Arc<Endpoints>, filter: &LogFilter, is_deep: bool) -> Self {
        Self {
            fetchers: endpoints
                .nodes
                .iter()
                .map(|node| Arc::new(Fetcher { is_deep, ..Fetcher::new(node.clone(), filter.clone()) }))
                .collect(),
            endpoints,
        }
    }

    /// The endpoint in use. With several, another pipeline may have turned to one that is not yet checked.
    async fn checked(&self) -> Result<usize> {
        let State { in_use: place, is_checked, .. } = *self.endpoints.state.lock();
        if !is_checked {
            self.endpoints.judge(place, self.endpoints.network_at(place).await)?;
        }
        Ok(place)
    }
}

#[async_trait]
impl Source for RpcSource {
    type Batch = Records;

    fn selections(&self) -> BTreeMap<String, String> {
        [("records".to_owned(), self.fetchers[0].filter.to_string())].into()
    }

    fn walks(&self) -> bool {
        true
    }

    async fn network(&self) -> Result<Network> {
        let place = self.endpoints.in_use();
        self.endpoints.judge(place, self.endpoints.network_at(place).await)
    }

    async fn head(&self) -> Result<Head> {
        Ok(self.endpoints.nodes[self.checked().await?].view().await?.head())
    }

    async fn standing(&self, block: BlockRef) -> Result<Standing> {
        let (place, endpoints) = (self.checked().await?, &self.endpoints);
        let node = &endpoints.nodes[place];
        let standing =
            endpoints.judge(place, async { node.standing(&node.view().await?, block).await }.await)?;
        if standing == Standing::AboveTip {
            endpoints.look_around(place, block.height - 1, true);
        }
        Ok(standing)
    }

    fn read(&self, span: Span) -> Box<dyn Reader<Batch = Records>> {
        Box::new(FailoverReader { source: self.clone(), span, reading: None })
    }
}

struct FailoverReader {
    source: RpcSource,
    span: Span,
    /// The reader of the endpoint at this place.
    reading: Option<(usize, RpcReader)>,
}

#[async_trait]
impl Reader for FailoverReader {
    type Batch = Records;

    async fn next(&mut self) -> Result<Page<Records>> {
        let Self { source, span, reading } = self;
        let (place, reader) = match reading.take().filter(|(place, _)| *place == source.endpoints.in_use()) {
            Some(going_on) => reading.insert(going_on),
            None => {
                let place = source.checked().await?;
                reading.insert((place, RpcReader::new(source.fetchers[place].clone(), *span)))
            }
        };
        let page = source.endpoints.judge(*place, reader.next().await)?;
        source.endpoints.look_around(*place, page.head.tip_height, false);
        span.pass(&page);
        Ok(page)
    }
}
