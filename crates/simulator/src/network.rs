//! The network: slow, and now and then failing, silent, cutting an answer short, or asking a backend that lags.

use crate::fate::{Fate, Trouble};
use axum::{
    Router,
    body::{Body, Bytes, to_bytes},
    http::{Request, Response},
};
use counterfoil_core::Shutdown;
use counterfoil_net::{reqwest, wire};
use parking_lot::Mutex;
use std::{collections::HashMap, sync::Arc};
use tower::ServiceExt;

/// The backends behind a name, and what ends them. Any but the first may lag, or have other ways.
#[derive(Clone, Default)]
struct Host(Vec<Router>, Shutdown);

#[derive(Clone)]
pub struct Network {
    fate: Fate,
    hosts: Arc<Mutex<HashMap<String, Host>>>,
}

impl Network {
    /// Takes over every request that this thread makes.
    pub fn new(fate: &Fate) -> Self {
        let network = Self { fate: fate.clone(), hosts: Arc::default() };
        let carrier = network.clone();
        wire::replace(move |request| {
            let carrier = carrier.clone();
            Box::pin(async move { Ok(carrier.carry(request).await.into()) })
        });
        network
    }

    pub fn balance(&self, name: &str, backends: Vec<Router>) {
        self.hosts.lock().insert(name.into(), Host(backends, Shutdown::new()));
    }

    /// Serves `routes` until the returned guard is dropped, which also breaks the requests under way.
    pub fn serve(&self, name: &'static str, routes: Router) -> impl Drop + use<> {
        struct Serving(Network, &'static str);
        impl Drop for Serving {
            fn drop(&mut self) {
                self.0.hosts.lock().remove(self.1).inspect(|Host(_, end)| end.cancel());
            }
        }
        self.balance(name, vec![routes]);
        Serving(self.clone(), name)
    }

    async fn carry(&self, request: reqwest::Request) -> Response<Bytes> {
        let (fate, url) = (&self.fate, request.url());
        let body =
            Bytes::copy_from_slice(request.body().and_then(reqwest::Body::as_bytes).unwrap_or_default());
        let failure = |status: u16| Response::builder().status(status).body("no".into()).expect("a response");
        fate.pause(fate.pick(&[2, 20, 150])).await;
        let host = self.hosts.lock().get(url.host_str().unwrap_or_default()).cloned();
        let Some(Host(mut backends, end)) = host else { return failure(502) };
        let is_stale = backends.len() > 1 && fate.strikes(Trouble::StaleAnswer);
        let is_odd = backends.len() > 2 && fate.one_in(4);
        let backend = backends.swap_remove(if is_odd { 2 } else { is_stale.into() });
        drop(backends);
        let asked =
            Request::builder().method(request.method()).uri(url.as_str()).body(Body::from(body.clone()));
        let answer = async {
            let (parts, body) = backend.oneshot(asked.expect("a request")).await.ok()?.into_parts();
            let mut body = to_bytes(body, usize::MAX).await.ok()?;
            // This stands in for the HTTP client too.
            if parts.headers.get("content-encoding").is_some_and(|encoding| encoding == "gzip") {
                body = std::io::read_to_string(flate2::read::GzDecoder::new(&body[..])).expect("gzip").into();
            }
            Some(Response::from_parts(parts, body))
        };
        let Some(Some(answer)) = end.run_until_cancelled(answer).await else { return failure(502) };
        let (kind, status) = (
            if is_odd {
                "answer of an odd backend"
            } else if is_stale {
                "stale answer"
            } else {
                "answer"
            },
            answer.status(),
        );
        fate.note(
            kind,
            format_args!("{status} from {url} to {:.900}", String::from_utf8_lossy(&body).replace('"', "")),
        );
        fate.pause(fate.pick(&[2, 20, 150])).await;
        if fate.strikes(Trouble::TimeOut) {
            fate.note("time-out", format_args!("in its place"));
            return std::future::pending().await;
        }
        if !fate.strikes(Trouble::ProviderFault) {
            return answer;
        }
        fate.note("provider fault", format_args!("in its place"));
        match fate.number(..8) {
            0..3 => answer.map(|body| body.slice(..fate.number(..=body.len() as u64) as usize)),
            3 => {
                fate.pause(8000).await;
                answer
            }
            _ => failure(fate.pick(&[429, 500, 502, 503])),
        }
    }
}
