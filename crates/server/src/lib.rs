//! Counterfoil's HTTP routes.

mod health;

use axum::{
    Json, Router,
    http::{StatusCode, Uri},
    response::{IntoResponse, Response},
    serve::ListenerExt,
};
use counterfoil_core::Health;
use serde_json::json;
use tokio::net::TcpListener;

/// What one process serves.
#[derive(Default)]
pub struct Server {
    /// The health of each pipeline.
    pub healths: Vec<Health>,
}

impl Server {
    /// Serves on `listener` until the future is dropped.
    pub async fn serve(self, listener: TcpListener) {
        let routes = Router::new().merge(health::routes(self.healths)).fallback(not_found);
        let listener = listener.tap_io(|socket| drop(socket.set_nodelay(true)));
        // It never fails: errors of single connections are dealt with inside.
        let _ = axum::serve(listener, routes).await;
    }
}

async fn not_found(uri: Uri) -> Response {
    let body = json!({"error": "no such route", "code": "NOT_FOUND", "path": uri.path()});
    (StatusCode::NOT_FOUND, Json(body)).into_response()
}
