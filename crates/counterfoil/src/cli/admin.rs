//! `rewind` and `reset`, of a pipeline or an index.

use crate::{
    Exit,
    config::{Config, Mistake},
    say,
};
use clap::Args;
use counterfoil::{
    Checkpoint, Error, Failure,
    index::Index,
    sinks::{Destination, TableSink, Tables},
};
use std::path::Path;

#[derive(Args)]
pub struct Target {
    /// The pipeline, or the chain whose index is meant
    name: String,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
    /// The index is meant, though a pipeline has the same name
    #[arg(long, conflicts_with = "sink")]
    index: bool,
    /// The pipeline's sink, if it is not in a config
    #[arg(long)]
    sink: Option<String>,
    /// Its PostgreSQL schema
    #[arg(long, requires = "sink")]
    schema: Option<String>,
}

enum Store {
    Sink(Box<dyn TableSink>),
    Index(Index),
}

/// What the command is about.
struct Opened {
    target: Target,
    locator: String,
    /// Where the store is, for people.
    place: String,
    store: Store,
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
                match config.pipeline(&target.name) {
                    Ok(pipeline) if !target.index => (pipeline.sink.clone(), Some(config.locator)),
                    Err(mistake) if !target.index && !config.chains.contains_key(&target.name) => {
                        return Err(mistake.into());
                    }
                    _ => {
                        let (index, locator) =
                            (config.index(&target.name)?.1.clone(), config.index_locator(&target.name));
                        return Ok(Self {
                            target,
                            locator,
                            place: format!("the index in {}", index.folder().display()),
                            store: Store::Index(index),
                        });
                    }
                }
            }
        };
        let sink = destination.open(Tables::default()).map_err(|error| Exit::Failed(error.to_string()))?;
        Ok(Self {
            target,
            locator: locator.unwrap_or_else(|| sink.profile().locator),
            place: destination.to_string(),
            store: Store::Sink(sink),
        })
    }

    fn failure(&self, error: Error) -> Failure {
        Failure { pipeline: self.target.name.clone(), locator: self.locator.clone(), error }
    }

    async fn stored(&mut self) -> Result<Option<Checkpoint>, Error> {
        match &mut self.store {
            Store::Sink(sink) => sink.load(&self.target.name).await,
            Store::Index(index) => index.stored(),
        }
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
    let Some(stored) = opened.stored().await.map_err(|error| opened.failure(error))?.filter(reaches_above)
    else {
        say(format!("{name} holds nothing above block {height}"));
        return Ok(());
    };
    opened.confirm(&format!("Delete the events of `{name}` above block {height} from {}?", opened.place))?;
    let rewound = match &mut opened.store {
        Store::Sink(sink) => sink.rewind(&stored, height).await,
        Store::Index(index) => {
            index.rewind(height).await.and_then(|rewound| rewound.ok_or_else(|| Error::stale_writer(&name)))
        }
    };
    let rewound = rewound.map_err(|error| opened.failure(error))?;
    let undone = stored.trail.tally().events.saturating_sub(rewound.trail.tally().events);
    let receipt = rewound.receipt().map_or("none".into(), |receipt| receipt.to_string());
    say(format!("{name}: undid {undone} events. The checkpoint is now {receipt}"));
    Ok(())
}

pub async fn reset(config_path: &Path, target: Target, only: Vec<String>) -> Result<(), Exit> {
    let mut opened = Opened::new(config_path, target)?;
    let name = opened.target.name.clone();
    let stored = match opened.stored().await {
        Ok(None) => {
            say(format!("{name} has nothing stored in {}", opened.place));
            return Ok(());
        }
        // A reset is the last cure for a damaged index.
        Err(Error::Damaged(_)) if matches!(opened.store, Store::Index(_)) => None,
        stored => stored.map_err(|error| opened.failure(error))?,
    };
    let mut tables =
        Vec::from_iter(stored.iter().flat_map(|stored| stored.question.table_names()).map(str::to_owned));
    if let Some(unknown) = only.iter().find(|table| !tables.contains(table)) {
        return Err(Exit::Failed(format!(
            "{name} has no stored table `{unknown}`; it has {}",
            tables.join(", ")
        )));
    }
    if let Some(stored) = stored.as_ref().filter(|_| !only.is_empty()) {
        if stored.question.coverage.is_empty() {
            return Err(Exit::Failed(format!("{name} can only be reset as a whole. Leave out --table")));
        }
        tables = stored.question.with_dependents(only.clone());
    }
    let what = if tables.is_empty() {
        opened.place.clone()
    } else {
        format!("{} from {}", tables.join(", "), opened.place)
    };
    let events = stored
        .as_ref()
        .filter(|_| only.is_empty())
        .map(|stored| format!(", with {} events", stored.trail.tally().events))
        .unwrap_or_default();
    opened.confirm(&format!("Drop {what}{events}?"))?;
    let dropped = match (&mut opened.store, &stored) {
        (Store::Sink(sink), Some(stored)) if only.is_empty() => sink.reset(stored).await,
        (Store::Sink(sink), Some(stored)) => sink.drop_tables(stored, &tables).await,
        (Store::Sink(_), None) => Ok(()),
        (Store::Index(index), _) => index.reset().await,
    };
    dropped.map_err(|error| opened.failure(error))?;
    let next = if only.is_empty() { "starts over" } else { "backfills whichever of them the config has" };
    say(format!("{name}: dropped {what}. The next run {next}"));
    Ok(())
}
