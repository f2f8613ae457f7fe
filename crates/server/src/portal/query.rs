//! The body of a request for blocks.

use crate::reply::Refusal;
use counterfoil_evm::{KIND, LogFilter, Selector};
use serde::{Deserialize, de::IgnoredAny};
use std::{
    collections::{BTreeMap, BTreeSet},
    str::FromStr,
};

/// What the index holds of each item, in the order of [`Query`]'s marks.
const BLOCK_FIELDS: [&str; 4] = ["number", "hash", "parentHash", "timestamp"];
const LOG_FIELDS: [&str; 6] =
    ["logIndex", "transactionIndex", "transactionHash", "address", "data", "topics"];
const TRANSACTION_FIELDS: [&str; 2] = ["transactionIndex", "hash"];
const HELD: &str = "this index holds logs, and of each block its number, hash, parentHash and timestamp";

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
struct Body {
    r#type: String,
    from_block: u64,
    to_block: Option<u64>,
    parent_block_hash: Option<String>,
    include_all_blocks: bool,
    fields: Fields,
    logs: Vec<LogSelector>,
    transactions: Vec<IgnoredAny>,
    traces: Vec<IgnoredAny>,
    state_diffs: Vec<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
struct Fields {
    block: BTreeMap<String, bool>,
    log: BTreeMap<String, bool>,
    transaction: BTreeMap<String, bool>,
    // With no selector for them, these select nothing.
    #[serde(rename = "trace")]
    _trace: IgnoredAny,
    #[serde(rename = "stateDiff")]
    _state_diff: IgnoredAny,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
struct LogSelector {
    address: Option<Vec<String>>,
    topic0: Option<Vec<String>>,
    topic1: Option<Vec<String>>,
    topic2: Option<Vec<String>>,
    topic3: Option<Vec<String>>,
    transaction: bool,
    transaction_logs: bool,
    transaction_traces: bool,
    transaction_state_diffs: bool,
}

/// A request that the index can answer.
pub(super) struct Query {
    pub first_height: u64,
    /// Exclusive.
    pub end_height: u64,
    pub parent_hash: Option<String>,
    pub every_block: bool,
    pub filter: LogFilter,
    /// The logs that bring their transaction with them, and those that bring its other logs.
    pub with_transaction: LogFilter,
    pub with_siblings: LogFilter,
    /// Whether each field that the index holds is selected.
    pub block_fields: [bool; 4],
    pub log_fields: [bool; 6],
    pub transaction_fields: [bool; 2],
}

/// `None` if the list can match nothing: it is empty, or all its values are malformed.
fn allowed<T: FromStr + Ord>(list: &Option<Vec<String>>) -> Option<BTreeSet<T>> {
    let Some(list) = list else { return Some(BTreeSet::new()) };
    Some(BTreeSet::from_iter(list.iter().filter_map(|text| text.to_lowercase().parse().ok())))
        .filter(|values| !values.is_empty())
}

impl LogSelector {
    fn selector(&self) -> Option<Selector> {
        Some(Selector {
            addresses: allowed(&self.address)?,
            topics: [
                allowed(&self.topic0)?,
                allowed(&self.topic1)?,
                allowed(&self.topic2)?,
                allowed(&self.topic3)?,
            ],
        })
    }
}

/// Which of the `held` fields are selected, or the name of one that is selected and not held.
fn marks<'a, const N: usize>(
    selected: &'a BTreeMap<String, bool>,
    held: [&str; N],
) -> Result<[bool; N], &'a str> {
    let not_held =
        selected.iter().find(|(name, is_selected)| **is_selected && !held.contains(&name.as_str()));
    not_held.map_or(Ok(held.map(|name| selected.get(name) == Some(&true))), |(name, _)| Err(name))
}

impl Query {
    pub fn parse(body: &[u8]) -> Result<Self, Refusal> {
        let body: Body = serde_json::from_slice(body)
            .map_err(|error| Refusal::invalid(format!("the query is malformed: {error}")))?;
        if body.r#type != KIND {
            return Err(Refusal::invalid("`type` must be \"evm\" for this dataset"));
        }
        if body.from_block >> 62 != 0 || body.to_block.is_some_and(|last| last < body.from_block) {
            return Err(Refusal::invalid("`fromBlock` must be below 2^62, and `toBlock` no less than it"));
        }
        let wants_more =
            body.logs.iter().any(|selector| selector.transaction_traces || selector.transaction_state_diffs);
        if wants_more || body.transactions.len() + body.traces.len() + body.state_diffs.len() > 0 {
            return Err(Refusal::invalid(format!(
                "transactions, traces and state diffs cannot be selected: {HELD}"
            )));
        }
        let not_held =
            |name: &str| Refusal::invalid(format!("the field `{name}` cannot be selected: {HELD}"));
        let filter = |wanted: &dyn Fn(&LogSelector) -> bool| {
            LogFilter(
                body.logs
                    .iter()
                    .filter(|selector| wanted(selector))
                    .filter_map(LogSelector::selector)
                    .collect(),
            )
        };
        // A client checks each selected field of a transaction, so one that is partly known is left out.
        let transaction_fields = marks(&body.fields.transaction, TRANSACTION_FIELDS).unwrap_or_default();
        Ok(Self {
            first_height: body.from_block,
            end_height: body.to_block.map_or(u64::MAX, |last| last.saturating_add(1)),
            every_block: body.include_all_blocks,
            filter: filter(&|_| true),
            with_transaction: filter(&|selector| selector.transaction && transaction_fields.contains(&true)),
            with_siblings: filter(&|selector| selector.transaction_logs),
            block_fields: marks(&body.fields.block, BLOCK_FIELDS).map_err(not_held)?,
            log_fields: marks(&body.fields.log, LOG_FIELDS).map_err(not_held)?,
            transaction_fields,
            parent_hash: body.parent_block_hash,
        })
    }
}
