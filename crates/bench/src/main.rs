//! The benchmarks. Run them with `scripts/bench [NAME...]`, on Linux. Each prints a Markdown table whose
//! rows were measured side by side.

mod http;
mod index;
mod measure;
mod stacks;
mod transfers;
mod undo;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const NAMES: [&str; 11] = [
    "sqlite",
    "postgres",
    "clickhouse",
    "parquet",
    "balances",
    "undo",
    "layouts",
    "index",
    "stacks",
    "portal",
    "providers",
];

#[tokio::main]
async fn main() {
    let mut names: Vec<_> = std::env::args().skip(1).collect();
    if let [flag, url] = &names[..]
        && flag == transfers::STREAM_ONLY
    {
        return transfers::stream_only(url).await;
    }
    if names.is_empty() {
        names = NAMES.map(String::from).into();
    }
    for name in names {
        println!("\n## {name}\n");
        match name.as_str() {
            "sqlite" => transfers::sqlite().await,
            "postgres" => transfers::postgres().await,
            "clickhouse" => transfers::clickhouse().await,
            "parquet" => transfers::parquet().await,
            "balances" => transfers::balances().await,
            "undo" => undo::run().await,
            "layouts" => index::layouts().await,
            "index" => index::run(&[5_000_000, 50_000_000]).await,
            "index-small" => index::run(&[5_000_000]).await,
            "stacks" => stacks::run().await,
            "portal" => transfers::portal().await,
            "providers" => transfers::providers().await,
            _ => panic!("there is no benchmark `{name}`; there are {NAMES:?}"),
        }
    }
}
