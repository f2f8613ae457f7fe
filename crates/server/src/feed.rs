//! `/chains/{name}/feed`.

use crate::reply::{Refusal, answer};
use axum::{
    Json, Router,
    extract::{Query, State, rejection::QueryRejection},
    response::Response,
    routing::get,
};
use bytes::Bytes;
use counterfoil_core::{BlockHash, BlockRef};
use counterfoil_index::{
    Awaited, Index,
    feed::{self, Info, LONGEST_WAIT_MS, VERSION},
};
use serde::Deserialize;
use std::time::Duration;

pub(crate) fn routes(base: &str, index: &Index) -> Router {
    Router::new().route(&format!("{base}/feed"), get(info).post(page)).with_state(index.clone())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct About {
    height: Option<u64>,
    hash: Option<BlockHash>,
}

async fn info(
    State(index): State<Index>,
    about: Result<Query<About>, QueryRejection>,
) -> Result<Json<Info>, Refusal> {
    let block = match about.map_err(|rejection| Refusal::invalid(rejection.body_text()))?.0 {
        About { height: Some(height), hash: Some(hash) } => Some(BlockRef { height, hash }),
        About { height: None, hash: None } => None,
        _ => return Err(Refusal::invalid("give both `height` and `hash`, or neither")),
    };
    let snapshot = index.snapshot()?;
    Ok(Json(Info {
        version: VERSION,
        network: snapshot.network.clone(),
        first_height: snapshot.heights.start,
        scanned_height: snapshot.heights.clone().next_back(),
        head: snapshot.head,
        standing: block.map(|block| snapshot.standing(block)).transpose()?,
    }))
}

async fn page(State(index): State<Index>, body: Bytes) -> Result<Response, Refusal> {
    let request: feed::Request<'_> = serde_json::from_slice(&body)
        .map_err(|error| Refusal::invalid(format!("the request is malformed: {error}")))?;
    if request.version != VERSION {
        return Err(Refusal::invalid(format!(
            "this server speaks version {VERSION} of the feed, not {}. Upgrade the older side",
            request.version
        )));
    }
    let (prepared, span, every_block) =
        (index.prepare(request.filter.get())?, request.span(), request.every_block);
    let (rewinds, wait) = (request.rewinds, Duration::from_millis(request.wait_ms.min(LONGEST_WAIT_MS)));
    drop(body);
    let awaits = if every_block { Awaited::Block } else { Awaited::Match };
    answer(
        "application/octet-stream",
        feed::encode(&index.next_page(&prepared, span, rewinds, wait, awaits).await?),
    )
}
