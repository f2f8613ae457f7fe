//! A receiver of webhooks.

use axum::{
    Router,
    extract::State,
    http::{HeaderMap, StatusCode},
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::sync::Arc;
use tokio_util::task::AbortOnDropHandle;

/// The status that it answers with, and what it has taken.
type Shared = Arc<Mutex<(u16, Vec<Value>)>>;

/// A running receiver. To a GET it answers with an empty page.
pub struct Receiver {
    /// Its URL.
    pub url: String,
    shared: Shared,
    _task: AbortOnDropHandle<()>,
}

impl Receiver {
    /// The secret that messages must be signed with.
    pub const SECRET: &str = "whsec_czNjcmV0a2V5IG9mIHRoZSByZWNlaXZlcg==";

    /// Starts one that takes every message.
    pub async fn start() -> Self {
        let (listener, shared) = (
            tokio::net::TcpListener::bind("127.0.0.1:0").await.expect("a port"),
            Arc::new(Mutex::new((200, Vec::new()))),
        );
        let url = format!("http://{}/", listener.local_addr().expect("an address"));
        let routes = Router::new()
            .fallback(axum::routing::post(receive).get(async || axum::response::Html("<p>")))
            .with_state(shared.clone());
        Self {
            url,
            shared,
            _task: AbortOnDropHandle::new(tokio::spawn(
                async move { drop(axum::serve(listener, routes).await) },
            )),
        }
    }

    /// Answers with `status` from now on. With 0 it never answers.
    pub fn answer(&self, status: u16) {
        self.shared.lock().0 = status;
    }

    /// The id and the payload of each message that it has taken, repeats included.
    pub fn taken(&self) -> Vec<(String, Value)> {
        let parsed = |message: &Value| {
            (
                message[0]["webhook-id"].as_str().expect("an id").into(),
                serde_json::from_str(message[1].as_str().expect("text")).expect("JSON"),
            )
        };
        self.shared.lock().1.iter().map(parsed).collect()
    }

    /// Has the specification's own library check every signature.
    pub fn verify(&self) {
        let messages = self.shared.lock().1.clone();
        assert!(!messages.is_empty());
        crate::judge("webhooks", &json!({"secret": Self::SECRET, "messages": messages}));
    }
}

async fn receive(
    State(shared): State<Shared>,
    headers: HeaderMap,
    body: String,
) -> (StatusCode, [(&'static str, &'static str); 1]) {
    let status = shared.lock().0;
    let Ok(status) = StatusCode::from_u16(status) else { return std::future::pending().await };
    if status.is_success() {
        let headers = Value::from_iter(
            headers.iter().map(|(name, value)| (name.as_str(), value.to_str().expect("text"))),
        );
        shared.lock().1.push(json!([headers, body]));
    }
    (status, [("location", "/moved")])
}
