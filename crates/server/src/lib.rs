//! Counterfoil's HTTP routes.

mod connection;
mod feed;
mod guard;
mod health;
mod logs;
mod metrics;
mod news;
mod observer;
mod pages;
mod portal;
mod reply;
mod stacks;
mod status;
mod tables;

pub use ipnet::IpNet;
pub use observer::Observer;
pub use tables::ServedTables;

use axum::{Router, extract::DefaultBodyLimit, http::Uri, middleware};
use counterfoil_core::Health;
use counterfoil_index::Index;
use counterfoil_net::Vitals;
use reply::Refusal;
use std::{collections::BTreeMap, sync::Arc};
use tokio::net::TcpListener;

/// What one process serves.
#[derive(Default)]
pub struct Server {
    /// The health of each pipeline.
    pub pipelines: Vec<Health>,
    /// Each index, with the health of the pipeline that fills it, if one does.
    pub indexes: Vec<(Index, Option<Health>)>,
    /// The tables that may be read, by their pipeline.
    pub tables: BTreeMap<String, ServedTables>,
    /// The chains, by name.
    pub chains: BTreeMap<String, ServedChain>,
    /// If set, every route but those of health and of public tables wants it.
    pub token: Option<String>,
    /// The origins, such as `https://app.example`, whose pages may call the server. `*` stands for any.
    pub cors: Vec<String>,
}

/// What the status page shows of a chain.
#[derive(Clone, Default)]
pub struct ServedChain {
    /// The names of its pipelines.
    pub pipelines: Vec<String>,
    /// The servers that its blocks come from.
    pub endpoints: Vec<Vitals>,
}

impl Server {
    /// Serves on `listener` until the future is dropped.
    pub async fn serve(self, listener: TcpListener) {
        connection::serve(listener, self.routes()).await;
    }

    /// Every route, behind its guard.
    pub fn routes(self) -> Router {
        let server = Arc::new(self);
        let own = [health::routes(), metrics::routes(), news::routes(), status::routes(), tables::routes()];
        let mut routes = own.into_iter().fold(Router::new(), Router::merge).with_state(server.clone());
        for (index, _) in &server.indexes {
            let base = format!("/chains/{}", index.name());
            routes = routes.merge(feed::routes(&base, index));
            if index.kind() == counterfoil_evm::KIND {
                routes = routes.merge(portal::routes(index));
            }
            // With one index, its pages are also where a client of a single chain expects them.
            for base in [base.as_str()].into_iter().chain((server.indexes.len() == 1).then_some("")) {
                let pages =
                    if index.kind() == counterfoil_stacks::KIND { stacks::routes } else { logs::routes };
                routes = routes.merge(pages(&format!("{base}/v1/index"), index));
            }
        }
        routes
            .fallback(not_found)
            .layer(DefaultBodyLimit::disable())
            .layer(middleware::from_fn_with_state(server, guard::guard))
            .with_state(())
    }

    fn index_healths(&self) -> impl Iterator<Item = &Health> {
        self.indexes.iter().filter_map(|(_, health)| health.as_ref())
    }

    fn pipeline(&self, name: &str) -> Result<&Health, Refusal> {
        self.pipelines.iter().find(|health| health.name() == name).ok_or_else(|| {
            Refusal::not_found("there is no such pipeline")
                .with("names", Vec::from_iter(self.pipelines.iter().map(Health::name)))
        })
    }
}

async fn not_found(uri: Uri) -> Refusal {
    Refusal::not_found("there is no such route, or no index of that chain").with("path", uri.path())
}
