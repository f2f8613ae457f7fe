//! One reader's pages in order, from whichever endpoint is in use.

use super::{
    Chain,
    client::{JOB, Job},
    credit::Strictness,
    failover::Asked,
    fault::{Fault, Kind},
    fetch::Fetcher,
    forecast::Forecast,
    head::View,
    node::Node,
    selection::{Habits, Selection},
    share::{Order, Read},
};
use counterfoil_core::{BlockRef, Page, Reader, Result, Span, Standing, async_trait, records::Records};
use futures::FutureExt;
use std::{
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
    time::Duration,
};
use tokio::{sync::watch, time::Instant};
use tokio_util::task::AbortOnDropHandle;

/// While reads are in flight, one view serves for this many poll intervals.
const POLLS_PER_VIEW_OF_HISTORY: u32 = 5;
/// Reads further from the tip than this give way to those that are nearer.
const TIP_BLOCKS: u64 = 128;
/// A reader that waits for others looks this often whether it still should, and says so after the second time.
const WAIT_FOR_OTHERS: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(1));

pub(super) struct RpcReader {
    chain: Arc<Chain>,
    selection: Arc<Selection>,
    /// Its id among the chain's readers.
    id: u64,
    /// What is left to read. Its cursor moves with each page.
    span: Span,
    /// Set once the consumer has heard all that there is to tell: where news would come from.
    caught_up: Option<(Arc<Node>, watch::Receiver<()>)>,
    /// The anchor that was last found on the chain, and under which view if that could change.
    anchored: Option<(BlockRef, Option<Instant>)>,
    forecast: Forecast,
}

impl RpcReader {
    pub fn new(chain: Arc<Chain>, selection: Arc<Selection>, span: Span, is_second: bool) -> Self {
        let id = chain.readers.join(selection.clone(), span, is_second);
        Self { chain, selection, id, span, caught_up: None, anchored: None, forecast: Forecast::default() }
    }

    async fn next_page(&mut self, node: &Arc<Node>) -> Result<Page<Records>, Fault> {
        let began_at = Instant::now();
        let mut news = node.tip.news();
        let mut changes = self.chain.readers.changes();
        loop {
            let view = self.view(node).await?;
            news.mark_unchanged();
            if node.has_announcements() {
                continue;
            }
            self.chain.provisional.keep_up(node, &view);
            let read = self.chain.readers.plan(self.id, node, &view, |order| self.start(order, node, view));
            changes.mark_unchanged();
            if let Some(read) = read {
                let is_at_tip = read.last >= view.first_live_height;
                let fetched = tokio::select! {
                    biased;
                    fetched = read.fetching.clone() => fetched?,
                    // The next block need not wait for this one's answer.
                    _ = news.changed(), if is_at_tip => continue,
                };
                // It may have ended before the blocks that this reader joined it for.
                if fetched.end < self.span.after.next_height {
                    continue;
                }
                let is_shared = !Arc::ptr_eq(&read.selection, &self.selection);
                if is_shared {
                    let mut own = self.selection.habits.lock();
                    *own = Habits { failed_at: own.failed_at, ..*read.selection.habits.lock() };
                }
                let blocks_left = self.span.limit_exclusive(&view.head()).saturating_sub(fetched.end + 1);
                self.forecast.learn(&fetched, blocks_left, node, &read.selection);
                return fetched.page(&self.span, is_shared.then_some(&self.selection.filter), node).await;
            }
            let has_caught_up = self.span.after.next_height >= self.span.limit_exclusive(&view.head());
            if has_caught_up || began_at.elapsed() >= WAIT_FOR_OTHERS.1 {
                self.expect_anchor(node, &view, has_caught_up).await?;
                if has_caught_up
                    && (self.span.finalized_only
                        || self.span.end_height < Some(view.tip.height) && self.span.end_height.is_some())
                {
                    node.finality.lock().awaited_at = Some(Instant::now());
                }
                // A tip that came while this view was being used is news too.
                if node.last_view().is_some_and(|last| last.tip.hash != view.tip.hash) {
                    news.mark_changed();
                }
                self.caught_up = has_caught_up.then(|| (node.clone(), news));
                return Ok(Page::empty(view.head()));
            }
            let _changed_or_not = tokio::time::timeout(WAIT_FOR_OTHERS.0, changes.changed()).await;
        }
    }

    /// While reads are in flight a poll would hold up the next ones, and its failure would throw them away.
    async fn view(&self, node: &Arc<Node>) -> Result<View, Fault> {
        let Some(last) = node.last_view().filter(|_| self.chain.readers.has_reads(self.id)) else {
            return node.view().await;
        };
        let is_fresh = last.seen_at.elapsed() < node.options.poll_interval * POLLS_PER_VIEW_OF_HISTORY;
        if !node.has_announcements() && (is_fresh || node.client.rate_limit().is_some()) {
            return Ok(last);
        }
        node.view()
            .await
            .or_else(|fault| if matches!(fault.kind, Kind::SlowDown(_)) { Ok(last) } else { Err(fault) })
    }

    async fn expect_anchor(&mut self, node: &Node, view: &View, has_caught_up: bool) -> Result<(), Fault> {
        let Some(anchor) = self.span.after.anchor() else { return Ok(()) };
        // A block below the tip is asked about once under each view, and only once if it is final.
        let is_settled =
            self.span.anchor_is_final && view.finalized.is_some_and(|block| block.height > anchor.height);
        let proof = (
            anchor,
            Some(view.seen_at).filter(|_| !is_settled || has_caught_up && view.tip.height <= anchor.height),
        );
        if self.anchored != Some(proof) && node.standing(view, anchor).await? != Standing::Canonical {
            return Err(Fault::forked());
        }
        self.anchored = Some(proof);
        Ok(())
    }

    fn start(&self, order: Order, node: &Arc<Node>, view: View) -> Read {
        let Order { first, last, selection, is_second, is_confirmed_only } = order;
        let provisional = self.chain.provisional.clone();
        let fetcher = Fetcher {
            node: node.clone(),
            selection: selection.clone(),
            view,
            strictness: node.strictness().max(if is_second {
                Strictness::Repeated
            } else {
                Strictness::Usual
            }),
            may_be_provisional: !is_second && !is_confirmed_only && provisional.has_room(),
        };
        let job = Arc::new(Job {
            is_backfill: first + TIP_BLOCKS < view.tip.height,
            is_patient: self.chain.endpoints.nodes.len() == 1,
            calls: 0.into(),
        });
        let end = Arc::new(OnceLock::new());
        let known_end = end.clone();
        let task = tokio::spawn(JOB.scope(job.clone(), async move {
            let mut fetched = fetcher.fetch(first, last).await?;
            fetched.calls = job.calls.load(Relaxed);
            fetched.unconfirmed.take().into_iter().for_each(|read| provisional.add(read));
            known_end.get_or_init(|| fetched.end);
            Ok(Arc::new(fetched))
        }));
        let panicked =
            |_| Err(Fault::new(Kind::Fatal, "a read of the node panicked. Please report this".into()));
        let fetching = AbortOnDropHandle::new(task).map(move |outcome| outcome.unwrap_or_else(panicked));
        Read { first, last, end, selection, fetching: fetching.boxed().shared() }
    }
}

#[async_trait]
impl Reader for RpcReader {
    type Batch = Records;

    async fn next(&mut self) -> Result<Page<Records>> {
        if let Some((node, mut news)) = self.caught_up.take() {
            node.tip.wait(&mut news).await;
        }
        let chain = self.chain.clone();
        let place = chain.endpoints.checked().await?;
        let page = self.next_page(&chain.endpoints.nodes[place]).await;
        if page.as_ref().is_err_and(|fault| !matches!(fault.kind, Kind::Caught | Kind::Forked)) {
            self.selection.habits.lock().failed_at = Some(Instant::now());
        }
        let mut page = chain.endpoints.judge(place, Asked::Blocks(self.span.after.next_height), page)?;
        page.head = chain.provisional.cap(page.head);
        chain.endpoints.look_around(place, page.head.tip_height, false);
        self.span.pass(&page);
        chain.readers.pass(self.id, self.span);
        Ok(page)
    }
}

impl Drop for RpcReader {
    fn drop(&mut self) {
        self.chain.readers.leave(self.id);
    }
}
