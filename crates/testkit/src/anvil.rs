//! anvil: a real EVM node.

use crate::{
    eventually, free_port, http, tool,
    tools::{Daemon, output},
};
use serde_json::{Value, json};
use std::process::{Command, Stdio};

const ERC20_SOURCE: &str = r#"// SPDX-License-Identifier: MIT
pragma solidity ^0.8.20;
import "@openzeppelin/contracts/token/ERC20/ERC20.sol";
contract Token is ERC20 { constructor() ERC20("Test", "TST") { _mint(msg.sender, 1e27); } }
"#;

/// A running node that mines a block for each transaction, and finalizes eight blocks behind.
pub struct Anvil {
    /// Its URL.
    pub url: String,
    _process: Daemon,
}

impl Anvil {
    /// Starts one on a new chain.
    pub async fn start() -> Self {
        let port = free_port().to_string();
        let mut command = Command::new(tool("anvil").join("bin/anvil"));
        command.args(["--host", "127.0.0.1", "--port", &port, "--slots-in-an-epoch", "4", "--silent"]);
        let _process = Daemon(command.stdout(Stdio::null()).spawn().expect("anvil"));
        let anvil = Self { url: format!("http://127.0.0.1:{port}"), _process };
        eventually(async || anvil.try_call("eth_chainId", json!([])).await).await;
        anvil
    }

    async fn try_call(&self, method: &str, params: Value) -> Result<Value, String> {
        let body = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).to_string();
        let request = http().post(&self.url).header("content-type", "application/json").body(body);
        let reply = async { request.send().await?.text().await }.await.map_err(|error| error.to_string())?;
        serde_json::from_str::<Value>(&reply).ok().and_then(|reply| reply.get("result").cloned()).ok_or(reply)
    }

    /// The result of a call.
    pub async fn call(&self, method: &str, params: Value) -> Value {
        self.try_call(method, params).await.unwrap_or_else(|reply| panic!("{method}: {reply}"))
    }

    /// Sends a transaction, and returns its receipt.
    pub async fn transact(&self, transaction: Value) -> Value {
        let hash = self.call("eth_sendTransaction", json!([transaction])).await;
        let receipt = async || {
            Some(self.call("eth_getTransactionReceipt", json!([hash])).await).filter(Value::is_object)
        };
        eventually(async || receipt().await.ok_or("no receipt".into())).await
    }

    /// Compiles OpenZeppelin's ERC-20 and deploys it, with its whole supply at `owner`. Returns its address.
    pub async fn deploy_erc20(&self, owner: &Value) -> Value {
        self.deploy(owner, &compile("Token", ERC20_SOURCE)).await
    }

    /// Deploys `code`, which is hex, and returns its address.
    pub async fn deploy(&self, owner: &Value, code: &str) -> Value {
        let data = format!("0x{}", code.trim_start_matches("0x"));
        self.transact(json!({"from": owner, "gas": "0x1000000", "data": data})).await["contractAddress"]
            .take()
    }
}

/// The bytecode of the contract called `name` in `source`.
pub fn compile(name: &str, source: &str) -> String {
    let (folder, modules) = (tempfile::tempdir().expect("a folder"), tool("anvil").join("node_modules"));
    std::fs::write(folder.path().join("Source.sol"), source).expect("the source");
    let mut solc = Command::new(modules.join(".bin/solcjs"));
    output(
        solc.args(["--bin", "--base-path", ".", "Source.sol", "--include-path"])
            .arg(&modules)
            .current_dir(folder.path()),
    );
    std::fs::read_to_string(folder.path().join(format!("Source_sol_{name}.bin"))).expect("the bytecode")
}
