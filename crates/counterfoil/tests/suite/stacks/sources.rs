//! A Stacks chain without a node: another server, or an archive.

use super::{Station, converge, extended, market_section, observer::forking_pushes};
use crate::scene::project;
use counterfoil_sim::stacks::Block;
use counterfoil_testkit::{Kind, Project, Store, seeded};
use serde_json::json;
use std::io::Write;

async fn consumer(source: &str) -> (Project, Store) {
    let (project, store) = (project(), Store::start(Kind::Sqlite).await);
    project.configure(&format!(
        "[chains.stacks]\nkind = \"stacks\"\n{source}\n{}",
        market_section(&store.sink())
    ));
    (project, store)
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
