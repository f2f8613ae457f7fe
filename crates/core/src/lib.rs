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
mod follow;
mod fork;
mod gather;
mod growth;
mod health;
pub mod json;
pub mod local;
mod mend;
mod pipeline;
mod position;
mod prefetch;
mod question;
mod recheck;
pub mod records;
mod report;
mod sink;
mod source;
mod start;
mod stream;
pub mod table;
mod trail;
mod trust;

pub use async_trait::async_trait;
pub use batch::{Batch, Tally};
pub use catalog::{Catalog, Plan, Query, Searchable, Term};
pub use checkpoint::{Backfill, Checkpoint};
pub use decode::{Decode, Decoded};
pub use error::{BoxError, Error, Failure, Result, causes};
pub use events::{Events, Located};
pub use fork::{Divergence, find_divergence};
pub use gather::Gather;
pub use growth::Inquiry;
pub use health::Health;
pub use pipeline::Pipeline;
pub use position::{BlockHash, BlockRef, Cursor, Position};
pub use question::{Change, Hook, OwnedTable, Question, TableIndex};
pub use report::{ForkReport, HookReport, News, Report, State, TableReport};
pub use sink::{Sink, SinkProfile};
pub use source::{Head, Network, Page, Reader, Rewind, Source, Span, Standing};
pub use start::Start;
pub use stream::{Step, Stream, StreamOptions};
pub use tokio_util::sync::CancellationToken as Shutdown;
pub use trail::Trail;
pub use trust::{Doubt, Trust};
