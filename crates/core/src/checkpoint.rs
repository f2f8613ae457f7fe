//! What a sink stores beside its rows.

use crate::{Cursor, Error, Network, Position, Result, Trail};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// The version of the stored checkpoint, and of the tables that it describes.
const FORMAT: u32 = 1;

/// A receipt for the rows that a sink holds, and the question that they answer.
///
/// A sink need not look inside: it stores [`to_json`](Self::to_json) with the rows, and compares
/// [`sequence`](Self::sequence).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    format: u32,
    /// The pipeline's name.
    pub pipeline: String,
    /// Rises by one with every commit and every rollback.
    pub sequence: u64,
    /// The chain that the rows came from.
    pub network: Network,
    /// What was asked of it.
    pub question: Question,
    /// How far the answer goes.
    pub trail: Trail,
}

impl Checkpoint {
    /// The checkpoint of a pipeline that has stored nothing yet.
    pub fn first(pipeline: &str, network: Network, question: Question) -> Self {
        let trail = Cursor::starting_at(question.start_height).into();
        Self { format: FORMAT, pipeline: pipeline.to_owned(), sequence: 0, network, question, trail }
    }

    /// The checkpoint to store after this one, for a consumer that has got as far as `trail`.
    pub fn next(&self, trail: &Trail) -> Self {
        self.next_whole(&trail.durable())
    }

    /// The same for a sink that keeps quiet blocks too, whose cursor is then the trail's own.
    pub fn next_whole(&self, trail: &Trail) -> Self {
        Self {
            format: FORMAT,
            pipeline: self.pipeline.clone(),
            sequence: self.sequence + 1,
            network: self.network.clone(),
            question: self.question.clone(),
            trail: trail.clone(),
        }
    }

    /// The checkpoint to store after this one, to go back to the very start.
    pub fn emptied(&self) -> Self {
        self.next(&Cursor::starting_at(self.question.start_height).into())
    }

    /// The last event stored.
    pub fn receipt(&self) -> Option<Position> {
        self.trail.receipt()
    }

    /// The sink holds every event before this, and none after it.
    pub fn cursor(&self) -> Cursor {
        self.trail.cursor()
    }

    /// The stored form.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a checkpoint has only string keys")
    }

    /// Reads the stored form, and refuses one that a later release wrote.
    pub fn from_json(json: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let damaged = |error| {
            Error::Damaged(format!("the stored checkpoint is damaged ({error}). Restore it from a backup"))
        };
        let Versioned { format } = serde_json::from_str(json).map_err(damaged)?;
        if format > FORMAT {
            return Err(Error::Refused(format!(
                "the stored checkpoint has format {format}, and this release reads up to {FORMAT}. Upgrade \
                 Counterfoil"
            )));
        }
        serde_json::from_str(json).map_err(damaged)
    }
}

/// What a pipeline asks of its chain. Rows that answer one question are never passed off as the answer
/// to another.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Question {
    /// The first height, inclusive.
    pub start_height: u64,
    /// What is selected, by name.
    pub selections: BTreeMap<String, String>,
    /// The tables that the pipeline owns.
    pub tables: Vec<OwnedTable>,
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

impl Question {
    /// How `asked` differs from this, the stored question, for each selection or table that does.
    pub fn changes(&self, asked: &Self) -> BTreeMap<String, String> {
        let names: BTreeSet<_> = self.names().chain(asked.names()).collect();
        let change = |name: &String| match (self.selection(name), asked.selection(name)) {
            (None, _) => Some("is new".to_owned()),
            (_, None) => Some("is stored but no longer asked for".to_owned()),
            (Some(before), Some(now)) if before != now => Some(format!("changed from {before} to {now}")),
            _ if self.start_height != asked.start_height => {
                Some(format!("changed its start_height from {} to {}", self.start_height, asked.start_height))
            }
            _ => None,
        };
        names.into_iter().filter_map(|name| Some((name.clone(), change(name)?))).collect()
    }

    /// Fails unless `asked` is this same question.
    pub fn expect(&self, asked: &Self) -> Result<()> {
        let changes: Vec<_> =
            self.changes(asked).iter().map(|(name, change)| format!("`{name}` {change}")).collect();
        if changes.is_empty() { Ok(()) } else { Err(Error::NeedsReset(changes.join("; "))) }
    }

    fn names(&self) -> impl Iterator<Item = &String> {
        self.selections.keys().chain(self.tables.iter().map(|table| &table.name))
    }

    fn selection(&self, name: &str) -> Option<&str> {
        let declared = || self.tables.iter().any(|table| table.name == name).then_some("a declared table");
        self.selections.get(name).map(String::as_str).or_else(declared)
    }
}
