//! A row of Secondlayer's `/transactions` or `/events`, as a record.

use super::api::seconds;
use crate::{EventEntry, FIRST_EVENT_INDEX, Kind, TransactionEntry};
use counterfoil_core::{
    Batch, BlockHash, Position,
    records::{Header, Records},
};
use serde::{Deserialize, Deserializer, de};
use serde_json::value::RawValue;
use std::{collections::BTreeMap, fmt};

/// The keys of a transaction that its record has a place for, or that are no facts of its own.
const UNDESCRIBED: [&str; 11] = [
    "cursor",
    "block_height",
    "block_time",
    "burn_block_height",
    "tx_id",
    "tx_index",
    "event_index",
    "tx_type",
    "sender",
    "status",
    "contract_call",
];

/// Most rows fit in this, and so are written with no growing.
const TYPICAL_BYTES: usize = 1024;

/// One transaction or event.
pub(super) struct Row {
    /// Its record's place. Transactions and events are numbered apart.
    pub position: Position,
    /// A block of that one record, with only its height and its time.
    pub records: Records,
}

/// An object's members, each parsed only when it is asked for. They are too few for a map to pay.
#[derive(Default)]
struct Members<'a>(Vec<(&'a str, &'a RawValue)>);

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::with_capacity(24)))
    }
}

impl<'de> de::Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: de::MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}

impl<'de> Deserialize<'de> for Row {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let records = Members::deserialize(deserializer)?.block();
        let row = records.and_then(|records| Some(Self { position: records.tally(u64::MAX).last?, records }));
        row.ok_or_else(|| de::Error::custom("a row lacks a field, or has a malformed one"))
    }
}

impl<'a> Members<'a> {
    fn raw(&self, key: &str) -> Option<&'a str> {
        self.0.iter().find(|(name, _)| *name == key).map(|(_, value)| value.get())
    }

    /// `None` if it is missing, null or of another type.
    fn get<T: Deserialize<'a>>(&self, key: &str) -> Option<T> {
        serde_json::from_str(self.raw(key)?).ok()
    }

    fn text(&self, key: &str) -> String {
        self.get(key).unwrap_or_default()
    }

    fn object(&self, key: &str) -> Self {
        self.get(key).unwrap_or_default()
    }

    fn block(&self) -> Option<Records> {
        let (height, timestamp) = (self.get("block_height")?, seconds(self.get("block_time")));
        let (tx_id, tx_index) = (self.get::<BlockHash>("tx_id")?, self.get::<u32>("tx_index")?.into());
        let mut records = Records::default();
        records.reserve(TYPICAL_BYTES);
        records.push_block(&Header { height, hash: BlockHash::default(), parent_hash: None, timestamp }, &[]);
        match if self.raw("event_index").is_some() { self.get::<Option<u32>>("event_index")? } else { None } {
            Some(index) => self.write_event(&tx_id.0, tx_index, index.into(), &mut records)?,
            None => self.write_transaction(&tx_id.0, tx_index, &mut records)?,
        }
        Some(records)
    }

    fn write_event(
        &self,
        tx_id: &[u8; 32],
        tx_index: u64,
        event_index: u64,
        records: &mut Records,
    ) -> Option<()> {
        let kind = Kind::event_named(self.get("event_type")?).ok()?;
        let payload = self.object("payload");
        let subject = self.get("asset_identifier").or_else(|| self.get::<String>("contract_id"));
        let event = EventEntry {
            kind,
            tx_id,
            tx_index,
            event_index,
            subject: &subject.filter(|_| kind.has_contract()).unwrap_or_default(),
            sender: &self.text("sender"),
            recipient: &self.text("recipient"),
            amount: &self.text("amount"),
            note: &self
                .get("memo")
                .or_else(|| payload.get("unlock_height"))
                .unwrap_or_else(|| payload.text("topic")),
            value: &const_hex::decode(payload.get("raw_value").unwrap_or_else(|| self.text("value"))).ok()?,
        };
        event.write(records, &mut Vec::with_capacity(TYPICAL_BYTES));
        Some(())
    }

    fn write_transaction(&self, tx_id: &[u8; 32], tx_index: u64, records: &mut Records) -> Option<()> {
        let name = self.get("tx_type");
        let kind = Kind::all().find(|kind| kind.is_transaction() && Some(kind.name()) == name);
        let call = self.object("contract_call");
        let args = call.get::<Vec<&RawValue>>("function_args_hex").unwrap_or_default();
        let args =
            args.iter().map(|arg| const_hex::decode(arg.get().strip_prefix('"')?.strip_suffix('"')?).ok());
        let described =
            BTreeMap::from_iter(self.0.iter().copied().filter(|(key, _)| !UNDESCRIBED.contains(key)));
        let transaction = TransactionEntry {
            kind: kind.unwrap_or(Kind::BurnchainOp),
            tx_id,
            tx_index,
            contract_id: &call
                .get("contract_id")
                .unwrap_or_else(|| self.object("smart_contract").text("contract_id")),
            function_name: &call.text("function_name"),
            sender: self.get("sender")?,
            status: self.get("status")?,
            result: &const_hex::decode(call.text("result_hex")).ok()?,
            head: &[],
            args: &args.collect::<Option<Vec<_>>>()?.concat(),
            described: &serde_json::to_string(&described).ok()?,
        };
        (tx_index < FIRST_EVENT_INDEX - 1)
            .then(|| transaction.write(records, &mut Vec::with_capacity(TYPICAL_BYTES)))
    }
}
