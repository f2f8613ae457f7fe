//! The deterministic simulation: the real loop, sources, index, servers and embedded sinks, on one thread
//! and a virtual clock. A seed decides everything that happens, so a failure replays from its seed.

mod bucket;
mod checks;
mod config;
mod evm;
mod fate;
mod flaky;
mod liar;
mod network;
mod process;
mod stacks;
mod store;
mod story;
mod tripwire;
mod truth;
mod world;

use clap::Parser;
use fate::{Counts, Fate};
use std::{panic::AssertUnwindSafe, process::ExitCode};
use tokio::runtime::{Builder, RngSeed};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs a range of seeds, and names each that breaks a guarantee. A single seed tells its whole story.
#[derive(Parser)]
struct Options {
    /// The first seed
    first_seed: u64,
    /// How many seeds
    #[arg(default_value_t = 1)]
    seeds: u64,
    /// Stop after this many have failed
    #[arg(long, default_value_t = 10)]
    most_failures: u64,
}

fn simulate(fate: &Fate, seed: u64) -> Result<(), String> {
    let mut runtime = Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).rng_seed(RngSeed::from_bytes(&seed.to_le_bytes()));
    // With the files in memory, a sync costs nothing.
    let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).expect("a folder");
    let runtime = runtime.build().expect("a runtime");
    let told =
        std::panic::catch_unwind(AssertUnwindSafe(|| runtime.block_on(story::tell(fate, folder.path()))));
    told.unwrap_or_else(|_| Err("it panicked".into()))
}

fn main() -> ExitCode {
    let Options { first_seed, seeds, most_failures } = Options::parse();
    counterfoil_core::local::IS_SIMULATED.set(true);
    let (mut counts, mut digest, mut failures) = (Counts::new(), 0, 0);
    for seed in first_seed..first_seed + seeds {
        let fate = Fate::new(seed, seeds == 1);
        let outcome = simulate(&fate, seed);
        digest ^= fate.sum_up(&mut counts);
        *counts.entry("seed").or_default() += 1;
        if let Err(violation) = outcome {
            println!("seed {seed} failed: {violation}");
            failures += 1;
            if failures == most_failures {
                break;
            }
        }
    }
    println!("{failures} failed; the digest of all that happened is {digest:016x}");
    counts.iter().for_each(|(what, count)| println!("{count:>10} {what}"));
    ExitCode::from(u8::from(failures > 0))
}
