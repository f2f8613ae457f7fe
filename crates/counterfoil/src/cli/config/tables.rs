//! A pipeline's tables of events.

use super::{
    Family, Mistake, Way, checked,
    file::{self, Addresses, OneOrMore, Text},
    listed, refuse,
};
use counterfoil::{
    evm::{Abi, EventTable, LogCatalog, LogTables, TableDecoder, parse_address},
    primitives::Address,
    stacks::{EntryTables, StacksDecoder, StacksTable},
    table::{ChainTables, Schema, check_name},
};
use std::{collections::BTreeMap, path::Path, sync::Arc};
use toml::{Spanned, Value};

/// All are of one kind of chain, so one list is empty.
#[derive(Default)]
pub struct TableSet {
    evm: Vec<EventTable>,
    stacks: Vec<StacksTable>,
}

impl TableSet {
    pub fn schemas(&self) -> Vec<Arc<Schema>> {
        self.evm.iter().map(EventTable::schema).chain(self.stacks.iter().map(StacksTable::schema)).collect()
    }

    /// The tables as `way` fills them, for a sink that holds times up to `latest_time`.
    pub fn by(&self, way: Way, latest_time: u64) -> Arc<dyn ChainTables> {
        match way {
            Way::Evm(chain, _) => Arc::new(LogTables {
                chain,
                decoder: TableDecoder::new(self.evm.clone()).latest_time(latest_time),
            }),
            Way::Stacks(chain) => Arc::new(EntryTables {
                chain,
                decoder: StacksDecoder::new(self.stacks.clone()).latest_time(latest_time),
            }),
        }
    }

    /// Checks `tables`, each factory before its children.
    pub(super) fn check(
        tables: &BTreeMap<Text, file::Table>,
        family: &Family,
        directory: &Path,
    ) -> Result<Self, Mistake> {
        let (mut set, mut left) = (Self::default(), Vec::from_iter(tables));
        let factory = |table: &'_ file::Table| match table.address.as_ref()?.get_ref() {
            Addresses::Children { table, .. } => Some(table.clone()),
            Addresses::Listed(_) => None,
        };
        while let Some(&(_, first)) = left.first() {
            let is_waiting = |table: &file::Table| {
                factory(table).is_some_and(|factory| left.iter().any(|(name, _)| **name == factory))
            };
            let Some(ready) = left.iter().position(|(_, table)| !is_waiting(table)) else {
                let names = listed(left.iter().map(|(name, _)| name.get_ref()));
                let message = format!(
                    "these factories make a cycle, so none could begin: {names}. Give one of them an address"
                );
                return refuse(&factory(first).expect("it is waiting"), message);
            };
            let (name, table) = left.remove(ready);
            checked(name, |name| check_name(name))?;
            match family {
                Family::Evm(catalog) => set.evm.push(set.check_evm(name, table, catalog, directory)?),
                Family::Stacks => set.stacks.push(check_stacks(name, table, directory)?),
            }
        }
        Ok(set)
    }

    fn check_evm(
        &self,
        name: &Text,
        file: &file::Table,
        catalog: &LogCatalog,
        directory: &Path,
    ) -> Result<EventTable, Mistake> {
        let of_stacks = [
            file.contract.as_ref().map(Spanned::span),
            file.function.as_ref().map(Spanned::span),
            file.include_failed.as_ref().map(Spanned::span),
        ];
        if let Some(span) =
            of_stacks.into_iter().flatten().chain(file.columns.keys().map(Spanned::span)).next()
        {
            return Err(Mistake::at(
                span,
                "this key is for a Stacks table. An EVM table has `address` and `event`",
            ));
        }
        let Some(event) = &file.event else {
            return refuse(
                name,
                "this table has no `event`. Add the event's signature, or its name and an `abi`",
            );
        };
        let signature = match &file.abi {
            Some(abi) => {
                let abi = checked(abi, |path| Abi::parse(&read_beside(directory, path)?))?;
                checked(event, |event| abi.event(event))?
            }
            None if !event.get_ref().contains('(') => {
                return refuse(
                    event,
                    "a name alone needs the table's `abi`. Add that, or write the event's signature in full",
                );
            }
            None => checked(event, |event| event.parse())?,
        };
        let mut table = match file.address.as_ref().map(|given| (given.span(), given.get_ref())) {
            Some((_, Addresses::Children { table, column })) => {
                let Some(factory) = self.evm.iter().find(|factory| factory.schema().name == *table.get_ref())
                else {
                    return refuse(table, format!("this pipeline has no table of events called `{table}`"));
                };
                checked(column, |column| EventTable::of_children(name.get_ref(), signature, factory, column))?
            }
            Some((span, Addresses::Listed(list))) => {
                let addresses = check_addresses(Some(&Spanned::new(span, list.clone())))?;
                checked(event, |_| EventTable::new(name.get_ref(), signature, &addresses))?
            }
            None => checked(event, |_| EventTable::new(name.get_ref(), signature, &[]))?,
        };
        for (field, column) in &file.rename {
            table = checked(field, |field| table.rename(field, column.trim()))?;
        }
        for (field, wanted) in &file.r#where {
            table = checked(field, |field| table.condition(field, &spellings(wanted)?))?;
        }
        checked(name, |_| catalog.covers(&TableDecoder::new(vec![table.clone()]).filter())).map(|()| table)
    }
}

/// An empty list is refused: it reads as "none", yet leaving the key out means "all".
fn contracts(given: Option<&Spanned<OneOrMore>>) -> Result<Vec<Text>, Mistake> {
    match given {
        Some(given) if matches!(given.get_ref(), OneOrMore::More(texts) if texts.is_empty()) => {
            refuse(given, "this list is empty. Name a contract, or leave the key out for every contract")
        }
        given => Ok(given.map(OneOrMore::each).unwrap_or_default()),
    }
}

pub(super) fn check_addresses(given: Option<&Spanned<OneOrMore>>) -> Result<Vec<Address>, Mistake> {
    contracts(given)?.iter().map(|text| checked(text, |text| parse_address(text))).collect()
}

fn read_beside(directory: &Path, path: &str) -> Result<String, String> {
    file::read(&directory.join(path.trim())).map_err(|error| format!("cannot read {path}: {error}"))
}

fn check_stacks(name: &Text, file: &file::Table, directory: &Path) -> Result<StacksTable, Mistake> {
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
    for contract in contracts(file.contract.as_ref())? {
        table = checked(&contract, |contract| table.contract(contract))?;
    }
    if let Some(include) = file.include_failed.as_ref().filter(|include| *include.get_ref()) {
        table = checked(include, |_| table.include_failed())?;
    }
    if let Some(abi) = &file.abi {
        table = checked(abi, |path| table.interface(&read_beside(directory, path)?))?;
    }
    for (path, wanted) in &file.r#where {
        table = checked(path, |path| add_condition(table, path, wanted))?;
    }
    for (column, file::Column { path, r#type }) in &file.columns {
        table = checked(column, |column| table.column(column, path, r#type))?;
    }
    for (old, new) in &file.rename {
        table = checked(old, |old| table.rename(old, new.trim()))?;
    }
    Ok(table)
}

/// TOML reads a path with no quotes around it as tables within tables, which means the same here.
fn add_condition(table: StacksTable, path: &str, wanted: &Value) -> Result<StacksTable, String> {
    match wanted {
        Value::Table(steps) => steps
            .iter()
            .try_fold(table, |table, (step, wanted)| add_condition(table, &format!("{path}.{step}"), wanted)),
        _ => table.condition(path, spellings(wanted)?),
    }
}

/// The values that a condition allows, as text.
pub(super) fn spellings(wanted: &Value) -> Result<Vec<String>, String> {
    let spelling = |value: &Value| match value {
        Value::String(text) => Ok(text.clone()),
        Value::Integer(number) => Ok(number.to_string()),
        Value::Boolean(value) => Ok(value.to_string()),
        _ => Err("a condition is a string, a whole number, true or false, or a list of those".to_owned()),
    };
    match wanted.as_array().map_or(std::slice::from_ref(wanted), Vec::as_slice) {
        [] => Err("this list is empty, so nothing would match".into()),
        values => values.iter().map(spelling).collect(),
    }
}
