//! Tables as every sink sees them: a schema, and rows in columnar batches.

mod builder;
mod coverage;
mod derived;
mod fingerprint;
mod members;
mod plan;
mod rows;
mod select;
mod sieve;
mod text;
mod value;
mod wide;

pub use builder::{Cell, ChunkBuilder};
pub use coverage::{ContractList, Contracts, Coverage, Reach};
pub use derived::{
    Addend, Amount, Delta, Derived, FEEDS_COLUMN, Key, Latest, Period, Sum, TOTAL_COLUMN, Total,
};
pub use fingerprint::{Fingerprint, hash};
pub use plan::{Recall, TablePlan};
pub use rows::{Chunk, REJECTS_TABLE, Reject, RejectLog, Rows};
pub use select::{Relation, Select, Selected, TableReader};
pub use sieve::{ChainTables, Gate, RecordSource, Sieve, TableOutline, Wanted};
pub use text::{escape, unescape};
pub use value::{ColumnView, TextRows, Value, format_time, parse_time};
pub use wide::Wide;

use crate::OwnedTable;
use heck::ToSnakeCase;
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// Bookkeeping tables and columns start with this.
pub const RESERVED_PREFIX: &str = "_counterfoil_";

/// The longest name of a table or column. PostgreSQL would cut a longer one in silence.
pub const MAX_NAME_BYTES: usize = 63;

/// The end of the year 9999, where ISO 8601 stops, in seconds since 1970.
pub const LATEST_TIME: u64 = 253_402_300_799;

/// PostgreSQL keeps these column names for itself.
const SYSTEM_COLUMNS: [&str; 6] = ["tableoid", "xmin", "cmin", "xmax", "cmax", "ctid"];

/// What a column holds. Each sink maps these to types that hold every value exactly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ColumnType {
    /// True or false.
    Bool,
    /// A signed integer of this many bits, up to 256.
    Int(u16),
    /// An unsigned integer of this many bits, up to 256.
    Uint(u16),
    /// Text with no NUL. Addresses, hashes and bytes are lowercase `0x` text.
    Text,
    /// JSON text, with integers as strings.
    Json,
    /// Whole seconds since 1970, UTC.
    Time,
}

impl ColumnType {
    /// A height or an index: never negative, and always within 64 signed bits.
    pub const ORDINAL: Self = Self::Uint(63);
    /// A sum's total, which may outgrow even 256 bits.
    pub const TOTAL: Self = Self::Int(384);

    /// Whether this is an integer that can outgrow 64 signed bits.
    pub fn is_wide(self) -> bool {
        matches!(self, Self::Int(65..) | Self::Uint(64..))
    }
}

/// One column of a table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Column {
    /// Its name.
    pub name: String,
    /// What it holds.
    pub ty: ColumnType,
    /// Whether a row may have no value here.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub nullable: bool,
    /// Whether it is text that someone wrote, and so has a letter case of its own.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_prose: bool,
    /// Whether a value may be too long for an ordinary index.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_unbounded: bool,
    /// What a reader could not guess from the name, for the column's comment.
    #[serde(skip)]
    pub note: Option<&'static str>,
}

impl Column {
    /// A column that always has a value.
    pub fn new(name: impl Into<String>, ty: ColumnType) -> Self {
        Self {
            name: name.into(),
            ty,
            nullable: false,
            is_prose: false,
            is_unbounded: ty == ColumnType::Json,
            note: None,
        }
    }
}

/// A table of events.
#[derive(Clone, Debug, PartialEq)]
pub struct Schema {
    /// The table's name.
    pub name: String,
    /// Its columns.
    pub columns: Vec<Column>,
    /// Which columns are the primary key. For events, the height and then the index.
    pub key: Vec<usize>,
}

impl Schema {
    /// The names of the primary key's columns.
    pub fn key_names(&self) -> impl Iterator<Item = &str> {
        self.key.iter().map(|&column| self.columns[column].name.as_str())
    }

    /// The column called `name`, as a checkpoint records it. Fails, listing the choices, if there is none.
    pub fn column(&self, name: &str) -> Result<Column, String> {
        let named = |name: &str| self.columns.iter().find(|column| column.name == name);
        let column = named(name.trim()).or_else(|| named(&name.to_snake_case())).ok_or_else(|| {
            let names = Vec::from_iter(self.columns.iter().map(|column| column.name.as_str()));
            format!("`{}` has no column `{name}`; it has {}", self.name, names.join(", "))
        })?;
        Ok(Column { note: None, ..column.clone() })
    }

    /// The same table with only its key and the columns called `names`.
    pub fn project<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Arc<Self> {
        let mut columns = Vec::from_iter(self.key.iter().map(|&place| self.columns[place].clone()));
        for name in names {
            let is_new = columns.iter().all(|column| column.name != name);
            columns.extend(self.columns.iter().find(|column| is_new && column.name == name).cloned());
        }
        Arc::new(Self { name: self.name.clone(), columns, key: (0..self.key.len()).collect() })
    }

    /// Calls the column `old` by the name `new`.
    pub fn rename(&mut self, old: &str, new: &str) -> Result<(), String> {
        let old = self.column(old)?.name;
        if old != new && free_column_name(new, 0, &self.columns)? != new {
            return Err(format!("`{new}` is taken, or is not in snake_case. Name the column otherwise"));
        }
        self.columns
            .iter_mut()
            .filter(|column| column.name == old)
            .for_each(|column| column.name = new.into());
        Ok(())
    }

    /// How a checkpoint records this table.
    pub fn owned(&self) -> OwnedTable {
        let name_of = |part: usize| self.columns[self.key[part]].name.clone();
        OwnedTable { name: self.name.clone(), position_columns: Some([name_of(0), name_of(1)]) }
    }
}

/// Fails, saying why, unless `name` means the same as a table's or a pipeline's name in every sink, in a
/// file name and in a URL.
pub fn check_name(name: &str) -> Result<(), String> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
    if name.is_empty() || name.starts_with('-') || !name.chars().all(is_allowed) {
        Err(format!("`{name}` cannot be a name. Use letters, digits, `_` and `-`, and no `-` first"))
    } else if name.len() > MAX_NAME_BYTES {
        Err(format!(
            "`{name}` is longer than {MAX_NAME_BYTES} bytes, where PostgreSQL would cut it. Shorten it"
        ))
    } else if [RESERVED_PREFIX, "sqlite_"].iter().any(|prefix| name.to_ascii_lowercase().starts_with(prefix))
    {
        Err(format!("`{name}` starts like a bookkeeping table's name. Choose another"))
    } else {
        Ok(())
    }
}

/// The column for the field called `field`, which is at `place` among its fellows: its name in snake_case, or
/// `arg0`, `arg1` … if it has none. A name that `columns` already has gets `_2`, `_3` … after it.
pub fn free_column_name(field: &str, place: usize, columns: &[Column]) -> Result<String, String> {
    let stem =
        Some(field.to_snake_case()).filter(|stem| !stem.is_empty()).unwrap_or_else(|| format!("arg{place}"));
    let is_free = |name: &String| {
        !SYSTEM_COLUMNS.contains(&name.as_str()) && columns.iter().all(|column| column.name != *name)
    };
    let mut candidates = std::iter::once(stem.clone()).chain((2..).map(|number| format!("{stem}_{number}")));
    let name = candidates.find(is_free).expect("the candidates never end");
    if name.len() <= MAX_NAME_BYTES {
        return Ok(name);
    }
    Err(format!(
        "the column `{name}` is longer than {MAX_NAME_BYTES} bytes, where PostgreSQL would cut it. Give the field a shorter name"
    ))
}
