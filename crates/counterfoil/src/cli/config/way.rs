//! A way to a chain of either kind.

use super::Family;
use counterfoil::{
    Searchable,
    evm::{EvmChain, LogCatalog},
    stacks::{self, StacksChain},
    table::RecordSource,
};
use std::sync::Arc;

/// Something that can be asked for a chain's records.
#[derive(Clone)]
pub enum Way {
    /// With the logs that the chain's index holds.
    Evm(Arc<dyn EvmChain>, LogCatalog),
    Stacks(Arc<dyn StacksChain>),
}

impl Family {
    /// The way through an index, near or far.
    pub fn through(&self, index: impl Searchable + 'static) -> Way {
        match self {
            Self::Evm(catalog) => Way::Evm(Arc::new(index), catalog.clone()),
            Self::Stacks => Way::Stacks(Arc::new(index)),
        }
    }
}

impl Way {
    /// All that the chain's index holds.
    pub fn everything(&self) -> RecordSource {
        match self {
            Self::Evm(chain, catalog) => chain.logs(catalog.filter()),
            Self::Stacks(chain) => chain.entries(stacks::Selector::default().into()),
        }
    }

    /// As little as can be asked for, where only the chain's heights and times are wanted.
    pub fn nothing(&self) -> RecordSource {
        match self {
            Self::Evm(chain, catalog) => {
                let mut filter = catalog.filter();
                filter.0[0].topics[0].insert(Default::default());
                chain.logs(filter)
            }
            Self::Stacks(chain) => chain.entries(stacks::Selector::of(stacks::Kind::Block).into()),
        }
    }
}
