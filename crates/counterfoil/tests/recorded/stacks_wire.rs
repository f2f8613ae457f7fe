//! The Stacks decoders against the node's own, and against `@stacks/transactions`.

use crate::{data, lines};
use counterfoil::{
    primitives::hex,
    stacks::{
        StacksTable, Value,
        wire::{
            c32,
            transaction::{Payload, PostCondition, Spender, Transaction},
        },
    },
};
use counterfoil_testkit::{repository, tool};
use serde_json::{Value as Json, json};

/// What the library reads in each line of `file`.
fn library(kind: &str, file: &str) -> Vec<Json> {
    let script = tool("stacks").join(format!("{kind}.js"));
    std::fs::copy(repository().join("peers/stacks/decode.js"), &script).unwrap();
    let output = std::process::Command::new("node").arg(script).arg(kind).arg(data(file)).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect()
}

fn as_library_has_it(value: &Value) -> Json {
    let (kind, value) = match value {
        Value::Bool(value) => return json!({"type": value.to_string()}),
        Value::None => return json!({"type": "none"}),
        Value::Int(number) => ("int", json!(number.to_string())),
        Value::Uint(number) => ("uint", json!(number.to_string())),
        Value::Buffer(bytes) => ("buffer", json!(hex::encode(bytes))),
        Value::Principal(id) => (if id.contains('.') { "contract" } else { "address" }, json!(id)),
        Value::Ok(inner) => ("ok", as_library_has_it(inner)),
        Value::Err(inner) => ("err", as_library_has_it(inner)),
        Value::Some(inner) => ("some", as_library_has_it(inner)),
        Value::List(items) => ("list", items.iter().map(as_library_has_it).collect()),
        Value::Tuple(fields) => {
            ("tuple", fields.iter().map(|(name, value)| (name.clone(), as_library_has_it(value))).collect())
        }
        Value::Ascii(text) => ("ascii", json!(String::from_utf8_lossy(text))),
        Value::Utf8(text) => ("utf8", json!(String::from_utf8_lossy(text))),
    };
    json!({"type": kind, "value": value})
}

#[test]
fn real_arguments_decode_as_the_library_has_them() {
    let file = "stacks/gpl/vectors/contract-call-args.hex.gz";
    let (lines, expected) = (lines(file), library("args", file));
    assert_eq!([lines.len(), expected.len()], [4958; 2]);
    for (line, expected) in lines.iter().zip(expected) {
        let bytes = hex::decode(line).unwrap();
        assert_eq!(
            Json::from_iter(
                Value::decode_each(&bytes[4..]).unwrap().iter().map(|(value, _)| as_library_has_it(value))
            ),
            expected
        );
    }
}

#[test]
fn real_post_conditions_decode_as_the_library_has_them() {
    let file = "stacks/gpl/vectors/post-conditions.hex.gz";
    let (lines, expected) = (lines(file), library("post-conditions", file));
    assert_eq!([lines.len(), expected.len()], [6004; 2]);
    let as_library_has = |condition: PostCondition| {
        let name = condition
            .code_name()
            .unwrap()
            .trim_start_matches("sent_")
            .replace('_', "-")
            .replace("ge", "gte")
            .replace("le", "lte");
        let mut fields = json!({
            "type": format!("{}-postcondition", condition.kind), "address": condition.principal, "condition": name, "asset": condition.asset_identifier,
            "assetId": condition.asset_value.as_ref().map(as_library_has_it), "amount": condition.amount.map(|amount| amount.to_string()),
        });
        fields.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        fields
    };
    for (line, expected) in lines.iter().zip(expected) {
        let conditions = PostCondition::decode_list(&hex::decode(line).unwrap()[1..]).unwrap();
        assert_eq!(Json::from_iter(conditions.into_iter().map(as_library_has)), expected);
    }
}

/// An enum as the node writes it: its variant's name, and what that holds.
fn variant(json: &Json) -> (&str, &Json) {
    json.as_object()
        .and_then(|fields| fields.iter().next())
        .map_or_else(|| (json.as_str().unwrap(), json), |(name, inner)| (name, inner))
}

fn bytes(json: &Json) -> Vec<u8> {
    json.as_str()
        .map_or_else(|| serde_json::from_value(json.clone()).unwrap(), |text| hex::decode(text).unwrap())
}

fn address(json: &Json) -> String {
    let (version, hash) =
        if json.is_array() { (&json[0], &json[1]) } else { (&json["version"], &json["bytes"]) };
    c32::address(version.as_u64().unwrap() as u8, &bytes(hash).try_into().unwrap()).unwrap()
}

fn contract(issuer: &Json, name: &Json) -> String {
    format!("{}.{}", address(issuer), name.as_str().unwrap())
}

fn principal(json: &Json) -> String {
    match variant(json) {
        ("Origin", _) => "origin".into(),
        ("Standard", account) => address(account),
        (_, pair) if pair.is_array() => contract(&pair[0], &pair[1]),
        (_, id) => contract(&id["issuer"], &id["name"]),
    }
}

/// Reads JSON with each `UInt` as a string, since it may be too wide for a number.
fn exactly(json: &str) -> Json {
    let quoted = |piece: &str| {
        let (digits, rest) = piece.split_at(piece.find('}').unwrap());
        format!("\"UInt\":\"{digits}\"{rest}")
    };
    let mut pieces = json.split("\"UInt\":");
    serde_json::from_str(&(pieces.next().unwrap().to_owned() + &String::from_iter(pieces.map(quoted))))
        .unwrap()
}

fn node_value(json: &Json) -> Value {
    let (name, inner) = variant(json);
    let data = &inner["data"];
    match name {
        "Int" => Value::Int(inner.to_string().parse().unwrap()),
        "UInt" => Value::Uint(inner.as_str().unwrap().parse().unwrap()),
        "Bool" => Value::Bool(inner == true),
        "Principal" => Value::Principal(principal(inner)),
        "Optional" if data.is_null() => Value::None,
        "Optional" => Value::Some(node_value(data).into()),
        "Response" if inner["committed"] == true => Value::Ok(node_value(data).into()),
        "Response" => Value::Err(node_value(data).into()),
        "Tuple" => Value::Tuple(
            inner["data_map"]
                .as_object()
                .unwrap()
                .iter()
                .map(|(name, value)| (name.clone(), node_value(value)))
                .collect(),
        ),
        "Sequence" | "String" => node_value(inner),
        "Buffer" => Value::Buffer(bytes(data)),
        "ASCII" => Value::Ascii(bytes(data)),
        "UTF8" => Value::Utf8(data.as_array().unwrap().iter().flat_map(bytes).collect()),
        "List" => Value::List(data.as_array().unwrap().iter().map(node_value).collect()),
        _ => panic!("{json}"),
    }
}

fn node_post_condition(json: &Json) -> PostCondition {
    let (name, parts) = variant(json);
    let (kind, code) = match name {
        "STX" => ("stx", &parts[1]),
        "Fungible" => ("ft", &parts[2]),
        _ => ("nft", &parts[3]),
    };
    let codes = [
        ("SentEq", 1),
        ("SentGt", 2),
        ("SentGe", 3),
        ("SentLt", 4),
        ("SentLe", 5),
        ("Sent", 16),
        ("NotSent", 17),
    ];
    let asset = &parts[1];
    PostCondition {
        kind,
        principal: principal(&parts[0]),
        asset_identifier: asset["asset_name"]
            .as_str()
            .map(|name| format!("{}::{name}", contract(&asset["contract_address"], &asset["contract_name"]))),
        asset_value: (kind == "nft").then(|| node_value(&parts[2])),
        code: codes.iter().find(|(name, _)| code == name).unwrap().1,
        amount: parts.as_array().unwrap().last().unwrap().as_u64(),
    }
}

#[test]
fn mainnet_transactions_decode_as_the_node_has_them() {
    let blocks = lines("stacks/vectors/mainnet-nakamoto-block-replay.jsonl.gz");
    let replayed =
        blocks.iter().flat_map(|line| exactly(line)["body"]["transactions"].as_array().unwrap().clone());
    let replayed = Vec::from_iter(replayed);
    assert_eq!(replayed.len(), 80);
    for replay in &replayed {
        let (raw, node) = (bytes(&replay["hex"]), &replay["data"]);
        let (tx, signer) = (Transaction::decode(&raw).unwrap(), &node["auth"]["Standard"]["Singlesig"]);
        let [nonce, fee] = ["nonce", "tx_fee"].map(|field| signer[field].as_u64().unwrap());
        assert_eq!(
            (tx.origin, tx.sponsor),
            (Spender { address: address(&json!([22, signer["signer"]])), nonce, fee }, None)
        );
        assert_eq!(
            ["OnChainOnly", "OffChainOnly", "Any"][usize::from(tx.anchor_mode) - 1],
            node["anchor_mode"]
        );
        assert_eq!(["Allow", "Deny"][usize::from(tx.post_condition_mode) - 1], node["post_condition_mode"]);
        assert_eq!(
            tx.post_conditions,
            Vec::from_iter(node["post_conditions"].as_array().unwrap().iter().map(node_post_condition))
        );
        assert_eq!(Value::decode(&bytes(&replay["result_hex"])), Ok(node_value(&replay["result"])));
        match (tx.payload, variant(&node["payload"])) {
            (Payload::ContractCall { contract_id, function_name, args }, ("ContractCall", call)) => {
                assert_eq!(
                    (contract_id, Some(function_name)),
                    (contract(&call["address"], &call["contract_name"]), call["function_name"].as_str())
                );
                let args =
                    Vec::from_iter(Value::decode_each(args).unwrap().into_iter().map(|(value, _)| value));
                assert_eq!(
                    args,
                    Vec::from_iter(call["function_args"].as_array().unwrap().iter().map(node_value))
                );
            }
            (Payload::TokenTransfer { recipient, amount, memo }, ("TokenTransfer", parts)) => {
                assert_eq!(
                    (recipient, Some(amount), memo.to_vec()),
                    (principal(&parts[0]), parts[1].as_u64(), bytes(&parts[2]))
                );
            }
            (Payload::SmartContract { name, source, clarity_version }, ("SmartContract", parts)) => {
                let version = clarity_version.map(|version| format!("Clarity{version}"));
                assert_eq!(json!([{"name": name, "code_body": source}, version]), *parts);
            }
            (Payload::TenureChange { cause }, ("TenureChange", change)) => {
                assert_eq!(["BlockFound", "Extended"][usize::from(cause)], change["cause"])
            }
            (Payload::Coinbase { alt_recipient, .. }, ("Coinbase", parts)) => {
                assert_eq!(alt_recipient, (!parts[1].is_null()).then(|| principal(&parts[1])))
            }
            (ours, theirs) => panic!("{ours:?} is not {theirs:?}"),
        }
    }
}

#[test]
fn each_function_of_real_interfaces_gets_a_column_for_each_argument() {
    let interfaces = lines("stacks/vectors/contract-interfaces.jsonl.gz");
    assert_eq!(interfaces.len(), 12);
    for line in interfaces {
        let interface = serde_json::from_str::<Json>(&line).unwrap()["body"].take();
        for function in interface["functions"].as_array().unwrap() {
            let table = StacksTable::calls("calls", function["name"].as_str()).unwrap();
            let (before, after) = (table.schema(), table.interface(&interface.to_string()).unwrap().schema());
            assert_eq!(
                after.columns.len() - before.columns.len(),
                function["args"].as_array().unwrap().len()
            );
        }
    }
}
