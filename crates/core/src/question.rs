//! What a pipeline asks of its chain, and how that may change.

use crate::{
    Error, Result,
    table::{Column, Coverage, Derived},
};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// What a pipeline asks of its chain. Rows that answer one question are never passed off as the answer
/// to another.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Question {
    /// The first height, inclusive.
    pub start_height: u64,
    /// What is selected, by name. It may not change.
    pub selections: BTreeMap<String, String>,
    /// The tables of events, and those of a handler.
    pub tables: Vec<OwnedTable>,
    /// The contracts and heights of each table, where those may grow.
    #[serde(default, skip_serializing_if = "Coverage::is_empty")]
    pub coverage: Coverage,
    /// The tables that the sink works out from the others.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub derived: Vec<Derived>,
    /// The indexes to build once a backfill is done.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub indexes: Vec<TableIndex>,
    /// Who is told of new rows, by the name of their queue.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub hooks: BTreeMap<String, Hook>,
    /// The height that each starting time was found to stand for.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub start_times: BTreeMap<u64, u64>,
}

/// A table that only its pipeline may write.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OwnedTable {
    /// Its name in the sink.
    pub name: String,
    /// For a table of events, the columns that hold each row's height and index. `None` for a table
    /// that a handler keeps.
    pub position_columns: Option<[String; 2]>,
}

/// An index that the user asked for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TableIndex {
    /// Its table.
    pub table: String,
    /// Its columns, in order.
    pub columns: Vec<Column>,
}

/// A receiver of one table's new rows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hook {
    /// The table.
    pub table: String,
    /// Tells it from the table's other receivers, without giving its URL away.
    pub receiver_digest: String,
    /// Rows below this height are history, and are not announced.
    pub first_height: u64,
}

/// What it takes for a stored table to answer another question.
#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    /// Rows are missing, for this reason.
    Backfill(String),
    /// Rows would have to be dropped or rewritten, for this reason.
    Refuse(String),
}

impl Question {
    /// The name of every table that the pipeline owns.
    pub fn table_names(&self) -> impl Iterator<Item = &str> {
        self.tables.iter().map(|table| table.name.as_str()).chain(self.derived.iter().map(Derived::name))
    }

    /// How `asked` differs from this, the stored question, for each selection or table that does.
    pub fn changes(&self, asked: &Self) -> BTreeMap<String, Change> {
        let names: BTreeSet<_> = self.names().chain(asked.names()).collect();
        names.into_iter().filter_map(|name| Some((name.to_owned(), self.change(asked, name)?))).collect()
    }

    fn change(&self, asked: &Self, name: &str) -> Option<Change> {
        let derived = asked.derived.iter().find(|derived| derived.name() == name);
        let can_grow = !self.coverage.is_empty() && !asked.coverage.is_empty();
        Some(match (self.selection(name), asked.selection(name)) {
            (None, _) if can_grow => Change::Backfill("is new".into()),
            (None, _) => Change::Refuse("is new".into()),
            (_, None) => Change::Refuse("is stored but no longer asked for".into()),
            (Some(before), Some(now)) if before != now => {
                Change::Refuse(format!("changed from {before} to {now}"))
            }
            _ if derived.is_some() => {
                let grown = derived?.sources().find(|table| asked.coverage.exceeds(&self.coverage, table))?;
                Change::Backfill(format!("is fed by `{grown}`"))
            }
            _ if can_grow => self.coverage.change(&asked.coverage, name)?,
            _ if self.start_height != asked.start_height => Change::Refuse(format!(
                "changed its start_height from {} to {}",
                self.start_height, asked.start_height
            )),
            _ => return None,
        })
    }

    /// Fails unless every row that answers this question also belongs in the answer to `asked`.
    pub fn expect(&self, asked: &Self) -> Result<()> {
        let refusal = |(name, change): (String, Change)| match change {
            Change::Refuse(why) => Some((format!("`{name}` {why}"), name)),
            Change::Backfill(_) => None,
        };
        let (reasons, tables): (Vec<_>, Vec<_>) = self.changes(asked).into_iter().filter_map(refusal).unzip();
        match reasons.join("; ") {
            _ if tables.is_empty() => Ok(()),
            reason if self.coverage.is_empty() => Err(Error::NeedsReset(reason)),
            reason => Err(Error::NeedsDrop { reason, tables: self.with_dependents(tables) }),
        }
    }

    /// `tables`, and all that are made from them.
    pub fn with_dependents(&self, mut tables: Vec<String>) -> Vec<String> {
        while let Some(name) = self.table_names().find(|name| {
            let derived = self.derived.iter().filter(|derived| derived.name() == *name);
            let mut sources = derived.flat_map(Derived::sources).chain(self.coverage.parent(name));
            !tables.iter().any(|table| table == name)
                && sources.any(|source| tables.iter().any(|t| t == source))
        }) {
            tables.push(name.to_owned());
        }
        tables
    }

    /// The same question with none of `tables`.
    pub fn without(&self, tables: &[String]) -> Self {
        let (mut rest, stays) = (self.clone(), |name: &str| !tables.iter().any(|table| table == name));
        rest.selections.retain(|name, _| stays(name));
        rest.tables.retain(|table| stays(&table.name));
        rest.coverage.0.retain(|name, _| stays(name));
        rest.derived.retain(|derived| stays(derived.name()));
        rest.indexes.retain(|index| stays(&index.table));
        rest.hooks.retain(|_, hook| stays(&hook.table));
        rest
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        self.selections.keys().map(String::as_str).chain(self.table_names())
    }

    fn selection(&self, name: &str) -> Option<&str> {
        let declared = || self.tables.iter().any(|table| table.name == name).then_some("a declared table");
        self.selections.get(name).map(String::as_str).or_else(declared)
    }
}
