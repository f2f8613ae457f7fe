//! From logs to table rows and typed events.

mod decoder;
mod file;
mod signature;
mod table;
mod typed;
mod value;

pub use decoder::{LogTables, TableDecoder};
pub use file::Abi;
pub use signature::Signature;
pub use table::EventTable;
pub use typed::{Event, EventSet};

use crate::{Log, Selector};
use counterfoil_core::{
    Position,
    records::{Header, Records},
    table::{Gate, Reject, RejectLog},
};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The logs that one table or typed event takes, and what becomes of those that do not fit.
struct Intake {
    name: String,
    selector: Selector,
    topic_count: usize,
    /// Whether it takes the logs of particular contracts, all of which should then fit.
    is_named: bool,
    /// The numbers of topics that the contracts' other events of the same signature have.
    overloads: Vec<usize>,
    /// Set for an event with no topic of its own. A log is its own only if it fits exactly.
    anonymous: Option<Signature>,
    rejects: RejectLog,
    /// Whether a log has fitted, or the lack of one has been warned of.
    shape_settled: AtomicBool,
}

/// What became of a log that was offered to an [`Intake`].
#[derive(PartialEq)]
enum Outcome {
    Unselected,
    /// Another event with the same signature hash, as ERC-721's `Transfer` is to ERC-20's.
    OtherShape,
    Taken,
}

impl Intake {
    fn new(name: &str, selector: Selector, topic_count: usize) -> Self {
        Self {
            name: name.into(),
            is_named: !selector.addresses.is_empty(),
            overloads: Vec::new(),
            anonymous: None,
            selector,
            topic_count,
            rejects: RejectLog::default(),
            shape_settled: false.into(),
        }
    }

    /// Calls `decode` if `log`, which is selected, has the right number of topics, and keeps it raw if it
    /// should fit but does not.
    fn offer(
        &self,
        header: &Header,
        log: &Log<'_>,
        rejects: &mut Vec<Reject>,
        decode: impl FnOnce() -> Result<(), String>,
    ) -> Outcome {
        let decoded = match (log.topics.len(), &self.anonymous) {
            (count, Some(signature)) => {
                let fits = count == self.topic_count && signature.may_have_logged(log) && decode().is_ok();
                return if fits { Outcome::Taken } else { Outcome::Unselected };
            }
            (count, _) if count == self.topic_count => decode(),
            (count, _) if self.overloads.contains(&count) => return Outcome::Unselected,
            _ if !self.is_named => return Outcome::OtherShape,
            _ => Err(self.misfit(log)),
        };
        self.shape_settled.store(true, Relaxed);
        if let Err(reason) = decoded {
            let position = Position { height: header.height, index: log.log_index };
            rejects.push(self.rejects.note(Reject {
                table: self.name.clone(),
                position,
                reason,
                raw: log.raw_json(),
            }));
        }
        Outcome::Taken
    }

    /// Warns, once, of a log of another shape that nothing else took, if no log has fitted yet. Otherwise
    /// a table of every contract with wrong `indexed` marks would stay empty in silence.
    fn passed_over(&self, log: &Log<'_>) {
        if !self.shape_settled.swap(true, Relaxed) {
            tracing::warn!(
                "{}: no log has fitted yet, and one was passed over: {}",
                self.name,
                self.misfit(log)
            );
        }
    }

    fn misfit(&self, log: &Log<'_>) -> String {
        format!(
            "it has {} indexed fields, but the signature marks {}. Check the `indexed` marks against the \
             contract's source",
            log.topics.len().saturating_sub(1),
            self.topic_count - 1,
        )
    }
}

/// Offers each log to each intake, calling `decode` with the place of any that takes it. Returns the rejects.
fn distribute<'a>(
    records: &'a Records,
    intakes: &[Intake],
    gate: Gate<'_>,
    mut decode: impl FnMut(usize, &Header, &Log<'a>) -> Result<(), String>,
) -> Vec<Reject> {
    let mut rejects = Vec::new();
    let mut passed_over = vec![None; intakes.len()];
    for block in records.blocks() {
        for log in block.records().filter_map(Log::read) {
            let (mut taken, mut other_shape) = (false, None);
            let is_selected = |(place, intake): &(usize, &Intake)| {
                intake.selector.matches(&log)
                    && gate(*place, Some(log.address.as_slice()), block.header.height)
            };
            for (place, intake) in intakes.iter().enumerate().filter(is_selected) {
                match intake.offer(&block.header, &log, &mut rejects, || decode(place, &block.header, &log)) {
                    Outcome::Taken => taken = true,
                    Outcome::OtherShape => other_shape = Some(place),
                    Outcome::Unselected => {}
                }
            }
            if let Some(place) = other_shape.filter(|_| !taken) {
                passed_over[place] = Some(log);
            }
        }
    }
    for (intake, log) in intakes.iter().zip(passed_over) {
        log.inspect(|log| intake.passed_over(log));
    }
    rejects
}
