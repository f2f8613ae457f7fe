//! A provider's credentials go to no one else, and reach no log or page.

use crate::scene::{Scene, busy_chain};
use axum::{
    Router,
    http::{HeaderMap, StatusCode, Uri},
};
use counterfoil_testkit::Kind;
use serde_json::json;
use tokio::net::TcpListener;

/// Serves `routes` on loopback, and returns its host and port.
async fn serve(routes: Router) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(axum::serve(listener, routes).into_future());
    address
}

#[tokio::test]
async fn no_credential_follows_a_redirect_to_another_port() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(5)).await;
    let elsewhere = scene.node.url().to_owned();
    let redirect = move |uri: Uri| async move {
        (StatusCode::TEMPORARY_REDIRECT, [("location", format!("{elsewhere}{uri}"))])
    };
    let address = serve(Router::new().fallback(redirect)).await;
    let endpoint = format!("{{ url = \"http://{address}/v2/pathkey\", headers = {{ x-api-key = \"k\" }} }}");
    scene.project.edit(&format!("\"{}\"", scene.node.url()), &endpoint);
    scene.project.run("run --once").await.expect(1, &["redirects to another origin"]);
    assert!(scene.node.take_calls().is_empty());
}

#[tokio::test]
async fn no_echo_of_a_credential_reaches_the_log_or_health() {
    let scene = Scene::new(Kind::Sqlite, busy_chain(5)).await;
    let echo = |uri: Uri, headers: HeaderMap| async move {
        (
            StatusCode::BAD_GATEWAY,
            format!("no route for {uri} with {:?} and {:?}", headers["authorization"], headers["x-key"]),
        )
    };
    let address = serve(Router::new().fallback(echo)).await;
    let endpoint =
        format!("{{ url = \"http://ann:pw9@{address}/abc1234?k=q7z\", headers = {{ x-key = \"h4x\" }} }}");
    scene.project.edit(&format!("\"{}\"", scene.node.url()), &endpoint);
    let running = scene.project.spawn("run");
    let health = scene.project.health("token", json!({"state": "retrying"})).await;
    let shown = format!("{health}{}", running.log());
    assert!(shown.contains("no route for /***?k=***"), "{shown}");
    for secret in ["YW5uOnB3OQ", "abc1234", "q7z", "h4x"] {
        assert!(!shown.contains(secret), "{shown}");
    }
}
