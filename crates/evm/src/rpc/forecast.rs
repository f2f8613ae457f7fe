//! Warning of a backfill that will take very many calls.

use super::{fetch::page_blocks, node::Node, page::Fetched, selection::Selection};
use std::sync::atomic::Ordering::Relaxed;

/// A backfill of more calls than this is worth a warning.
const MANY_CALLS: f64 = 20_000.0;
/// The first pages are small, and their calls include those that learn the endpoint's limits.
const PAGES_BEFORE_STEADY: u32 = 6;

/// What one reader's pages have cost.
#[derive(Default)]
pub(super) struct Forecast {
    pages: u32,
    blocks: u64,
    untimed_blocks: u64,
}

impl Forecast {
    /// Takes in a page, and warns once if the `blocks_left` will take very many calls of all kinds.
    pub fn learn(&mut self, fetched: &Fetched, blocks_left: u64, node: &Node, selection: &Selection) {
        let blocks = fetched.end - fetched.first.height + 1;
        self.pages += 1;
        self.blocks += blocks;
        self.untimed_blocks += fetched.untimed_blocks;
        let is_steady =
            self.pages > PAGES_BEFORE_STEADY && page_blocks(node, selection) <= blocks + blocks / 4;
        let of_headers = self.untimed_blocks as f64 / self.blocks as f64;
        let of_the_rest = fetched.calls.saturating_sub(fetched.untimed_blocks) as f64 / blocks as f64;
        let calls = blocks_left as f64 * (of_headers + if is_steady { of_the_rest } else { 0.0 });
        if calls > MANY_CALLS && self.pages > 1 && !node.has_forecast.swap(true, Relaxed) {
            let cause = if of_headers > of_the_rest {
                "gives no times with its logs, so"
            } else {
                "takes so little at once that"
            };
            let cost = format!("{cause} catching up needs about {:.0} thousand calls", calls / 1000.0);
            tracing::warn!(
                "{}. A later start_height, another endpoint or a Portal would need fewer",
                node.client.describe(&cost)
            );
        }
    }
}
