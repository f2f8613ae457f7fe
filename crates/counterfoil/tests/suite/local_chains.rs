//! Real anvil and Hardhat, with a real ERC-20.

use crate::scene::{chain_section, project, transfers_section};
use counterfoil::primitives::U256;
use counterfoil_sim::TOKEN;
use counterfoil_testkit::{DevNode, Kind, Project, Store, eventually};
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

/// A token on a node, and a pipeline that copies its transfers.
struct Local {
    node: DevNode,
    store: Store,
    project: Project,
    owner: Value,
    token: Value,
}

impl Local {
    async fn new(node: DevNode, chain_lines: &str) -> Self {
        let store = Store::start(Kind::Sqlite).await;
        let project = project();
        let owner = node.call("eth_accounts", json!([])).await[0].take();
        let token = node.deploy_erc20(&owner).await;
        let pipeline = transfers_section("token", &store.sink(), "transfers")
            .replace(&TOKEN.to_string(), token.as_str().unwrap());
        project.configure(&(chain_section(&node.url) + chain_lines + &pipeline));
        Self { node, store, project, owner, token }
    }

    async fn pay(&self, value: u64) {
        let data = format!("0xa9059cbb{:064x}{value:064x}", 7);
        self.node
            .transact(json!({"from": self.owner, "to": self.token, "gas": "0x30000", "data": data}))
            .await;
    }

    /// Waits until the table has just these payments after the mint.
    async fn holds(&self, payments: &[u64]) {
        let expected = Vec::from_iter(payments.iter().map(u64::to_string));
        eventually(async || {
            let values =
                self.store.try_query("SELECT value FROM transfers ORDER BY block_number").await?.concat();
            (values.get(1..) == Some(&expected))
                .then_some(())
                .ok_or(format!("{values:?} should end in {expected:?}"))
        })
        .await;
    }
}

#[tokio::test]
async fn g5_hardhat_is_followed_through_hardhat_mine_snapshots_and_reverts() {
    for chain_lines in ["", "index = \"index\"\n"] {
        let local = Local::new(DevNode::hardhat().await, chain_lines).await;
        local.node.call("hardhat_mine", json!(["0x400"])).await;
        local.pay(1).await;
        let running = local.project.spawn("run");
        local.holds(&[1]).await;
        let mut payments = vec![1];
        // By one block, among blocks that name no parent, and by more than is kept ready to undo.
        for (blocks, value) in [(0, 2), (20, 3), (300, 4)] {
            let snapshot = local.node.call("evm_snapshot", json!([])).await;
            for is_reverted in [true, false] {
                payments.push(if is_reverted { 99 } else { value });
                local.pay(payments[payments.len() - 1]).await;
                local.node.call("hardhat_mine", json!([format!("{blocks:#x}")])).await;
                local.holds(&payments).await;
                if is_reverted {
                    local.node.call("evm_revert", json!([snapshot])).await;
                    payments.pop();
                }
            }
        }
        running.logs("calls its newest block final, and yet has replaced").await;
        running.stop().await;
    }
}

#[tokio::test]
async fn anvil_is_followed_through_snapshots_and_reverts() {
    let local = Local::new(DevNode::anvil().await, "").await;
    let _running = local.project.spawn("run");
    local.node.call("hardhat_mine", json!(["0x50"])).await;
    let snapshot = local.node.call("evm_snapshot", json!([])).await;
    for value in [1, 2, 3] {
        local.pay(value).await;
    }
    local.holds(&[1, 2, 3]).await;
    local.node.call("evm_revert", json!([snapshot])).await;
    local.pay(4).await;
    local.holds(&[4]).await;
}

#[tokio::test]
async fn g5_a_restarted_local_chain_is_named_with_its_cure() {
    let mut local = Local::new(DevNode::anvil_with(&["--timestamp", "1700000000"]).await, "").await;
    let running = local.project.spawn("run");
    for value in 1..20 {
        local.pay(value).await;
    }
    local.holds(&Vec::from_iter(1..20)).await;
    local.project.health("token", json!({"finalized_height": 12})).await;
    local.node.restart().await;
    let hint = "If it is a local chain that was restarted, start over with `counterfoil reset token`";
    running.logs(hint).await;
    local.node.call("anvil_mine", json!([15])).await;
    running
        .finish()
        .await
        .expect(1, &["a local chain that was restarted, or reverted", "`counterfoil reset token`"]);
    local.holds(&Vec::from_iter(1..20)).await;
}
