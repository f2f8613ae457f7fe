//! The real binary for twenty minutes, under forks, kills, crashes of its database and a full disk.
//!
//! Two processes each keep an index, a SQLite file and PostgreSQL tables. One is killed again and again. The other,
//! which it follows, never is, so that a leak would show.

use crate::{
    measure::{built, memory_bytes},
    sources::{BALANCES, pipeline},
};
use counterfoil_sim::{Chain, Node, TOKEN, TRANSFER_SIGNATURE, transfers};
use counterfoil_testkit::{Kind, Project, Store, balances, seeded, transfer_rows};
use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

const MINUTES: u64 = 20;

/// A process whose pipelines fill the tables `{name}_transfers` and `{name}_balances` of each store.
fn project(name: &str, source: &str, stores: &[Store]) -> Project {
    let project = Project::new(built("counterfoil"));
    project.configure(&format!(
        "[chains.main]\nkind = \"evm\"\n{source}\nindex = {{ path = \"index\", segment_kib = 256 }}\n"
    ));
    for store in stores {
        let (job, table) = (format!("{name}_{:?}", store.kind), format!("{name}_transfers"));
        let sum = BALANCES.replace("job.sums.", &format!("{job}.sums.{name}_")).replace("events", &table);
        project.append(
            &(pipeline(&job, &table, TOKEN, TRANSFER_SIGNATURE).replace("${SINK}", &store.sink()) + &sum),
        );
    }
    project
}

pub async fn run() {
    let (mut rng, content) = (seeded(), transfers(0..=20, 2000));
    let node = Node::start(Chain::new(rng.u64(..)).mine(100, &content).clone()).await.expect("a node");
    let mut stores = [Store::start(Kind::Sqlite).await, Store::start(Kind::Postgres).await];
    let steady = project("steady", &format!("rpc = \"{}\"\npoll_interval_ms = 50", node.url()), &stores);
    let killed = project("killed", &format!("upstream = \"{}\"", steady.url("/chains/main")), &stores);
    let mut processes = [steady.spawn_limitable(), killed.spawn_limitable()];
    let (began_at, mut counts, mut next_look_minute) = (Instant::now(), BTreeMap::<&str, u64>::new(), 2);
    let (mut is_down, mut is_full) = (false, false);
    println!("| Minute | Memory, MB | File handles |\n|--:|--:|--:|");
    while next_look_minute <= MINUTES {
        tokio::time::sleep(Duration::from_millis(100)).await;
        let depth = if rng.u8(..8) == 0 { rng.u64(1..=20) } else { 0 };
        node.change(|chain| _ = chain.orphan(depth).mine(depth + 1, &content));
        *counts.entry("forks").or_default() += u64::from(depth > 0);
        let server = stores[1].postgres.as_mut().expect("a server");
        let trouble = match rng.u16(..400) {
            0..12 => {
                processes[1].signal("KILL");
                processes[1] = killed.spawn_limitable();
                Some("kills")
            }
            12 if !is_down => {
                server.stop();
                is_down = true;
                Some("crashes of PostgreSQL")
            }
            13 if !is_full => {
                processes.iter().for_each(|process| {
                    process.limit_files(rng.choice(["4096", "100000", "1000000"]).expect("a size"))
                });
                is_full = true;
                Some("full disks")
            }
            14..26 if std::mem::take(&mut is_down) => {
                server.resume().await;
                None
            }
            26..38 if std::mem::take(&mut is_full) => {
                processes.iter().for_each(|process| process.limit_files("unlimited"));
                None
            }
            _ => None,
        };
        trouble.into_iter().for_each(|trouble| *counts.entry(trouble).or_default() += 1);
        assert!(processes.iter_mut().all(|process| process.is_running()), "a process has stopped");
        if began_at.elapsed().as_secs() >= next_look_minute * 60 {
            let pid = processes[0].id();
            let handles = std::fs::read_dir(format!("/proc/{pid}/fd")).expect("a process").count();
            println!(
                "| {next_look_minute} | {} | {handles} |",
                memory_bytes(pid, "VmRSS:").unwrap_or(0) / 1_000_000
            );
            next_look_minute += 2;
        }
    }
    processes.iter().for_each(|process| process.limit_files("unlimited"));
    if let Some(server) = stores[1].postgres.as_mut().filter(|_| is_down) {
        server.resume().await;
    }
    let (rows, columns) = (transfer_rows(&node.chain()), counterfoil_testkit::TRANSFER_COLUMNS);
    for (store, name) in stores.iter().flat_map(|store| [(store, "steady"), (store, "killed")]) {
        store.converge(&format!("{name}_transfers"), columns, rows.clone()).await;
        store.converge(&format!("{name}_balances"), "account total", balances(&rows)).await;
    }
    println!("\nAll four copies of {} transfers and their balances are exact, after {counts:?}", rows.len());
}
