//! Gives up on a client that has stopped reading its reply.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::Sleep;

/// Times how long output has been blocked without a break. It holds no timer while output flows.
pub(crate) struct ReaderTimeout {
    limit: Duration,
    timer: Option<Pin<Box<Sleep>>>,
}

impl ReaderTimeout {
    pub fn new(limit: Duration) -> Self {
        Self { limit, timer: None }
    }

    /// Whether output has now been blocked for the whole limit. If it is blocked and has not, the task is
    /// woken at the limit.
    pub fn has_expired(&mut self, cx: &mut Context, is_blocked: bool) -> bool {
        if !is_blocked {
            self.timer = None;
            return false;
        }
        let timer = self.timer.get_or_insert_with(|| Box::pin(tokio::time::sleep(self.limit)));
        timer.as_mut().poll(cx).is_ready()
    }
}

/// A stream whose writes fail with `TimedOut` once they have been blocked for too long.
pub(crate) struct WithReaderTimeout<S> {
    stream: S,
    timeout: ReaderTimeout,
}

impl<S> WithReaderTimeout<S> {
    pub fn new(stream: S, limit: Duration) -> Self {
        Self { stream, timeout: ReaderTimeout::new(limit) }
    }

    fn check(&mut self, cx: &mut Context, written: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        if self.timeout.has_expired(cx, written.is_pending()) {
            Poll::Ready(Err(ErrorKind::TimedOut.into()))
        } else {
            written
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for WithReaderTimeout<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for WithReaderTimeout<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write(cx, bytes);
        self.check(cx, written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(cx, parts);
        self.check(cx, written)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};
    use tokio::time::{Instant, sleep};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_write_fails_only_once_the_client_has_read_nothing_for_the_whole_limit() {
        let (server, mut client) = duplex(8);
        let mut server = WithReaderTimeout::new(server, Duration::from_secs(90));
        let started = Instant::now();
        let read_three_times = async {
            for _ in 0..3 {
                sleep(Duration::from_secs(80)).await;
                client.read_exact(&mut [0; 8]).await.unwrap();
            }
            sleep(Duration::from_secs(3600)).await;
        };
        let written = tokio::select! {
            written = server.write_all(&[0; 100]) => written,
            () = read_three_times => panic!("the write never timed out"),
        };
        assert_eq!(written.unwrap_err().kind(), ErrorKind::TimedOut);
        assert_eq!(started.elapsed().as_secs(), 3 * 80 + 90);
    }
}
