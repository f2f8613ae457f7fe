//! Stacks for Counterfoil: its wire formats, its records and filters, its sources, and its tables.

mod entry;
mod filter;
mod inbox;
mod push;
mod secondlayer;
mod tables;
mod typed;
pub mod wire;

pub use entry::{
    BlockFacts, Entry, EventEntry, FIRST_EVENT_INDEX, FIRST_TRANSACTION_INDEX, Kind, TransactionEntry,
};
pub use filter::{Filter, Selector, StacksCatalog};
pub use inbox::Inbox;
pub use push::{Pushed, read_archive_line};
pub use secondlayer::Secondlayer;
pub use tables::{EntryTables, StacksDecoder, StacksTable};
pub use typed::{Activity, Call, Event, TypedDecoder};
pub use wire::clarity::Value;

use counterfoil_core::{Decoded, Searchable, Source, records::Records};
use std::sync::Arc;

/// The kind of chain, as a network's id begins.
pub const KIND: &str = "stacks";

/// Raw records from any kind of source. Read each with [`Entry::read`].
pub type EntrySource = Arc<dyn Source<Batch = Records>>;

/// A Stacks chain, however it is reached.
pub trait StacksChain: Send + Sync {
    /// The records that match `filter`.
    fn entries(&self, filter: Filter) -> EntrySource;

    /// The rows of the decoder's tables.
    fn rows(&self, decoder: StacksDecoder) -> Decoded<EntrySource, StacksDecoder> {
        Decoded::new(self.entries(decoder.filter()), decoder)
    }

    /// The contract calls and the events that match `filter`, with their Clarity values, for a handler.
    /// Failed calls are included.
    fn activity(&self, filter: Filter) -> Decoded<EntrySource, TypedDecoder> {
        Decoded::new(self.entries(filter.clone()), TypedDecoder(filter))
    }
}

impl<T: Searchable> StacksChain for T {
    fn entries(&self, filter: Filter) -> EntrySource {
        self.select(KIND, filter.to_json(), filter.to_string())
    }
}
