//! `/v1/index/logs`: an EVM index as JSON pages.

use crate::{
    pages::{List, Parameters, Window, page, time_json},
    reply::Refusal,
};
use axum::{
    Router,
    extract::{RawQuery, State},
    response::Response,
    routing::get,
};
use bytes::Bytes;
use counterfoil_core::{json::Json, records::Records};
use counterfoil_evm::Log;
use counterfoil_index::Index;

const FIELDS: [&str; 10] = [
    "cursor",
    "block_height",
    "block_hash",
    "block_time",
    "transaction_hash",
    "transaction_index",
    "log_index",
    "address",
    "topics",
    "data",
];

pub(crate) fn routes(base: &str, index: &Index) -> Router {
    Router::new().route(&format!("{base}/logs"), get(by_query).post(by_body)).with_state(index.clone())
}

async fn by_query(State(index): State<Index>, RawQuery(query): RawQuery) -> Result<Response, Refusal> {
    let (mut parameters, mut filter) = (Parameters::new(query.as_deref()), Json(b"{".to_vec()));
    for name in ["address", "topic0", "topic1", "topic2", "topic3"] {
        if let Some(values) = parameters.take_list(name)? {
            filter.value(name).raw(":").value(&values).raw(",");
        }
    }
    filter.close(b'}');
    logs(&index, &String::from_utf8_lossy(&filter.0), parameters).await
}

/// For several filters at once, and for lists too long for a URL.
async fn by_body(
    State(index): State<Index>,
    RawQuery(query): RawQuery,
    body: Bytes,
) -> Result<Response, Refusal> {
    logs(&index, &String::from_utf8_lossy(&body), Parameters::new(query.as_deref())).await
}

async fn logs(index: &Index, filter: &str, mut parameters: Parameters<'_>) -> Result<Response, Refusal> {
    let (window, asked) = (Window::take(&mut parameters)?, parameters.take_fields(|| FIELDS.into())?);
    parameters.finish()?;
    let shown = FIELDS.map(|name| asked.as_ref().is_none_or(|asked| asked.iter().any(|asked| asked == name)));
    let list = List { key: "logs", indexes: 0..u64::MAX, tells_of_forks: true };
    page(index, filter, window, list, move |json, records, _| {
        write_rows(json, records, shown);
        Ok(())
    })
    .await
}

fn write_rows(json: &mut Json, records: &Records, shown: [bool; 10]) {
    let [_, _, block_hash, block_time, transaction_hash, transaction_index, log_index, address, topics, data] =
        shown;
    let mut of_block = Json(Vec::new());
    for block in records.blocks().filter(|block| block.has_records()) {
        of_block.0.clear();
        of_block.raw(",\"block_height\":").number(block.header.height);
        if block_hash {
            of_block.raw(",\"block_hash\":").hex(&block.header.hash.0);
        }
        if block_time {
            of_block.raw(",\"block_time\":").raw(&time_json(&block));
        }
        for log in block.records().filter_map(Log::read) {
            json.raw("{\"cursor\":").cursor(block.header.height, log.log_index).0.extend(&of_block.0);
            if transaction_hash {
                json.raw(",\"transaction_hash\":").hex(log.transaction_hash.as_slice());
            }
            if transaction_index {
                json.raw(",\"transaction_index\":").number(log.transaction_index);
            }
            if log_index {
                json.raw(",\"log_index\":").number(log.log_index);
            }
            if address {
                json.raw(",\"address\":").hex(log.address.as_slice());
            }
            if topics {
                log.topics
                    .iter()
                    .fold(json.raw(",\"topics\":["), |json, topic| json.hex(topic).raw(","))
                    .close(b']');
            }
            if data {
                json.raw(",\"data\":").hex(log.data);
            }
            json.raw("},");
        }
    }
}
