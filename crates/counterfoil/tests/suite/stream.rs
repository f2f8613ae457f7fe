//! The library's first level, and the examples.

use crate::scene::{busy, busy_chain};
use counterfoil::{
    Batch, BlockHash, BlockRef, Cursor, Divergence, Error, Step, Stream, StreamOptions, Trail,
    evm::{EvmChain, LogSource, Rpc, RpcOptions, Selector},
    find_divergence,
};
use counterfoil_sim::{Chain, Node, transfers};
use counterfoil_testkit::{Kind, Running, Store, eventually, free_port, get_json, transfer_rows};
use std::{path::Path, process::Command, time::Duration};

fn once() -> StreamOptions {
    StreamOptions { once: true, ..StreamOptions::default() }
}

fn all_logs(node: &Node) -> LogSource {
    let options = RpcOptions { poll_interval: Duration::from_millis(10), ..RpcOptions::default() };
    Rpc::with_options(node.url(), options).unwrap().logs(Selector::default().into())
}

fn block(chain: &Chain, height: u64) -> BlockRef {
    BlockRef { height, hash: BlockHash(chain.hash(height).unwrap().0) }
}

#[tokio::test]
async fn a_cursor_is_exclusive_and_pages_name_their_unfinalized_blocks() {
    let chain = busy_chain(200);
    let node = Node::start(chain.clone()).await.unwrap();
    for cursor in [Cursor::after_height(100), Cursor::after(block(&chain, 100))] {
        let (mut stream, mut heights, mut unfinalized) =
            (Stream::new(all_logs(&node), cursor, once()), Vec::new(), Vec::new());
        while let Some(Step::Page(page)) = stream.next().await.unwrap() {
            assert_eq!(page.head.finalized, Some(block(&chain, 136)));
            heights.extend(page.batch.blocks().map(|block| block.header.height));
            unfinalized.extend_from_slice(page.unfinalized_blocks());
        }
        assert_eq!(heights, Vec::from_iter(101..=200));
        assert_eq!(unfinalized, Vec::from_iter((137..=200).map(|height| block(&chain, height))));
        assert_eq!(stream.health().report().blocks_behind, Some(0));
    }
}

#[tokio::test]
async fn the_common_ancestor_is_found_among_the_callers_own_blocks() {
    let node = Node::start(busy_chain(60)).await.unwrap();
    let known: Vec<_> = (10..=60).step_by(5).map(|height| block(&node.chain(), height)).collect();
    assert_eq!(find_divergence(&all_logs(&node), &known, None).await.unwrap(), Divergence::None);
    node.change(|chain| _ = chain.orphan(22));
    assert_eq!(find_divergence(&all_logs(&node), &known, None).await.unwrap(), Divergence::Behind);
    node.change(|chain| _ = chain.mine(30, &busy()));
    let fork = Divergence::Fork { ancestor: Some(known[5]), orphan: known[6], shorter: false };
    assert_eq!(find_divergence(&all_logs(&node), &known, None).await.unwrap(), fork);

    let mut stream = Stream::new(all_logs(&node), Trail::from_blocks(&known).unwrap(), once());
    assert!(matches!(stream.next().await, Ok(Some(Step::Fork(cursor))) if cursor == Cursor::after(known[5])));
    let mut stream = Stream::new(all_logs(&node), Cursor::after(known[8]), once());
    assert!(matches!(
        stream.next().await,
        Err(Error::ForkBelowFinality { orphaned_height: 50, safe_height: None })
    ));
}

/// What has been fetched is the measure of what is held in memory.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn g12_report_34_reading_stops_while_the_consumer_does() {
    let node = Node::start(Chain::new(1).mine(1_000_000, &transfers(100..=100, 100)).clone()).await.unwrap();
    let mut stream = Stream::new(all_logs(&node), Cursor::starting_at(0), once());
    let Ok(Some(Step::Page(page))) = stream.next().await else { panic!("a page") };
    assert!(page.batch.size_bytes() < 16 << 20);
    let mut calls = 0;
    eventually(async || {
        tokio::time::sleep(Duration::from_secs(4)).await;
        let new_calls = node.take_calls().get("eth_getLogs").copied().unwrap_or(0);
        calls += new_calls;
        assert!(calls < 25, "it reads on and on");
        (new_calls == 0).then_some(()).ok_or("it is still reading".into())
    })
    .await;
}

/// `cargo test` builds the examples beside the binary.
fn example(name: &str, node: &Node, sink: &str) -> (Running, String) {
    let program = Path::new(env!("CARGO_BIN_EXE_counterfoil")).with_file_name("examples").join(name);
    let listen = format!("127.0.0.1:{}", free_port());
    let mut command = Command::new(program);
    command.env("RPC_URL", node.url()).env("SINK", sink).env("START_HEIGHT", "0").env("LISTEN", &listen);
    (Running::start(&mut command), format!("http://{listen}/health/usdc"))
}

#[tokio::test]
async fn the_stream_examples_resume_and_handle_forks() {
    let node = Node::start(busy_chain(100)).await.unwrap();
    let holds = |node: &Node| format!("holding {} transfers", transfer_rows(&node.chain()).len());
    let (forks, _) = example("handle_forks", &node, "");
    forks.logs(&holds(&node)).await;
    node.change(|chain| _ = chain.orphan(5).mine_empty(6));
    forks.logs("fork: undoing from block 96").await;
    forks.logs(&holds(&node)).await;

    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("state.json").display().to_string();
    for first_height in [1, 38] {
        let printed = example("resume_from_cursor", &node, &file).0.finish().await.expect(0, &[]).stdout;
        assert!(printed.starts_with(&format!("block {first_height}:")), "{printed}");
        node.change(|chain| _ = chain.mine(10, &busy()));
    }
    let (own, _) = example("own_sink", &node, &format!("{file}2"));
    own.logs("caught up").await;
    node.change(|chain| _ = chain.orphan(5).mine(6, &busy()));
    own.logs("fork at block").await;
    eventually(async || {
        let saved: serde_json::Value =
            serde_json::from_slice(&std::fs::read(format!("{file}2")).unwrap()).unwrap();
        let count: u64 =
            saved["counts"].as_object().unwrap().values().map(|count| count.as_u64().unwrap()).sum();
        (count == transfer_rows(&node.chain()).len() as u64).then_some(()).ok_or(format!("it counts {count}"))
    })
    .await;
}

#[tokio::test]
async fn the_handler_examples_follow_forks_with_health_and_a_clean_stop() {
    for (name, kind, sql) in [
        ("clickhouse_target", Kind::ClickHouse, "SELECT sum(value) FROM usdc_transfers"),
        ("postgres_balances", Kind::Postgres, "SELECT sum(received) FROM balances"),
    ] {
        let (node, store) = (Node::start(busy_chain(100)).await.unwrap(), Store::start(kind).await);
        let (running, health) = example(name, &node, &store.sink());
        for _ in 0..2 {
            let total: u128 =
                transfer_rows(&node.chain()).iter().map(|row| row[8].parse::<u128>().unwrap()).sum();
            eventually(async || {
                (store.try_query(sql).await? == [[total.to_string()]]).then_some(()).ok_or(name.into())
            })
            .await;
            node.change(|chain| _ = chain.orphan(5).mine(6, &busy()));
        }
        assert_eq!(get_json(&health).await.unwrap().1["ok"], true);
        running.stop().await;
    }
}
