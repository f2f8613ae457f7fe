//! JSON-RPC over a WebSocket, which also tells of new heads.

use super::{Endpoint, client::SINGLE_BLOCK_ANSWER_BYTES};
use futures::{SinkExt, StreamExt};
use serde::Deserialize;
use std::collections::BTreeMap;
use tokio::{
    sync::{Mutex, mpsc, oneshot, watch},
    time::Instant,
};
use tokio_tungstenite::tungstenite::{
    self, Message, client::IntoClientRequest, http::HeaderName, protocol::WebSocketConfig,
};
use tokio_util::task::AbortOnDropHandle;

/// If the node refuses it, the tip is still polled.
const SUBSCRIBE: &str = r#"{"jsonrpc":"2.0","id":0,"method":"eth_subscribe","params":["newHeads"]}"#;

/// A request, its first id, and where its answer goes.
type Call = (String, u64, oneshot::Sender<Vec<u8>>);

pub(super) struct Socket {
    endpoint: Endpoint,
    /// When the node last announced a head.
    announced_at: watch::Sender<Instant>,
    connection: Mutex<Option<(mpsc::UnboundedSender<Call>, AbortOnDropHandle<()>)>>,
}

#[derive(Deserialize)]
struct Envelope {
    id: Option<u64>,
    method: Option<String>,
}

impl Socket {
    pub fn new(endpoint: Endpoint, announced_at: watch::Sender<Instant>) -> Self {
        Self { endpoint, announced_at, connection: Mutex::default() }
    }

    /// The answer to `request`, on a connection that is made if there is none.
    pub async fn ask(&self, request: String, first_id: u64) -> Result<Vec<u8>, String> {
        let (sender, answer) = oneshot::channel();
        let mut connection = self.connection.lock().await;
        let (calls, _) = match connection.take().filter(|(calls, _)| !calls.is_closed()) {
            Some(open) => connection.insert(open),
            None => {
                connection.insert(self.connect().await.map_err(|error| format!("did not answer: {error}"))?)
            }
        };
        let _closed_or_not = calls.send((request, first_id, sender));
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
        for (name, value) in &self.endpoint.headers {
            request.headers_mut().insert(name.trim().parse::<HeaderName>()?, value.trim().parse()?);
        }
        let config = WebSocketConfig::default()
            .max_message_size(Some(SINGLE_BLOCK_ANSWER_BYTES))
            .max_frame_size(Some(SINGLE_BLOCK_ANSWER_BYTES));
        let (mut socket, _) =
            tokio_tungstenite::connect_async_with_config(request, Some(config), true).await?;
        socket.send(Message::text(SUBSCRIBE)).await?;
        let ((calls, mut queue), announced_at) =
            (mpsc::unbounded_channel::<Call>(), self.announced_at.clone());
        let relay = async move {
            let mut waiting = BTreeMap::<u64, oneshot::Sender<Vec<u8>>>::new();
            loop {
                let message = tokio::select! {
                    call = queue.recv() => {
                        let (request, first_id, sender) = call?;
                        waiting.insert(first_id, sender);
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
                let asker = match replies.iter().filter_map(|reply| reply.id).min() {
                    Some(id) => waiting.remove(&id),
                    None if replies.iter().any(|reply| reply.method.is_some()) => {
                        announced_at.send_replace(Instant::now());
                        None
                    }
                    // A batch that is refused whole has no id. Whoever gets this in error asks again.
                    None => waiting.pop_last().map(|(_, sender)| sender),
                };
                let _abandoned_or_not = asker.map(|asker| asker.send(body.into()));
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
