//! Connections that are closed when their client stops reading, so that it pins no memory.

use axum::{extract::connect_info::Connected, serve::IncomingStream};
use std::{
    io::{self, IoSlice},
    net::{IpAddr, SocketAddr},
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpListener, TcpStream},
    time::Sleep,
};

/// A client has this long to take the next [`LEAST_PROGRESS_BYTES`] of an answer.
const PATIENCE: Duration = Duration::from_secs(10);
const LEAST_PROGRESS_BYTES: usize = 256 << 10;

pub(crate) struct Listener(pub TcpListener);

impl axum::serve::Listener for Listener {
    type Io = Connection;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Connection, SocketAddr) {
        let (socket, address) = axum::serve::Listener::accept(&mut self.0).await;
        // Without it an answer is only later, never wrong.
        let _ = socket.set_nodelay(true);
        (Connection { socket, stall: None }, address)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }
}

/// The address of a connection's client.
#[derive(Clone)]
pub(crate) struct Peer(pub IpAddr);

impl Connected<IncomingStream<'_, Listener>> for Peer {
    fn connect_info(stream: IncomingStream<'_, Listener>) -> Self {
        Self(stream.remote_addr().ip().to_canonical())
    }
}

pub(crate) struct Connection {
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
