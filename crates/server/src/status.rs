//! The status page, what it reads, and the OpenAPI document.

use crate::Server;
use axum::{Json, Router, extract::State, http::header, routing::get};
use serde_json::{Value, json};
use std::sync::Arc;

/// The page loads nothing from elsewhere, and no other page may frame it.
const POLICY: &str =
    "default-src 'self'; img-src data:; frame-ancestors 'none'; base-uri 'none'; form-action 'none'";

pub(crate) fn routes() -> Router<Arc<Server>> {
    let files = [
        ("/", "text/html; charset=utf-8", include_str!("../assets/status.html")),
        ("/status.css", "text/css; charset=utf-8", include_str!("../assets/status.css")),
        ("/status.js", "text/javascript; charset=utf-8", include_str!("../assets/status.js")),
        ("/openapi.json", "application/json", include_str!("../assets/openapi.json")),
    ];
    files.into_iter().fold(Router::new().route("/status", get(status)), |routes, (path, kind, text)| {
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        routes.route(path, get(async move || (headers, text)))
    })
}

async fn status(State(server): State<Arc<Server>>) -> Json<Value> {
    let mut status = json!(server.overview());
    let chains = server.chains.iter().map(|(name, chain)| {
        let endpoints = Vec::from_iter(chain.endpoints.iter().map(|vitals| vitals.report()));
        (name.clone(), json!({"pipelines": chain.pipelines, "endpoints": endpoints}))
    });
    let tables = server.tables.iter().map(|(pipeline, tables)| {
        (pipeline.clone(), Value::from_iter(tables.events.iter().map(|schema| schema.name.clone())))
    });
    (status["chains"], status["event_tables"]) = (chains.collect(), tables.collect());
    status["version"] = env!("CARGO_PKG_VERSION").into();
    Json(status)
}
