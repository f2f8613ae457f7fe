//! The index API, against the shapes that Secondlayer's clients read.

use super::{Station, extended, observer::forking_pushes, sales};
use counterfoil::primitives::hex;
use counterfoil_sim::stacks::{Account, Block, MARKET, clarity, contract, deployer, purchase};
use counterfoil_testkit::{Kind, Row, http, seeded};
use serde_json::{Value, json};
use std::collections::BTreeSet;

/// A client that keeps nothing but a cursor, and obeys each fork that it is told of once.
#[derive(Default)]
struct Follower {
    cursor: String,
    obeyed: BTreeSet<String>,
    rows: Vec<Row>,
}

impl Follower {
    async fn catch_up(&mut self, station: &Station) -> &[Row] {
        loop {
            let page = station.get(&format!("contract-calls?limit=2&cursor={}", self.cursor)).await;
            let is_new = |fork: &&Value| self.obeyed.insert(fork["id"].to_string());
            let forks = page["reorgs"].as_array().unwrap().iter().filter(is_new);
            if let Some(fork) = forks.map(|fork| fork["fork_point_height"].as_u64().unwrap()).min() {
                self.rows.retain(|row| row[0].parse::<u64>().unwrap() < fork);
                self.cursor = format!("{}:2147483647", fork - 1);
                continue;
            }
            let row = |row: &Value| {
                ["block_height", "tx_index", "tx_id"]
                    .map(|field| row[field].to_string().replace('"', ""))
                    .into()
            };
            self.rows.extend(page["contract_calls"].as_array().unwrap().iter().map(row));
            match page["next_cursor"].as_str() {
                Some(next) if next != self.cursor => self.cursor = next.into(),
                _ => return &self.rows,
            }
        }
    }
}

#[tokio::test]
async fn the_essays_request_and_health() {
    let mut rng = seeded();
    let txs = vec![purchase(&mut rng, 16), purchase(&mut rng, 17)];
    let first = Block::first(&mut rng, 8_637_064, txs);
    let chain = extended(&mut rng, &[first], &[0; 100]);
    let (station, _running) = Station::holding(&chain).await;
    let (sale, request) = (
        &chain[0].txs[1],
        format!("contract-calls?contract_id={}&function_name=purchase-asset&limit=200", contract(MARKET.0)),
    );

    let mut page = station.get(&format!("{request}&cursor=8637064%3A0")).await;
    let collection = sale.events[3].1["asset_identifier"].as_str().unwrap().trim_end_matches("::item");
    let raw_args = [clarity::principal(deployer(), collection.split('.').nth(1)), clarity::uint(17)]
        .map(hex::encode_prefixed);
    let tip = json!({"block_height": 8_637_164, "finalized_height": 8_637_109, "lag_seconds": page["tip"]["lag_seconds"].as_u64().unwrap()});
    let row = json!({
        "cursor": "8637064:1", "block_height": 8_637_064, "block_time": "2026-10-28T11:02:00.000Z", "tx_id": sale.id(), "tx_index": 1,
        "contract_id": contract(MARKET.0), "function_name": "purchase-asset", "sender": sale.events[0].1["sender"], "status": "success",
        "args": [collection, "17"], "args_hex": raw_args, "result": true, "result_hex": "0x0703",
    });
    assert_eq!(
        page,
        json!({"contract_calls": [row], "next_cursor": "8637064:1", "scanned_height": 8_637_164, "tip": tip, "reorgs": []})
    );

    page = station.get(&format!("{request}&cursor=8637064:1")).await;
    page["tip"]["lag_seconds"] = tip["lag_seconds"].clone();
    assert_eq!(
        page,
        json!({"contract_calls": [], "next_cursor": null, "scanned_height": 8_637_164, "tip": tip, "reorgs": []})
    );
    let health = json!({
        "ok": true, "checkpoint": "8637064:1", "last_delivered_height": 8_637_064,
        "scanned_height": 8_637_164, "tip_height": 8_637_164, "blocks_behind": 0,
    });
    station.project.health("market", health).await;
}

#[tokio::test]
async fn w1_w2_w3_a_client_with_only_a_cursor_ends_with_the_canonical_rows() {
    // What the new branch has from the fork on: a later row, no row at all, and a row in the old one's place.
    for replacement in [[0, 0, 1], [0, 0, 0], [2, 0, 0]] {
        let mut rng = seeded();
        let a = extended(&mut rng, &[], &[1, 0, 1, 2, 0]);
        let b = extended(&mut rng, &a[..3], &replacement);
        let ((station, _running), mut live) = (Station::holding(&a).await, Follower::default());
        assert_eq!(live.catch_up(&station).await, sales(&a));
        station.follow(&b[3..]).await;
        assert_eq!(live.catch_up(&station).await, sales(&b));
        assert_eq!(Follower::default().catch_up(&station).await, sales(&b), "a backfill across the old fork");
    }
}

#[tokio::test]
async fn a_client_with_only_a_cursor_follows_any_forks() {
    let (mut rng, station, mut follower) =
        (seeded(), Station::new(Kind::Sqlite, "").await, Follower::default());
    let ((pushes, chain), _running) = (forking_pushes(&mut rng, 90), station.project.spawn("run"));
    station.follow(&pushes[..1]).await;
    for blocks in pushes.chunks(rng.usize(1..8)) {
        station.push(blocks).await;
        follower.catch_up(&station).await;
    }
    station.settle_on(chain.last().unwrap()).await;
    assert_eq!(follower.catch_up(&station).await, sales(&chain));
}

#[test]
fn w6_every_filter_is_a_seek() {
    use counterfoil::{
        Query,
        stacks::{Filter, Kind, Selector},
    };
    let one = || BTreeSet::from(["SP1.shop".to_owned()]);
    let (call, transfer) = (Selector::of(Kind::ContractCall), Selector::of(Kind::FtTransfer));
    let selectors = [
        call.clone(),
        call.clone().contract("SP1.shop"),
        call.clone().function("buy"),
        call.clone().contract("SP1.shop").function("buy"),
        Selector { sender: one(), ..call },
        Selector { recipient: one(), ..transfer.clone() },
        Selector { asset_identifier: one(), ..transfer.clone() },
        transfer.contract("SP1.shop"),
    ];
    let mut terms = Vec::new();
    for selector in selectors {
        let plan = Filter::from(selector).plan().concat().concat();
        assert!(plan.len() == 1 && !terms.contains(&plan[0]), "each has one term, of its own");
        terms.extend(plan);
    }
}

#[tokio::test]
async fn each_route_filters_and_projects() {
    let mut rng = seeded();
    let mut chain = extended(&mut rng, &[], &[1, 2]);
    let (holder, asset) = (Account::numbered(7).address(), format!("{}::item", contract("cats")));
    let id = hex::encode_prefixed(clarity::uint(9));
    chain[1].txs[1].events.extend([
        ("stx_mint_event", json!({"recipient": holder, "amount": "1"})),
        ("stx_burn_event", json!({"sender": holder, "amount": "2"})),
        ("stx_lock_event", json!({"locked_address": holder, "locked_amount": "3", "unlock_height": "40", "contract_identifier": contract("pox")})),
        ("ft_mint_event", json!({"asset_identifier": asset, "recipient": holder, "amount": u128::MAX.to_string()})),
        ("ft_burn_event", json!({"asset_identifier": asset, "sender": holder, "amount": "5"})),
        ("nft_mint_event", json!({"asset_identifier": asset, "recipient": holder, "raw_value": id})),
        ("nft_burn_event", json!({"asset_identifier": asset, "sender": holder, "raw_value": id})),
    ]);
    let ((station, _running), sale, cats) =
        (Station::holding(&chain).await, &chain[1].txs[1], contract("cats"));
    let expected = [
        ("stx_mint", json!({"contract_id": null, "recipient": holder, "amount": "1"})),
        ("stx_burn", json!({"contract_id": null, "sender": holder, "amount": "2"})),
        (
            "stx_lock",
            json!({"contract_id": null, "sender": holder, "amount": "3", "payload": {"unlock_height": "40"}}),
        ),
        (
            "ft_mint",
            json!({"contract_id": cats, "asset_identifier": asset, "recipient": holder, "amount": u128::MAX.to_string()}),
        ),
        ("ft_burn", json!({"contract_id": cats, "asset_identifier": asset, "sender": holder, "amount": "5"})),
        (
            "nft_mint",
            json!({"contract_id": cats, "asset_identifier": asset, "recipient": holder, "value": id}),
        ),
        ("nft_burn", json!({"contract_id": cats, "asset_identifier": asset, "sender": holder, "value": id})),
    ];
    for ((kind, mut row), index) in expected.into_iter().zip(10..) {
        let shared = json!({
            "cursor": format!("2:{index}"), "block_height": 2, "block_time": "2025-06-15T15:06:50.000Z",
            "tx_id": sale.id(), "tx_index": 1, "event_index": index, "event_type": kind,
        });
        row.as_object_mut().unwrap().extend(shared.as_object().unwrap().clone());
        assert_eq!(station.get(&format!("events?event_type={kind}")).await["events"], json!([row]));
    }

    let [buyer, seller] = ["sender", "recipient"].map(|party| sale.events[0].1[party].as_str().unwrap());
    for (route, cursors) in [
        (format!("contract-calls?sender={buyer}"), "2:1"),
        (format!("contract-calls?contract_id={cats},%20{}&to_height=1", contract(MARKET.0)), "1:0"),
        ("contract-calls?function_name=other".into(), ""),
        (format!("ft-transfers?sender={buyer}&recipient={seller}"), "2:5"),
        (format!("nft-transfers?recipient={buyer}"), "2:8"),
        (format!("events?types=stx_transfer&sender={buyer}"), "2:7"),
        (
            format!("events?event_type=print&contract_id={}&from_cursor=1:4&limit=1", contract(MARKET.0)),
            "2:4",
        ),
        ("transactions?type=contract_call&from_height=2".into(), "2:0 2:1"),
        ("transactions?type=coinbase".into(), ""),
        ("blocks?cursor=1:7".into(), "2:0"),
        ("canonical?from_height=0".into(), "1:0 2:0"),
    ] {
        let page = station.get(&route).await;
        let rows = page
            .as_object()
            .unwrap()
            .iter()
            .find_map(|(key, rows)| rows.as_array().filter(|_| key != "reorgs"))
            .unwrap();
        assert_eq!(
            Vec::from_iter(rows.iter().map(|row| row["cursor"].as_str().unwrap())).join(" "),
            cursors,
            "{route}"
        );
    }

    let print =
        station.get("events?event_type=print&cursor=2:4&fields=payload&tx_context=true").await["events"][0]
            .take();
    assert_eq!(
        print["payload"]["value"],
        json!({"action": "buy", "item-id": "1", "price": sale.events[0].1["amount"]})
    );
    assert_eq!(
        [&print["tx_sender"], &print["tx_function_name"], &print["tx_id"]],
        [&json!(buyer), &json!(MARKET.1), &json!(null)]
    );
    let canonical = json!({
        "cursor": "2:0", "block_height": 2, "block_hash": !chain[1].id, "parent_hash": !chain[0].id,
        "burn_block_height": 900_000, "burn_block_hash": chain[1].body()["burn_block_hash"],
    });
    assert_eq!(station.get("canonical?from_height=2").await["canonical"], json!([canonical]));
    assert_eq!(station.get(&format!("blocks/{}", !chain[1].id)).await["block"]["block_height"], 2);
}

#[tokio::test]
async fn w9_w10_no_page_is_immutable_and_bad_input_gets_a_4xx_with_its_cause() {
    let (station, _running) = Station::holding(&extended(&mut seeded(), &[], &[1])).await;
    let response = http().get(station.project.url("/v1/index/contract-calls")).send().await.unwrap();
    assert_eq!(response.headers()["cache-control"], "no-store");
    assert_eq!(station.get("contract-calls?cursor=0:4294967296").await["next_cursor"], "1:0");
    for (route, status, named) in [
        ("events?event_type=constructor", 400, "constructor"),
        ("events", 400, "event_type"),
        ("events?event_type=print&sender=SP1", 400, "sender"),
        ("contract-calls?cursor=1", 400, "cursor"),
        ("contract-calls?cursor=1:0&from_height=1", 400, "from_height"),
        ("contract-calls?contract_id=", 400, "empty"),
        ("contract-calls?trait=sip-010", 400, "not served"),
        ("ft-transfers?fields=colour", 400, "colour"),
        ("transactions?type=gift", 400, "type"),
        ("transactions/0x12", 400, "64 hex digits"),
        ("blocks/7", 404, "no such block"),
        ("mempool", 404, "does not serve"),
        ("pox/cycles", 404, "does not serve"),
        ("sbtc/deposits", 404, "does not serve"),
    ] {
        let (got, answer) = station.ask(route).await;
        let code = if status == 400 { "VALIDATION_ERROR" } else { "NOT_FOUND" };
        assert!(
            got == status && answer["code"] == code && answer["error"].as_str().unwrap().contains(named),
            "{route}: {got} {answer}"
        );
    }
}
