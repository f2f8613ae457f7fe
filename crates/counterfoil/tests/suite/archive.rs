//! An index in S3, its replicas, and several upstreams.

use crate::scene::{Scene, busy_chain, project, transfers_section};
use counterfoil_testkit::{Kind, Project, S3Server, Store, eventually, get_json, seeded};
use serde_json::{Value, json};
use std::{path::Path, time::Duration};

fn index_line(s3: &S3Server, segment_kib: u32) -> String {
    format!(
        "index = {{ path = \"index\", segment_kib = {segment_kib}, cache_mib = 1, archive = \"{}\" }}",
        s3.url()
    )
}

async fn archiver(s3: &S3Server, blocks: u64) -> Scene {
    let mut scene = Scene::new(Kind::Sqlite, busy_chain(blocks)).await;
    scene.chain_option(&index_line(s3, 32));
    scene.project.environment = s3.environment();
    scene
}

/// A process with this source and this index.
fn follower(s3: &S3Server, source: &str, segment_kib: u32) -> Project {
    let mut project = project();
    project.configure(&format!(
        "[chains.main]\nkind = \"evm\"\npoll_interval_ms = 20\n{source}\n{}\n",
        index_line(s3, segment_kib)
    ));
    project.environment = s3.environment();
    project
}

fn bytes(folder: &Path) -> u64 {
    folder.read_dir().unwrap().filter_map(|entry| entry.ok()?.metadata().ok()).map(|file| file.len()).sum()
}

async fn archived_past(project: &Project, height: u64) -> Value {
    eventually(async || {
        let (_, health) = get_json(&project.url("/health/main")).await?;
        (health["archive"]["archived_height"].as_u64() > Some(height))
            .then(|| health.clone())
            .ok_or(health.to_string())
    })
    .await
}

/// Copies the whole of the index at `project` into a new database.
async fn holds_the_chain(project: &Project, scene: &Scene) {
    project
        .health("main", json!({"scanned_height": scene.node.chain().tip_height(), "state": "tailing"}))
        .await;
    let (consumer, store) = (crate::scene::project(), Store::start(Kind::Sqlite).await);
    let chain = format!("[chains.main]\nkind = \"evm\"\nupstream = \"{}\"\n", project.url("/chains/main"));
    consumer.configure(&(chain + &transfers_section("token", &store.sink(), "transfers")));
    consumer.succeed("run --once").await;
    assert_eq!(store.transfers().await, scene.expected());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_replica_starts_from_the_archive_and_local_room_stays_bounded_through_kills() {
    let (s3, mut rng) = (S3Server::start().await, seeded());
    let scene = archiver(&s3, 2000).await;
    for _ in 0..6 {
        let _running = scene.project.spawn("run");
        scene.mine(1500);
        tokio::time::sleep(Duration::from_millis(rng.u64(200..1500))).await;
    }
    let _running = scene.follow().await;
    for _ in 0..5 {
        scene.mine(400);
        scene.caught_up().await;
    }
    archived_past(&scene.project, 12_700).await;
    eventually(async || {
        let local =
            bytes(&scene.project.path("index/segments")) + bytes(&scene.project.path("index/directory"));
        (local < 1 << 20).then_some(()).ok_or(format!("{local} bytes are still local"))
    })
    .await;
    holds_the_chain(&scene.project, &scene).await;

    // A replica seals at four times this size, which is more than two of the forks below add, and less than three.
    let replica = follower(&s3, &format!("upstream = \"{}\"", scene.project.url("/chains/main")), 64);
    let _replica = replica.spawn("run");
    holds_the_chain(&replica, &scene).await;
    for _ in 0..3 {
        scene.fork(5, 250);
        archived_past(&replica, scene.node.chain().tip_height() - 250).await;
    }
    holds_the_chain(&replica, &scene).await;
    assert_eq!(bytes(&replica.path("index/segments")), 0, "the replica sealed nothing itself");
    assert!(
        replica
            .succeed(&format!("verify --against {}", scene.node.url()))
            .await
            .stdout
            .contains("none differs")
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn with_s3_down_the_tip_is_served_and_history_is_an_error() {
    let mut s3 = S3Server::start().await;
    let scene = archiver(&s3, 3000).await;
    scene.catch_up().await;
    let _running = scene.follow().await;
    let replica = follower(&s3, &format!("upstream = \"{}\"", scene.project.url("/chains/main")), 8);
    let running = replica.spawn("run");
    replica.health("main", json!({"scanned_height": 3000})).await;
    s3.stop();

    scene.mine(1000);
    scene.caught_up().await;
    replica.health("main", json!({"scanned_height": 4000})).await;
    let (status, page) = get_json(&replica.url("/v1/index/logs?from_height=3990")).await.unwrap();
    assert!(status == 200 && page["logs"][0]["block_height"] == 3990, "{page}");
    let (status, page) = get_json(&replica.url("/v1/index/logs?from_height=5")).await.unwrap();
    assert!(status == 503 && page["error"].as_str().unwrap().contains("archive"), "{page}");
    running.logs("cannot be used").await;
    let scrape =
        counterfoil_testkit::http().get(replica.url("/metrics")).send().await.unwrap().text().await.unwrap();
    assert!(scrape.contains("counterfoil_archive_failing{kind=\"index\",name=\"main\"} 1"), "{scrape}");
    let newcomer = follower(&s3, &format!("upstream = \"{}\"", scene.project.url("/chains/main")), 32);
    let _newcomer = newcomer.spawn("run");
    newcomer.health("main", json!({"state": "retrying"})).await;
    assert_eq!(get_json(&newcomer.url("/v1/index/logs")).await.unwrap().0, 503);

    s3.resume().await;
    scene.mine(300);
    for project in [&replica, &newcomer] {
        archived_past(project, 4000).await;
        holds_the_chain(project, &scene).await;
    }
    assert!(!running.log().contains("s3cretkey"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_second_archiver_cannot_damage_the_archive_and_a_rewind_reaches_it() {
    let s3 = S3Server::start().await;
    let scene = archiver(&s3, 500).await;
    let rival = follower(&s3, &format!("rpc = \"{}\"", scene.node.url()), 13);
    let both = [scene.project.spawn("run"), rival.spawn("run")];
    for _ in 0..25 {
        scene.fork(3, 130);
        tokio::time::sleep(Duration::from_millis(300)).await;
    }
    for project in [&scene.project, &rival] {
        archived_past(project, 3000).await;
        holds_the_chain(project, &scene).await;
    }
    drop(both);

    // An archiver that has lost its disk goes on from the archive.
    let heir = follower(&s3, &format!("rpc = \"{}\"", scene.node.url()), 32);
    scene.node.intercept(|_, params| {
        assert!(params[0]["fromBlock"].as_str().is_none_or(|from| from.len() > 4), "history was read again");
        None
    });
    heir.succeed("run --once").await;
    heir.succeed("rewind main --to 1000 --yes").await;
    scene.fork(2600, 2700);
    let _heir = heir.spawn("run");
    archived_past(&heir, 3400).await;
    let replica = follower(&s3, &format!("upstream = \"{}\"", heir.url("/chains/main")), 32);
    let _replica = replica.spawn("run");
    holds_the_chain(&replica, &scene).await;

    let stranger = follower(&s3, &format!("rpc = \"{}\"\nstart_height = 7", scene.node.url()), 32);
    stranger.run("run --once").await.expect(1, &["the archive is of another index"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_consumer_moves_between_upstreams_that_lag_hang_or_die_with_no_gap_or_repeat() {
    let scenes =
        [Scene::new(Kind::Sqlite, busy_chain(100)).await, Scene::new(Kind::Sqlite, busy_chain(100)).await];
    let mut servers = Vec::new();
    for scene in &scenes {
        scene.chain_option("index = \"index\"");
        servers.push(scene.follow().await);
    }
    let (consumer, store) = (project(), Store::start(Kind::Sqlite).await);
    let urls = json!(scenes.each_ref().map(|scene| scene.project.url("/chains/main")));
    consumer.configure(&format!(
        "[chains.main]\nkind = \"evm\"\nupstream = {urls}\n{}",
        transfers_section("token", &store.sink(), "transfers")
    ));
    let _running = consumer.spawn("run");
    store.converge_on(&scenes[0].node.chain()).await;

    // The first stands still on a branch that has lost.
    scenes[1].fork(4, 20);
    store.converge_on(&scenes[1].node.chain()).await;
    servers[1].signal("STOP");
    scenes[0].node.set_chain(scenes[1].node.chain());
    scenes[0].mine(10);
    store.converge_on(&scenes[0].node.chain()).await;

    // The one that is left is behind what was read, which undoes nothing.
    servers[1].signal("CONT");
    servers[0].signal("KILL");
    consumer.health("token", json!({"state": "source_behind", "rollbacks": 1})).await;
    scenes[1].node.set_chain(scenes[0].node.chain());
    scenes[1].mine(10);
    store.converge_on(&scenes[1].node.chain()).await;
    consumer.health("token", json!({"state": "tailing", "rollbacks": 1})).await;
}
