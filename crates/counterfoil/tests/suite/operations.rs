//! Running it: standby, metrics, logs, the OpenAPI document, and the guards.

use crate::{
    derived::BALANCES,
    scene::{Scene, busy_chain, chain_section, project},
};
use counterfoil_testkit::{Kind, Project, eventually, get_json, http, judge, repository, tool};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

async fn a_standby_takes_over_from_a_writer_that_exits_or_dies(kind: Kind) {
    for index in ["", "index = \"index\""] {
        let scene = Scene::new(kind, busy_chain(20)).await;
        scene.chain_option(index);
        let mut writer = scene.follow().await;
        for signal in ["KILL", "TERM"] {
            let standby = scene.project.spawn("run --standby");
            standby.logs("standing by").await;
            scene.mine(3);
            scene.caught_up().await;
            assert!(!standby.log().contains("resuming"));
            writer.signal(signal);
            writer.finish().await;
            scene.mine(3);
            scene.caught_up().await;
            writer = standby;
        }
        let waiting = scene.project.spawn("run --standby");
        waiting.logs("standing by").await;
        waiting.stop().await;
    }
}
on_sinks!(a_standby_takes_over_from_a_writer_that_exits_or_dies: all);

#[tokio::test]
async fn metrics_parse_and_have_every_series_that_the_alert_rules_use() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(20)).await;
    let secret = counterfoil_testkit::Receiver::SECRET;
    scene.pipeline_option(&format!(
        "notify = [{{ table = \"transfers\", url = \"http://127.0.0.1:1\", secret = \"{secret}\" }}]"
    ));
    let running = scene.project.spawn("run --log-format json");
    scene.caught_up().await;
    scene
        .project
        .health("token", json!({"hooks": {"transfers": {"backlog": 0, "delivered": 0, "reason": null}}}))
        .await;
    let scrape = http().get(scene.project.url("/metrics")).send().await.unwrap().text().await.unwrap();
    let (samples, labels) = (judge("metrics", &json!(scrape)), json!({"kind": "pipeline", "name": "token"}));
    for (name, value) in [
        ("ok", 1),
        ("scanned_height", 20),
        ("blocks_behind", 0),
        ("events", scene.expected().len()),
        ("rollbacks_total", 0),
    ] {
        assert!(
            samples.as_array().unwrap().contains(&json!([format!("counterfoil_{name}"), labels, value])),
            "{name} in {samples}"
        );
    }
    let rules = std::fs::read_to_string(repository().join("deploy/alerts.yml")).unwrap();
    let used = rules
        .split(|c: char| !c.is_alphanumeric() && c != '_')
        .filter(|word| word.starts_with("counterfoil_"));
    used.for_each(|name| {
        assert!(scrape.contains(&format!("\n{name}{{")) || name == "counterfoil_archive_failing", "{name}")
    });
    let mut promtool = std::process::Command::new(tool("prometheus").join("bin/promtool"));
    let tested =
        promtool.args(["test", "rules"]).arg(repository().join("deploy/alerts.test.yml")).output().unwrap();
    assert!(tested.status.success(), "{tested:?}");

    scene.project.write("broken.toml", "nope = 1");
    let refused = scene.project.run("run --log-format json --config broken.toml").await.expect(2, &[]).stderr;
    let log = running.stop().await.stderr + &refused;
    let lines = Vec::from_iter(log.lines().map(|line| line.parse::<Value>().unwrap()));
    assert!(
        lines.len() > 3
            && lines
                .iter()
                .all(|line| ["timestamp", "level", "message"].iter().all(|key| line[key].is_string())),
        "{log}"
    );
}

#[tokio::test]
async fn every_route_of_the_openapi_document_answers_as_it_says() {
    let (station, chain, _stacks) = crate::stacks::station_with_a_fork().await;
    let scene = Scene::new(Kind::Sqlite, busy_chain(100)).await;
    scene.chain_option("index = \"index\"");
    let _running = scene.follow().await;
    scene.fork(2, 3);
    scene.caught_up().await;
    let document = get_json(&scene.project.url("/openapi.json")).await.unwrap().1;
    let (mut answers, mut refusals) = (Vec::new(), BTreeSet::new());
    for (path, operations) in document["paths"].as_object().unwrap() {
        let is_stacks = path.contains("/v1/index") && !path.ends_with("/logs");
        let (project, name) = if is_stacks { (&station, "stacks") } else { (&scene.project, "main") };
        let id = if path.contains("blocks") { "2".into() } else { chain[1].txs[0].id().to_string() };
        let route = [
            ("{chain}", name),
            ("{pipeline}", "token"),
            ("{table}", "transfers"),
            ("{seconds}", "1700000100"),
            ("{id}", &id),
        ]
        .iter()
        .fold(path.clone(), |route, (name, value)| route.replace(name, value));
        let query = match path.rsplit('/').next().unwrap() {
            "events" if is_stacks => "event_type=print&tx_context=true",
            "logs" => "cursor=99:0",
            _ => "",
        };
        for (method, operation) in operations.as_object().unwrap() {
            let body = match path.rsplit('/').next().unwrap() {
                "feed" => r#"{"version": 1, "filter": {}, "next_height": 1}"#,
                "logs" => "{}",
                _ => r#"{"type": "evm", "fromBlock": 1, "toBlock": 2}"#,
            };
            for (query, body) in [(query, body), ("nope=1", "nope")] {
                let request = http().request(
                    method.to_uppercase().parse().unwrap(),
                    project.url(&format!("{route}?{query}")),
                );
                let response =
                    if method == "post" { request.body(body) } else { request }.send().await.unwrap();
                let (status, kind) = (
                    response.status().as_u16(),
                    response.headers()["content-type"].to_str().unwrap().to_owned(),
                );
                if body != "nope" {
                    assert!(
                        status == 200
                            && operation["responses"]["200"]["content"]
                                .get(kind.split(';').next().unwrap())
                                .is_some(),
                        "{route}: {status} {kind}"
                    );
                }
                refusals.insert(status);
                if kind == "application/json" {
                    answers.push(json!([
                        path,
                        method,
                        status,
                        response.text().await.unwrap().parse::<Value>().unwrap()
                    ]));
                }
            }
        }
    }
    assert!(
        judge("answers", &json!({"document": document, "answers": answers})).as_u64() > Some(45)
            && refusals.contains(&400)
    );
}

async fn status_of(
    project: &Project,
    method: &str,
    route: &str,
    headers: &[(&str, &str)],
) -> (u16, Option<String>) {
    let request = http().request(method.parse().unwrap(), project.url(route));
    let response = headers
        .iter()
        .fold(request, |request, (name, value)| request.header(*name, *value))
        .send()
        .await
        .unwrap();
    (
        response.status().as_u16(),
        response.headers().get("access-control-allow-origin").map(|origin| origin.to_str().unwrap().into()),
    )
}

#[tokio::test]
async fn a_token_guards_all_but_health_and_public_tables_and_an_upstream_sends_it() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(20)).await;
    scene.project.edit("listen = ", "token = \"s3cretkey\"\ncors = [\"https://App.example/\"]\nlisten = ");
    scene.chain_option("index = \"index\"");
    scene.project.append(&format!("{BALANCES}public = true\n"));
    let _running = scene.follow().await;
    let ask =
        async |route, headers: &[(&str, &str)]| status_of(&scene.project, "GET", route, headers).await.0;
    for route in ["/health", "/ready", "/pipelines/token/tables/balances", "/pipelines/token/events"] {
        assert_eq!(ask(route, &[]).await, 200, "{route}");
    }
    for route in [
        "/",
        "/status",
        "/metrics",
        "/openapi.json",
        "/v1/index/logs",
        "/pipelines/token/tables/transfers",
        "/pipelines/token/tables/%74ransfers",
    ] {
        let tries = [
            "Bearer s3cretke",
            "Bearer s3cretkey1",
            "Basic czNjcmV0a2V5",
            "Bearer s3cretkey",
            "Basic OnMzY3JldGtleQ==",
        ];
        for (authorization, status) in tries.into_iter().zip([401, 401, 401, 200, 200]) {
            assert_eq!(
                ask(route, &[("authorization", authorization)]).await,
                status,
                "{route} with {authorization}"
            );
        }
    }
    let (ours, route) = ("https://app.example", "/pipelines/token/tables/transfers");
    assert_eq!(
        status_of(&scene.project, "OPTIONS", route, &[("origin", ours)]).await,
        (204, Some(ours.into()))
    );
    assert_eq!(
        status_of(&scene.project, "GET", "/health", &[("origin", "https://app.example.org")]).await,
        (403, None)
    );

    let consumer = project();
    let upstream = format!(
        "upstream = {{ url = \"{}\", token = \"s3cretkey\" }}\nindex = \"index\"",
        scene.project.url("/chains/main")
    );
    consumer.configure(&chain_section("").replace("rpc = \"\"", &upstream));
    consumer.succeed("run --once").await;
    consumer.edit("s3cretkey", "s3cretkez");
    assert!(
        !consumer.run("run --once").await.expect(1, &["needs the server's token"]).stderr.contains("s3cret")
    );
}

/// Opens a connection and sends `start`.
async fn begin(port: u16, start: &[u8]) -> TcpStream {
    let mut socket = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    // The server may refuse, and close, before it has been sent everything.
    let _ = socket.write_all(start).await;
    socket
}

async fn answer(mut socket: TcpStream) -> String {
    let mut start = [0; 12];
    socket
        .read_exact(&mut start)
        .await
        .map_or("closed".into(), |_| String::from_utf8_lossy(&start[9..]).into())
}

#[tokio::test]
async fn oversized_slow_and_flooding_clients_are_turned_away_while_ingest_goes_on() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(20)).await;
    scene.chain_option("index = \"index\"");
    // With this few file handles, the server takes 150 connections.
    let mut command = std::process::Command::new("bash");
    command
        .args(["-c", "ulimit -n 600 && exec \"$0\" run", env!("CARGO_BIN_EXE_counterfoil")])
        .current_dir(scene.project.path(""));
    let (running, port) = (counterfoil_testkit::Running::start(&mut command), scene.project.port);
    scene.caught_up().await;
    let post = |bytes: usize| {
        format!("POST /v1/index/logs HTTP/1.1\r\nhost: localhost\r\ncontent-length: {bytes}\r\n\r\n")
    };
    assert_eq!(answer(begin(port, post(17 << 20).as_bytes()).await).await, "413");
    assert_eq!(answer(begin(port, (post(600_000) + &"0,".repeat(300_000)).as_bytes()).await).await, "413");
    assert_eq!(
        answer(
            begin(port, format!("GET /health HTTP/1.1\r\nx: {}\r\n\r\n", "x".repeat(200_000)).as_bytes())
                .await
        )
        .await,
        "431"
    );

    let (mut large, mut slow) = (Vec::new(), Vec::new());
    for _ in 0..40 {
        large.push(begin(port, (post(16 << 20) + &" ".repeat(15 << 20)).as_bytes()).await);
    }
    for _ in 0..200 {
        slow.push(begin(port, b"GET /health HTTP/1.1\r\n").await);
    }
    assert_eq!(answer(slow.pop().unwrap()).await, "503");
    scene.mine(5);
    scene.store.converge_on(&scene.node.chain()).await;
    let status = std::fs::read_to_string(format!("/proc/{}/status", running.id())).unwrap();
    let peak_kib: u64 =
        status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap();
    assert!(peak_kib < 400 << 10, "600 MiB were sent, and the server took {peak_kib} KiB");
    assert_eq!(
        (answer(slow.remove(0)).await, answer(large.remove(0)).await),
        ("closed".into(), "408".into())
    );
    eventually(async || get_json(&scene.project.url("/v1/index/logs")).await).await;
}
