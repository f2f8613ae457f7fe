//! What the sinks have in common: who may write a table, locks, and quoting.

use counterfoil_core::{
    Checkpoint, Error, OwnedTable, Position, Result, Tally,
    table::{Column, ColumnType, REJECTS_TABLE, Schema},
};
use std::ops::RangeInclusive;
use url::Url;

/// Each pipeline's checkpoint, in a database.
pub(crate) const CHECKPOINTS: &str = "_counterfoil_checkpoints";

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
        let is_named = |owned: &OwnedTable| owned.name.eq_ignore_ascii_case(table);
        let mut others = self.checkpoints.iter().filter(|checkpoint| checkpoint.pipeline != self.pipeline);
        if let Some(owner) = others.find(|other| other.question.tables.iter().any(is_named)) {
            return Err(taken(table, &owner.pipeline));
        }
        let cure = "Nothing was changed. Give this table another name, or drop that one";
        match (found, wanted) {
            (None, _) if self.stored().is_some_and(|stored| stored.trail.tally().events > 0) => Err(
                Error::NeedsReset(format!("the table `{table}` is gone, though its receipt is still stored")),
            ),
            (Some(found), Some(wanted)) if found.shape != wanted => Err(Error::Refused(format!(
                "the table `{table}` already exists with another shape: it has {}, and needs {}. {cure}",
                found.shape.describe(),
                wanted.describe(),
            ))),
            (Some(found), _) if found.has_rows && self.stored().is_none() => Err(Error::Refused(format!(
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
}

impl<'a> Positioned<'a> {
    /// The checkpoint's tables of events, and its rejects.
    pub fn all(checkpoint: &'a Checkpoint) -> impl Iterator<Item = Self> {
        let events = checkpoint.question.tables.iter().filter_map(|owned| {
            let [height_column, index_column] = owned.position_columns.as_ref()?;
            Some(Self { table: &owned.name, height_column, index_column, pipeline: None })
        });
        let pipeline = Some(checkpoint.pipeline.as_str());
        events.chain([Self {
            table: &REJECTS_TABLE.name,
            height_column: "block_number",
            index_column: "event_index",
            pipeline,
        }])
    }

    /// An SQL condition for the rows whose height stands in `relation`, such as `>=`, to `height`.
    pub fn condition(&self, relation: &str, height: u64) -> String {
        let ours = self.pipeline.map(|name| format!("pipeline = {} AND ", literal(name))).unwrap_or_default();
        format!("{ours}{} {relation} {}", quoted(self.height_column), height.min(i64::MAX as u64))
    }

    /// A query, on the table that SQL knows as `from`, for the count of the rows at or below `height` and
    /// the height and index of the last. It gives no row if there are none.
    pub fn tally_sql(&self, from: &str, height: u64) -> String {
        let (rows, height, index) =
            (self.condition("<=", height), quoted(self.height_column), quoted(self.index_column));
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

/// A query for each column of the rows at `heights`, as `show` puts it, from the table that SQL knows as `from`.
pub(crate) fn select_sql(
    schema: &Schema,
    from: &str,
    heights: &RangeInclusive<u64>,
    show: impl Fn(ColumnType, String) -> String,
) -> String {
    let columns =
        Vec::from_iter(schema.columns.iter().map(|column| show(column.ty, quoted(&column.name)))).join(", ");
    let height = quoted(&schema.columns[schema.key[0]].name);
    format!("SELECT {columns} FROM {from} WHERE {height} BETWEEN {} AND {}", heights.start(), heights.end())
}
