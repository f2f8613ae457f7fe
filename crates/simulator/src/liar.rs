//! A provider that now and then leaves logs out of an answer.
//!
//! It lies about each block at most once. One that tells the same rare lie every time is what `verify` is for.

use crate::fate::{Fate, Trouble};
use counterfoil_sim::{Lie, Reply};
use parking_lot::Mutex;
use serde_json::Value;
use std::{collections::BTreeSet, sync::Arc};

const BY_HASH: &str = "short answer by hash";

pub struct Liar {
    pub fate: Fate,
    /// The hashes of the blocks that it has left logs out of.
    pub lied_about: Mutex<BTreeSet<String>>,
}

impl Liar {
    /// What it says to an `eth_getLogs`, unless that is the truth.
    pub fn reply(self: Arc<Self>, params: &Value) -> Option<Reply> {
        if !self.fate.strikes(Trouble::ShortAnswer) {
            return None;
        }
        let count = self.fate.number(1..6) as usize;
        let cuts =
            [Lie::KeepOldest(count), Lie::KeepNewest(count), Lie::DropFirstBlock, Lie::DropMiddleBlocks];
        let lie = self.fate.pick(&[[Lie::Empty, Lie::Null].as_slice(), &cuts].concat());
        let kind = if params[0].get("blockHash").is_some() { BY_HASH } else { "short answer" };
        Some(Reply::Edited(Box::new(move |truth| {
            let mut told = truth.clone();
            lie.tell(&mut told);
            let is_told = |log: &&Value| told.as_array().is_some_and(|logs| logs.contains(log));
            let left_out = truth.as_array().into_iter().flatten().filter(|log| !is_told(log));
            let blocks = BTreeSet::from_iter(left_out.map(|log| log["blockHash"].to_string()));
            let mut lied_about = self.lied_about.lock();
            if !blocks.is_empty() && lied_about.is_disjoint(&blocks) {
                self.fate.note(kind, format_args!("{lie:?}"));
                lied_about.extend(blocks);
                *truth = told;
            }
        })))
    }
}

/// A new block is delivered after one asking, so until it is confirmed, and so may be final, it may lack rows.
pub fn may_lack_rows(fate: &Fate) -> bool {
    fate.has_seen(BY_HASH)
}
