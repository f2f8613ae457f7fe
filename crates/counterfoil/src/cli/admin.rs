//! `rewind` and `reset`.

use crate::{
    Exit,
    config::{Config, Mistake},
    say,
};
use clap::Args;
use counterfoil::{
    Checkpoint, Error, Failure,
    sinks::{Destination, TableSink, Tables},
};
use std::path::Path;

#[derive(Args)]
pub struct Target {
    /// The pipeline
    name: String,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
    /// The pipeline's sink, if it is not in a config
    #[arg(long)]
    sink: Option<String>,
    /// Its PostgreSQL schema
    #[arg(long, requires = "sink")]
    schema: Option<String>,
}

/// A pipeline's sink, and what is stored there.
struct Opened {
    target: Target,
    locator: String,
    destination: Destination,
    sink: Box<dyn TableSink>,
}

impl Opened {
    fn new(config_path: &Path, target: Target) -> Result<Self, Exit> {
        let (destination, locator) = match &target.sink {
            Some(text) => {
                let mut destination = Destination::parse(text, Path::new(""))
                    .map_err(|error| Mistake::new(format!("--sink: {error}")))?;
                if let Destination::Postgres { schema, .. } = &mut destination {
                    schema.clone_from(&target.schema);
                }
                (destination, None)
            }
            None => {
                let config = Config::load(config_path)?;
                (config.pipeline(&target.name)?.sink.clone(), Some(config.locator))
            }
        };
        let sink = destination.open(Tables::default()).map_err(|error| Exit::Failed(error.to_string()))?;
        Ok(Self { target, locator: locator.unwrap_or_else(|| sink.profile().locator), destination, sink })
    }

    fn failure(&self, error: Error) -> Failure {
        Failure { pipeline: self.target.name.clone(), locator: self.locator.clone(), error }
    }

    async fn stored(&mut self) -> Result<Option<Checkpoint>, Failure> {
        self.sink.load(&self.target.name).await.map_err(|error| self.failure(error))
    }

    fn confirm(&self, question: &str) -> Result<(), Exit> {
        if self.target.yes {
            return Ok(());
        }
        eprint!("{question} [y/N] ");
        let answer = std::io::stdin().lines().next().and_then(Result::ok).unwrap_or_default();
        match answer.trim().to_lowercase().as_str() {
            "y" | "yes" => Ok(()),
            _ => Err(Exit::Failed("not confirmed, so nothing was changed. Answer `y`, or pass --yes".into())),
        }
    }
}

pub async fn rewind(config_path: &Path, target: Target, height: u64) -> Result<(), Exit> {
    let mut opened = Opened::new(config_path, target)?;
    let name = opened.target.name.clone();
    let reaches_above = |stored: &Checkpoint| {
        stored.cursor().height().max(stored.trail.finalized().map(|block| block.height)) > Some(height)
    };
    let Some(stored) = opened.stored().await?.filter(reaches_above) else {
        say(format!("{name} holds nothing above block {height}"));
        return Ok(());
    };
    opened
        .confirm(&format!("Delete the rows of `{name}` above block {height} from {}?", opened.destination))?;
    let rewound = opened.sink.rewind(&stored, height).await.map_err(|error| opened.failure(error))?;
    let undone = stored.trail.tally().events.saturating_sub(rewound.trail.tally().events);
    let receipt = rewound.receipt().map_or("none".into(), |receipt| receipt.to_string());
    say(format!("{name}: undid {undone} events. The checkpoint is now {receipt}"));
    Ok(())
}

pub async fn reset(config_path: &Path, target: Target) -> Result<(), Exit> {
    let mut opened = Opened::new(config_path, target)?;
    let name = opened.target.name.clone();
    let Some(stored) = opened.stored().await? else {
        say(format!("{name} has nothing stored in {}", opened.destination));
        return Ok(());
    };
    let tables: Vec<_> = stored.question.tables.iter().map(|table| table.name.as_str()).collect();
    let (tables, events) = (tables.join(", "), stored.trail.tally().events);
    opened.confirm(&format!(
        "Drop the tables of `{name}` ({tables}) and their {events} events from {}?",
        opened.destination
    ))?;
    opened.sink.reset(&stored).await.map_err(|error| opened.failure(error))?;
    say(format!("{name}: dropped {tables}. The next run starts over"));
    Ok(())
}
