//! The marketplace's example, and growth on Stacks.

use super::{Station, extended};
use crate::examples::example;
use counterfoil_sim::{
    Rng,
    stacks::{Account, Block, MARKET, Tx, clarity, contract, deployer},
};
use counterfoil_testkit::{Kind, Store, free_port, seeded};
use std::{collections::BTreeMap, time::Duration};

/// A block's child, and the collection and the price of each of its sales.
fn trading(rng: &mut Rng, parent: &Block) -> (Block, Vec<(&'static str, u128)>) {
    let (mut txs, mut sales) = (Vec::new(), Vec::new());
    for _ in 0..3 {
        let (action, collection, price) =
            (["buy", "list"][rng.usize(..2)], ["cats", "dogs", "owls"][rng.usize(..3)], rng.u128(..1 << 100));
        let fields = [
            ("action", clarity::ascii(action)),
            ("collection", clarity::principal(deployer(), Some(collection))),
            ("item-id", clarity::uint(7)),
            ("price", clarity::uint(price)),
        ];
        txs.push(
            Tx::call(rng, Account::numbered(1), MARKET.0, MARKET.1, &[])
                .printing(MARKET.0, &clarity::tuple(&fields)),
        );
        sales.extend((action == "buy").then_some((collection, price)));
    }
    (parent.child(rng, txs), sales)
}

async fn a_marketplaces_volume_by_collection(kind: Kind) {
    let (store, observer_port, mut rng) = (Store::start(kind).await, free_port(), seeded());
    let variables =
        [("OBSERVER", &format!("127.0.0.1:{observer_port}")[..]), ("MARKETPLACE", &contract(MARKET.0))];
    let station = Station { project: example("marketplace.toml", &store, &variables), store, observer_port };
    let (mut chain, mut running) =
        (vec![(Block::first(&mut rng, 100, Vec::new()), Vec::new())], station.project.spawn("run"));
    station.push(&[chain[0].0.clone()]).await;
    for round in 0..8 {
        chain.truncate(chain.len() - rng.usize(..5).min(chain.len() - 1));
        for _ in 0..6 {
            chain.push(trading(&mut rng, &chain[chain.len() - 1].0));
            station.push(&[chain[chain.len() - 1].0.clone()]).await;
        }
        tokio::time::sleep(Duration::from_millis(
            rng.u64(..if kind == Kind::ClickHouse { 1500 } else { 300 }),
        ))
        .await;
        if round % 2 == 0 {
            drop(running);
            running = station.project.spawn("run");
        }
    }
    let mut volume = BTreeMap::<_, u128>::new();
    chain
        .iter()
        .flat_map(|(_, sales)| sales)
        .for_each(|(collection, price)| *volume.entry(contract(collection)).or_default() += price);
    station
        .store
        .converge(
            "volume",
            "collection total",
            volume.into_iter().map(|(collection, total)| vec![collection, total.to_string()]).collect(),
        )
        .await;
}
on_sinks!(a_marketplaces_volume_by_collection: sql);

#[tokio::test]
async fn a_stacks_table_gains_a_contract_and_its_columns_can_be_renamed() {
    let more = format!(
        "[pipelines.market.tables.items]\nevent = \"nft_transfer\"\nrename = {{ recipient = \"owner\" }}\ncontract = [\"{}\"]\n",
        contract("cats")
    );
    let (station, chain) = (Station::new(Kind::Sqlite, &more).await, extended(&mut seeded(), &[], &[3; 20]));
    let running = station.project.spawn("run");
    station.follow(&chain).await;
    running.stop().await;
    station.project.edit(
        &format!("{}\"]", contract("cats")),
        &format!("{}\", \"{}\"]", contract("cats"), contract("dogs")),
    );
    station.project.succeed("run --once").await;
    let transfers = chain.iter().flat_map(|block| &block.txs).map(|tx| &tx.events[3].1);
    let wanted = transfers.filter(|event| !event["asset_identifier"].as_str().unwrap().contains("owls"));
    let rows = wanted
        .map(|event| ["asset_identifier", "recipient"].map(|key| event[key].as_str().unwrap().into()).into());
    station.store.converge("items", "asset_identifier owner", rows.collect()).await;
}
