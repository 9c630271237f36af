//! One backend's connections.
//!
//! A connection is driven by the request that uses it, not by a task of its own. Events that arrived
//! together then leave together, and dropping a request closes its socket at once.

use std::future::poll_fn;
use std::io;
use std::path::PathBuf;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::header::{AUTHORIZATION, HOST};
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderValue, Method, Request, Response, Uri};
use http_body_util::Full;
use hyper::body::{Body, Incoming};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use kvgate_core::BackendSpec;
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use serde::Deserialize;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio::task::coop::unconstrained;
use tokio_rustls::TlsConnector;

use crate::api::headers::{API_KEY, RANK};
use crate::net::tls::{self, Stream};
use crate::telemetry::stats::BackendStats;
use crate::upstream::driver_waker::Bell;

/// The engines close a connection after 5 idle seconds.
const IDLE_LIMIT: Duration = Duration::from_secs(3);
/// A reused connection that fails this soon was closed while idle, before the request was read.
const STALE_WITHIN: Duration = Duration::from_millis(250);
/// Finds a machine that has vanished under a silent request, and keeps NAT tables from forgetting one.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10));

/// One engine, or one data-parallel rank of it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BackendConfig {
    pub url: String,
    /// The name that its certificate and `Host` header have, where that is not the URL's.
    pub server_name: Option<String>,
    pub rank: Option<u32>,
    /// Whether it has `/tokenize` as vLLM and SGLang do.
    pub tokenizes: bool,
    pub api_key: Option<String>,
    /// The PEM file of the roots to trust, for an https:// URL.
    pub roots: Option<PathBuf>,
    pub spec: BackendSpec,
}

pub(crate) enum Failure {
    /// `after_sending` says that the request had first gone out on a connection that then broke.
    Connect {
        error: io::Error,
        after_sending: bool,
    },
    Broken(hyper::Error),
}

pub(crate) struct Upstream {
    pub config: BackendConfig,
    pub name: HeaderValue,
    address: String,
    host: HeaderValue,
    /// A path that stands before every route, where a proxy is in front of the engine.
    prefix: String,
    authorization: Option<HeaderValue>,
    tls: Option<(TlsConnector, ServerName<'static>)>,
    /// The most recently used is last. It never outgrows the peak of requests in flight.
    idle: Mutex<Vec<(Instant, Box<Connection>)>>,
    pub stats: Arc<BackendStats>,
}

impl Upstream {
    pub fn new(config: BackendConfig, stats: Arc<BackendStats>) -> Result<Self, String> {
        let invalid = || format!("`{}` is not an http:// or https:// URL", config.url);
        let uri: Uri = config.url.parse().map_err(|_| invalid())?;
        let authority = uri.authority().ok_or_else(invalid)?;
        let host = config.server_name.as_deref().unwrap_or(authority.host());
        let tls = match (uri.scheme_str(), &config.roots) {
            (Some("http"), _) => None,
            (Some("https"), Some(roots)) => {
                let name = host.trim_matches(['[', ']']).to_owned().try_into().map_err(|_| invalid())?;
                Some((tls::connector(roots)?, name))
            }
            _ => return Err(invalid()),
        };
        let port = authority.port_u16();
        let bearer = config.api_key.as_ref().map(|key| HeaderValue::try_from(format!("Bearer {key}")));
        Ok(Self {
            name: config.spec.name.parse().map_err(|_| invalid())?,
            address: format!("{}:{}", authority.host(), port.unwrap_or(if tls.is_some() { 443 } else { 80 })),
            host: port.map_or(host.into(), |port| format!("{host}:{port}")).parse().map_err(|_| invalid())?,
            prefix: uri.path().trim_end_matches('/').to_owned(),
            authorization: bearer
                .transpose()
                .map_err(|_| format!("the key of {} cannot be a header", config.url))?,
            tls,
            idle: Mutex::default(),
            stats,
            config,
        })
    }

    /// Whether its connections and headers would serve for `other` too.
    pub fn serves(&self, other: &BackendConfig) -> bool {
        let own = &self.config;
        (&own.url, &own.server_name, own.rank, own.tokenizes, &own.api_key, &own.roots)
            == (&other.url, &other.server_name, other.rank, other.tokenizes, &other.api_key, &other.roots)
    }

    /// Sends a request, and returns once the reply's head has come.
    pub async fn send(&self, message: &Message, connect_timeout: f64) -> Result<Response<Download>, Failure> {
        let (reused, started) = (self.take_idle(), Instant::now());
        let after_sending = reused.is_some();
        if let Some(connection) = reused {
            match connection.send(self.request(message)).await {
                Err(_) if started.elapsed() < STALE_WITHIN => {}
                result => return result.map_err(Failure::Broken),
            }
        }
        // Boxed, so that the seldom-used state of connecting does not enlarge every request's future.
        let connecting =
            Box::pin(tokio::time::timeout(Duration::from_secs_f64(connect_timeout), self.connect()));
        let connection = connecting.await.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
        let connection = connection.map_err(|error| Failure::Connect { error, after_sending })?;
        connection.send(self.request(message)).await.map_err(Failure::Broken)
    }

    fn take_idle(&self) -> Option<Box<Connection>> {
        loop {
            let (_, mut connection) =
                self.idle.lock().pop().filter(|(since, _)| since.elapsed() < IDLE_LIMIT)?;
            connection.catch_up();
            if connection.driver.is_some() {
                return Some(connection);
            }
        }
    }

    /// Keeps the connection of a reply that has been read to its end.
    pub fn recycle(&self, download: Download) {
        if download.connection.sender.is_ready() {
            self.idle.lock().push((Instant::now(), download.connection));
        }
    }

    pub fn close_idle(&self) {
        self.idle.lock().retain(|(since, _)| since.elapsed() < IDLE_LIMIT);
    }

    async fn connect(&self) -> io::Result<Box<Connection>> {
        let socket = TcpStream::connect(&self.address).await?;
        socket.set_nodelay(true)?;
        SockRef::from(&socket).set_tcp_keepalive(&KEEPALIVE)?;
        let stream: Box<dyn Stream> = match &self.tls {
            Some((tls, name)) => Box::new(tls.connect(name.clone(), socket).await?),
            None => Box::new(socket),
        };
        let (sender, driver) = http1::handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
        Ok(Box::new(Connection { sender, driver: Some(driver), bell: Bell::new() }))
    }

    fn request(&self, message: &Message) -> Request<Full<Bytes>> {
        let mut request = Request::new(Full::new(message.body.clone()));
        *request.method_mut() = message.method.clone();
        *request.uri_mut() = match self.prefix.as_str() {
            "" => message.path.clone().into(),
            prefix => format!("{prefix}{}", message.path).parse().unwrap_or_default(),
        };
        let headers = request.headers_mut();
        headers.clone_from(&message.headers);
        headers.insert(HOST, self.host.clone());
        if let Some(authorization) = &self.authorization {
            headers.remove(API_KEY);
            headers.insert(AUTHORIZATION, authorization.clone());
        }
        if let Some(rank) = self.config.rank {
            headers.insert(RANK, rank.into());
        }
        request
    }
}

/// A request that can be sent more than once.
#[derive(Clone)]
pub(crate) struct Message {
    pub method: Method,
    pub path: PathAndQuery,
    pub headers: HeaderMap,
    pub body: Bytes,
}

type Driver = http1::Connection<TokioIo<Box<dyn Stream>>, Full<Bytes>>;

struct Connection {
    sender: http1::SendRequest<Full<Bytes>>,
    driver: Option<Driver>,
    bell: Bell,
}

impl Connection {
    /// Does the socket's reading and writing, if there is any to do. If not, `task` is woken when there is.
    /// Its errors come out through the reply.
    fn drive(&mut self, task: &Waker) -> bool {
        let Some(driver) = &mut self.driver else { return false };
        let Some(mut cx) = self.bell.answer(task) else { return false };
        if Pin::new(driver).poll(&mut cx).is_ready() {
            self.driver = None;
        }
        true
    }

    fn catch_up(&mut self) {
        while self.drive(Waker::noop()) {}
    }

    /// Polls something that only driving can advance, and which therefore needs no waker of its own.
    fn poll_for<T>(&mut self, task: &Context, mut poll: impl FnMut(&mut Context) -> Poll<T>) -> Poll<T> {
        loop {
            let polled = poll(&mut Context::from_waker(Waker::noop()));
            if polled.is_ready() || !self.drive(task.waker()) {
                return polled;
            }
        }
    }

    async fn send(mut self: Box<Self>, request: Request<Full<Bytes>>) -> hyper::Result<Response<Download>> {
        // With the task's budget spent, tokio would hold back a reply that has come, and wake no one.
        let mut reply = pin!(unconstrained(self.sender.send_request(request)));
        let reply = poll_fn(|task| self.poll_for(task, |cx| reply.as_mut().poll(cx)));
        Ok(reply.await?.map(|body| Download { body, connection: self }))
    }
}

/// A reply's body, with the connection that it is arriving on.
pub(crate) struct Download {
    body: Incoming,
    connection: Box<Connection>,
}

impl Download {
    pub fn poll_chunk(&mut self, cx: &mut Context) -> Poll<Option<hyper::Result<Bytes>>> {
        loop {
            match ready!(self.connection.poll_for(cx, |cx| Pin::new(&mut self.body).poll_frame(cx))) {
                Some(Ok(frame)) => {
                    if let Some(data) = frame.into_data().ok().filter(|data| !data.is_empty()) {
                        return Poll::Ready(Some(Ok(data)));
                    }
                }
                Some(Err(error)) => return Poll::Ready(Some(Err(error))),
                None => {
                    self.connection.catch_up();
                    return Poll::Ready(None);
                }
            }
        }
    }

    /// The whole body, or `None` if it breaks off or is longer than `limit`.
    pub async fn collect(&mut self, limit: usize) -> Option<Vec<u8>> {
        let mut all = Vec::new();
        while let Some(chunk) = poll_fn(|cx| self.poll_chunk(cx)).await {
            all.extend_from_slice(&chunk.ok().filter(|chunk| all.len() + chunk.len() <= limit)?);
        }
        Some(all)
    }
}
