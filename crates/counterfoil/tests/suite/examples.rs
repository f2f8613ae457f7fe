//! The configs under `examples/`, as they are, through kills and forks.

use crate::{
    exchange::{blocks_from, converge, converge_volume, text},
    scene::project,
};
use counterfoil::primitives::{Address, B256, U256, address, keccak256};
use counterfoil_sim::{Chain, Content, Node, Rng, SimLog, TOKEN, dex, transfer};
use counterfoil_testkit::{Kind, Project, Row, Store, balances, repository, seeded};
use std::{collections::BTreeMap, sync::Arc, time::Duration};

pub fn example(name: &str, store: &Store, variables: &[(&str, &str)]) -> Project {
    let mut project = project();
    project.configure(&std::fs::read_to_string(repository().join("examples").join(name)).unwrap());
    project.environment = variables
        .iter()
        .map(|&(name, value)| (name.into(), value.into()))
        .chain([("SINK".into(), store.sink())])
        .collect();
    project
}

async fn node(first_height: u64, content: &Content) -> Node {
    let mut chain = Chain::new(first_height);
    // At this pace the chain ends before ClickHouse's times do, and a few blocks make a day.
    (chain.id, chain.block_seconds) = (first_height, 180);
    Node::start(chain.mine_empty(first_height - 1).mine(600, content).clone()).await.unwrap()
}

/// Forks each chain and kills the run, a few times, and then lets it catch up.
async fn torment(project: &Project, store: &Store, chains: &[(&Node, &Content)]) {
    let mut rng = seeded();
    for _ in 0..4 {
        let running = project.spawn("run");
        running.logs("listening").await;
        for _ in 0..2 {
            tokio::time::sleep(Duration::from_millis(
                rng.u64(..if store.kind == Kind::ClickHouse { 2000 } else { 600 }),
            ))
            .await;
            chains.iter().for_each(|(node, content)| {
                node.change(|chain| _ = chain.orphan(rng.u64(..20)).mine(20, content))
            });
        }
    }
    project.succeed("run --once").await;
    chains.iter().for_each(|(node, content)| node.change(|chain| _ = chain.orphan(10).mine(10, content)));
    project.succeed("run --once").await;
}

fn someone(rng: &mut Rng) -> Address {
    dex::pool(rng.u64(..30))
}

async fn usdc_on_two_chains(kind: Kind) {
    let payments = |token| -> Content {
        Arc::new(move |_, rng: &mut Rng| {
            (0..rng.u8(..3))
                .map(|_| transfer(token, someone(rng), someone(rng), U256::from(rng.u64(..))))
                .collect()
        })
    };
    let contents = [payments(TOKEN), payments(address!("0x833589fcd6edb6e08f4c7c32d4f71b54bda02913"))];
    let (ethereum, base, store) =
        (node(6_082_465, &contents[0]).await, node(2_797_221, &contents[1]).await, Store::start(kind).await);
    let project =
        example("usdc.toml", &store, &[("ETH_RPC_URL", ethereum.url()), ("BASE_RPC_URL", base.url())]);
    torment(&project, &store, &[(&ethereum, &contents[0]), (&base, &contents[1])]).await;
    for (name, node, first_height) in [("ethereum", ethereum, 6_082_465), ("base", base, 2_797_221)] {
        let logs = blocks_from(&node.chain(), first_height).into_iter().flat_map(|block| block.logs.clone());
        let party = |log: &SimLog, topic: usize| text(Address::from_word(log.topics[topic]));
        let rows: Vec<Row> = logs
            .map(|log| vec![party(&log, 1), party(&log, 2), U256::from_be_slice(&log.data).to_string()])
            .collect();
        let padded = Vec::from_iter(rows.iter().map(|row| [&vec![String::new(); 6][..], row].concat()));
        store.converge(&format!("{name}_balances"), "account total", balances(&padded)).await;
        store.converge(&format!("{name}_transfers"), "from to value", rows).await;
    }
}
on_sinks!(usdc_on_two_chains: sql);

async fn uniswap_pools_swaps_and_daily_volume(kind: Kind) {
    let (first_height, content) = (12_369_621, dex::exchange(150));
    let (node, store) = (node(first_height, &content).await, Store::start(kind).await);
    torment(&example("uniswap.toml", &store, &[("ETH_RPC_URL", node.url())]), &store, &[(&node, &content)])
        .await;
    let swaps =
        converge(&store, &blocks_from(&node.chain(), first_height), &[(dex::FACTORIES[0], 0)].into()).await;
    converge_volume(&store, &swaps).await;
}
on_sinks!(uniswap_pools_swaps_and_daily_volume: sql);

async fn the_owner_of_each_nft(kind: Kind) {
    let (first_height, event) = (12_287_507, keccak256("Transfer(address,address,uint256)"));
    let content: Content = Arc::new(move |_, rng: &mut Rng| {
        let topics =
            vec![event, someone(rng).into_word(), someone(rng).into_word(), B256::with_last_byte(rng.u8(..))];
        vec![SimLog::new(address!("0xbc4ca0eda7647a8ab7c2061c2e118a18a936f13d"), topics, Vec::new())]
    });
    let (node, store) = (node(first_height, &content).await, Store::start(kind).await);
    torment(&example("nft.toml", &store, &[("ETH_RPC_URL", node.url())]), &store, &[(&node, &content)]).await;
    let logs = blocks_from(&node.chain(), first_height).into_iter().flat_map(|block| block.logs.clone());
    let owners = BTreeMap::from_iter(logs.map(|log| (log.topics[3][31], Address::from_word(log.topics[2]))));
    store
        .converge(
            "owners",
            "token_id owner",
            owners.iter().map(|(id, owner)| vec![id.to_string(), text(*owner)]).collect(),
        )
        .await;
}
on_sinks!(the_owner_of_each_nft: sql);
