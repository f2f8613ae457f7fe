//! A block, its transactions and its events as records.
//!
//! A block's own record has the index 0, a transaction's [`FIRST_TRANSACTION_INDEX`] plus its `tx_index`,
//! and an event's [`FIRST_EVENT_INDEX`] plus its `event_index`. A record is its [`Kind`] (one byte), a
//! 32-byte id, and then its fields in the order of their struct: numbers as LEB128, and text and bytes
//! after their length. A header's hashes are `index_block_hash` values.

use counterfoil_core::{
    BlockHash,
    records::{Block, Header, Record, Records, put_varint, take, take_varint},
};
use serde::{Deserialize, Serialize};

/// The record index of a block's first transaction.
pub const FIRST_TRANSACTION_INDEX: u64 = 1;
/// The record index of a block's first event.
pub const FIRST_EVENT_INDEX: u64 = 1_000_000_000;

/// What a record is. The order is part of the stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs, reason = "the names are the index API's")]
pub enum Kind {
    Block,
    ContractCall,
    TokenTransfer,
    SmartContract,
    Coinbase,
    TenureChange,
    PoisonMicroblock,
    /// An operation that was made on Bitcoin, and so has no transaction bytes.
    BurnchainOp,
    /// A transaction that does not decode. Its bytes are kept.
    Unreadable,
    StxTransfer,
    StxMint,
    StxBurn,
    StxLock,
    FtTransfer,
    FtMint,
    FtBurn,
    NftTransfer,
    NftMint,
    NftBurn,
    Print,
}

/// Every kind in order, with its name in the index API.
const KINDS: [(Kind, &str); 20] = [
    (Kind::Block, "block"),
    (Kind::ContractCall, "contract_call"),
    (Kind::TokenTransfer, "token_transfer"),
    (Kind::SmartContract, "smart_contract"),
    (Kind::Coinbase, "coinbase"),
    (Kind::TenureChange, "tenure_change"),
    (Kind::PoisonMicroblock, "poison_microblock"),
    (Kind::BurnchainOp, "unknown"),
    (Kind::Unreadable, "unknown"),
    (Kind::StxTransfer, "stx_transfer"),
    (Kind::StxMint, "stx_mint"),
    (Kind::StxBurn, "stx_burn"),
    (Kind::StxLock, "stx_lock"),
    (Kind::FtTransfer, "ft_transfer"),
    (Kind::FtMint, "ft_mint"),
    (Kind::FtBurn, "ft_burn"),
    (Kind::NftTransfer, "nft_transfer"),
    (Kind::NftMint, "nft_mint"),
    (Kind::NftBurn, "nft_burn"),
    (Kind::Print, "print"),
];

impl Kind {
    /// Every kind.
    pub fn all() -> impl Iterator<Item = Self> {
        KINDS.iter().map(|(kind, _)| *kind)
    }

    /// The kind of event called `name`, or a message that lists them.
    pub fn event_named(name: &str) -> Result<Self, String> {
        let events = || Self::all().filter(|kind| kind.is_event());
        events().find(|kind| kind.name() == name).ok_or_else(|| {
            format!(
                "`{name}` is not a type of event; there are {}",
                events().map(Self::name).collect::<Vec<_>>().join(", ")
            )
        })
    }

    /// Its `tx_type` or `event_type` in the index API.
    pub fn name(self) -> &'static str {
        KINDS[self as usize].1
    }

    /// Whether it is a kind of event.
    pub fn is_event(self) -> bool {
        self >= Self::StxTransfer
    }

    /// Whether it is a kind of transaction.
    pub fn is_transaction(self) -> bool {
        self != Self::Block && !self.is_event()
    }

    /// Whether such an event has an `asset_identifier`.
    pub fn has_asset(self) -> bool {
        (Self::FtTransfer..=Self::NftBurn).contains(&self)
    }

    /// Whether such an event has a `contract_id`.
    pub fn has_contract(self) -> bool {
        self >= Self::FtTransfer
    }

    /// Whether such an event has a `sender`.
    pub fn has_sender(self) -> bool {
        !matches!(self, Self::StxMint | Self::FtMint | Self::NftMint | Self::Print)
    }

    /// Whether such an event has a `recipient`.
    pub fn has_recipient(self) -> bool {
        matches!(
            self,
            Self::StxTransfer
                | Self::StxMint
                | Self::FtTransfer
                | Self::FtMint
                | Self::NftTransfer
                | Self::NftMint
        )
    }

    /// Whether such an event has an `amount`.
    pub fn has_amount(self) -> bool {
        (Self::StxTransfer..=Self::FtBurn).contains(&self)
    }

    /// Whether such an event has a Clarity `value`.
    pub fn has_value(self) -> bool {
        self >= Self::NftTransfer
    }
}

/// What a block has besides its header. Stored as the block's extra bytes, in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[allow(missing_docs, reason = "the names are the node's")]
pub struct BlockFacts {
    pub block_hash: BlockHash,
    pub parent_block_hash: BlockHash,
    pub burn_block_hash: BlockHash,
    pub burn_block_height: u64,
}

impl BlockFacts {
    /// Those of `block`, if its source gave them.
    pub fn of(block: &Block<'_>) -> Option<Self> {
        let mut rest = block.extra;
        let [block_hash, parent_block_hash, burn_block_hash] =
            [take(&mut rest)?, take(&mut rest)?, take(&mut rest)?].map(BlockHash);
        Some(Self {
            block_hash,
            parent_block_hash,
            burn_block_hash,
            burn_block_height: u64::from_le_bytes(take(&mut rest)?),
        })
    }

    /// Begins the block in `records`.
    pub(crate) fn begin(&self, header: &Header, records: &mut Records) {
        let hashes = [self.block_hash.0, self.parent_block_hash.0, self.burn_block_hash.0];
        records.push_block(header, &[hashes.as_flattened(), &self.burn_block_height.to_le_bytes()].concat());
    }

    /// Adds the block's own record, by which it is listed and looked up.
    pub(crate) fn write(&self, header: &Header, records: &mut Records) {
        records.push_record(0, &[&[Kind::Block as u8], &self.block_hash.0, &header.hash.0]);
    }
}

/// A transaction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TransactionEntry<'a> {
    /// Its type.
    pub kind: Kind,
    /// Its id.
    pub tx_id: &'a [u8; 32],
    /// Its place in its block.
    pub tx_index: u64,
    /// The contract that it calls or deploys, if any.
    pub contract_id: &'a str,
    /// The function that it calls, if any.
    pub function_name: &'a str,
    /// Its origin's address, or `unknown`.
    pub sender: &'a str,
    /// `success`, `abort_by_response`, `abort_by_post_condition` or `problematic_skipped`.
    pub status: &'a str,
    /// Its result, as a Clarity value.
    pub result: &'a [u8],
    /// Its bytes, up to a call's arguments. Empty if its source has none.
    pub head: &'a [u8],
    /// A call's arguments, one Clarity value after another.
    pub args: &'a [u8],
    /// Where `head` is empty: a JSON object of what the source told instead.
    pub described: &'a str,
}

/// An event. What its kind does not have is empty.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct EventEntry<'a> {
    /// Its type.
    pub kind: Kind,
    /// Its transaction's id.
    pub tx_id: &'a [u8; 32],
    /// Its transaction's place in the block.
    pub tx_index: u64,
    /// Its place among the block's events.
    pub event_index: u64,
    /// Its asset as `ADDRESS.contract::name`, or a print's contract.
    pub subject: &'a str,
    /// Who sent, burned or locked.
    pub sender: &'a str,
    /// Who received.
    pub recipient: &'a str,
    /// How much, in decimal and within 128 bits.
    pub amount: &'a str,
    /// A transfer's memo in hex, a lock's unlock height, or a print's topic.
    pub note: &'a str,
    /// A token's id or what was printed, as a Clarity value.
    pub value: &'a [u8],
}

/// One record, borrowed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Entry<'a> {
    /// A block, by its `block_hash` and its `index_block_hash`.
    Block([&'a [u8; 32]; 2]),
    /// A transaction.
    Transaction(TransactionEntry<'a>),
    /// An event.
    Event(EventEntry<'a>),
}

fn take_bytes<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = take_varint(rest)?;
    rest.split_off(..length as usize)
}

fn take_text<'a>(rest: &mut &'a [u8]) -> Option<&'a str> {
    std::str::from_utf8(take_bytes(rest)?).ok()
}

fn put_fields(out: &mut Vec<u8>, fields: &[&[u8]]) {
    for field in fields {
        put_varint(out, field.len() as u64);
        out.extend_from_slice(field);
    }
}

impl<'a> Entry<'a> {
    /// The kind of `record`, which is cheaper to tell than all of it.
    #[inline]
    pub fn kind_of(record: Record<'_>) -> Option<Kind> {
        Some(KINDS.get(usize::from(*record.bytes.first()?))?.0)
    }

    /// What `record` holds; `None` if it is not a Stacks record.
    pub fn read(record: Record<'a>) -> Option<Self> {
        let (kind, (tx_id, mut rest)) = (Self::kind_of(record)?, record.bytes[1..].split_first_chunk()?);
        let rest = &mut rest;
        Some(match kind {
            Kind::Block => Self::Block([tx_id, rest.first_chunk()?]),
            _ if kind.is_event() => Self::Event(EventEntry {
                kind,
                tx_id,
                tx_index: take_varint(rest)?,
                event_index: record.index.checked_sub(FIRST_EVENT_INDEX)?,
                subject: take_text(rest)?,
                sender: take_text(rest)?,
                recipient: take_text(rest)?,
                amount: take_text(rest)?,
                note: take_text(rest)?,
                value: take_bytes(rest)?,
            }),
            _ => Self::Transaction(TransactionEntry {
                kind,
                tx_id,
                tx_index: record.index.checked_sub(FIRST_TRANSACTION_INDEX)?,
                contract_id: take_text(rest)?,
                function_name: take_text(rest)?,
                sender: take_text(rest)?,
                status: take_text(rest)?,
                result: take_bytes(rest)?,
                head: take_bytes(rest)?,
                args: take_bytes(rest)?,
                described: take_text(rest)?,
            }),
        })
    }

    /// Its place in its block as users know it: its `tx_index` or `event_index`, or 0 for the block.
    pub fn index(&self) -> u64 {
        match self {
            Self::Block(_) => 0,
            Self::Transaction(tx) => tx.tx_index,
            Self::Event(event) => event.event_index,
        }
    }

    /// The record as JSON, for the table of rejects.
    pub(crate) fn raw_json(&self) -> String {
        let hex = |bytes: &[u8]| const_hex::encode_prefixed(bytes);
        let json = match self {
            Self::Block([hash, _]) => serde_json::json!({"block_hash": hex(*hash)}),
            Self::Transaction(tx) => {
                serde_json::json!({"tx_id": hex(tx.tx_id), "raw_tx": hex(&[tx.head, tx.args].concat()), "raw_result": hex(tx.result)})
            }
            Self::Event(event) => serde_json::json!({
                "tx_id": hex(event.tx_id), "event_type": event.kind, "subject": event.subject, "sender": event.sender,
                "recipient": event.recipient, "amount": event.amount, "note": event.note, "raw_value": hex(event.value),
            }),
        };
        json.to_string().replace("\\u0000", "\\\\x00")
    }
}

impl TransactionEntry<'_> {
    /// Adds it to the last block of `records`. `scratch` saves an allocation for each record.
    pub(crate) fn write(&self, records: &mut Records, scratch: &mut Vec<u8>) {
        scratch.clear();
        put_fields(
            scratch,
            &[self.contract_id, self.function_name, self.sender, self.status].map(str::as_bytes),
        );
        put_fields(scratch, &[self.result, self.head, self.args, self.described.as_bytes()]);
        records
            .push_record(FIRST_TRANSACTION_INDEX + self.tx_index, &[&[self.kind as u8], self.tx_id, scratch]);
    }
}

impl<'a> EventEntry<'a> {
    /// The contract of its asset, or that printed it.
    pub fn contract_id(&self) -> &'a str {
        self.subject.split_once(':').map_or(self.subject, |(contract, _)| contract)
    }

    /// Adds it to the last block of `records`. `scratch` saves an allocation for each record.
    pub(crate) fn write(&self, records: &mut Records, scratch: &mut Vec<u8>) {
        scratch.clear();
        put_varint(scratch, self.tx_index);
        put_fields(
            scratch,
            &[self.subject, self.sender, self.recipient, self.amount, self.note].map(str::as_bytes),
        );
        put_fields(scratch, &[self.value]);
        records.push_record(FIRST_EVENT_INDEX + self.event_index, &[&[self.kind as u8], self.tx_id, scratch]);
    }
}
