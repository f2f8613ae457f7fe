//! Copies the chain events that you care about into your own database, exactly once.
//!
//! There are three levels, each built on the one before.
//!
//! # 1. A stream
//!
//! A [`Stream`] gives what comes after a cursor, and says when to undo.
//!
//! ```no_run
//! use counterfoil::{Cursor, Step, Stream, StreamOptions, evm::{EvmChain, Rpc}, sol_types::sol};
//!
//! sol!(event Transfer(address indexed from, address indexed to, uint256 value););
//!
//! # async fn run() -> Result<(), counterfoil::BoxError> {
//! let transfers = Rpc::new("http://localhost:8545")?.events::<Transfer>(&[]);
//! let mut stream = Stream::new(transfers, Cursor::starting_at(21_000_000), StreamOptions::default());
//! while let Some(step) = stream.next().await? {
//!     match step {
//!         Step::Page(page) => println!("{} transfers", page.batch.events.len()),
//!         Step::Fork(cursor) => println!("undo from block {}", cursor.next_height),
//!     }
//! }
//! # Ok(())
//! # }
//! ```
//!
//! # 2. A sink
//!
//! A [`Pipeline`] joins any [`Source`] to any [`Sink`] of the same batches, and keeps a receipt there.
//! [`conformance`] tests a sink of your own.
//!
//! ```no_run
//! use counterfoil::{Pipeline, Runner, Sink, evm::{EvmChain, Portal, Selector}, records::Records};
//!
//! async fn copy_every_log(sink: impl Sink<Batch = Records>) -> Result<(), counterfoil::BoxError> {
//!     let logs = Portal::new("http://localhost:3800/datasets/mainnet")?.logs(Selector::default().into());
//!     Ok(Runner::new().pipeline(Pipeline::new("logs", logs, sink).start_height(21_000_000)).run().await?)
//! }
//! ```
//!
//! # 3. A handler
//!
//! A handler gets typed events and the sink's own transaction. The tables that it declares undo themselves.
//!
//! ```no_run
//! # #[cfg(feature = "sqlite")]
//! # async fn run() -> Result<(), counterfoil::BoxError> {
//! use counterfoil::{Pipeline, Runner, evm::{Event, EvmChain, Rpc}, sinks::sqlite::{Handler, Sqlite}, sol_types::sol};
//!
//! sol!(event Transfer(address indexed from, address indexed to, uint256 indexed id););
//!
//! let owners = Handler::new(|tx, events: &[Event<Transfer>]| {
//!     for Transfer { to, id, .. } in events.iter().map(|event| &event.data) {
//!         tx.execute("REPLACE INTO owners VALUES (?, ?)", [id.to_string(), to.to_string()])?;
//!     }
//!     Ok(())
//! });
//! let owners = owners.setup("CREATE TABLE IF NOT EXISTS owners (id TEXT PRIMARY KEY, owner TEXT)").declare("owners");
//! let collection = "0xBC4CA0EdA7647A8aB7C2061c2E118A18a936f13D".parse()?;
//! let transfers = Rpc::new("http://localhost:8545")?.events::<Transfer>(&[collection]);
//! Runner::new().pipeline(Pipeline::new("owners", transfers, Sqlite::new("owners.db", owners))).run().await?;
//! # Ok(())
//! # }
//! ```

pub mod conformance;
mod progress;
mod runner;

pub use alloy_primitives as primitives;
pub use alloy_sol_types as sol_types;
pub use counterfoil_core::*;
pub use counterfoil_evm as evm;
pub use counterfoil_index as index;
pub use counterfoil_server::{IpNet, Observer, ServedChain, ServedTables};
pub use counterfoil_sinks as sinks;
pub use counterfoil_stacks as stacks;
pub use progress::{init_json_logging, init_logging};
pub use runner::{RunError, Runner, shutdown_on_signal};
