//! Calls and events with their Clarity values, for handlers.

use crate::{Entry, Filter, Kind, Value, wire::Malformed};
use counterfoil_core::{
    BlockHash, Decode, Events, Located, Position,
    records::{Header, Records},
    table::Reject,
};
use std::collections::BTreeMap;

/// A contract call.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "the names are the index API's")]
pub struct Call {
    pub block_height: u64,
    /// Seconds since 1970.
    pub block_time: u64,
    pub tx_id: BlockHash,
    pub tx_index: u64,
    pub contract_id: String,
    pub function_name: String,
    pub sender: String,
    /// `success`, or why the call was aborted.
    pub status: String,
    pub args: Vec<Value>,
    pub result: Option<Value>,
}

/// An event. What its kind does not have is `None`.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "the names are the index API's")]
pub struct Event {
    pub block_height: u64,
    /// Seconds since 1970.
    pub block_time: u64,
    pub tx_id: BlockHash,
    pub tx_index: u64,
    pub event_index: u64,
    pub kind: Kind,
    pub contract_id: Option<String>,
    pub asset_identifier: Option<String>,
    pub sender: Option<String>,
    pub recipient: Option<String>,
    pub amount: Option<u128>,
    /// A token's id, or what was printed.
    pub value: Option<Value>,
}

/// What a handler is given. Within a block, the calls come first and then the events.
#[derive(Clone, Debug, PartialEq)]
pub enum Activity {
    /// A contract call.
    Call(Call),
    /// An event.
    Event(Event),
}

impl Located for Activity {
    fn position(&self) -> Position {
        match self {
            Self::Call(call) => Position { height: call.block_height, index: call.tx_index },
            Self::Event(event) => Position { height: event.block_height, index: event.event_index },
        }
    }
}

/// Turns a filter's records into [`Activity`].
pub struct TypedDecoder(pub(crate) Filter);

fn activity(header: &Header, entry: &Entry<'_>) -> Result<Option<Activity>, Malformed> {
    let (block_height, block_time) = (header.height, header.timestamp);
    let text = |text: &str| (!text.is_empty()).then(|| text.to_owned());
    let value = |bytes: &[u8]| (!bytes.is_empty()).then(|| Value::decode(bytes)).transpose();
    Ok(match entry {
        Entry::Transaction(tx) if tx.kind == Kind::ContractCall => Some(Activity::Call(Call {
            block_height,
            block_time,
            tx_id: BlockHash(*tx.tx_id),
            tx_index: tx.tx_index,
            contract_id: tx.contract_id.into(),
            function_name: tx.function_name.into(),
            sender: tx.sender.into(),
            status: tx.status.into(),
            args: Value::decode_each(tx.args)?.into_iter().map(|(value, _)| value).collect(),
            result: value(tx.result)?,
        })),
        Entry::Event(event) => Some(Activity::Event(Event {
            block_height,
            block_time,
            tx_id: BlockHash(*event.tx_id),
            tx_index: event.tx_index,
            event_index: event.event_index,
            kind: event.kind,
            contract_id: text(event.contract_id()),
            asset_identifier: text(event.subject).filter(|_| event.kind.has_asset()),
            sender: text(event.sender),
            recipient: text(event.recipient),
            amount: event.amount.parse().ok(),
            value: value(event.value)?,
        })),
        _ => None,
    })
}

impl Decode<Records> for TypedDecoder {
    type Batch = Events<Activity>;

    fn selections(&self) -> BTreeMap<String, String> {
        [("activity".to_owned(), self.0.to_string())].into()
    }

    fn decode(&self, records: Records) -> Events<Activity> {
        let mut batch = Events { heap_bytes: records.as_bytes().len() * 2, ..Events::default() };
        for block in records.blocks() {
            for entry in block.records().filter_map(Entry::read) {
                match activity(&block.header, &entry) {
                    Ok(activity) => batch.events.extend(activity),
                    Err(cause) => {
                        let table = if matches!(entry, Entry::Event(_)) { "events" } else { "calls" };
                        let position = Position { height: block.header.height, index: entry.index() };
                        batch.rejects.push(Reject {
                            table: table.into(),
                            position,
                            reason: cause.to_string(),
                            raw: entry.raw_json(),
                        });
                    }
                }
            }
        }
        batch
    }
}
