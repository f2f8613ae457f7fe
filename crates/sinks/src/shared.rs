//! What the sinks have in common: who may write a table, locks, and quoting.

use counterfoil_core::{
    Checkpoint, Error, OwnedTable, Position, Question, Result, Tally,
    table::{Column, ColumnType, REJECTS_TABLE, Schema},
};
use std::{
    ops::RangeInclusive,
    sync::{Arc, LazyLock},
};
use url::Url;

/// Each pipeline's checkpoint, in a database.
pub(crate) const CHECKPOINTS: &str = "_counterfoil_checkpoints";

/// Long lists of contracts, each under its digest.
pub(crate) const LISTS: &str = "_counterfoil_lists";
/// The rows of a query for one value.
pub(crate) static ONE_TEXT: LazyLock<Arc<Schema>> = LazyLock::new(|| {
    Arc::new(Schema {
        name: String::new(),
        columns: vec![Column::new("", ColumnType::Text)],
        key: Vec::new(),
    })
});

/// A table's columns, each as `name type`, and its primary key.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Shape {
    pub columns: Vec<String>,
    pub key: Vec<String>,
}

impl Shape {
    pub fn of(schema: &Schema, type_name: impl Fn(&Column) -> String) -> Self {
        let columns = schema.columns.iter().map(|column| format!("{} {}", column.name, type_name(column)));
        Self { columns: columns.collect(), key: schema.key_names().map(str::to_owned).collect() }
    }

    fn describe(&self) -> String {
        format!("({}) with the key ({})", self.columns.join(", "), self.key.join(", "))
    }
}

/// A table as it stands in the sink.
pub(crate) struct Found {
    pub shape: Shape,
    pub has_rows: bool,
}

/// Decides whether a pipeline may write its tables, from the checkpoints in the sink.
pub(crate) struct Ownership<'a> {
    pub pipeline: &'a str,
    pub checkpoints: Vec<Checkpoint>,
}

impl Ownership<'_> {
    pub fn stored(&self) -> Option<&Checkpoint> {
        self.checkpoints.iter().find(|checkpoint| checkpoint.pipeline == self.pipeline)
    }

    /// Fails unless `table` is the pipeline's own, or free to become so. `wanted` is the shape that it must
    /// have, unless a handler keeps it.
    pub fn check(&self, table: &str, found: Option<&Found>, wanted: Option<Shape>) -> Result<()> {
        // SQLite, and some file systems, take `Sales` and `sales` for one name.
        let has_it = |checkpoint: &&Checkpoint| {
            checkpoint.question.table_names().any(|name| name.eq_ignore_ascii_case(table))
        };
        let receipt = self.stored().filter(has_it);
        let mut others = self.checkpoints.iter().filter(|checkpoint| checkpoint.pipeline != self.pipeline);
        if let Some(owner) = others.find(has_it) {
            return Err(taken(table, &owner.pipeline));
        }
        let cure = "Nothing was changed. Give this table another name, or drop that one";
        match (found, wanted) {
            (None, _) if receipt.is_some_and(|stored| stored.trail.tally().events > 0) => Err(
                Error::NeedsReset(format!("the table `{table}` is gone, though its receipt is still stored")),
            ),
            (Some(found), Some(wanted)) if found.shape != wanted => Err(Error::Refused(format!(
                "the table `{table}` already exists with another shape: it has {}, and needs {}. {cure}",
                found.shape.describe(),
                wanted.describe(),
            ))),
            (Some(found), _) if found.has_rows && receipt.is_none() => Err(Error::Refused(format!(
                "the table `{table}` already exists, and holds rows that have no receipt. {cure}"
            ))),
            _ => Ok(()),
        }
    }
}

pub(crate) fn taken(table: &str, owner: &str) -> Error {
    Error::Refused(format!(
        "the table `{table}` belongs to the pipeline `{owner}`. Nothing was changed. Give this table another \
         name, or this pipeline another database or schema"
    ))
}

pub(crate) fn cannot_undo(table: &str, why: &str) -> Error {
    Error::Refused(format!("a fork could not be undone in `{table}`: {why}"))
}

/// A table, or a pipeline's part of one, whose rows each have a height and an index.
pub(crate) struct Positioned<'a> {
    pub table: &'a str,
    pub height_column: &'a str,
    pub index_column: &'a str,
    /// Set for the rejects, where pipelines share one table.
    pub pipeline: Option<&'a str>,
    question: &'a Question,
}

impl<'a> Positioned<'a> {
    /// The checkpoint's tables of events, and its rejects.
    pub fn all(checkpoint: &'a Checkpoint) -> impl Iterator<Item = Self> {
        let question = &checkpoint.question;
        let events = question.tables.iter().filter_map(|owned| {
            let [height_column, index_column] = owned.position_columns.as_ref()?;
            Some(Self { table: &owned.name, height_column, index_column, pipeline: None, question })
        });
        events.chain([Self::rejects(checkpoint)])
    }

    pub fn rejects(Checkpoint { pipeline, question, .. }: &'a Checkpoint) -> Self {
        let (height_column, index_column) = ("block_number", "event_index");
        Self { table: &REJECTS_TABLE.name, height_column, index_column, pipeline: Some(pipeline), question }
    }

    /// An SQL condition for the rejects of the tables that `question` lacks.
    pub fn not_of(&self, question: &Question) -> String {
        format!("{} AND NOT {}", self.condition(">=", 0), Self::is_of(question))
    }

    fn is_of(question: &Question) -> String {
        format!(
            "table_name IN ({}'')",
            String::from_iter(question.selections.keys().map(|name| literal(name) + ", "))
        )
    }

    /// An SQL condition for the rows whose height stands in `relation`, such as `>=`, to `height`.
    pub fn condition(&self, relation: &str, height: u64) -> String {
        let ours = self.pipeline.map(|name| format!("pipeline = {} AND ", literal(name))).unwrap_or_default();
        format!("{ours}{} {relation} {}", quoted(self.height_column), height.min(i64::MAX as u64))
    }

    /// A query, on the table that SQL knows as `from`, for the count of the rows at `heights` and
    /// the height and index of the last. It gives no row if there are none.
    pub fn tally_sql(&self, from: &str, heights: &RangeInclusive<u64>) -> String {
        let (height, index) = (quoted(self.height_column), quoted(self.index_column));
        let mut rows =
            format!("{} AND {height} >= {}", self.condition("<=", *heights.end()), heights.start());
        if self.pipeline.is_some() && !self.question.coverage.is_empty() {
            rows += &format!(" AND {}", Self::is_of(self.question));
        }
        format!(
            "SELECT coalesce((SELECT count(*) FROM {from} WHERE {rows}), 0), {height}, {index} FROM {from} \
             WHERE {rows} ORDER BY {height} DESC, {index} DESC LIMIT 1"
        )
    }

    /// The tally that a row of [`tally_sql`](Self::tally_sql) stands for.
    pub fn tally(&self, row: Option<(u64, u64, u64)>) -> Tally {
        let Some((count, height, index)) = row else { return Tally::default() };
        let (events, rejects) = if self.pipeline.is_some() { (0, count) } else { (count, 0) };
        Tally { last: Some(Position { height, index }), events, rejects }
    }
}

/// The names of the tables that the checkpoint's handler keeps.
pub(crate) fn declared_tables(checkpoint: &Checkpoint) -> impl Iterator<Item = &str> {
    let tables = checkpoint.question.tables.iter();
    tables.filter(|table| table.position_columns.is_none()).map(|table| table.name.as_str())
}

pub(crate) fn declared(name: &str) -> OwnedTable {
    OwnedTable { name: name.to_owned(), position_columns: None }
}

/// `name` as an SQL identifier.
pub(crate) fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// `names` as a list of SQL identifiers.
pub(crate) fn quoted_list<S: AsRef<str>>(names: impl IntoIterator<Item = S>) -> String {
    names.into_iter().map(|name| quoted(name.as_ref())).collect::<Vec<_>>().join(", ")
}

/// `text` as an SQL string. ClickHouse also needs backslashes doubled, and its names hold none.
pub(crate) fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

/// `url` with no password and no query, where one may also hide.
pub(crate) fn redact(url: &str) -> String {
    let Ok(mut url) = Url::parse(url) else { return "URL".into() };
    // This fails only for a URL with no host, which has no password either.
    let _ = url.set_password(None);
    url.set_query(None);
    url.set_fragment(None);
    url.into()
}

/// Parses a database's URL. The error never quotes it.
pub(crate) fn parse_url(url: &str, example: &str) -> Result<Url> {
    // An `@` past the host means that a `/`, `?` or `#` in the password was taken for the host's end.
    let is_whole = |url: &Url| !url.path().contains('@') && url.fragment().is_none() && url.has_authority();
    Url::parse(url).ok().filter(is_whole).ok_or_else(|| {
        Error::Refused(format!(
            "the sink's URL is malformed. Write it like {example}, with any of `/?#@` in the password \
             percent-encoded"
        ))
    })
}

pub(crate) fn percent_decoded(text: &str) -> String {
    percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned()
}

/// The tables that a writer claims, each with its schema unless a handler keeps it; and its tables of events.
#[allow(clippy::type_complexity)]
pub(crate) fn claims(
    tables: Vec<(OwnedTable, Option<Arc<Schema>>)>,
    first: &Checkpoint,
    dialect: crate::sql::Dialect,
) -> (Vec<(String, Option<Arc<Schema>>)>, Vec<Arc<Schema>>) {
    let events = Vec::from_iter(tables.iter().filter_map(|(_, schema)| schema.clone()));
    let derived = crate::upkeep::schemas(&first.question, &events, dialect);
    let derived = derived.into_iter().map(|schema| (schema.name.clone(), Some(schema)));
    (tables.into_iter().map(|(owned, schema)| (owned.name, schema)).chain(derived).collect(), events)
}
