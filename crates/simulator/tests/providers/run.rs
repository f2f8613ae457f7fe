//! A stream that reads a stand-in node, and the logs that the chain says it should end with.

use alloy_primitives::{Address, B256};
use axum::{
    body::{Body, to_bytes},
    http::{Request, Response},
};
use counterfoil_core::{Cursor, Error, Source, Step, Stream, StreamOptions};
use counterfoil_evm::{Endpoint, EvmChain, Log, LogFilter, LogSource, Rpc, RpcOptions, Selector};
use counterfoil_net::{reqwest, wire};
use counterfoil_sim::{Chain, Content, Node, NodeLimits, TOKEN, transfers};
use std::time::Duration;
use tokio::time::{sleep, timeout};
use tower::ServiceExt;

pub const ONE_WAY: Duration = Duration::from_millis(20);
/// No run takes longer than this on the virtual clock.
const PATIENCE: Duration = Duration::from_secs(4 * 3600);

/// A log's height, index and transaction, and its block's time.
pub type Held = (u64, u64, B256, u64);

/// Two transfers in every block.
pub fn dense() -> Content {
    transfers(2..=2, 20)
}

/// A transfer in about one block of `blocks`.
pub fn sparse(blocks: u64) -> Content {
    let content = transfers(1..=3, 20);
    std::sync::Arc::new(
        move |height, rng| if rng.u64(..blocks) == 0 { content(height, rng) } else { Vec::new() },
    )
}

pub fn chain(blocks: u64, content: &Content) -> Chain {
    Chain::new(1).mine(blocks, content).clone()
}

pub fn node(chain: Chain, limits: NodeLimits) -> Node {
    let node = Node::offline(chain);
    node.set_limits(limits);
    node
}

/// The chain at `nodes`, in that order of preference. They answer every request that this thread makes.
pub fn connect(nodes: &[&Node]) -> Rpc {
    let routes = Vec::from_iter(nodes.iter().map(|node| node.routes()));
    wire::replace(move |request| {
        let place: usize = request.url().path()[1..].parse().unwrap();
        let body = request.body().and_then(reqwest::Body::as_bytes).unwrap().to_vec();
        let routes = routes[place].clone();
        Box::pin(async move {
            sleep(ONE_WAY).await;
            let (parts, body) = routes
                .oneshot(Request::post("/").body(Body::from(body)).unwrap())
                .await
                .unwrap()
                .into_parts();
            sleep(ONE_WAY).await;
            Ok(Response::from_parts(parts, to_bytes(body, usize::MAX).await.unwrap()).into())
        })
    });
    let endpoints = (0..nodes.len()).map(|place| Endpoint::from(&*format!("http://node/{place}")));
    Rpc::with_endpoints(&Vec::from_iter(endpoints), RpcOptions::default()).unwrap()
}

pub fn of(addresses: impl IntoIterator<Item = Address>) -> LogFilter {
    Selector { addresses: addresses.into_iter().collect(), ..Selector::default() }.into()
}

/// The logs of `addresses` from `first_height` on, read off the chain itself.
pub fn expected(chain: &Chain, addresses: &[Address], first_height: u64) -> Vec<Held> {
    let mut logs = Vec::new();
    for block in (first_height..=chain.tip_height()).filter_map(|height| chain.block(height)) {
        let wanted = block.logs.iter().filter(|log| addresses.contains(&log.address));
        logs.extend(wanted.map(|log| (block.height, log.log_index, log.transaction_hash, block.timestamp)));
    }
    logs
}

/// A consumer that can undo anything.
pub struct Consumer {
    pub stream: Stream<LogSource>,
    pub held: Vec<Held>,
    pub forks: u32,
}

impl Consumer {
    pub fn new(source: LogSource, first_height: u64, options: StreamOptions) -> Self {
        let options = StreamOptions { undoes_final_blocks: true, ..options };
        Self {
            stream: Stream::new(source, Cursor::starting_at(first_height), options),
            held: Vec::new(),
            forks: 0,
        }
    }

    /// Takes one step. Returns false at the end.
    pub async fn step(&mut self) -> Result<bool, Error> {
        match self.stream.next().await? {
            Some(Step::Page(page)) => {
                for block in page.batch.blocks() {
                    let logs = block.records().filter_map(Log::read);
                    let header = block.header;
                    self.held.extend(
                        logs.map(|log| {
                            (header.height, log.log_index, *log.transaction_hash, header.timestamp)
                        }),
                    );
                }
            }
            Some(Step::Fork(cursor)) => {
                self.forks += 1;
                self.held.retain(|log| log.0 < cursor.next_height);
            }
            None => return Ok(false),
        }
        Ok(true)
    }

    pub async fn finish(&mut self) -> Result<(), Error> {
        let health = self.stream.health();
        let steps = async {
            while self.step().await? {}
            Ok(())
        };
        timeout(PATIENCE, steps).await.unwrap_or_else(|_| panic!("it is stuck: {:?}", health.report()))
    }

    /// Goes on for `time`.
    pub async fn follow(&mut self, time: Duration) {
        let ended = timeout(time, self.finish()).await;
        assert!(ended.is_err(), "it ended with {ended:?}");
    }
}

pub fn once() -> StreamOptions {
    StreamOptions { once: true, ..StreamOptions::default() }
}

/// Reads `filter` from `first_height` to the tip.
pub async fn read(rpc: &Rpc, filter: LogFilter, first_height: u64) -> Result<Vec<Held>, Error> {
    let mut consumer = Consumer::new(rpc.logs(filter), first_height, once());
    consumer.finish().await.map(|()| consumer.held)
}

#[track_caller]
pub fn assert_same(held: &[Held], expected: &[Held], case: &str) {
    let first = held.iter().zip(expected).position(|(held, expected)| held != expected);
    let difference = first.map(|place| (held[place], expected[place]));
    assert!(
        held == expected,
        "{case}: {} logs of {}, first differing in {difference:?}",
        held.len(),
        expected.len()
    );
}

/// Reads the token's logs to the tip, which must give all that the chain has. Returns whether the node was caught.
pub async fn catch_up(node: &Node, case: &str) -> bool {
    let rpc = connect(&[node]);
    let held = read(&rpc, of([TOKEN]), 0).await.unwrap_or_else(|error| panic!("{case}: {error}"));
    assert_same(&held, &expected(&node.chain(), &[TOKEN], 0), case);
    rpc.logs(of([])).trust().strictness > 0
}

pub fn total_calls(node: &Node) -> u64 {
    node.take_calls().values().sum()
}

/// The first and last height of an `eth_getLogs` by range.
pub fn range(method: &str, params: &serde_json::Value) -> Option<(u64, u64)> {
    let height = |name: &str| u64::from_str_radix(params[0][name].as_str()?.strip_prefix("0x")?, 16).ok();
    height("fromBlock").zip(height("toBlock")).filter(|_| method == "eth_getLogs")
}
