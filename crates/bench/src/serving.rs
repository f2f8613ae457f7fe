//! The HTTP routes and the commands on a large table, the stream of commits, and a standby's takeover.

use crate::{
    http::{Client, LOAD_TIME, request_rate, scattered},
    measure::{built, median, peak_bytes, print_columns, process},
    sources::{BALANCES, Source, Sources, transfers_pipeline},
    transfers::{PER_BLOCK, chain},
};
use counterfoil_sim::{Node, TOKEN, transfers};
use counterfoil_testkit::{Kind, Project, Store, eventually};
use std::{
    sync::Arc,
    time::{Duration, Instant},
};

async fn figures(kind: Kind, events: u64) -> Vec<(&'static str, String)> {
    let (sources, store) = (Sources::new(chain(events)).await, Store::start(kind).await);
    let project =
        sources.project(Source::Index, &store, &(transfers_pipeline() + "indexes = [[\"to\"]]\n" + BALANCES));
    let millis =
        async |arguments: &[&str]| process(project.command(arguments)).await.wall.as_millis().to_string();
    let mut figures = vec![
        ("Rows", format!("{events} in {kind:?}")),
        ("`run --once`, with balances and an index, ms", millis(&["run", "--once"]).await),
        ("The same with nothing to do, ms", millis(&["run", "--once"]).await),
        ("`status`, ms", millis(&["status"]).await),
        ("`verify`, ms", millis(&["verify", "job"]).await),
        (
            "`init`, ms",
            millis(&["init", "-c", "new.toml", "--standard", "erc20", "--address", &TOKEN.to_string()]).await,
        ),
    ];
    let accounts: Arc<[String]> = store.query("SELECT account FROM balances").await.concat().into();
    let (running, blocks) = (project.spawn("run"), events / PER_BLOCK);
    Client::connect_when_up(project.port).await;
    let first_time = sources.node().chain().block(1).expect("a block").timestamp;
    let routes = [
        ("A row by its key, answers/s", "/pipelines/job/tables/events?block_number=HEIGHT&log_index=7"),
        ("An account's balance", "/pipelines/job/tables/balances?account=ACCOUNT"),
        ("An account's ten newest transfers", "/pipelines/job/tables/events?to=ACCOUNT&order=-&limit=10"),
        ("1,000 rows from a height", "/pipelines/job/tables/events?block_number.gte=HEIGHT&limit=1000"),
        ("200 logs from the index", "/v1/index/logs?from_height=HEIGHT"),
        ("A block from the feed", "/chains/main/feed"),
        ("A block as a Portal", "/datasets/main/stream"),
        ("The same, finalized", "/datasets/main/finalized-stream"),
        ("The Portal's `head`", "/datasets/main/head"),
        ("Its `finalized-head`", "/datasets/main/finalized-head"),
        ("Its `metadata`", "/datasets/main/metadata"),
        ("Its block at a time", "/datasets/main/timestamps/TIME/block"),
        ("The feed's heights", "/chains/main/feed?"),
        ("`/health`", "/health"),
        ("`/health/{name}`", "/health/job"),
        ("`/ready`", "/ready"),
        ("`/metrics`", "/metrics"),
        ("`/status`", "/status"),
        ("`/`", "/"),
        ("`/openapi.json`", "/openapi.json"),
    ];
    project.health("job", serde_json::json!({"state": "tailing"})).await;
    for (name, route) in routes {
        let accounts = accounts.clone();
        let request = move |number: u64| {
            let scattered = scattered(number);
            let (height, account) = (1 + scattered % blocks, &accounts[scattered as usize % accounts.len()]);
            let body = match route.rsplit('/').next() {
                Some("feed") => Some(format!(
                    r#"{{"version":1,"filter":[{{"address":"{TOKEN}"}}],"next_height":{height},"end_height":{height}}}"#
                )),
                Some("stream" | "finalized-stream") => Some(format!(
                    r#"{{"type":"evm","fromBlock":{height},"toBlock":{height},"fields":{{"log":{{"data":true,"topics":true}}}},"logs":[{{}}]}}"#
                )),
                _ => None,
            };
            let route = route.replace("HEIGHT", &height.to_string()).replace("ACCOUNT", account);
            (route.replace("TIME", &(first_time + 12 * (height - 1)).to_string()), body)
        };
        figures.push((name, format!("{:.0}", request_rate(project.port, request).await)));
    }
    figures.push((
        "The server's peak memory, MB",
        (peak_bytes(running.id()).unwrap_or(0) / 1_000_000).to_string(),
    ));
    running.stop().await;
    figures.push((
        "The floor of ten transfers: SQLite itself on one thread, queries/s",
        bare_look_ups(&store, &accounts),
    ));
    figures.push((
        "`rewind` of 100 blocks, ms",
        millis(&["rewind", "job", "--yes", "--to", &(blocks - 100).to_string()]).await,
    ));
    figures.push(("`reset`, ms", millis(&["reset", "job", "--yes"]).await));
    figures
}

fn bare_look_ups(store: &Store, accounts: &[String]) -> String {
    if store.kind != Kind::Sqlite {
        return String::new();
    }
    let database = rusqlite::Connection::open(store.path()).expect("the database");
    let sql = "SELECT * FROM events WHERE \"to\" = ? ORDER BY block_number DESC, log_index DESC LIMIT 10";
    let (mut query, began_at) = (database.prepare(sql).expect("the table"), Instant::now());
    let accounts = accounts.iter().cycle().step_by(7919).take_while(|_| began_at.elapsed() < LOAD_TIME);
    let queries =
        accounts.map(|account| query.query_map([account], |_| Ok(())).expect("a query").count()).count();
    format!("{:.0}", queries as f64 / LOAD_TIME.as_secs_f64())
}

pub async fn routes() {
    print_columns(&[
        figures(Kind::Sqlite, 1_000_000).await,
        figures(Kind::Sqlite, 10_000_000).await,
        figures(Kind::Postgres, 1_000_000).await,
    ]);
}

/// A project whose pipeline follows a short chain, with this `option` in that chain's section.
async fn following(kind: Kind, option: &str) -> (Node, Store, Project) {
    let (node, store) = (Node::start(chain(400)).await.expect("a node"), Store::start(kind).await);
    let mut project = Project::new(built("counterfoil"));
    project.configure(&format!(
        "[chains.main]\nkind = \"evm\"\nrpc = \"{}\"\n{option}\n{}",
        node.url(),
        transfers_pipeline()
    ));
    project.environment = vec![("SINK".into(), store.sink())];
    (node, store, project)
}

/// From a block at the node, which is polled every millisecond, to its `commit` at the first and the last listener.
pub async fn listeners() {
    println!("| Listeners of `/events` | The first hears, ms | The last hears, ms |\n|--:|--:|--:|");
    for count in [1, 1000, 10_000] {
        let (node, _store, project) = following(Kind::Sqlite, "poll_interval_ms = 1").await;
        let (running, mut clients, mut times) = (project.spawn("run"), Vec::new(), Vec::new());
        running.logs("caught up").await;
        for _ in 0..count {
            let mut client = Client::connect(project.port).await;
            client.listen("/pipelines/job/events").await;
            clients.push(client);
        }
        for _ in 0..21 {
            let began_at = Instant::now();
            node.change(|chain| _ = chain.mine(1, &transfers(1..=1, 2)));
            let mut heard = Vec::new();
            for client in &mut clients {
                client.hear("commit").await;
                heard.push(began_at.elapsed());
            }
            times.push([heard[0], heard[count - 1]]);
        }
        let [first, last] =
            [0, 1].map(|which| median(times.iter().map(|time| time[which])).as_secs_f64() * 1e3);
        println!("| {count} | {first:.1} | {last:.1} |");
    }
}

/// From the signal to the writer, to the row of a block that was mined at that moment.
pub async fn standby() {
    println!(
        "| A standby's takeover, ms: median and longest of 5 | After SIGTERM | After `kill -9` |\n|---|--:|--:|"
    );
    for kind in [Kind::Sqlite, Kind::Postgres] {
        let (node, store, project) = following(kind, "").await;
        let (mut writer, mut cells) = (project.spawn("run"), Vec::new());
        writer.logs("caught up").await;
        for signal in ["TERM", "KILL"] {
            let mut times = Vec::new();
            for turn in 0..5 {
                let standby = project.spawn("run --standby");
                standby.logs("standing by").await;
                tokio::time::sleep(Duration::from_millis(170 * turn)).await;
                let began_at = Instant::now();
                writer.signal(signal);
                std::mem::replace(&mut writer, standby).finish().await;
                node.change(|chain| _ = chain.mine(1, &transfers(1..=1, 2)));
                let sql = format!("SELECT 1 FROM events WHERE block_number = {}", node.chain().tip_height());
                eventually(async || store.query(&sql).await.pop().ok_or("no row yet".into())).await;
                times.push(began_at.elapsed().as_millis());
            }
            cells.push(format!("{}, {}", median(times.iter().copied()), times.iter().max().unwrap_or(&0)));
        }
        println!("| {kind:?} | {} |", cells.join(" | "));
    }
}
