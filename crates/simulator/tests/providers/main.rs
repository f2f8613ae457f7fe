//! The JSON-RPC source against stand-in providers, on a virtual clock, so that hours of a meter take moments.

mod cost;
mod limits;
mod oddities;
mod run;
mod short_answers;
