//! `init`: from an address and an ABI to a config.

use crate::{
    Exit,
    config::{self, Config, Mistake},
    say,
};
use clap::{Args, ValueEnum};
use counterfoil::{
    Error,
    evm::{Abi, Rpc, Signature, parse_address},
    primitives::Address,
    sinks::Destination,
};
use heck::ToSnakeCase;
use std::{
    fs::OpenOptions,
    io::{IsTerminal, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};
use toml::Value;

/// The config's JSON Schema.
pub const SCHEMA: &str = include_str!("config/schema.json");
const SCHEMA_FILE: &str = "counterfoil.schema.json";

#[derive(Args)]
pub struct Options {
    /// The contract
    #[arg(long)]
    address: Option<String>,
    /// Its ABI: a JSON array, a Hardhat or Foundry artifact, Etherscan's reply, or Solidity
    #[arg(long, value_name = "FILE", conflicts_with = "standard")]
    abi: Option<String>,
    /// The standard that it follows, in place of an ABI
    #[arg(long, value_parser = parse_standard, value_name = "erc20|erc721|erc1155")]
    standard: Option<Standard>,
    /// The node's JSON-RPC URL [default: ${RPC_URL}]
    #[arg(long, value_name = "URL")]
    rpc: Option<String>,
    /// An event to copy; repeat for several [default: all]
    #[arg(long, value_name = "NAME")]
    event: Vec<String>,
    /// The pipeline's name [default: the ABI's file, or the standard]
    #[arg(long)]
    name: Option<String>,
    /// Where the rows go [default: sqlite:NAME.db]
    #[arg(long)]
    sink: Option<String>,
    /// The first height, a date, or `latest` [default: the contract's deployment]
    #[arg(long, value_name = "HEIGHT")]
    from: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Standard {
    Erc20,
    Erc721,
    Erc1155,
}

fn parse_standard(text: &str) -> Result<Standard, String> {
    Standard::from_str(&text.trim().replace(['-', ' '], ""), true)
        .map_err(|_| "the standards are erc20, erc721 and erc1155".into())
}

impl Standard {
    /// The pipeline's name, and each table with its event.
    fn tables(self) -> (&'static str, &'static [(&'static str, &'static str)]) {
        match self {
            Self::Erc20 => (
                "token",
                &[
                    ("transfers", "Transfer(address indexed from, address indexed to, uint256 value)"),
                    ("approvals", "Approval(address indexed owner, address indexed spender, uint256 value)"),
                ],
            ),
            Self::Erc721 => (
                "collection",
                &[
                    (
                        "transfers",
                        "Transfer(address indexed from, address indexed to, uint256 indexed tokenId)",
                    ),
                    (
                        "approvals",
                        "Approval(address indexed owner, address indexed approved, uint256 indexed tokenId)",
                    ),
                    (
                        "operators",
                        "ApprovalForAll(address indexed owner, address indexed operator, bool approved)",
                    ),
                ],
            ),
            Self::Erc1155 => (
                "items",
                &[
                    (
                        "transfers",
                        "TransferSingle(address indexed operator, address indexed from, address indexed to, uint256 id, uint256 value)",
                    ),
                    (
                        "batch_transfers",
                        "TransferBatch(address indexed operator, address indexed from, address indexed to, uint256[] ids, uint256[] values)",
                    ),
                    (
                        "operators",
                        "ApprovalForAll(address indexed account, address indexed operator, bool approved)",
                    ),
                    ("uris", "URI(string value, uint256 indexed id)"),
                ],
            ),
        }
    }

    /// What follows from its transfers: a section of the config, and a query.
    fn derived(self, name: &str) -> Option<(String, &'static str)> {
        Some(match self {
            Self::Erc20 => (
                format!(
                    "\n# A table (account, total). The zero address, which mints, ends below zero.\n[pipelines.{name}.sums.balances]\n\
                     keys = [\"account\"]\nterms = [\n  {{ table = \"transfers\", by = [\"to\"], add = \"value\" }},\n  \
                     {{ table = \"transfers\", by = [\"from\"], subtract = \"value\" }},\n]\n"
                ),
                "SELECT account, total FROM balances LIMIT 10",
            ),
            Self::Erc721 => (
                format!(
                    "\n# Each token's newest transfer, whose `to` is its owner.\n[pipelines.{name}.latest.owners]\ntable = \"transfers\"\nkeys = [\"token_id\"]\n"
                ),
                "SELECT \"to\" AS owner, count(*) AS tokens FROM owners GROUP BY \"to\" ORDER BY tokens DESC LIMIT 10",
            ),
            Self::Erc1155 => return None,
        })
    }
}

/// Asks on a terminal, until `check` takes the answer.
fn ask(question: &str, check: impl Fn(&str) -> Result<(), String>) -> Option<String> {
    while std::io::stdin().is_terminal() {
        eprint!("{question}: ");
        let answer = std::io::stdin().lines().next()?.ok()?;
        match check(answer.trim()) {
            Ok(()) => return Some(answer.trim().to_owned()).filter(|answer| !answer.is_empty()),
            Err(complaint) => eprintln!("{complaint}"),
        }
    }
    None
}

fn read_abi(path: &str) -> Result<Abi, String> {
    Abi::parse(&config::read(path.as_ref()).map_err(|error| format!("cannot read {path}: {error}"))?)
}

pub async fn run(path: &Path, mut options: Options) -> Result<(), Exit> {
    if path.symlink_metadata().is_ok() {
        return Err(Exit::Failed(format!(
            "{} already exists, and was left as it is. Name another file with --config",
            path.display()
        )));
    }
    let address = options
        .address
        .take()
        .or_else(|| ask("The contract's address", |text| parse_address(text).map(drop)));
    let address = parse_address(&address.ok_or_else(|| Mistake::new("give the contract with --address"))?)
        .map_err(Mistake::new)?;
    if options.abi.is_none() && options.standard.is_none() {
        let check = |text: &str| parse_standard(text).map(drop).or_else(|_| read_abi(text).map(drop));
        let answer = ask("Its ABI's file, or erc20, erc721 or erc1155", check);
        let answer = answer
            .ok_or_else(|| Mistake::new("give the contract's events with --abi FILE, or with --standard"))?;
        options.standard = parse_standard(&answer).ok();
        options.abi = options.standard.is_none().then_some(answer);
    }
    let check = |url: &str| {
        if url.is_empty() { Ok(()) } else { Rpc::new(url).map(drop).map_err(|error| error.to_string()) }
    };

    let directory = path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
    let preset = config::variable("RPC_URL", &directory.join(".env")).ok();
    if options.rpc.is_none() && preset.is_none() {
        options.rpc = ask("A node's JSON-RPC URL (or nothing, to set RPC_URL later)", check);
    }
    let draft = Draft::new(&options, address, directory).map_err(Mistake::new)?;
    let start = options.start(address, options.rpc.as_ref().or(preset.as_ref())).await?;
    // A URL with a password or a key stays out of the config.
    let mut secrets = String::new();
    let mut concealed = |variable: &str, url: &str, is_secret: bool| {
        secrets.extend(is_secret.then(|| format!("{variable}='{}'\n", url.trim().replace('\'', "%27"))));
        if is_secret { format!("${{{variable}}}") } else { url.trim().to_owned() }
    };
    let rpc = options.rpc.as_deref().map(|url| {
        concealed(
            "RPC_URL",
            url,
            url.trim_end_matches('/').matches('/').count() > 2 || url.contains(['@', '?']),
        )
    });
    let sink = concealed(
        "SINK_URL",
        &draft.sink,
        draft.sink.contains("://")
            && (draft.sink.matches(':').count() > 1 && draft.sink.contains('@') || draft.sink.contains('?')),
    );
    Config::parse(&draft.text("http://localhost", &draft.sink, &start), directory)?;

    let failed = |file: &Path, error| Exit::Failed(format!("cannot write {}: {error}", file.display()));
    create(path, &draft.text(rpc.as_deref().unwrap_or("${RPC_URL}"), &sink, &start), 0o666)
        .map_err(|error| failed(path, error))?;
    // An editor does as well with a schema that is there already.
    let _ = create(&directory.join(SCHEMA_FILE), SCHEMA, 0o666);
    say(format!("Wrote {}.", path.display()));
    let variables = Vec::from_iter(secrets.lines().filter_map(|line| line.split('=').next())).join(" and ");
    match (!secrets.is_empty()).then(|| create(&directory.join(".env"), &secrets, 0o600)) {
        Some(Ok(())) => say(format!("Wrote .env, with {variables}. Keep it out of version control.")),
        Some(Err(_)) => {
            say(format!("The file .env was left as it is. Set {variables} there, or in the environment."))
        }
        None if rpc.is_none() && preset.is_none() => {
            say("Set RPC_URL in the environment, or in a file .env beside it.")
        }
        None => {}
    }
    let locator = if path == Path::new(config::DEFAULT_PATH) {
        String::new()
    } else {
        format!(" --config {}", path.display())
    };
    say(format!("\nStart it with `counterfoil run{locator}`, and then try:\n"));
    draft.queries.iter().for_each(|query| say(format!("  {query};")));
    Ok(())
}

fn create(path: &Path, text: &str, mode: u32) -> std::io::Result<()> {
    OpenOptions::new().write(true).create_new(true).mode(mode).open(path)?.write_all(text.as_bytes())
}

impl Options {
    /// The value of `start_height`, with its comment.
    async fn start(&self, address: Address, rpc: Option<&String>) -> Result<String, Exit> {
        if let Some(given) = &self.from {
            return Ok(config::parse_height(given)
                .map_or_else(|_| Value::from(given.trim()).to_string(), |height| height.to_string()));
        }
        let node = rpc.map(|url| Rpc::new(url)).transpose().map_err(Mistake::new)?;
        let found = match node {
            Some(node) => node.deployment_height(address).await,
            None => Ok(None),
        };
        Ok(match found {
            Ok(Some(height)) => format!("{height}   # where the contract was deployed"),
            Err(error @ Error::Refused(_)) => return Err(Exit::Failed(error.to_string())),
            Ok(None) | Err(_) => {
                found.err().inspect(|error| eprintln!("{error}"));
                eprintln!(
                    "The contract's deployment block was not found, so the config starts at block 0. Set it to save time."
                );
                "0   # the contract's deployment block would save time".into()
            }
        })
    }
}

/// All of a config but what depends on the node.
struct Draft {
    name: String,
    sink: String,
    /// The sections of its tables.
    tables: String,
    queries: Vec<String>,
}

impl Draft {
    fn new(options: &Options, address: Address, directory: &Path) -> Result<Self, String> {
        let (mut name, mut abi_line) = (String::new(), String::new());
        let mut tables: Vec<(String, String)> = Vec::new();
        if let Some(path) = &options.abi {
            let (abi, file) = (read_abi(path)?, Path::new(path));
            let chosen: Vec<_> =
                options.event.iter().map(|event| abi.event(event)).collect::<Result<_, _>>()?;
            let is_chosen = |event: &&Signature| {
                chosen.is_empty() || chosen.iter().any(|chosen| chosen.to_string() == event.to_string())
            };
            tables.extend(abi.events().filter(is_chosen).map(|event| {
                let is_overloaded = abi.event(event.name()).is_err();
                (abi.table_name(event), if is_overloaded { event.to_string() } else { event.name().into() })
            }));
            name = file.file_prefix().unwrap_or_default().to_string_lossy().to_snake_case();
            let [whole, folder] = [file, directory].map(|path| path.canonicalize().unwrap_or(path.into()));
            abi_line = format!(
                "abi = {}\n",
                Value::from(&*whole.strip_prefix(folder).unwrap_or(&whole).to_string_lossy())
            );
        }
        if let Some((default_name, known)) = options.standard.map(Standard::tables) {
            let abi = Abi::parse(&Vec::from_iter(known.iter().map(|(_, event)| *event)).join("\n"))?;
            let chosen: Vec<_> = options
                .event
                .iter()
                .map(|event| Ok(abi.event(event)?.to_string()))
                .collect::<Result<_, String>>()?;
            let known = known
                .iter()
                .filter(|(_, event)| chosen.is_empty() || chosen.iter().any(|chosen| chosen == event));
            tables.extend(known.map(|&(table, event)| (table.into(), event.into())));
            name = default_name.into();
        }
        let name = options
            .name
            .clone()
            .or(counterfoil::table::check_name(&name).ok().map(|()| name))
            .unwrap_or("contract".into());
        counterfoil::table::check_name(&name)?;
        let sink = options.sink.clone().unwrap_or_else(|| format!("sqlite:{name}.db"));
        let takes_sums = !matches!(
            Destination::parse(&sink, directory).map_err(|error| error.to_string())?,
            Destination::Parquet(_)
        );
        let (first, _) = tables.first().ok_or("the ABI has no event that can be used")?;
        let mut queries = vec![
            format!("SELECT * FROM \"{first}\" ORDER BY block_number DESC, log_index DESC LIMIT 10"),
            format!(
                "SELECT date(block_timestamp) AS day, count(*) FROM \"{first}\" GROUP BY day ORDER BY day"
            ),
        ];
        let section = |(table, event): &(String, String)| {
            format!(
                "\n[pipelines.{name}.tables.{table}]\naddress = \"{address}\"\n{abi_line}event = {}\n",
                Value::from(event.as_str())
            )
        };
        let mut text = String::from_iter(tables.iter().map(section));
        if let Some((derived, query)) = options
            .standard
            .filter(|_| takes_sums && first == "transfers")
            .and_then(|standard| standard.derived(&name))
        {
            text += &derived;
            queries.push(query.into());
        }
        Ok(Self { name, sink, tables: text, queries })
    }

    fn text(&self, rpc: &str, sink: &str, start: &str) -> String {
        let (Self { name, tables, .. }, rpc, sink) = (self, Value::from(rpc), Value::from(sink));
        let queries = String::from_iter(self.queries.iter().map(|query| format!("#   {query};\n")));
        format!(
            "#:schema ./{SCHEMA_FILE}\n\n[chains.main]\nkind = \"evm\"\n\
             # A list of URLs gives failover. ${{NAME}} comes from the environment, or from .env.\nrpc = {rpc}\n\
             # A height, a date or \"latest\". Lower it later, and only what is missing is read.\nstart_height = {start}\n\n\
             [pipelines.{name}]\nchain = \"main\"\n\
             # Or postgres://user@host/db, clickhouse://user@host:8123/db, or parquet:DIR, which keeps only events.\nsink = {sink}\n\n\
             # One table for each event. Add a table or an address at any time. A table also takes\n\
             #   where = {{ to = \"0x…\" }}   rename = {{ from = \"sender\" }}   indexes = [[\"to\"]]\n{tables}\n# Try:\n{queries}"
        )
    }
}
