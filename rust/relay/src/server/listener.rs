//! Accepts clients' connections. The inference routes go to the handler, and all others to the app.
//!
//! An ASGI server costs more for each request and each event than everything else here together.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use http::header::CONNECTION;
use http::{HeaderValue, Request, Response};
use http_body_util::Either;
use hyper::body::{Body, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use crate::error::{Error, ErrorCode};
use crate::gateway::Gateway;
use crate::net::client_socket::ClientSocket;
use crate::net::reader_timeout::Stall;
use crate::net::tls::Stream;
use crate::proxy::reply::ReplyBody;

/// Accepting fails while the process is out of descriptors, and retrying at once would starve the streams.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(20);
/// Bounds a request's head, and what a connection buffers in each direction. A large body grows hyper's read
/// buffer from 8 KiB to 24 and then, if allowed, to 56, which the connection keeps for as long as it is open.
const BUFFER_LIMIT: usize = 24 * 1024;
/// Closing a socket with an upload still arriving resets it, and the client may never see why it was refused.
const LINGER: Duration = Duration::from_secs(2);

/// Connections past the limit get one quick answer, so that probes still work. This many can at once.
const SPARE_CONNECTIONS: usize = 128;

/// Marks a request whose connection is past the limit.
#[derive(Clone)]
pub(crate) struct OverLimit;

/// A listening port.
pub struct Front {
    closing: watch::Sender<bool>,
}

impl Front {
    /// `app` is where the routes that are not the handler's are served.
    pub fn start(
        gateway: Arc<Gateway>,
        listener: std::net::TcpListener,
        app: SocketAddr,
    ) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let runtime = gateway.runtime.clone();
        let _context = runtime.enter();
        let listener = TcpListener::from_std(listener)?;
        let (closing, closed) = watch::channel(false);
        runtime.spawn(accept(listener, gateway, app, closing.clone(), closed));
        Ok(Self { closing })
    }

    /// Stops accepting, and closes each connection once its reply has ended.
    pub fn close(&self) {
        self.closing.send_replace(true);
    }

    /// The connections that are open, and one more until the port has closed.
    pub fn open(&self) -> usize {
        self.closing.receiver_count()
    }
}

async fn accept(
    listener: TcpListener,
    gateway: Arc<Gateway>,
    app: SocketAddr,
    connections: watch::Sender<bool>,
    mut closed: watch::Receiver<bool>,
) {
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            _ = closed.changed() => return,
        };
        let Ok((socket, _)) = accepted else {
            tokio::time::sleep(ACCEPT_BACKOFF).await;
            continue;
        };
        let excess = connections.receiver_count().saturating_sub(gateway.rules().config.max_connections);
        if excess > SPARE_CONNECTIONS {
            gateway.stats.count_refusal(ErrorCode::TooManyConnections);
        } else {
            tokio::spawn(converse(socket, gateway.clone(), app, excess > 0, closed.clone()));
        }
    }
}

async fn converse(
    socket: TcpStream,
    gateway: Arc<Gateway>,
    app: SocketAddr,
    over_limit: bool,
    mut closed: watch::Receiver<bool>,
) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let rules = gateway.rules();
    let patience = if over_limit { LINGER } else { Duration::from_secs_f64(rules.config.client_timeout) };
    let reset = Arc::new(AtomicBool::new(false));
    let socket =
        ClientSocket { socket, stall: Stall::new(rules.config.client_timeout), reset: reset.clone() };
    let mut socket: Box<dyn Stream> = match rules.tls.clone() {
        Some(tls) => Box::new(Box::pin(tokio::time::timeout(patience, tls.accept(socket))).await??),
        None => Box::new(socket),
    };
    drop(rules);
    {
        let service = service_fn(|mut request: Request<Incoming>| {
            if over_limit {
                request.extensions_mut().insert(OverLimit);
            }
            reset.store(request.version() == http::Version::HTTP_10, Ordering::Relaxed);
            answer(gateway.clone(), app, request)
        });
        let mut server = http1::Builder::new();
        server
            .max_buf_size(BUFFER_LIMIT)
            .keep_alive(!over_limit)
            .timer(TokioTimer::new())
            .header_read_timeout(patience);
        // When the client leaves, hyper drops the handler or the reply, and that withdraws the request.
        let mut connection = pin!(server.serve_connection(TokioIo::new(&mut socket), service));
        let ended = tokio::select! {
            biased;
            ended = &mut connection => ended,
            _ = closed.changed() => {
                connection.as_mut().graceful_shutdown();
                return connection.await.map(|()| reset.store(false, Ordering::Relaxed)).map_err(io::Error::other);
            }
        };
        if reset.fetch_and(ended.is_err(), Ordering::Relaxed) && ended.is_err() {
            return Ok(());
        }
    }
    let linger = async {
        socket.shutdown().await?;
        tokio::io::copy(&mut socket, &mut tokio::io::sink()).await
    };
    tokio::select! {
        _ = tokio::time::timeout(LINGER, linger) => {}
        _ = closed.changed() => {}
    }
    Ok(())
}

async fn answer(
    gateway: Arc<Gateway>,
    app: SocketAddr,
    request: Request<Incoming>,
) -> Result<Response<Either<ReplyBody, Incoming>>, std::convert::Infallible> {
    let mut is_unread = !request.body().is_end_stream();
    let mut reply = if gateway.handles(request.method(), request.uri().path()) {
        let reply = gateway.handle(request).await;
        is_unread &= reply.body().record.as_ref().is_some_and(|record| !record.has_body);
        reply.map(Either::Left)
    } else {
        match Box::pin(ask_app(app, request)).await {
            Ok(reply) => reply.map(Either::Right),
            Err(cause) => Error::control_plane_failed(&cause.to_string())
                .into_response()
                .map(ReplyBody::whole)
                .map(Either::Left),
        }
    };
    // hyper will close a connection on which a body is left over, so the client must not count on it.
    if is_unread {
        reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    Ok(reply)
}

async fn ask_app(app: SocketAddr, request: Request<Incoming>) -> io::Result<Response<Incoming>> {
    let socket = TcpStream::connect(app).await?;
    socket.set_nodelay(true)?;
    let handshake = hyper::client::conn::http1::handshake(TokioIo::new(socket));
    let (mut sender, connection) = handshake.await.map_err(io::Error::other)?;
    tokio::spawn(connection);
    sender.send_request(request).await.map_err(io::Error::other)
}
