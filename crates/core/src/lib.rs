//! The spine of Counterfoil: a [`Source`] answers "what came after this?", a [`Sink`] stores the
//! answer together with its receipt, and a [`Pipeline`] runs the one loop between them.
//!
//! This crate knows no chain, no database and no HTTP.

mod backoff;
mod batch;
mod catalog;
mod checkpoint;
mod decode;
mod error;
mod events;
mod fork;
mod health;
pub mod json;
pub mod local;
mod pipeline;
mod position;
mod prefetch;
pub mod records;
mod sink;
mod source;
mod stream;
pub mod table;
mod trail;

pub use async_trait::async_trait;
pub use batch::{Batch, Tally};
pub use catalog::{Catalog, Plan, Query, Searchable, Term};
pub use checkpoint::{Checkpoint, OwnedTable, Question};
pub use decode::{Decode, Decoded};
pub use error::{BoxError, Error, Failure, Result, causes};
pub use events::{Events, Located};
pub use fork::{Divergence, find_divergence};
pub use health::{Health, Report, State};
pub use pipeline::Pipeline;
pub use position::{BlockHash, BlockRef, Cursor, Position};
pub use sink::{Sink, SinkProfile};
pub use source::{Head, Network, Page, Reader, Rewind, Source, Span, Standing};
pub use stream::{Gather, Step, Stream, StreamOptions};
pub use tokio_util::sync::CancellationToken as Shutdown;
pub use trail::Trail;
