//! A source of exactly the rows that some tables are owed, factories' children included.
//!
//! It reads in *legs*, each with one filter. A page that names a child which its leg did not ask about is
//! read again with that child, so a child's events count from the start of the block that names it.

use super::{
    Chunk, Contracts, Coverage, Rows, Schema,
    members::{Link, Roll},
};
use crate::{
    BlockRef, Error, Head, Network, Page, Reader, Result, Source, Span, Standing, Trust, prefetch::Eager,
    records::Records,
};
use async_trait::async_trait;
use parking_lot::Mutex;
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

/// Raw events of any chain.
pub type RecordSource = Arc<dyn Source<Batch = Records>>;
/// Says whether the table at a place takes an event of a contract, at a height. An event whose contract cannot
/// be told has none.
pub type Gate<'a> = &'a dyn Fn(usize, Option<&[u8]>, u64) -> bool;
/// Tables by their places, each with the keys of some contracts, or with `None` for all that it could take.
pub type Wanted = BTreeMap<usize, Option<BTreeSet<Box<[u8]>>>>;

/// One table of events, in terms that hold for any chain.
#[derive(Clone, Debug)]
pub struct TableOutline {
    /// Its columns.
    pub schema: Arc<Schema>,
    /// What it selects of a contract's events, in words that stay the same for as long as that does.
    pub selection: String,
    /// Whose events it takes.
    pub contracts: Contracts,
}

/// Tables of one chain's events, and the way to that chain.
pub trait ChainTables: Send + Sync + 'static {
    /// The tables. A factory's comes before its children's.
    fn outlines(&self) -> Vec<TableOutline>;

    /// The column that names each row's contract.
    fn emitter_column(&self) -> &'static str;

    /// The bytes by which a [`Gate`] is asked about the contract that is spelled `name`.
    fn key(&self, name: &str) -> Box<[u8]>;

    /// The most children that are worth asking for by name. With more, their event is asked for from anyone.
    fn most_children_named(&self) -> usize {
        usize::MAX
    }

    /// At least the records that `wanted`, which is not empty, describes.
    fn records(&self, wanted: &Wanted) -> RecordSource;

    /// One chunk for each table, of the events that `gate` lets through. No other event is even a reject.
    fn decode(&self, records: &Records, gate: Gate<'_>) -> Rows;
}

/// The rows that some tables are owed.
pub struct Sieve {
    shared: Arc<Shared>,
    /// As the newest reader has left it. Each reader has its own, since the one before may not have ended yet.
    roll: Mutex<Arc<Mutex<Roll>>>,
}

struct Shared {
    tables: Arc<dyn ChainTables>,
    outlines: Vec<TableOutline>,
    links: Vec<Link>,
    /// For each table, whether it is read whole, because another needs the contracts that it names.
    names_needed_children: Vec<bool>,
    /// All the tables that are no factory's children. It also answers for the chain.
    roots: (Wanted, RecordSource),
    /// The chain, as the consumer last heard of it.
    network: Mutex<Network>,
}

impl Sieve {
    /// The rows that `asked` covers and `held` does not. Each of `held` is in force from its height on.
    pub fn new(tables: Arc<dyn ChainTables>, asked: &Coverage, held: &[(u64, Coverage)]) -> Self {
        let outlines = tables.outlines();
        let names = Vec::from_iter(outlines.iter().map(|outline| outline.schema.name.as_str()));
        let link = |(child, outline): (usize, &TableOutline)| match &outline.contracts {
            Contracts::Children { table, column } => Some(Link {
                child,
                parent: names.iter().position(|name| name == table)?,
                column: column.clone(),
            }),
            _ => None,
        };
        let mut links: Vec<_> = outlines.iter().enumerate().filter_map(link).collect();
        let roots: Wanted = (0..names.len())
            .filter(|place| links.iter().all(|link| link.child != *place))
            .map(|place| (place, None))
            .collect();
        let mut names_needed_children = vec![false; names.len()];
        for link in links.iter().rev() {
            let is_owed = |table| held.last().is_none_or(|(_, held)| asked.exceeds(held, table));
            let is_needed = asked.0.contains_key(names[link.child]) && is_owed(names[link.child]);
            names_needed_children[link.parent] |= is_needed || names_needed_children[link.child];
        }
        links.retain(|link| names_needed_children[link.parent]);
        let roll = Roll::new(&names, asked, held, |name| tables.key(name));
        let (source, network) = (tables.records(&roots), Mutex::default());
        let shared =
            Shared { tables, outlines, links, names_needed_children, roots: (roots, source), network };
        Self { shared: Arc::new(shared), roll: Mutex::new(Arc::new(Mutex::new(roll))) }
    }

    /// What must be read back from the sink before reading goes on: for each factory, in order, the columns that
    /// say which children it has named.
    pub fn memories(&self) -> Vec<Arc<Schema>> {
        let Shared { tables, outlines, links, .. } = &*self.shared;
        let columns =
            |link: &Link| outlines[link.parent].schema.project([tables.emitter_column(), &link.column]);
        links.iter().map(columns).collect()
    }

    fn reader(&self, span: Span, is_second: bool) -> SieveReader {
        let mut roll = self.roll.lock().lock().clone();
        roll.forget(&self.shared.links, span.after.next_height);
        SieveReader {
            shared: self.shared.clone(),
            roll: Arc::new(Mutex::new(roll)),
            span,
            wanted: Wanted::new(),
            turn: Some(0),
            is_second,
            leg: None,
        }
    }

    /// Takes stored `rows` of the memory at `place`.
    pub fn recall(&self, place: usize, rows: &Chunk) {
        self.shared.learn(&mut self.roll.lock().lock(), &self.shared.links[place], rows);
    }
}

impl Shared {
    fn learn(&self, roll: &mut Roll, link: &Link, rows: &Chunk) {
        roll.learn(link, rows, self.tables.emitter_column(), |name| self.tables.key(name));
    }

    /// What to ask the chain for, from `height` up to `end`, which is a turn of the roll's.
    fn wanted(&self, roll: &Roll, height: u64, end: Option<u64>) -> Wanted {
        let mut wanted = self.wanted_at(roll, height);
        let turns = std::iter::successors(roll.turn(height), |turn| roll.turn(*turn));
        turns
            .take_while(|turn| end.is_none_or(|end| *turn < end))
            .for_each(|turn| _ = widen(&mut wanted, self.wanted_at(roll, turn)));
        wanted
    }

    fn wanted_at(&self, roll: &Roll, height: u64) -> Wanted {
        let of_table = |place: usize| {
            let most = match self.outlines[place].contracts {
                Contracts::Children { .. } => self.tables.most_children_named(),
                // A table's whole list need not be spelled out.
                Contracts::Listed(ref list) => list.names.len() - 1,
                Contracts::Every => 0,
            };
            let Some(contracts) = roll.contracts(place, height, self.names_needed_children[place]) else {
                return Some((place, None));
            };
            let contracts = Vec::from_iter(contracts.take(most.saturating_add(1)));
            let named = (contracts.len() <= most).then(|| contracts.iter().copied().map(Box::from).collect());
            (!contracts.is_empty()).then_some((place, named))
        };
        (0..self.outlines.len()).filter_map(of_table).collect()
    }

    /// The rows of `records`, which begin at `height` and were read for `wanted`, up to `turn`. `None` if that was
    /// too little, and it has been widened.
    fn sift(
        &self,
        roll: &mut Roll,
        records: &Records,
        height: u64,
        turn: Option<u64>,
        wanted: &mut Wanted,
    ) -> Option<Rows> {
        let mut has_news = false;
        for link in &self.links {
            let (known, is_parent) = (roll.count(link.child), |table| table == link.parent);
            let gate = |table, contract: Option<&[u8]>, height| {
                is_parent(table) && roll.asks(table, contract, height)
            };
            let rows = self.tables.decode(records, &gate);
            self.learn(roll, link, &rows.chunks[link.parent]);
            let is_by_name = |named: &Option<_>| named.is_some();
            has_news |= roll.count(link.child) > known && wanted.get(&link.child).is_none_or(is_by_name);
            has_news |= wanted
                .get(&link.child)
                .and_then(Option::as_ref)
                .is_some_and(|named| named.len() > self.tables.most_children_named());
        }
        if has_news && widen(wanted, self.wanted(roll, height, turn)) {
            // The next reading may meet another branch.
            roll.forget(&self.links, height);
            return None;
        }
        Some(self.tables.decode(records, &|table, contract, height| roll.owes(table, contract, height)))
    }

    async fn open(
        &self,
        wanted: &Wanted,
        span: Span,
        is_second: bool,
    ) -> Result<Box<dyn Reader<Batch = Records>>> {
        // With nothing owed for now, the blocks must still be passed.
        let is_usual = wanted.is_empty() || *wanted == self.roots.0;
        let source = if is_usual { self.roots.1.clone() } else { self.tables.records(wanted) };
        // It reads ahead by itself.
        if source.walks() {
            return Ok(if is_second { source.reread(span) } else { source.read(span) });
        }
        // An index may have been rewound since the consumer last asked.
        if !is_usual && source.network().await?.rewinds != self.network.lock().rewinds {
            return Err(Error::Unanchored);
        }
        Ok(Box::new(Eager::new(&*source, span)))
    }
}

/// Adds `more` to `wanted`, and returns whether that changed it.
fn widen(wanted: &mut Wanted, more: Wanted) -> bool {
    let before = wanted.clone();
    for (table, contracts) in more {
        match (wanted.entry(table).or_insert(Some(BTreeSet::new())), contracts) {
            (Some(named), Some(contracts)) => named.extend(contracts),
            (named, _) => *named = None,
        }
    }
    *wanted != before
}

#[async_trait]
impl Source for Sieve {
    type Batch = Rows;

    fn selections(&self) -> BTreeMap<String, String> {
        self.shared
            .outlines
            .iter()
            .map(|table| (table.schema.name.clone(), table.selection.clone()))
            .collect()
    }

    fn walks(&self) -> bool {
        self.shared.roots.1.walks()
    }

    async fn network(&self) -> Result<Network> {
        self.shared.roots.1.network().await.inspect(|network| self.shared.network.lock().clone_from(network))
    }

    async fn first_height(&self) -> Result<u64> {
        self.shared.roots.1.first_height().await
    }

    async fn height_at(&self, seconds: u64) -> Result<u64> {
        self.shared.roots.1.height_at(seconds).await
    }

    fn concern(&self) -> Option<String> {
        self.shared.roots.1.concern()
    }

    fn trust(&self) -> Trust {
        self.shared.roots.1.trust()
    }

    async fn head(&self) -> Result<Head> {
        self.shared.roots.1.head().await
    }

    async fn standing(&self, block: BlockRef) -> Result<Standing> {
        self.shared.roots.1.standing(block).await
    }

    fn read(&self, span: Span) -> Box<dyn Reader<Batch = Rows>> {
        let reader = self.reader(span, false);
        *self.roll.lock() = reader.roll.clone();
        Box::new(reader)
    }

    fn reread(&self, span: Span) -> Box<dyn Reader<Batch = Rows>> {
        Box::new(self.reader(span, true))
    }
}

struct SieveReader {
    shared: Arc<Shared>,
    roll: Arc<Mutex<Roll>>,
    span: Span,
    /// What the leg asks for, and the height at which another must begin.
    wanted: Wanted,
    turn: Option<u64>,
    /// Whether this is a second reading, of blocks that are in doubt.
    is_second: bool,
    leg: Option<Box<dyn Reader<Batch = Records>>>,
}

#[async_trait]
impl Reader for SieveReader {
    type Batch = Rows;

    async fn next(&mut self) -> Result<Page<Rows>> {
        let Self { shared, roll, span, wanted, turn, is_second, leg } = self;
        let height = span.after.next_height;
        if turn.is_some_and(|turn| turn <= height) {
            let roll = roll.lock();
            (*wanted, *turn, *leg) = (shared.wanted_at(&roll, height), roll.turn(height), None);
        }
        loop {
            let end_height = span.end_height.into_iter().chain(turn.map(|turn| turn - 1)).min();
            let reader = match leg {
                Some(reader) => reader,
                None => leg.insert(shared.open(wanted, Span { end_height, ..*span }, *is_second).await?),
            };
            let page = reader.next().await?;
            let mut roll = roll.lock();
            // An index cannot end a page at an unfinalized block whose hash it lacks, so the leg must go past.
            if let Some(passed) = turn.filter(|turn| page.end().is_none() && *turn <= page.head.tip_height) {
                (*turn, *leg) = (roll.turn(passed), None);
                widen(wanted, shared.wanted(&roll, height, *turn));
                continue;
            }
            let Some(batch) = shared.sift(&mut roll, &page.batch, height, *turn, wanted) else {
                *leg = None;
                continue;
            };
            span.pass(&page);
            return Ok(page.carrying(batch));
        }
    }
}
