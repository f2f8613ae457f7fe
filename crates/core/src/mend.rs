//! Acting on a source's doubts: having them rechecked, and sending the consumer back to where events were missed.

use crate::{
    Cursor, Error, Health, Result, Source, Trail, Trust,
    recheck::{Finding, Recheck},
};
use std::sync::Arc;

/// One stream's dealings with its source's [`Trust`].
pub(crate) struct Mender {
    health: Health,
    /// Whether a recheck that cannot be done ends the stream, or is only shown and tried again.
    pub gives_up: bool,
    /// The number of the newest doubt that has been taken in.
    last_doubt: u64,
    /// Why blocks are in doubt. There is none for what an earlier run left.
    reason: Option<String>,
    /// The doubt ends below this height. What was read since is not affected.
    end_height: u64,
    /// Whether all since the trail's `strict_height` has been read strictly, or will have been after the recheck.
    is_strict: bool,
    /// The recheck under way, and the height below which it ends.
    recheck: Option<(Recheck, u64)>,
}

impl Mender {
    pub fn new(trail: &mut Trail, health: Health) -> Self {
        let end_height = trail.cursor().next_height;
        if let Some(height) = trail.assurance.provisional_height {
            trail.assurance.doubt(height, end_height);
        }
        Self {
            health,
            gives_up: false,
            last_doubt: 0,
            reason: None,
            end_height,
            is_strict: false,
            recheck: None,
        }
    }

    /// Takes in what the source says now. Returns whether it has new doubts, which hold for pages read ahead too.
    pub fn hear(&mut self, trust: &Trust, trail: &mut Trail) -> bool {
        let next_height = trail.cursor().next_height;
        let start_height = trail.start_height();
        let assurance = &mut trail.assurance;
        let known = self.last_doubt;
        for doubt in trust.doubts.iter().filter(|doubt| doubt.number > known) {
            if doubt.from_height.is_none() {
                if assurance.strictness < trust.strictness {
                    assurance.strict_height = 0;
                }
                assurance.strictness = trust.strictness.max(1);
                self.is_strict = true;
            }
            let height = doubt.from_height.unwrap_or(assurance.strict_height).max(start_height);
            if height < next_height {
                assurance.doubt(height, next_height);
                self.end_height = next_height;
                self.reason = Some(doubt.reason.clone());
                self.recheck = None;
                tracing::warn!(
                    "{}: reading again from block {height}, to mend any missing rows",
                    self.health.name()
                );
            }
            self.last_doubt = doubt.number;
        }
        self.is_strict &= trust.strictness >= assurance.strictness;
        self.last_doubt > known
    }

    /// Takes note of how the trail's newest page was read.
    pub fn note_page(&self, trust: &Trust, trail: &mut Trail) {
        let next_height = trail.cursor().next_height;
        let provisional_height = trust.provisional_height.filter(|height| *height < next_height);
        trail.assurance.provisional_height =
            provisional_height.into_iter().chain(trail.assurance.unconfirmed_height()).min();
        if self.is_strict && trail.assurance.recheck_height.is_none() {
            trail.assurance.strict_height = next_height;
        }
    }

    /// Hears that the trail now ends at `cursor`.
    pub fn note_retreat(&mut self, cursor: Cursor) {
        self.end_height = self.end_height.min(cursor.next_height);
        self.recheck.take_if(|(_, end_height)| *end_height > cursor.next_height);
    }

    /// Starts the recheck that `trail` is owed, unless that is under way.
    pub fn pursue<S: Source + ?Sized>(&mut self, source: &Arc<S>, trail: &Trail) {
        let Some(from_height) = trail.assurance.recheck_height.filter(|_| self.recheck.is_none()) else {
            return;
        };
        // Final blocks go first and alone, so that a fork does not make their recheck start over.
        let floor_height = trail.floor().next_height;
        let end_height =
            if from_height < floor_height { self.end_height.min(floor_height) } else { self.end_height };
        let places = trail.places(from_height..end_height);
        let end_height = places.last().map_or(end_height, |(cursor, _)| cursor.next_height);
        let recheck =
            Recheck::spawn(source.clone(), places, floor_height, self.health.of_recheck(), self.gives_up);
        self.recheck = Some((recheck, end_height));
    }

    /// Shows in health what `trail` is owed.
    pub fn report(&self, trail: &Trail) {
        self.health.doubts(trail.assurance.recheck_height, self.reason.as_deref());
    }

    /// What the recheck finds next; never, if there is none. Cancel-safe.
    pub async fn next_finding(&mut self) -> Finding {
        match &mut self.recheck {
            Some((recheck, _)) => recheck.next().await,
            None => std::future::pending().await,
        }
    }

    /// Takes `finding` into `trail`. Returns whether that went back, which it may do past final blocks only if the
    /// consumer `undoes_final_blocks`.
    pub fn apply(&mut self, finding: Finding, trail: &mut Trail, undoes_final_blocks: bool) -> Result<bool> {
        let name = self.health.name();
        let assurance = &mut trail.assurance;
        match finding {
            Finding::RightBelow(height) => {
                // A second reading has a strictness of at least 1.
                if assurance.strictness == 1 && assurance.recheck_height <= Some(assurance.strict_height) {
                    assurance.strict_height = assurance.strict_height.max(height);
                }
                assurance.recheck_height = assurance.recheck_height.max(Some(height));
            }
            Finding::Done(height) => {
                self.recheck = None;
                assurance.recheck_height = (height < self.end_height).then_some(height);
                if assurance.recheck_height.is_none() && self.reason.take().is_some() {
                    tracing::info!("{name}: the blocks in doubt were read again, and no row was missing");
                }
            }
            Finding::WrongAfter(place) => {
                let height = place.0.next_height;
                if height < trail.floor().next_height && !undoes_final_blocks {
                    return Err(Error::NeedsReset(format!(
                        "the source left out events from block {height} on, and what was made of final blocks \
                         cannot be undone"
                    )));
                }
                tracing::warn!(
                    "{name}: some events from block {height} on were wrong or missing. Mending them"
                );
                trail.go_back_to(place);
                trail.assurance.recheck_height = None;
                self.recheck = None;
                self.reason = None;
                return Ok(true);
            }
            Finding::Failed(error) => {
                let height = assurance.recheck_height.unwrap_or(0);
                let cause =
                    format!("blocks from {height} on are in doubt, and cannot be read again: {error}");
                if self.gives_up {
                    return Err(Error::Refused(cause));
                }
                self.health.recheck_failed(&Error::Unavailable(cause));
            }
        }
        Ok(false)
    }
}
