//! Values read from a column, and their forms as text.

use super::{Chunk, Column, ColumnType, Schema, Wide};
use crate::json::Json;
use arrow_array::{
    Array, ArrayRef, BooleanArray, FixedSizeBinaryArray, Int64Array, LargeStringArray,
    builder::LargeStringBuilder, cast::AsArray,
};
use chrono::{DateTime, NaiveDate, NaiveDateTime, SecondsFormat};
use ruint::aliases::U256;
use std::sync::Arc;

/// A value read from a column.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value<'a> {
    /// No value.
    Null,
    /// True or false.
    Bool(bool),
    /// An integer that always fits 64 signed bits.
    Int(i64),
    /// Seconds since 1970.
    Time(i64),
    /// A wider integer.
    Wide(Wide),
    /// Text or JSON; a total; or whatever a sink holds that does not fit its column.
    Text(&'a str),
}

impl<'a> Value<'a> {
    /// Appends its *plain text*: a bool as 0 or 1, a time as seconds, and an integer in decimal.
    #[inline]
    pub fn write(self, out: &mut String) {
        match self {
            Self::Null => {}
            Self::Bool(value) => out.push(if value { '1' } else { '0' }),
            Self::Int(number) | Self::Time(number) => out.push_str(itoa::Buffer::new().format(number)),
            Self::Wide(number) => number.write_decimal(out),
            Self::Text(text) => out.push_str(text),
        }
    }

    /// The value of the type `ty` whose plain text is `text`.
    pub fn read(ty: ColumnType, text: &'a str) -> Self {
        let value = match ty {
            ColumnType::Text | ColumnType::Json | ColumnType::TOTAL => None,
            ColumnType::Bool => Some(Self::Bool(text != "0")),
            ColumnType::Time => text.parse().ok().map(Self::Time),
            _ if ty.is_wide() => Wide::parse(text, matches!(ty, ColumnType::Int(_))).map(Self::Wide),
            _ => text.parse().ok().map(Self::Int),
        };
        value.unwrap_or(Self::Text(text))
    }
}

/// A time in ISO 8601, UTC.
pub fn format_time(seconds: i64) -> String {
    DateTime::from_timestamp(seconds, 0).unwrap_or_default().to_rfc3339_opts(SecondsFormat::Secs, true)
}

/// The seconds since 1970 of a date, with or without a time, as people write it. With no zone it is UTC.
pub fn parse_time(text: &str) -> Result<i64, String> {
    let plain = text.trim().trim_end_matches("UTC").trim_end().replace('/', "-");
    let zoned =
        ["%Y-%m-%dT%H:%M:%S%.f%#z", "%Y-%m-%d %H:%M:%S%.f%#z", "%Y-%m-%dT%H:%M%#z", "%Y-%m-%d %H:%M%#z"];
    let timed = ["%Y-%m-%dT%H:%M:%S%.f", "%Y-%m-%d %H:%M:%S%.f", "%Y-%m-%dT%H:%M", "%Y-%m-%d %H:%M"];
    let dated = ["%Y-%m-%d", "%Y.%m.%d", "%d %B %Y", "%B %d, %Y", "%B %d %Y", "%d-%b-%Y"];
    let with_time = plain.to_uppercase();
    let zoned =
        zoned.iter().find_map(|form| Some(DateTime::parse_from_str(&with_time, form).ok()?.naive_utc()));
    let time = zoned
        .or_else(|| timed.iter().find_map(|form| NaiveDateTime::parse_from_str(&with_time, form).ok()))
        .or_else(|| {
            dated.iter().find_map(|form| NaiveDate::parse_from_str(&plain, form).ok().map(Into::into))
        });
    // A year of two digits may as well be a day or a month.
    time.map(|time| time.and_utc().timestamp()).filter(|seconds| *seconds >= 0).ok_or_else(|| {
        format!("`{text}` is not a date, or could mean two. Write it like 2024-03-31 or 2024-03-31T18:00:00Z")
    })
}

impl Column {
    /// The plain text of the value that a person spells as `text`. Fails, saying why, if this column could not
    /// hold it.
    pub fn spell(&self, text: &str) -> Result<String, String> {
        let (trimmed, name) = (text.trim(), &self.name);
        let is_hex = |digits: &str| digits.bytes().all(|byte| byte.is_ascii_hexdigit());
        match self.ty {
            ColumnType::Json => Err(format!("`{name}` holds JSON, which cannot be compared")),
            ColumnType::Text if text.contains('\0') => Err(format!("`{name}` holds a NUL as \\x00")),
            ColumnType::Text if self.is_prose => Ok(text.to_owned()),
            ColumnType::Text => Ok(match trimmed.to_ascii_lowercase() {
                lower if lower.strip_prefix("0x").is_some_and(is_hex) => lower,
                _ => trimmed.to_owned(),
            }),
            ColumnType::Bool => match trimmed.to_ascii_lowercase().as_str() {
                "true" | "1" => Ok("1".into()),
                "false" | "0" => Ok("0".into()),
                _ => Err(format!("`{name}` is true or false")),
            },
            ColumnType::Time => {
                let seconds = trimmed.parse::<u32>().map(i64::from).or_else(|_| parse_time(text))?;
                Ok(seconds.to_string())
            }
            ColumnType::Int(bits) | ColumnType::Uint(bits) => {
                let is_signed = matches!(self.ty, ColumnType::Int(_));
                let (digits, is_negative) =
                    (trimmed.strip_prefix('-').unwrap_or(trimmed), trimmed.starts_with('-'));
                let fits = |magnitude: &ruint::Uint<384, 6>| match (
                    is_signed,
                    is_negative && !magnitude.is_zero(),
                ) {
                    (false, is_negative) => !is_negative && magnitude.bit_len() <= bits.into(),
                    (true, is_negative) => {
                        (*magnitude - ruint::Uint::from(is_negative)).bit_len() < bits.into()
                    }
                };
                let magnitude =
                    digits.parse().ok().filter(|_| digits.starts_with(|c: char| c.is_ascii_digit()));
                let magnitude = magnitude.filter(fits).ok_or_else(|| {
                    format!(
                        "`{name}` holds {} integers of {bits} bits, and `{text}` is not one",
                        if is_signed { "signed" } else { "unsigned" }
                    )
                })?;
                Ok(format!("{}{magnitude}", if is_negative && !magnitude.is_zero() { "-" } else { "" }))
            }
        }
    }
}

/// One column of a [`Chunk`].
pub struct ColumnView<'a>(Typed<'a>);

enum Typed<'a> {
    Bool(&'a BooleanArray),
    Int(&'a Int64Array),
    Time(&'a Int64Array),
    Wide(&'a FixedSizeBinaryArray, bool),
    Text(&'a LargeStringArray, ColumnType),
}

impl<'a> ColumnView<'a> {
    pub(super) fn new(ty: ColumnType, array: &'a ArrayRef) -> Self {
        Self(match (array.as_string_opt(), ty) {
            (Some(texts), _) => Typed::Text(texts, ty),
            (_, ColumnType::Bool) => Typed::Bool(array.as_boolean()),
            (_, ColumnType::Time) => Typed::Time(array.as_primitive()),
            _ if ty.is_wide() => Typed::Wide(array.as_fixed_size_binary(), matches!(ty, ColumnType::Int(_))),
            _ => Typed::Int(array.as_primitive()),
        })
    }

    /// The value in `row`.
    #[inline]
    pub fn get(&self, row: usize) -> Value<'a> {
        match self.0 {
            Typed::Bool(array) if array.is_valid(row) => Value::Bool(array.value(row)),
            Typed::Int(array) if array.is_valid(row) => Value::Int(array.value(row)),
            Typed::Time(array) if array.is_valid(row) => Value::Time(array.value(row)),
            Typed::Text(array, ColumnType::Text) if array.is_valid(row) => Value::Text(array.value(row)),
            Typed::Text(array, ty) if array.is_valid(row) => Value::read(ty, array.value(row)),
            Typed::Wide(array, signed) if array.is_valid(row) => {
                Value::Wide(Wide { bits: U256::from_be_slice(array.value(row)), signed })
            }
            _ => Value::Null,
        }
    }

    /// The plain text of the value in `row`, unless it is null.
    #[inline]
    pub fn text<'s>(&self, row: usize, scratch: &'s mut String) -> Option<&'s str>
    where
        'a: 's,
    {
        if let Typed::Text(array, _) = self.0 {
            return array.is_valid(row).then(|| array.value(row));
        }
        scratch.clear();
        Some(self.get(row)).filter(|value| *value != Value::Null)?.write(scratch);
        Some(scratch)
    }
}

/// Builds a [`Chunk`] from each value's plain text, as a sink reads it back.
pub struct TextRows {
    schema: Arc<Schema>,
    columns: Vec<LargeStringBuilder>,
    next_column: usize,
}

impl TextRows {
    /// No rows of `schema` yet.
    pub fn new(schema: Arc<Schema>) -> Self {
        let columns = schema.columns.iter().map(|_| LargeStringBuilder::with_capacity(16, 256)).collect();
        Self { schema, columns, next_column: 0 }
    }

    /// Takes the next column's value, or its null.
    #[inline]
    pub fn text(&mut self, text: Option<&str>) {
        self.columns[self.next_column].append_option(text);
        self.next_column = (self.next_column + 1) % self.columns.len();
    }

    /// The same for an integer.
    pub fn integer(&mut self, number: impl itoa::Integer) {
        self.text(Some(itoa::Buffer::new().format(number)));
    }

    /// How much text it has taken.
    pub fn size_bytes(&self) -> usize {
        self.columns.iter().map(|column| column.values_slice().len()).sum()
    }

    /// The rows.
    pub fn finish(mut self) -> Chunk {
        let arrays = self.columns.iter_mut().map(|column| Arc::new(column.finish()) as ArrayRef).collect();
        Chunk { schema: self.schema, arrays }
    }
}

impl Json {
    /// Appends one row as an object. An integer that could outgrow 53 bits is a string, so that no reader rounds it.
    pub fn row(&mut self, schema: &Schema, views: &[ColumnView<'_>], row: usize) -> &mut Self {
        let mut scratch = String::new();
        self.raw("{");
        for (column, view) in schema.columns.iter().zip(views) {
            self.value(&column.name).raw(":");
            match (view.get(row), column.ty) {
                (Value::Bool(value), _) => self.value(&value),
                (Value::Time(seconds), _) => self.value(&format_time(seconds)),
                (
                    Value::Int(number),
                    ColumnType::ORDINAL | ColumnType::Int(..=53) | ColumnType::Uint(..=53),
                ) => self.value(&number),
                (Value::Text(json), ColumnType::Json) => self.raw(json),
                _ => self.value(&view.text(row, &mut scratch)),
            };
            self.raw(",");
        }
        self.close(b'}')
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_date_agree_and_doubtful_ones_are_refused() {
        for text in [
            "2024-03-05",
            " 2024/3/5 ",
            "2024-03-05T00:00:00Z",
            "2024-03-05 01:00+01:00",
            "5 March 2024",
            "Mar 5, 2024",
            "2024-03-05 00:00:00 UTC",
            "2024-03-05t00:00:00.000z",
        ] {
            // `date -u -d 2024-03-05 +%s`
            assert_eq!(parse_time(text), Ok(1_709_596_800), "{text}");
        }
        for text in ["03/05/2024", "5.3.2024", "24-03-05", "03/05/24", "2024-13-01", "soon"] {
            assert!(parse_time(text).is_err(), "{text}");
        }
    }

    #[test]
    fn integers_are_checked_against_their_width() {
        let spell = |ty, text| Column::new("n", ty).spell(text).ok();
        assert_eq!(spell(ColumnType::Int(8), "-128").unwrap(), "-128");
        assert_eq!(spell(ColumnType::Uint(8), " 0xFF ").unwrap(), "255");
        assert_eq!(spell(ColumnType::Uint(16), "1_000").unwrap(), "1000");
        assert_eq!(spell(ColumnType::Uint(8), "-0").unwrap(), "0");
        for (ty, text) in [
            (ColumnType::Int(8), "128"),
            (ColumnType::Int(8), "-129"),
            (ColumnType::Uint(8), "-1"),
            (ColumnType::Uint(8), ""),
            (ColumnType::Uint(8), "1.0"),
        ] {
            assert_eq!(spell(ty, text), None, "{text}");
        }
    }
}
