//! A real node, with a real ERC-20.

use crate::scene::{chain_section, project, transfers_section};
use counterfoil::primitives::U256;
use counterfoil_sim::TOKEN;
use counterfoil_testkit::{DevNode, Kind, Store, eventually};
use serde_json::{Value, json};

#[tokio::test]
async fn a_deployed_token_is_followed_through_reorgs() {
    let (anvil, store, project) = (DevNode::anvil().await, Store::start(Kind::Sqlite).await, project());
    let accounts = anvil.call("eth_accounts", json!([])).await;
    let (owner, friend) = (&accounts[0], accounts[1].as_str().unwrap());
    let token = anvil.deploy_erc20(owner).await;
    let payment = |value: u64| -> Value {
        json!({"from": owner, "to": token, "gas": "0x30000", "data": format!("0xa9059cbb{:0>64}{value:064x}", &friend[2..])})
    };
    let pipeline = transfers_section("token", &store.sink(), "transfers")
        .replace(&TOKEN.to_string(), token.as_str().unwrap());
    project.configure(&(chain_section(&anvil.url) + &pipeline));
    let supply = U256::from(10).pow(U256::from(27)).to_string();
    let holds = async |payments: &[u64]| {
        let expected: Vec<_> =
            [supply.clone()].into_iter().chain(payments.iter().map(u64::to_string)).collect();
        eventually(async || {
            let values = store.try_query("SELECT value FROM transfers ORDER BY block_number").await?.concat();
            (values == expected).then_some(()).ok_or(format!("{values:?} should be {expected:?}"))
        })
        .await;
    };

    let running = project.spawn("run");
    anvil.call("anvil_mine", json!([20])).await;
    for value in 1..=4 {
        anvil.transact(payment(value)).await;
    }
    holds(&[1, 2, 3, 4]).await;
    anvil.call("anvil_reorg", json!([2, [[payment(77), 1]]])).await;
    holds(&[1, 2, 77]).await;
    drop(running);
    anvil.call("anvil_reorg", json!([3, []])).await;
    let _running = project.spawn("run");
    holds(&[1]).await;
    project.health("token", json!({"checkpoint": "22:0", "blocks_behind": 0, "finalized_height": 17})).await;
    let row =
        store.query("SELECT \"from\", \"to\", contract_address FROM transfers WHERE block_number = 22").await;
    assert_eq!(json!(row[0]), json!([owner, friend, token]));
}

#[tokio::test]
async fn a_websocket_tells_of_new_blocks_with_no_poll_and_a_deep_check_proves_them() {
    let (anvil, store, project) = (DevNode::anvil().await, Store::start(Kind::Sqlite).await, project());
    let owner = anvil.call("eth_accounts", json!([])).await[0].take();
    let token = anvil.deploy_erc20(&owner).await;
    let pipeline = transfers_section("token", &store.sink(), "transfers")
        .replace(&TOKEN.to_string(), token.as_str().unwrap());
    project.configure(&(chain_section(&anvil.url.replace("http", "ws")) + &pipeline));
    project.edit("poll_interval_ms = 20", "poll_interval_ms = 1_000_000");
    let _running = project.spawn("run");
    for events in 1..4 {
        project.health("token", json!({"events": events, "state": "tailing"})).await;
        anvil.transact(json!({"from": owner, "to": token, "gas": "0x30000", "data": format!("0xa9059cbb{:064x}{events:064x}", 7)})).await;
    }
    project.health("token", json!({"events": 4})).await;
    let report = project.succeed("verify --deep").await.stdout;
    assert!(
        report.contains("4 events compared, and none differs")
            && report.contains("the proof ends at block 4"),
        "{report}"
    );
    store.query("DELETE FROM transfers WHERE block_number = 2").await;
    assert!(project.run("verify --deep").await.expect(1, &[]).stdout.contains("1 missing"));
}
