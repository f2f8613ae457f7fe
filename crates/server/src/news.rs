//! `/pipelines/{name}/events`: each commit and rollback, as server-sent events.

use crate::{Server, reply::Refusal};
use axum::{
    Router,
    extract::{Path, State},
    response::{
        IntoResponse, Sse,
        sse::{Event, KeepAlive},
    },
    routing::get,
};
use futures::{StreamExt, stream};
use serde_json::json;
use std::{convert::Infallible, sync::Arc};

pub(crate) fn routes() -> Router<Arc<Server>> {
    Router::new().route("/pipelines/{name}/events", get(listen))
}

/// A client that falls too far behind is cut off. When it comes back, `hello` tells it to read afresh.
async fn listen(
    State(server): State<Arc<Server>>,
    Path(name): Path<String>,
) -> Result<impl IntoResponse, Refusal> {
    let health = server.pipeline(&name)?;
    let (news, report) = (health.news(), health.report());
    let hello = Event::default()
        .event("hello")
        .data(json!({"checkpoint": report.checkpoint, "events": report.events}).to_string());
    let changes = stream::unfold(news, async |mut news| {
        let change = news.recv().await.ok()?;
        let kind = if change.undone_from_height.is_some() { "rollback" } else { "commit" };
        Some((
            Event::default().event(kind).id(change.sequence.to_string()).data(json!(change).to_string()),
            news,
        ))
    });
    let events = Sse::new(stream::iter([hello]).chain(changes).map(Ok::<_, Infallible>));
    // Without this header, nginx holds the events back.
    Ok(([("x-accel-buffering", "no")], events.keep_alive(KeepAlive::default())))
}
