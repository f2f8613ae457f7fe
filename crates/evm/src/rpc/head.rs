//! A node's tip, polled or announced, and shared by all who read from it.

use super::{
    cadence::{Beat, Cadence},
    credit::{Strictness, USUAL_LAG_BLOCKS},
    fault::{Fault, Kind},
    node::Node,
    wire::BlockHeader,
};
use counterfoil_core::{BlockRef, Head};
use futures::future::try_join_all;
use parking_lot::Mutex;
use std::{
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};
use tokio::{sync::watch, time::Instant};

/// A reader with nothing to do says so at least this often.
const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// A chain is busy for this long after a new block had a wanted log.
const BUSY_TIME: Duration = Duration::from_secs(30);
/// A fast chain's blocks are linked for this many after one with a wanted log, so that no fork of it goes unseen.
const BLOCKS_LINKED_AFTER_A_LOG: u64 = 32;
/// A tip that is below the last is taken for a lagging backend's this many times in a row.
const LOWER_TIPS_IGNORED: u32 = 2;
/// How many times the first tip is asked for, and the most for one that is in doubt.
const TIP_ASKINGS: (usize, usize) = (4, 12);
const HEADERS_FOR_CADENCE: u64 = 5;

/// The chain at one moment.
#[derive(Clone, Copy)]
pub(super) struct View {
    pub tip: BlockHeader,
    pub finalized: Option<BlockRef>,
    /// From this height on, a backend may have nothing, or a branch that has lost.
    pub first_doubtful_height: u64,
    /// Blocks from this height on came while the chain was being followed.
    pub first_live_height: u64,
    /// Whether the headers in doubt are all read, and tied together by their hashes. A fast chain's are too many.
    pub links: bool,
    pub is_fast: bool,
    pub seen_at: Instant,
}

impl View {
    pub fn head(&self) -> Head {
        Head { tip_height: self.tip.height, finalized: self.finalized }
    }

    pub fn is_final(&self, height: u64) -> bool {
        self.finalized.is_some_and(|block| height <= block.height)
    }

    pub fn first_linked_height(&self) -> u64 {
        if self.links { self.first_doubtful_height } else { u64::MAX }
    }
}

pub(super) struct Tip {
    /// Held during a poll, so that readers make one between them.
    polling: tokio::sync::Mutex<()>,
    state: Mutex<State>,
    /// Told of each announcement, and of each new tip.
    news: watch::Sender<()>,
}

struct State {
    /// The tip, and when that was last confirmed.
    seen: Option<(BlockHeader, Instant)>,
    /// Whether that, and the finalized block, must be asked for again before they are used.
    is_expired: bool,
    /// Whether it came by an announcement, as the next then will.
    is_announced: bool,
    lower_tips: u32,
    polls: u64,
    first_height: Option<u64>,
    highest: u64,
    cadence: Cadence,
    /// The newest block with a wanted log, and when that was read if it was new then.
    last_log: (Option<u64>, Option<Instant>),
}

impl State {
    fn next_poll(&self) -> Option<Instant> {
        let (_, seen_at) = self.seen.filter(|_| !self.is_expired)?;
        let is_busy = self.last_log.1.is_some_and(|at| at.elapsed() < BUSY_TIME);
        if self.is_announced {
            Some(seen_at + self.cadence.longest_gap())
        } else {
            self.cadence.next_poll(is_busy)
        }
    }

    fn see(&mut self, tip: BlockHeader) {
        let now = Instant::now();
        self.seen = Some((tip, now));
        self.cadence.saw(tip.height, now);
        self.first_height.get_or_insert(tip.height);
        self.highest = if self.highest > tip.height + USUAL_LAG_BLOCKS {
            tip.height
        } else {
            self.highest.max(tip.height)
        };
    }
}

impl Tip {
    pub fn new(poll_interval: Duration, news: watch::Sender<()>) -> Self {
        let state = State {
            seen: None,
            is_expired: true,
            is_announced: false,
            lower_tips: 0,
            polls: 0,
            first_height: None,
            highest: 0,
            cadence: Cadence::new(poll_interval),
            last_log: (None, None),
        };
        Self { polling: Default::default(), state: Mutex::new(state), news }
    }

    pub fn highest(&self) -> u64 {
        self.state.lock().highest
    }

    pub fn beat(&self) -> Beat {
        self.state.lock().cadence.beat()
    }

    pub fn expire(&self) {
        self.state.lock().is_expired = true;
    }

    /// Hears that the block at `height` has a wanted log.
    pub fn saw_log(&self, height: u64) {
        let mut state = self.state.lock();
        let is_new = state.first_height < Some(height) && height + BLOCKS_LINKED_AFTER_A_LOG > state.highest;
        state.last_log = (state.last_log.0.max(Some(height)), is_new.then(Instant::now).or(state.last_log.1));
    }

    /// Tells of each announcement and each new tip from now on.
    pub fn news(&self) -> watch::Receiver<()> {
        self.news.subscribe()
    }

    /// Waits until it is time to poll again, or there is `news`, but no longer than about a second.
    pub async fn wait(&self, news: &mut watch::Receiver<()>) {
        let Some(next_poll) = self.state.lock().next_poll() else { return };
        let _news_or_not =
            tokio::time::timeout_at(next_poll.min(Instant::now() + LONGEST_WAIT), news.changed()).await;
    }
}

impl Node {
    /// The chain as it is, as far as its beat tells.
    pub async fn view(self: &Arc<Self>) -> Result<View, Fault> {
        let _alone = self.tip.polling.lock().await;
        let needs_poll = !self.take_announcements()
            || self.tip.state.lock().next_poll().is_none_or(|at| at <= Instant::now());
        if needs_poll {
            self.poll().await.map_err(Fault::into_outage)?;
        }
        let view = self.last_view().ok_or_else(Fault::forked)?;
        self.keep_finality_fresh(&view);
        Ok(self.last_view().unwrap_or(view))
    }

    /// The chain as it was last seen.
    pub fn last_view(&self) -> Option<View> {
        let is_careful = self.strictness() > Strictness::Usual || self.credit.lock().lag_seen().is_some();
        let doubtful_blocks = self.credit.lock().doubtful_blocks();
        let state = self.tip.state.lock();
        let (tip, seen_at) = state.seen?;
        let beat = state.cadence.beat();
        let has_recent_log =
            state.last_log.0.is_some_and(|height| height + BLOCKS_LINKED_AFTER_A_LOG > tip.height);
        let links = match beat {
            _ if !self.has_room_for_links(beat) => false,
            Beat::Fast(_) => is_careful || has_recent_log || state.is_announced,
            _ => true,
        };
        Some(View {
            tip,
            finalized: self.finality.lock().block_below(&tip),
            first_doubtful_height: tip.height.saturating_sub(doubtful_blocks),
            first_live_height: state.first_height? + 1,
            links,
            is_fast: matches!(beat, Beat::Fast(_)),
            seen_at,
        })
    }

    pub fn can_afford_links(&self) -> bool {
        self.has_room_for_links(self.tip.beat())
    }

    /// A meter may not leave room for a header and a call for logs in each block of a fast chain.
    fn has_room_for_links(&self, beat: Beat) -> bool {
        !matches!(beat, Beat::Fast(period) if self.client.pace.calls_per_s(5.0) * period.as_secs_f64() < 1.0)
    }

    pub fn has_announcements(&self) -> bool {
        self.client.socket.as_ref().is_some_and(|socket| socket.has_announcements())
    }

    /// Takes the newest announced head for the tip. Returns false if one could not be read, or is in doubt.
    fn take_announcements(&self) -> bool {
        let mut is_clear = true;
        for head in self.client.socket.iter().flat_map(|socket| socket.take_announcements()) {
            let mut state = self.tip.state.lock();
            match head.zip(state.seen) {
                Some((head, (tip, _))) if head.hash == tip.hash => state.is_announced = true,
                Some((head, (tip, _))) if head.height > tip.height => {
                    state.see(head);
                    state.is_announced = true;
                    drop(state);
                    self.keep_recent(head);
                }
                // It may be a fork, or may have been overtaken by a poll.
                _ => is_clear = false,
            }
        }
        is_clear
    }

    fn keep_recent(&self, tip: BlockHeader) {
        let first_kept = tip.height.saturating_sub(2 * self.credit.lock().doubtful_blocks());
        let mut recent = self.headers.recent.lock();
        *recent = recent.split_off(&first_kept);
        recent.insert(tip.height, tip);
    }

    async fn poll(&self) -> Result<(), Fault> {
        let is_expired = self.tip.state.lock().is_expired;
        // Finality is asked for first, so that the tip which follows descends from it.
        let tagged = if is_expired { Some(self.ask_finalized_tag().await?) } else { None };
        let finalized_height = tagged.as_ref().and_then(|tagged| tagged.height());
        let tip = self.highest_tip(finalized_height).await?;
        if let Some(tagged) = tagged {
            self.settle_finality(tagged, &tip, true).await?;
        }
        self.keep_recent(tip);
        let is_second_poll = {
            let mut state = self.tip.state.lock();
            let last = state.seen.map(|(last, _)| last);
            let higher = last.filter(|last| last.height > tip.height && !is_expired);
            state.lower_tips = if higher.is_some() { state.lower_tips + 1 } else { 0 };
            let believed = higher.filter(|_| state.lower_tips <= LOWER_TIPS_IGNORED).unwrap_or(tip);
            state.see(believed);
            state.is_expired = false;
            state.polls += 1;
            if last.is_none_or(|last| last.hash != tip.hash) {
                state.is_announced = false;
                self.tip.news.send_replace(());
            }
            state.polls == 2
        };
        // A run that only has a little to catch up is over before its second poll.
        if is_second_poll {
            self.learn_cadence(&tip).await;
        }
        Ok(())
    }

    /// The tip. An answer that is well below what is known is not believed until it has been given several times, and
    /// nor is the first, since a run that only catches up would end there.
    async fn highest_tip(&self, finalized_height: Option<u64>) -> Result<BlockHeader, Fault> {
        let latest = async || {
            self.header_of("latest".into())
                .await?
                .ok_or_else(|| self.fault(Kind::Broken, "has no latest block"))
        };
        let last_height = self.tip.state.lock().seen.map(|(last, _)| last.height);
        let askings = if last_height.is_some() { 1 } else { TIP_ASKINGS.0 };
        let mut tips = try_join_all((0..askings).map(|_| latest())).await?;
        loop {
            let lowest = tips.iter().map(|tip| tip.height).min().unwrap_or(0);
            let highest = *tips.iter().max_by_key(|tip| tip.height).expect("it was asked at least once");
            let is_below =
                |known: Option<u64>| known.is_some_and(|known| highest.height + USUAL_LAG_BLOCKS < known);
            let are_apart = lowest + USUAL_LAG_BLOCKS < highest.height;
            let is_in_doubt =
                is_below(last_height) || is_below(finalized_height) || (are_apart && last_height.is_none());
            if !is_in_doubt || tips.len() == TIP_ASKINGS.1 {
                if are_apart {
                    let known = self.tip.highest();
                    self.tip.state.lock().highest = known.max(highest.height);
                    self.saw_backend_at(lowest);
                }
                return Ok(highest);
            }
            tips.push(latest().await?);
        }
    }

    /// Tells the cadence the times of the newest headers. Without them it only learns more slowly.
    async fn learn_cadence(&self, tip: &BlockHeader) {
        let first_height = tip.height.saturating_sub(HEADERS_FOR_CADENCE - 1);
        let mut times = Vec::new();
        for height in first_height..=tip.height {
            let kept = self.headers.recent.lock().get(&height).copied();
            let header =
                if kept.is_some() { kept } else { self.header_if_served(height).await.unwrap_or(None) };
            times.extend(header.map(|header| header.timestamp));
        }
        if times.len() as u64 == HEADERS_FOR_CADENCE {
            self.tip
                .state
                .lock()
                .cadence
                .learn_from_headers(&times, UNIX_EPOCH.elapsed().unwrap_or_default());
        }
    }
}
