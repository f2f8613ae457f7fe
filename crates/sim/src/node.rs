//! A stand-in for an EVM node's JSON-RPC, on loopback.

use crate::{
    Chain, Lie, NodeLimits, PortalQuirk, Refusal, Rng,
    plan::Bucket,
    portal::{self, Quirks},
    replies::{Answerer, put},
};
use axum::{
    body::Bytes,
    extract::State,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::post,
    serve::ListenerExt,
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::{collections::BTreeMap, sync::Arc};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

/// One of the machines behind a balancer, besides the sound ones.
#[derive(Clone, Copy, Debug)]
pub enum Backend {
    /// It is this many blocks behind, and answers a range with what it has.
    Lagging(u64),
    /// It leaves logs out of every `eth_getLogs`.
    Lying(Lie),
}

/// Backends, each with its share of the requests, and what picks among them.
type Balancer = (Vec<(f64, Backend)>, Rng);

/// What an interceptor answers in the node's place.
pub enum Reply {
    /// A result.
    Result(Value),
    /// A JSON-RPC error, with its code and message.
    Error(i64, String),
    /// This status and body, for the whole request.
    Http(u16, String),
    /// The answer of a node that has this chain instead.
    From(Arc<Chain>),
    /// The true result, after this change.
    Edited(Box<dyn FnOnce(&mut Value)>),
    /// No answer, ever.
    Hang,
}

type Interceptor = Arc<dyn Fn(&str, &Value) -> Option<Reply> + Send + Sync>;

pub(crate) struct Shared {
    pub chain: Mutex<Arc<Chain>>,
    pub portal_quirks: Mutex<Option<Quirks>>,
    limits: Mutex<NodeLimits>,
    interceptor: Mutex<Option<Interceptor>>,
    balancer: Mutex<Option<Balancer>>,
    bucket: Mutex<Bucket>,
    pub calls: Mutex<BTreeMap<String, u64>>,
    changes: watch::Sender<()>,
}

/// A running node. It stops when dropped.
pub struct Node {
    url: String,
    shared: Arc<Shared>,
    _server: Option<AbortOnDropHandle<()>>,
}

impl Node {
    /// Serves `chain` on a free port.
    pub async fn start(chain: Chain) -> std::io::Result<Self> {
        let (node, listener) = (Self::offline(chain), tokio::net::TcpListener::bind("127.0.0.1:0").await?);
        let (url, routes) = (format!("http://{}", listener.local_addr()?), node.routes());
        let listener = listener.tap_io(|socket| drop(socket.set_nodelay(true)));
        let server = tokio::spawn(async move { drop(axum::serve(listener, routes).await) });
        Ok(Self { url, _server: Some(AbortOnDropHandle::new(server)), ..node })
    }

    /// A node with no socket, that answers only through its [`routes`](Self::routes).
    pub fn offline(chain: Chain) -> Self {
        let shared = Shared {
            chain: Mutex::new(Arc::new(chain)),
            portal_quirks: Mutex::default(),
            limits: Mutex::default(),
            interceptor: Mutex::default(),
            balancer: Mutex::default(),
            bucket: Mutex::default(),
            calls: Mutex::default(),
            changes: watch::Sender::default(),
        };
        Self { url: String::new(), shared: Arc::new(shared), _server: None }
    }

    /// Its JSON-RPC and its Portal.
    pub fn routes(&self) -> axum::Router {
        portal::routes().fallback(post(serve)).with_state(self.shared.clone())
    }

    /// Its URL. Any path under it serves as well.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The URL of a Portal's dataset of the same chain.
    pub fn portal_url(&self) -> String {
        format!("{}/datasets/sim", self.url)
    }

    /// Shows `quirks` each query to the Portal, with its `key`, to say how it is answered.
    pub fn portal_quirks(&self, quirks: impl Fn(&Value) -> Option<PortalQuirk> + Send + Sync + 'static) {
        *self.shared.portal_quirks.lock() = Some(Arc::new(quirks));
    }

    /// The chain as it is now.
    pub fn chain(&self) -> Chain {
        Chain::clone(&self.shared.chain.lock())
    }

    /// Changes the chain in one step.
    pub fn change(&self, change: impl FnOnce(&mut Chain)) {
        change(Arc::make_mut(&mut self.shared.chain.lock()));
        self.shared.changes.send_replace(());
    }

    /// The header of its newest block, as it would announce that.
    pub fn tip_header(&self) -> Value {
        let chain = self.shared.chain.lock().clone();
        let limits = *self.shared.limits.lock();
        Answerer { chain: &chain, limits, out: &mut Vec::new() }.header(Some(chain.tip_height()))
    }

    /// Tells of each change of its chain.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.shared.changes.subscribe()
    }

    /// Replaces the chain.
    pub fn set_chain(&self, chain: Chain) {
        self.change(|current| *current = chain);
    }

    /// Changes its limits.
    pub fn set_limits(&self, limits: NodeLimits) {
        *self.shared.limits.lock() = limits;
    }

    /// Sends each of `backends` its share of the requests, as `rng` picks them.
    pub fn balance(&self, backends: &[(f64, Backend)], rng: Rng) {
        *self.shared.balancer.lock() = Some((backends.to_vec(), rng));
    }

    /// How many calls its meter has refused.
    pub fn calls_over_the_meter(&self) -> u64 {
        self.shared.bucket.lock().refusals
    }

    /// Shows `interceptor` each call's method and parameters first. If it gives a reply, that is sent.
    pub fn intercept(&self, interceptor: impl Fn(&str, &Value) -> Option<Reply> + Send + Sync + 'static) {
        *self.shared.interceptor.lock() = Some(Arc::new(interceptor));
    }

    /// The calls since the last time this was asked, by method. Each call in a batch counts.
    pub fn take_calls(&self) -> BTreeMap<String, u64> {
        std::mem::take(&mut self.shared.calls.lock())
    }
}

impl Shared {
    fn pick_backend(&self) -> Option<Backend> {
        let mut balancer = self.balancer.lock();
        let (backends, rng) = balancer.as_mut()?;
        let mut left = rng.f64();
        let is_picked = |(share, _): &&(f64, Backend)| {
            left -= share;
            left < 0.0
        };
        backends.iter().find(is_picked).map(|(_, backend)| *backend)
    }

    /// How `backend`, or a sound one, answers a call of `method`.
    fn reply_of(&self, backend: Option<Backend>, method: &str) -> Reply {
        let chain = self.chain.lock().clone();
        match backend {
            Some(Backend::Lagging(blocks)) => {
                let blocks = blocks.min(chain.tip_height() - chain.first_height());
                Reply::From(Arc::new(Chain::clone(&chain).orphan(blocks).clone()))
            }
            Some(Backend::Lying(lie)) if method == "eth_getLogs" => {
                Reply::Edited(Box::new(move |logs| lie.tell(logs)))
            }
            _ => Reply::From(chain),
        }
    }

    /// The answer to a request, or `None` if there is never to be one.
    fn answer(&self, request: &Value) -> Option<Response> {
        let mut limits = *self.limits.lock();
        let interceptor = self.interceptor.lock().clone();
        let backend = self.pick_backend();
        limits.clamps_ranges |= matches!(backend, Some(Backend::Lagging(_)));
        let calls = request.as_array().map_or(std::slice::from_ref(request), Vec::as_slice);
        let mut out = Vec::new();
        let mut status = 200;
        if request.is_array() && calls.len() > limits.batch_calls {
            write_error(&mut out, &Value::Null, &Refusal::new(-32600, "batch too large"));
            return Some(out.into_response());
        }
        out.extend(request.is_array().then_some(b'['));
        for (place, call) in calls.iter().enumerate() {
            let (id, method, params) =
                (&call["id"], call["method"].as_str().unwrap_or_default(), &call["params"]);
            *self.calls.lock().entry(method.to_owned()).or_default() += 1;
            out.extend((place > 0).then_some(b','));
            let start = out.len();
            put(&mut out, format_args!(r#"{{"jsonrpc":"2.0","id":{id},"result":"#));
            let charged = limits.meter.map_or(Ok(()), |meter| self.bucket.lock().charge(&meter, method));
            let reply =
                charged.map(|()| interceptor.as_ref().and_then(|interceptor| interceptor(method, params)));
            let answered = match reply.map(|reply| reply.unwrap_or_else(|| self.reply_of(backend, method))) {
                Ok(Reply::From(chain)) => {
                    Answerer { chain: &chain, limits, out: &mut out }.answer(method, params)
                }
                Ok(Reply::Edited(edit)) => {
                    let mut truth = Vec::new();
                    let chain = self.chain.lock().clone();
                    Answerer { chain: &chain, limits, out: &mut truth }.answer(method, params).map(|()| {
                        let mut result = serde_json::from_slice(&truth).expect("JSON");
                        edit(&mut result);
                        put(&mut out, result);
                    })
                }
                Ok(Reply::Result(result)) => {
                    put(&mut out, result);
                    Ok(())
                }
                Ok(Reply::Error(code, message)) => Err(Refusal::new(code, message)),
                Ok(Reply::Http(status, body)) => {
                    return Some((StatusCode::from_u16(status).unwrap_or_default(), body).into_response());
                }
                Ok(Reply::Hang) => return None,
                Err(refusal) => Err(refusal),
            };
            match answered {
                Ok(()) => out.push(b'}'),
                Err(refusal) => {
                    out.truncate(start);
                    write_error(&mut out, id, &refusal);
                    status = if request.is_array() { 200 } else { refusal.status };
                }
            }
        }
        out.extend(request.is_array().then_some(b']'));
        let status = StatusCode::from_u16(status).unwrap_or_default();
        Some((status, [(header::CONTENT_TYPE, "application/json")], out).into_response())
    }
}

async fn serve(State(shared): State<Arc<Shared>>, body: Bytes) -> Response {
    let Ok(request) = serde_json::from_slice::<Value>(&body) else {
        return StatusCode::BAD_REQUEST.into_response();
    };
    let delay = shared.limits.lock().delay;
    if !delay.is_zero() {
        tokio::time::sleep(delay).await;
    }
    match shared.answer(&request) {
        Some(response) => response,
        None => std::future::pending().await,
    }
}

fn write_error(out: &mut Vec<u8>, id: &Value, Refusal { code, message, .. }: &Refusal) {
    put(out, json!({"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": message}}));
}
