//! A stand-in for a Portal, on the chain of a stand-in node.

use crate::{
    Block, Chain,
    node::Shared,
    recording::word,
    replies::{Wanted, close_list, put, put_hex},
};
use axum::{
    Json, Router,
    body::{Body, Bytes},
    extract::{Path, State},
    http::{HeaderMap, StatusCode},
    response::{AppendHeaders, IntoResponse, Response},
    routing::get,
};
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use std::{io::Write, sync::Arc, time::Duration};

/// An answer covers at most this many blocks.
const MOST_BLOCKS: u64 = 5000;

/// How one request for blocks is answered, other than plainly.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PortalQuirk {
    /// The body is gzip.
    Gzip,
    /// The body is several zstd frames.
    Zstd,
    /// There are blank lines, and the last line has no newline.
    LooseLines,
    /// The body ends after one line.
    Short,
    /// The body ends cleanly in the middle of a line.
    CutLine,
    /// The connection breaks in the middle of the body.
    Broken,
    /// The body stops in its middle, for ever.
    Stalled,
    /// A 200 with no line.
    Empty,
    /// A 204, whatever there is.
    NoContent,
    /// There are no headers of the head.
    Headless,
    /// The finalized head in the headers is 50 blocks lower.
    FallenFinality,
    /// This status, with `Retry-After: 0`.
    Status(u16),
    /// A 409 has a hundred hints rather than one.
    ManyHints,
    /// Every log comes, whatever was asked for.
    Unfiltered,
    /// The first line comes again at the end.
    Repeated,
    /// The parent's hash is not checked.
    Unchecked,
    /// The line of this block is nonsense.
    MalformedAt(u64),
}

pub(crate) type Quirks = Arc<dyn Fn(&Value) -> Option<PortalQuirk> + Send + Sync>;

pub(crate) fn routes() -> Router<Arc<Shared>> {
    Router::new().route("/datasets/sim/{route}", get(about).post(blocks))
}

fn numbered(chain: &Chain, height: u64) -> Option<Value> {
    chain.header(height).map(|block| json!({"number": height, "hash": block.hash}))
}

async fn about(State(shared): State<Arc<Shared>>, Path(route): Path<String>) -> Json<Value> {
    let chain = shared.chain.lock().clone();
    Json(match route.as_str() {
        "head" => numbered(&chain, chain.tip_height()).into(),
        "finalized-head" => chain.finalized_height().and_then(|height| numbered(&chain, height)).into(),
        _ => {
            json!({"dataset": "sim", "aliases": [], "real_time": true, "start_block": 0, "metadata": {"kind": "evm", "evm": {"chain_id": chain.id}}})
        }
    })
}

async fn blocks(
    State(shared): State<Arc<Shared>>,
    Path(route): Path<String>,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    use PortalQuirk::*;
    let mut query: Value = serde_json::from_slice(&body).unwrap_or_default();
    query["key"] = headers.get("x-api-key").and_then(|key| key.to_str().ok()).into();
    *shared.calls.lock().entry(route.clone()).or_default() += 1;
    let (chain, quirks) = (shared.chain.lock().clone(), shared.portal_quirks.lock().clone());
    let (quirk, first) = (quirks.and_then(|quirks| quirks(&query)), query["fromBlock"].as_u64().unwrap_or(0));
    let newest = if route == "stream" { Some(chain.tip_height()) } else { chain.finalized_height() };
    let finalized = chain.finalized_height().and_then(|height| {
        chain.header(height.saturating_sub(if quirk == Some(FallenFinality) { 50 } else { 0 }))
    });
    let told = finalized.zip(newest).filter(|_| quirk != Some(Headless)).into_iter().flat_map(
        |(finalized, newest)| {
            [
                ("x-sqd-finalized-head-number", finalized.height.to_string()),
                ("x-sqd-finalized-head-hash", finalized.hash.to_string()),
                ("x-sqd-head-number", newest.to_string()),
            ]
        },
    );
    let told = AppendHeaders(Vec::from_iter(told));
    let parent =
        first.checked_sub(1).and_then(|height| chain.header(height)).zip(word(&query["parentBlockHash"]));
    let last = newest
        .map(|newest| newest.min(query["toBlock"].as_u64().unwrap_or(u64::MAX)).min(first + MOST_BLOCKS - 1));
    let last = match (quirk, last.filter(|last| *last >= first)) {
        (Some(Status(status)), _) => {
            return (StatusCode::from_u16(status).unwrap_or_default(), [("retry-after", "0")], "no")
                .into_response();
        }
        (_, last)
            if parent.is_some_and(|(block, hash)| block.hash != hash)
                && (quirk != Some(Unchecked) || last.is_none()) =>
        {
            let hints = (first.saturating_sub(if quirk == Some(ManyHints) { 100 } else { 1 })..first)
                .filter_map(|height| numbered(&chain, height));
            return (StatusCode::CONFLICT, Json(json!({"previousBlocks": Value::from_iter(hints)})))
                .into_response();
        }
        (Some(NoContent), _) | (_, None) => {
            tokio::time::sleep(Duration::from_millis(10)).await;
            return (StatusCode::NO_CONTENT, told).into_response();
        }
        (_, Some(last)) => last,
    };

    let selector = |selector: &Value| {
        Wanted::new(&selector["address"], [0, 1, 2, 3].map(|place| &selector[format!("topic{place}")]))
    };
    let selectors = if quirk == Some(Unfiltered) && query["logs"].is_array() {
        json!([{}])
    } else {
        query["logs"].take()
    };
    let (wanted, every_block) = (
        Vec::from_iter(selectors.as_array().into_iter().flatten().map(selector)),
        query["includeAllBlocks"] == true,
    );
    let lines = (first..=last).filter_map(move |height| match quirk {
        Some(MalformedAt(at)) if at == height => Some(b"{\"header\":{\"number\":true}}\n".to_vec()),
        _ => line(&*chain.block(height)?, &wanted, every_block || height == last),
    });
    let Some(quirk) = quirk else {
        return (
            told,
            Body::from_stream(
                stream::iter(lines).ready_chunks(16).map(|lines| Ok::<_, std::io::Error>(lines.concat())),
            ),
        )
            .into_response();
    };
    let lines = Vec::from_iter(lines);
    let whole = lines.concat();
    let half = stream::iter([Ok(whole[..whole.len() / 2].to_vec())]);
    let (encoding, body) = match quirk {
        Gzip => {
            let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
            ("gzip", gzip.write_all(&whole).and_then(|()| gzip.finish()).expect("writing to memory").into())
        }
        Zstd => (
            "zstd",
            Vec::from_iter(
                whole
                    .chunks(whole.len() / 3)
                    .flat_map(|part| zstd::bulk::compress(part, 1).expect("writing to memory")),
            )
            .into(),
        ),
        LooseLines => ("identity", lines.join(&b'\n').trim_ascii().to_vec().into()),
        Short => ("identity", lines[0].clone().into()),
        CutLine => ("identity", Body::from_stream(half)),
        Broken => {
            ("identity", Body::from_stream(half.chain(stream::iter([Err(std::io::Error::other("cut"))]))))
        }
        Stalled => ("identity", Body::from_stream(half.chain(stream::pending()))),
        Empty => ("identity", Body::empty()),
        Repeated => ("identity", [whole, lines[0].clone()].concat().into()),
        _ => ("identity", whole.into()),
    };
    (told, [("content-encoding", encoding)], body).into_response()
}

/// A block's line with every field, if it has a log that is wanted or `is_due` anyway.
fn line(block: &Block, wanted: &[Wanted], is_due: bool) -> Option<Vec<u8>> {
    let mut logs = block.logs.iter().filter(|log| wanted.iter().any(|wanted| wanted.matches(log))).peekable();
    let (has_logs, mut out) = (logs.peek().is_some(), Vec::with_capacity(256 + block.logs.len() * 500));
    put(&mut out, format_args!(r#"{{"header":{{"number":{},"timestamp":{}"#, block.height, block.timestamp));
    put_hex(&mut out, r#","hash":"0x"#, block.hash.as_slice(), "");
    put_hex(
        &mut out,
        r#"","parentHash":"0x"#,
        block.parent_hash.as_slice(),
        if has_logs { r#""},"logs":["# } else { r#""}"# },
    );
    for log in logs {
        put(
            &mut out,
            format_args!(r#"{{"logIndex":{},"transactionIndex":{}"#, log.log_index, log.transaction_index),
        );
        put_hex(&mut out, r#","transactionHash":"0x"#, log.transaction_hash.as_slice(), "");
        put_hex(&mut out, r#"","address":"0x"#, log.address.as_slice(), "");
        put_hex(&mut out, r#"","data":"0x"#, &log.data, r#"","topics":["#);
        log.topics.iter().for_each(|topic| put_hex(&mut out, r#""0x"#, topic.as_slice(), r#"","#));
        close_list(&mut out);
        out.extend(b"},");
    }
    if has_logs {
        close_list(&mut out);
    }
    out.extend(b"}\n");
    (has_logs || is_due).then_some(out)
}
