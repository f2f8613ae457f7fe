//! The status page, and other sites' pages, in a real browser.

use crate::scene::{Scene, busy_chain};
use counterfoil::{primitives::keccak256, sol_types::SolValue};
use counterfoil_sim::{Reply, SimLog, TOKEN};
use counterfoil_testkit::{Browser, Kind, Receiver};
use serde_json::json;

#[tokio::test]
async fn the_status_page_is_live_fits_a_phone_and_keeps_a_chains_text_as_text() {
    let (scene, browser) = (Scene::new(Kind::Sqlite, busy_chain(100)).await, Browser::start().await);
    let markup = "<img src=x onerror=\"document.title='owned'\">";
    let said = |data| SimLog::new(TOKEN, vec![keccak256("Said(string)")], data);
    scene
        .node
        .change(|chain| _ = chain.mine_logs(vec![said((markup,).abi_encode_params()), said(Vec::new())]));
    scene.project.append("[pipelines.token.tables.remarks]\nevent = \"Said(string text)\"\n");
    scene.project.edit("listen = ", "token = \"s3cretkey\"\nlisten = ");
    let running = scene.project.spawn("run");
    scene.project.health("token", json!({"state": "tailing"})).await;
    browser.visit(&scene.project.url("/").replace("//", "//any:s3cretkey@")).await;
    for text in [
        "All is well",
        "delivered\n101",
        "scanned\n101",
        "finalized\n37",
        "tip\n101",
        "rejects\n1",
        "Newest rejects",
        "the node at 127.0.0.1",
        markup,
    ] {
        browser.shows(text).await;
    }
    scene.node.change(|chain| _ = chain.mine_empty(50));
    browser.shows("Caught up, and quiet: the last 50 blocks held no match").await;
    scene.fork(52, 52);
    browser.shows("Recent forks: block 100").await;
    scene.node.intercept(move |_, _| Some(Reply::Http(502, markup.into())));
    browser.shows("retrying").await;

    let mut backgrounds = Vec::new();
    for (width, scheme) in [(1200, "light"), (360, "dark")] {
        browser.emulate(width, scheme).await;
        assert_eq!(
            browser
                .evaluate("document.documentElement.scrollWidth <= document.documentElement.clientWidth")
                .await,
            true
        );
        backgrounds.push(browser.evaluate("getComputedStyle(document.body).backgroundColor").await);
    }
    assert_eq!(backgrounds, ["rgb(244, 243, 238)", "rgb(18, 20, 23)"]);
    let elsewhere = "performance.getEntriesByType('resource').filter((entry) => new URL(entry.name).origin != location.origin).length";
    assert_eq!(
        browser.evaluate(&format!("[document.title, document.images.length, {elsewhere}]")).await,
        json!(["Counterfoil", 0, 0])
    );
    drop(running);
    browser.shows("does not answer. This is what it last said").await;
}

#[tokio::test]
async fn another_sites_page_can_neither_read_nor_post_unless_cors_allows_it() {
    let (scene, browser, site) =
        (Scene::new(Kind::Sqlite, busy_chain(5)).await, Browser::start().await, Receiver::start().await);
    scene.chain_option("index = \"index\"");
    let (running, logs) = (scene.follow().await, scene.project.url("/v1/index/logs"));
    let attempts = format!(
        "Promise.all([{{}}, {{method: 'POST', body: '{{}}'}}, {{method: 'POST', body: '{{}}', headers: {{'content-type': 'application/json'}}}}]
            .map((options) => fetch('{logs}', options).then((answer) => answer.status, () => 'blocked')))"
    );
    browser.visit(&site.url).await;
    assert_eq!(browser.evaluate(&attempts).await, json!(["blocked", "blocked", "blocked"]));
    // What the browser sends, and does not let the page read, was not acted on either.
    let sent =
        counterfoil_testkit::http().post(&logs).header("origin", site.url.trim_end_matches('/')).body("{}");
    assert_eq!(sent.send().await.unwrap().status(), 403);
    // A site whose name has been pointed at loopback is of the same origin.
    browser.visit(&logs.replace("127.0.0.1", "elsewhere.test")).await;
    browser.shows("AUTHORIZATION_ERROR").await;

    running.stop().await;
    scene.project.edit("listen = ", &format!("cors = \"{}\"\nlisten = ", site.url));
    let _running = scene.follow().await;
    browser.visit(&site.url).await;
    assert_eq!(browser.evaluate(&attempts).await, json!([200, 200, 200]));
}
