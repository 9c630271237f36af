//! Opens connections to backends.

use std::io;
use std::pin::Pin;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

/// Detects a machine that has vanished during a long, silent request, and keeps the connection in NAT tables.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10));

/// A connection, with TLS or without.
pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub(crate) type Connecting = Pin<Box<dyn Future<Output = io::Result<Box<dyn Stream>>> + Send>>;

/// The source of new connections. Tests supply in-memory ones, because tokio's paused clock jumps to the
/// next timer without waiting for a real socket.
pub(crate) trait Connector: Send + Sync {
    /// `address` is `host:port`.
    fn connect(&self, address: String) -> Connecting;
}

pub(crate) struct TcpConnector;

impl Connector for TcpConnector {
    fn connect(&self, address: String) -> Connecting {
        Box::pin(async move {
            let socket = TcpStream::connect(address).await?;
            socket.set_nodelay(true)?;
            SockRef::from(&socket).set_tcp_keepalive(&KEEPALIVE)?;
            Ok(Box::new(socket) as Box<dyn Stream>)
        })
    }
}
