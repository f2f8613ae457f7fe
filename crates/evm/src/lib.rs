//! EVM logs for Counterfoil: what a log is, how to select logs, where to get them, and how to decode them.

mod abi;
mod catalog;
mod filter;
mod log;
mod portal;
mod recorded;
mod rpc;
mod scalars;

pub use abi::{Abi, Event, EventSet, EventTable, LogTables, Signature, TableDecoder};
pub use catalog::{KIND, LogCatalog};
pub use filter::{LogFilter, Selector, parse_address};
pub use log::Log;
pub use portal::{Portal, PortalOptions, PortalWithNode};
pub use recorded::read_recorded;
pub use rpc::{Endpoint, Rpc, RpcOptions, Unproven, prove};

use alloy_primitives::Address;
use alloy_sol_types::SolEvent;
use counterfoil_core::{Decoded, Source, records::Records};
use std::sync::Arc;

/// Raw logs from any kind of source. Read each record with [`Log::read`].
pub type LogSource = Arc<dyn Source<Batch = Records>>;

/// An EVM chain, however it is reached. Sources made from one value share its connections and its view
/// of the head.
pub trait EvmChain: Send + Sync {
    /// The logs that match `filter`.
    fn logs(&self, filter: LogFilter) -> LogSource;

    /// The most contracts that are worth naming in one filter.
    fn most_addresses(&self) -> usize {
        rpc::ADDRESSES_PER_CALL
    }

    /// The rows of the decoder's tables.
    fn tables(&self, decoder: TableDecoder) -> Decoded<LogSource, TableDecoder> {
        Decoded::new(self.logs(decoder.filter()), decoder)
    }

    /// Typed events of several kinds.
    fn event_set<T: Send + Sync + 'static>(&self, set: EventSet<T>) -> Decoded<LogSource, EventSet<T>>
    where
        Self: Sized,
    {
        Decoded::new(self.logs(set.filter()), set)
    }

    /// Typed events of one kind, from `addresses`, or from every contract if there are none.
    fn events<E: SolEvent + Send + Sync + 'static>(
        &self,
        addresses: &[Address],
    ) -> Decoded<LogSource, EventSet<E>>
    where
        Self: Sized,
    {
        self.event_set(EventSet::new().with(addresses, |event: E| event))
    }
}
