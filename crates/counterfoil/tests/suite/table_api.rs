//! The table API, and its stream of news.

use crate::{
    derived::{BALANCES, account, pay},
    scene::{Scene, busy_chain, receipt},
};
use counterfoil::primitives::{U256, keccak256};
use counterfoil::sol_types::SolValue;
use counterfoil_sim::{Chain, SimLog, TOKEN, TRANSFER_SIGNATURE, transfer};
use counterfoil_testkit::{Kind, Project, balances, get_json, http};
use serde_json::{Value, json};

/// The `column` of every row that `query` gives, page by page.
async fn all(project: &Project, query: &str, column: &str) -> Vec<String> {
    let (mut values, mut cursor) = (Vec::new(), String::new());
    loop {
        let (status, page) =
            get_json(&project.url(&format!("/pipelines/token/tables/{query}&cursor={cursor}")))
                .await
                .unwrap();
        assert_eq!(status, 200, "{query}: {page}");
        values.extend(
            page["rows"].as_array().unwrap().iter().map(|row| row[column].as_str().expect(column).to_owned()),
        );
        match page["next_cursor"].as_str() {
            Some(next) => cursor = next.into(),
            None => return values,
        }
    }
}

async fn report_26_filters_orders_and_pages_are_numeric_at_any_width(kind: Kind) {
    let mut chain = busy_chain(60);
    let wide = [
        U256::MAX,
        U256::ONE << 255,
        U256::from(1u64 << 63),
        U256::from((1u64 << 53) + 1),
        U256::from(9),
        U256::from(9),
        U256::ZERO,
    ];
    let scene = Scene::new(kind, chain.clone()).await;
    scene.project.append(&format!("indexes = [[\"value\"], [\"to\"]]\n{BALANCES}indexes = [[\"total\"]]\n"));
    let _running = scene.follow().await;
    let mut totals =
        Vec::from_iter(balances(&scene.expected()).iter().map(|row| row[1].parse::<i128>().unwrap()));
    totals.sort();
    let texts = |numbers: &mut dyn Iterator<Item = &i128>| Vec::from_iter(numbers.map(i128::to_string));
    assert_eq!(all(&scene.project, "balances?order=total&limit=3", "total").await, texts(&mut totals.iter()));
    let query = format!("balances?order=-total&limit=2&total.gte={}&total.lt={}", totals[2], totals[15]);
    assert_eq!(all(&scene.project, &query, "total").await, texts(&mut totals[2..15].iter().rev()));

    scene.node.set_chain(
        chain.mine_logs(wide.map(|value| transfer(TOKEN, account('A'), TOKEN, value)).into()).clone(),
    );
    scene.caught_up().await;
    let rows = scene.expected();
    let mut values = Vec::from_iter(rows.iter().map(|row| row[8].parse::<U256>().unwrap()));
    let texts = |numbers: &[U256]| Vec::from_iter(numbers.iter().map(U256::to_string));
    assert_eq!(all(&scene.project, "transfers?limit=7", "value").await, texts(&values));
    values.sort();
    assert_eq!(all(&scene.project, "transfers?order=value&limit=2", "value").await, texts(&values));
    assert_eq!(
        all(&scene.project, &format!("transfers?value.gt={}", wide[1]), "value").await,
        texts(&wide[..1])
    );
    for spelling in [TOKEN.to_string(), TOKEN.to_string().to_uppercase()] {
        assert_eq!(
            all(&scene.project, &format!("transfers?to={spelling}&value=9&value=0&order=-"), "value").await,
            ["0", "9", "9"]
        );
    }
    // Block 5 has the time 1,700,000,060.
    let in_block = Vec::from_iter(rows.iter().filter(|row| row[0] == "5").map(|row| row[8].clone()));
    assert_eq!(
        all(&scene.project, "transfers?block_timestamp.gte=2023-11-14T22:14:20Z&block_number.lte=5", "value")
            .await,
        in_block
    );

    let (_, page) = get_json(&scene.project.url("/pipelines/token/tables/transfers?limit=1&block_number=5"))
        .await
        .unwrap();
    let row = rows.iter().find(|row| row[0] == "5").unwrap();
    let expected = json!({
        "block_number": 5, "block_timestamp": "2023-11-14T22:14:20Z", "transaction_hash": row[3], "transaction_index": 0, "log_index": 0,
        "contract_address": row[5], "from": row[6], "to": row[7], "value": row[8],
    });
    assert_eq!((&page["rows"][0], &page["checkpoint"]), (&expected, &receipt(&rows)));
}
on_sinks!(report_26_filters_orders_and_pages_are_numeric_at_any_width: sql);

async fn text_stays_text_and_a_bad_query_names_its_cause(kind: Kind) {
    let names = [r"x'); DROP TABLE transfers; --", r"\' OR 1=1 {p1:String} ?", "0xAB", "a\tb\nc"];
    let named = |name| {
        SimLog::new(
            TOKEN,
            vec![keccak256("Named(string,bool,uint8[])")],
            (name, true, vec![U256::ONE]).abi_encode_params(),
        )
    };
    let scene = Scene::new(kind, Chain::new(1).mine_logs(names.map(named).into()).clone()).await;
    scene.project.edit(TRANSFER_SIGNATURE, "Named(string name, bool order, uint8[] list)");
    let _running = scene.project.spawn("run");
    scene.project.health("token", json!({"events": 4})).await;
    for name in names {
        let encoded = String::from_iter(name.bytes().map(|byte| format!("%{byte:02x}")));
        assert_eq!(
            all(&scene.project, &format!("transfers?name={encoded}&order.eq=true"), "name").await,
            [name]
        );
    }
    let ask = async |query: &str| get_json(&scene.project.url(&format!("/pipelines/{query}"))).await.unwrap();
    let row = &ask("token/tables/transfers").await.1["rows"][0];
    assert_eq!((&row["order"], &row["list"]), (&json!(true), &json!(["1"])));
    let many = "&name=a".repeat(300);
    for (query, status, cause) in [
        ("nope=1", 400, "has no column `nope`"),
        ("order=block_number;DROP", 400, "has no column"),
        ("order=name", 400, "any length"),
        ("log_index=1%20OR%201", 400, "is not one"),
        ("log_index.like=1", 400, "a filter is"),
        ("list=1", 400, "JSON"),
        ("name=%00", 400, "NUL"),
        ("limit=0", 400, "`limit`"),
        ("cursor=AAAA", 400, "`cursor`"),
        (&many, 400, "up to 200"),
    ] {
        let (found, body) = ask(&format!("token/tables/transfers?{query}")).await;
        assert!(found == status && body["error"].as_str().unwrap().contains(cause), "{query}: {body}");
    }
    for route in ["token/tables/_counterfoil_checkpoints", "nope/tables/transfers", "nope/events"] {
        assert_eq!(ask(route).await.0, 404);
    }
    assert_eq!(ask("token/tables/_counterfoil_rejects").await.1["rows"], json!([]));
}
on_sinks!(text_stays_text_and_a_bad_query_names_its_cause: sql);

async fn an_answer_always_matches_its_checkpoint(kind: Kind) {
    let scene = Scene::new(kind, crate::kills::forking_chain()).await;
    let (_running, mut rng, mut seen) =
        (scene.follow().await, counterfoil_testkit::seeded(), std::collections::BTreeSet::new());
    let reading = async {
        while seen.len() < 10 {
            let (status, page) =
                get_json(&scene.project.url("/pipelines/token/tables/transfers?order=-&limit=1"))
                    .await
                    .unwrap();
            if status != 503 {
                assert_eq!(
                    page["checkpoint"],
                    format!("{}:{}", page["rows"][0]["block_number"], page["rows"][0]["log_index"])
                );
                seen.insert(page["checkpoint"].to_string());
            }
        }
    };
    tokio::select! { () = reading => {}, () = crate::kills::churn(&scene.node, &mut rng, 100, true) => {} }
}
on_sinks!(an_answer_always_matches_its_checkpoint: sql);

#[tokio::test]
async fn a_front_end_hears_of_each_commit_and_rollback() {
    let scene = Scene::new(Kind::Sqlite, Chain::new(1).mine_logs(vec![pay('A', 'B', 1)]).clone()).await;
    let _running = scene.follow().await;
    let (mut response, mut text) =
        (http().get(scene.project.url("/pipelines/token/events")).send().await.unwrap(), String::new());
    assert_eq!(response.headers()["content-type"], "text/event-stream");
    let mut next = async || {
        while !text.contains("\n\n") {
            text += std::str::from_utf8(&response.chunk().await.unwrap().unwrap()).unwrap();
        }
        let event: String = text.drain(..text.find("\n\n").unwrap() + 2).collect();
        let field = |name| event.lines().find_map(|line| line.strip_prefix(name)).unwrap().to_owned();
        let data: Value = field("data: ").parse().unwrap();
        json!([field("event: "), data["checkpoint"], data["undone_from_height"]])
    };
    assert_eq!(next().await, json!(["hello", "1:0", null]));
    scene.node.change(|chain| _ = chain.mine_logs(vec![pay('A', 'B', 2)]));
    assert_eq!(next().await, json!(["commit", "2:0", null]));
    scene.node.change(|chain| _ = chain.orphan(1).mine_empty(1).mine_logs(vec![pay('A', 'B', 3)]));
    assert_eq!([next().await, next().await], [json!(["rollback", "1:0", 2]), json!(["commit", "3:0", null])]);
}
