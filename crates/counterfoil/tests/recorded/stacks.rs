//! Recorded pushes of Stacks nodes.

use crate::{data, lines, project};
use counterfoil_testkit::{Project, eventually, free_port, get_json, http};
use serde_json::Value;
use std::collections::HashMap;

/// A Stacks index, and its observer's URL.
fn station() -> (Project, String) {
    let (project, port) = (project(), free_port());
    project.configure(&format!(
        "[chains.stacks]\nkind = \"stacks\"\nobserver = \"127.0.0.1:{port}\"\nindex = \"index\"\n"
    ));
    (project, format!("http://127.0.0.1:{port}"))
}

async fn post_all(observer: &str, posts: &[Value]) {
    let client = http();
    for post in posts {
        let (url, body) = (format!("{observer}{}", post["path"].as_str().unwrap()), post["body"].to_string());
        let response = eventually(async || {
            client.post(&url).body(body.clone()).send().await.map_err(|error| error.to_string())
        })
        .await;
        assert_eq!(response.status(), 200);
    }
}

async fn list(project: &Project, route: &str, key: &str) -> Result<Vec<Value>, String> {
    let (mut rows, mut cursor) = (Vec::new(), String::new());
    loop {
        let (_, page) =
            get_json(&project.url(&format!("/v1/index/{route}limit=1000&cursor={cursor}"))).await?;
        rows.extend(page[key].as_array().ok_or(page.to_string())?.clone());
        let Some(next) = page["next_cursor"].as_str() else { return Ok(rows) };
        cursor = next.into();
    }
}

/// Waits until the index holds exactly the blocks of `branch`, and checks their transactions and events.
async fn expect_branch(project: &Project, branch: &[&Value]) {
    let field = |rows: &[Value], name: &str| Vec::from_iter(rows.iter().map(|row| row[name].to_string()));
    let of_blocks =
        |name: &str| Vec::from_iter(branch.iter().flat_map(|block| block[name].as_array().unwrap().clone()));
    eventually(async || {
        let held = field(&list(project, "blocks?", "blocks").await?, "index_block_hash");
        held.iter()
            .cloned()
            .eq(branch.iter().map(|block| block["index_block_hash"].to_string()))
            .then_some(())
            .ok_or(format!("it holds {held:?}"))
    })
    .await;
    let sorted = |mut ids: Vec<String>| {
        ids.sort();
        ids
    };
    let (transactions, sent) =
        (list(project, "transactions?", "transactions").await.unwrap(), of_blocks("transactions"));
    assert_eq!(sorted(field(&transactions, "tx_id")), sorted(field(&sent, "txid")));
    let unknown = transactions.iter().filter(|tx| tx["tx_type"] == "unknown").count();
    assert_eq!(
        unknown,
        sent.iter().filter(|tx| tx["raw_tx"] == "0x00").count(),
        "only operations made on Bitcoin have no type"
    );
    let mut events = HashMap::<_, Vec<_>>::new();
    for event in of_blocks("events").into_iter().filter(|event| event["committed"] != false) {
        events
            .entry(event["type"].as_str().unwrap().replace("contract", "print").replace("_event", ""))
            .or_default()
            .push(event);
    }
    for (kind, sent) in events {
        let held = list(project, &format!("events?event_type={kind}&"), "events").await.unwrap();
        assert_eq!(sorted(field(&held, "tx_id")), sorted(field(&sent, "txid")), "{kind}");
    }
}

#[tokio::test]
async fn every_set_ingests_to_its_known_tip_pushed_or_imported() {
    let manifest: Value = serde_json::from_slice(&std::fs::read(data("manifest.json")).unwrap()).unwrap();
    let entries = manifest.as_array().or(manifest["files"].as_array()).unwrap();
    let sets =
        Vec::from_iter(entries.iter().filter(|set| set["verified"]["posts"]["/new_block"].is_number()));
    assert_eq!(sets.len(), 10);
    for set in sets {
        let (file, known) = (set["file"].as_str().unwrap(), &set["verified"]);
        println!("{file}");
        let posts =
            Vec::from_iter(lines(file).iter().map(|line| serde_json::from_str::<Value>(line).unwrap()));
        let pushes = Vec::from_iter(posts.iter().filter(|post| post["path"] == "/new_block"));
        if file.contains("singles") {
            // These blocks are not a run, so each is a chain of its own.
            for push in pushes {
                let (project, observer) = station();
                let _running = project.spawn("run");
                post_all(&observer, std::slice::from_ref(push)).await;
                expect_branch(&project, &[&push["body"]]).await;
            }
            continue;
        }
        // Of a repeated block, the first body counts: a node that restarts sends its genesis block again, empty.
        let blocks: HashMap<_, _> = pushes
            .iter()
            .rev()
            .map(|push| (push["body"]["index_block_hash"].to_string(), &push["body"]))
            .collect();
        let highest = || blocks.values().find(|block| block["block_height"] == known["heights"][1]);
        let tip = blocks.get(&known["tip"].to_string()).or_else(highest);
        let mut branch = Vec::from_iter(
            std::iter::successors(tip, |block| blocks.get(&block["parent_index_block_hash"].to_string()))
                .copied(),
        );
        branch.reverse();
        assert_eq!(branch[0]["block_height"], known["heights"][0]);
        for is_imported in [false, true] {
            let (project, observer) = station();
            if is_imported {
                project.succeed(&format!("import stacks {}", data(file).display())).await;
            }
            let _running = project.spawn("run");
            post_all(&observer, if is_imported { &[] } else { &posts }).await;
            expect_branch(&project, &branch).await;
        }
    }
}
