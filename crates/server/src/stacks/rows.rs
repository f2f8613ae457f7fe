//! Stacks records as the rows of the index API.

use crate::{
    pages::{Parameters, time_json},
    reply::Refusal,
};
use counterfoil_core::{
    Position, Result,
    json::Json,
    records::{Block, Records},
};
use counterfoil_index::{Index, Prepared, Snapshot};
use counterfoil_stacks::{
    BlockFacts, Entry, EventEntry, Filter, Kind, Selector, TransactionEntry, Value,
    wire::{
        clarity::{Strings, write_encoded},
        transaction::{Payload, PostCondition, Transaction},
    },
};
use serde_json::{json, value::RawValue};
use std::{collections::BTreeMap, sync::Arc};

#[derive(Clone, Copy)]
pub(super) enum Shape {
    Call,
    Event { with_context: bool },
    Transaction,
    Block,
    Canonical,
}

/// How one request's rows are written.
pub(super) struct View {
    shape: Shape,
    /// The fields asked for, if not all.
    fields: Option<Vec<String>>,
    /// Every transaction, where events are to carry their transaction's context.
    transactions: Option<Arc<Prepared>>,
}

impl Shape {
    /// The fields that `fields` may name.
    fn fields(self) -> Vec<&'static str> {
        let names = match self {
            Self::Call => {
                "tx_id tx_index contract_id function_name sender status args args_hex result result_hex"
            }
            Self::Event { .. } => {
                "tx_id tx_index event_index event_type contract_id asset_identifier sender recipient amount memo value payload"
            }
            Self::Transaction => {
                "tx_id burn_block_height tx_index tx_type sender status fee nonce sponsored anchor_mode post_condition_mode \
                 post_conditions contract_call token_transfer smart_contract coinbase tenure_change sponsor raw_tx"
            }
            Self::Block | Self::Canonical => {
                "block_hash parent_hash burn_block_height burn_block_hash index_block_hash canonical"
            }
        };
        ["cursor", "block_height", "block_time"].into_iter().chain(names.split_whitespace()).collect()
    }
}

/// One row being written.
struct Row<'a> {
    json: &'a mut Json,
    fields: Option<&'a [String]>,
}

impl Row<'_> {
    /// Writes a field that is shown whatever was asked for.
    #[inline]
    fn always(&mut self, name: &str, write: impl FnOnce(&mut Json) -> &mut Json) -> &mut Self {
        write(self.json.raw(",\"").raw(name).raw("\":"));
        self
    }

    #[inline]
    fn field(&mut self, name: &str, write: impl FnOnce(&mut Json) -> &mut Json) -> &mut Self {
        if self.fields.is_none_or(|fields| fields.iter().any(|field| field == name)) {
            self.always(name, write)
        } else {
            self
        }
    }

    #[inline]
    fn value(&mut self, name: &str, value: impl serde::Serialize) -> &mut Self {
        self.field(name, |json| json.value(&value))
    }
}

fn unless_empty(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

fn hex_or_null<'j>(json: &'j mut Json, bytes: &[u8]) -> &'j mut Json {
    if bytes.is_empty() { json.raw("null") } else { json.hex(bytes) }
}

fn list<T>(
    json: &mut Json,
    items: impl IntoIterator<Item = T>,
    write: impl Fn(&mut Json, T) -> &mut Json,
) -> &mut Json {
    items.into_iter().fold(json.raw("["), |json, item| write(json, item).raw(",")).close(b']')
}

impl View {
    pub fn new(shape: Shape, parameters: &mut Parameters<'_>, index: &Index) -> Result<Self, Refusal> {
        let every_transaction = || {
            Filter::from(Selector {
                kind: Kind::all().filter(|kind| kind.is_transaction()).collect(),
                ..Selector::default()
            })
        };
        let with_context = matches!(shape, Shape::Event { with_context: true, .. });
        let transactions = with_context.then(|| index.prepare(&every_transaction().to_json())).transpose()?;
        Ok(Self { shape, fields: parameters.take_fields(|| shape.fields())?, transactions })
    }

    /// Writes a row, and a comma after it, for each record.
    pub fn write(&self, json: &mut Json, records: &Records, snapshot: &Snapshot) -> Result<()> {
        for block in records.blocks().filter(Block::has_records) {
            let (height, time, facts) =
                (block.header.height, time_json(&block), BlockFacts::of(&block).unwrap_or_default());
            let in_block = |all: &Arc<Prepared>| {
                snapshot
                    .find(all, Position::start_of(height), height + 1, usize::MAX)
                    .map(|found| found.records)
            };
            let transactions = self.transactions.as_ref().map(in_block).transpose()?;
            let context = transactions.as_ref().map(|records| {
                let entries = records.blocks().flat_map(|block| block.records()).filter_map(Entry::read);
                entries
                    .filter_map(
                        |entry| if let Entry::Transaction(tx) = entry { Some((tx.tx_id, tx)) } else { None },
                    )
                    .collect::<BTreeMap<_, _>>()
            });
            for entry in block.records().filter_map(Entry::read) {
                let mut row = Row {
                    json: json.raw("{\"cursor\":").cursor(height, entry.index()),
                    fields: self.fields.as_deref(),
                };
                row.always("block_height", |json| json.number(height));
                if !matches!(self.shape, Shape::Canonical) {
                    row.field("block_time", |json| json.raw(&time));
                }
                match (entry, self.shape) {
                    (Entry::Transaction(tx), Shape::Call) => call(&mut row, &tx),
                    (Entry::Transaction(tx), _) => transaction(&mut row, &tx, &facts),
                    (Entry::Event(entry), _) => {
                        event(&mut row, &entry, context.as_ref().map(|context| context.get(entry.tx_id)))
                    }
                    (Entry::Block(_), shape) => {
                        row.value("block_hash", facts.block_hash)
                            .value("parent_hash", facts.parent_block_hash);
                        row.value("burn_block_height", facts.burn_block_height);
                        row.value(
                            "burn_block_hash",
                            Some(facts.burn_block_hash).filter(|hash| *hash != Default::default()),
                        );
                        if matches!(shape, Shape::Block) {
                            row.value("index_block_hash", block.header.hash).value("canonical", true);
                        }
                    }
                }
                json.raw("},");
            }
        }
        Ok(())
    }
}

fn call(row: &mut Row<'_>, tx: &TransactionEntry<'_>) {
    let args = Value::decode_each(tx.args).unwrap_or_default();
    row.field("tx_id", |json| json.hex(tx.tx_id)).field("tx_index", |json| json.number(tx.tx_index));
    row.value("contract_id", tx.contract_id)
        .value("function_name", tx.function_name)
        .value("sender", tx.sender)
        .value("status", tx.status);
    row.field("args", |json| list(json, &args, |json, (value, _)| value.write_json(json, Strings::Plain)));
    row.field("args_hex", |json| list(json, &args, |json, (_, bytes)| json.hex(bytes)));
    row.field("result", |json| write_encoded(json, tx.result, Strings::Plain))
        .field("result_hex", |json| hex_or_null(json, tx.result));
}

fn event(row: &mut Row<'_>, event: &EventEntry<'_>, context: Option<Option<&TransactionEntry<'_>>>) {
    let (kind, note) = (event.kind, unless_empty(event.note));
    row.field("tx_id", |json| json.hex(event.tx_id)).field("tx_index", |json| json.number(event.tx_index));
    row.field("event_index", |json| json.number(event.event_index))
        .always("event_type", |json| json.value(kind.name()));
    row.value("contract_id", unless_empty(event.contract_id()));
    let texts = [
        ("asset_identifier", kind.has_asset(), event.subject),
        ("sender", kind.has_sender(), event.sender),
        ("recipient", kind.has_recipient(), event.recipient),
        ("amount", kind.has_amount(), event.amount),
    ];
    texts.into_iter().filter(|(_, has, _)| *has).for_each(|(name, _, text)| _ = row.value(name, text));
    match kind {
        Kind::StxTransfer => row.value("memo", note),
        Kind::StxLock => row.value("payload", json!({"unlock_height": note})),
        Kind::Print => row.field("payload", |json| {
            write_encoded(
                json.raw("{\"topic\":").value(&note).raw(",\"value\":"),
                event.value,
                Strings::Plain,
            );
            hex_or_null(json.raw(",\"raw_value\":"), event.value).raw("}")
        }),
        _ if kind.has_value() => row.field("value", |json| json.hex(event.value)),
        _ => row,
    };
    if let Some(tx) = context {
        let texts =
            tx.map_or([""; 5], |tx| [tx.sender, tx.kind.name(), tx.status, tx.contract_id, tx.function_name]);
        for (name, text) in
            ["tx_sender", "tx_type", "tx_status", "tx_contract_id", "tx_function_name"].into_iter().zip(texts)
        {
            row.always(name, |json| json.value(&unless_empty(text)));
        }
    }
}

fn transaction(row: &mut Row<'_>, tx: &TransactionEntry<'_>, facts: &BlockFacts) {
    row.always("tx_id", |json| json.hex(tx.tx_id))
        .value("burn_block_height", facts.burn_block_height)
        .value("tx_index", tx.tx_index);
    row.value("tx_type", tx.kind.name()).value("sender", tx.sender).value("status", tx.status);
    if tx.kind == Kind::ContractCall {
        let args = Value::decode_each(tx.args).unwrap_or_default();
        row.field("contract_call", |json| {
            json.raw("{\"contract_id\":")
                .value(tx.contract_id)
                .raw(",\"function_name\":")
                .value(tx.function_name);
            list(json.raw(",\"function_args\":"), &args, |json, (value, _)| {
                value.write_json(json, Strings::Plain)
            });
            list(json.raw(",\"function_args_hex\":"), &args, |json, (_, bytes)| {
                json.value(&const_hex::encode(bytes))
            });
            write_encoded(json.raw(",\"result\":"), tx.result, Strings::Plain);
            hex_or_null(json.raw(",\"result_hex\":"), tx.result).raw("}")
        });
    }
    if let Ok(described) = serde_json::from_str::<BTreeMap<String, &RawValue>>(tx.described) {
        let known = Shape::Transaction.fields();
        return described
            .iter()
            .filter(|(name, _)| known.contains(&name.as_str()))
            .for_each(|(name, value)| _ = row.value(name, value));
    }

    let raw = [tx.head, tx.args].concat();
    let decoded = Transaction::decode(&raw).ok();
    let named =
        |mode: Option<u8>, names: [&'static str; 3]| names.get(usize::from(mode?).checked_sub(1)?).copied();
    let tx_ref = decoded.as_ref();
    row.value("fee", tx_ref.map(|tx| tx.origin.fee.to_string()))
        .value("nonce", tx_ref.map(|tx| tx.origin.nonce.to_string()));
    row.value("sponsored", tx_ref.map(|tx| tx.sponsor.is_some()));
    if let Some(sponsor) = tx_ref.and_then(|tx| tx.sponsor.as_ref()) {
        row.value("sponsor", json!({"address": sponsor.address, "fee": sponsor.fee.to_string(), "nonce": sponsor.nonce.to_string()}));
    }
    row.value(
        "anchor_mode",
        named(tx_ref.map(|tx| tx.anchor_mode), ["on_chain_only", "off_chain_only", "any"]),
    );
    row.value(
        "post_condition_mode",
        named(tx_ref.map(|tx| tx.post_condition_mode), ["allow", "deny", "originator"]),
    );
    row.field("post_conditions", |json| {
        list(json, tx_ref.into_iter().flat_map(|tx| &tx.post_conditions), post_condition)
    });
    match decoded.map(|tx| tx.payload) {
        Some(Payload::TokenTransfer { recipient, amount, memo }) => {
            let memo = String::from_utf8_lossy(&memo);
            row.value("token_transfer", json!({"recipient": recipient, "amount": amount.to_string(), "memo": memo.trim_end_matches('\0')}))
        }
        Some(Payload::SmartContract { clarity_version, .. }) => row.value(
            "smart_contract",
            json!({"contract_id": tx.contract_id, "clarity_version": clarity_version}),
        ),
        Some(Payload::Coinbase { alt_recipient, is_original: false }) => {
            row.value("coinbase", json!({"alt_recipient": alt_recipient}))
        }
        Some(Payload::TenureChange { cause }) => row.value("tenure_change", json!({"cause": cause})),
        None => row.field("raw_tx", |json| json.hex(&raw)),
        Some(_) => row,
    };
}

fn post_condition<'j>(json: &'j mut Json, condition: &PostCondition) -> &'j mut Json {
    let mut row = Row { json: json.raw("{\"type\":").value(condition.kind), fields: None };
    row.value("principal", &condition.principal)
        .value("condition_code", condition.code)
        .value("condition_code_name", condition.code_name());
    condition.asset_identifier.iter().for_each(|asset| _ = row.value("asset_identifier", asset));
    condition
        .asset_value
        .iter()
        .for_each(|value| _ = row.field("asset_value", |json| value.write_json(json, Strings::Plain)));
    condition.amount.iter().for_each(|amount| _ = row.value("amount", amount.to_string()));
    json.raw("}")
}
