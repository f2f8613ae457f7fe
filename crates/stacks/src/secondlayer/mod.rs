//! Secondlayer's index API as a source.
//!
//! Its cursors have no hash and its pages end anywhere. So a page here is whole heights, read between two
//! looks at its blocks: first `/blocks`, and after the rows `/canonical`, which must not have changed.
//! Before the rows, its status says how far their types have been decoded. After them, its list of forks says
//! whether it left that branch and came back in between.

mod api;
mod row;

use crate::{EntrySource, Filter, KIND, Kind, Selector, StacksChain};
use api::{Api, BlockRow, Bound, Listing, PAGE_ROWS, Reorg, Skimmed};
use counterfoil_core::{
    BlockHash, BlockRef, Error, Head, Network, Page, Position, Query, Reader, Result, Source, Span, Standing,
    async_trait, records::Records,
};
use counterfoil_net::Remote;
use row::Row;
use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};
use tokio::{sync::Mutex, task::JoinSet, time::Instant};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
/// Once one query has given this many rows, the page ends with the height of the last.
const ROWS_PER_QUERY: usize = 5000;

/// A Stacks chain behind Secondlayer's index API.
#[derive(Clone)]
pub struct Secondlayer(Arc<Server>);

struct Server {
    api: Api,
    poll_interval: Duration,
    /// The last head seen and when, shared so that a chain's pipelines poll as one.
    head: Mutex<Option<(Head, BlockHash, Instant)>>,
    /// Whether it is Counterfoil's own server, as of the last head. That has no decoders to lag its tip.
    is_counterfoil: AtomicBool,
}

impl Secondlayer {
    /// How it has been answering.
    pub fn vitals(&self) -> counterfoil_net::Vitals {
        self.0.api.remote.vitals.clone()
    }

    /// The API at `url`, up to but not including `/v1`. Nothing is sent until a source reads.
    pub fn new(url: &str, key: Option<String>, poll_interval: Duration) -> Result<Self> {
        let mut remote = Remote::new(
            "Secondlayer API",
            url.trim().trim_end_matches('/').trim_end_matches("/v1/index"),
            REQUEST_TIMEOUT,
        )?;
        let key = remote.take_token().or(key);
        key.iter().for_each(|key| remote.hide(key));
        Ok(Self(Arc::new(Server {
            api: Api { remote, key },
            poll_interval,
            head: Mutex::default(),
            is_counterfoil: false.into(),
        })))
    }
}

impl StacksChain for Secondlayer {
    fn entries(&self, filter: Filter) -> EntrySource {
        Arc::new(Selection {
            server: self.0.clone(),
            queries: api::queries(&filter).into(),
            filter: filter.into(),
            span: None,
        })
    }
}

impl Server {
    /// Every block of `heights`, each the parent of the next, from `/blocks` or `/canonical`.
    async fn blocks(&self, route: &str, heights: RangeInclusive<u64>) -> Result<Vec<BlockRow>> {
        let (mut rows, mut next, last) =
            (Vec::<BlockRow>::new(), Some(Bound::From { height: *heights.start() }), *heights.end());
        while let Some(bound) = next.filter(|_| rows.len() < heights.clone().count()) {
            let listing = self.api.list(route, &bound.query(last, PAGE_ROWS)).await?.reaching(last)?;
            next = self.api.next_bound(bound, &listing, last)?;
            rows.extend(listing.rows);
        }
        if let Some((height, _)) = heights
            .clone()
            .zip(0..)
            .find(|(height, place)| rows.get(*place).is_none_or(|row: &BlockRow| row.block_height != *height))
        {
            return Err(self.api.remote.unavailable(format!(
                "has no block {height}. If its history begins later, so must start_height"
            )));
        }
        match rows.windows(2).find(|pair| pair[1].parent_hash != pair[0].block_hash) {
            Some(pair) => Err(self.api.remote.unavailable(format!(
                "has a block {} that is not the parent of the next",
                pair[0].block_height
            ))),
            None => Ok(rows.into_iter().take(heights.count()).collect()),
        }
    }

    async fn block(&self, height: u64) -> Result<BlockRow> {
        Ok(self.blocks("blocks", height..=height).await?.remove(0))
    }

    /// The forks that have ever replaced a block at `height`.
    async fn forks_at(&self, height: u64) -> Result<Vec<Reorg>> {
        // Secondlayer lists those at a page's rows, and Counterfoil those at its cursor.
        let bound = if self.is_counterfoil.load(Relaxed) {
            Bound::After(Position { height, index: 0 })
        } else {
            Bound::From { height }
        };
        Ok(self.api.list::<Skimmed>("transactions", &bound.query(height, 1)).await?.reaching(height)?.reorgs)
    }

    fn no_block_yet(&self) -> Error {
        Error::Behind(self.api.remote.describe("holds no block yet"))
    }

    /// The head and the tip's hash, at most one poll interval old.
    async fn head(&self) -> Result<(Head, BlockHash, Instant)> {
        let mut seen = self.head.lock().await;
        if let Some(seen) = seen.filter(|(_, _, polled_at)| polled_at.elapsed() < self.poll_interval) {
            return Ok(seen);
        }
        // Asking for the last tip's block tells the new tip too, so a quiet poll is one request.
        let query =
            seen.map_or("limit=1".into(), |(head, ..)| format!("limit=1&from_height={}", head.tip_height));
        let listing = self.api.list::<BlockRow>("blocks", &query).await?;
        self.is_counterfoil.store(listing.scanned_height.is_some(), Relaxed);
        let (tip_height, final_height) =
            (listing.tip.block_height, listing.tip.finalized_height.min(listing.tip.block_height));
        let tip_hash = match listing.rows.first().filter(|row| row.block_height == tip_height) {
            Some(row) => row.hash(),
            // It reports 0 for "none".
            None if tip_height == 0 => return Err(self.no_block_yet()),
            None => self.block(tip_height).await?.hash(),
        };
        let finalized =
            match seen.and_then(|(head, ..)| head.finalized).filter(|known| known.height == final_height) {
                None if final_height > 0 => {
                    Some(BlockRef { height: final_height, hash: self.block(final_height).await?.hash() })
                }
                known => known,
            };
        Ok(*seen.insert((Head { tip_height, finalized }, tip_hash, Instant::now())))
    }
}

/// Serves as both the source and its reader.
#[derive(Clone)]
struct Selection {
    server: Arc<Server>,
    filter: Arc<Filter>,
    queries: Arc<BTreeSet<(&'static str, String)>>,
    /// What is left to read, and when to look again if that is nothing.
    span: Option<(Span, Instant)>,
}

#[async_trait]
impl Source for Selection {
    type Batch = Records;

    fn selections(&self) -> BTreeMap<String, String> {
        [("records".to_owned(), self.filter.to_string())].into()
    }

    fn walks(&self) -> bool {
        false
    }

    async fn network(&self) -> Result<Network> {
        self.server.head().await.map(|_| Network { id: KIND.into(), ..Network::default() })
    }

    async fn first_height(&self) -> Result<u64> {
        let first = self.server.api.list::<BlockRow>("blocks", "limit=1&cursor=").await?.rows.pop();
        Ok(first.ok_or_else(|| self.server.no_block_yet())?.block_height)
    }

    async fn head(&self) -> Result<Head> {
        Ok(self.whole(self.server.head().await?.0))
    }

    async fn standing(&self, block: BlockRef) -> Result<Standing> {
        match self.server.block(block.height).await {
            Err(Error::Unanchored) => Ok(Standing::AboveTip),
            row => Ok(Standing::of(block, Some(row?.hash()))),
        }
    }

    fn read(&self, span: Span) -> Box<dyn Reader<Batch = Records>> {
        Box::new(Self { span: Some((span, Instant::now())), ..self.clone() })
    }
}

impl Selection {
    /// The types of event wanted that the server may not have decoded up to its tip.
    fn late_kinds(&self) -> BTreeSet<Kind> {
        let decodes_late = !self.server.is_counterfoil.load(Relaxed);
        self.filter
            .0
            .iter()
            .flat_map(Selector::kinds)
            .filter(|kind| decodes_late && kind.is_event())
            .collect()
    }

    /// `head` without its tip, if that is a decoder's checkpoint and so may be only partly decoded.
    fn whole(&self, head: Head) -> Head {
        let tip_height = head.tip_height.saturating_sub((!self.late_kinds().is_empty()).into());
        Head { tip_height, finalized: head.finalized.filter(|block| block.height <= tip_height) }
    }

    /// The rows of every query from `first` to `last`, which is lowered if there are very many.
    async fn rows(&self, first: u64, last: &mut u64) -> Result<Vec<Row>> {
        let (api, mut parsing) = (&self.server.api, JoinSet::new());
        for (route, parameters) in self.queries.iter() {
            let (mut next, mut count) = (Some(Bound::From { height: first }), 0);
            while let Some(bound) = next {
                let query = format!("{parameters}&{}", bound.query(*last, PAGE_ROWS));
                let body = api.list_body(route, query.trim_start_matches('&')).await?;
                let listing = api.parse::<Listing<Skimmed>>(&body)?.reaching(*last)?;
                count += listing.rows.len();
                if let Some(row) = listing.rows.last().filter(|_| count >= ROWS_PER_QUERY) {
                    *last = row.block_height.clamp(first, *last);
                }
                next = api.next_bound(bound, &listing, *last)?;
                // The server makes the next page meanwhile.
                let server = self.server.clone();
                parsing.spawn(async move { server.api.parse::<Listing<Row>>(&body) });
            }
        }
        let mut rows = Vec::new();
        while let Some(parsed) = parsing.join_next().await {
            let listing =
                parsed.map_err(|error| Error::Unavailable(format!("a page was not read: {error}")))??;
            rows.extend(
                listing.rows.into_iter().filter(|row| (first..=*last).contains(&row.position.height)),
            );
        }
        rows.sort_by_key(|row| row.position);
        rows.dedup_by_key(|row| row.position);
        Ok(rows)
    }

    /// A page during whose reading no fork touched it. Any that did would have replaced its last block.
    async fn steady_page(&self, span: Span, last: u64, head: Head) -> Result<Page<Records>> {
        let mut earlier = Vec::new();
        // A fork that the first reading hears of may be an old one, which the second then shows.
        for _ in 0..2 {
            let page = self.page(span, last, head).await?;
            let forks = match page.blocks.last().filter(|end| Some(end.height) > head.finalized_height()) {
                Some(end) => self.server.forks_at(end.height).await?,
                None => Vec::new(),
            };
            if forks.iter().all(|fork| earlier.contains(fork)) {
                return Ok(page);
            }
            earlier = forks;
        }
        Err(Error::Unanchored)
    }

    /// A page from the span's cursor towards `last`.
    async fn page(&self, span: Span, mut last: u64, head: Head) -> Result<Page<Records>> {
        let (server, first) = (&self.server, span.after.next_height);
        let first_looked_at = span.after.anchor().map_or(first, |anchor| anchor.height);
        let wants_blocks =
            self.filter.0.iter().any(|selector| selector.kinds().any(|kind| kind == Kind::Block));
        // Final blocks cannot change, so a long run of them needs only its two ends looked at.
        let final_last =
            head.finalized_height().filter(|height| *height > first + PAGE_ROWS && !wants_blocks);
        last = last.min(final_last.unwrap_or(first_looked_at + PAGE_ROWS - 1));
        let looked_at = first_looked_at..=if final_last.is_some() { first } else { last };
        let mut blocks = server.blocks("blocks", looked_at.clone()).await?;
        if span.after.anchor().is_some_and(|anchor| anchor.hash != blocks[0].hash()) {
            return Err(Error::Unanchored);
        }
        let kinds = self.late_kinds();
        if !kinds.is_empty() {
            match server.api.decoded_end_height(&kinds).await? {
                end_height if end_height > first => last = last.min(end_height - 1),
                _ => return Ok(Page::empty(head)),
            }
        }
        let rows = self.rows(first, &mut last).await?;
        if !server
            .blocks("canonical", looked_at)
            .await?
            .iter()
            .map(|row| row.block_hash)
            .eq(blocks.iter().map(|row| row.block_hash))
        {
            return Err(Error::Unanchored);
        }
        blocks.retain(|row| row.block_height <= last);
        if blocks.last().is_none_or(|row| row.block_height < last) {
            blocks.push(server.block(last).await?);
        }

        let (mut all, mut named) = (Records::default(), Vec::new());
        let heights: BTreeSet<_> = blocks
            .iter()
            .map(|row| row.block_height)
            .chain(rows.iter().map(|row| row.position.height))
            .collect();
        let block_at = |height: u64| {
            blocks.binary_search_by_key(&height, |row| row.block_height).ok().map(|place| &blocks[place])
        };
        let mut rows = rows.into_iter().peekable();
        for &height in heights.range(first..) {
            if let Some(block) = block_at(height) {
                let header = block.header(height.checked_sub(1).and_then(block_at));
                block.facts().begin(&header, &mut all);
                block.facts().write(&header, &mut all);
                named.push(header.id());
            }
            while let Some(row) = rows.next_if(|row| row.position.height == height) {
                row.records.blocks().for_each(|block| all.copy_block(&block, |_| true));
            }
        }
        let mut records = Records::default();
        all.blocks().for_each(|block| records.copy_block(&block, |record| self.filter.matches(record)));
        Ok(Page::new(records, named, head))
    }
}

#[async_trait]
impl Reader for Selection {
    type Batch = Records;

    async fn next(&mut self) -> Result<Page<Records>> {
        let (mut span, not_before) = self.span.expect("a reader has a span");
        tokio::time::sleep_until(not_before).await;
        let (head, tip_hash, polled_at) = self.server.head().await?;
        let (tip, head) = (BlockRef { height: head.tip_height, hash: tip_hash }, self.whole(head));
        let limit_exclusive = span.limit_exclusive(&head);
        let page = match span.after.anchor() {
            _ if span.after.next_height < limit_exclusive => {
                self.steady_page(span, limit_exclusive - 1, head).await?
            }
            Some(anchor) if anchor != tip && self.standing(anchor).await? != Standing::Canonical => {
                return Err(Error::Unanchored);
            }
            _ => Page::empty(head),
        };
        span.pass(&page);
        self.span = Some((
            span,
            if page.end().is_none() { polled_at + self.server.poll_interval } else { not_before },
        ));
        Ok(page)
    }
}
