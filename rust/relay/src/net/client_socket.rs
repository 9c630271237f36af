//! A client's TCP socket, adapted to relaying streams.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;

/// hyper writes an event and its chunk framing as separate parts. Up to this size it is cheaper to copy them
/// together and call `send` than to call `writev`, which goes through the kernel's file layer.
const MAX_JOINED_WRITE_BYTES: usize = 512;

/// Joins small writes, notices that the client has left, and can close with a reset.
pub(crate) struct ClientSocket {
    socket: TcpStream,
    reset_on_close: Arc<AtomicBool>,
}

impl ClientSocket {
    /// If `reset_on_close` is true when the socket is dropped, the client gets a TCP reset.
    pub fn new(socket: TcpStream, reset_on_close: Arc<AtomicBool>) -> Self {
        Self { socket, reset_on_close }
    }
}

impl Drop for ClientSocket {
    fn drop(&mut self) {
        if self.reset_on_close.load(Ordering::Relaxed) {
            _ = SockRef::from(&self.socket).set_linger(Some(Duration::ZERO));
        }
    }
}

impl AsyncRead for ClientSocket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(cx, buffer)
    }
}

impl AsyncWrite for ClientSocket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        if parts.iter().map(|part| part.len()).sum::<usize>() > MAX_JOINED_WRITE_BYTES {
            return Pin::new(&mut self.socket).poll_write_vectored(cx, parts);
        }
        let (mut joined, mut end) = ([0; MAX_JOINED_WRITE_BYTES], 0);
        for part in parts {
            joined[end..][..part.len()].copy_from_slice(part);
            end += part.len();
        }
        self.poll_write(cx, &joined[..end])
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// Fails if the client has closed its end.
    ///
    /// hyper stops reading, and so would miss the close, once any byte has followed the request's body. It
    /// flushes every time that it runs, though. The check reads tokio's readiness flags and makes no system
    /// call.
    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        if self.socket.poll_read_ready(cx).is_ready()
            && let Poll::Ready(ready) = pin!(self.socket.ready(Interest::READABLE)).poll(cx)
            && ready?.is_read_closed()
        {
            return Poll::Ready(Err(ErrorKind::ConnectionAborted.into()));
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
