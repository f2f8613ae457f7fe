//! `/health`, `/health/{pipeline}` and `/ready`.

use crate::reply::Refusal;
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

/// Those of the pipelines, and those of the indexes.
type Healths = State<Arc<[Vec<Health>; 2]>>;

pub(crate) fn routes(pipelines: Vec<Health>, indexes: Vec<Health>) -> Router {
    Router::new()
        .route("/health", get(all))
        .route("/health/{pipeline}", get(one))
        .route("/ready", get(ready))
        .with_state(Arc::new([pipelines, indexes]))
}

fn verdict(good: bool, body: impl Serialize) -> Response {
    (if good { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, Json(body)).into_response()
}

async fn all(State(healths): Healths) -> Response {
    let reports = |healths: &Vec<Health>| -> BTreeMap<String, Report> {
        healths.iter().map(|health| (health.name().to_owned(), health.report())).collect()
    };
    let [pipelines, indexes] = healths.each_ref().map(reports);
    let ok = pipelines.values().chain(indexes.values()).all(|report| report.ok);
    verdict(ok, json!({"ok": ok, "pipelines": pipelines, "indexes": indexes}))
}

async fn one(State(healths): Healths, Path(name): Path<String>) -> Result<Response, Refusal> {
    let healths = || healths.iter().flatten();
    let report = healths().find(|health| health.name() == name).map(Health::report).ok_or_else(|| {
        Refusal::not_found("there is no such pipeline or index")
            .with("names", healths().map(Health::name).collect::<Vec<_>>())
    })?;
    Ok(verdict(report.ok, report))
}

async fn ready(State(healths): Healths) -> Response {
    let waiting = healths
        .iter()
        .flatten()
        .map(|health| (health.name(), health.report()))
        .filter(|(_, report)| !report.ready);
    let waiting: BTreeMap<_, _> = waiting.map(|(name, report)| (name, report.state)).collect();
    verdict(waiting.is_empty(), json!({"ready": waiting.is_empty(), "waiting": waiting}))
}
