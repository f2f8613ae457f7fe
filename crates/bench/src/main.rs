//! The benchmarks. Run them with `scripts/bench [NAME...]`, on Linux. Each prints a Markdown table whose
//! rows were measured side by side.

mod cost;
mod floors;
mod http;
mod index;
mod matrix;
mod measure;
mod peers;
mod serving;
mod shapes;
mod soak;
mod sources;
mod stacks;
mod transfers;
mod undo;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const NAMES: [&str; 15] = [
    "matrix",
    "floors",
    "envio",
    "shapes",
    "portal",
    "providers",
    "cost",
    "handler",
    "undo",
    "routes",
    "listeners",
    "standby",
    "layouts",
    "index",
    "stacks",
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
            "matrix" => matrix::every_source_and_sink().await,
            "floors" => matrix::floors().await,
            "envio" => peers::envio().await,
            "shapes" => shapes::run().await,
            "routes" => serving::routes().await,
            "listeners" => serving::listeners().await,
            "standby" => serving::standby().await,
            "handler" => transfers::handler().await,
            "soak" => soak::run().await,
            "undo" => undo::run().await,
            "layouts" => index::layouts().await,
            "index" => index::run(&[5_000_000, 50_000_000]).await,
            "stacks" => stacks::run().await,
            "portal" => transfers::portal().await,
            "cost" => cost::run().await,
            "providers" => transfers::providers().await,
            _ => panic!("there is no benchmark `{name}`; there are {NAMES:?} and `soak`"),
        }
    }
}
