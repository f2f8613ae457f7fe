//! The `counterfoil` command: config and wiring, on the library's own API.

mod admin;
mod config;
mod demo;
mod import;
mod init;
mod notify;
mod run;
mod status;
mod verify;

use clap::{Args, Parser, Subcommand};
use config::{Config, Mistake};
use counterfoil::{Failure, RunError};
use std::{io::Write, path::PathBuf, process::ExitCode};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Copies the chain events that you care about into your own database, exactly once.
#[derive(Parser)]
#[command(version)]
struct Cli {
    /// The config file
    #[arg(long, short, global = true, value_name = "FILE", default_value = config::DEFAULT_PATH)]
    config: PathBuf,
    /// How to write the log
    #[arg(long, global = true, value_name = "FORMAT", default_value = "text", value_parser = ["text", "json"])]
    log_format: String,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run everything in the config, or one table given by --rpc and --event
    Run {
        #[command(flatten)]
        mode: run::Mode,
        #[command(flatten)]
        one_table: OneTable,
    },
    /// Run against built-in simulated chains, with forks and a contract that goes quiet
    Demo(demo::Options),
    /// Write a config for a contract, from its ABI or its standard
    Init(init::Options),
    /// Print the config's JSON Schema, for editors
    Schema,
    /// Show receipts and heights, and what a run would do with each table
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Compare what is stored with its source, or with another
    Verify(verify::Options),
    /// Undo a pipeline or an index above a height
    Rewind {
        #[command(flatten)]
        target: admin::Target,
        /// The last height to keep
        #[arg(long, value_name = "HEIGHT", value_parser = config::parse_height)]
        to: u64,
    },
    /// Drop a pipeline's tables and its receipt, or an index
    Reset {
        #[command(flatten)]
        target: admin::Target,
        /// Only this table and those that are made from it; repeat for several
        #[arg(long, conflicts_with = "index", value_delimiter = ',')]
        table: Vec<String>,
    },
    /// Load recorded blocks into a chain's index
    Import {
        /// The chain
        chain: String,
        /// A file with a block on each line, gzipped or plain
        file: PathBuf,
    },
}

/// One table with no config file. The table and its pipeline are named for the event.
#[derive(Args)]
#[command(next_help_heading = "One table, with no config")]
struct OneTable {
    /// The node's JSON-RPC URL
    #[arg(long, value_name = "URL", requires = "event", conflicts_with = "config")]
    rpc: Option<String>,
    /// The contract; repeat for several, or leave out for every contract
    #[arg(long, value_name = "ADDRESS", requires = "rpc", value_delimiter = ',')]
    address: Vec<String>,
    /// The event, such as "Transfer(address indexed from, address indexed to, uint256 value)"
    #[arg(long, value_name = "SIGNATURE", requires = "rpc")]
    event: Option<String>,
    /// The first height, a date, or `latest` [default: 0]
    #[arg(long, value_name = "HEIGHT", requires = "rpc", value_parser = config::parse_start)]
    from: Option<counterfoil::Start>,
    /// The last height [default: follow the chain]
    #[arg(long, value_name = "HEIGHT", requires = "rpc", value_parser = config::parse_height)]
    to: Option<u64>,
    /// Where the rows go [default: sqlite:EVENT.db]
    #[arg(long, requires = "rpc")]
    sink: Option<String>,
    /// Where to serve health [default: 127.0.0.1:3800]
    #[arg(long, value_name = "ADDRESS", requires = "rpc")]
    listen: Option<String>,
}

/// Why the command failed, by its exit code.
#[derive(Debug, thiserror::Error)]
enum Exit {
    /// 2
    #[error(transparent)]
    Mistake(#[from] Mistake),
    /// 1
    #[error("{0}")]
    Failed(String),
    /// 1, and the cause has been shown.
    #[error("see above")]
    Reported,
}

impl From<RunError> for Exit {
    fn from(error: RunError) -> Self {
        match error {
            RunError::Failed(_) => Self::Reported,
            RunError::Listen(..) | RunError::Unguarded(_) => Self::Failed(error.to_string()),
        }
    }
}

impl From<Failure> for Exit {
    fn from(failure: Failure) -> Self {
        Self::Failed(format!("{}: {failure}", failure.pipeline))
    }
}

/// Prints a line on standard output. Unlike `println!`, it does not panic when the reader has gone.
fn say(line: impl std::fmt::Display) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

async fn execute(cli: Cli) -> Result<(), Exit> {
    match cli.command {
        Command::Run { mode, one_table } => {
            let config = if one_table.rpc.is_some() {
                Config::for_one_table(one_table)?
            } else {
                Config::load(&cli.config)?
            };
            run::run(&config, mode, counterfoil::shutdown_on_signal()).await
        }
        Command::Demo(options) => demo::run(options).await,
        Command::Status { json } => status::show(&Config::load(&cli.config)?, json).await,
        Command::Rewind { target, to } => admin::rewind(&cli.config, target, to).await,
        Command::Import { chain, file } => import::run(&Config::load(&cli.config)?, &chain, &file).await,
        Command::Verify(options) => verify::run(&Config::load(&cli.config)?, &options).await,
        Command::Reset { target, table } => admin::reset(&cli.config, target, table).await,
        Command::Init(options) => init::run(&cli.config, options).await,
        Command::Schema => {
            say(init::SCHEMA.trim_end());
            Ok(())
        }
    }
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let logs_json = cli.log_format == "json";
    if logs_json {
        counterfoil::init_json_logging()
    } else {
        counterfoil::init_logging()
    }
    let runtime = tokio::runtime::Runtime::new().expect("the system can start threads");
    let outcome = runtime.block_on(execute(cli));
    // Every commit has finished, so a call that is still stuck, such as a name look-up, may be left behind.
    runtime.shutdown_background();
    let Err(exit) = outcome else { return ExitCode::SUCCESS };
    match &exit {
        Exit::Reported => {}
        _ if logs_json => tracing::error!("{exit}"),
        _ => _ = writeln!(std::io::stderr(), "error: {exit}"),
    }
    ExitCode::from(if matches!(exit, Exit::Mistake(_)) { 2 } else { 1 })
}
