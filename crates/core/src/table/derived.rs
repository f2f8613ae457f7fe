//! Tables that a sink works out from tables of events: totals, and the newest row for each key.

use super::{Chunk, Column, ColumnType, ColumnView, Schema, Value, free_column_name};
use foldhash::HashMap;
use ruint::Uint;
use serde::{Deserialize, Serialize};
use std::{collections::BTreeSet, fmt, sync::Arc};

/// The column of a sum's totals.
pub const TOTAL_COLUMN: &str = "total";
/// The column that counts the rows which feed a total. A key goes when it reaches 0.
pub const FEEDS_COLUMN: &str = "_counterfoil_rows";

/// A table that follows from others.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Derived {
    /// Totals.
    Sum(Sum),
    /// Newest rows.
    Latest(Latest),
}

/// A total for each key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sum {
    /// The table's name.
    pub name: String,
    /// Its key.
    pub keys: Vec<Column>,
    /// What is added up.
    pub terms: Vec<Addend>,
}

/// What each row of one table gives to a total. A row with a null in its key or its amount gives nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Addend {
    /// The table.
    pub table: String,
    /// One for each column of the sum's key.
    pub by: Vec<Key>,
    /// How much.
    pub amount: Amount,
    /// Whether it is taken away.
    pub is_subtracted: bool,
    /// Only rows count whose value in each of these columns is one of those given, as text.
    pub conditions: Vec<(Column, BTreeSet<String>)>,
}

/// A part of a key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Key {
    /// The column that it comes from.
    pub column: Column,
    /// For a time, what it is rounded down to.
    pub period: Option<Period>,
}

/// A stretch of UTC time.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Period {
    /// An hour.
    Hour,
    /// A day.
    Day,
}

/// An amount to add.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Amount {
    /// The same for each row.
    Constant(i64),
    /// An integer column's value.
    Of(Column),
    /// That value's distance from zero.
    Abs(Column),
}

/// The newest row of a table for each key. A row with a null in its key has none.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Latest {
    /// The table's name.
    pub name: String,
    /// The table of events.
    pub table: String,
    /// Each part of the key, with the name of its column in this table.
    pub keys: Vec<(String, Key)>,
}

impl Period {
    /// Its length.
    pub fn seconds(self) -> i64 {
        if self == Self::Hour { 3600 } else { 86_400 }
    }

    /// Its name.
    pub fn name(self) -> &'static str {
        if self == Self::Hour { "hour" } else { "day" }
    }
}

impl Derived {
    /// The table's name.
    pub fn name(&self) -> &str {
        match self {
            Self::Sum(Sum { name, .. }) | Self::Latest(Latest { name, .. }) => name,
        }
    }

    /// The tables that feed it.
    pub fn sources(&self) -> impl Iterator<Item = &str> {
        let (terms, table) = match self {
            Self::Sum(sum) => (&sum.terms[..], None),
            Self::Latest(latest) => (&[][..], Some(latest.table.as_str())),
        };
        terms.iter().map(|term| term.table.as_str()).chain(table)
    }

    /// Its columns as readers see them, if `tables` has what it takes to tell.
    pub fn schema(&self, tables: &[Arc<Schema>]) -> Option<Arc<Schema>> {
        let (columns, key) = match self {
            Self::Sum(sum) => {
                let total = Column::new(TOTAL_COLUMN, ColumnType::TOTAL);
                (sum.keys.iter().cloned().chain([total]).collect(), (0..sum.keys.len()).collect())
            }
            Self::Latest(latest) => {
                let mut columns = tables.iter().find(|table| table.name == latest.table)?.columns.clone();
                let periods = latest.keys.iter().filter(|(_, key)| key.period.is_some());
                columns.extend(periods.map(|(name, _)| Column::new(name, ColumnType::Time)));
                let place =
                    |(name, _): &(String, Key)| columns.iter().position(|column| column.name == *name);
                let key: Vec<_> = latest.keys.iter().filter_map(place).collect();
                key.iter().for_each(|&place| columns[place].nullable = false);
                (columns, key)
            }
        };
        Some(Arc::new(Schema { name: self.name().into(), columns, key }))
    }
}

impl Latest {
    /// The newest rows of `table` by `keys`. An hour or a day gets a column of that name.
    pub fn new(name: &str, table: &Schema, keys: Vec<Key>) -> Result<Self, String> {
        let mut columns = table.columns.clone();
        let named = |key: Key| {
            let Some(period) = key.period else { return Ok((key.column.name.clone(), key)) };
            let name = free_column_name(period.name(), 0, &columns)?;
            columns.push(Column::new(&name, ColumnType::Time));
            Ok((name, key))
        };
        let keys = keys.into_iter().map(named).collect::<Result<_, String>>()?;
        Ok(Self { name: name.into(), table: table.name.clone(), keys })
    }
}

impl Addend {
    /// The columns that it reads.
    pub fn columns(&self) -> impl Iterator<Item = &Column> {
        let keys = self.by.iter().map(|key| &key.column);
        keys.chain(self.amount.column()).chain(self.conditions.iter().map(|(column, _)| column))
    }
}

impl Amount {
    /// The column that it reads.
    pub fn column(&self) -> Option<&Column> {
        match self {
            Self::Constant(_) => None,
            Self::Of(column) | Self::Abs(column) => Some(column),
        }
    }
}

/// Stored with receipts, so the wording is part of the stored format.
impl fmt::Display for Derived {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = |Key { column, period }: &Key| match period {
            Some(period) => format!("{}({})", period.name(), column.name),
            None => column.name.clone(),
        };
        let sum = match self {
            Self::Sum(sum) => sum,
            Self::Latest(Latest { table, keys, .. }) => {
                let keys = Vec::from_iter(keys.iter().map(|(_, part)| key(part)));
                return write!(f, "the latest of {table} by ({})", keys.join(", "));
            }
        };
        let term = |term: &Addend| {
            let amount = match &term.amount {
                Amount::Constant(number) => number.to_string(),
                Amount::Of(column) => column.name.clone(),
                Amount::Abs(column) => format!("abs({})", column.name),
            };
            let conditions = term
                .conditions
                .iter()
                .map(|(column, values)| format!(" where {} in {values:?}", column.name));
            let (sign, by) =
                (if term.is_subtracted { '-' } else { '+' }, Vec::from_iter(term.by.iter().map(key)));
            format!(
                "{sign}{amount} of {} by ({}){}",
                term.table,
                by.join(", "),
                String::from_iter(conditions)
            )
        };
        let (keys, mut terms) = (
            Vec::from_iter(sum.keys.iter().map(|key| key.name.as_str())),
            Vec::from_iter(sum.terms.iter().map(term)),
        );
        terms.sort();
        write!(f, "totals by ({}) of {}", keys.join(", "), terms.join(", "))
    }
}

/// A signed integer that no count of 256-bit amounts can overflow, in two's complement.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Total(Uint<384, 6>);

impl Total {
    fn new(magnitude: Uint<384, 6>, is_negative: bool) -> Self {
        Self(if is_negative { magnitude.wrapping_neg() } else { magnitude })
    }

    /// The number that `text` spells in decimal.
    pub fn parse(text: &str) -> Option<Self> {
        let magnitude = Uint::from_str_radix(text.strip_prefix('-').unwrap_or(text), 10).ok()?;
        Some(Self::new(magnitude, text.starts_with('-')))
    }

    /// The sum of both.
    pub fn plus(self, other: Self) -> Self {
        Self(self.0.wrapping_add(other.0))
    }
}

impl fmt::Display for Total {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (sign, magnitude) = if self.0.bit(383) { ("-", self.0.wrapping_neg()) } else { ("", self.0) };
        f.write_str(sign)?;
        match u128::try_from(magnitude) {
            Ok(small) => f.write_str(itoa::Buffer::new().format(small)),
            Err(_) => magnitude.fmt(f),
        }
    }
}

/// The change to one key's total.
pub struct Delta {
    key: Box<str>,
    /// What the total gains.
    pub amount: Total,
    /// How many more rows feed it.
    pub feeds: i64,
}

impl Delta {
    /// The parts of its key, as text.
    pub fn key(&self) -> impl Iterator<Item = &str> {
        self.key.split_terminator('\0')
    }
}

impl Sum {
    /// What `chunks` give to the totals, or what takes that back if they are being undone. The changes are in the
    /// order of their keys' text, which is the order that an index takes them in fastest.
    pub fn deltas(&self, chunks: &[Chunk], is_undone: bool) -> Vec<Delta> {
        let mut totals = HashMap::default();
        chunks.iter().for_each(|rows| self.fold(rows, is_undone, &mut totals));
        let mut deltas =
            Vec::from_iter(totals.into_iter().map(|(key, (amount, feeds))| Delta { key, amount, feeds }));
        deltas.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        deltas
    }

    fn fold(&self, rows: &Chunk, is_undone: bool, totals: &mut HashMap<Box<str>, (Total, i64)>) {
        let (mut key, mut text) = (String::new(), String::new());
        for term in self.terms.iter().filter(|term| term.table == rows.schema.name) {
            let by = Vec::from_iter(term.by.iter().map(|key| (rows.view(&key.column.name), key.period)));
            let amounts = term.amount.column().map(|column| rows.view(&column.name));
            let conditions = Vec::from_iter(
                term.conditions.iter().map(|(column, values)| (rows.view(&column.name), values)),
            );
            for row in 0..rows.row_count() {
                let holds = |(view, values): &(ColumnView<'_>, &BTreeSet<String>)| {
                    view.text(row, &mut text).is_some_and(|value| values.contains(value))
                };
                if !conditions.iter().all(holds) || spell_key(&by, row, &mut key).is_none() {
                    continue;
                }
                let (magnitude, is_negative) =
                    match (&term.amount, amounts.as_ref().map(|view| view.get(row))) {
                        (&Amount::Constant(number), _) | (_, Some(Value::Int(number))) => {
                            (Uint::from(number.unsigned_abs()), number < 0)
                        }
                        (_, Some(Value::Wide(number))) => {
                            (Uint::from(number.magnitude()), number.is_negative())
                        }
                        _ => continue,
                    };
                let is_negative = is_negative && !matches!(term.amount, Amount::Abs(_));
                let amount = Total::new(magnitude, is_negative ^ term.is_subtracted ^ is_undone);
                let feeds = if is_undone { -1 } else { 1 };
                match totals.get_mut(key.as_str()) {
                    Some(delta) => *delta = (delta.0.plus(amount), delta.1 + feeds),
                    None => _ = totals.insert(key.as_str().into(), (amount, feeds)),
                }
            }
        }
    }
}

/// Each part is followed by a NUL, which no stored text has. `None` if a part is null.
fn spell_key(by: &[(ColumnView<'_>, Option<Period>)], row: usize, key: &mut String) -> Option<()> {
    key.clear();
    for (view, period) in by {
        match (view.get(row), period) {
            (Value::Null, _) => return None,
            (Value::Time(seconds), Some(period)) => {
                Value::Time(seconds - seconds % period.seconds()).write(key)
            }
            (value, _) => value.write(key),
        }
        key.push('\0');
    }
    Some(())
}
