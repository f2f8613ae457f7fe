//! Every block of every branch, in terms that owe nothing to the product, and the rows that a branch should give.

use crate::config::{Config, Layout};
use counterfoil_core::{BlockHash, BlockRef, Cursor};
use std::{collections::HashMap, sync::Arc};

/// One event of one of the layout's tables.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Row {
    pub table: usize,
    pub height: u64,
    pub index: u64,
    pub contract: Arc<str>,
    pub value: Arc<str>,
}

pub struct Block {
    pub id: BlockRef,
    pub events: Vec<Row>,
    /// How many records an index holds of it.
    pub records: u64,
}

/// A block and all its ancestors, each at the place of its height.
pub type Branch = Vec<Arc<Block>>;

pub struct Truth {
    pub canonical: Branch,
    /// No fork reaches this height.
    pub final_height: u64,
    pub highest_height: u64,
    /// The branches that have lost.
    pub orphans: Vec<Branch>,
    parents: HashMap<BlockHash, (Arc<Block>, Option<BlockHash>)>,
}

impl Truth {
    pub fn new(genesis: BlockHash) -> Self {
        let block =
            Arc::new(Block { id: BlockRef { height: 0, hash: genesis }, events: Vec::new(), records: 0 });
        let parents = [(genesis, (block.clone(), None))].into();
        Self { canonical: vec![block], final_height: 0, highest_height: 0, orphans: Vec::new(), parents }
    }

    pub fn tip_height(&self) -> u64 {
        self.canonical.len() as u64 - 1
    }

    /// Makes `base` and then `blocks` the chain.
    pub fn extend(&mut self, mut base: Branch, blocks: Vec<Block>, finality_depth: u64) {
        for block in blocks.into_iter().map(Arc::new) {
            self.parents.insert(block.id.hash, (block.clone(), base.last().map(|parent| parent.id.hash)));
            base.push(block);
        }
        let before = std::mem::replace(&mut self.canonical, base);
        if !self.is_canonical(before[before.len() - 1].id) {
            self.orphans.push(before);
        }
        self.highest_height = self.highest_height.max(self.tip_height());
        self.final_height = self.highest_height.saturating_sub(finality_depth);
        let settled = self.canonical[self.final_height as usize].id;
        self.orphans
            .retain(|branch| branch.get(settled.height as usize).is_some_and(|block| block.id == settled));
    }

    pub fn is_canonical(&self, block: BlockRef) -> bool {
        self.canonical.get(block.height as usize).is_some_and(|ours| ours.id == block)
    }

    /// The blocks before `cursor`. One with no hash claims that they are final, or that none has been read.
    pub fn before(&self, cursor: Cursor) -> Result<Branch, String> {
        let Some(hash) = cursor.parent_hash else {
            return Ok(self.canonical.iter().take(cursor.next_height as usize).cloned().collect());
        };
        let line =
            std::iter::successors(self.parents.get(&hash), |(_, parent)| self.parents.get(parent.as_ref()?));
        let mut branch = Vec::from_iter(line.map(|(block, _)| block.clone()));
        branch.reverse();
        Some(branch)
            .filter(|branch| branch.len() as u64 == cursor.next_height)
            .ok_or_else(|| format!("{cursor:?} names a block that never was"))
    }
}

/// The rows that `config` asks of `branch`, by table and then in chain order.
pub fn replay(layout: &Layout, config: &Config, branch: &[Arc<Block>]) -> Vec<Row> {
    let mut rows = Vec::<Row>::new();
    for (table, scope) in
        config.tables.iter().enumerate().filter_map(|(table, scope)| Some((table, (*scope)?)))
    {
        let children = Vec::from_iter(rows.iter().map(|parent| (parent.value.clone(), parent.height)));
        let is_asked = |event: &&Row| match &layout.tables[table].contracts {
            _ if event.table != table || event.height < scope.start_height => false,
            Some(listed) => listed[..scope.contracts].iter().any(|contract| **contract == *event.contract),
            None => children.iter().any(|(child, since)| *child == event.contract && *since <= event.height),
        };
        rows.extend(branch.iter().flat_map(|block| &block.events).filter(is_asked).cloned());
    }
    rows
}
