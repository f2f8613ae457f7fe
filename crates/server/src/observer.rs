//! Where a Stacks node pushes its blocks.

use crate::{connection, reply::Refusal};
use axum::{
    Json, Router,
    body::{Body, to_bytes},
    extract::{Extension, Request, State},
    http::{Method, StatusCode, header},
};
use counterfoil_core::Error;
use counterfoil_stacks::{Inbox, Pushed};
use ipnet::IpNet;
use serde_json::{Value, json};
use std::sync::Arc;
use tokio::{net::TcpListener, sync::Semaphore};

/// Several times the largest push, which is mainnet's genesis block.
const MOST_BODY_BYTES: usize = 512 << 20;
/// A body this small is parsed in less time than it takes to hand it to another thread.
const SMALL_BODY_BYTES: usize = 256 << 10;

/// The endpoint of a node's `[[events_observer]]`.
pub struct Observer {
    /// Where blocks are kept.
    pub inbox: Inbox,
    /// Who may push, besides this machine.
    pub allowed: Vec<IpNet>,
}

/// A node sends one request at a time, so a few turns are plenty, and they bound the bodies in memory.
type Shared = State<Arc<(Observer, Semaphore)>>;

impl Observer {
    /// Serves on `listener` until the future is dropped.
    pub async fn serve(self, listener: TcpListener) {
        let routes = Router::new().fallback(receive).with_state(Arc::new((self, Semaphore::new(4))));
        connection::serve(listener, routes).await;
    }
}

async fn receive(
    State(shared): Shared,
    Extension(peer): Extension<connection::Peer>,
    request: Request,
) -> Result<Json<Value>, Refusal> {
    let ((observer, turns), (parts, body)) = (&*shared, request.into_parts());
    let forbidden = |message| Err(Refusal::new(StatusCode::FORBIDDEN, "AUTHORIZATION_ERROR", message));
    if !peer.0.is_loopback() && !observer.allowed.iter().any(|allowed| allowed.contains(&peer.0)) {
        return forbidden("this address is not in the observer's `allow` list");
    }
    // A browser adds these to whatever a page sends, and a node never does.
    if parts.headers.contains_key(header::ORIGIN) || parts.headers.contains_key("sec-fetch-site") {
        return forbidden("the observer takes no requests from web pages");
    }
    let _turn = turns.acquire().await;
    let body = read(
        body,
        parts.headers.get(header::CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok()),
    )
    .await?;
    // Anything but a 200 would stall the node for good.
    if parts.method != Method::POST || parts.uri.path().trim_end_matches('/') != "/new_block" {
        return Ok(Json(json!({"status": "ok"})));
    }
    let parsed = match body.len() {
        0..SMALL_BODY_BYTES => Pushed::parse(&body),
        _ => tokio::task::spawn_blocking(move || Pushed::parse(&body))
            .await
            .map_err(|error| Error::Unavailable(error.to_string()))?,
    };
    let block = parsed.map_err(|cause| {
        tracing::warn!("a push was refused, because it is not a block: {cause}");
        Refusal::invalid(format!("the body is not a block: {cause}"))
    })?;
    let (height, transactions, events) = (block.header.height, block.transactions, block.events);
    let added = observer.inbox.push(vec![block]).await.inspect_err(|error| {
        tracing::warn!("block {height} was not stored, and the node will send it again: {error}")
    })?;
    Ok(Json(
        json!({"status": if added > 0 { "ok" } else { "duplicate" }, "block_height": height, "transactions": transactions, "events": events}),
    ))
}

async fn read(body: Body, announced_bytes: Option<usize>) -> Result<bytes::Bytes, Refusal> {
    let message =
        format!("the body was cut off, came too slowly, or is larger than {} MiB", MOST_BODY_BYTES >> 20);
    if announced_bytes.is_some_and(|bytes| bytes > MOST_BODY_BYTES) {
        return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "VALIDATION_ERROR", message));
    }
    let read =
        tokio::time::timeout(std::time::Duration::from_secs(60), to_bytes(body, MOST_BODY_BYTES)).await;
    read.ok().and_then(Result::ok).ok_or_else(|| Refusal::invalid(message))
}
