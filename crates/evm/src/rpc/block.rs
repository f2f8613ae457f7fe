//! The logs of one known block: by its hash, or from its receipts.

use super::{
    client::{Retries, SINGLE_BLOCK_ANSWER_BYTES},
    fault::{Fault, Kind},
    logs::{BlockLogs, Logs},
    node::{Node, hex},
    query::LogQuery,
    reply::Answer,
    wire::{BlockHeader, Unusable, WireLog, WireReceipt},
};
use crate::Selector;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};
use std::{ops::RangeInclusive, sync::atomic::Ordering::Relaxed, time::Duration};
use tokio::time::Instant;

/// Once a meter has refused a block's receipts this many times, those of each transaction are read for a while.
const MOST_SLOW_DOWNS_OF_RECEIPTS: u32 = 3;
const RECEIPTS_RETRY_AFTER: Duration = Duration::from_secs(300);
const ROUNDS_FOR_RECEIPTS: u32 = 3;

/// One answer of `eth_getLogs`.
pub(super) struct LogsAnswer {
    /// Those that were asked for.
    pub logs: Logs,
    /// How many it had in all.
    pub length: usize,
    pub bytes: usize,
}

/// What `eth_getBlockReceipts` gave.
enum BlockReceipts {
    /// Their logs, if they have any.
    Given(Option<BlockLogs>),
    Missing,
    Refused,
}

#[derive(Deserialize)]
struct Receipt {
    logs: Option<Vec<Value>>,
}

impl Node {
    pub fn unusable(&self, unusable: Unusable) -> Fault {
        match unusable {
            Unusable::Mixed => self.fault(Kind::Broken, "sent logs from two branches at once"),
            Unusable::Malformed(cause) => self.fault(Kind::Unproven, &format!("sent nonsense: {cause}")),
        }
    }

    /// One try at the logs of `query` in `scope`, which names the blocks at `heights`.
    pub async fn try_logs(
        &self,
        query: &LogQuery,
        scope: Value,
        heights: RangeInclusive<u64>,
        most_bytes: usize,
    ) -> Result<LogsAnswer, Fault> {
        let read = |answer: &Answer<'_>| {
            let plain = answer.plain_result::<Vec<WireLog<'_>>>();
            let plain = plain
                .and_then(|logs| Some((logs.len(), Logs::of(logs, |log| query.selector.matches(log)).ok()?)));
            let (length, mut logs) = match plain {
                Some(plain) => plain,
                None => {
                    // Some nodes send null for no logs.
                    let list = answer.result()?.map_or("[]", RawValue::get);
                    let list = serde_json::from_str::<Vec<Value>>(list).map_err(|error| {
                        self.fault(Kind::Broken, &format!("sent logs that make no sense: {error}"))
                    })?;
                    (
                        list.len(),
                        Logs::of_json(&list, &heights, &query.selector)
                            .map_err(|cause| self.unusable(cause))?,
                    )
                }
            };
            // Some add logs of other blocks.
            logs.retain_heights(&heights);
            Ok(LogsAnswer { logs, length, bytes: answer.body.len() })
        };
        let answer = self.client.try_call("eth_getLogs", &query.params(scope), most_bytes, read).await?;
        let mut credit = self.credit.lock();
        credit.longest_logs = credit.longest_logs.max(answer.length);
        Ok(answer)
    }

    /// The logs of `query` in one block, asked for in `scope`, with the length of the answer.
    async fn block_logs(
        &self,
        query: &LogQuery,
        scope: Value,
        header: &BlockHeader,
    ) -> Result<(Option<BlockLogs>, usize), Fault> {
        if header.is_null_round() {
            return Ok((None, 0));
        }
        let mut retries = Retries::new(&self.client);
        let mut has_been_refused = false;
        let mut answer = loop {
            match self
                .try_logs(query, scope.clone(), header.height..=header.height, SINGLE_BLOCK_ANSWER_BYTES)
                .await
            {
                Ok(answer) => break answer,
                Err(fault) if fault.may_be_size() && std::mem::replace(&mut has_been_refused, true) => {
                    return Err(fault);
                }
                Err(fault) => retries.wait(fault).await?,
            }
        };
        let logs = answer.logs.blocks.remove(&header.height);
        if logs.as_ref().is_some_and(|logs| logs.id() != header.id()) {
            return Err(Fault::forked());
        }
        Ok((logs, answer.length))
    }

    /// The logs of `query` in a block, with the length of the answer. A backend that lacks the block cannot pass
    /// that off as none.
    pub async fn logs_by_hash(
        &self,
        query: &LogQuery,
        header: &BlockHeader,
    ) -> Result<(Option<BlockLogs>, usize), Fault> {
        match self.block_logs(query, json!({"blockHash": header.hash}), header).await {
            Err(fault)
                if fault.kind == Kind::UnknownBlock
                    && self.header(header.height).await?.hash != header.hash =>
            {
                Err(Fault::forked())
            }
            answer => answer,
        }
    }

    /// The logs of `query` in a block that is named by its height, in one answer that nothing checks.
    pub async fn logs_by_range(
        &self,
        query: &LogQuery,
        header: &BlockHeader,
    ) -> Result<Option<BlockLogs>, Fault> {
        let scope = json!({"fromBlock": hex(header.height), "toBlock": hex(header.height)});
        Ok(self.block_logs(query, scope, header).await?.0)
    }

    /// Every log of a block, if it has any, in one answer that nothing checks; or `None` if the node will not answer
    /// a question with no filter.
    pub async fn every_log_if_allowed(
        &self,
        header: &BlockHeader,
    ) -> Result<Option<Option<BlockLogs>>, Fault> {
        match self.logs_by_range(&LogQuery::everything(), header).await {
            Ok(logs) => Ok(Some(logs)),
            Err(fault) if matches!(fault.kind, Kind::Forked | Kind::SlowDown(_)) => Err(fault),
            // If that was an outage, the next call meets it too.
            Err(_) => Ok(None),
        }
    }

    /// The same, with a refusal taken as no logs.
    pub async fn every_log_by_range(&self, header: &BlockHeader) -> Result<Option<BlockLogs>, Fault> {
        Ok(self.every_log_if_allowed(header).await?.flatten())
    }

    /// The logs of `selector` in a block's receipts, which the node must have.
    pub async fn logs_from_receipts(
        &self,
        selector: &Selector,
        header: &BlockHeader,
    ) -> Result<Option<BlockLogs>, Fault> {
        let Some(every_log) = self.receipts(header).await? else {
            if self.header(header.height).await?.hash != header.hash {
                return Err(Fault::forked());
            }
            return Err(self.lacks_receipts(header));
        };
        Ok(every_log.and_then(|logs| logs.select(|log| selector.matches(log))))
    }

    pub fn lacks_receipts(&self, header: &BlockHeader) -> Fault {
        let what =
            format!("has no receipts for block {}, so its logs cannot be known to be whole", header.height);
        self.fault(Kind::Unproven, &what).advising("Use another endpoint")
    }

    /// Every log in a block's receipts, if it has any; or `None` if the node has no way to give those.
    pub async fn receipts(&self, header: &BlockHeader) -> Result<Option<Option<BlockLogs>>, Fault> {
        if header.is_null_round() {
            return Ok(Some(None));
        }
        // If it has given any, it may only be one backend that lacks these.
        let rounds = if self.has_given_receipts.load(Relaxed) { ROUNDS_FOR_RECEIPTS } else { 1 };
        for _ in 0..rounds {
            if let Some(logs) = self.receipts_by_any_method(header).await? {
                self.has_given_receipts.store(true, Relaxed);
                return Ok(Some(logs));
            }
        }
        Ok(None)
    }

    async fn receipts_by_any_method(&self, header: &BlockHeader) -> Result<Option<Option<BlockLogs>>, Fault> {
        let mut has_method = false;
        for block in [json!(header.hash), hex(header.height)] {
            let is_by_hash = block == json!(header.hash);
            match self.block_receipts(block, header).await? {
                BlockReceipts::Refused => {}
                BlockReceipts::Missing => has_method = true,
                // By number, a block with no logs may be another branch's.
                BlockReceipts::Given(None)
                    if !is_by_hash && self.header(header.height).await?.hash != header.hash =>
                {
                    return Err(Fault::forked());
                }
                BlockReceipts::Given(logs) => return Ok(Some(logs)),
            }
        }
        let Some(receipts) = self.receipts_one_by_one(header).await? else { return Ok(None) };
        // A node that has dropped a block's body may list no transactions for it.
        if receipts.is_empty() && has_method && header.has_transactions != Some(true) {
            return Ok(None);
        }
        self.logs_of(receipts, header).map(Some)
    }

    async fn block_receipts(&self, block: Value, header: &BlockHeader) -> Result<BlockReceipts, Fault> {
        if self.receipts_refused_at.lock().is_some_and(|at| at.elapsed() < RECEIPTS_RETRY_AFTER) {
            return Ok(BlockReceipts::Refused);
        }
        let read = |answer: &Answer<'_>| {
            let Some(list) = answer.result()? else { return Ok(BlockReceipts::Missing) };
            if list.get().trim_matches(['[', ']', ' ']).is_empty() && header.has_transactions == Some(true) {
                return Ok(BlockReceipts::Missing);
            }
            let plain = serde_json::from_str::<Vec<WireReceipt<'_>>>(list.get()).ok().and_then(|receipts| {
                Logs::of(receipts.into_iter().flat_map(|receipt| receipt.logs).collect(), |_| true).ok()
            });
            match plain {
                Some(logs) => logs_of_block(logs, header),
                None => self.logs_of(self.read_receipts(list)?, header),
            }
            .map(BlockReceipts::Given)
        };
        let params = json!([block]);
        let mut retries = Retries::new(&self.client);
        loop {
            let fault = match self
                .client
                .try_call("eth_getBlockReceipts", &params, SINGLE_BLOCK_ANSWER_BYTES, read)
                .await
            {
                Err(fault) => fault,
                receipts => return receipts,
            };
            // A meter may never hold enough for so dear a call.
            if matches!(fault.kind, Kind::SlowDown(_)) && retries.slow_downs == MOST_SLOW_DOWNS_OF_RECEIPTS {
                *self.receipts_refused_at.lock() = Some(Instant::now());
                return Ok(BlockReceipts::Refused);
            }
            // A plan that lacks the method may say so as if the key were wrong.
            if fault.is_denial() {
                return Ok(BlockReceipts::Refused);
            }
            retries.wait(fault).await?;
        }
    }

    async fn receipts_one_by_one(&self, header: &BlockHeader) -> Result<Option<Vec<Receipt>>, Fault> {
        let params = json!([header.hash, false]);
        let block =
            match self.client.call("eth_getBlockByHash", &params, |result| self.read_value(result)).await {
                Err(fault) if fault.may_be_size() => None,
                block => block?,
            };
        let Some(transactions) = block.as_ref().and_then(|block| block["transactions"].as_array()) else {
            return Ok(None);
        };
        let hashes = Vec::from_iter(
            transactions.iter().map(|transaction| transaction.get("hash").unwrap_or(transaction).clone()),
        );
        self.receipts_of(&hashes).await
    }

    /// The logs in the receipt of one transaction of a block; or `None` if the node does not have that.
    pub async fn transaction_logs(
        &self,
        hash: Value,
        header: &BlockHeader,
    ) -> Result<Option<Option<BlockLogs>>, Fault> {
        self.receipts_of(&[hash]).await?.map(|receipts| self.logs_of(receipts, header)).transpose()
    }

    async fn receipts_of(&self, transactions: &[Value]) -> Result<Option<Vec<Receipt>>, Fault> {
        let params = Vec::from_iter(transactions.iter().map(|hash| json!([hash])));
        let mut receipts = Vec::new();
        // A null counts as a fault, so that just that call is sent again.
        let keep = |_, result: Option<&RawValue>| {
            let result =
                result.ok_or_else(|| self.fault(Kind::UnknownBlock, "has no receipt for a transaction"))?;
            receipts.push(self.read_receipts(result)?);
            Ok(())
        };
        match self.client.call_each("eth_getTransactionReceipt", &params, keep).await {
            Err(fault) if fault.is_denial() && !fault.is_internal => Ok(None),
            outcome => outcome.map(|()| Some(receipts)),
        }
    }

    fn read_receipts<T: serde::de::DeserializeOwned>(&self, result: &RawValue) -> Result<T, Fault> {
        serde_json::from_str(result.get()).map_err(|error| {
            self.fault(Kind::Broken, &format!("sent a receipt that makes no sense: {error}"))
        })
    }

    fn logs_of(&self, receipts: Vec<Receipt>, header: &BlockHeader) -> Result<Option<BlockLogs>, Fault> {
        let logs = Vec::from_iter(receipts.into_iter().flat_map(|receipt| receipt.logs.unwrap_or_default()));
        let logs = Logs::of_json(&logs, &(0..=u64::MAX), &Selector::default());
        logs_of_block(logs.map_err(|cause| self.unusable(cause))?, header)
    }
}

fn logs_of_block(mut logs: Logs, header: &BlockHeader) -> Result<Option<BlockLogs>, Fault> {
    if logs.blocks.values().any(|block| block.id() != header.id()) {
        return Err(Fault::forked());
    }
    Ok(logs.blocks.remove(&header.height))
}
