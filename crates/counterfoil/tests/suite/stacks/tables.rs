//! Stacks tables in each sink, and typed values for handlers.

use super::{Station, converge, extended};
use counterfoil::{
    Cursor, Step, Stream, StreamOptions,
    index::feed::Upstream,
    stacks::{self, Activity, Filter, Selector, StacksChain, Value},
};
use counterfoil_sim::stacks::{Account, MARKET, Tx, clarity, contract};
use counterfoil_testkit::{Kind, seeded};
use serde_json::json;

const TABLES: &str = r#"
abi = "market.json"
[pipelines.market.tables.attempts]
contract = "MARKET"
include_failed = true
columns.first = { path = "args.1", type = "uint" }
[pipelines.market.tables.buys]
contract = "MARKET"
event = "print"
where = { "value.action" = "buy", "value.item-id" = [1, "u2"] }
columns.price = { path = "value.price", type = "uint" }
columns.note = { path = "value.note", type = "string" }
[pipelines.market.tables.payments]
event = "ft_transfer"
[pipelines.market.tables.items]
event = "nft_transfer"
[pipelines.market.tables.fees]
event = "stx_transfer"
"#;

async fn calls_and_events_fill_their_tables_through_a_fork(kind: Kind) {
    let mut rng = seeded();
    let station = Station::new(kind, &TABLES.replace("MARKET", &contract(MARKET.0))).await;
    let args =
        json!([{"name": "collection", "type": "trait_reference"}, {"name": "item-id", "type": "uint128"}]);
    station.project.write(
        "market.json",
        json!({"functions": [{"name": MARKET.1, "access": "public", "args": args}]}).to_string(),
    );
    station.project.edit("kind = \"stacks\"", "kind = \"stacks\"\nfinality_depth = 3");

    let mut chain = extended(&mut rng, &[], &[3]);
    let odd = clarity::tuple(&[
        ("action", clarity::ascii("buy")),
        ("item-id", clarity::uint(1)),
        ("note", clarity::ascii(b"it's\0")),
    ]);
    chain[0].txs[2] = chain[0].txs[2].clone().printing(MARKET.0, &odd);
    let failed =
        Tx::call(&mut rng, Account::numbered(5), MARKET.0, MARKET.1, &[vec![9], clarity::uint(u128::MAX)]);
    chain[0].txs.push(Tx {
        status: "abort_by_response",
        result: [vec![8], clarity::uint(3)].concat(),
        ..failed
    });
    let (orphans, mut chain) = (extended(&mut rng, &chain, &[2, 2]), extended(&mut rng, &chain, &[0; 4]));
    let running = station.project.spawn("run");
    station.follow(&orphans).await;
    if kind != Kind::Parquet {
        station.project.health("market", json!({"last_delivered_height": 3})).await;
    }
    station.follow(&chain[1..]).await;
    station
        .project
        .health(
            "market",
            json!({"scanned_height": if kind == Kind::Parquet { 2 } else { 5 }, "last_delivered_height": 1}),
        )
        .await;
    running.stop().await;
    assert!(
        station
            .project
            .succeed("verify market")
            .await
            .stdout
            .contains("22 events compared, and none differs")
    );
    chain[0].txs.pop();
    converge(&station.store, &chain).await;

    let field = |tx: usize, event: usize, name: &str| {
        chain[0].txs[tx].events[event].1[name].as_str().unwrap().to_owned()
    };
    let select = async |table: &str, columns: &str| {
        Vec::from_iter(station.store.select(table, columns).await.iter().map(|row| row.join(" ")))
    };
    let sale = |tx: usize| {
        format!(
            "{tx} {tx} {} {}",
            field(tx, 3, "asset_identifier").trim_end_matches("::item"),
            field(tx, 0, "sender")
        )
    };
    assert_eq!(select("sales", "tx_index item_id collection sender").await, [0, 1, 2].map(sale));
    assert_eq!(
        select("attempts", "tx_index status first").await[3],
        format!("3 abort_by_response {}", u128::MAX)
    );
    let buys = [
        format!("9 {} NULL", field(1, 0, "amount")),
        format!("14 {} NULL", field(2, 0, "amount")),
        "15 NULL it's\\x00".into(),
    ];
    assert_eq!(select("buys", "event_index price note").await, buys);
    let payments = (0..3).flat_map(|tx| {
        [0, 1].map(|event| {
            format!("{} {} {}", tx * 5 + event, field(tx, event, "recipient"), field(tx, event, "amount"))
        })
    });
    assert_eq!(select("payments", "event_index recipient amount").await, Vec::from_iter(payments));
    assert_eq!(
        select("items", "tx_index value").await,
        [0, 1, 2].map(|tx| format!("{tx} {}", field(tx, 3, "raw_value")))
    );
    assert_eq!(
        select("fees", "tx_index amount memo").await,
        [0, 1, 2].map(|tx| format!("{tx} {} NULL", field(tx, 2, "amount")))
    );
}
on_sinks!(calls_and_events_fill_their_tables_through_a_fork: all);

#[tokio::test]
async fn a_mistake_in_a_table_shows_its_line_and_its_cure() {
    let market = contract(MARKET.0);
    let mistyped = format!("contract = \"{}\"", market.replacen("SP", "SP1", 1));
    for (lines, phrase) in [
        ("event = \"transfer\"", "ft_transfer"),
        (&mistyped, "address"),
        ("event = \"print\"\nwhere.\"args.0\" = 1", "Begin it with one of value"),
        ("function = \"buy\"\nwhere.\"args.price\" = 1", "`abi`"),
        ("event = \"print\"\ncolumns.n = { path = \"value.n\", type = \"float\" }", "uint"),
        ("function = \"buy\"\nabi = \"missing.json\"", "missing.json"),
    ] {
        let station =
            Station::new(Kind::Sqlite, &format!("[pipelines.market.tables.other]\n{lines}\n")).await;
        station.project.run("run").await.expect(2, &[lines.lines().last().unwrap(), phrase]);
    }
}

#[tokio::test]
async fn a_program_gets_typed_values_that_tell_ok_from_err() {
    let mut chain = extended(&mut seeded(), &[], &[2]);
    chain[0].txs[1].result = vec![8, 3];
    let (station, _running) = Station::holding(&chain).await;
    let filter = Filter(
        [stacks::Kind::ContractCall, stacks::Kind::Print]
            .map(|kind| Selector::of(kind).contract(&contract(MARKET.0)))
            .into(),
    );
    let source = Upstream::new(&station.project.url("/chains/stacks")).unwrap().activity(filter);
    let mut stream = Stream::new(source, Cursor::starting_at(1), StreamOptions::default());
    let Some(Step::Page(page)) = stream.next().await.unwrap() else { panic!("no page") };
    let [Activity::Call(first), Activity::Call(second), _, Activity::Event(print)] = &page.batch.events[..]
    else {
        panic!("{:?}", page.batch.events)
    };
    assert_eq!(
        [&first.result, &second.result],
        [&Some(Value::Ok(Value::Bool(true).into())), &Some(Value::Err(Value::Bool(true).into()))]
    );
    assert_eq!(second.args[1], Value::Uint(1));
    assert_eq!(print.value.as_ref().unwrap().get("action"), Some(&Value::Ascii("buy".into())));
}
