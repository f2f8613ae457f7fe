//! SQL as each database spells it. Values from outside are always parameters.

use crate::shared::quoted;
use counterfoil_core::{
    Error,
    table::{Column, ColumnType, Key, Relation, Schema, Select},
};
use std::ops::RangeInclusive;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Dialect {
    Sqlite,
    Postgres,
    ClickHouse,
}

/// A query's parameters, each with its plain text.
pub(crate) type Parameters = Vec<(ColumnType, String)>;

impl Dialect {
    /// A query for the plain text of each column of the table that SQL knows as `from`, there called `t`.
    pub fn select(self, schema: &Schema, from: &str) -> String {
        let show = |column: &Column| match (self, column.ty, format!("t.{}", quoted(&column.name))) {
            (Self::Sqlite, ColumnType::Time, name) => format!("unixepoch({name})"),
            (Self::Sqlite, _, name) => name,
            (Self::Postgres, ColumnType::Bool, name) => format!("{name}::int::text"),
            (Self::Postgres, ColumnType::Time, name) => format!("date_part('epoch', {name})::text"),
            (Self::Postgres, _, name) => format!("{name}::text"),
            // No stored text has a NUL, so one can stand for null.
            (_, ColumnType::Bool | ColumnType::Time, name) => {
                format!("ifNull(toString(toUInt32({name})), char(0))")
            }
            (_, _, name) => format!("ifNull(toString({name}), char(0))"),
        };
        match Vec::from_iter(schema.columns.iter().map(show)).join(", ") {
            columns if self == Self::ClickHouse => format!("SELECT [{columns}] FROM {from} AS t"),
            columns => format!("SELECT {columns} FROM {from} AS t"),
        }
    }

    /// The same for the rows at `heights`.
    pub fn scan(self, schema: &Schema, from: &str, heights: &RangeInclusive<u64>) -> String {
        let (height, last) =
            (quoted(&schema.columns[schema.key[0]].name), heights.end().min(&(i64::MAX as u64)));
        format!("{} WHERE t.{height} BETWEEN {} AND {last}", self.select(schema, from), heights.start())
    }

    /// The value of `key` in the row that `prefix`, such as `e.`, names.
    pub fn key(self, key: &Key, prefix: &str) -> String {
        let name = format!("{prefix}{}", quoted(&key.column.name));
        let Some(seconds) = key.period.map(|period| period.seconds()) else { return name };
        match self {
            Self::Sqlite if seconds == 3600 => format!("(substr({name}, 1, 13) || ':00:00Z')"),
            Self::Sqlite => format!("(substr({name}, 1, 10) || 'T00:00:00Z')"),
            Self::Postgres => format!("date_bin('{seconds} s', {name}, '1970-01-01Z'::timestamptz)"),
            Self::ClickHouse => format!("toDateTime(intDiv(toUInt32({name}), {seconds}) * {seconds}, 'UTC')"),
        }
    }

    /// The value of the type `ty` whose plain text the expression `text` gives. SQLite's are bound ready-made.
    pub fn cast(self, ty: ColumnType, text: &str) -> String {
        match (self, ty) {
            (Self::Sqlite, _) | (_, ColumnType::Text | ColumnType::Json) => text.into(),
            (Self::Postgres, ColumnType::Time) => format!("to_timestamp({text}::bigint)"),
            (Self::Postgres, ColumnType::Bool) => format!("{text}::boolean"),
            (Self::Postgres, _) => format!("{text}::{}", if ty.is_wide() { "numeric" } else { "bigint" }),
            (_, ColumnType::Time) => format!("toDateTime(least(toInt64({text}), 4294967295), 'UTC')"),
            (_, ColumnType::Bool) => format!("toBool({text})"),
            (_, ColumnType::Uint(64..)) => format!("toUInt256({text})"),
            _ => format!("toInt{}({text})", if ty.is_wide() { 256 } else { 64 }),
        }
    }

    /// What sorts as the `value` of the type `ty` should. SQLite holds wide integers as text, so there it is the
    /// signed length and then the digits, which for a negative number are turned upside down.
    pub fn sortable(self, ty: ColumnType, value: &str) -> String {
        let unsigned = format!("char(300 + length({value})) || {value}");
        match ty {
            _ if self != Self::Sqlite || !ty.is_wide() => value.into(),
            ColumnType::Uint(_) => format!("({unsigned})"),
            _ => {
                let turn =
                    |text, digit: u8| format!("replace({text}, '{digit}', '{}')", char::from(b'j' - digit));
                let turned = (0..10).fold(value.to_owned(), turn);
                format!(
                    "(CASE WHEN {value} < '0' THEN char(300 - length({value})) || {turned} ELSE {unsigned} END)"
                )
            }
        }
    }

    /// The query for `select`, on the table that SQL knows as `from`.
    pub fn query(self, select: &Select, from: &str) -> (String, Parameters) {
        let (columns, mut parameters) = (&select.schema.columns, Parameters::new());
        let name = |place: usize| format!("t.{}", quoted(&columns[place].name));
        let sorted = |place: usize, value: &str| self.sortable(columns[place].ty, value);
        let mut value = |place: usize, text: &str| {
            parameters.push((columns[place].ty, text.to_owned()));
            let parameter = match (self, parameters.len()) {
                (Self::Sqlite, number) => format!("?{number}"),
                (Self::Postgres, number) => format!("${number}::text"),
                (Self::ClickHouse, number) => format!("{{p{number}:String}}"),
            };
            self.cast(columns[place].ty, &parameter)
        };
        let mut conditions = vec!["true".to_owned()];
        for &(place, relation, ref texts) in &select.conditions {
            let operator = match relation {
                Relation::Equal => "=",
                Relation::Above => ">",
                Relation::AtLeast => ">=",
                Relation::Below => "<",
                Relation::AtMost => "<=",
            };
            let holds = texts.iter().map(|text| match value(place, text) {
                value if relation == Relation::Equal => format!("{} = {value}", name(place)),
                value => format!("{} {operator} {}", sorted(place, &name(place)), sorted(place, &value)),
            });
            conditions.push(format!("({})", Vec::from_iter(holds).join(" OR ")));
        }
        let (past, direction) = if select.is_descending { ("<", " DESC") } else { (">", "") };
        let nullable = select.order.first().copied().filter(|&first| columns[first].nullable);
        if let Some(after) = &select.after {
            let known =
                select.order.iter().zip(after).filter_map(|(&place, text)| Some((place, text.as_ref()?)));
            let (ours, theirs): (Vec<_>, Vec<_>) = known
                .map(|(place, text)| (sorted(place, &name(place)), sorted(place, &value(place, text))))
                .unzip();
            // The first part alone is what lets an index on an expression, or ClickHouse's key, be used.
            let later = ours.first().zip(theirs.first()).map_or("false".into(), |(first, its)| {
                format!("{first} {past}= {its} AND ({}) {past} ({})", ours.join(", "), theirs.join(", "))
            });
            conditions.push(match nullable.map(name) {
                Some(first) if after[0].is_none() => format!("{first} IS NULL AND {later}"),
                Some(first) => format!("({first} IS NULL OR {later})"),
                None => later,
            });
        }
        let by = |&place: &usize| {
            format!(
                "{}{direction}{}",
                sorted(place, &name(place)),
                if Some(place) == nullable { " NULLS LAST" } else { "" }
            )
        };
        let order = match Vec::from_iter(select.order.iter().map(by)).join(", ") {
            order if order.is_empty() => order,
            order => format!(" ORDER BY {order}"),
        };
        let (rows, conditions) = (self.select(&select.schema, from), conditions.join(" AND "));
        (format!("{rows} WHERE {conditions}{order} LIMIT {}", select.limit), parameters)
    }
}

/// The error for a query that ran out of time.
pub(crate) fn too_slow() -> Error {
    Error::Refused(format!(
        "the query took more than {} s. Narrow it, or add its columns to the table's `indexes`",
        Select::TIME_LIMIT.as_secs()
    ))
}

/// The error for a query that failed otherwise. The database's own words are for the log, not for readers.
pub(crate) fn unreadable() -> Error {
    Error::Unavailable(
        "the table cannot be read now: its database is down, or its pipeline has not made it yet".into(),
    )
}
