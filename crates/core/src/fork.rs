//! Finding where a source's chain parts from ours.

use crate::{BlockRef, Error, Result, Source, Standing};

/// How a source's chain compares with blocks that we know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Divergence {
    /// It has them all.
    None,
    /// It has a mere prefix of them. This is not a fork: wait.
    Behind,
    /// It has replaced some.
    Fork {
        /// The newest known block that it still has: the common ancestor to go back to.
        ancestor: Option<BlockRef>,
        /// The oldest known block that it has replaced.
        orphan: BlockRef,
        /// Whether its tip is below our newest block.
        shorter: bool,
    },
}

/// Compares `known`, which is ascending and on one branch, with the source's chain.
///
/// Takes about twice the logarithm of the fork's depth in questions, and asks about old blocks only if
/// the fork reaches them, since a pruned node cannot answer for those. A block that the source cannot
/// judge counts as orphaned, unless it is at or below `finalized_height`.
pub async fn find_divergence<S: Source + ?Sized>(
    source: &S,
    known: &[BlockRef],
    finalized_height: Option<u64>,
) -> Result<Divergence> {
    // Blocks before `held` are canonical, and those from `lost` on are not.
    let (mut held, mut lost) = (0, known.len());
    let (mut stride, mut first_lost, mut shorter) = (1, Standing::Canonical, false);
    while held < lost {
        let probe = if held == 0 { lost.saturating_sub(stride) } else { held.midpoint(lost) };
        match standing(source, known[probe]).await? {
            Standing::Canonical => held = probe + 1,
            Standing::Unknown if Some(known[probe].height) <= finalized_height => held = probe + 1,
            standing => {
                (lost, first_lost, stride) = (probe, standing, stride * 2);
                shorter |= standing == Standing::AboveTip;
            }
        }
    }
    Ok(match first_lost {
        Standing::Canonical => Divergence::None,
        Standing::AboveTip => Divergence::Behind,
        Standing::Orphaned | Standing::Unknown => {
            Divergence::Fork { ancestor: known[..held].last().copied(), orphan: known[lost], shorter }
        }
    })
}

/// Asks up to three times, since one failure would start the whole search over.
async fn standing<S: Source + ?Sized>(source: &S, block: BlockRef) -> Result<Standing> {
    for _ in 0..2 {
        match source.standing(block).await {
            Err(Error::Unavailable(_)) => {}
            answer => return answer,
        }
    }
    source.standing(block).await
}
