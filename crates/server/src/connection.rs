//! Connections: only so many, and closed when their client stops writing or reading, so that it pins no memory.

use axum::Router;
use hyper::{
    Request,
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use std::{
    io::{self, IoSlice, Write},
    net::IpAddr,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::Sleep,
};

const MOST_CONNECTIONS: u64 = 16_384;
/// File handles that clients may not take, so that ingest always has its own.
const RESERVED_HANDLES: u64 = 512;
/// How long a request's head may take, and how long a connection may be idle.
const HEAD_TIME_LIMIT: Duration = Duration::from_secs(15);
const MOST_HEAD_BYTES: usize = 64 << 10;
const BUSY: &[u8] =
    b"HTTP/1.1 503 Service Unavailable\r\nretry-after: 1\r\nconnection: close\r\ncontent-length: 0\r\n\r\n";
/// A client has this long to take the next [`LEAST_PROGRESS_BYTES`] of an answer.
const PATIENCE: Duration = Duration::from_secs(10);
const LEAST_PROGRESS_BYTES: usize = 256 << 10;

/// The address of a request's client.
#[derive(Clone)]
pub(crate) struct Peer(pub IpAddr);

/// Serves `routes` until the future is dropped.
pub(crate) async fn serve(mut listener: TcpListener, routes: Router) {
    let handles = rlimit::increase_nofile_limit(MOST_CONNECTIONS + RESERVED_HANDLES).unwrap_or(1024);
    let most_connections =
        handles.saturating_sub(RESERVED_HANDLES).max(handles / 4).min(MOST_CONNECTIONS) as usize;
    let (mut http, mut connections) = (http1::Builder::new(), JoinSet::new());
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIME_LIMIT).max_buf_size(MOST_HEAD_BYTES);
    loop {
        let (socket, address) = axum::serve::Listener::accept(&mut listener).await;
        while connections.try_join_next().is_some() {}
        if connections.len() >= most_connections {
            // If this does not get through, the closing says as much.
            let _ = socket.into_std().and_then(|mut socket| socket.write_all(BUSY));
            continue;
        }
        // Without it an answer is only later, never wrong.
        let _ = socket.set_nodelay(true);
        let routes = TowerToHyperService::new(routes.clone());
        let service = service_fn(move |mut request: Request<_>| {
            request.extensions_mut().insert(Peer(address.ip().to_canonical()));
            routes.call(request)
        });
        connections.spawn(http.serve_connection(TokioIo::new(Connection { socket, stall: None }), service));
    }
}

struct Connection {
    socket: TcpStream,
    /// While writes are held up: when to give up, and how much has been written since.
    stall: Option<(Pin<Box<Sleep>>, usize)>,
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let Poll::Ready(written) = Pin::new(&mut self.socket).poll_write_vectored(context, slices)? else {
            let (deadline, _) = self.stall.get_or_insert_with(|| (Box::pin(tokio::time::sleep(PATIENCE)), 0));
            ready!(deadline.as_mut().poll(context));
            return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
        };
        self.stall.take_if(|(_, progress_bytes)| {
            *progress_bytes += written;
            *progress_bytes >= LEAST_PROGRESS_BYTES
        });
        Poll::Ready(Ok(written))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        // The server flushes only once it has written all that it has.
        self.stall = None;
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
