//! What ends a wait on the feed.

use crate::{
    index::Served,
    scene::{busy, busy_chain},
};
use counterfoil::primitives::Address;
use counterfoil_sim::{Chain, TOKEN};
use serde_json::{Value, json};
use std::{pin::pin, time::Duration};
use tokio::time::timeout;

/// The status of a request at the tip with these `keys`, which waits through an empty block, and not past `change`.
async fn status_after(served: &Served, keys: Value, change: impl FnOnce(&mut Chain)) -> u16 {
    let (chain, mut request) = (served.node.chain(), keys);
    let anchor = json!({"version": 1, "next_height": chain.tip_height() + 1, "parent_hash": chain.hash(chain.tip_height()), "wait_ms": 20_000});
    request.as_object_mut().unwrap().extend(anchor.as_object().unwrap().clone());
    let mut answer = pin!(served.post("/chains/main/feed", request));
    served.node.change(|chain| _ = chain.mine_empty(1));
    served.caught_up().await;
    assert!(timeout(Duration::from_millis(300), &mut answer).await.is_err(), "it did not wait");
    served.node.change(change);
    timeout(Duration::from_secs(15), answer).await.expect("it was not woken").0
}

#[tokio::test]
async fn a_wait_ends_at_a_match_of_any_kind_of_filter_and_at_a_fork() {
    let served = Served::start(busy_chain(100), "index = \"index\"").await;
    let (token, other) = (json!({"address": TOKEN}), json!({"address": Address::with_last_byte(1)}));
    let many = Vec::from_iter((1..100).map(Address::with_last_byte).chain([TOKEN]));
    for filter in [json!([token]), json!([other, token]), json!([{"address": many}]), json!([{}])] {
        let status =
            status_after(&served, json!({"filter": filter}), |chain| _ = chain.mine(5, &busy())).await;
        assert_eq!(status, 200);
        served.caught_up().await;
    }
    let fork = |chain: &mut Chain| _ = chain.orphan(3).mine_empty(4);
    assert_eq!(status_after(&served, json!({"filter": [other]}), fork).await, 409);
}
