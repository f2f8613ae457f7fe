//! The cost of undoing two blocks, in a small table and in a large one.

use crate::measure::median;
use counterfoil::{
    BlockHash, BlockRef, Checkpoint, Head, Network, Page, Position, Question, Sink,
    conformance::Probe,
    sinks::{Destination, Tables},
    table::Rows,
};
use counterfoil_testkit::{Kind, Store};
use std::{
    ops::Range,
    path::Path,
    time::{Duration, Instant},
};

const PER_BLOCK: u64 = 40;

pub async fn run() {
    println!("| Undoing two blocks, ms | 10,000 rows | 10,000,000 rows |\n|---|--:|--:|");
    for kind in [Kind::Sqlite, Kind::Postgres] {
        let (small, large) = (undo_time(kind, 10_000).await, undo_time(kind, 10_000_000).await);
        println!("| {kind:?} | {:.2} | {:.2} |", small.as_secs_f64() * 1e3, large.as_secs_f64() * 1e3);
    }
}

/// The rows of the blocks at `heights`, and the checkpoint that goes with them.
fn next(stored: &Checkpoint, heights: Range<u64>) -> (Rows, Checkpoint) {
    let last = BlockRef { height: heights.end - 1, hash: BlockHash::default() };
    let probes = heights.flat_map(|height| {
        (0..PER_BLOCK).map(move |index| Probe { position: Position { height, index }, value: 1 })
    });
    let head = Head { tip_height: last.height, finalized: None };
    let (page, mut trail) =
        (Page::new(Probe::rows(probes.collect()), vec![last], head), stored.trail.clone());
    trail.advance(&page);
    (page.batch, stored.next(&trail))
}

async fn undo_time(kind: Kind, rows: u64) -> Duration {
    let store = Store::start(kind).await;
    let sink = Destination::parse(&store.sink(), Path::new(""))
        .and_then(|sink| sink.open(Tables(vec![Probe::schema()])));
    let mut sink = sink.expect("a sink");
    let question = Question { tables: sink.profile().tables, ..Question::default() };
    let mut stored =
        Checkpoint::first("undo", Network { id: "bench".into(), ..Network::default() }, question);
    sink.claim(&stored).await.expect("a claim");
    // The same number of commits at either size, so that the checkpoints are alike.
    let blocks = rows / PER_BLOCK;
    for step in 0..50 {
        let (batch, checkpoint) = next(&stored, step * blocks / 50..(step + 1) * blocks / 50);
        sink.commit(batch, &checkpoint).await.expect("a commit");
        stored = checkpoint;
    }
    let mut times = Vec::new();
    for _ in 0..101 {
        let (batch, forked) = next(&stored, blocks..blocks + 2);
        sink.commit(batch, &forked).await.expect("a commit");
        stored = forked.next(&stored.trail);
        let began_at = Instant::now();
        sink.rollback(&stored).await.expect("a rollback");
        times.push(began_at.elapsed());
    }
    assert_eq!(store.query("SELECT count(*) FROM probes").await, [[rows.to_string()]]);
    median(times)
}
