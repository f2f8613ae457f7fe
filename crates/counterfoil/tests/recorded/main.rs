//! Real blocks, from the folder that `COUNTERFOIL_DATA` names.

mod abis;
mod evm;
mod stacks;
mod stacks_wire;

use counterfoil_testkit::Project;
use serde_json::value::RawValue;
use std::{
    collections::HashMap,
    io::{BufRead, BufReader},
    path::PathBuf,
};

fn data(file: &str) -> PathBuf {
    PathBuf::from(
        std::env::var("COUNTERFOIL_DATA").expect("COUNTERFOIL_DATA names the folder of real blocks"),
    )
    .join(file)
}

fn project() -> Project {
    Project::new(env!("CARGO_BIN_EXE_counterfoil"))
}

/// The lines of a gzipped file.
fn lines(file: &str) -> Vec<String> {
    let file = std::fs::File::open(data(file)).unwrap();
    BufReader::new(flate2::read::MultiGzDecoder::new(file)).lines().map(Result::unwrap).collect()
}

/// A published row's fields as text, which keeps numbers exact.
fn fields(line: &str) -> HashMap<String, String> {
    let fields: HashMap<String, &RawValue> = serde_json::from_str(line).unwrap();
    fields.into_iter().map(|(name, value)| (name, value.get().trim_matches('"').to_owned())).collect()
}
