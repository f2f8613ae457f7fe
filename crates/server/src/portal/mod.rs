//! `/datasets/{name}/…`: an EVM index in SQD's Portal protocol.

mod lines;
mod query;

use crate::reply::{Refusal, answer};
use axum::{
    Json, Router,
    extract::{Path, RawQuery, State},
    http::{HeaderMap, StatusCode, header},
    response::{AppendHeaders, IntoResponse, Response},
    routing::{get, post},
};
use bytes::Bytes;
use counterfoil_core::{BlockRef, Error};
use counterfoil_evm::{KIND, LogFilter, Selector};
use counterfoil_index::{Index, Snapshot};
use lines::{Outcome, Reading};
use query::Query;
use serde_json::{Value, json};
use std::{io::Write, sync::Arc, time::Duration};
use tokio::time::{Instant, timeout_at};

/// Pipes repeats a request at once, so the waiting is done here.
const WAIT: Duration = Duration::from_millis(4500);

pub(crate) fn routes(index: &Index) -> Router {
    let route = |name: &str| format!("/datasets/{}/{name}", index.name());
    Router::new()
        .route(&route("stream"), post(|index, headers, body| stream(index, headers, body, false)))
        .route(&route("finalized-stream"), post(|index, headers, body| stream(index, headers, body, true)))
        .route(&route("head"), get(|index| head(index, false)))
        .route(&route("finalized-head"), get(|index| head(index, true)))
        .route(&route("metadata"), get(metadata))
        .route(&route("timestamps/{seconds}/block"), get(block_at_time))
        .with_state(index.clone())
}

fn numbered(block: BlockRef) -> Value {
    json!({"number": block.height, "hash": block.hash})
}

async fn head(State(index): State<Index>, finalized_only: bool) -> Result<Json<Value>, Refusal> {
    let snapshot = index.snapshot()?;
    let tip =
        snapshot.block_at_or_below(snapshot.heights.end.saturating_sub(1), |block| block.header.id())?;
    let finalized = snapshot.head.finalized;
    Ok(Json(
        finalized
            .into_iter()
            .chain(tip.filter(|_| !finalized_only))
            .max_by_key(|block| block.height)
            .map(numbered)
            .into(),
    ))
}

async fn metadata(State(index): State<Index>, RawQuery(query): RawQuery) -> Result<Json<Value>, Refusal> {
    let snapshot = index.snapshot()?;
    let mut about = json!({"dataset": index.name(), "aliases": [], "real_time": true, "start_block": snapshot.heights.start});
    if query.is_some_and(|query| query.contains("metadata")) {
        about["metadata"] = json!({"kind": KIND});
        if let Some(id) = snapshot.network.id.split_once(':').and_then(|(_, id)| id.parse::<u64>().ok()) {
            about["metadata"]["evm"] = json!({"chain_id": id});
        }
    }
    Ok(Json(about))
}

/// The lowest block held whose time is at least `seconds`.
async fn block_at_time(
    State(index): State<Index>,
    Path(seconds): Path<String>,
) -> Result<Json<Value>, Refusal> {
    let seconds: u64 =
        seconds.parse().map_err(|_| Refusal::invalid("a timestamp is whole seconds since 1970"))?;
    let search = index.snapshot()?.reading_at_length(move |snapshot| {
        let (mut low, mut high) = (snapshot.heights.start, snapshot.heights.end);
        while low < high {
            match snapshot.block_at_or_below(low.midpoint(high), |block| block.header)? {
                Some(header) if header.timestamp >= seconds => high = header.height,
                _ => low = low.midpoint(high) + 1,
            }
        }
        Ok(Some(high).filter(|height| snapshot.heights.contains(height)))
    });
    let message = "the index has no block that late";
    Ok(Json(
        json!({"block_number": search.await?.ok_or_else(|| Refusal::not_found(message).with("message", message))?}),
    ))
}

async fn stream(
    State(index): State<Index>,
    headers: HeaderMap,
    body: Bytes,
    finalized_only: bool,
) -> Result<Response, Refusal> {
    let query = Query::parse(&body)?;
    let prepare =
        |filter: &LogFilter, is_needed: bool| is_needed.then(|| index.prepare(&filter.to_json())).transpose();
    let (matches, everything) = (
        prepare(&query.filter, !query.filter.0.is_empty())?,
        prepare(&Selector::default().into(), !query.with_siblings.0.is_empty())?,
    );
    let reading = Arc::new(Reading { query, finalized_only, matches, everything });
    // Clients of a Portal expect gzip even where they have offered nothing.
    let takes_zstd = headers
        .get(header::ACCEPT_ENCODING)
        .and_then(|offer| offer.to_str().ok())
        .is_some_and(|offer| offer.contains("zstd"));
    let (deadline, mut changes) = (Instant::now() + WAIT, index.changes());
    loop {
        let (snapshot, reading) = (index.snapshot()?, reading.clone());
        let outcome = snapshot.clone().reading_at_length(move |snapshot| match reading.answer(snapshot)? {
            Outcome::Lines(lines) => compress(&lines, takes_zstd)
                .map(Outcome::Lines)
                .map_err(|error| Error::Unavailable(error.to_string())),
            other => Ok(other),
        });
        let response = match outcome.await? {
            Outcome::Lines(body) => (
                [(header::CONTENT_ENCODING, if takes_zstd { "zstd" } else { "gzip" })],
                answer("application/jsonl", body)?,
            )
                .into_response(),
            Outcome::Conflict(hints) => (
                StatusCode::CONFLICT,
                Json(json!({"previousBlocks": Value::from_iter(hints.into_iter().map(numbered))})),
            )
                .into_response(),
            Outcome::NothingYet if matches!(timeout_at(deadline, changes.changed()).await, Ok(Ok(()))) => {
                continue;
            }
            Outcome::NothingYet => StatusCode::NO_CONTENT.into_response(),
        };
        return Ok((head_headers(&snapshot, finalized_only), response).into_response());
    }
}

fn compress(lines: &[u8], as_zstd: bool) -> std::io::Result<Vec<u8>> {
    let mut body = if as_zstd {
        zstd::bulk::compress(lines, 1)?
    } else {
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzip.write_all(lines).and_then(|()| gzip.finish())?
    };
    body.shrink_to_fit();
    Ok(body)
}

fn head_headers(snapshot: &Snapshot, finalized_only: bool) -> AppendHeaders<Vec<(&'static str, String)>> {
    let tip_height =
        if finalized_only { snapshot.head.finalized_height() } else { snapshot.heights.end.checked_sub(1) };
    let finalized = snapshot.head.finalized.into_iter().flat_map(|block| {
        [
            ("x-sqd-finalized-head-number", block.height.to_string()),
            ("x-sqd-finalized-head-hash", block.hash.to_string()),
        ]
    });
    AppendHeaders(
        finalized.chain(tip_height.map(|height| ("x-sqd-head-number", height.to_string()))).collect(),
    )
}
