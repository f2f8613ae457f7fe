//! Chains and nodes with odd ways that do no harm, and those whose answers cannot be read.

use crate::run::{Consumer, assert_same, catch_up, chain, connect, dense, expected, node, of, read, sparse};
use alloy_primitives::{Address, B256, U256, hex, keccak256};
use counterfoil_core::{Error, StreamOptions};
use counterfoil_evm::EvmChain;
use counterfoil_sim::{Chain, Content, Node, NodeLimits, Reply, SimLog, TOKEN, transfer};
use serde_json::{Value, json};
use std::{collections::HashMap, sync::Arc, time::Duration};

/// Has the node change each list of logs that it sends, in any answer.
fn edit_logs(node: &Node, edit: impl Fn(&mut Vec<Value>) + Copy + Send + Sync + 'static) {
    node.intercept(move |method, _| {
        let edit_list = move |list: &mut Value| list.as_array_mut().into_iter().for_each(edit);
        Some(Reply::Edited(match method {
            "eth_getLogs" => Box::new(edit_list),
            "eth_getBlockReceipts" => Box::new(move |receipts| {
                receipts
                    .as_array_mut()
                    .into_iter()
                    .flatten()
                    .for_each(|receipt| edit_list(&mut receipt["logs"]))
            }),
            _ => return None,
        }))
    });
}

fn edit_headers(node: &Node, edit: impl Fn(u64, &mut Value) + Copy + Send + Sync + 'static) {
    node.intercept(move |method, _| {
        let edit =
            move |header: &mut Value| _ = header.get("number").map(number).map(|height| edit(height, header));
        method.starts_with("eth_getBlockBy").then(|| Reply::Edited(Box::new(edit)))
    });
}

fn number(hex: &Value) -> u64 {
    u64::from_str_radix(&hex.as_str().unwrap()[2..], 16).unwrap()
}

/// Catches up, and then follows some new blocks.
async fn catch_up_and_follow(node: &Node, content: &Content, case: &str) {
    let mut consumer = Consumer::new(connect(&[node]).logs(of([TOKEN])), 0, StreamOptions::default());
    consumer.follow(Duration::from_secs(40)).await;
    for blocks in [1, 1, 9, 1] {
        node.change(|chain| _ = chain.mine(blocks, content));
        consumer.follow(Duration::from_secs(7)).await;
    }
    assert_same(&consumer.held, &expected(&node.chain(), &[TOKEN], 0), case);
    assert_eq!(consumer.forks, 0, "{case}");
}

#[tokio::test(start_paused = true)]
async fn every_harmless_spelling_of_a_log_is_read() {
    let spellings: [fn(&mut Value); 11] = [
        |log| log["address"] = log["address"].as_str().unwrap().replace("0x", "xdc").into(),
        |log| log["address"] = log["address"].as_str().unwrap().to_uppercase().into(),
        |log| log["address"] = format!("0x{:0>64}", &log["address"].as_str().unwrap()[2..]).into(),
        |log| log["blockHash"] = log["blockHash"].as_str().unwrap()[2..].into(),
        |log| log["blockNumber"] = number(&log["blockNumber"]).to_string().into(),
        |log| log["logIndex"] = format!("0x{:08x}", number(&log["logIndex"])).into(),
        |log| log["data"] = "0x0".into(),
        |log| log["topics"].as_array_mut().unwrap().push(Value::Null),
        |log| log["removed"] = "false".into(),
        |log| log["blockTimestamp"] = "2023-11-14T22:13:20Z".into(),
        |log| log["blockTimestamp"] = (number(&log["blockTimestamp"]) * 1000).into(),
    ];
    for (place, spell) in spellings.into_iter().enumerate() {
        let node = node(chain(200, &sparse(2)), NodeLimits::default());
        edit_logs(&node, move |logs| logs.iter_mut().for_each(spell));
        catch_up_and_follow(&node, &dense(), &format!("spelling {place}")).await;
    }
}

#[tokio::test(start_paused = true)]
async fn null_for_no_logs_and_logs_of_other_blocks_do_no_harm() {
    let node = node(chain(800, &sparse(100)), NodeLimits::default());
    node.intercept(|method, _| {
        let edit = |logs: &mut Value| *logs = if *logs == json!([]) { Value::Null } else { logs.take() };
        (method == "eth_getLogs").then(|| Reply::Edited(Box::new(edit)))
    });
    assert!(!catch_up(&node, "null").await);
    edit_logs(&node, |logs| {
        let mut foreign = logs.first().cloned().unwrap_or(json!({}));
        foreign["blockNumber"] = "0xfffff".into();
        logs.extend([foreign, json!({"blockNumber": "0xffffe"})]);
    });
    assert!(!catch_up(&node, "other blocks").await);
}

#[tokio::test(start_paused = true)]
async fn what_cannot_be_read_is_named_by_block_and_field() {
    let node = node(chain(100, &dense()), NodeLimits::default());
    let failure = async || match read(&connect(&[&node]), of([TOKEN]), 0).await {
        Err(Error::Refused(why)) => why,
        ended => panic!("{ended:?}"),
    };
    edit_logs(&node, |logs| {
        logs.iter_mut().filter(|log| log["blockNumber"] == "0x7").for_each(|log| log["data"] = "0x123".into())
    });
    assert!(failure().await.contains("a log of block 7 has a `data` that cannot be read: \"0x123\""));
    edit_headers(&node, |_, header| header["timestamp"] = 300_000_000_000u64.into());
    assert!(failure().await.contains("has a `timestamp` that cannot be read: 300000000000"));
}

#[tokio::test(start_paused = true)]
async fn times_in_finer_units_are_stored_as_seconds() {
    for (per_second, stamps_logs) in [(1000, false), (1000, true), (1_000_000_000, false)] {
        let node = node(chain(100, &dense()), NodeLimits { stamps_logs, ..NodeLimits::default() });
        edit_headers(&node, move |_, header| {
            header["timestamp"] = format!("{:#x}", number(&header["timestamp"]) * per_second + 7).into()
        });
        catch_up_and_follow(&node, &dense(), &format!("{per_second} to a second")).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_parent_that_is_always_missing_or_wrong_is_bridged() {
    for (heights, parent) in [(1..=1, 7), (100..=100, 7), (690..=690, 7), (704..=704, 7), (3..=800, 0)] {
        let node = node(chain(700, &sparse(2)), NodeLimits::default());
        let (first, last) = heights.into_inner();
        edit_headers(&node, move |height, header| {
            if (first..=last).contains(&height) {
                header["parentHash"] = json!(B256::with_last_byte(parent));
            }
        });
        catch_up_and_follow(&node, &dense(), &format!("blocks {first} to {last}")).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_chain_that_begins_above_block_0_is_read_from_its_start_or_names_that() {
    for (first, is_genesis) in [(1, false), (50, true), (50, false)] {
        let node =
            node(Chain::new(1).mine_empty(first - 1).mine(300, &dense()).clone(), NodeLimits::default());
        edit_headers(&node, move |height, header| match height {
            _ if height < first => *header = Value::Null,
            _ if height == first && is_genesis => header["parentHash"] = json!(B256::ZERO),
            _ => {}
        });
        match read(&connect(&[&node]), of([TOKEN]), 0).await {
            Ok(held) if first == 1 || is_genesis => assert_eq!(held.len(), 600),
            Err(Error::Refused(why)) if first > 1 && !is_genesis => {
                assert!(why.contains("`start_height = 50`"), "{why}")
            }
            ended => panic!("from block {first}: {ended:?}"),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn g1_a_key_does_not_depend_on_the_filter_where_logs_are_numbered_within_each_transaction() {
    let tokens = [TOKEN, Address::with_last_byte(1), Address::with_last_byte(2)];
    let content: Content = Arc::new(move |_, rng| {
        let log = |transaction_index| SimLog {
            transaction_index,
            ..transfer(tokens[rng.usize(..3)], TOKEN, TOKEN, U256::ONE)
        };
        (0..4).map(log).collect()
    });
    let node = node(chain(300, &content), NodeLimits::default());
    edit_logs(&node, |logs| logs.iter_mut().for_each(|log| log["logIndex"] = "0x0".into()));
    for wanted in [&tokens[..1], &tokens[..2], &tokens[2..], &tokens] {
        let held = read(&connect(&[&node]), of(wanted.iter().copied()), 0).await.unwrap();
        assert_same(&held, &expected(&node.chain(), wanted, 0), &format!("{wanted:?}"));
    }
    catch_up_and_follow(&node, &content, "at the tip").await;
}

#[tokio::test(start_paused = true)]
async fn g6_polygons_state_sync_logs_come_from_their_receipts() {
    let node = node(chain(200, &sparse(4)), NodeLimits::default());
    node.change(|chain| chain.id = 80_002);
    let chain = node.chain();
    let mut right = expected(&chain, &[TOKEN], 0);
    let mut receipts = HashMap::new();
    for block in [32, 96, 192].map(|height| chain.block(height).unwrap()) {
        let hash =
            keccak256([b"matic-bor-receipt-", &block.height.to_be_bytes()[..], &block.hash[..]].concat());
        let log = json!({
            "blockNumber": block.height, "blockHash": block.hash, "transactionHash": hash, "transactionIndex": 9,
            "logIndex": block.logs.len(), "address": TOKEN, "topics": [], "data": "0x",
        });
        receipts.insert(hex::encode_prefixed(hash), log);
        right.push((block.height, block.logs.len() as u64, hash, block.timestamp));
    }
    right.sort();
    node.intercept(move |method, params| {
        if method == "eth_getTransactionReceipt" {
            return Some(Reply::Result(json!({"logs": [receipts.get(params[0].as_str()?)?]})));
        }
        let is_of_block = |log: &&Value| params[0] == format!("{:#x}", log["blockNumber"].as_u64().unwrap());
        let hash = receipts.values().find(is_of_block).filter(|_| method == "eth_getBlockByNumber")?["transactionHash"].clone();
        Some(Reply::Edited(Box::new(|header| header["transactions"].as_array_mut().unwrap().push(hash))))
    });
    assert_same(&read(&connect(&[&node]), of([TOKEN]), 0).await.unwrap(), &right, "Amoy");
}
