//! `/metrics`, for Prometheus.

use crate::Server;
use axum::{Router, extract::State, http::header, response::IntoResponse, routing::get};
use counterfoil_core::Report;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, text::encode},
    metrics::MetricType::{self, Counter, Gauge},
    registry::Registry,
};
use std::{fmt, sync::Arc};

type Labels = Vec<(&'static str, String)>;
/// A metric's name, its help, its type, and its value in a report.
type OfReport = (&'static str, &'static str, MetricType, fn(&Report) -> Option<u64>);

const OF_REPORTS: [OfReport; 11] = [
    ("ok", "Whether a page was handled recently", Gauge, |report| Some(report.ok.into())),
    ("ready", "Whether it is caught up", Gauge, |report| Some(report.ready.into())),
    ("last_delivered_height", "The last event's block. It stays put on a quiet feed", Gauge, |report| {
        report.last_delivered_height
    }),
    ("scanned_height", "The block up to which every event is stored", Gauge, |report| report.scanned_height),
    ("finalized_height", "The newest final block", Gauge, |report| report.finalized_height),
    ("tip_height", "The newest block", Gauge, |report| report.tip_height),
    ("blocks_behind", "The tip less the scanned height", Gauge, |report| report.blocks_behind),
    ("idle_seconds", "Time since the last page, with events or not", Gauge, |report| Some(report.idle_s)),
    ("events", "Events stored", Gauge, |report| Some(report.events)),
    ("rejects", "Events kept raw", Gauge, |report| Some(report.rejects)),
    ("rollbacks", "Forks undone", Counter, |report| Some(report.rollbacks)),
];

pub(crate) fn routes() -> Router<Arc<Server>> {
    Router::new().route("/metrics", get(scrape))
}

async fn scrape(State(server): State<Arc<Server>>) -> impl IntoResponse {
    let (mut registry, mut text) = (Registry::with_prefix("counterfoil"), String::new());
    registry.register_collector(Box::new(Scrape::of(&server)));
    encode(&mut text, &registry).expect("writing to memory");
    ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
}

#[derive(Debug, Default)]
struct Scrape(Vec<Family>);

#[derive(Debug)]
struct Family {
    name: &'static str,
    help: &'static str,
    ty: MetricType,
    samples: Vec<(Labels, u64)>,
}

impl Scrape {
    fn of(server: &Server) -> Self {
        let (mut scrape, overview) = (Self::default(), server.overview());
        for (kind, entries) in [("pipeline", overview.pipelines), ("index", overview.indexes)] {
            for (name, entry) in entries {
                let (labels, report) = (vec![("kind", kind.to_owned()), ("name", name)], entry.report);
                let with = |label, value: &str| [&labels[..], &[(label, value.to_owned())]].concat();
                OF_REPORTS
                    .iter()
                    .for_each(|&(name, help, ty, value)| scrape.add(name, help, ty, &labels, value(&report)));
                let state = with("state", serde_json::json!(report.state).as_str().unwrap_or_default());
                scrape.add("state", "1 for what it is doing", Gauge, &state, Some(1));
                for (table, progress) in &report.tables {
                    scrape.add(
                        "table_scanned_height",
                        "The block up to which a table is whole",
                        Gauge,
                        &with("table", table),
                        progress.scanned_height,
                    );
                }
                for (queue, hook) in &report.hooks {
                    let labels = with("queue", queue);
                    scrape.add("webhook_backlog", "Messages that wait", Gauge, &labels, Some(hook.backlog));
                    scrape.add(
                        "webhook_failing",
                        "Whether the last attempt failed",
                        Gauge,
                        &labels,
                        Some(hook.reason.is_some().into()),
                    );
                    scrape.add(
                        "webhooks_delivered",
                        "Messages delivered",
                        Counter,
                        &labels,
                        Some(hook.delivered),
                    );
                }
                if let Some(archive) = entry.archive {
                    scrape.add(
                        "archived_height",
                        "The archive's last block",
                        Gauge,
                        &labels,
                        archive.archived_height,
                    );
                    scrape.add(
                        "archive_failing",
                        "Whether the last sync failed",
                        Gauge,
                        &labels,
                        Some(archive.reason.is_some().into()),
                    );
                }
            }
        }
        for (name, chain) in &server.chains {
            for (place, endpoint) in chain.endpoints.iter().map(|vitals| vitals.report()).enumerate() {
                let labels = vec![("chain", name.clone()), ("endpoint", place.to_string())];
                scrape.add("endpoint_requests", "Requests sent", Counter, &labels, Some(endpoint.requests));
                scrape.add(
                    "endpoint_failures",
                    "Requests that failed",
                    Counter,
                    &labels,
                    Some(endpoint.failures),
                );
                for (method, calls) in &endpoint.calls {
                    let labels = [&labels[..], &[("method", method.to_string())]].concat();
                    scrape.add("endpoint_calls", "JSON-RPC calls sent", Counter, &labels, Some(*calls));
                }
                let help = "Calls in a day, at the rate of the last five minutes";
                scrape.add("endpoint_calls_per_day", help, Gauge, &labels, Some(endpoint.calls_per_day));
                let help = "Whether it was caught answering short, and is believed less";
                scrape.add("endpoint_caught", help, Gauge, &labels, Some(endpoint.caught.is_some().into()));
            }
        }
        scrape
    }

    fn add(
        &mut self,
        name: &'static str,
        help: &'static str,
        ty: MetricType,
        labels: &Labels,
        value: Option<u64>,
    ) {
        let place = self.0.iter().position(|family| family.name == name).unwrap_or(self.0.len());
        if place == self.0.len() {
            self.0.push(Family { name, help, ty, samples: Vec::new() });
        }
        self.0[place].samples.extend(value.map(|value| (labels.clone(), value)));
    }
}

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        for Family { name, help, ty, samples } in &self.0 {
            let mut family = encoder.encode_descriptor(name, help, None, *ty)?;
            for (labels, value) in samples {
                let mut sample = family.encode_family(labels)?;
                match ty {
                    Counter => sample.encode_counter::<Labels, _, u64>(value, None)?,
                    _ => sample.encode_gauge(value)?,
                }
            }
        }
        Ok(())
    }
}
