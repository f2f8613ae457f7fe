//! A pipeline's tables.

use super::{
    Family, Mistake, checked,
    file::{self, OneOrMore, Text},
    refuse,
};
use counterfoil::{
    Decode,
    evm::{EventTable, LogCatalog, LogFilter, TableDecoder, parse_address},
    primitives::Address,
    records::Records,
    stacks::{Filter, StacksDecoder, StacksTable},
    table::{Rows, Schema, check_name},
};
use std::{path::Path, sync::Arc};
use toml::{Spanned, Value};

pub type RowDecoder = Box<dyn Decode<Records, Batch = Rows>>;

/// All are of one kind of chain, so one list is empty.
#[derive(Default)]
pub struct TableSet {
    evm: Vec<EventTable>,
    stacks: Vec<StacksTable>,
}

/// What to ask of a chain.
pub enum Selection {
    Logs(LogFilter),
    Entries(Filter),
}

impl TableSet {
    pub fn schemas(&self) -> Vec<Arc<Schema>> {
        self.evm.iter().map(EventTable::schema).chain(self.stacks.iter().map(StacksTable::schema)).collect()
    }

    /// What the tables need, and the decoder that fills them for a sink that holds times up to `latest_time`.
    pub fn decoder(&self, latest_time: u64) -> (Selection, RowDecoder) {
        if self.stacks.is_empty() {
            let decoder = TableDecoder::new(self.evm.clone()).latest_time(latest_time);
            (Selection::Logs(decoder.filter()), Box::new(decoder))
        } else {
            let decoder = StacksDecoder::new(self.stacks.clone()).latest_time(latest_time);
            (Selection::Entries(decoder.filter()), Box::new(decoder))
        }
    }

    pub(super) fn add(
        &mut self,
        name: &Text,
        file: file::Table,
        family: &Family,
        directory: &Path,
    ) -> Result<(), Mistake> {
        checked(name, |name| check_name(name))?;
        match family {
            Family::Evm(catalog) => self.evm.push(check_evm(name, file, catalog)?),
            Family::Stacks => self.stacks.push(check_stacks(name, file, directory)?),
        }
        Ok(())
    }
}

/// An empty list is refused: it reads as "none", yet leaving the key out means "all".
fn contracts(given: Option<Spanned<OneOrMore>>) -> Result<Vec<Text>, Mistake> {
    match given {
        Some(given) if matches!(given.get_ref(), OneOrMore::More(texts) if texts.is_empty()) => {
            refuse(&given, "this list is empty. Name a contract, or leave the key out for every contract")
        }
        given => Ok(given.map(OneOrMore::each).unwrap_or_default()),
    }
}

pub(super) fn check_addresses(given: Option<Spanned<OneOrMore>>) -> Result<Vec<Address>, Mistake> {
    contracts(given)?.iter().map(|text| checked(text, |text| parse_address(text))).collect()
}

fn check_evm(name: &Text, file: file::Table, catalog: &LogCatalog) -> Result<EventTable, Mistake> {
    let of_stacks = [
        file.contract.map(|key| key.span()),
        file.function.map(|key| key.span()),
        file.include_failed.map(|key| key.span()),
        file.abi.map(|key| key.span()),
    ];
    let nested = file.r#where.keys().chain(file.columns.keys()).map(Spanned::span);
    if let Some(span) = of_stacks.into_iter().flatten().chain(nested).next() {
        return Err(Mistake::at(
            span,
            "this key is for a Stacks table. An EVM table has `address` and `event`",
        ));
    }
    let Some(event) = file.event else {
        return refuse(name, "this table has no `event`. Add the event's signature");
    };
    let addresses = check_addresses(file.address)?;
    let table = checked(&event, |event| EventTable::new(name.get_ref(), event.parse()?, &addresses))?;
    checked(name, |_| catalog.covers(&TableDecoder::new(vec![table.clone()]).filter())).map(|()| table)
}

fn check_stacks(name: &Text, file: file::Table, directory: &Path) -> Result<StacksTable, Mistake> {
    if let Some(address) = &file.address {
        return refuse(address, "a Stacks table names its contract with `contract`");
    }
    let mut table = match (&file.event, &file.function, &file.contract) {
        (Some(event), Some(_), _) => {
            return refuse(event, "a table is of calls or of events. Remove `function` or `event`");
        }
        (Some(event), ..) => checked(event, |event| StacksTable::events(name.get_ref(), event))?,
        (_, Some(function), _) => {
            checked(function, |function| StacksTable::calls(name.get_ref(), Some(function)))?
        }
        (_, _, Some(_)) => checked(name, |name| StacksTable::calls(name, None))?,
        _ => return refuse(name, "this table selects nothing. Add `contract` and `function`, or `event`"),
    };
    for contract in contracts(file.contract)? {
        table = checked(&contract, |contract| table.contract(contract))?;
    }
    if let Some(include) = file.include_failed.filter(|include| *include.get_ref()) {
        table = checked(&include, |_| table.include_failed())?;
    }
    if let Some(abi) = &file.abi {
        let read = |path: &String| {
            file::read(&directory.join(path.trim())).map_err(|error| format!("cannot read {path}: {error}"))
        };
        let json = checked(abi, read)?;
        table = checked(abi, |_| table.interface(&json))?;
    }
    for (path, wanted) in &file.r#where {
        table = checked(path, |path| add_condition(table, path, wanted))?;
    }
    for (column, file::Column { path, r#type }) in &file.columns {
        table = checked(column, |column| table.column(column, path, r#type))?;
    }
    Ok(table)
}

/// TOML reads a path with no quotes around it as tables within tables, which means the same here.
fn add_condition(table: StacksTable, path: &str, wanted: &Value) -> Result<StacksTable, String> {
    let spelling = |value: &Value| match value {
        Value::String(text) => Ok(text.clone()),
        Value::Integer(number) => Ok(number.to_string()),
        Value::Boolean(value) => Ok(value.to_string()),
        _ => Err("a condition is a string, a whole number, true or false, or a list of those".to_owned()),
    };
    match wanted {
        Value::Table(steps) => steps
            .iter()
            .try_fold(table, |table, (step, wanted)| add_condition(table, &format!("{path}.{step}"), wanted)),
        Value::Array(values) => {
            table.condition(path, values.iter().map(spelling).collect::<Result<Vec<_>, _>>()?)
        }
        value => table.condition(path, [spelling(value)?]),
    }
}
