//! Real EVM nodes for local development: anvil, and Hardhat's.

use crate::{
    eventually, free_port, http, tool,
    tools::{Daemon, output},
};
use serde_json::{Value, json};
use std::process::{Command, Stdio};
use tempfile::TempDir;

const ERC20_SOURCE: &str = r#"// SPDX-License-Identifier: MIT
pragma solidity ^0.8.20;
import "@openzeppelin/contracts/token/ERC20/ERC20.sol";
contract Token is ERC20 { constructor() ERC20("Test", "TST") { _mint(msg.sender, 1e27); } }
"#;

/// A running node that mines a block for each transaction.
pub struct DevNode {
    /// Its URL.
    pub url: String,
    command: Command,
    process: Option<Daemon>,
    /// Hardhat's project.
    _folder: Option<TempDir>,
}

impl DevNode {
    /// anvil on a new chain, which finalizes eight blocks behind.
    pub async fn anvil() -> Self {
        Self::anvil_with(&[]).await
    }

    /// The same, with more `arguments`.
    pub async fn anvil_with(arguments: &[&str]) -> Self {
        let mut command = Command::new(tool("anvil").join("bin/anvil"));
        command.args(["--host", "127.0.0.1", "--slots-in-an-epoch", "4", "--silent"]).args(arguments);
        Self::start(command, None).await
    }

    /// Hardhat's node on a new chain, which calls its newest block final.
    pub async fn hardhat() -> Self {
        let installed = tool("hardhat");
        // Hardhat runs only in a project that has it installed.
        let folder = TempDir::new_in(&installed).expect("a folder");
        std::fs::write(folder.path().join("hardhat.config.js"), "module.exports = {};").expect("a config");
        let mut command = Command::new(installed.join("node_modules/.bin/hardhat"));
        command.args(["node", "--hostname", "127.0.0.1"]).current_dir(folder.path());
        command.env("HARDHAT_DISABLE_TELEMETRY_PROMPT", "true");
        Self::start(command, Some(folder)).await
    }

    async fn start(mut command: Command, _folder: Option<TempDir>) -> Self {
        let port = free_port().to_string();
        command.args(["--port", &port]).stdin(Stdio::null()).stdout(Stdio::null());
        let mut node = Self { url: format!("http://127.0.0.1:{port}"), command, process: None, _folder };
        node.restart().await;
        node
    }

    /// Starts it afresh at the same URL, with none of its blocks.
    pub async fn restart(&mut self) {
        self.process = None;
        self.process = Some(Daemon(self.command.spawn().expect("the node")));
        eventually(async || self.try_call("eth_chainId", json!([])).await).await;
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
