//! `/health`, `/health/{pipeline}` and `/ready`.

use axum::{
    Json, Router,
    extract::{Path, State},
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::get,
};
use counterfoil_core::{Health, Report};
use serde::Serialize;
use serde_json::json;
use std::{collections::BTreeMap, sync::Arc};

type Healths = State<Arc<[Health]>>;

pub(crate) fn routes(healths: Vec<Health>) -> Router {
    Router::new()
        .route("/health", get(all))
        .route("/health/{pipeline}", get(one))
        .route("/ready", get(ready))
        .with_state(healths.into())
}

fn verdict(good: bool, body: impl Serialize) -> Response {
    (if good { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, Json(body)).into_response()
}

fn reports(healths: &[Health]) -> BTreeMap<&str, Report> {
    healths.iter().map(|health| (health.name(), health.report())).collect()
}

async fn all(State(healths): Healths) -> Response {
    let pipelines = reports(&healths);
    let ok = pipelines.values().all(|report| report.ok);
    verdict(ok, json!({"ok": ok, "pipelines": pipelines}))
}

async fn one(State(healths): Healths, Path(name): Path<String>) -> Response {
    let Some(report) = healths.iter().find(|health| health.name() == name).map(Health::report) else {
        let names: Vec<_> = healths.iter().map(Health::name).collect();
        let body = json!({"error": "no such pipeline", "code": "NOT_FOUND", "pipelines": names});
        return (StatusCode::NOT_FOUND, Json(body)).into_response();
    };
    verdict(report.ok, report)
}

async fn ready(State(healths): Healths) -> Response {
    let waiting = reports(&healths).into_iter().filter(|(_, report)| !report.ready);
    let waiting: BTreeMap<_, _> = waiting.map(|(name, report)| (name, report.state)).collect();
    verdict(waiting.is_empty(), json!({"ready": waiting.is_empty(), "waiting": waiting}))
}
