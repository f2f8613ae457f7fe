//! Seeded simulated chains and stand-in nodes, for Counterfoil's demo, tests and benchmarks.
//!
//! Nothing here shares code with the sources that read it, so a chain serves as their oracle.

mod chain;
mod content;
pub mod dex;
mod lie;
mod node;
mod plan;
mod portal;
mod recording;
mod replies;
pub mod stacks;

pub use chain::{Block, Chain, Content, SimLog};
pub use content::{TOKEN, TRANSFER_SIGNATURE, mainnet, transfer, transfers};
pub use fastrand::Rng;
pub use lie::Lie;
pub use node::{Backend, Node, Reply};
pub use plan::{History, Meter, NodeLimits, PLANS, Refusal};
pub use portal::PortalQuirk;
pub use recording::Recording;
