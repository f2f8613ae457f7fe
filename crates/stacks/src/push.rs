//! The body of a node's `/new_block`, as records.

use crate::{
    BlockFacts, EventEntry, FIRST_EVENT_INDEX, FIRST_TRANSACTION_INDEX, Kind, TransactionEntry,
    wire::transaction::{Payload, Transaction},
};
use counterfoil_core::{
    BlockHash,
    records::{Header, Records},
};
use serde::Deserialize;
use serde_json::value::RawValue;
use std::{borrow::Cow, collections::HashMap};

#[derive(Deserialize)]
struct WireBlock<'a> {
    block_height: u64,
    block_hash: BlockHash,
    parent_block_hash: BlockHash,
    index_block_hash: BlockHash,
    parent_index_block_hash: BlockHash,
    burn_block_height: u64,
    burn_block_hash: Option<BlockHash>,
    block_time: Option<u64>,
    burn_block_time: Option<u64>,
    #[serde(borrow)]
    transactions: Vec<WireTransaction<'a>>,
    #[serde(borrow)]
    events: Vec<WireEvent<'a>>,
}

#[derive(Deserialize)]
struct WireTransaction<'a> {
    txid: BlockHash,
    tx_index: u32,
    raw_tx: &'a str,
    raw_result: &'a str,
    status: &'a str,
}

#[derive(Deserialize)]
struct WireEvent<'a> {
    txid: BlockHash,
    event_index: u64,
    committed: Option<bool>,
    #[serde(rename = "type")]
    kind: &'a str,
    /// It stands under a key equal to the type.
    #[serde(
        borrow,
        alias = "stx_transfer_event",
        alias = "stx_mint_event",
        alias = "stx_burn_event",
        alias = "stx_lock_event",
        alias = "ft_transfer_event",
        alias = "ft_mint_event",
        alias = "ft_burn_event",
        alias = "nft_transfer_event",
        alias = "nft_mint_event",
        alias = "nft_burn_event",
        alias = "smart_contract_event"
    )]
    contract_event: Option<WireFields<'a>>,
}

#[derive(Clone, Copy, Default, Deserialize)]
struct WireFields<'a> {
    asset_identifier: Option<&'a str>,
    contract_identifier: Option<&'a str>,
    #[serde(alias = "locked_address")]
    sender: Option<&'a str>,
    recipient: Option<&'a str>,
    #[serde(alias = "locked_amount")]
    amount: Option<&'a str>,
    #[serde(alias = "unlock_height", alias = "topic")]
    memo: Option<&'a str>,
    raw_value: Option<&'a str>,
}

/// One pushed block.
#[derive(Clone, Debug)]
pub struct Pushed {
    /// Its header.
    pub header: Header,
    /// The height of the Bitcoin block that it is anchored to.
    pub burn_block_height: u64,
    /// How many transactions it has.
    pub transactions: usize,
    /// How many committed events it has.
    pub events: usize,
    /// The block.
    pub records: Records,
}

impl Pushed {
    /// Reads the body of a `/new_block`. The error names the field that is wrong.
    ///
    /// Events are put in order and numbered afresh, and uncommitted ones are dropped. A transaction that
    /// does not decode is kept raw.
    pub fn parse(body: &[u8]) -> Result<Self, String> {
        let mut block: WireBlock<'_> = serde_json::from_slice(body).map_err(|error| {
            // Only now is it worth the time to find where.
            let located = serde_path_to_error::deserialize::<_, WireBlock<'_>>(
                &mut serde_json::Deserializer::from_slice(body),
            );
            located.err().map_or(error.to_string(), |located| located.to_string())
        })?;
        if block.block_height >> 62 != 0 {
            return Err("block_height: it is too large".into());
        }
        let timestamp = [block.block_time, block.burn_block_time]
            .into_iter()
            .flatten()
            .find(|time| *time > 0)
            .unwrap_or(0);
        let header = Header {
            height: block.block_height,
            hash: block.index_block_hash,
            parent_hash: Some(block.parent_index_block_hash),
            timestamp,
        };
        let facts = BlockFacts {
            block_hash: block.block_hash,
            parent_block_hash: block.parent_block_hash,
            burn_block_hash: block.burn_block_hash.unwrap_or_default(),
            burn_block_height: block.burn_block_height,
        };
        let (mut records, mut scratch) = (Records::default(), Scratch::default());
        records.reserve(body.len() / 2);
        facts.begin(&header, &mut records);
        facts.write(&header, &mut records);

        block.transactions.sort_by_key(|tx| tx.tx_index);
        for (place, tx) in block.transactions.iter().enumerate() {
            let is_repeat =
                block.transactions[..place].last().is_some_and(|before| before.tx_index == tx.tx_index);
            if is_repeat || u64::from(tx.tx_index) >= FIRST_EVENT_INDEX - FIRST_TRANSACTION_INDEX {
                return Err(format!("transactions: the tx_index {} is repeated or too large", tx.tx_index));
            }
            tx.write(header.height, &mut records, &mut scratch)
                .map_err(|cause| format!("transactions[tx_index {}].{cause}", tx.tx_index))?;
        }

        let places: HashMap<_, _> =
            block.transactions.iter().map(|tx| (tx.txid, u64::from(tx.tx_index))).collect();
        let committed = block.events.iter().filter(|event| event.committed != Some(false));
        let mut events: Vec<_> = committed
            .filter_map(|event| {
                Some((places.get(&event.txid).copied().unwrap_or(0), event.kind(header.height)?, event))
            })
            .collect();
        events.sort_by_key(|(tx_index, _, event)| (*tx_index, event.event_index));
        for (&(tx_index, kind, event), rank) in events.iter().zip(0..) {
            let written = event.write(kind, tx_index, rank, &mut records, &mut scratch);
            written.map_err(|cause| {
                format!("events[event_index {}].{}.{cause}", event.event_index, event.kind)
            })?;
        }
        Ok(Self {
            header,
            burn_block_height: block.burn_block_height,
            transactions: block.transactions.len(),
            events: events.len(),
            records,
        })
    }
}

#[derive(Default)]
struct Scratch {
    raw: Vec<u8>,
    value: Vec<u8>,
    record: Vec<u8>,
}

fn unhex(field: &str, text: &str, out: &mut Vec<u8>) -> Result<(), String> {
    let digits = text.strip_prefix("0x").unwrap_or(text);
    out.resize(digits.len() / 2, 0);
    const_hex::decode_to_slice(digits, out).map_err(|error| format!("{field}: it is not hex: {error}"))
}

impl WireTransaction<'_> {
    fn write(
        &self,
        height: u64,
        records: &mut Records,
        Scratch { raw, value, record }: &mut Scratch,
    ) -> Result<(), String> {
        unhex("raw_tx", self.raw_tx, raw)?;
        unhex("raw_result", self.raw_result, value)?;
        let mut entry = TransactionEntry {
            kind: Kind::BurnchainOp,
            tx_id: &self.txid.0,
            tx_index: self.tx_index.into(),
            contract_id: "",
            function_name: "",
            sender: "unknown",
            status: self.status,
            result: value,
            head: raw,
            args: &[],
            described: "",
        };
        let (decoded, deployed) = (Transaction::decode(raw), &mut String::new());
        match &decoded {
            Err(_) if **raw == [0] => {}
            Err(cause) => {
                entry.kind = Kind::Unreadable;
                tracing::warn!(
                    "the transaction {} in block {height} does not decode, and is kept raw: {cause}",
                    self.txid
                );
            }
            Ok(Transaction { origin, payload, .. }) => {
                entry.sender = &origin.address;
                entry.kind = match payload {
                    Payload::ContractCall { contract_id, function_name, args } => {
                        (entry.contract_id, entry.function_name) = (contract_id, function_name);
                        (entry.head, entry.args) = raw.split_at(raw.len() - args.len());
                        Kind::ContractCall
                    }
                    Payload::SmartContract { name, .. } => {
                        *deployed = format!("{}.{name}", origin.address);
                        entry.contract_id = deployed;
                        Kind::SmartContract
                    }
                    Payload::TokenTransfer { .. } => Kind::TokenTransfer,
                    Payload::Coinbase { .. } => Kind::Coinbase,
                    Payload::TenureChange { .. } => Kind::TenureChange,
                    Payload::PoisonMicroblock => Kind::PoisonMicroblock,
                };
            }
        }
        entry.write(records, record);
        Ok(())
    }
}

impl WireEvent<'_> {
    /// A type that a later node brings is passed over, since refusing it would stall that node.
    fn kind(&self, height: u64) -> Option<Kind> {
        let kind = match self.kind.strip_suffix("_event") {
            Some("contract" | "smart_contract") => Some(Kind::Print),
            name => Kind::all().find(|kind| kind.is_event() && Some(kind.name()) == name),
        };
        if kind.is_none() {
            tracing::warn!(
                "block {height} has an event of the unknown type {:?}, which is left out. Upgrade Counterfoil",
                self.kind
            );
        }
        kind
    }

    fn write(
        &self,
        kind: Kind,
        tx_index: u64,
        event_index: u64,
        records: &mut Records,
        scratch: &mut Scratch,
    ) -> Result<(), String> {
        let fields = self.contract_event.unwrap_or_default();
        let field = |name: &str, value: Option<_>, is_wanted: bool| match value {
            _ if !is_wanted => Ok(""),
            value => value.ok_or_else(|| format!("{name}: it is missing")),
        };
        let subject = match kind {
            Kind::Print => field("contract_identifier", fields.contract_identifier, true)?,
            _ => field("asset_identifier", fields.asset_identifier, kind.has_asset())?,
        };
        let (sender, recipient) = (
            field("sender", fields.sender, kind.has_sender())?,
            field("recipient", fields.recipient, kind.has_recipient())?,
        );
        let amount = field("amount", fields.amount, kind.has_amount())?;
        if kind.has_amount() && amount.parse::<u128>().is_err() {
            return Err("amount: it is not a whole number within 128 bits".into());
        }
        unhex("raw_value", field("raw_value", fields.raw_value, kind.has_value())?, &mut scratch.value)?;
        let (tx_id, note, value) = (&self.txid.0, fields.memo.unwrap_or_default(), &scratch.value);
        EventEntry { kind, tx_id, tx_index, event_index, subject, sender, recipient, amount, note, value }
            .write(records, &mut scratch.record);
        Ok(())
    }
}

/// The block in one line of an archive of a node's pushes; `None` if the line is another kind of push.
///
/// A line is JSON, `{"path", "body"}`, or else an id, a time, a path and a body with tabs between them.
pub fn read_archive_line(line: &[u8]) -> Result<Option<Pushed>, String> {
    #[derive(Deserialize)]
    struct Line<'a> {
        #[serde(borrow)]
        path: Cow<'a, str>,
        #[serde(borrow)]
        body: &'a RawValue,
    }
    let (path, body) = if line.starts_with(b"{") {
        let line: Line<'_> = serde_json::from_slice(line)
            .map_err(|error| format!("{error}. A JSON line is {{\"path\": …, \"body\": …}}"))?;
        (Cow::from(line.path.into_owned().into_bytes()), Cow::from(line.body.get().as_bytes()))
    } else {
        let fields: Vec<_> = line.splitn(4, |byte| *byte == b'\t').collect();
        let [_id, _time, path, body] = fields[..] else {
            return Err("it is neither JSON nor an id, a time, a path and a body with tabs between".into());
        };
        (path.into(), body.into())
    };
    if *path != *b"/new_block" {
        return Ok(None);
    }
    // Archives are dumps of a PostgreSQL table, in which a backslash of the JSON is doubled.
    let undoubled = || Pushed::parse(String::from_utf8_lossy(&body).replace("\\\\", "\\").as_bytes());
    Pushed::parse(&body).or_else(|error| undoubled().map_err(|_| error)).map(Some)
}
