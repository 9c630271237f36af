//! A client's socket, which fails once the client has left or has stopped reading.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;

use crate::net::reader_timeout::Stall;

/// An event and its framing are cheaper to join than to write in parts, which goes through the file layer.
const SMALL_WRITE: usize = 512;

pub(crate) struct ClientSocket {
    pub socket: TcpStream,
    pub stall: Stall,
    /// Close with a reset. Under HTTP/1.0 a plain close is how a whole reply ends.
    pub reset: Arc<AtomicBool>,
}

impl ClientSocket {
    fn check(&mut self, cx: &mut Context, written: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        if self.stall.is_over(cx, written.is_pending()) {
            Poll::Ready(Err(ErrorKind::TimedOut.into()))
        } else {
            written
        }
    }
}

impl Drop for ClientSocket {
    fn drop(&mut self) {
        if self.reset.load(Ordering::Relaxed) {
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
        let written = Pin::new(&mut self.socket).poll_write(cx, bytes);
        self.check(cx, written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        if parts.iter().map(|part| part.len()).sum::<usize>() <= SMALL_WRITE {
            let (mut joined, mut end) = ([0; SMALL_WRITE], 0);
            for part in parts {
                joined[end..][..part.len()].copy_from_slice(part);
                end += part.len();
            }
            return self.poll_write(cx, &joined[..end]);
        }
        let written = Pin::new(&mut self.socket).poll_write_vectored(cx, parts);
        self.check(cx, written)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// hyper stops looking for a client's leaving once any byte has followed the body. It flushes whenever
    /// it runs, though, so the look is taken here, at no cost in system calls.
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
