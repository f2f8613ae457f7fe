//! One table: what it selects, and its columns.

use super::field::{FieldType, Path, Root, is_spelled, unsigned};
use crate::{Entry, Filter, Kind, Selector, Value, wire::c32::parse_principal};
use counterfoil_core::{
    records::Header,
    table::{
        Cell, ChunkBuilder, Column, ColumnType, Contracts, Schema, TableOutline, check_name, escape,
        free_column_name,
    },
};
use std::{collections::BTreeSet, fmt, sync::Arc};

/// A table with a row for each call of some contracts, or for each event of one type.
#[derive(Clone, Debug)]
pub struct StacksTable {
    pub(super) kind: Kind,
    pub(super) selector: Selector,
    name: String,
    include_failed: bool,
    /// The function's parameters, once its interface is known.
    parameters: Vec<String>,
    conditions: Vec<(Path, BTreeSet<String>)>,
    columns: Vec<Column>,
    /// What fills the last of the columns.
    fields: Vec<(Path, FieldType)>,
}

impl StacksTable {
    /// Successful calls of `function`, or of any function.
    pub fn calls(name: &str, function: Option<&str>) -> Result<Self, String> {
        let mut table = Self::new(name, Kind::ContractCall)?;
        table.selector.function_name.extend(function.map(|name| name.trim().to_owned()));
        if table
            .selector
            .function_name
            .iter()
            .any(|name| name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'('))
        {
            return Err("this is not a function's name, such as `purchase-asset`".into());
        }
        Ok(table)
    }

    /// Events of the type called `event_type`, such as `print` or `ft_transfer`.
    pub fn events(name: &str, event_type: &str) -> Result<Self, String> {
        Self::new(name, Kind::event_named(&event_type.trim().to_lowercase())?)
    }

    fn new(name: &str, kind: Kind) -> Result<Self, String> {
        use ColumnType::{Json, Text, Time, Uint};
        check_name(name)?;
        let (is_call, is_print, ordinal) =
            (kind == Kind::ContractCall, kind == Kind::Print, ColumnType::ORDINAL);
        // Each with whether this table has it, and whether it may be null. `take` fills them in this order.
        let columns = [
            ("block_height", ordinal, true, false),
            ("block_time", Time, true, false),
            ("tx_id", Text, true, false),
            ("tx_index", ordinal, true, false),
            ("event_index", ordinal, !is_call, false),
            ("contract_id", Text, is_call || kind.has_contract(), false),
            ("function_name", Text, is_call, false),
            ("asset_identifier", Text, kind.has_asset(), false),
            ("sender", Text, kind.has_sender(), false),
            ("recipient", Text, kind.has_recipient(), false),
            ("amount", Uint(128), kind.has_amount(), false),
            ("memo", Text, kind == Kind::StxTransfer, true),
            ("unlock_height", Uint(128), kind == Kind::StxLock, true),
            ("topic", Text, is_print, true),
            ("value", if is_print { Json } else { Text }, kind.has_value(), is_print),
            ("raw_value", Text, is_print, false),
            ("status", Text, is_call, false),
            ("args", Json, is_call, false),
            ("result", Json, is_call, true),
            ("result_hex", Text, is_call, true),
        ];
        let columns = columns.into_iter().filter(|(_, _, has, _)| *has).map(|(name, ty, _, nullable)| {
            let is_written = matches!(name, "memo" | "topic");
            let is_unbounded =
                is_written || ty == Json || matches!(name, "value" | "raw_value" | "result_hex");
            Column { nullable, is_prose: is_written, is_unbounded, ..Column::new(name, ty) }
        });
        let (parameters, conditions, fields) = Default::default();
        Ok(Self {
            kind,
            selector: Selector::of(kind),
            name: name.into(),
            include_failed: false,
            parameters,
            conditions,
            columns: columns.collect(),
            fields,
        })
    }

    /// Takes only what is of this contract, or of any that is also added. A token's contract may be given
    /// with its asset, as `ADDRESS.contract::name`.
    pub fn contract(mut self, contract: &str) -> Result<Self, String> {
        let (contract, asset) = contract
            .split_once("::")
            .map_or((contract, None), |(contract, asset)| (contract, Some(asset.trim())));
        let id = parse_principal(contract)?;
        match asset {
            _ if !id.contains('.') => {
                return Err(format!("`{id}` is an account. A contract is ADDRESS.name"));
            }
            _ if self.kind.is_event() && !self.kind.has_contract() => {
                return Err(format!(
                    "`{}` events have no contract. Use `where` on their sender or recipient",
                    self.kind.name()
                ));
            }
            Some(_) if !self.kind.has_asset() => {
                return Err("only a token's events have an asset. Leave out `::` and what follows".into());
            }
            _ if !self.selector.contract_id.is_empty()
                && self.selector.asset_identifier.is_empty() != asset.is_none() =>
            {
                return Err("give every contract with its asset, or none".into());
            }
            _ => self.selector.asset_identifier.extend(asset.map(|asset| format!("{id}::{asset}"))),
        }
        self.selector.contract_id.insert(id);
        Ok(self)
    }

    /// Takes aborted calls too.
    pub fn include_failed(mut self) -> Result<Self, String> {
        self.include_failed = true;
        if self.kind == Kind::ContractCall {
            Ok(self)
        } else {
            Err("only calls can fail. The events of an aborted one are never kept".into())
        }
    }

    /// Gives each of the function's arguments a typed column, from the contract's interface in the JSON that
    /// a node's `/v2/contracts/interface` answers with. Paths may then name arguments.
    pub fn interface(mut self, json: &str) -> Result<Self, String> {
        let interface: serde_json::Value =
            serde_json::from_str(json).map_err(|error| format!("the interface is not JSON: {error}"))?;
        // An explorer's answer wraps it, sometimes as a string.
        let unwrapped = interface["abi"]
            .as_str()
            .and_then(|text| serde_json::from_str(text).ok())
            .unwrap_or(interface["abi"].clone());
        let functions = [&interface, &unwrapped, &interface["body"]]
            .into_iter()
            .find_map(|candidate| candidate["functions"].as_array());
        let functions = functions.ok_or("the interface has no list of `functions`")?;
        let wanted = self
            .selector
            .function_name
            .first()
            .ok_or("an interface names the arguments of one function. Add `function`")?;
        let function = functions.iter().find(|function| function["name"] == **wanted).ok_or_else(|| {
            let public = functions
                .iter()
                .filter(|function| function["access"] == "public")
                .filter_map(|function| function["name"].as_str());
            format!(
                "the interface has no function `{wanted}`; it has {}",
                public.collect::<Vec<_>>().join(", ")
            )
        })?;
        for (place, parameter) in function["args"].as_array().into_iter().flatten().enumerate() {
            let name = parameter["name"].as_str().unwrap_or_default();
            self.parameters.push(name.to_owned());
            let column = free_column_name(name, place, &self.columns)?;
            self.add_field(
                column,
                Path { root: Root::Args, steps: vec![place.to_string()] },
                FieldType::of_interface(&parameter["type"]),
            );
        }
        Ok(self)
    }

    /// Takes only records whose value at `path` is one of `values`.
    pub fn condition(mut self, path: &str, values: impl IntoIterator<Item = String>) -> Result<Self, String> {
        let (path, values): (_, BTreeSet<_>) = (self.path(path)?, values.into_iter().collect());
        let principals = || values.iter().map(|value| parse_principal(value)).collect::<Result<_, _>>();
        match path.root {
            _ if values.is_empty() => return Err("this list is empty, so nothing would match".into()),
            // The source can seek these.
            Root::Sender => self.selector.sender = principals()?,
            Root::Recipient => self.selector.recipient = principals()?,
            _ => self.conditions.push((path, values)),
        }
        Ok(self)
    }

    /// Adds a column of the value at `path`, which is null where there is none. A value of another type than
    /// `ty` makes its record a reject.
    pub fn column(mut self, name: &str, path: &str, ty: &str) -> Result<Self, String> {
        if free_column_name(name, 0, &self.columns)? != name {
            return Err(format!("`{name}` is taken, or is not in snake_case. Name the column otherwise"));
        }
        let path = self.path(path)?;
        self.add_field(name.to_owned(), path, FieldType::named(ty)?);
        Ok(self)
    }

    /// Calls the column `old` by the name `new`.
    pub fn rename(mut self, old: &str, new: &str) -> Result<Self, String> {
        let mut schema = Schema::clone(&self.schema());
        schema.rename(old, new)?;
        self.columns = schema.columns;
        Ok(self)
    }

    /// The contracts that it takes, each with its asset if it was given so.
    pub(super) fn contracts(&mut self) -> &mut BTreeSet<String> {
        let Selector { contract_id, asset_identifier, .. } = &mut self.selector;
        if asset_identifier.is_empty() { contract_id } else { asset_identifier }
    }

    /// What stands for the contract of `entry` among [`contracts`](Self::contracts).
    pub(super) fn contract_of<'a>(&self, entry: &Entry<'a>) -> &'a str {
        match entry {
            Entry::Transaction(tx) => tx.contract_id,
            Entry::Event(event) if self.selector.asset_identifier.is_empty() => event.contract_id(),
            Entry::Event(event) => event.subject,
            Entry::Block(_) => "",
        }
    }

    /// The wording is stored with receipts, so it is part of the stored format.
    pub(super) fn outline(&self) -> TableOutline {
        let mut anyones = self.clone();
        let contracts = Contracts::named(std::mem::take(anyones.contracts()));
        anyones.selector.contract_id.clear();
        let names = Vec::from_iter(self.columns.iter().map(|column| column.name.as_str())).join(", ");
        TableOutline {
            schema: self.schema(),
            selection: super::abridged(format!("{anyones} as ({names})")),
            contracts,
        }
    }

    fn add_field(&mut self, name: String, path: Path, ty: FieldType) {
        let is_unbounded = matches!(ty, FieldType::String | FieldType::Buffer | FieldType::Json);
        let column = Column::new(name, ty.column_type());
        self.columns.push(Column {
            nullable: true,
            is_prose: ty == FieldType::String,
            is_unbounded,
            ..column
        });
        self.fields.push((path, ty));
    }

    fn path(&self, text: &str) -> Result<Path, String> {
        let (kind, is_call) = (self.kind, self.kind == Kind::ContractCall);
        let roots = [
            ("args", Root::Args, is_call),
            ("result", Root::Value, is_call),
            ("status", Root::Status, is_call),
            ("value", Root::Value, kind.has_value()),
            ("sender", Root::Sender, kind.has_sender()),
            ("recipient", Root::Recipient, kind.has_recipient()),
            ("asset_identifier", Root::Asset, kind.has_asset()),
            ("amount", Root::Amount, kind.has_amount()),
        ];
        let roots: Vec<_> = roots.into_iter().filter(|(_, _, has)| *has).collect();
        let mut steps: Vec<_> = text
            .trim()
            .trim_start_matches("payload.")
            .split(['.', '[', ']'])
            .filter(|step| !step.is_empty())
            .map(str::to_owned)
            .collect();
        let Some(&(_, root, _)) =
            roots.iter().find(|(name, ..)| steps.first().is_some_and(|first| first == name))
        else {
            return Err(format!(
                "`{text}` is not a path in this table. Begin it with one of {}",
                roots.iter().map(|(name, ..)| *name).collect::<Vec<_>>().join(", ")
            ));
        };
        steps.remove(0);
        match (root, steps.first_mut()) {
            (Root::Args, Some(name)) if name.parse::<usize>().is_err() => {
                let unknown = || {
                    format!(
                        "there is no argument `{name}`. Give its place, such as args.0, or the contract's interface as `abi`"
                    )
                };
                *name = self
                    .parameters
                    .iter()
                    .position(|parameter| parameter == name)
                    .ok_or_else(unknown)?
                    .to_string();
            }
            (Root::Args | Root::Value, _) | (_, None) => {}
            _ => return Err(format!("`{text}` goes into a value that has no parts")),
        }
        Ok(Path { root, steps })
    }

    /// The table's columns.
    pub fn schema(&self) -> Arc<Schema> {
        let key = vec![0, if self.kind.is_event() { 4 } else { 3 }];
        Arc::new(Schema { name: self.name.clone(), columns: self.columns.clone(), key })
    }

    /// Adds the row for `entry`, which the selector matches, unless a condition leaves it out.
    pub(super) fn take(
        &self,
        header: &Header,
        entry: &Entry<'_>,
        chunk: &mut ChunkBuilder,
    ) -> Result<(), String> {
        let kind = self.kind;
        let decode = |name: &str, bytes: &[u8]| {
            if bytes.is_empty() {
                Ok(Value::None)
            } else {
                Value::decode(bytes).map_err(|cause| format!("`{name}`: {cause}"))
            }
        };
        let (args, value) = match entry {
            Entry::Transaction(tx) if tx.status == "success" || self.include_failed => {
                let args = Value::decode_each(tx.args).map_err(|cause| format!("`args`: {cause}"))?;
                (
                    Value::List(args.into_iter().map(|(value, _)| value).collect()),
                    decode("result", tx.result)?,
                )
            }
            Entry::Event(event) => (Value::None, decode("value", event.value)?),
            _ => return Ok(()),
        };
        let plain: Vec<_> = self
            .conditions
            .iter()
            .map(|(path, _)| path)
            .chain(self.fields.iter().map(|(path, _)| path))
            .map(|path| plain_value(path.root, entry))
            .collect();
        let root = |root: Root, place: usize| match root {
            Root::Args => &args,
            Root::Value => &value,
            _ => &plain[place],
        };
        let holds = |(place, (path, wanted)): (usize, &(Path, BTreeSet<String>))| {
            path.follow(root(path.root, place))
                .is_some_and(|found| wanted.iter().any(|wanted| is_spelled(found, wanted)))
        };
        if !self.conditions.iter().enumerate().all(holds) {
            return Ok(());
        }

        let json = |value| {
            FieldType::Json
                .cell(Some(value).filter(|value: &&Value| **value != Value::None))
                .unwrap_or(Cell::Null)
        };
        let number = |text: &str| text.parse().map_or(Cell::Null, unsigned);
        let mut row = Vec::with_capacity(self.columns.len());
        row.extend([Cell::Int(header.height as i64), Cell::Int(header.timestamp as i64)]);
        match entry {
            Entry::Transaction(tx) => {
                row.extend([Cell::Hex(tx.tx_id), Cell::Int(tx.tx_index as i64)]);
                row.extend(
                    [tx.contract_id, tx.function_name, tx.sender, tx.status]
                        .map(|text| Cell::Text(escape(text.as_bytes()))),
                );
                row.extend([
                    json(&args),
                    json(&value),
                    if tx.result.is_empty() { Cell::Null } else { Cell::Hex(tx.result) },
                ]);
            }
            Entry::Event(event) => {
                row.extend([
                    Cell::Hex(event.tx_id),
                    Cell::Int(event.tx_index as i64),
                    Cell::Int(event.event_index as i64),
                ]);
                let texts = [
                    (kind.has_contract(), event.contract_id()),
                    (kind.has_asset(), event.subject),
                    (kind.has_sender(), event.sender),
                    (kind.has_recipient(), event.recipient),
                ];
                row.extend(
                    texts
                        .into_iter()
                        .filter(|(has, _)| *has)
                        .map(|(_, text)| Cell::Text(escape(text.as_bytes()))),
                );
                row.extend(kind.has_amount().then(|| number(event.amount)));
                if row.last() == Some(&Cell::Null) {
                    return Err("`amount` is not a whole number within 128 bits".into());
                }
                let note = if event.note.is_empty() {
                    Cell::Null
                } else {
                    Cell::Text(escape(event.note.as_bytes()))
                };
                match kind {
                    Kind::StxTransfer => row.push(note),
                    Kind::StxLock => row.push(number(event.note)),
                    Kind::Print => row.extend([note, json(&value), Cell::Hex(event.value)]),
                    _ => row.extend(kind.has_value().then_some(Cell::Hex(event.value))),
                }
            }
            Entry::Block(_) => {}
        }
        for ((path, ty), place) in self.fields.iter().zip(self.conditions.len()..) {
            let misfit = |column: &Column| {
                format!("`{}`: the value at {path} is not of the type {}", column.name, ty.name())
            };
            row.push(
                ty.cell(path.follow(root(path.root, place)))
                    .ok_or_else(|| misfit(&self.columns[row.len()]))?,
            );
        }
        chunk.push(&row);
        Ok(())
    }
}

/// The value of a root that is a plain field of the record.
fn plain_value(root: Root, entry: &Entry<'_>) -> Value {
    match (root, entry) {
        (Root::Sender, Entry::Transaction(tx)) => Value::Principal(tx.sender.into()),
        (Root::Status, Entry::Transaction(tx)) => Value::Ascii(tx.status.into()),
        (Root::Sender, Entry::Event(event)) => Value::Principal(event.sender.into()),
        (Root::Recipient, Entry::Event(event)) => Value::Principal(event.recipient.into()),
        (Root::Asset, Entry::Event(event)) => Value::Ascii(event.subject.into()),
        (Root::Amount, Entry::Event(event)) => event.amount.parse().map_or(Value::None, Value::Uint),
        _ => Value::None,
    }
}

/// Stored with receipts, so the wording is part of the stored format.
impl fmt::Display for StacksTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}{}",
            Filter::from(self.selector.clone()).to_json(),
            if self.include_failed { " with failed calls" } else { "" }
        )?;
        for (path, values) in &self.conditions {
            write!(f, " where {path} is {}", serde_json::json!(values))?;
        }
        let columns = &self.columns[self.columns.len() - self.fields.len()..];
        columns.iter().zip(&self.fields).try_for_each(|(column, (path, ty))| {
            write!(f, " with {} as {} at {path}", column.name, ty.name())
        })
    }
}
