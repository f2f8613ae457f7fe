//! Recorded blocks: a line is `{"block", "receipts"}` or `{"block", "logs"}`, in a node's own JSON.

use crate::{
    LogFilter,
    rpc::{
        logs::{BlockLogs, Logs},
        wire::{Unusable, WireHeader, WireLog, WireReceipt},
    },
};
use counterfoil_core::{
    Batch,
    records::{Header, Records},
};
use serde::Deserialize;

#[derive(Deserialize)]
struct Line<'a> {
    #[serde(borrow)]
    block: WireHeader<'a>,
    #[serde(borrow)]
    receipts: Option<Vec<WireReceipt<'a>>>,
    #[serde(borrow)]
    logs: Option<Vec<WireLog<'a>>>,
}

/// The header in a recorded line, and the block with the logs that `filter` selects if any were recorded.
pub fn read_recorded(line: &[u8], filter: &LogFilter) -> Result<(Header, Option<Records>), String> {
    let Line { block, receipts, logs } = serde_json::from_slice(line).map_err(|error| {
        let cause = error.to_string().replace("at line 1 column", "at column");
        format!("{cause}. Each line must be {{\"block\": …, \"receipts\": […]}} or {{\"block\": …, \"logs\": […]}}")
    })?;
    let header = block.read()?.header;
    let Some(logs) =
        receipts.map(|receipts| receipts.into_iter().flat_map(|receipt| receipt.logs).collect()).or(logs)
    else {
        return Ok((header, None));
    };
    let foreign = || format!("some of its logs are not those of its block, {}", header.height);
    let logs = Logs::of(logs, |log| filter.matches(log)).map_err(|unusable| match unusable {
        Unusable::Mixed => foreign(),
        Unusable::Malformed(cause) => cause,
    })?;
    let mut records = Records::default();
    logs.blocks.into_values().for_each(|BlockLogs { records: block, .. }| records.append(block));
    if records.blocks().any(|block| block.header.id() != header.id()) {
        return Err(foreign());
    }
    if records.replace_header(&header).is_none() {
        records.push_block(&header, &[]);
    }
    Ok((header, Some(records)))
}
