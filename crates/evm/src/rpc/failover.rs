//! Several endpoints of one chain, in order of preference, and what a fault of one means for a run.

use super::{
    credit::Strictness,
    fault::{Fault, Kind},
    node::Node,
};
use counterfoil_core::{Error, Network, Result};
use parking_lot::Mutex;
use std::{collections::HashMap, sync::Arc, time::Duration};
use tokio::time::Instant;

/// An endpoint that was left is looked at again after this many poll intervals.
const POLLS_BEFORE_RETURN: u32 = 20;
/// An endpoint whose tip stands still for this many is left for one that is further on.
const POLLS_BEFORE_STALL: u32 = 40;
/// A run stops once every endpoint has refused the same thing for this long, or for the second time if none has ever
/// answered.
const REFUSAL_PATIENCE: (Duration, Duration) = (Duration::from_secs(10), Duration::from_secs(3));
/// One that has answered must also have refused this many times, since a long read may meet a wrong backend by chance.
const LEAST_REFUSALS: u32 = 5;
/// A refusal that has not been repeated for this long is forgotten.
const REFUSAL_MEMORY: Duration = Duration::from_secs(120);

/// What an endpoint was asked for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Asked {
    Identity,
    /// The blocks from this height on.
    Blocks(u64),
    /// The block at this time.
    Time(u64),
}

/// One endpoint's unbroken refusal of one thing.
#[derive(Clone, Copy)]
struct Refusing {
    kind: Kind,
    since: Instant,
    last_at: Instant,
    times: u32,
}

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
    refusals: HashMap<(usize, Asked), Refusing>,
}

impl Endpoints {
    pub fn new(nodes: Vec<Arc<Node>>) -> Self {
        let now = Instant::now();
        let state = State {
            in_use: 0,
            is_checked: false,
            network: None,
            tip: (0, now),
            looked_around_at: now,
            refusals: HashMap::new(),
        };
        Self { nodes, state: Mutex::new(state) }
    }

    pub fn in_use(&self) -> usize {
        self.state.lock().in_use
    }

    /// The endpoint in use.
    pub fn node(&self) -> &Arc<Node> {
        &self.nodes[self.in_use()]
    }

    /// The place of the endpoint in use, once that is known to be of the right chain.
    pub async fn checked(&self) -> Result<usize> {
        let State { in_use: place, is_checked, .. } = *self.state.lock();
        if !is_checked {
            self.judge(place, Asked::Identity, self.network_at(place).await)?;
        }
        Ok(place)
    }

    /// Turns from the endpoint at `from` to the one at `to`, unless another pipeline has already left it.
    fn switch(&self, from: usize, to: usize, reason: &str) {
        let mut state = self.state.lock();
        if state.in_use == from && to != from {
            tracing::warn!("{}: {reason}", self.nodes[to].client.describe("is used from now on"));
            state.in_use = to;
            state.is_checked = false;
            state.looked_around_at = Instant::now();
        }
    }

    /// Passes on what came of asking the endpoint at `place`, and leaves that for the next if it is at fault.
    pub fn judge<T>(&self, place: usize, asked: Asked, outcome: Result<T, Fault>) -> Result<T> {
        let refusals = self.note_refusal(place, asked, outcome.as_ref().err().map(|fault| fault.kind));
        let Fault { kind, text, .. } = match outcome {
            Ok(value) => return Ok(value),
            Err(fault) => fault,
        };
        let node = &self.nodes[place];
        let next = (place + 1) % self.nodes.len();
        match kind {
            Kind::Forked => node.forget_chain(),
            Kind::Caught if self.nodes[next].strictness() >= node.strictness() => {}
            _ => {
                node.doubt_identity();
                self.switch(place, next, &text);
            }
        }
        Err(match (kind, refusals) {
            (Kind::Forked, _) => Error::Unanchored,
            // Only once all have been tried is there reason to wait as long as this one asks.
            (Kind::SlowDown(wait), _) => {
                Error::RateLimited { reason: text, retry_after: wait.filter(|_| next == 0) }
            }
            (Kind::Fatal, _) if next == 0 => Error::Refused(text),
            (Kind::Pruned | Kind::Denied, Some(kinds)) if kinds.iter().all(|other| *other == kind) => {
                Error::Refused(match asked {
                    Asked::Identity => text,
                    _ => format!(
                        "the node no longer holds the history that is needed ({text}). Use an archive node, or a later \
                         start_height"
                    ),
                })
            }
            (_, Some(_)) => Error::Unproven(text),
            _ => Error::Unavailable(text),
        })
    }

    /// Returns how each endpoint refuses what was `asked`, if all have for a while.
    fn note_refusal(&self, place: usize, asked: Asked, kind: Option<Kind>) -> Option<Vec<Kind>> {
        let refusals = &mut self.state.lock().refusals;
        let now = Instant::now();
        refusals.retain(|_, refusing| now - refusing.last_at < REFUSAL_MEMORY);
        let before = refusals.remove(&(place, asked));
        let kind = kind.filter(|kind| matches!(kind, Kind::Pruned | Kind::Denied | Kind::Unproven))?;
        let before = before.filter(|before| before.kind == kind);
        let since = before.map_or(now, |before| before.since);
        let times = before.map_or(0, |before| before.times) + 1;
        refusals.insert((place, asked), Refusing { kind, since, last_at: now, times });
        let has_answered = self.nodes.iter().any(|node| node.chain_id.get().is_some());
        let (patience, least_times) =
            if has_answered { (REFUSAL_PATIENCE.0, LEAST_REFUSALS) } else { (REFUSAL_PATIENCE.1, 2) };
        let lasting = |place| {
            // One that refuses even to say which chain it is refuses everything.
            let refusing = refusals.get(&(place, asked)).or(refusals.get(&(place, Asked::Identity)))?;
            let is_lasting = refusing.last_at - refusing.since >= patience && refusing.times >= least_times;
            (is_lasting || refusing.kind == Kind::Unproven).then_some(refusing.kind)
        };
        (0..self.nodes.len()).map(lasting).collect()
    }

    /// The chain of the endpoint at `place`, which must be that of the others.
    pub async fn network_at(&self, place: usize) -> Result<Network, Fault> {
        let found = self.nodes[place].network().await?;
        let mut state = self.state.lock();
        if state.network.get_or_insert_with(|| found.clone()).expect(&found).is_err() && self.nodes.len() > 1
        {
            let cause = "is another chain than the other endpoints. Remove its URL";
            return Err(self.nodes[place].fault(Kind::Broken, cause));
        }
        state.is_checked |= place == state.in_use;
        Ok(found)
    }

    /// Now and then, and beside the work, turns to a preferred endpoint that has recovered, or away from one
    /// that has stalled, or that `is_behind` what was already read.
    pub fn look_around(self: &Arc<Self>, from: usize, tip_height: u64, is_behind: bool) {
        let interval = self.nodes[0].options.poll_interval;
        let mut state = self.state.lock();
        if state.tip.0 != tip_height {
            state.tip = (tip_height, Instant::now());
        }
        let has_stalled = is_behind || state.tip.1.elapsed() > interval * POLLS_BEFORE_STALL;
        let candidates = if has_stalled { self.nodes.len() } else { from };
        if state.looked_around_at.elapsed() < interval * POLLS_BEFORE_RETURN {
            return;
        }
        state.looked_around_at = Instant::now();
        // One that has been caught is not gone back to while the one in use works.
        let is_as_good = |place: usize| {
            has_stalled
                || self.nodes[place].strictness() <= self.nodes[from].strictness().max(Strictness::Usual)
        };
        for place in (0..candidates).filter(|place| *place != from && is_as_good(*place)) {
            let endpoints = self.clone();
            tokio::spawn(async move {
                let node = &endpoints.nodes[place];
                let view = async { endpoints.network_at(place).await.and(Ok(node))?.view().await }.await;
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
