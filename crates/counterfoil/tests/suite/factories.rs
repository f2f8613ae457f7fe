//! Tables whose contracts another table names.

use crate::{
    exchange::{Exchange, blocks_from, converge, text},
    scene::{chain_section, project},
};
use counterfoil::{
    primitives::{Address, U160, hex},
    sol_types::{SolCall, sol},
};
use counterfoil_sim::{
    Reply,
    dex::{self, FACTORIES, LISTED, REGISTRY, created, pool, swap},
};
use counterfoil_testkit::{DevNode, Kind, Store, compile, repository, tool};
use serde_json::{Value, json};
use std::sync::{Arc, Mutex};

async fn report_31_children_count_from_their_block_survive_a_restart_and_go_with_a_fork(kind: Kind) {
    let dex = Exchange::new(kind, 0).await;
    let mine = |logs| dex.node.change(|chain| _ = chain.mine_logs(logs).mine_empty(1));
    let (first, second) = (pool(1), pool(2));
    mine(vec![swap(first, 1)]);
    let running = dex.project.spawn("run");
    dex.project.health("dex", json!({"scanned_height": 2})).await;
    mine(vec![swap(first, 10), created(FACTORIES[0], first), created(FACTORIES[0], second)]);
    dex.store.converge("swaps", "amount0", vec![vec!["10".into()]]).await;
    drop(running);

    let _running = dex.project.spawn("run");
    mine(vec![swap(first, 20), swap(second, 30), swap(pool(3), 40)]);
    dex.store.converge("swaps", "amount0", ["10", "20", "30"].map(|amount| vec![amount.into()]).into()).await;
    dex.node
        .change(|chain| _ = chain.orphan(4).mine_empty(4).mine_logs(vec![swap(first, 50), swap(second, 60)]));
    dex.project.health("dex", json!({"scanned_height": 7, "events": 0, "checkpoint": null})).await;
    assert!(dex.converge(&FACTORIES[..1], 0).await.is_empty());
}
on_sinks!(report_31_children_count_from_their_block_survive_a_restart_and_go_with_a_fork: sql);

async fn children_may_be_factories_and_a_strangers_log_is_no_reject(kind: Kind) {
    let dex = Exchange::new(kind, 150).await;
    dex.project.edit(&format!("[\"{}\"]", FACTORIES[0]), "{ table = \"registered\", column = \"factory\" }");
    dex.project.append(&format!(
        "[pipelines.dex.tables.registered]\naddress = \"{REGISTRY}\"\nevent = \"{LISTED}\"\n"
    ));
    for source in ["", "index = \"index\"\n"] {
        dex.project.edit("[chains.main]\n", &format!("[chains.main]\n{source}"));
        dex.mine(0, 100);
        dex.project.succeed("run --once").await;
        let blocks = blocks_from(&dex.node.chain(), 0);
        let factories = dex::children(&dex::replay(&blocks, 0, 0, &[(REGISTRY, 0)].into()));
        assert!(converge(&dex.store, &blocks, &factories).await.len() > 50);
    }
    assert_eq!(dex.project.succeed("status --json").await.json()["pipelines"]["dex"]["rejects"], 0);
    dex.project.succeed("verify dex --from 100").await;
}
on_sinks!(children_may_be_factories_and_a_strangers_log_is_no_reject: all);

#[tokio::test]
async fn past_a_providers_address_limit_children_are_fetched_by_topic() {
    for limit in [8, 1000] {
        let (dex, asked) = (Exchange::new(Kind::Sqlite, 600).await, Arc::new(Mutex::new(Vec::new())));
        let seen = asked.clone();
        dex.node.intercept(move |method, params| {
            let addresses = params[0]["address"].as_array().map_or(0, Vec::len);
            let is_by_topic = method == "eth_getLogs" && params[0].get("topics").is_some();
            seen.lock().unwrap().extend(is_by_topic.then_some(addresses));
            (addresses > limit).then(|| Reply::Error(-32602, "too many addresses".into()))
        });
        dex.project.succeed("run --once").await;
        dex.converge(&FACTORIES[..1], 0).await;
        assert_eq!(asked.lock().unwrap().contains(&0), limit == 8, "{asked:?}");
        assert_eq!(dex.store.query("SELECT count(*) FROM _counterfoil_rejects").await, [["0"]]);
    }
}

/// Mints into a pool and swaps in it, paying from its own tokens.
const TRADER: &str = r#"// SPDX-License-Identifier: MIT
pragma solidity ^0.8.20;
interface Token { function transfer(address, uint256) external returns (bool); }
interface Pool {
    function token0() external view returns (Token);
    function token1() external view returns (Token);
    function mint(address, int24, int24, uint128, bytes calldata) external returns (uint256, uint256);
    function swap(address, bool, int256, uint160, bytes calldata) external returns (int256, int256);
}
contract Trader {
    function fund(Pool pool) external { pool.mint(address(this), -6000, 6000, 1e20, ""); }
    function sell(Pool pool, int256 amount) external { pool.swap(address(this), true, amount, 4295128740, ""); }
    function uniswapV3MintCallback(uint256 a, uint256 b, bytes calldata) external {
        Pool(msg.sender).token0().transfer(msg.sender, a);
        Pool(msg.sender).token1().transfer(msg.sender, b);
    }
    function uniswapV3SwapCallback(int256 a, int256, bytes calldata) external {
        Pool(msg.sender).token0().transfer(msg.sender, uint256(a));
    }
}"#;

sol! {
    function transfer(address to, uint256 value);
    function createPool(address a, address b, uint24 fee);
    function initialize(uint160 price);
    function fund(address pool);
    function sell(address pool, int256 amount);
}

#[tokio::test]
async fn the_uniswap_example_follows_the_real_contracts_and_init_finds_their_deployment() {
    let (anvil, store, mut project) = (DevNode::anvil().await, Store::start(Kind::Sqlite).await, project());
    let owner = anvil.call("eth_accounts", json!([])).await[0].take();
    let address = |value: &Value| value.as_str().unwrap().parse::<Address>().unwrap();
    let call = |to: Address, data: Vec<u8>| json!({"from": owner, "to": to, "gas": "0x1000000", "data": hex::encode_prefixed(data)});
    let send = async |to, data| {
        let receipt = anvil.transact(call(to, data)).await;
        assert_eq!(receipt["status"], "0x1");
        receipt
    };
    let tokens = [address(&anvil.deploy_erc20(&owner).await), address(&anvil.deploy_erc20(&owner).await)];
    let trader = address(&anvil.deploy(&owner, &compile("Trader", TRADER)).await);
    let artifact = tool("uniswap")
        .join("node_modules/@uniswap/v3-core/artifacts/contracts/UniswapV3Factory.sol/UniswapV3Factory.json");
    let code: Value = serde_json::from_slice(&std::fs::read(&artifact).unwrap()).unwrap();
    let mut factories = Vec::new();
    for token in tokens {
        factories.push(address(&anvil.deploy(&owner, code["bytecode"].as_str().unwrap()).await));
        send(
            token,
            transferCall { to: trader, value: "1000000000000000000000000".parse().unwrap() }.abi_encode(),
        )
        .await;
    }
    let open = async |factory, fee: u32| {
        let receipt = send(
            factory,
            createPoolCall { a: tokens[0], b: tokens[1], fee: fee.try_into().unwrap() }.abi_encode(),
        )
        .await;
        let pool: Address = receipt["logs"][0]["data"].as_str().unwrap()[90..].parse().unwrap();
        send(pool, initializeCall { price: U160::from(1u128 << 96) }.abi_encode()).await;
        send(trader, fundCall { pool }.abi_encode()).await;
        pool
    };
    let sell = async |pool, amount: i64| {
        send(trader, sellCall { pool, amount: amount.try_into().unwrap() }.abi_encode()).await
    };

    let example = std::fs::read_to_string(repository().join("examples/uniswap.toml")).unwrap();
    project.configure(
        &example.replace("12_369_621", "0").replace(&FACTORIES[0].to_string(), &text(factories[0])),
    );
    project.environment = vec![("ETH_RPC_URL".into(), anvil.url.clone()), ("SINK".into(), store.sink())];
    let (early, strangers) = (open(factories[0], 500).await, open(factories[1], 500).await);
    sell(early, 1000).await;
    sell(strangers, 77).await;
    let _running = project.spawn("run");
    let late = open(factories[0], 3000).await;
    sell(late, 20_000).await;
    sell(early, 300).await;
    let swaps = |swaps: &[(Address, u32)]| {
        swaps.iter().map(|(pool, amount)| vec![text(*pool), amount.to_string()]).collect()
    };
    store
        .converge("swaps", "contract_address amount0", swaps(&[(early, 1000), (late, 20_000), (early, 300)]))
        .await;
    anvil.call("anvil_reorg", json!([5, []])).await;
    store.converge("pools", "pool fee", swaps(&[(early, 500)])).await;
    store.converge("daily_volume", "pool total", swaps(&[(early, 1000)])).await;

    let mut other = crate::scene::project();
    other.environment = vec![("RPC_URL".into(), anvil.url.clone())];
    other.succeed(&format!("init --address {} --abi {}", factories[1], artifact.display())).await;
    assert!(std::fs::read_to_string(other.path("counterfoil.toml")).unwrap().contains("start_height = 6 "));
    other.succeed("run --once").await;
    let status = other.succeed("status --json").await.json();
    // Its owner, its three fees, and its one pool.
    assert_eq!(status["pipelines"]["uniswap_v3_factory"]["events"], 5);
    other
        .run(&format!("init -c b.toml --rpc {} --address {} --standard erc20", anvil.url, pool(1)))
        .await
        .expect(1, &["no contract at"]);

    // A sum that begins after its token's deployment says so, and one that begins with it does not.
    for (start, is_late) in [(2, false), (3, true)] {
        let token = crate::scene::project();
        token.configure(&format!(
            "{}start_height = {start}\n[pipelines.p]\nchain = \"main\"\n[pipelines.p.tables.t]\naddress = \"{}\"\nevent = \"{}\"\n\
             [pipelines.p.sums.s]\nkeys = [\"to\"]\nterms = [{{ table = \"t\", add = 1 }}]",
            chain_section(&anvil.url), tokens[1], counterfoil_sim::TRANSFER_SIGNATURE
        ));
        let log = token.succeed("run --once").await.stderr;
        assert_eq!(
            (log.contains("`s` begins at block 3, after its contract did"), log.contains("WARN")),
            (is_late, is_late),
            "{log}"
        );
    }
}
