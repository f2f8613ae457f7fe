//! What a sink stores beside its rows.

use crate::{Cursor, Error, Network, Position, Question, Result, Trail, table::Coverage};
use serde::{Deserialize, Serialize};
use std::ops::Range;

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
    /// What the answer lacks since the question grew, by ascending height.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub backfills: Vec<Backfill>,
    /// Where the cursor stood when the question last grew. Rows below it that come later are history.
    #[serde(default)]
    pub grown_at_height: u64,
}

/// A stretch of which the sink holds less than is now asked. It lasts until the next, or for good.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Backfill {
    /// Where it begins.
    pub next_height: u64,
    /// What the sink holds of it.
    pub held: Coverage,
}

impl Checkpoint {
    /// The checkpoint of a pipeline that has stored nothing yet.
    pub fn first(pipeline: &str, network: Network, question: Question) -> Self {
        let trail = Cursor::starting_at(question.start_height).into();
        let (pipeline, backfills) = (pipeline.to_owned(), Vec::new());
        Self {
            format: FORMAT,
            pipeline,
            sequence: 0,
            network,
            question,
            trail,
            backfills,
            grown_at_height: 0,
        }
    }

    /// The checkpoint to store after this one, for a consumer that has got as far as `trail`.
    pub fn next(&self, trail: &Trail) -> Self {
        // A backfill may have stored rows anywhere below the cursor, so that must not fall back.
        if self.backfills.is_empty() { self.next_whole(&trail.durable()) } else { self.next_whole(trail) }
    }

    /// The same for a sink that keeps quiet blocks too, whose cursor is then the trail's own.
    pub fn next_whole(&self, trail: &Trail) -> Self {
        let (end_height, mut backfills) = (trail.cursor().next_height, self.backfills.clone());
        backfills.iter_mut().for_each(|backfill| backfill.next_height = backfill.next_height.min(end_height));
        Self {
            format: FORMAT,
            pipeline: self.pipeline.clone(),
            sequence: self.sequence + 1,
            network: self.network.clone(),
            question: self.question.clone(),
            trail: trail.clone(),
            backfills,
            grown_at_height: self.grown_at_height.min(end_height),
        }
    }

    /// The checkpoint to store after this one, to ask `question` from now on. It must only add to the stored one.
    pub fn grown(&self, question: Question) -> Self {
        let mut trail = self.trail.clone();
        trail.lower_start(question.start_height);
        let mut next = Self { question, ..self.next_whole(&trail) };
        if let Some(owed) = next.question.coverage.owed_heights(&self.question.coverage) {
            let next_height = owed.start.min(trail.cursor().next_height);
            // An unfinished backfill that lies no further on reads for the new question as well.
            if next.backfills.first().is_none_or(|unfinished| next_height < unfinished.next_height) {
                next.backfills.insert(0, Backfill { next_height, held: self.question.coverage.clone() });
            }
            next.grown_at_height = trail.cursor().next_height;
            // The backfill will store rows below the cursor, however strictly the others were read.
            next.trail.assurance.strict_height = 0;
        }
        next
    }

    /// The heights at which rows may still be owed, if a backfill is under way.
    pub fn owed_heights(&self) -> Option<Range<u64>> {
        let (first, least) = (self.backfills.first()?.next_height, &self.backfills.last()?.held);
        Some(first..self.question.coverage.owed_heights(least).map_or(first, |owed| owed.end.max(first)))
    }

    /// The height up to which every table is whole.
    pub fn whole_height(&self) -> Option<u64> {
        self.owed_heights().map_or(self.cursor().next_height, |owed| owed.start).checked_sub(1)
    }

    /// Whether `table` may lack rows below the cursor.
    pub fn owes(&self, table: &str) -> bool {
        let derived = self.question.derived.iter().filter(|derived| derived.name() == table);
        let mut sources = derived.flat_map(|derived| derived.sources()).chain([table]);
        self.backfills
            .last()
            .is_some_and(|least| sources.any(|table| self.question.coverage.exceeds(&least.held, table)))
    }

    /// This checkpoint, with nothing owed below `height`.
    pub(crate) fn filled_to(mut self, height: u64) -> Self {
        let end_height = self.owed_heights().map_or(0, |owed| owed.end).min(self.cursor().next_height);
        let passed = self.backfills.partition_point(|backfill| backfill.next_height <= height);
        self.backfills
            .drain(..if height >= end_height { self.backfills.len() } else { passed.saturating_sub(1) });
        self.backfills.first_mut().into_iter().for_each(|backfill| backfill.next_height = height);
        self
    }

    /// The checkpoint to store after this one, to go back to the very start.
    pub fn emptied(&self) -> Self {
        Self { backfills: Vec::new(), ..self.next(&Cursor::starting_at(self.question.start_height).into()) }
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
