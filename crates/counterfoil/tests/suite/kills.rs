//! Guarantees 1 and 2: `kill -9` at random moments, among forks.

use crate::scene::{Scene, busy, busy_chain, receipt};
use counterfoil_sim::{Chain, Node, Rng};
use counterfoil_testkit::{Kind, Project, seeded};
use std::{collections::BTreeSet, time::Duration};
use tokio::time::sleep;

/// Mines and forks for ever. Forks stay above a finality of 12 blocks, and some are undone again.
pub async fn churn(node: &Node, rng: &mut Rng, pause_ms: u64, forks: bool) {
    let mut deposed: Option<Chain> = None;
    loop {
        sleep(Duration::from_millis(rng.u64(..pause_ms))).await;
        node.change(|chain| {
            let (tip, before) = (chain.tip_height(), chain.clone());
            match (deposed.take(), rng.u8(..10)) {
                (Some(earlier), 0..5) => *chain = earlier,
                (_, 0..4) if forks => {
                    chain.orphan(rng.u64(1..=6));
                    deposed = Some(before);
                }
                _ => {}
            }
            let blocks = (tip + rng.u64(0..=2)).saturating_sub(chain.tip_height());
            if rng.u8(..4) == 0 {
                chain.mine_empty(blocks)
            } else {
                chain.mine(blocks, &busy())
            };
        });
    }
}

/// Starts a run and kills it: mostly at work, and sometimes while it is still starting. Returns its log.
pub async fn run_and_kill(project: &Project, rng: &mut Rng, working_ms: u64) -> String {
    let mut running = project.spawn("run");
    let has_started =
        |log: String| log.contains("token: resuming from") || log.contains("token: starting at");
    if rng.u8(..5) > 0 {
        while running.is_running() && !has_started(running.log()) {
            sleep(Duration::from_millis(2)).await;
        }
    }
    sleep(Duration::from_micros(rng.u64(..working_ms * 1000))).await;
    assert!(running.is_running(), "the run ended by itself");
    running.log()
}

async fn g1_g2_kills_among_forks_end_in_the_canonical_table(kind: Kind) {
    let (kills, working_ms) = match kind {
        Kind::Sqlite => (300, 80),
        Kind::Postgres | Kind::Parquet => (100, 100),
        Kind::ClickHouse => (30, 700),
    };
    kill_among_forks(&Scene::new(kind, forking_chain()).await, kills, working_ms).await;
}

pub fn forking_chain() -> Chain {
    let mut chain = busy_chain(200);
    chain.finality_depth = Some(12);
    chain
}

/// Kills the scene's run `kills` times while its chain forks, and then lets it catch up.
pub async fn kill_among_forks(scene: &Scene, kills: usize, working_ms: u64) {
    let kind = scene.store.kind;
    let (mut rng, mut receipts, mut rollbacks) = (seeded(), BTreeSet::new(), 0);
    let mut chain_rng = rng.fork();
    let killing = async {
        let mut patience_ms = working_ms;
        for _ in 0..kills {
            rollbacks +=
                run_and_kill(&scene.project, &mut rng, patience_ms).await.matches("fork at block").count();
            let checkpoint = scene.status().await["checkpoint"].take();
            // Elsewhere, a request that was on its way may still land between the two looks.
            if kind == Kind::Sqlite && !checkpoint.is_null() {
                let last = "SELECT block_number, log_index FROM transfers ORDER BY 1 DESC, 2 DESC LIMIT 1";
                assert_eq!(checkpoint, receipt(&scene.store.query(last).await));
            }
            // On a busy machine, a run needs longer to get anything done.
            let moved = receipts.insert(checkpoint.to_string());
            patience_ms = if moved { working_ms } else { (patience_ms * 3 / 2).min(working_ms * 20) };
        }
    };
    tokio::select! {
        () = killing => {}
        () = churn(&scene.node, &mut chain_rng, working_ms / 2, kind != Kind::Parquet) => {}
    }
    scene.catch_up().await;
    assert!(receipts.len() > kills / 10, "only {} runs got any work done", receipts.len());
    assert!(rollbacks > 0 || kind == Kind::Parquet, "no run met a fork");
}
on_sinks!(g1_g2_kills_among_forks_end_in_the_canonical_table: all);
