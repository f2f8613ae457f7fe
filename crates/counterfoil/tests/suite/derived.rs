//! Sums, latest rows, indexes, `where` and `rename`.

use crate::providers::range;
use crate::{
    exchange::text,
    scene::{Scene, busy_chain},
};
use counterfoil::primitives::{Address, B256, U256, keccak256};
use counterfoil::sol_types::SolValue;
use counterfoil_sim::{Chain, NodeLimits, Reply, SimLog, TOKEN, TRANSFER_SIGNATURE, transfer};
use counterfoil_testkit::{Kind, Row, balances, eventually, seeded};
use serde_json::json;
use std::collections::BTreeMap;

pub const BALANCES: &str = "[pipelines.token.sums.balances]\nkeys = [\"account\"]\nterms = [\n\
    { table = \"transfers\", by = [\"to\"], add = \"value\" },\n{ table = \"transfers\", by = [\"from\"], subtract = \"value\" }]\n";

pub fn account(letter: char) -> Address {
    Address::repeat_byte(letter as u8)
}

pub fn pay(from: char, to: char, value: u64) -> SimLog {
    transfer(TOKEN, account(from), account(to), U256::from(value))
}

fn totals(totals: &[(char, &str)]) -> Vec<Row> {
    totals.iter().map(|(letter, total)| vec![text(account(*letter)), total.to_string()]).collect()
}

async fn report_29_balances_are_the_same_at_any_batch_size_and_after_a_fork(kind: Kind) {
    let payments =
        [pay('Z', 'A', 1000), pay('B', 'C', 5), pay('A', 'A', 7), pay('D', 'E', 0), pay('Y', 'A', 3000)];
    let mut scene = Scene::new(kind, Chain::new(1)).await;
    scene.project.append(BALANCES);
    for batch in [1, 2, 1000] {
        let sink = scene.store.sink();
        scene.store.clear().await;
        scene.project.edit(&sink, &scene.store.sink());
        scene.node.set_chain(Chain::new(1));
        for payments in payments.chunks(batch) {
            payments
                .iter()
                .for_each(|payment| scene.node.change(|chain| _ = chain.mine_logs(vec![payment.clone()])));
            scene.catch_up().await;
        }
        let rest = [('B', "-5"), ('C', "5"), ('D', "0"), ('E', "0"), ('Z', "-1000")];
        scene
            .store
            .converge(
                "balances",
                "account total",
                totals(&[&rest[..], &[('A', "4000"), ('Y', "-3000")]].concat()),
            )
            .await;
        scene.node.change(|chain| _ = chain.orphan(1).mine_empty(2));
        scene.catch_up().await;
        scene
            .store
            .converge("balances", "account total", totals(&[&rest[..], &[('A', "1000")]].concat()))
            .await;
    }
}
on_sinks!(report_29_balances_are_the_same_at_any_batch_size_and_after_a_fork: sql);

async fn totals_past_256_bits_are_exact_or_null_and_never_wrap(kind: Kind) {
    let most = |from, to| transfer(TOKEN, account(from), account(to), U256::MAX);
    let logs = vec![most('A', 'B'), most('A', 'B'), most('C', 'D'), most('D', 'C'), pay('C', 'D', 3)];
    let scene = Scene::new(kind, Chain::new(1).mine_logs(logs).clone()).await;
    scene.project.append(BALANCES);
    scene.catch_up().await;
    // python3 -c 'print(2 * (2**256 - 1))'
    let twice = "231584178474632390847141970017375815706539969331281128078915168015826259279870";
    let [minus, plus] = if kind == Kind::ClickHouse {
        ["NULL".into(), "NULL".into()]
    } else {
        [format!("-{twice}"), twice.to_owned()]
    };
    scene
        .store
        .converge(
            "balances",
            "account total",
            totals(&[('A', &minus), ('B', &plus), ('C', "-3"), ('D', "3")]),
        )
        .await;
}
on_sinks!(totals_past_256_bits_are_exact_or_null_and_never_wrap: sql);

async fn every_kind_of_key_and_term_is_right_after_forks_and_a_rewind_to_any_depth(kind: Kind) {
    let (scene, mut rng) = (Scene::new(kind, busy_chain(900)).await, seeded());
    let someone = scene.expected()[0][7].clone();
    scene.project.append(&format!(
        "{BALANCES}[pipelines.token.sums.hourly]\nkeys = [\"hour(block_timestamp)\", \"to\"]\nterms = [{{ table = \"transfers\", add = 1 }}]\n\
         [pipelines.token.sums.overall]\nkeys = []\n\
         terms = [{{ table = \"transfers\", subtract = 2, where = {{ to = \"{}\", log_index = [0, 2] }} }}]\n\
         [pipelines.token.latest.last_sent]\ntable = \"transfers\"\nkeys = [\"from\"]\n\
         [pipelines.token.latest.closing]\ntable = \"transfers\"\nkeys = [\"to\", \"hour(block_timestamp)\"]\n",
        someone.to_uppercase()
    ));
    let holds = async |height: u64| {
        let mut rows = scene.expected();
        rows.retain(|row| row[0].parse::<u64>().unwrap() <= height);
        let hour = |row: &Row| (row[2].parse::<u64>().unwrap() / 3600 * 3600).to_string();
        let mut hourly = BTreeMap::<_, u32>::new();
        rows.iter().for_each(|row| *hourly.entry((hour(row), row[7].clone())).or_default() += 1);
        scene
            .store
            .converge(
                "hourly",
                "hour to total",
                hourly.into_iter().map(|((hour, to), count)| vec![hour, to, count.to_string()]).collect(),
            )
            .await;
        let count = rows.iter().filter(|row| row[7] == someone && row[1] != "1").count() as i64;
        scene
            .store
            .converge("overall", "total", Vec::from_iter((count > 0).then(|| vec![(-2 * count).to_string()])))
            .await;
        scene.store.converge("balances", "account total", balances(&rows)).await;
        let last_sent = BTreeMap::from_iter(
            rows.iter()
                .map(|row| (&row[6], vec![row[0].clone(), row[1].clone(), row[6].clone(), row[8].clone()])),
        );
        scene
            .store
            .converge("last_sent", "block_number log_index from value", last_sent.into_values().collect())
            .await;
        let closing = BTreeMap::from_iter(
            rows.iter().map(|row| ((hour(row), &row[7]), vec![hour(row), row[7].clone(), row[8].clone()])),
        );
        scene.store.converge("closing", "hour to value", closing.into_values().collect()).await;
    };
    for _ in 0..2 {
        scene.fork(rng.u64(1..30), 30);
        scene.catch_up().await;
        holds(u64::MAX).await;
    }
    for height in [rng.u64(400..800), rng.u64(5..50), 0] {
        scene.project.succeed(&format!("rewind token --to {height} --yes")).await;
        holds(height).await;
    }
    scene.catch_up().await;
    holds(u64::MAX).await;
    scene.project.succeed("reset token --yes").await;
    assert!(scene.store.try_query("SELECT 1 FROM closing").await.is_err());
}
on_sinks!(every_kind_of_key_and_term_is_right_after_forks_and_a_rewind_to_any_depth: sql);

async fn a_long_or_hostile_text_as_a_key_stops_nothing(kind: Kind) {
    let (mut rng, hostile) = (seeded(), r"'); DROP TABLE names; -- \' {p1:String} ?");
    let long: String = std::iter::repeat_with(|| rng.alphanumeric()).take(20_000).collect();
    let named = |name: &str, n: u8| {
        SimLog::new(
            TOKEN,
            vec![keccak256("Named(string,uint256)")],
            (name, U256::from(n)).abi_encode_params(),
        )
    };
    let scene = Scene::new(
        kind,
        Chain::new(1).mine_logs(vec![named(&long, 1), named(hostile, 2), named("", 3)]).clone(),
    )
    .await;
    scene.project.edit(TRANSFER_SIGNATURE, "Named(string name, uint256 n)");
    scene.project.append(&format!(
        "indexes = [[\"name\", \"n\"]]\n[pipelines.token.latest.names]\ntable = \"transfers\"\nkeys = [\"name\"]\n\
         [pipelines.token.sums.counts]\nkeys = [\"name\"]\n\
         terms = [{{ table = \"transfers\", add = \"n\" }}, {{ table = \"transfers\", add = 100, where = {{ name = {} }} }}]\n",
        json!(hostile)
    ));
    let rows = |numbers: [u32; 3]| {
        [&long, hostile, ""]
            .iter()
            .zip(numbers)
            .map(|(name, n)| vec![name.to_string(), n.to_string()])
            .collect()
    };
    let _running = scene.project.spawn("run");
    scene.project.health("token", json!({"events": 3})).await;
    scene.node.change(|chain| _ = chain.mine_logs(vec![named(&long, 10)]));
    scene.store.converge("names", "name n", rows([10, 2, 3])).await;
    scene.store.converge("counts", "name total", rows([11, 102, 3])).await;
    scene.node.change(|chain| _ = chain.orphan(1).mine_empty(2));
    scene.store.converge("names", "name n", rows([1, 2, 3])).await;
    scene.store.converge("counts", "name total", rows([1, 102, 3])).await;
}
on_sinks!(a_long_or_hostile_text_as_a_key_stops_nothing: sql);

async fn indexes_are_built_after_the_backfill_and_dropped_when_no_longer_asked_for(kind: Kind) {
    let scene = Scene::new(kind, busy_chain(400)).await;
    scene.project.append("indexes = [[\"to\"]]\n");
    let sql = match kind {
        Kind::Sqlite => {
            "SELECT count(*) FROM sqlite_schema WHERE type = 'index' AND tbl_name = 'transfers' AND sql LIKE '%\"to\"%'"
        }
        Kind::Postgres => {
            "SELECT count(*) FROM pg_indexes WHERE tablename = 'transfers' AND indexdef LIKE '%\"to\"%'"
        }
        _ => {
            "SELECT count(*) FROM system.data_skipping_indices WHERE expr LIKE '%to%' AND database = currentDatabase()"
        }
    };
    scene.node.intercept(|method, params| {
        range(method, params).filter(|(_, last)| *last > 390).map(|_| Reply::Hang)
    });
    let running = scene.project.spawn("run");
    scene.project.health("token", json!({"state": "backfilling", "scanned_height": 336})).await;
    assert_eq!(scene.store.query(sql).await, [["0"]]);
    drop(running);
    scene.node.intercept(|_, _| None);
    let running = scene.follow().await;
    eventually(async || (scene.store.query(sql).await == [["1"]]).then_some(()).ok_or("no index".into()))
        .await;
    running.stop().await;
    scene.project.edit("indexes = ", "# indexes = ");
    scene.catch_up().await;
    assert_eq!(scene.store.query(sql).await, [["0"]]);
}
on_sinks!(indexes_are_built_after_the_backfill_and_dropped_when_no_longer_asked_for: sql);

#[tokio::test]
async fn report_23_where_goes_to_the_source_if_indexed_and_is_applied_here_if_not() {
    let tagged = |tag: &str, level: i8, n: u8| {
        let topics = vec![
            keccak256("Tagged(string,int24,uint8)"),
            keccak256(tag),
            B256::from_slice(&i32::from(level).abi_encode()),
        ];
        SimLog::new(TOKEN, topics, u32::from(n).abi_encode())
    };
    let logs = vec![
        tagged("gold", -5, 1),
        tagged("gold", -5, 2),
        tagged("gold", 5, 1),
        tagged("lead", -5, 1),
        pay('A', 'B', 9),
        pay('A', 'C', 8),
    ];
    let scene = Scene::new(Kind::Sqlite, Chain::new(1).mine_logs(logs).mine_empty(100).clone()).await;
    scene.node.set_limits(NodeLimits::default());
    scene.project.append(&format!(
        "rename = {{ to = \"recipient\", from = \"sender\" }}\nwhere = {{ recipient = \"{}\" }}\n",
        account('B')
    ));
    scene.node.intercept(|method, params| {
        assert!(
            range(method, params).is_none_or(|(first, last)| first == last)
                || params[0]["topics"][2] == json!([account('B').into_word()]),
            "{params}"
        );
        None
    });
    scene.project.succeed("run --once").await;
    assert_eq!(
        scene.store.select("transfers", "sender recipient value").await,
        [[text(account('A')), text(account('B')), "9".into()]]
    );

    scene.node.intercept(|_, _| None);
    scene.project.append(
        "[pipelines.token.tables.tags]\nevent = \"Tagged(string indexed tag, int24 indexed level, uint8 n)\"\n\
         where = { tag = \"gold\", level = -5, n = [1, 3] }\n",
    );
    scene.project.succeed("run --once").await;
    assert_eq!(scene.store.select("tags", "log_index").await, [["0"]]);
}
