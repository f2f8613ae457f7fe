//! The index: it walks a chain once, and answers any filter with a seek.
//!
//! It is a [`Sink`](counterfoil_core::Sink) that the one loop fills, and a
//! [`Source`](counterfoil_core::Source) for any number of consumers, in the same process or through the
//! [feed]. It knows records and terms, not chains. `docs/index.md` describes its files.

mod archive;
mod bells;
mod chores;
pub mod feed;
mod import;
mod index;
mod read;
mod sink;
mod source;
mod store;

pub use archive::{Archive, ArchiveReport};
pub use import::{Import, Lines, RecordedBlock};
pub use index::{Index, Tuning};
pub use read::{Found, Prepared};
pub use sink::IndexSink;
pub use source::Awaited;
pub use store::{Fork, Snapshot};
