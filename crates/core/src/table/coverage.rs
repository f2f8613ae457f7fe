//! Whose events a table takes, and from what height.

use crate::Change;
use serde::{Deserialize, Serialize};
use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
};

/// A longer list is not repeated in every checkpoint. The sink keeps it once, under its digest.
const MOST_NAMES_INLINE: usize = 16;

/// The reach of each table of events, by name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Coverage(pub BTreeMap<String, Reach>);

/// The part of a chain that one table takes its events from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reach {
    /// The first height, inclusive.
    pub start_height: u64,
    /// Whose events.
    pub contracts: Contracts,
}

/// Whose events a table takes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Contracts {
    /// Anyone's.
    Every,
    /// Those of a list.
    Listed(ContractList),
    /// Those of each contract that another table's column names, from the start of the block that names it.
    Children {
        /// The factory's table.
        table: String,
        /// Its column.
        column: String,
    },
}

/// Some contracts, each in its chain's one spelling.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ContractList {
    /// The same for the same contracts.
    pub digest: String,
    /// Empty for a long list that was read from a checkpoint.
    #[serde(default, skip_serializing_if = "is_long")]
    pub names: Arc<BTreeSet<String>>,
}

fn is_long(names: &Arc<BTreeSet<String>>) -> bool {
    names.len() > MOST_NAMES_INLINE || names.is_empty()
}

impl PartialEq for ContractList {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

impl ContractList {
    /// The list as the sink must keep it, unless a checkpoint holds it.
    pub fn kept_text(&self) -> Option<String> {
        is_long(&self.names).then(|| joined(&self.names))
    }
}

fn joined(names: &BTreeSet<String>) -> String {
    Vec::from_iter(names.iter().map(String::as_str)).join(" ")
}

impl Contracts {
    /// Those called `names`, or every contract if there are none.
    pub fn named(names: impl IntoIterator<Item = String>) -> Self {
        let names: BTreeSet<_> = names.into_iter().collect();
        let digest = format!("{:032x}", xxhash_rust::xxh3::xxh3_128(joined(&names).as_bytes()));
        if names.is_empty() {
            Self::Every
        } else {
            Self::Listed(ContractList { digest, names: names.into() })
        }
    }

    fn describe(&self) -> String {
        match self {
            Self::Every => "every contract".into(),
            Self::Listed(_) => "a list of contracts".into(),
            Self::Children { table, column } => format!("the contracts in `{table}.{column}`"),
        }
    }
}

impl Coverage {
    /// Whether it has no table.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The table that names the contracts of `table`, if one does.
    pub fn parent(&self, table: &str) -> Option<&str> {
        match &self.0.get(table)?.contracts {
            Contracts::Children { table, .. } => Some(table),
            _ => None,
        }
    }

    /// Its lists of contracts.
    pub fn lists(&mut self) -> impl Iterator<Item = &mut ContractList> {
        self.0.values_mut().filter_map(|reach| match &mut reach.contracts {
            Contracts::Listed(list) => Some(list),
            _ => None,
        })
    }

    /// Whether `table` may have rows under this coverage that it lacks under `held`, which this contains.
    pub fn exceeds(&self, held: &Self, table: &str) -> bool {
        self.0.get(table) != held.0.get(table) || self.parent(table).is_some_and(|up| self.exceeds(held, up))
    }

    /// The heights at which any table may have rows that it lacks under `held`.
    pub(crate) fn owed_heights(&self, held: &Self) -> Option<Range<u64>> {
        let owed = self.0.iter().filter(|(table, _)| self.exceeds(held, table)).map(|(table, reach)| {
            let has_new_parents = self.parent(table).is_some_and(|parent| self.exceeds(held, parent));
            let earlier =
                held.0.get(table).filter(|held| held.contracts == reach.contracts && !has_new_parents);
            reach.start_height..earlier.map_or(u64::MAX, |held| held.start_height)
        });
        owed.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
    }

    /// What it takes for `table` to go from this coverage to `asked`. Both must have their lists whole.
    pub(crate) fn change(&self, asked: &Self, table: &str) -> Option<Change> {
        let (before, now) = (self.0.get(table)?, asked.0.get(table)?);
        let moved = format!("changed its start_height from {} to {}", before.start_height, now.start_height);
        Some(match (&before.contracts, &now.contracts) {
            _ if now.start_height > before.start_height => Change::Refuse(moved),
            (Contracts::Listed(old), Contracts::Listed(new)) if old != new => {
                match old.names.difference(&new.names).next() {
                    Some(gone) => Change::Refuse(format!("no longer takes the events of {gone}")),
                    None => Change::Backfill(format!(
                        "gains {} of its contracts",
                        new.names.len() - old.names.len()
                    )),
                }
            }
            (old, new) if old != new => {
                Change::Refuse(format!("changed from {} to {}", old.describe(), new.describe()))
            }
            _ if now.start_height < before.start_height => Change::Backfill(moved),
            _ => {
                let parent = asked.parent(table).filter(|parent| asked.exceeds(self, parent))?;
                Change::Backfill(format!("gains contracts from `{parent}`"))
            }
        })
    }
}
