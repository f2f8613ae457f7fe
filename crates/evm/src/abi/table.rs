//! One table for each event.

use super::{Signature, value};
use crate::{Log, Selector, parse_address};
use alloy_dyn_abi::DynSolType;
use alloy_primitives::{Address, B256, hex, keccak256};
use alloy_sol_types::abi::Decoder;
use counterfoil_core::{
    records::Header,
    table::{Cell, Column, ColumnType, Contracts, Schema, TableOutline, Wide, check_name, free_column_name},
};
use std::{collections::BTreeSet, sync::Arc};

/// The last of them names the log's contract.
pub(super) const LOG_COLUMNS: [(&str, ColumnType); 6] = [
    ("block_number", ColumnType::ORDINAL),
    ("block_timestamp", ColumnType::Time),
    ("transaction_hash", ColumnType::Text),
    ("transaction_index", ColumnType::ORDINAL),
    ("log_index", ColumnType::ORDINAL),
    ("contract_address", ColumnType::Text),
];

/// A table with a row for each log of one event.
#[derive(Clone, Debug)]
pub struct EventTable {
    pub(super) schema: Arc<Schema>,
    pub(super) signature: Signature,
    pub(super) selector: Selector,
    /// The table and the column that name its contracts, if it follows a factory.
    pub(super) factory: Option<(String, String)>,
    /// What no source can select by: the place of a column, and the plain text of each value allowed in it.
    conditions: Vec<(usize, BTreeSet<String>)>,
}

impl EventTable {
    /// A table of the event's logs from `addresses`, or from every contract if there are none.
    pub fn new(name: &str, signature: Signature, addresses: &[Address]) -> Result<Self, String> {
        if signature.event.anonymous && addresses.is_empty() {
            return Err(
                "nothing marks an anonymous event's logs but their contract. Add its `address`".into()
            );
        }
        Self::of(name, signature, addresses, None)
    }

    /// A table of the event's logs from each contract that `column` of `factory` names. Only
    /// [`LogTables`](crate::LogTables) can fill it.
    pub fn of_children(
        name: &str,
        signature: Signature,
        factory: &Self,
        column: &str,
    ) -> Result<Self, String> {
        let place = factory.place(column)?;
        let column = factory.schema.columns[place].name.clone();
        if factory.field_type(place) != Some(&DynSolType::Address) {
            return Err(format!("`{column}` does not hold addresses, so it cannot name contracts"));
        }
        Self::of(name, signature, &[], Some((factory.schema.name.clone(), column)))
    }

    fn of(
        name: &str,
        signature: Signature,
        addresses: &[Address],
        factory: Option<(String, String)>,
    ) -> Result<Self, String> {
        check_name(name)?;
        let mut columns: Vec<_> = LOG_COLUMNS.iter().map(|&(name, ty)| Column::new(name, ty)).collect();
        for (place, (input, ty)) in signature.event.inputs.iter().zip(&signature.types).enumerate() {
            let name = free_column_name(&input.name, place, &columns)?;
            let hashed = input.indexed && !value::is_word(ty);
            columns.push(Column {
                note: hashed
                    .then_some("keccak-256 hash of the value: the chain does not log the value itself"),
                is_prose: !hashed && *ty == DynSolType::String,
                is_unbounded: !hashed && !value::is_word(ty),
                ..Column::new(name, value::column_type(ty, input.indexed))
            });
        }
        let mut selector = Selector { addresses: addresses.iter().copied().collect(), ..Selector::default() };
        selector.topics[0].extend((!signature.event.anonymous).then(|| signature.event.selector()));
        let schema = Arc::new(Schema { name: name.into(), columns, key: vec![0, 4] });
        Ok(Self { schema, signature, selector, factory, conditions: Vec::new() })
    }

    /// Calls the column of the field `field` by the name `column`.
    pub fn rename(mut self, field: &str, column: &str) -> Result<Self, String> {
        let old = self.schema.columns[self.place(field)?].name.clone();
        if LOG_COLUMNS.iter().any(|(name, _)| *name == old) {
            return Err(format!("every table has `{old}`. Only an event's own fields can be renamed"));
        }
        Arc::make_mut(&mut self.schema).rename(&old, column).map(|()| self)
    }

    /// Takes only logs whose `field` is one of `values`. If the field is indexed, the source does the selecting.
    pub fn condition(mut self, field: &str, values: &[String]) -> Result<Self, String> {
        let place = self.place(field)?;
        let (column, ty) = (&self.schema.columns[place], self.field_type(place));
        let spell = |text: &String| match ty {
            Some(DynSolType::Address) => parse_address(text).map(hex::encode_prefixed),
            Some(DynSolType::FixedBytes(size)) => hex::decode(text.trim())
                .ok()
                .filter(|bytes| bytes.len() == *size)
                .map(hex::encode_prefixed)
                .ok_or(format!(
                    "`{}` holds {size} bytes. Write `0x` and {} hex digits",
                    column.name,
                    size * 2
                )),
            _ => column.spell(text),
        };
        let inputs = &self.signature.event.inputs;
        let topic =
            place.checked_sub(LOG_COLUMNS.len()).filter(|&field| inputs[field].indexed).map(|field| {
                inputs[..field].iter().filter(|input| input.indexed).count()
                    + usize::from(!self.signature.event.anonymous)
            });
        match topic.zip(ty) {
            _ if values.is_empty() => return Err("this list is empty, so nothing would match".into()),
            Some((topic, ty)) if value::is_word(ty) => {
                let words = values.iter().map(|text| spell(text).map(|plain| word(ty, &plain)));
                self.selector.topics[topic] = words.collect::<Result<_, _>>()?;
            }
            Some((topic, ty)) => self.selector.topics[topic] = hashes(ty, values)?,
            None => self.conditions.push((place, values.iter().map(spell).collect::<Result<_, _>>()?)),
        }
        self.conditions.sort();
        Ok(self)
    }

    /// The table's columns.
    pub fn schema(&self) -> Arc<Schema> {
        self.schema.clone()
    }

    /// The place of the column that has this name, or whose field has.
    fn place(&self, name: &str) -> Result<usize, String> {
        let of_field = self.signature.event.inputs.iter().position(|input| input.name == name.trim());
        let place = |name: &str| self.schema.columns.iter().position(|column| column.name == name);
        match place(name).or(of_field.map(|field| field + LOG_COLUMNS.len())) {
            Some(place) => Ok(place),
            None => self.schema.column(name).map(|column| place(&column.name).expect("it is there")),
        }
    }

    fn field_type(&self, place: usize) -> Option<&DynSolType> {
        match place.checked_sub(LOG_COLUMNS.len()) {
            Some(field) => self.signature.types.get(field),
            None => (place == LOG_COLUMNS.len() - 1).then_some(&DynSolType::Address),
        }
    }

    /// The wording is stored with receipts, so it is part of the stored format.
    pub(super) fn outline(&self) -> TableOutline {
        let fields = Vec::from_iter(
            self.schema.columns[LOG_COLUMNS.len()..].iter().map(|column| column.name.as_str()),
        );
        let mut selection = format!("{} as ({})", self.signature, fields.join(", "));
        let topics =
            self.selector.topics.iter().enumerate().skip(usize::from(!self.signature.event.anonymous));
        for (place, allowed) in topics.filter(|(_, allowed)| !allowed.is_empty()) {
            selection += &format!(" where topic{place} is {}", crate::filter::describe(allowed));
        }
        for (place, allowed) in &self.conditions {
            let digest = keccak256(Vec::from_iter(allowed.iter().map(String::as_str)).join("\0"));
            let (name, first) =
                (&self.schema.columns[*place].name, allowed.first().map_or("", String::as_str));
            selection += &format!(" where {name} is {first:.80} … (digest {})", hex::encode(&digest[..16]));
        }
        let contracts = match self.factory.clone() {
            Some((table, column)) => Contracts::Children { table, column },
            None => Contracts::named(self.selector.addresses.iter().map(hex::encode_prefixed)),
        };
        TableOutline { schema: self.schema(), selection, contracts }
    }

    /// Fills `row`, and returns whether the conditions let it in.
    pub(super) fn decode<'a>(
        &self,
        header: &Header,
        log: &Log<'a>,
        row: &mut Vec<Cell<'a>>,
    ) -> Result<bool, String> {
        row.clear();
        row.extend([
            Cell::Int(header.height as i64),
            Cell::Int(header.timestamp as i64),
            Cell::Hex(log.transaction_hash.as_slice()),
            Cell::Int(log.transaction_index as i64),
            Cell::Int(log.log_index as i64),
            Cell::Hex(log.address.as_slice()),
        ]);
        let mut topics = log.topics[usize::from(!self.signature.event.anonymous)..].iter();
        let mut data = Decoder::new(log.data);
        for (input, ty) in self.signature.event.inputs.iter().zip(&self.signature.types) {
            let cell = match input.indexed.then(|| topics.next()).flatten() {
                Some(topic) => value::word_cell(ty, topic),
                None => value::data_cell(ty, &input.components, &mut data, log.data.len()),
            };
            row.push(cell.map_err(|cause| format!("`{}`: {cause}", self.schema.columns[row.len()].name))?);
        }
        let holds = |(place, allowed): &(usize, BTreeSet<String>)| {
            row[*place].text(self.schema.columns[*place].ty).is_some_and(|text| allowed.contains(&*text))
        };
        Ok(self.conditions.iter().all(holds))
    }
}

/// The topic for the value of `ty` whose plain text is `plain`.
fn word(ty: &DynSolType, plain: &str) -> B256 {
    let bytes = || hex::decode(plain).ok().filter(|bytes| bytes.len() <= 32).unwrap_or_default();
    match ty {
        DynSolType::Address => B256::left_padding_from(&bytes()),
        DynSolType::FixedBytes(_) | DynSolType::Function => B256::right_padding_from(&bytes()),
        _ => Wide::parse(plain, true).map(|number| number.bits.into()).unwrap_or_default(),
    }
}

/// The topics for an indexed field that is logged as its hash. A value may be given as itself or as that hash.
fn hashes(ty: &DynSolType, values: &[String]) -> Result<BTreeSet<B256>, String> {
    let mut topics = BTreeSet::new();
    for text in values {
        let plain = match ty {
            DynSolType::String => Some(keccak256(text)),
            DynSolType::Bytes => hex::decode(text.trim()).ok().map(keccak256),
            _ => None,
        };
        let hashed = text.trim().parse::<B256>().ok();
        plain.or(hashed).ok_or("only this field's hash is logged. Give that, as `0x` and 64 hex digits")?;
        topics.extend(plain.into_iter().chain(hashed));
    }
    Ok(topics)
}
