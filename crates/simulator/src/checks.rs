//! The guarantees, checked against what a reader of the files finds there.

use crate::{
    config::{Config, LATEST, Layout, MAIN, SUM},
    fate::Fate,
    liar::may_lack_rows,
    store::Store,
    truth::{Row, Truth, replay},
};
use alloy_primitives::I256;
use counterfoil_core::{BlockRef, Checkpoint};
use counterfoil_index::Index;
use serde_json::Value;
use std::{collections::BTreeMap, fmt::Debug};

type Verdict = Result<(), String>;

fn same<T: PartialEq + Debug>(what: &str, held: &[T], right: &[T]) -> Verdict {
    match (0..held.len().max(right.len())).find(|&place| held.get(place) != right.get(place)) {
        Some(place) => Err(format!("{what} is {:?}, and should be {:?}", held.get(place), right.get(place))),
        None => Ok(()),
    }
}

fn is_final(truth: &Truth, block: Option<BlockRef>) -> Verdict {
    match block.filter(|block| block.height > truth.final_height || !truth.is_canonical(*block)) {
        Some(block) => Err(format!("{block:?} is called final, and is not")),
        None => Ok(()),
    }
}

/// An index holds every record of one branch, and no other.
pub fn index(index: &Index, truth: &Truth) -> Verdict {
    let Ok(snapshot) = index.snapshot() else { return Ok(()) };
    let Some(height) = snapshot.heights.clone().next_back() else { return Ok(()) };
    let parent_hash = match snapshot.hash_at(height) {
        // Its archive is down.
        Err(error) if error.is_transient() => return Ok(()),
        hash => hash.map_err(|error| error.to_string())?,
    };
    let branch = truth.before(counterfoil_core::Cursor { next_height: height + 1, parent_hash })?;
    let records: u64 = branch.iter().map(|block| block.records).sum();
    same("the count of records", &[snapshot.record_count()], &[records])?;
    is_final(truth, snapshot.head.finalized)
}

/// A reader of one pipeline's tables.
pub struct Inspector {
    pub store: Store,
    pub fate: Fate,
    /// Where the final blocks ended at the last look.
    pub floor_height: u64,
}

impl Inspector {
    /// The rows are exactly those of the branch that the checkpoint names, as far as it says. Returns them.
    pub fn step(&mut self, layout: &Layout, truth: &Truth, may_go_back: bool) -> Result<Vec<Row>, String> {
        let stored = self.store.checkpoint()?;
        let (branch, mut held, mut right) = (truth.before(stored.cursor())?, Vec::new(), Vec::<Row>::new());
        for (table, name) in layout.tables.iter().map(|table| table.name).enumerate() {
            if stored.question.coverage.0.contains_key(name) {
                held.extend(self.store.rows(layout, table, name)?);
            }
        }
        let unfilled = stored.backfills.iter().map(|backfill| (backfill.next_height, &backfill.held));
        for (first_height, coverage) in [(0, &stored.question.coverage)].into_iter().chain(unfilled) {
            right.retain(|row| row.height < first_height);
            let rows = replay(layout, &Config::covering(layout, coverage), &branch);
            right.extend(rows.into_iter().filter(|row| row.height >= first_height));
        }
        right.sort();
        if may_lack_rows(&self.fate) {
            let is_final = |row: &Row| row.height < stored.trail.floor().next_height;
            right.retain(|row| is_final(row) || held.binary_search(row).is_ok());
        }
        same("a row", &held, &right)?;
        let (tally, last_height) = (stored.trail.tally(), held.iter().map(|row| row.height).max());
        same(
            "the receipt",
            &[(tally.events, tally.last.map(|last| last.height))],
            &[(held.len() as u64, last_height)],
        )?;
        is_final(truth, stored.trail.finalized())?;
        let floor_height =
            Some(stored.trail.floor().next_height).filter(|height| *height > stored.question.start_height);
        let before = std::mem::replace(&mut self.floor_height, floor_height.unwrap_or(0));
        if self.floor_height < before && !may_go_back {
            return Err(format!("final blocks were undone, from {before} to {}", self.floor_height));
        }
        self.derived(layout, &stored, held.iter().filter(|row| row.table == MAIN)).map(|()| held)
    }

    /// Sums and latest rows are those of the stored rows.
    fn derived<'a>(
        &self,
        layout: &Layout,
        stored: &Checkpoint,
        rows: impl Iterator<Item = &'a Row>,
    ) -> Verdict {
        let (mut totals, mut latest) = (BTreeMap::<_, I256>::new(), BTreeMap::new());
        for row in rows {
            *totals.entry(row.contract.clone()).or_default() += row.value.parse::<I256>().expect("an amount");
            latest.insert(&row.contract, row.clone());
        }
        if stored.question.selections.contains_key(SUM) {
            let totals = Vec::from_iter(totals.into_iter().map(|(key, total)| (key, total.to_string())));
            same(
                "a total",
                &self.store.query(&format!("SELECT {}, total FROM {SUM} ORDER BY 1", layout.columns[2]))?,
                &totals,
            )?;
        }
        if stored.question.selections.contains_key(LATEST) {
            let mut latest = Vec::from_iter(latest.into_values());
            latest.sort();
            same("a latest row", &self.store.rows(layout, MAIN, LATEST)?, &latest)?;
        }
        Ok(())
    }

    /// The tables equal a replay of the chain up to `height`, and a receiver of the webhooks knows the same.
    pub fn end(&mut self, layout: &Layout, truth: &Truth, config: &Config, height: u64) -> Verdict {
        let rows = self.step(layout, truth, true)?;
        same("a row", &rows, &replay(layout, config, &truth.canonical[..=height as usize]))?;
        let Some(hook) = self.store.checkpoint()?.question.hooks.into_values().next() else { return Ok(()) };
        let mut known = Vec::new();
        for (id, body) in self
            .store
            .query::<(String, String)>("SELECT id, body FROM _counterfoil_outbox ORDER BY sequence, place")?
        {
            let message: Value = body.parse().expect("JSON");
            match message["data"]["retracts"].as_str() {
                Some(retracted) => {
                    same("a retraction", &[Some(retracted.to_owned())], &[known.pop().map(|(id, _)| id)])?
                }
                None => known.push((id, message["data"]["row"][layout.tables[MAIN].value_column].clone())),
            }
        }
        let news = rows.iter().filter(|row| row.table == MAIN && row.height >= hook.first_height);
        let known = Vec::from_iter(known.into_iter().map(|(_, value)| value));
        same("an announced row", &known, &Vec::from_iter(news.map(|row| Value::from(&*row.value))))
    }
}
