//! A Stacks chain without a node: another server, or an archive.

use super::{Station, converge, extended, market_section, observer::forking_pushes};
use crate::scene::project;
use axum::http::Uri;
use counterfoil_sim::stacks::Block;
use counterfoil_testkit::{Kind, Project, Store, get_json, seeded};
use serde_json::{Value, json};
use std::{
    io::Write,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};
use tokio::sync::Barrier;

async fn consumer(source: &str) -> (Project, Store) {
    let (project, store) = (project(), Store::start(Kind::Sqlite).await);
    project.configure(&format!(
        "[chains.stacks]\nkind = \"stacks\"\n{source}\n{}",
        market_section(&store.sink())
    ));
    (project, store)
}

async fn get_page(url: String) -> Value {
    get_json(&url).await.unwrap().1
}

/// A consumer of a Secondlayer server that gives `answer` to each request.
async fn behind_front<F: Future<Output = Value> + Send>(
    answer: impl Fn(Uri) -> F + Clone + Send + Sync + 'static,
) -> (Project, Store) {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let source = format!("secondlayer = \"http://{}\"", listener.local_addr().unwrap());
    let server = axum::Router::new().fallback(move |uri| async move { axum::Json(answer(uri).await) });
    tokio::spawn(axum::serve(listener, server).into_future());
    consumer(&source).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn upstream_and_secondlayer_follow_forks_with_or_without_an_index() {
    let (pushes, chain) = forking_pushes(&mut seeded(), 100);
    let (station, _running) = Station::holding(&pushes[..3]).await;
    let mut consumers = Vec::new();
    let secondlayer = format!("secondlayer = \"{}\"\npoll_interval_ms = 10", station.project.url(""));
    for source in [format!("upstream = \"{}\"", station.project.url("/chains/stacks")), secondlayer] {
        for index in ["", "\nindex = \"index\""] {
            let (project, store) = consumer(&format!("{source}{index}")).await;
            let running = project.spawn("run");
            converge(&store, &pushes[..3]).await;
            consumers.push((running, store, project));
        }
    }
    for blocks in pushes.chunks(3) {
        station.push(blocks).await;
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    }
    for (_, store, _) in &consumers {
        converge(store, &chain).await;
    }
}

#[tokio::test]
async fn secondlayer_sends_its_key_and_delivers_a_height_that_spans_pages_whole() {
    let chain = extended(&mut seeded(), &[], &[1, 1100, 1]);
    let (station, running) = Station::holding(&chain).await;
    running.stop().await;
    station.project.edit("[chains.stacks]", "token = \"a-long-enough-secret\"\n[chains.stacks]");
    let _running = station.project.spawn("run");
    station.project.health("market", json!({"blocks_behind": 0})).await;

    let (project, store) = consumer(&format!(
        "secondlayer = {{ url = \"{}\", key = \"a-wrong-secret\" }}",
        station.project.url("")
    ))
    .await;
    assert!(!project.run("run --once").await.expect(1, &["Check the key"]).stderr.contains("a-wrong-secret"));
    project.edit("a-wrong-secret", "a-long-enough-secret");
    project.succeed("run --once").await;
    converge(&store, &chain).await;
}

#[tokio::test]
async fn secondlayer_is_not_read_past_the_decoder_of_any_type_that_is_wanted() {
    let chain = extended(&mut seeded(), &[], &[1; 9]);
    let ((station, _running), decoded) = (Station::holding(&chain).await, Arc::new(AtomicU64::new(4)));
    // As its server does, this shows the tip of one decoder, and nothing of what another has not reached.
    let (base, lagging) = (station.project.url(""), decoded.clone());
    let (project, store) = behind_front(move |uri| {
        let (base, checkpoint) = (base.clone(), lagging.load(Relaxed));
        async move {
            if uri.path() == "/public/status" {
                return json!({"index": {"decoders": [{"eventType": "print", "checkpointBlockHeight": checkpoint}]}});
            }
            let mut page = get_page(format!("{base}{uri}")).await;
            page.as_object_mut().unwrap().remove("scanned_height");
            let events = page.get_mut("events").and_then(|events| events.as_array_mut());
            events.into_iter().for_each(|events| events.retain(|event| event["block_height"].as_u64() < Some(checkpoint)));
            page
        }
    }).await;
    project.edit(
        "[pipelines.market.tables.sales]",
        "[pipelines.market.tables.prints]\nevent = \"print\"\n[pipelines.market.tables.sales]",
    );
    let _running = project.spawn("run");
    project.health("market", json!({"scanned_height": 3, "tip_height": 8})).await;
    decoded.store(9, Relaxed);
    converge(&store, &chain[..8]).await;
    assert_eq!(store.select("prints", "block_height").await.len(), 8);
}

#[tokio::test]
async fn g3_rows_of_a_branch_that_secondlayer_left_and_came_back_from_are_not_kept() {
    let mut rng = seeded();
    for is_counterfoil in [true, false] {
        let first = extended(&mut rng, &[], &[1; 5]);
        let (detour, chain) = (extended(&mut rng, &first[..4], &[1; 2]), extended(&mut rng, &first, &[1; 2]));
        let (station, _running) = Station::holding(&first).await;
        // The first request for rows waits twice for a push: before it is answered, and after.
        let (pushing, has_forked) = (Arc::new(Barrier::new(2)), Arc::new(AtomicBool::new(false)));
        let (base, waiting) = (station.project.url(""), pushing.clone());
        let (project, store) = behind_front(move |uri| {
            let (base, waiting) = (base.clone(), waiting.clone());
            let forks = uri.path().ends_with("transactions") && !has_forked.swap(true, Relaxed);
            async move {
                let ask = |path: String| get_page(format!("{base}{path}"));
                let pause = || async {
                    for _ in 0..if forks { 2 } else { 0 } {
                        waiting.wait().await;
                    }
                };
                pause().await;
                let mut page = ask(uri.to_string()).await;
                pause().await;
                // As its own server does, this lists the forks at a page's rows.
                if !is_counterfoil {
                    page.as_object_mut().unwrap().remove("scanned_height");
                    page["reorgs"] = match page["transactions"][0]["cursor"].as_str() {
                        Some(row) => {
                            ask(format!("/v1/index/transactions?cursor={row}")).await["reorgs"].take()
                        }
                        None => json!([]),
                    };
                }
                page
            }
        })
        .await;
        let _running = project.spawn("run");
        for branch in [&detour, &chain] {
            pushing.wait().await;
            station.follow(branch).await;
            pushing.wait().await;
        }
        converge(&store, &chain).await;
    }
}

#[tokio::test]
async fn secondlayer_is_read_on_past_a_short_page_of_blocks() {
    let chain = extended(&mut seeded(), &[], &[1; 9]);
    let (station, _running) = Station::holding(&chain).await;
    let base = station.project.url("");
    let (project, store) =
        behind_front(move |uri| get_page(format!("{base}{uri}").replace("limit=1000", "limit=2"))).await;
    project.succeed("run --once").await;
    converge(&store, &chain).await;
}

#[tokio::test]
async fn a_cursor_of_secondlayers_that_goes_round_in_circles_is_reported() {
    let (station, _running) = Station::holding(&extended(&mut seeded(), &[], &[1; 9])).await;
    let base = station.project.url("");
    let (project, _store) = behind_front(move |uri| {
        let url = format!("{base}{uri}");
        async move {
            let mut page = get_page(url.clone()).await;
            if url.contains("transactions") {
                page["next_cursor"] = json!(if url.contains("cursor=5:0") { "2:0" } else { "5:0" });
            }
            page
        }
    })
    .await;
    let _running = project.spawn("run");
    let health = project.health("market", json!({"state": "retrying", "checkpoint": null})).await;
    assert!(health["reason"].as_str().unwrap().contains("a cursor that goes back"), "{health}");
}

fn archive(blocks: &[Block], line_end: &str) -> Vec<u8> {
    let mut file = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    for (id, block) in blocks.iter().enumerate() {
        let mut body = block.body();
        body["transactions"]
            .as_array_mut()
            .unwrap()
            .iter_mut()
            .for_each(|tx| tx["vm_error"] = "a \"quoted\" cause".into());
        let dumped = body.to_string().replace('\\', "\\\\");
        write!(file, "{id}\t2026-01-01 00:00:00+00\t/new_burn_block\t{{}}{line_end}{id}\t2026-01-01 00:00:00+00\t/new_block\t{dumped}{line_end}").unwrap();
    }
    file.finish().unwrap()
}

#[tokio::test]
async fn an_archive_hands_over_to_live_pushes() {
    let ((pushes, chain), station) =
        (forking_pushes(&mut seeded(), 120), Station::new(Kind::Sqlite, "").await);
    let half = pushes.len() / 2;
    station.project.write("first.tsv.gz", archive(&pushes[..half], "\n"));
    station.project.write("second.tsv.gz", archive(&pushes[half - 5..half + 20], "\r\n"));
    station.project.write("bad.tsv", "1\t2026-01-01\t/new_block\t{\"block_height\": true}\n");
    station.project.run("import stacks bad.tsv").await.expect(1, &["line 1", "block_height"]);
    for file in ["first", "first", "second"] {
        station.project.succeed(&format!("import stacks {file}.tsv.gz")).await;
    }
    let _running = station.project.spawn("run");
    station.push(&pushes[half + 10..]).await;
    converge(&station.store, &chain).await;
}

#[tokio::test]
async fn the_inbox_gives_back_the_room_of_blocks_that_the_index_holds_for_good() {
    let (chain, station) = (extended(&mut seeded(), &[], &[200; 20]), Station::new(Kind::Sqlite, "").await);
    station.project.edit("[pipelines.market]", "finality_depth = 0\n[pipelines.market]");
    station.project.write("all.tsv.gz", archive(&chain, "\n"));
    station.project.succeed("import stacks all.tsv.gz").await;
    let inbox =
        counterfoil::sinks::sqlite::rusqlite::Connection::open(station.project.path("index/inbox.db"))
            .unwrap();
    let size = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size";
    assert!(inbox.query_row(size, [], |row| row.get::<_, u32>(0)).unwrap() < 2 << 20, "the blocks took 5 MB");
}
