//! Counterfoil's HTTP routes.

mod connection;
mod feed;
mod health;
mod logs;
mod observer;
mod pages;
mod portal;
mod reply;
mod stacks;

pub use ipnet::IpNet;
pub use observer::Observer;

use axum::{
    Router,
    extract::{DefaultBodyLimit, Request, State},
    http::{StatusCode, Uri, header},
    middleware::{self, Next},
    response::{IntoResponse, Response},
};
use counterfoil_core::Health;
use counterfoil_index::Index;
use reply::Refusal;
use std::sync::Arc;
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;

/// Room for a filter of 200,000 values.
const MOST_REQUEST_BYTES: usize = 16 << 20;

/// What one process serves.
#[derive(Default)]
pub struct Server {
    /// The health of each pipeline.
    pub pipelines: Vec<Health>,
    /// Each index, with the health of the pipeline that fills it, if one does.
    pub indexes: Vec<(Index, Option<Health>)>,
    /// If set, every route but those of health wants this as `Authorization: Bearer` or `x-api-key`.
    pub token: Option<String>,
}

impl Server {
    /// Serves on `listener` until the future is dropped.
    pub async fn serve(self, listener: TcpListener) {
        let mut routes = Router::new();
        for (index, _) in &self.indexes {
            let base = format!("/chains/{}", index.name());
            routes = routes.merge(feed::routes(&base, index));
            if index.kind() == counterfoil_evm::KIND {
                routes = routes.merge(portal::routes(index));
            }
            // With one index, its pages are also where a client of a single chain expects them.
            for base in [base.as_str()].into_iter().chain((self.indexes.len() == 1).then_some("")) {
                let pages =
                    if index.kind() == counterfoil_stacks::KIND { stacks::routes } else { logs::routes };
                routes = routes.merge(pages(&format!("{base}/v1/index"), index));
            }
        }
        routes = routes.fallback(not_found);
        if let Some(token) = self.token {
            routes = routes.layer(middleware::from_fn_with_state(Arc::from(token), authorize));
        }
        let index_healths = self.indexes.into_iter().filter_map(|(_, health)| health).collect();
        let routes = routes
            .merge(health::routes(self.pipelines, index_healths))
            .layer(DefaultBodyLimit::max(MOST_REQUEST_BYTES));
        // It never fails: errors of single connections are dealt with inside.
        let _ = axum::serve(connection::Listener(listener), routes.with_state::<()>(()).into_make_service())
            .await;
    }
}

async fn authorize(State(token): State<Arc<str>>, request: Request, next: Next) -> Response {
    let headers = request.headers();
    let text = |name: &str| headers.get(name)?.to_str().ok();
    let bearer = text("authorization")
        .and_then(|value| value.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    // A Portal's clients send their key in a header of its own.
    let given = bearer.map(|(_, given)| given).or(text("x-api-key"));
    if given.is_some_and(|given| given.trim().as_bytes().ct_eq(token.as_bytes()).into()) {
        return next.run(request).await;
    }
    let refusal =
        Refusal::new(StatusCode::UNAUTHORIZED, "AUTHENTICATION_ERROR", "this route needs the server's token");
    ([(header::WWW_AUTHENTICATE, "Bearer")], refusal).into_response()
}

async fn not_found(uri: Uri) -> Refusal {
    Refusal::not_found("there is no such route, or no index of that chain").with("path", uri.path())
}
