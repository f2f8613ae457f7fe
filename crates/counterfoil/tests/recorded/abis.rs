//! Real contracts' ABIs, in the forms that their tools write.

use crate::{data, project};
use counterfoil_sim::{Chain, Node, TOKEN};
use serde_json::Value;

/// How many events a file declares, however deep its ABI lies.
fn count_events(json: &Value) -> usize {
    match json {
        Value::Object(item) if item.get("type").is_some_and(|kind| kind == "event") => 1,
        Value::Object(wrapper) => {
            ["abi", "ABI", "result"].iter().filter_map(|key| wrapper.get(*key)).map(count_events).sum()
        }
        Value::Array(items) => items.iter().map(count_events).sum(),
        Value::String(text) => text.parse().map_or(0, |inner| count_events(&inner)),
        _ => 0,
    }
}

#[tokio::test]
async fn init_makes_a_table_of_every_event_of_every_real_abi() {
    let node = Node::start(Chain::new(1).mine_empty(3).clone()).await.unwrap();
    let files = Vec::from_iter(data("abi").read_dir().unwrap().map(|entry| entry.unwrap().path()));
    assert!(files.len() > 10);
    for file in files {
        let (project, text) = (project(), std::fs::read_to_string(&file).unwrap());
        project.write("contract.json", &text);
        project
            .succeed(&format!("init --address {TOKEN} --abi contract.json --rpc {} --from 0", node.url()))
            .await;
        project.succeed("run --once").await;
        let status = project.succeed("status --json").await.json();
        let tables = status["pipelines"]["contract"]["tables"].as_object().unwrap();
        assert_eq!(tables.len(), count_events(&text.parse().unwrap()), "{file:?}");
    }
}
