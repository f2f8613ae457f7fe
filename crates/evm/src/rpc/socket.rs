//! JSON-RPC over a WebSocket, which also tells of new heads.

use super::{
    Endpoint,
    reply::id_of,
    wire::{BlockHeader, WireHeader},
};
use counterfoil_net::basic_credential;
use futures::{SinkExt, StreamExt};
use serde::Deserialize;
use serde_json::Value;
use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
    sync::Arc,
};
use tokio::sync::{Mutex, mpsc, oneshot, watch};
use tokio_tungstenite::tungstenite::{
    self, Message, client::IntoClientRequest, http::HeaderName, protocol::WebSocketConfig,
};
use tokio_util::task::AbortOnDropHandle;

/// If the node refuses it, the tip is still polled.
const SUBSCRIBE: &str = r#"{"jsonrpc":"2.0","id":0,"method":"eth_subscribe","params":["newHeads"]}"#;

const MOST_MESSAGE_BYTES: usize = 256 << 20;
const MOST_HEADS_KEPT: usize = 256;

/// A request, the ids of its calls, and where its answer goes.
type Call = (String, Range<u64>, oneshot::Sender<Vec<u8>>);

pub(super) struct Socket {
    endpoint: Endpoint,
    announcements: Arc<Announcements>,
    connection: Mutex<Option<(mpsc::UnboundedSender<Call>, AbortOnDropHandle<()>)>>,
}

struct Announcements {
    /// Oldest first. One that cannot be read is `None`, and still says that there is a new head.
    heads: parking_lot::Mutex<VecDeque<Option<BlockHeader>>>,
    news: watch::Sender<()>,
}

#[derive(Deserialize)]
struct Envelope {
    id: Option<Value>,
    method: Option<String>,
}

impl Announcements {
    fn add(&self, message: &[u8]) {
        #[derive(Deserialize)]
        struct Notification<T> {
            params: Params<T>,
        }
        #[derive(Deserialize)]
        struct Params<T> {
            result: T,
        }
        let notification = serde_json::from_slice::<Notification<WireHeader<'_>>>(message).ok();
        let mut heads = self.heads.lock();
        heads.push_back(notification.and_then(|notification| notification.params.result.read().ok()));
        (heads.len() > MOST_HEADS_KEPT).then(|| heads.pop_front());
        self.news.send_replace(());
    }
}

impl Socket {
    pub fn new(endpoint: Endpoint, news: watch::Sender<()>) -> Self {
        let announcements = Arc::new(Announcements { heads: Default::default(), news });
        Self { endpoint, announcements, connection: Mutex::default() }
    }

    pub fn has_announcements(&self) -> bool {
        !self.announcements.heads.lock().is_empty()
    }

    /// The heads that were announced since this was last asked.
    pub fn take_announcements(&self) -> VecDeque<Option<BlockHeader>> {
        std::mem::take(&mut self.announcements.heads.lock())
    }

    /// The answer to `request`, on a connection that is made if there is none.
    pub async fn ask(&self, request: String, ids: Range<u64>) -> Result<Vec<u8>, String> {
        let (sender, answer) = oneshot::channel();
        let mut connection = self.connection.lock().await;
        let (calls, _) = match connection.take().filter(|(calls, _)| !calls.is_closed()) {
            Some(open) => connection.insert(open),
            None => {
                connection.insert(self.connect().await.map_err(|error| format!("did not answer: {error}"))?)
            }
        };
        let _closed_or_not = calls.send((request, ids, sender));
        drop(connection);
        answer.await.map_err(|_| "closed its socket before it answered".into())
    }

    /// Gives up a connection that has gone silent.
    pub async fn hang_up(&self) {
        self.connection.lock().await.take();
    }

    async fn connect(
        &self,
    ) -> Result<(mpsc::UnboundedSender<Call>, AbortOnDropHandle<()>), tungstenite::Error> {
        let mut request = self.endpoint.url.trim().into_client_request()?;
        if let Some(credential) = self.endpoint.url.trim().parse().ok().as_ref().and_then(basic_credential) {
            request.headers_mut().insert("authorization", format!("Basic {credential}").parse()?);
        }
        for (name, value) in &self.endpoint.headers {
            request.headers_mut().insert(name.trim().parse::<HeaderName>()?, value.trim().parse()?);
        }
        let config = WebSocketConfig::default()
            .max_message_size(Some(MOST_MESSAGE_BYTES))
            .max_frame_size(Some(MOST_MESSAGE_BYTES));
        let (mut socket, _) =
            tokio_tungstenite::connect_async_with_config(request, Some(config), true).await?;
        socket.send(Message::text(SUBSCRIBE)).await?;
        let (calls, mut queue) = mpsc::unbounded_channel::<Call>();
        let announcements = self.announcements.clone();
        let relay = async move {
            // By the last id of each request.
            let mut waiting = BTreeMap::<u64, (Range<u64>, oneshot::Sender<Vec<u8>>)>::new();
            loop {
                let message = tokio::select! {
                    call = queue.recv() => {
                        let (request, ids, sender) = call?;
                        waiting.insert(ids.end - 1, (ids, sender));
                        socket.send(Message::text(request)).await.ok()?;
                        continue;
                    }
                    message = socket.next() => message?.ok()?,
                };
                if !(message.is_text() || message.is_binary()) {
                    continue;
                }
                let body = message.into_data();
                let replies = match body.trim_ascii_start().first() {
                    Some(b'[') => serde_json::from_slice(&body).ok()?,
                    _ => vec![serde_json::from_slice::<Envelope>(&body).ok()?],
                };
                let asker = match replies.iter().find_map(|reply| id_of(reply.id.as_ref()?)) {
                    Some(id) => waiting.extract_if(id.., |_, (ids, _)| ids.contains(&id)).next(),
                    None if replies.iter().any(|reply| reply.method.is_some()) => {
                        announcements.add(&body);
                        None
                    }
                    // A batch that is refused whole has no id. Whoever gets this in error asks again.
                    None => waiting.pop_last(),
                };
                let _abandoned_or_not = asker.map(|(_, (_, asker))| asker.send(body.into()));
            }
        };
        Ok((
            calls,
            AbortOnDropHandle::new(tokio::spawn(async move {
                let _: Option<std::convert::Infallible> = relay.await;
            })),
        ))
    }
}
