//! Which contracts belong to each table, and since when.

use super::{Chunk, Contracts, Coverage, Value};
use foldhash::HashMap;

/// The contracts of one table under one coverage.
#[derive(Clone, Default)]
struct Members {
    /// `u64::MAX` if the coverage lacks the table.
    start_height: u64,
    /// Each contract's key, and the height from which it counts. `None` for every contract.
    since: Option<HashMap<Box<[u8]>, u64>>,
}

impl Members {
    /// With no `contract`, whether the table takes anyone's events.
    #[inline]
    fn admits(&self, contract: Option<&[u8]>, height: u64) -> bool {
        height >= self.start_height
            && self
                .since
                .as_ref()
                .zip(contract)
                .is_none_or(|(since, contract)| since.get(contract).is_some_and(|since| *since <= height))
    }
}

/// A table whose contracts another table names.
#[derive(Clone)]
pub(super) struct Link {
    pub child: usize,
    pub parent: usize,
    pub column: String,
}

/// What is asked, and what the sink already holds. Tables are known by their places.
#[derive(Clone)]
pub(super) struct Roll {
    asked: Vec<Members>,
    /// Each from its height on, ascending.
    held: Vec<(u64, Vec<Members>)>,
}

impl Roll {
    pub fn new(
        tables: &[&str],
        asked: &Coverage,
        held: &[(u64, Coverage)],
        key: impl Fn(&str) -> Box<[u8]>,
    ) -> Self {
        let members = |coverage: &Coverage| {
            let of_table = |table: &&str| {
                let Some(reach) = coverage.0.get(*table) else {
                    return Members { start_height: u64::MAX, since: None };
                };
                let since = match &reach.contracts {
                    Contracts::Every => None,
                    Contracts::Listed(list) => Some(list.names.iter().map(|name| (key(name), 0)).collect()),
                    Contracts::Children { .. } => Some(HashMap::default()),
                };
                Members { start_height: reach.start_height, since }
            };
            tables.iter().map(of_table).collect()
        };
        Self {
            asked: members(asked),
            held: held.iter().map(|(height, held)| (*height, members(held))).collect(),
        }
    }

    fn held_at(&self, table: usize, height: u64) -> Option<&Members> {
        self.held.iter().rfind(|(from, _)| *from <= height).map(|(_, members)| &members[table])
    }

    /// Whether `table` should have this event.
    #[inline]
    pub fn asks(&self, table: usize, contract: Option<&[u8]>, height: u64) -> bool {
        self.asked[table].admits(contract, height)
    }

    /// Whether it should, and does not.
    #[inline]
    pub fn owes(&self, table: usize, contract: Option<&[u8]>, height: u64) -> bool {
        self.asks(table, contract, height)
            && !self.held_at(table, height).is_some_and(|held| held.admits(contract, height))
    }

    /// The contracts whose events `table` is owed from `height` up to the next [`turn`](Self::turn), as far as
    /// they are known; or, if `whole`, all that it asks for. `None` stands for all that the table could take.
    pub fn contracts(&self, table: usize, height: u64, whole: bool) -> Option<impl Iterator<Item = &[u8]>> {
        let asked = &self.asked[table];
        let held = self.held_at(table, height).filter(|held| !whole && held.start_height <= height);
        let is_idle = asked.start_height > height || held.is_some_and(|held| held.since.is_none());
        let is_owed = move |contract: &[u8], since: u64| {
            !held.is_some_and(|held| held.admits(Some(contract), height.max(since)))
        };
        let known = asked.since.iter().filter(move |_| !is_idle).flatten();
        let owed =
            known.filter_map(move |(contract, since)| is_owed(contract, *since).then_some(&**contract));
        (is_idle || asked.since.is_some()).then_some(owed)
    }

    /// How many contracts `table` is known to have.
    pub fn count(&self, table: usize) -> usize {
        self.asked[table].since.as_ref().map_or(0, HashMap::len)
    }

    /// The next height above `height` at which a table, or a stretch that the sink holds, begins.
    pub fn turn(&self, height: u64) -> Option<u64> {
        let tables = self.held.iter().flat_map(|(_, members)| members).chain(&self.asked);
        let turns = tables.map(|members| members.start_height).chain(self.held.iter().map(|(from, _)| *from));
        turns.filter(|turn| (height + 1..u64::MAX).contains(turn)).min()
    }

    /// Takes in the children that `rows` of the link's parent name. The rows' emitters are in `emitter_column`.
    pub fn learn(
        &mut self,
        link: &Link,
        rows: &Chunk,
        emitter_column: &str,
        key: impl Fn(&str) -> Box<[u8]>,
    ) {
        let [heights, emitters, children] =
            [rows.schema.key_names().next().unwrap_or_default(), emitter_column, &link.column]
                .map(|name| rows.view(name));
        for row in 0..rows.row_count() {
            let (Value::Int(height), Value::Text(emitter), Value::Text(child)) =
                (heights.get(row), emitters.get(row), children.get(row))
            else {
                continue;
            };
            let (height, emitter, child) = (height as u64, key(emitter), key(child));
            for tables in self.held.iter_mut().map(|(_, members)| members).chain([&mut self.asked]) {
                if tables[link.parent].admits(Some(&emitter), height)
                    && let Some(children) = &mut tables[link.child].since
                {
                    let since = children.entry(child.clone()).or_insert(height);
                    *since = height.min(*since);
                }
            }
        }
    }

    /// Forgets the children that were named from `height` on.
    pub fn forget(&mut self, links: &[Link], height: u64) {
        for tables in self.held.iter_mut().map(|(_, members)| members).chain([&mut self.asked]) {
            for link in links {
                tables[link.child]
                    .since
                    .iter_mut()
                    .for_each(|children| children.retain(|_, since| *since < height));
            }
        }
    }
}
