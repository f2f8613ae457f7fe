//! The blocks in an inbox, and which branch of them wins.

use counterfoil_core::{BlockHash, BlockRef, Cursor, Head, Standing};
use std::collections::HashMap;

/// A block is final once this many Bitcoin blocks have followed its own.
const FINAL_BURN_BLOCKS: u64 = 6;

/// What fork choice needs to know of a block.
#[derive(Clone, Copy, Debug)]
pub(super) struct Node {
    /// Its row in the inbox. Later arrivals have higher ones.
    pub row: i64,
    pub id: BlockRef,
    pub parent_hash: BlockHash,
    pub burn_height: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Root {
    /// It descends from what the index holds for good.
    Ours,
    /// It descends from a rival of that.
    Rival,
}

#[derive(Default)]
pub(super) struct Tree {
    /// Where the index's final blocks end. Until it is known, nothing is connected.
    floor: Option<Cursor>,
    /// Each block, with where it leads back to unless an ancestor is missing.
    nodes: HashMap<BlockHash, (Node, Option<Root>)>,
    children: HashMap<BlockHash, Vec<BlockHash>>,
    /// The winning branch, from the floor up.
    branch: Vec<Node>,
    highest: Option<Node>,
    highest_rival: Option<Node>,
}

impl Tree {
    pub fn new(floor: Option<Cursor>, mut nodes: Vec<Node>) -> Self {
        let mut tree = Self { floor, ..Self::default() };
        nodes.sort_by_key(|node| node.row);
        nodes.into_iter().for_each(|node| tree.insert(node));
        tree
    }

    pub fn floor(&self) -> Option<Cursor> {
        self.floor
    }

    pub fn get(&self, hash: &BlockHash) -> Option<&Node> {
        self.nodes.get(hash).map(|(node, _)| node)
    }

    pub fn nodes(&self) -> impl Iterator<Item = Node> {
        self.nodes.values().map(|(node, _)| *node)
    }

    pub fn insert(&mut self, node: Node) {
        self.nodes.insert(node.id.hash, (node, None));
        self.children.entry(node.parent_hash).or_default().push(node.id.hash);
        self.highest = self.highest.filter(|highest| highest.id.height >= node.id.height).or(Some(node));
        let root = match self.floor {
            Some(floor) if node.id.height == floor.next_height => {
                Some(if floor.admits(node.parent_hash) { Root::Ours } else { Root::Rival })
            }
            _ => self.parent(&node).and_then(|parent| self.nodes[&parent.id.hash].1),
        };
        // Its descendants may have come before it.
        let mut connected = Vec::from_iter(root.map(|_| node));
        while let Some(node) = connected.pop() {
            self.nodes.insert(node.id.hash, (node, root));
            match root {
                Some(Root::Ours) => self.consider(node),
                _ => {
                    self.highest_rival =
                        self.highest_rival.filter(|rival| rival.id.height >= node.id.height).or(Some(node))
                }
            }
            let children =
                self.children.get(&node.id.hash).into_iter().flatten().rev().map(|hash| self.nodes[hash].0);
            connected.extend(children.filter(|child| child.id.height == node.id.height + 1));
        }
    }

    fn parent(&self, node: &Node) -> Option<Node> {
        self.get(&node.parent_hash).filter(|parent| parent.id.height + 1 == node.id.height).copied()
    }

    /// The greatest height wins, and a tie goes to the later Bitcoin block.
    fn consider(&mut self, tip: Node) {
        let rank = |node: &Node| (node.id.height, node.burn_height);
        if self.branch.last().is_some_and(|current| rank(current) >= rank(&tip)) {
            return;
        }
        let first_height = self.first_height();
        let is_new = |node: &Node| {
            node.id.height >= first_height && self.at(node.id.height).is_none_or(|ours| ours.id != node.id)
        };
        let new: Vec<_> =
            std::iter::successors(Some(tip), |node| self.parent(node)).take_while(is_new).collect();
        self.branch.truncate((tip.id.height + 1 - first_height) as usize - new.len());
        self.branch.extend(new.into_iter().rev());
    }

    fn first_height(&self) -> u64 {
        self.floor.map_or(0, |floor| floor.next_height)
    }

    /// Just past the winning branch.
    pub fn end_height(&self) -> u64 {
        self.first_height() + self.branch.len() as u64
    }

    /// The winning branch's block at `height`.
    pub fn at(&self, height: u64) -> Option<&Node> {
        self.branch.get(height.checked_sub(self.first_height())? as usize)
    }

    pub fn head(&self, finality_depth: Option<u64>) -> Head {
        let final_blocks = match (finality_depth, self.branch.last()) {
            (Some(depth), _) => self.branch.len().saturating_sub(depth as usize),
            (None, tip) => self.branch.partition_point(|node| {
                Some(node.burn_height.saturating_add(FINAL_BURN_BLOCKS)) <= tip.map(|tip| tip.burn_height)
            }),
        };
        let finalized =
            self.branch[..final_blocks].last().map(|node| node.id).or(self.floor.and_then(Cursor::anchor));
        Head { tip_height: self.end_height().saturating_sub(1), finalized }
    }

    pub fn standing(&self, block: BlockRef) -> Standing {
        match self.floor.and_then(Cursor::anchor) {
            Some(anchor) if anchor.height == block.height => Standing::of(block, Some(anchor.hash)),
            _ if block.height < self.first_height() => Standing::Unknown,
            _ => Standing::of(block, self.at(block.height).map(|node| node.id.hash)),
        }
    }

    /// The oldest ancestor of `node` that is here.
    fn oldest_ancestor(&self, node: Node) -> Node {
        std::iter::successors(Some(node), |node| self.parent(node)).last().unwrap_or(node)
    }

    /// The block whose parent is missing, if it keeps higher blocks from counting.
    pub fn gap(&self) -> Option<Node> {
        let highest =
            self.highest.filter(|highest| self.floor.is_some() && highest.id.height >= self.end_height())?;
        self.nodes[&highest.id.hash].1.is_none().then(|| self.oldest_ancestor(highest))
    }

    /// The first known block of a branch that has outgrown ours, and parts from it below the floor.
    pub fn overtaking_rival(&self) -> Option<Node> {
        self.highest_rival
            .filter(|rival| rival.id.height >= self.end_height())
            .map(|rival| self.oldest_ancestor(rival))
    }
}
