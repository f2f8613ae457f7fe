//! A pipeline's sums, latest rows and indexes.

use super::{
    Mistake, checked,
    file::{self, OneOrMore, Text},
    listed, refuse,
    tables::spellings,
};
use counterfoil::{
    TableIndex,
    table::{
        Addend, Amount, Column, ColumnType, Key, Latest, Period, Schema, Sum, TOTAL_COLUMN, free_column_name,
    },
};
use std::sync::Arc;
use toml::{Spanned, Value};

/// PostgreSQL takes 32 columns in an index, and a row's position is added to them.
const MOST_KEY_COLUMNS: usize = 16;

pub(super) fn source<'a>(name: &Text, tables: &'a [Arc<Schema>]) -> Result<&'a Schema, Mistake> {
    checked(name, |name| {
        tables.iter().find(|table| table.name == name.trim()).map(|table| &**table).ok_or_else(|| {
            format!(
                "this pipeline has no table of events called `{name}`; it has {}",
                listed(tables.iter().map(|table| &table.name))
            )
        })
    })
}

fn parts(given: &Spanned<OneOrMore>) -> Result<Vec<Text>, Mistake> {
    let parts = OneOrMore::each(given);
    match parts
        .iter()
        .enumerate()
        .find(|(place, part)| *place >= MOST_KEY_COLUMNS || parts[..*place].contains(part))
    {
        Some((_, part)) => refuse(part, format!("a key has up to {MOST_KEY_COLUMNS} columns, each once")),
        None => Ok(parts),
    }
}

/// `name(argument)` as its two parts, or plain `text` with no name.
fn call(text: &str) -> (String, &str) {
    match text.trim().strip_suffix(')').and_then(|call| call.split_once('(')) {
        Some((function, argument)) => (function.trim().to_lowercase(), argument),
        None => (String::new(), text),
    }
}

fn comparable(table: &Schema, name: &str) -> Result<Column, String> {
    let column = table.column(name)?;
    if column.ty == ColumnType::Json {
        Err(format!("`{name}` holds JSON, which cannot be part of a key"))
    } else {
        Ok(column)
    }
}

fn key(table: &Schema, text: &str) -> Result<Key, String> {
    let (function, name) = call(text);
    let period = [Period::Hour, Period::Day].into_iter().find(|period| period.name() == function);
    match comparable(table, name)? {
        _ if period.is_none() && !function.is_empty() => {
            Err("a key is a column, `hour(COLUMN)` or `day(COLUMN)`".into())
        }
        column if period.is_some() && column.ty != ColumnType::Time => {
            Err(format!("`{name}` is not a time. Use the block's"))
        }
        column => Ok(Key { column, period }),
    }
}

fn amount(table: &Schema, given: &Value) -> Result<Amount, String> {
    let form = "an amount is a column, `abs(COLUMN)` or a whole number";
    if let Some(number) = given.as_integer().or_else(|| given.as_str()?.trim().parse().ok()) {
        return Ok(Amount::Constant(number));
    }
    let (function, name) = call(given.as_str().ok_or(form)?);
    match (function.as_str(), table.column(name)?) {
        (_, Column { ty: ColumnType::Bool | ColumnType::Text | ColumnType::Json | ColumnType::Time, .. }) => {
            Err(format!(
                "`{name}` does not hold integers, so it cannot be summed. To count rows, write add = 1"
            ))
        }
        ("", column) => Ok(Amount::Of(column)),
        ("abs", column) => Ok(Amount::Abs(column)),
        _ => Err(form.into()),
    }
}

/// The type that holds every value of both.
fn common_type(a: ColumnType, b: ColumnType) -> Option<ColumnType> {
    use ColumnType::{Int, Uint};
    match (a, b) {
        (Int(a), Int(b)) => Some(Int(a.max(b))),
        (Uint(a), Uint(b)) => Some(Uint(a.max(b))),
        (Int(signed), Uint(unsigned @ ..256)) | (Uint(unsigned @ ..256), Int(signed)) => {
            Some(Int(signed.max(unsigned + 1)))
        }
        _ => (a == b).then_some(a),
    }
}

pub(super) fn check_sum(name: &Text, file: &file::Sum, tables: &[Arc<Schema>]) -> Result<Sum, Mistake> {
    let (names, mut keys, mut terms) = (parts(&file.keys)?, Vec::<Column>::new(), Vec::new());
    for given in file.terms.get_ref() {
        let (term, table) = (given.get_ref(), source(&given.get_ref().table, tables)?);
        let by = parts(term.by.as_ref().unwrap_or(&file.keys))?;
        if by.len() != names.len() {
            return refuse(
                given,
                format!("`by` must have one column for each of the {} in `keys`", names.len()),
            );
        }
        let mut parts = Vec::new();
        for (place, (text, key_name)) in by.iter().zip(&names).enumerate() {
            let part = checked(text, |text| key(table, text))?;
            if place == keys.len() {
                let taken = [&keys[..], &[Column::new(TOTAL_COLUMN, ColumnType::TOTAL)]].concat();
                // A key that is written as its own expression is called `day` or `hour`.
                let wanted = Some(call(key_name.get_ref()).0).filter(|function| !function.is_empty());
                let wanted = wanted.unwrap_or_else(|| key_name.get_ref().trim().to_owned());
                if checked(key_name, |_| free_column_name(&wanted, place, &taken))? != wanted {
                    return refuse(
                        key_name,
                        format!("`{wanted}` is taken, or is not in snake_case. Name the column otherwise"),
                    );
                }
                keys.push(Column { name: wanted, nullable: false, ..part.column.clone() });
            }
            let column = &mut keys[place];
            let mixed = format!("this column is of another type than the other terms give `{}`", column.name);
            column.ty = checked(text, |_| common_type(column.ty, part.column.ty).ok_or(mixed))?;
            column.is_unbounded |= part.column.is_unbounded;
            column.is_prose |= part.column.is_prose;
            parts.push(part);
        }
        let (given_amount, is_subtracted) = match (&term.add, &term.subtract) {
            (Some(amount), None) => (amount, false),
            (None, Some(amount)) => (amount, true),
            _ => return refuse(given, "a term has either `add` or `subtract`"),
        };
        let condition = |name: &String, wanted: &Value| {
            let column = table.column(name)?;
            let values =
                spellings(wanted)?.iter().map(|text| column.spell(text)).collect::<Result<_, _>>()?;
            Ok::<_, String>((column, values))
        };
        let conditions =
            term.r#where.iter().map(|(name, wanted)| checked(name, |name| condition(name, wanted)));
        let (amount, conditions) =
            (checked(given_amount, |given| amount(table, given))?, conditions.collect::<Result<_, _>>()?);
        terms.push(Addend { table: table.name.clone(), by: parts, amount, is_subtracted, conditions });
    }
    if terms.is_empty() {
        return refuse(
            &file.terms,
            "a sum needs a term, such as { table = \"transfers\", by = [\"to\"], add = \"value\" }",
        );
    }
    Ok(Sum { name: name.get_ref().clone(), keys, terms })
}

pub(super) fn check_latest(
    name: &Text,
    file: &file::Latest,
    tables: &[Arc<Schema>],
) -> Result<Latest, Mistake> {
    let (table, mut keys) = (source(&file.table, tables)?, Vec::new());
    for text in parts(&file.keys)? {
        match checked(&text, |text| key(table, text))? {
            key if keys.contains(&key) => return refuse(&text, "the key has this column already"),
            key => keys.push(key),
        }
    }
    if keys.is_empty() {
        return refuse(&file.keys, "this needs a column to tell rows apart by, such as `contract_address`");
    }
    checked(&file.keys, |_| Latest::new(name.get_ref(), table, keys))
}

pub(super) fn check_index(given: &Spanned<OneOrMore>, table: &Schema) -> Result<TableIndex, Mistake> {
    let columns = parts(given)?
        .iter()
        .map(|text| checked(text, |name| comparable(table, name)))
        .collect::<Result<Vec<_>, _>>()?;
    if columns.is_empty() {
        return refuse(given, "an index needs a column");
    }
    Ok(TableIndex { table: table.name.clone(), columns })
}
