//! An HTTP client that leaves the cores to the server.

use counterfoil_testkit::eventually;
use std::time::{Duration, Instant};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};

pub const LOAD_TIME: Duration = Duration::from_secs(1);

fn get(path: &str) -> String {
    format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n")
}

/// One keep-alive connection.
pub struct Client(BufReader<TcpStream>, Vec<u8>);

impl Client {
    /// Waits for a server that is still starting.
    pub async fn connect_when_up(port: u16) -> Self {
        eventually(async || TcpStream::connect(("127.0.0.1", port)).await.map_err(|error| error.to_string()))
            .await;
        Self::connect(port).await
    }

    pub async fn connect(port: u16) -> Self {
        let socket = TcpStream::connect(("127.0.0.1", port)).await.expect("a connection");
        socket.set_nodelay(true).expect("a socket");
        Self(BufReader::with_capacity(1024, socket), Vec::new())
    }

    /// The body at `route`, under `/v1/index/`.
    pub async fn get(&mut self, route: &str) -> &[u8] {
        self.get_path(&format!("/v1/index/{route}")).await
    }

    pub async fn get_path(&mut self, path: &str) -> &[u8] {
        self.send(get(path)).await
    }

    pub async fn post(&mut self, path: &str, body: &str) -> &[u8] {
        self.send(format!(
            "POST {path} HTTP/1.1\r\nHost: localhost\r\nAccept-Encoding: zstd\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        ))
        .await
    }

    /// Asks for a stream of server-sent events.
    pub async fn listen(&mut self, path: &str) {
        self.0.write_all(get(path).as_bytes()).await.expect("a request");
        self.hear("hello").await;
    }

    /// Waits for the stream's next event of this `kind`.
    pub async fn hear(&mut self, kind: &str) {
        let mut line = String::new();
        while line.trim_end().strip_prefix("event: ") != Some(kind) {
            line.clear();
            assert!(self.0.read_line(&mut line).await.expect("a line") > 0, "the stream has ended");
        }
    }

    async fn send(&mut self, request: String) -> &[u8] {
        let Self(socket, body) = self;
        socket.write_all(request.as_bytes()).await.expect("a request");
        let (mut line, mut length) = (String::new(), 0);
        socket.read_line(&mut line).await.expect("a status");
        assert!(line.contains(" 200 "), "{line}");
        while line.len() > 2 {
            line.clear();
            socket.read_line(&mut line).await.expect("a header");
            length = line
                .strip_prefix("content-length: ")
                .map_or(length, |digits| digits.trim().parse().expect("a length"));
        }
        body.resize(length, 0);
        socket.read_exact(body).await.expect("a body");
        body
    }
}

/// A number far from that for its neighbours.
pub fn scattered(number: u64) -> u64 {
    number.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 20
}

/// Answers a second, on eight connections. `request` gives the path of each, and its body if it is a POST.
pub async fn request_rate(
    port: u16,
    request: impl Fn(u64) -> (String, Option<String>) + Clone + Send + 'static,
) -> f64 {
    let ask = |connection: u64| {
        let request = request.clone();
        async move {
            let (mut client, began_at, mut answers) = (Client::connect(port).await, Instant::now(), 0);
            while began_at.elapsed() < LOAD_TIME {
                match request(answers * 8 + connection) {
                    (path, Some(body)) => client.post(&path, &body).await,
                    (path, None) => client.get_path(&path).await,
                };
                answers += 1;
            }
            answers as f64 / began_at.elapsed().as_secs_f64()
        }
    };
    tokio::task::JoinSet::from_iter((0..8).map(ask)).join_all().await.iter().sum()
}

/// Rows a second as JSON pages of 1,000, each asked for after the last, until the time or the rows are up.
pub async fn json_rate(port: u16, route: &str) -> f64 {
    let (mut client, began_at, mut cursor, mut pages) =
        (Client::connect(port).await, Instant::now(), String::new(), 0);
    while began_at.elapsed() < LOAD_TIME {
        let body = client.get(&format!("{route}&limit=1000&cursor={cursor}")).await;
        let end = String::from_utf8_lossy(&body[body.len().saturating_sub(300)..]);
        let Some(next) = end.split("\"next_cursor\":\"").nth(1).and_then(|rest| rest.split('"').next())
        else {
            // The last page may have been short.
            pages -= 1;
            break;
        };
        (cursor, pages) = (next.to_owned(), pages + 1);
    }
    f64::from(pages * 1000) / began_at.elapsed().as_secs_f64()
}

/// Blocks a second from the Portal's `finalized-stream`, with every field of every log, over all clients.
pub async fn portal_rate(port: u16, clients: u64, blocks: u64) -> f64 {
    const BLOCKS_PER_REQUEST: u64 = 250;
    let fields = r#"{"block":{"number":true,"hash":true,"timestamp":true},"log":{"logIndex":true,"transactionIndex":true,"transactionHash":true,"address":true,"data":true,"topics":true}}"#;
    let query = move |first: u64| {
        format!(
            r#"{{"type":"evm","fromBlock":{first},"toBlock":{},"fields":{fields},"logs":[{{}}]}}"#,
            first + BLOCKS_PER_REQUEST - 1
        )
    };
    let route = "/datasets/main/finalized-stream";
    // The requests are small enough to be answered whole, so the clients need not read the answers.
    let lines =
        zstd::decode_all(Client::connect_when_up(port).await.post(route, &query(1)).await).expect("zstd");
    assert_eq!(lines.iter().filter(|byte| **byte == b'\n').count() as u64, BLOCKS_PER_REQUEST);
    let read_all = move |_| async move {
        let mut client = Client::connect(port).await;
        for first in (1..blocks).step_by(BLOCKS_PER_REQUEST as usize) {
            client.post(route, &query(first)).await;
        }
    };
    let began_at = Instant::now();
    tokio::task::JoinSet::from_iter((0..clients).map(read_all)).join_all().await;
    (clients * blocks) as f64 / began_at.elapsed().as_secs_f64()
}
