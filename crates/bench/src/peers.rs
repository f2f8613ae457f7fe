//! Three jobs into PostgreSQL, beside Envio.

use crate::{
    measure::{Comparison, Usage, process},
    sources::{BALANCES, Source, Sources, pipeline, settled, transfers_pipeline},
    transfers::{PER_BLOCK, chain},
};
use counterfoil_sim::{
    Chain, Content, Node, Rng, SimLog,
    dex::{FACTORIES, POOL_CREATED, SWAP, created, pool, swap},
};
use counterfoil_testkit::{Kind, Store, free_port, tool};
use std::{process::Command, sync::Arc};

const POOLS_PER_BLOCK: u64 = 8;

/// Each block makes eight pools, and has swaps in any that have been made.
fn factory_chain(pools: u64) -> Chain {
    let content: Content = Arc::new(|height, rng: &mut Rng| {
        let log = |place| match place {
            0..POOLS_PER_BLOCK => created(FACTORIES[0], pool((height - 1) * POOLS_PER_BLOCK + place)),
            _ => swap(pool(rng.u64(..height * POOLS_PER_BLOCK)), rng.i128(..) >> rng.u32(40..108)),
        };
        (0..PER_BLOCK)
            .map(log)
            .zip(0..)
            .map(|(log, transaction_index)| SimLog { transaction_index, ..log })
            .collect()
    });
    settled(pools / POOLS_PER_BLOCK, &content)
}

struct Job {
    /// What Envio's handlers know it by.
    name: &'static str,
    chain: Chain,
    pipelines: String,
    /// A query of our tables and one of Envio's, which must give the same.
    proofs: [&'static str; 2],
}

pub async fn envio() {
    let swaps = format!(
        "[pipelines.job.tables.swaps]\naddress = {{ table = \"pools\", column = \"pool\" }}\nevent = \"{SWAP}\"\n"
    );
    let jobs = [
        Job {
            name: "transfers",
            chain: chain(400_000),
            pipelines: transfers_pipeline(),
            proofs: [
                "SELECT count(*), sum(value) FROM events",
                "SELECT count(*), sum(value) FROM \"Transfer\"",
            ],
        },
        Job {
            name: "balances",
            chain: chain(400_000),
            pipelines: transfers_pipeline() + BALANCES,
            proofs: [
                "SELECT count(*), sum(abs(total)) FROM balances",
                "SELECT count(*), sum(abs(total)) FROM \"Balance\"",
            ],
        },
        Job {
            name: "factory",
            chain: factory_chain(100_000),
            pipelines: pipeline("job", "pools", FACTORIES[0], POOL_CREATED) + &swaps,
            proofs: [
                "SELECT count(*), sum(amount0) FROM swaps",
                "SELECT count(*), sum(amount0) FROM \"Swap\"",
            ],
        },
    ];
    for Job { name, chain, pipelines, proofs } in jobs {
        let (events, mut store) = (chain.tip_height() * PER_BLOCK, Store::start(Kind::Postgres).await);
        let (sources, mut comparison) = (Sources::new(chain.stored()).await, Comparison::new(events));
        for turn in 0..3 {
            for source in [Source::Rpc, Source::Index] {
                comparison.add(source.name(), sources.copy(source, &mut store, &pipelines, events).await);
            }
            if turn == 0 || name == "transfers" {
                let ours = store.query(proofs[0]).await;
                comparison.add("Envio, from JSON-RPC", run_envio(name, sources.node(), &mut store).await);
                assert_eq!(store.query(proofs[1]).await, ours);
            }
        }
        comparison.print_as(&format!(": {name}"));
    }
}

async fn run_envio(job: &str, node: &Node, store: &mut Store) -> Usage {
    store.clear().await;
    let mut command = Command::new(tool("envio").join("run"));
    command
        .env("JOB", job)
        .env("RPC_URL", node.url())
        .env("LAST_BLOCK", node.chain().tip_height().to_string());
    command.env("PG_URL", store.sink()).env("PEER_PORT", free_port().to_string());
    node.take_calls();
    let usage = process(command).await;
    Usage { rpc_calls: Some(node.take_calls().values().sum()), ..usage }
}
