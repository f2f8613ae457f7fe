//! Copies the chain events that you care about into your own database, exactly once.

pub mod conformance;
mod progress;
mod runner;

pub use alloy_primitives as primitives;
pub use alloy_sol_types as sol_types;
pub use counterfoil_core::*;
pub use counterfoil_evm as evm;
pub use counterfoil_index as index;
pub use counterfoil_server::{IpNet, Observer};
pub use counterfoil_sinks as sinks;
pub use counterfoil_stacks as stacks;
pub use progress::init_logging;
pub use runner::{RunError, Runner};
