//! `/health`, `/health/{pipeline}` and `/ready`.

use crate::{ServedChain, Server, reply::Refusal};
use axum::{
    Json, Router,
    extract::{Path, State},
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::get,
};
use counterfoil_core::{Health, Report};
use counterfoil_index::ArchiveReport;
use counterfoil_net::{EndpointReport, Vitals};
use serde::Serialize;
use serde_json::json;
use std::{collections::BTreeMap, sync::Arc};

pub(crate) fn routes() -> Router<Arc<Server>> {
    Router::new().route("/health", get(all)).route("/health/{pipeline}", get(one)).route("/ready", get(ready))
}

/// The health of a pipeline, or of an index with its archive.
#[derive(Serialize)]
pub(crate) struct Entry {
    #[serde(flatten)]
    pub report: Report,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub archive: Option<ArchiveReport>,
    /// Those of its chain.
    pub endpoints: Vec<EndpointReport>,
}

#[derive(Serialize)]
pub(crate) struct Overview {
    ok: bool,
    pub pipelines: BTreeMap<String, Entry>,
    pub indexes: BTreeMap<String, Entry>,
}

impl Server {
    pub(crate) fn overview(&self) -> Overview {
        let entry = |health: &Health, archive, chain: Option<&ServedChain>| {
            let endpoints = chain.iter().flat_map(|chain| &chain.endpoints).map(Vitals::report).collect();
            (health.name().to_owned(), Entry { report: health.report(), archive, endpoints })
        };
        let chain_of = |pipeline: &str| {
            self.chains.values().find(|chain| chain.pipelines.iter().any(|own| own == pipeline))
        };
        let pipelines = self.pipelines.iter().map(|health| entry(health, None, chain_of(health.name())));
        let pipelines = BTreeMap::from_iter(pipelines);
        let indexes = self.indexes.iter().filter_map(|(index, health)| {
            Some(entry(health.as_ref()?, index.archive_report(), self.chains.get(index.name())))
        });
        let indexes = BTreeMap::from_iter(indexes);
        Overview {
            ok: pipelines.values().chain(indexes.values()).all(|entry| entry.report.ok),
            pipelines,
            indexes,
        }
    }
}

fn verdict(good: bool, body: impl Serialize) -> Response {
    (if good { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, Json(body)).into_response()
}

async fn all(State(server): State<Arc<Server>>) -> Response {
    let overview = server.overview();
    verdict(overview.ok, overview)
}

async fn one(State(server): State<Arc<Server>>, Path(name): Path<String>) -> Result<Response, Refusal> {
    let Overview { mut pipelines, mut indexes, .. } = server.overview();
    let entry = pipelines.remove(&name).or_else(|| indexes.remove(&name)).ok_or_else(|| {
        let names = Vec::from_iter(pipelines.into_keys().chain(indexes.into_keys()));
        Refusal::not_found("there is no such pipeline or index").with("names", names)
    })?;
    Ok(verdict(entry.report.ok, entry))
}

async fn ready(State(server): State<Arc<Server>>) -> Response {
    let reports =
        server.pipelines.iter().chain(server.index_healths()).map(|health| (health.name(), health.report()));
    let waiting = BTreeMap::from_iter(
        reports.filter(|(_, report)| !report.ready).map(|(name, report)| (name, report.state)),
    );
    verdict(waiting.is_empty(), json!({"ready": waiting.is_empty(), "waiting": waiting}))
}
