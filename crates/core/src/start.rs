//! Where a pipeline begins.

use crate::{Batch, Cursor, Error, Result, Source, Span};
use std::collections::BTreeMap;

/// A first height, inclusive, or a way to find one. Each is worked out once, and then kept with the receipt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// This height.
    Height(u64),
    /// The first that the source holds.
    First,
    /// The tip.
    Latest,
    /// The first block at or after this time, in seconds since 1970.
    Time(u64),
}

impl Start {
    /// The height, if that takes no question to a source. `stored` is where the last run began, and `times`
    /// has the times that were looked up before.
    pub fn known(self, stored: Option<u64>, times: &BTreeMap<u64, u64>) -> Option<u64> {
        match self {
            Self::Height(height) => Some(height),
            Self::First | Self::Latest => stored,
            Self::Time(seconds) => times.get(&seconds).copied(),
        }
    }

    /// The height, asking `source` if need be.
    pub(crate) async fn resolve<S: Source + ?Sized>(
        self,
        source: &S,
        stored: Option<u64>,
        times: &mut BTreeMap<u64, u64>,
    ) -> Result<u64> {
        match (self.known(stored, times), self) {
            (Some(height), _) => Ok(height),
            (_, Self::Time(seconds)) => {
                let height = source.height_at(seconds).await?;
                Ok(*times.entry(seconds).or_insert(height))
            }
            (_, Self::Latest) => Ok(source.head().await?.tip_height),
            _ => source.first_height().await,
        }
    }
}

/// Strides back from the tip and then bisects, so that a pruned node is asked about little old history.
pub(crate) async fn search<S: Source + ?Sized>(source: &S, seconds: u64) -> Result<u64> {
    let (first, tip) = (source.first_height().await?, source.head().await?.tip_height);
    if time_at_or_below(source, first, tip).await? < Some(seconds) {
        return Err(Error::Behind("the source has no block as late as `start_height` yet".into()));
    }
    let (mut low, mut high, mut stride) = (first, tip, 1);
    while low < high {
        let probe = if low == first { high.saturating_sub(stride).max(first) } else { low.midpoint(high) };
        if time_at_or_below(source, first, probe).await? >= Some(seconds) {
            (high, stride) = (probe, stride * 2);
        } else {
            low = probe + 1;
        }
    }
    if high == first && first > 1 && time_at_or_below(source, first, first).await? != Some(seconds) {
        return Err(Error::Refused(format!(
            "the source begins at block {first}, after the date in `start_height`. Start there or later"
        )));
    }
    Ok(high)
}

/// The time of the newest block in `first..=last` whose header the source has.
async fn time_at_or_below<S: Source + ?Sized>(source: &S, first: u64, last: u64) -> Result<Option<u64>> {
    let mut blocks = 1u64;
    loop {
        let after = Cursor::starting_at((last + 1).saturating_sub(blocks).max(first));
        let mut span = Span {
            after,
            anchor_is_final: false,
            end_height: Some(last),
            finalized_only: false,
            confirmed_only: true,
        };
        let (mut reader, mut time) = (source.read(span), None);
        while span.after.next_height <= last {
            let page = reader.next().await?;
            page.end()
                .ok_or_else(|| Error::Behind(format!("the source has not reached block {last} yet")))?;
            time = page.batch.newest_time().or(time);
            span.pass(&page);
        }
        if time.is_some() || after.next_height == first {
            return Ok(time);
        }
        blocks = blocks.saturating_mul(16);
    }
}
