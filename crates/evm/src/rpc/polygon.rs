//! Polygon's state-sync logs, which are those of deposits over its bridge.
//!
//! Until the Madhugiri fork they belong to a transaction that is in no bloom, and that bor leaves out of `eth_getLogs`
//! by default. It ends the first block of a sprint, whose header lists it, and it has a receipt.

use super::{
    fault::{Fault, Kind},
    logs::Logs,
    node::Node,
    wire::BlockHeader,
};
use crate::LogFilter;
use alloy_primitives::hex;
use futures::{StreamExt, TryStreamExt, stream};
use std::ops::RangeInclusive;

/// For mainnet and Amoy: the chain's id, the height at which sprints went from 64 blocks to 16, and Madhugiri's.
const NETWORKS: [(u64, u64, u64); 2] = [(137, 38_189_056, 80_084_800), (80_002, 0, 28_899_616)];
/// An endpoint that has included this many in a row is taken to include them all.
const STATE_SYNCS_TO_TRUST: u32 = 32;
const RECEIPTS_IN_FLIGHT: usize = 8;

/// Whether an endpoint's `eth_getLogs` has state-sync logs.
#[derive(Default)]
pub(super) struct StateSyncs {
    included: u32,
    has_left_one_out: bool,
}

impl Node {
    /// Those of `heights` that may have state-sync logs which `eth_getLogs` lacks.
    pub fn state_sync_heights(&self, heights: RangeInclusive<u64>) -> Vec<u64> {
        let network = NETWORKS.iter().find(|(id, ..)| self.chain_id.get() == Some(id));
        let Some((_, short_sprints_from, end)) = network else { return Vec::new() };
        let state_syncs = self.state_syncs.lock();
        if state_syncs.included >= STATE_SYNCS_TO_TRUST && !state_syncs.has_left_one_out {
            return Vec::new();
        }
        let begins_sprint =
            |height: &u64| height.is_multiple_of(if height < short_sprints_from { 64 } else { 16 });
        (heights.start().next_multiple_of(16)..*end.min(&(heights.end() + 1)))
            .step_by(16)
            .filter(begins_sprint)
            .collect()
    }

    /// The state-sync logs that `filter` selects in the blocks of `headers`.
    pub async fn state_sync_logs(
        &self,
        headers: impl Iterator<Item = &BlockHeader>,
        filter: &LogFilter,
    ) -> Result<Logs, Fault> {
        let read = async |header: &BlockHeader, hash: [u8; 32]| {
            let Some(logs) = self.transaction_logs(hex::encode_prefixed(hash).into(), header).await? else {
                return Err(self.fault(
                    Kind::Unproven,
                    &format!("has no receipt for the state sync of block {}", header.height),
                ));
            };
            let Some(logs) = logs else { return Ok(None) };
            if !self.state_syncs.lock().has_left_one_out {
                let every_log = self.every_log_by_range(header).await?;
                let is_included =
                    every_log.is_some_and(|all| all.logs().any(|log| log.transaction_hash.0 == hash));
                let mut state_syncs = self.state_syncs.lock();
                state_syncs.included += u32::from(is_included);
                state_syncs.has_left_one_out |= !is_included;
            }
            Ok(logs.select(|log| filter.matches(log)).map(|logs| (header.height, logs)))
        };
        let reading = Vec::from_iter(headers.filter_map(|header| Some(read(header, header.state_sync?))));
        let blocks: Vec<_> = stream::iter(reading).buffered(RECEIPTS_IN_FLIGHT).try_collect().await?;
        Ok(Logs { blocks: blocks.into_iter().flatten().collect() })
    }
}
