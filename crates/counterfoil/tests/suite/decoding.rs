//! Guarantee 10: every ABI type, in every sink. The data is encoded by alloy's `DynSolValue`, which the
//! decoder does not use, and the expected values are written out.

use crate::scene::{Scene, busy_chain, chain_section};
use alloy_dyn_abi::{DynSolType, DynSolValue};
use counterfoil::{
    primitives::{Address, B256, I256, U256, hex, keccak256},
    table::unescape,
};
use counterfoil_sim::{Chain, SimLog, TOKEN, TRANSFER_SIGNATURE, transfer};
use counterfoil_testkit::{Kind, Row};
use serde_json::{Value, json};

fn log(signature: &str, topics: &[B256], data: Vec<u8>) -> SimLog {
    SimLog::new(TOKEN, [&[keccak256(signature)], topics].concat(), data)
}

/// A log of the event `E` with these types, none indexed, and these values in alloy's own notation.
fn encoded(types: &str, values: &str) -> SimLog {
    let value = DynSolType::parse(&format!("({types})")).unwrap().coerce_str(&format!("({values})")).unwrap();
    log(&format!("E({types})"), &[], value.abi_encode_params())
}

/// A pipeline `token` with these tables, each a name and its lines, on a block of `logs`.
async fn scene(kind: Kind, tables: &[(&str, String)], logs: Vec<SimLog>) -> Scene {
    let scene = Scene::new(kind, Chain::new(1).mine_logs(logs).clone()).await;
    let pipeline = format!("[pipelines.token]\nchain = \"main\"\nsink = \"{}\"\n", scene.store.sink());
    let tables = tables.iter().map(|(name, lines)| format!("[pipelines.token.tables.{name}]\n{lines}\n"));
    scene.project.configure(&(chain_section(scene.node.url()) + &pipeline + &tables.collect::<String>()));
    scene
}

fn named(signature: &str) -> String {
    format!("address = \"{TOKEN}\"\nevent = \"{signature}\"")
}

/// The `columns` of the rows that `logs` give in a table of `signature`.
async fn decoded(kind: Kind, signature: &str, logs: Vec<SimLog>, columns: &str) -> (Scene, Vec<Row>) {
    let scene = scene(kind, &[("events", named(signature))], logs).await;
    scene.project.succeed("run --once").await;
    // Whatever a sink makes of a value, `verify` must know it again.
    scene.project.succeed("verify").await;
    let rows = scene.store.select("events", &format!("log_index block_number {columns}")).await;
    (scene, rows.into_iter().map(|row| row[2..].to_vec()).collect())
}

async fn g10_report_26_integers_are_exact_at_every_width_and_sign(kind: Kind) {
    let widths = || (8..=256).step_by(8);
    let types: Vec<_> = widths().flat_map(|bits| [format!("uint{bits}"), format!("int{bits}")]).collect();
    let row = |pair: &dyn Fn(usize) -> [String; 2]| widths().flat_map(pair).collect::<Row>();
    let half = |bits: usize| U256::ONE << (bits - 1);
    let expected = vec![
        row(&|bits| [(U256::MAX >> (256 - bits)).to_string(), (half(bits) - U256::ONE).to_string()]),
        row(&|bits| [half(bits).to_string(), format!("-{}", half(bits))]),
        row(&|_| ["0".into(), "-1".into()]),
        row(&|bits| {
            if bits > 56 {
                ["9007199254740993".into(), "-100000000".into()]
            } else {
                ["10".into(), "0".into()]
            }
        }),
    ];
    let logs = expected.iter().map(|values| encoded(&types.join(","), &values.join(","))).collect();
    let columns: Vec<_> = (0..types.len()).map(|place| format!("arg{place}")).collect();
    let (scene, rows) = decoded(kind, &format!("E({})", types.join(", ")), logs, &columns.join(" ")).await;
    assert_eq!(rows, expected);
    if kind != Kind::Parquet {
        let numeric = if kind == Kind::Sqlite { "length(arg62), arg62" } else { "arg62" };
        assert_eq!(
            scene.store.query(&format!("SELECT log_index FROM events ORDER BY {numeric}")).await.concat(),
            ["2", "3", "1", "0"]
        );
    }
}
on_sinks!(g10_report_26_integers_are_exact_at_every_width_and_sign: all);

async fn g10_report_25_any_bytes_are_stored_as_text_and_come_back(kind: Kind) {
    let texts: [&[u8]; 7] = [b"a\0b", b"\xff\xfe", b"a", b"a\0", "é'\"\\\t\n--;😀".as_bytes(), br"\x00", b""];
    let as_log = |text: &&[u8]| {
        let bytes = DynSolValue::Bytes(text.to_vec());
        let fields = DynSolValue::Tuple(vec![bytes.clone(), DynSolValue::Array(vec![bytes.clone()]), bytes]);
        log("E(string,string[],bytes)", &[], fields.abi_encode_params())
    };
    let (_, rows) = decoded(
        kind,
        "E(string text, string[] list, bytes raw)",
        texts.iter().map(as_log).collect(),
        "text list raw",
    )
    .await;
    assert_eq!(
        rows.iter().map(|row| row[0].as_str()).collect::<Vec<_>>(),
        [r"a\x00b", r"\xff\xfe", "a", r"a\x00", "é'\"\\\t\n--;😀", r"\x5cx00", ""]
    );
    for (row, text) in rows.iter().zip(texts) {
        assert_eq!(unescape(&row[0]), text);
        assert_eq!(serde_json::from_str::<Value>(&row[1]).unwrap(), json!([row[0]]));
        assert_eq!(row[2], hex::encode_prefixed(text));
    }
}
on_sinks!(g10_report_25_any_bytes_are_stored_as_text_and_come_back: all);

async fn g10_report_28_tuples_and_arrays_keep_their_names_and_numbers(kind: Kind) {
    let signature = "E((uint256 amount, int8[] deltas, (bool ok, string note) extra)[] items, (address, bytes2)[2] pairs, uint8[2][] grid, bool done)";
    let types = "(uint256,int8[],(bool,string))[],(address,bytes2)[2],uint8[2][],bool";
    let (max, pairs) = (U256::MAX.to_string(), format!("[({TOKEN}, 0xab01), ({}, 0x0000)]", Address::ZERO));
    let items = [
        String::new(),
        format!("({max}, [], (true, \"\"))"),
        "(1, [-128, 5], (false, \"x\")), (2, [], (true, \"y\")), (3, [0], (true, \"z\"))".into(),
    ];
    let logs = items
        .iter()
        .map(|items| encoded(types, &format!("[{items}], {pairs}, [[1, 2], [3, 4]], true")))
        .collect();
    let (_, rows) = decoded(kind, signature, logs, "items pairs grid done").await;
    let item = |amount: &str, deltas: &[&str], ok, note: &str| json!({"amount": amount, "deltas": deltas, "extra": {"ok": ok, "note": note}});
    let items = [
        json!([]),
        json!([item(&max, &[], true, "")]),
        json!([
            item("1", &["-128", "5"], false, "x"),
            item("2", &[], true, "y"),
            item("3", &["0"], true, "z")
        ]),
    ];
    let pairs =
        json!([[hex::encode_prefixed(TOKEN), "0xab01"], [hex::encode_prefixed(Address::ZERO), "0x0000"]]);
    let parsed: Vec<Vec<Value>> =
        rows.iter().map(|row| row.iter().map(|text| serde_json::from_str(text).unwrap()).collect()).collect();
    assert_eq!(
        parsed,
        items.map(|items| vec![items, pairs.clone(), json!([["1", "2"], ["3", "4"]]), json!(1)])
    );
}
on_sinks!(g10_report_28_tuples_and_arrays_keep_their_names_and_numbers: all);

async fn report_27_names_that_are_sql_words_or_clash_each_get_a_column(kind: Kind) {
    let names = [
        "from",
        "to",
        "order",
        "user",
        "block_number",
        "",
        "",
        "tokenId",
        "token_id",
        "xmin",
        "_value",
        "amount0In",
        "arg5",
    ];
    let signature = format!("E({})", names.map(|name| format!("uint8 {name}")).join(", "));
    let values: Row = (1..=names.len()).map(|value| value.to_string()).collect();
    let logs = vec![encoded(&names.map(|_| "uint8").join(","), &values.join(","))];
    let columns =
        "from to order user block_number_2 arg5 arg6 token_id token_id_2 xmin_2 value amount0_in arg5_2";
    assert_eq!(decoded(kind, &signature, logs, columns).await.1, [values]);
}
on_sinks!(report_27_names_that_are_sql_words_or_clash_each_get_a_column: all);

async fn report_23_an_indexed_dynamic_value_is_its_hash_and_says_so(kind: Kind) {
    let (name, minus_one) = (keccak256("alice"), B256::from(I256::MINUS_ONE));
    let logs = vec![log("E(string,uint8[],int24)", &[name, B256::repeat_byte(7), minus_one], vec![])];
    let (scene, rows) = decoded(
        kind,
        "E(string indexed name, uint8[] indexed list, int24 indexed tick)",
        logs,
        "name list tick",
    )
    .await;
    assert_eq!(rows, [[name.to_string(), B256::repeat_byte(7).to_string(), "-1".into()]]);
    let description = match kind {
        Kind::Sqlite => "SELECT sql FROM sqlite_schema WHERE name = 'events'",
        Kind::Postgres => "SELECT col_description('events'::regclass, 7)",
        _ => {
            "SELECT comment FROM system.columns WHERE table = '_counterfoil_ledger_events' AND name = 'name'"
        }
    };
    assert!(scene.store.query(description).await[0][0].contains("keccak-256 hash"));
}
on_sinks!(report_23_an_indexed_dynamic_value_is_its_hash_and_says_so: sql);

async fn g10_report_21_erc20_and_erc721_each_find_their_table(kind: Kind) {
    let (alice, bob) = (Address::repeat_byte(1), Address::repeat_byte(2));
    let fungible = transfer(TOKEN, alice, bob, U256::from(5));
    let unique = SimLog::new(bob, [&fungible.topics[..], &[U256::from(9).into()]].concat(), vec![]);
    let malformed = SimLog { data: vec![1, 2, 3], ..fungible.clone() };
    let no_topics = SimLog::new(TOKEN, vec![], vec![]);
    let erc721 = "Transfer(address indexed from, address indexed to, uint256 indexed tokenId)";
    let tables =
        [("coins", format!("event = \"{TRANSFER_SIGNATURE}\"")), ("nfts", format!("event = \"{erc721}\""))];
    let scene = scene(kind, &tables, vec![fungible, unique, no_topics, malformed]).await;
    let running = scene.project.spawn("run");
    scene.project.health("token", json!({"rejects": 1, "events": 2, "checkpoint": "1:3"})).await;
    assert_eq!(running.log().matches("WARN").count(), 1);
    assert_eq!(scene.store.select("coins", "log_index value").await, [["0", "5"]]);
    assert_eq!(scene.store.select("nfts", "log_index token_id").await, [["1", "9"]]);
    let rejects = async || {
        scene.store.select("_counterfoil_rejects", "block_number event_index table_name reason raw").await
    };
    let [reject] = &rejects().await[..] else { panic!("one reject") };
    assert_eq!(reject[..3], ["1", "3", "coins"]);
    assert!(reject[3].contains("`value`: the data ends too soon") && reject[4].contains("\"0x010203\""));
    if kind != Kind::Parquet {
        scene.node.change(|chain| _ = chain.orphan(1).mine_empty(2));
        scene.project.health("token", json!({"rejects": 0, "checkpoint": null, "scanned_height": 2})).await;
        assert_eq!(rejects().await.len(), 0);
    }
}
on_sinks!(g10_report_21_erc20_and_erc721_each_find_their_table: all);

#[tokio::test]
async fn g10_values_that_do_not_fit_their_type_are_rejects() {
    let word = |number: usize| U256::from(number).to_be_bytes_vec();
    let good =
        encoded("uint8,int8,bool,address,bytes1,bytes[]", &format!("1, -1, true, {TOKEN}, 0x01, [0x02]"));
    let damaged = |offset: usize, byte: u8| {
        let mut log = good.clone();
        log.data[offset] = byte;
        log
    };
    // A thousand offsets that all lead to the same 32 kB.
    let bomb =
        [&good.data[..192], &word(1000), &word(32_000).repeat(1000), &word(32_000), &[1; 32_000]].concat();
    let mut logs: Vec<_> = [(30, 1), (32, 0), (95, 2), (96, 1), (129, 1), (160, 1), (191, 255), (220, 255)]
        .map(|(at, byte)| damaged(at, byte))
        .into();
    logs.extend([
        SimLog { data: bomb, ..good.clone() },
        SimLog { data: [&good.data[..], &word(0)].concat(), ..good.clone() },
    ]);
    let (scene, rows) = decoded(
        Kind::Sqlite,
        "E(uint8 a, int8 b, bool c, address d, bytes1 e, bytes[] f)",
        logs,
        "log_index a b f",
    )
    .await;
    assert_eq!(rows, [["9", "1", "-1", r#"["0x02"]"#]]);
    let blamed =
        scene.store.query("SELECT substr(reason, 2, 1) FROM _counterfoil_rejects ORDER BY event_index").await;
    assert_eq!(blamed.concat().concat(), "abcdeffff");
}

#[tokio::test]
async fn g10_a_time_that_clickhouse_cannot_hold_is_a_reject() {
    let mut chain = busy_chain(1);
    chain.block_seconds = 1 << 32;
    let scene = Scene::new(Kind::ClickHouse, chain).await;
    scene.project.run("run --once").await.expect(0, &["later than the sink can hold"]);
    assert_eq!(scene.status().await["rejects"], scene.expected().len());
}

#[tokio::test]
async fn wrong_indexed_marks_do_not_give_a_quietly_empty_table() {
    let wrong = "Transfer(address from, address to, uint256 value)";
    for (lines, rejects) in [(named(wrong), 1), (format!("event = \"{wrong}\""), 0)] {
        let scene =
            scene(Kind::Sqlite, &[("events", lines)], vec![transfer(TOKEN, TOKEN, TOKEN, U256::ONE)]).await;
        let warning = "it has 2 indexed fields, but the signature marks 0. Check the `indexed` marks";
        scene.project.run("run --once").await.expect(0, &["WARN", warning]);
        assert_eq!(scene.status().await["rejects"], rejects);
    }
}
