//! What a pipeline says about itself.

use serde::Serialize;
use std::collections::BTreeMap;

/// What a pipeline is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// It has had no page yet.
    Starting,
    /// It is catching up.
    Backfilling,
    /// It is caught up, and following the chain.
    Tailing,
    /// The source lacks blocks that were already read.
    SourceBehind,
    /// The source answers, but its tip has stopped moving.
    SourceStalled,
    /// The provider asked us to slow down.
    RateLimited,
    /// The source or the sink is failing, and is being retried.
    Retrying,
    /// It finished or failed.
    Stopped,
}

/// A pipeline's health at one moment.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// Whether a page was handled recently. Lag and event age play no part.
    pub ok: bool,
    /// The last event stored, as `HEIGHT:INDEX`.
    pub checkpoint: Option<String>,
    /// The height of that event. On a quiet feed it stays put.
    pub last_delivered_height: Option<u64>,
    /// The height up to which every matching event is proven stored.
    pub scanned_height: Option<u64>,
    /// The source's newest block.
    pub tip_height: Option<u64>,
    /// The backlog: `tip_height - scanned_height`.
    pub blocks_behind: Option<u64>,
    /// The newest block that the source has called final.
    pub finalized_height: Option<u64>,
    /// Seconds since the last page.
    pub idle_s: u64,
    /// Seconds since the start.
    pub uptime_s: u64,
    /// Events stored.
    pub events: u64,
    /// Events kept raw because they would not decode.
    pub rejects: u64,
    /// Forks that undid stored events, since the start.
    pub rollbacks: u64,
    /// What the pipeline is doing.
    pub state: State,
    /// Why, when it is waiting or has stopped.
    pub reason: Option<String>,
    /// Events stored in a second, lately.
    pub events_per_s: u64,
    /// About how long it will take to catch up.
    pub time_left_s: Option<u64>,
    /// The newest forks that undid stored events, oldest first.
    pub forks: Vec<ForkReport>,
    /// Each table's progress.
    pub tables: BTreeMap<String, TableReport>,
    /// Each receiver of webhooks, by the name of its queue.
    pub hooks: BTreeMap<String, HookReport>,
    /// The height that it is working towards.
    #[serde(skip)]
    pub goal_height: Option<u64>,
    /// Whether it is tailing, or has finished its work.
    #[serde(skip)]
    pub ready: bool,
}

/// How far one table has got.
#[derive(Clone, Debug, Serialize)]
pub struct TableReport {
    /// `backfilling` while it lacks rows that a grown config asks for; otherwise as the pipeline follows the chain.
    pub state: State,
    /// The height up to which it is proven whole.
    pub scanned_height: Option<u64>,
}

/// A fork that undid stored events.
#[derive(Clone, Debug, Serialize)]
pub struct ForkReport {
    /// The first block that was undone.
    pub height: u64,
    /// How many events were.
    pub events: u64,
    /// The pipeline's `uptime_s` at the time.
    pub at_uptime_s: u64,
}

/// How one receiver of webhooks is doing.
#[derive(Clone, Debug, Default, Serialize)]
pub struct HookReport {
    /// Messages that wait for it.
    pub backlog: u64,
    /// Messages that it has taken, since the start.
    pub delivered: u64,
    /// Why the last attempt failed, if it did.
    pub reason: Option<String>,
}

/// A change in what a sink holds.
#[derive(Clone, Debug, Serialize)]
pub struct News {
    /// The first block that was undone, if this is a rollback.
    pub undone_from_height: Option<u64>,
    /// The last event now stored, as `HEIGHT:INDEX`.
    pub checkpoint: Option<String>,
    /// Events now stored.
    pub events: u64,
    /// Rises with every change.
    pub sequence: u64,
}
