//! A pipeline's section.

use super::{
    ChainConfig, Config, Mistake, TableSet, Way, checked,
    derived::{check_index, check_latest, check_sum, source},
    file::{self, Text, When},
    listed, refuse,
};
use crate::notify::Receiver;
use counterfoil::{
    Start, TableIndex,
    sinks::Destination,
    table::{Derived, Schema, TablePlan, check_name},
};
use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::Arc,
};
use toml::Spanned;

pub struct PipelineConfig {
    pub name: String,
    pub chain: String,
    pub sink: Destination,
    pub end_height: Option<u64>,
    pub finalized_only: bool,
    pub tables: TableSet,
    /// Where each table of events begins.
    starts: BTreeMap<String, Start>,
    pub derived: Vec<Derived>,
    indexes: Vec<TableIndex>,
    /// The tables that need no token.
    pub public: BTreeSet<String>,
    pub receivers: Vec<Receiver>,
}

impl PipelineConfig {
    /// All that the pipeline keeps, as `way` fills it.
    pub fn plan(&self, chain: &ChainConfig, way: Way) -> TablePlan {
        TablePlan {
            tables: self.tables.by(way, self.sink.latest_time()),
            starts: self.starts.clone(),
            derived: self.derived.clone(),
            indexes: self.indexes.clone(),
            hooks: self
                .receivers
                .iter()
                .map(|receiver| (receiver.table.clone(), receiver.url.clone()))
                .collect(),
            origin: chain.origin_way().filter(|_| chain.index.is_some()).map(|origin| origin.nothing()),
        }
    }

    pub fn derived_schemas(&self) -> Vec<Arc<Schema>> {
        let tables = self.tables.schemas();
        self.derived.iter().filter_map(|derived| derived.schema(&tables)).collect()
    }

    pub(super) fn check(
        name: &Text,
        file: &file::Pipeline,
        config: &Config,
        directory: &Path,
    ) -> Result<Self, Mistake> {
        let chain_name = file.chain.get_ref().trim();
        let Some(chain) = config.chains.get(chain_name) else {
            return refuse(
                &file.chain,
                format!("there is no [chains.{chain_name}]; the config has {}", listed(config.chains.keys())),
            );
        };
        if file.tables.is_empty() {
            return refuse(
                name,
                format!("this pipeline has no table. Add a [pipelines.{}.tables.NAME]", name.get_ref()),
            );
        }
        let start = |table: &file::Table| {
            check_start(table.start_height.as_ref().or(file.start_height.as_ref()), file, chain)
        };
        let mut pipeline = Self {
            name: name.get_ref().clone(),
            chain: chain_name.to_owned(),
            sink: check_sink(name, file, directory)?,
            end_height: file.end_height.as_ref().map(|height| height.get_ref().0),
            finalized_only: file.finalized_only.as_ref().is_some_and(|given| *given.get_ref()),
            starts: file
                .tables
                .iter()
                .map(|(name, table)| Ok((name.get_ref().clone(), start(table)?)))
                .collect::<Result<_, Mistake>>()?,
            tables: TableSet::check(&file.tables, &chain.family, directory)?,
            derived: Vec::new(),
            indexes: Vec::new(),
            public: BTreeSet::new(),
            receivers: Vec::new(),
        };
        pipeline.check_names(file, config)?;
        let tables = pipeline.tables.schemas();
        for (name, sum) in &file.sums {
            pipeline.derived.push(Derived::Sum(check_sum(name, sum, &tables)?));
        }
        for (name, latest) in &file.latest {
            pipeline.derived.push(Derived::Latest(check_latest(name, latest, &tables)?));
        }
        pipeline.check_serving(file)?;
        for given in &file.notify {
            if !pipeline.sink.has_transactions() {
                return refuse(
                    given,
                    "webhooks commit with their rows, which takes SQLite or PostgreSQL. Add a pipeline into one of those",
                );
            }
            let (hook, table) = (given.get_ref(), &source(&given.get_ref().table, &tables)?.name);
            if pipeline
                .receivers
                .iter()
                .any(|other| other.table == *table && other.url == hook.url.get_ref().trim())
            {
                return refuse(given, "this URL is told of this table already");
            }
            let key = checked(&hook.secret, |secret| Receiver::read_secret(secret))?;
            pipeline.receivers.push(checked(&hook.url, |url| Receiver::new(table, url, key))?);
        }
        Ok(pipeline)
    }

    /// No two tables in one sink may have a name in common, in any letter case.
    fn check_names(&self, file: &file::Pipeline, config: &Config) -> Result<(), Mistake> {
        let mut owners = BTreeMap::new();
        for other in config.pipelines.iter().filter(|other| other.sink == self.sink) {
            let schemas = other.tables.schemas().into_iter().chain(other.derived_schemas());
            owners.extend(schemas.map(|schema| (schema.name.to_lowercase(), &other.name)));
        }
        for name in file.tables.keys().chain(file.sums.keys()).chain(file.latest.keys()) {
            checked(name, |name| check_name(name))?;
            if let Some(owner) = owners.insert(name.get_ref().to_lowercase(), &self.name) {
                return refuse(
                    name,
                    format!(
                        "the pipeline `{owner}` has a table of this name in the same sink. A table has one owner: rename one"
                    ),
                );
            }
        }
        Ok(())
    }

    /// The keys that every kind of table has.
    fn check_serving(&mut self, file: &file::Pipeline) -> Result<(), Mistake> {
        let of_events = file.tables.iter().map(|(name, table)| (name, &table.indexes, table.public));
        let of_sums = file.sums.iter().map(|(name, sum)| (name, &sum.indexes, sum.public));
        let of_latest = file.latest.iter().map(|(name, latest)| (name, &latest.indexes, latest.public));
        let schemas = [self.tables.schemas(), self.derived_schemas()].concat();
        for (name, indexes, is_public) in of_events.chain(of_sums).chain(of_latest) {
            if matches!(self.sink, Destination::Parquet(_))
                && (!indexes.is_empty() || is_public || !file.tables.contains_key(name))
            {
                return refuse(
                    name,
                    "Parquet files are only ever added to, so they have no sums, latest rows, indexes or API. Use a database",
                );
            }
            let schema = source(name, &schemas)?;
            self.indexes.extend(
                indexes.iter().map(|index| check_index(index, schema)).collect::<Result<Vec<_>, _>>()?,
            );
            self.public.extend(is_public.then(|| name.get_ref().clone()));
        }
        Ok(())
    }
}

fn check_sink(name: &Text, file: &file::Pipeline, directory: &Path) -> Result<Destination, Mistake> {
    let default = Spanned::new(name.span(), format!("sqlite:{}.db", name.get_ref()));
    let mut sink =
        checked(file.sink.as_ref().unwrap_or(&default), |text| Destination::parse(text, directory))?;
    match (&file.schema, &mut sink) {
        (Some(given), Destination::Postgres { schema, .. }) => {
            *schema = Some(checked(given, |name| check_name(name.trim()).map(|()| name.trim().to_owned()))?);
        }
        (Some(given), _) => return refuse(given, "only a PostgreSQL sink has a schema. Remove this line"),
        (None, _) => {}
    }
    match &file.finalized_only {
        Some(given) if !given.get_ref() && matches!(sink, Destination::Parquet(_)) => {
            refuse(given, "a Parquet sink takes finalized blocks only. Remove this line")
        }
        _ => Ok(sink),
    }
}

fn check_start(
    own: Option<&Spanned<When>>,
    file: &file::Pipeline,
    chain: &ChainConfig,
) -> Result<Start, Mistake> {
    let first = chain.first_height().filter(|_| chain.index.is_some());
    let start = match (own, first) {
        (Some(given), Some(first)) if matches!(given.get_ref().0, Start::Height(height) if height.max(1) < first) =>
        {
            return refuse(
                given,
                format!(
                    "the index begins at block {first}, so it does not hold this one. Start there or later"
                ),
            );
        }
        (Some(given), _) => given.get_ref().0,
        (None, Some(first)) => Start::Height(first),
        (None, None) if chain.index.is_some() => Start::First,
        (None, None) => chain.start(),
    };
    match (&file.end_height, start) {
        (Some(end), Start::Height(start)) if end.get_ref().0 < start => {
            refuse(end, format!("the end is below the start, {start}. Both are inclusive"))
        }
        _ => Ok(start),
    }
}
