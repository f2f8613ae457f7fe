//! Seeded simulated chains and stand-in nodes, for Counterfoil's demo, tests and benchmarks.
//!
//! Nothing here shares code with the sources that read it, so a chain serves as their oracle.

mod chain;
mod content;
pub mod dex;
mod node;
mod portal;
mod recording;
pub mod stacks;

pub use chain::{Block, Chain, Content, SimLog};
pub use content::{TOKEN, TRANSFER_SIGNATURE, mainnet, transfer, transfers};
pub use fastrand::Rng;
pub use node::{Node, NodeLimits, Reply};
pub use portal::PortalQuirk;
pub use recording::Recording;
