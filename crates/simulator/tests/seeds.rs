//! A few hundred seeds. Each half is a process of its own, since a simulation allows no other thread.

use std::process::Command;

/// What the simulator prints of `seeds` seeds, none of which may fail.
fn simulate(first_seed: u64, seeds: u64) -> String {
    let mut simulator = Command::new(env!("CARGO_BIN_EXE_counterfoil-simulator"));
    let output = simulator.args([first_seed, seeds].map(|number| number.to_string())).output().unwrap();
    let said = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{said}{}", String::from_utf8_lossy(&output.stderr));
    said
}

#[test]
fn every_guarantee_holds_through_every_kind_of_trouble() {
    let other_half = std::thread::spawn(|| simulate(150, 150));
    let said = simulate(0, 150) + &other_half.join().unwrap();
    let troubles = [
        "EVM chain",
        "Stacks chain",
        "SQLite sink",
        "Parquet sink",
        "index as a Portal",
        "index as Secondlayer",
        "torn write",
        "upload",
        "read of the archive",
        "archive outage",
        "lost reply of the archive",
        "reset of a replica",
        "fork",
        "rollback",
        "stale answer",
        "provider fault",
        "short answer",
        "short answer by hash",
        "answer of an odd backend",
        "meter",
        "time-out",
        "long history",
        "sink outage",
        "lost reply",
        "kill",
        "crash before a write",
        "crash within a write",
        "crash after a write",
        "config change",
        "growth",
        "drop",
        "rewind",
        "rewind of an index",
    ];
    troubles
        .iter()
        .for_each(|trouble| assert!(said.contains(&format!(" {trouble}\n")), "no {trouble} in {said}"));
}

#[test]
fn a_seed_tells_the_same_story_every_time() {
    assert_eq!(simulate(1000, 15), simulate(1000, 15));
}
