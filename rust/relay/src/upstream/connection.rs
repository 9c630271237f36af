//! One HTTP/1.1 connection to a backend.
//!
//! hyper splits a connection into a sender and a future that does the socket's I/O, here called its driver.
//! The driver usually gets a task of its own. Here the call that uses the connection polls it, so events
//! that arrived together leave together, and dropping the call closes the socket at once.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use hyper::body::{Body, Incoming};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::task::coop::unconstrained;

use super::driver_waker::DriverWaker;
use crate::net::Stream;
use crate::offload::Buffer;

type Driver = http1::Connection<TokioIo<Box<dyn Stream>>, Full<Bytes>>;

pub(super) struct Connection {
    sender: http1::SendRequest<Full<Bytes>>,
    /// `None` once the connection has closed.
    driver: Option<Driver>,
    driver_waker: DriverWaker,
}

impl Connection {
    pub async fn handshake(stream: Box<dyn Stream>) -> hyper::Result<Box<Self>> {
        let (sender, driver) = http1::handshake(TokioIo::new(stream)).await?;
        Ok(Box::new(Self { sender, driver: Some(driver), driver_waker: DriverWaker::new() }))
    }

    /// Sends a request, and returns once the reply's head has come.
    pub async fn send(
        mut self: Box<Self>,
        request: Request<Full<Bytes>>,
    ) -> hyper::Result<Response<Download>> {
        // Once a task has spent tokio's cooperative budget, its channels return `Pending` even when they have
        // a value, and wake the waker that polled them. Here that is a no-op waker, so the call would hang.
        let mut reply = pin!(unconstrained(self.sender.send_request(request)));
        let reply = poll_fn(|task| self.drive_until_ready(task, |cx| reply.as_mut().poll(cx)));
        Ok(reply.await?.map(|body| Download { body, connection: self }))
    }

    /// Whether the backend has left it open, as far as tokio has noticed.
    pub fn is_open(&mut self) -> bool {
        self.drive_until_idle();
        self.driver.is_some()
    }

    /// Does the socket's I/O and returns true, if there is any to do. If not, `task` is woken when there is.
    /// An error of the driver's comes out through the reply.
    fn drive(&mut self, task: &Waker) -> bool {
        let Some(driver) = &mut self.driver else { return false };
        let Some(mut cx) = self.driver_waker.take_wakeup(task) else { return false };
        if Pin::new(driver).poll(&mut cx).is_ready() {
            self.driver = None;
        }
        true
    }

    fn drive_until_idle(&mut self) {
        while self.drive(Waker::noop()) {}
    }

    /// Polls the reply's head or body. Only the driver can advance those, so they need no waker of their own.
    fn drive_until_ready<T>(
        &mut self,
        task: &Context,
        mut poll: impl FnMut(&mut Context) -> Poll<T>,
    ) -> Poll<T> {
        loop {
            let polled = poll(&mut Context::from_waker(Waker::noop()));
            if polled.is_ready() || !self.drive(task.waker()) {
                return polled;
            }
        }
    }
}

/// A reply's body, with the connection that it is arriving on.
pub(crate) struct Download {
    body: Incoming,
    connection: Box<Connection>,
}

impl Download {
    /// The next chunk, which is never empty, or `None` at the body's end.
    pub fn poll_chunk(&mut self, cx: &mut Context) -> Poll<Option<hyper::Result<Bytes>>> {
        loop {
            match ready!(self.connection.drive_until_ready(cx, |cx| Pin::new(&mut self.body).poll_frame(cx)))
            {
                Some(Ok(frame)) => {
                    if let Some(data) = frame.into_data().ok().filter(|data| !data.is_empty()) {
                        return Poll::Ready(Some(Ok(data)));
                    }
                }
                Some(Err(error)) => return Poll::Ready(Some(Err(error))),
                None => {
                    // The connection is ready for another request only once its driver has seen the end too.
                    self.connection.drive_until_idle();
                    return Poll::Ready(None);
                }
            }
        }
    }

    /// The whole body, or `None` if it breaks off or is longer than `max_bytes`.
    pub async fn collect(&mut self, max_bytes: usize) -> Option<Buffer> {
        let mut body = Buffer::default();
        while let Some(chunk) = poll_fn(|cx| self.poll_chunk(cx)).await {
            let chunk = chunk.ok()?;
            let arrived_bytes = body.0.len() + chunk.len();
            if arrived_bytes > max_bytes {
                return None;
            }
            if arrived_bytes > body.0.capacity() {
                body.grow_to(arrived_bytes.next_power_of_two()).await;
            }
            body.0.extend_from_slice(&chunk);
        }
        Some(body)
    }

    /// The connection, if it can take another request.
    pub(super) fn into_reusable_connection(self) -> Option<Box<Connection>> {
        self.connection.sender.is_ready().then_some(self.connection)
    }
}
