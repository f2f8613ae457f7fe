//! A WebSocket in front of a stand-in node, some way off, that announces the node's new blocks.

use crate::http;
use counterfoil_sim::Node;
use futures::{SinkExt, StreamExt};
use serde_json::{Value, json};
use std::{sync::Arc, time::Duration};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};
use tokio_util::task::AbortOnDropHandle;

/// A running front. It stops when dropped.
pub struct SocketFront {
    /// Its `ws://` URL.
    pub url: String,
    _server: AbortOnDropHandle<()>,
}

impl SocketFront {
    /// Each message takes `one_way` to arrive, in either direction.
    pub async fn start(node: Arc<Node>, one_way: Duration) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("a port");
        let url = format!("ws://{}", listener.local_addr().expect("an address"));
        let server = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                connections.spawn(serve(stream, node.clone(), one_way));
            }
        });
        Self { url, _server: AbortOnDropHandle::new(server) }
    }
}

async fn serve(stream: TcpStream, node: Arc<Node>, one_way: Duration) -> Option<()> {
    stream.set_nodelay(true).ok()?;
    let (mut outgoing, mut incoming) = tokio_tungstenite::accept_async(stream).await.ok()?.split();
    let (sender, mut queue) = mpsc::unbounded_channel::<(Instant, String)>();
    let mut tasks = JoinSet::new();
    tasks.spawn(async move {
        loop {
            let (sent_at, text) = queue.recv().await?;
            sleep_until(sent_at + one_way).await;
            outgoing.send(text.into()).await.ok()?;
        }
    });
    let client = http();
    loop {
        let request = incoming.next().await?.ok()?.into_data();
        let (node, sender, client) = (node.clone(), sender.clone(), client.clone());
        tasks.spawn(async move {
            sleep(one_way).await;
            let call: Value = serde_json::from_slice(&request).ok()?;
            if call["method"] == "eth_subscribe" {
                sender.send((Instant::now(), json!({"id": call["id"], "result": "0x1"}).to_string())).ok()?;
                return announce(&node, &sender).await;
            }
            let answer = client.post(node.url()).body(request).send().await.ok()?.text().await.ok()?;
            sender.send((Instant::now(), answer)).ok()
        });
    }
}

async fn announce(node: &Node, sender: &mpsc::UnboundedSender<(Instant, String)>) -> Option<()> {
    let mut changes = node.changes();
    loop {
        changes.changed().await.ok()?;
        let mut header = node.tip_header();
        header.as_object_mut()?.remove("transactions");
        let message =
            json!({"method": "eth_subscription", "params": {"subscription": "0x1", "result": header}});
        sender.send((Instant::now(), message.to_string())).ok()?;
    }
}
