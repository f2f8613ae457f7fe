//! Faults between the product and a real server.

use crate::{Certificates, http};
use axum::{
    Router,
    body::{Body, Bytes},
    extract::{DefaultBodyLimit, State},
    http::{HeaderMap, Method, StatusCode, Uri},
    response::{IntoResponse, Response},
};
use parking_lot::Mutex;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use tokio_util::task::AbortOnDropHandle;

async fn listen() -> (u16, TcpListener) {
    let listener = TcpListener::bind("127.0.0.1:0").await.expect("a port");
    (listener.local_addr().expect("an address").port(), listener)
}

/// Relays TCP, and can lose the reply to a request.
pub struct TcpProxy {
    /// Its port.
    pub port: u16,
    /// How many more requests that hold the mark will lose their replies.
    pub replies_to_lose: Arc<AtomicUsize>,
    _task: AbortOnDropHandle<()>,
}

impl TcpProxy {
    /// Relays to `target_port`. A client that sends `mark` may be cut off once the server has answered.
    /// The server's side then stays open, as it does when a network fails.
    pub async fn start(target_port: u16, mark: &'static [u8]) -> Self {
        let ((port, listener), replies_to_lose) = (listen().await, Arc::new(AtomicUsize::new(0)));
        let budget = replies_to_lose.clone();
        let relay = async move {
            let mut connections = tokio::task::JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(Self::relay(client, target_port, mark, budget.clone()));
            }
        };
        Self { port, replies_to_lose, _task: AbortOnDropHandle::new(tokio::spawn(relay)) }
    }

    async fn relay(
        mut client: TcpStream,
        target_port: u16,
        mark: &[u8],
        budget: Arc<AtomicUsize>,
    ) -> std::io::Result<()> {
        let mut server = TcpStream::connect(("127.0.0.1", target_port)).await?;
        client.set_nodelay(true).and(server.set_nodelay(true))?;
        let (mut request, mut reply, mut loses_reply) = (vec![0; 1 << 16], vec![0; 1 << 16], false);
        loop {
            tokio::select! {
                read = client.read(&mut request) => {
                    let request = &request[..read?];
                    if request.is_empty() {
                        return Ok(());
                    }
                    let is_marked = request.windows(mark.len()).any(|window| window == mark);
                    loses_reply = is_marked && budget.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_ok();
                    server.write_all(request).await?;
                }
                read = server.read(&mut reply) => match read? {
                    0 => return Ok(()),
                    _ if loses_reply => break,
                    count => client.write_all(&reply[..count]).await?,
                }
            }
        }
        drop(client);
        std::future::pending().await
    }
}

/// What an [`HttpProxy`] does with a request.
pub enum Passage {
    /// Relays it.
    Pass,
    /// Relays it with this statement in place of its own.
    Rewrite(String),
    /// Relays it, and answers 502.
    LoseReply,
    /// Keeps it for [`HttpProxy::release`], and never answers.
    Hold,
    /// Answers in the server's place.
    Answer(u16, String),
}

/// Relays ClickHouse's HTTP requests, as a rule decides from each one's SQL.
pub struct HttpProxy {
    /// Its port.
    pub port: u16,
    shared: Arc<Shared>,
    _task: AbortOnDropHandle<()>,
}

type Rule = Box<dyn FnMut(&str) -> Passage + Send>;

struct Shared {
    target_port: u16,
    rule: Mutex<Rule>,
    held: Mutex<Vec<reqwest::RequestBuilder>>,
}

impl HttpProxy {
    /// Relays everything to `target_port`.
    pub async fn start(target_port: u16) -> Self {
        let shared = Arc::new(Shared {
            target_port,
            rule: Mutex::new(Box::new(|_| Passage::Pass)),
            held: Mutex::default(),
        });
        let ((port, listener), routes) =
            (listen().await, Router::new().fallback(relay).layer(DefaultBodyLimit::disable()));
        let server = axum::serve(listener, routes.with_state(shared.clone()));
        Self { port, shared, _task: AbortOnDropHandle::new(tokio::spawn(async move { drop(server.await) })) }
    }

    /// Sets the rule.
    pub fn rule(&self, rule: impl FnMut(&str) -> Passage + Send + 'static) {
        *self.shared.rule.lock() = Box::new(rule);
    }

    /// How many requests are being held.
    pub fn held(&self) -> usize {
        self.shared.held.lock().len()
    }

    /// Delivers the held requests at last, and returns the server's answers.
    pub async fn release(&self) -> Vec<String> {
        let (held, mut answers) = (std::mem::take(&mut *self.shared.held.lock()), Vec::new());
        for request in held {
            answers.push(request.send().await.expect("an answer").text().await.expect("its text"));
        }
        answers
    }
}

async fn relay(
    State(shared): State<Arc<Shared>>,
    method: Method,
    uri: Uri,
    mut headers: HeaderMap,
    body: Bytes,
) -> Response {
    let url: reqwest::Url = format!("http://127.0.0.1:{}{uri}", shared.target_port).parse().expect("a URL");
    let in_url = url.query_pairs().find(|(name, _)| name == "query").map(|(_, sql)| sql.into_owned());
    let passage = shared.rule.lock()(&in_url.unwrap_or_else(|| String::from_utf8_lossy(&body).into_owned()));
    headers.remove("transfer-encoding");
    headers.remove("content-length");
    let request = http().request(method, url).headers(headers);
    let answer = match &passage {
        Passage::Answer(status, text) => {
            return (StatusCode::from_u16(*status).expect("a status"), text.clone()).into_response();
        }
        Passage::Hold => {
            shared.held.lock().push(request.body(body));
            return std::future::pending().await;
        }
        Passage::Rewrite(sql) => request.body(sql.clone()).send().await,
        Passage::Pass | Passage::LoseReply => request.body(body).send().await,
    };
    match (answer, passage) {
        (Err(_), _) | (_, Passage::LoseReply) => StatusCode::BAD_GATEWAY.into_response(),
        (Ok(answer), _) => {
            (answer.status(), answer.headers().clone(), Body::from(answer.bytes().await.unwrap_or_default()))
                .into_response()
        }
    }
}

/// Speaks TLS in front of a server that does not.
pub struct TlsProxy {
    /// Its port.
    pub port: u16,
    _task: AbortOnDropHandle<()>,
}

impl TlsProxy {
    /// Relays to `target_port`.
    pub async fn start(target_port: u16, certificates: &Certificates) -> Self {
        let certificate = CertificateDer::from_pem_file(&certificates.certificate).expect("a certificate");
        let key = PrivateKeyDer::from_pem_file(&certificates.key).expect("a key");
        #[allow(deprecated, reason = "it picks the same provider as the product's")]
        let config =
            rustls::ServerConfig::builder().with_no_client_auth().with_single_cert(vec![certificate], key);
        let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config.expect("a key that fits")));
        let (port, listener) = listen().await;
        let relay = async move {
            let mut connections = tokio::task::JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                let handshake = client.set_nodelay(true).map(|()| acceptor.accept(client));
                connections.spawn(async move {
                    let mut server = TcpStream::connect(("127.0.0.1", target_port)).await?;
                    server.set_nodelay(true)?;
                    tokio::io::copy_bidirectional(&mut handshake?.await?, &mut server).await
                });
            }
        };
        Self { port, _task: AbortOnDropHandle::new(tokio::spawn(relay)) }
    }
}
