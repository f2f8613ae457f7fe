//! What the simulation needs of a kind of chain.

use crate::{
    config::{Config, Layout},
    truth::Block,
};
use counterfoil_core::{
    BlockHash, BlockRef, Result,
    table::{ChainTables, RecordSource},
};
use counterfoil_index::{Archive, Index, Tuning, feed::Upstream};
use std::{path::Path, sync::Arc};
use tokio::task::JoinSet;

/// A history longer than this begins too far from the tip for its headers to be read.
pub const LONG_HISTORY_BLOCKS: u64 = 512;

/// Where a process reads.
pub enum Way {
    /// The chain's own nodes.
    Origin,
    Index(Index),
    Upstream(Upstream),
    /// The index at this host, in another product's protocol.
    Foreign(&'static str),
}

pub trait World: Send + Sync {
    fn layout(&self) -> &Layout;

    fn genesis(&self) -> BlockHash;

    /// Makes `count` new blocks on `base` the chain that its nodes have.
    fn mine(&self, base: BlockRef, count: u64) -> Vec<Block>;

    /// May let the nodes that lag, or are stuck on a branch that has lost, catch up.
    fn drift(&self) {}

    fn index(&self, folder: &Path, tuning: Tuning, archive: Option<Archive>) -> Index;

    /// What fills `index`, which is open. Whatever must run beside it goes into `tasks`.
    fn filling(&self, way: Way, index: &Index, tasks: &mut JoinSet<Result<()>>) -> Result<RecordSource>;

    fn tables(&self, way: Way, config: &Config) -> Arc<dyn ChainTables>;
}
