//! Offers the handler to an event loop in another thread, such as an ASGI server's.
//!
//! The relay's thread never calls into that loop. It fills each exchange's outbox, lists the exchanges
//! that have news, and makes one descriptor readable; the loop then empties them in a batch.

use std::convert::Infallible;
use std::future::poll_fn;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use http::{HeaderMap, Request};
use hyper::body::{Body, Frame};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use crate::gateway::Gateway;
use crate::net::reader_timeout::Stall;
use crate::proxy::reply::ReplyBody;

/// Past this, a reply is no longer read from its backend until its client has caught up.
const OUTBOX_LIMIT: usize = 64 * 1024;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Flow {
    #[default]
    More,
    Done,
    /// Close the connection without finishing the reply.
    Cut,
}

/// What an exchange has gathered since it was last asked.
#[derive(Default)]
pub struct Delivery {
    pub head: Option<(u16, HeaderMap)>,
    pub body: Vec<u8>,
    pub flow: Flow,
}

#[derive(Default)]
struct Outbox {
    delivery: Delivery,
    /// The loop has been told of this delivery.
    announced: bool,
    waiting_for_room: Option<Waker>,
}

struct Signal {
    ready: Mutex<Vec<u64>>,
    writer: UnixStream,
}

pub struct Bridge {
    gateway: Arc<Gateway>,
    signal: Arc<Signal>,
    reader: UnixStream,
}

impl Bridge {
    pub fn new(gateway: Arc<Gateway>) -> io::Result<Self> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        writer.set_nonblocking(true)?;
        Ok(Self { gateway, signal: Arc::new(Signal { ready: Mutex::default(), writer }), reader })
    }

    /// Readable when `ready` has something.
    pub fn descriptor(&self) -> RawFd {
        self.reader.as_raw_fd()
    }

    /// The ids of the exchanges that have something new to `take`.
    pub fn ready(&self) -> Vec<u64> {
        // Emptied before the list is, so that a signal for a later entry is never swallowed.
        _ = (&self.reader).read(&mut [0; 64]);
        std::mem::take(&mut *self.signal.ready.lock())
    }

    /// Starts on a request's head. Its body follows through [`Exchange::push`].
    pub fn start(&self, id: u64, head: Request<()>) -> Exchange {
        let (upload, chunks) = mpsc::unbounded_channel();
        let outbox = Arc::<Mutex<Outbox>>::default();
        let sender = Sender { id, outbox: outbox.clone(), signal: self.signal.clone() };
        let handling = self.gateway.clone().handle(head.map(|()| Upload(chunks)));
        let mut stall = Stall::new(self.gateway.rules().config.client_timeout);
        let task = self.gateway.runtime.spawn(async move {
            let (head, mut body) = handling.await.into_parts();
            sender.outbox.lock().delivery.head = Some((head.status.as_u16(), head.headers));
            poll_fn(|cx| sender.fill(cx, &mut body, &mut stall)).await;
        });
        Exchange { upload, outbox, task: task.abort_handle() }
    }
}

/// The channel stays short: the handler empties it as it fills, and closes it at the body's limit.
struct Upload(mpsc::UnboundedReceiver<Option<Bytes>>);

impl Body for Upload {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        match self.0.poll_recv(cx) {
            Poll::Ready(Some(chunk)) => Poll::Ready(chunk.map(|chunk| Ok(Frame::data(chunk)))),
            // Without its sender the task is about to be aborted, and half a body must not pass for a whole.
            Poll::Ready(None) | Poll::Pending => Poll::Pending,
        }
    }
}

struct Sender {
    id: u64,
    outbox: Arc<Mutex<Outbox>>,
    signal: Arc<Signal>,
}

impl Sender {
    fn fill(&self, cx: &mut Context, body: &mut ReplyBody, stall: &mut Stall) -> Poll<()> {
        let mut outbox = self.outbox.lock();
        while outbox.delivery.flow == Flow::More {
            let is_full = outbox.delivery.body.len() >= OUTBOX_LIMIT;
            if stall.is_over(cx, is_full) {
                outbox.delivery.flow = Flow::Cut;
                break;
            }
            if is_full {
                outbox.waiting_for_room = Some(cx.waker().clone());
                break;
            }
            match Pin::new(&mut *body).poll_frame(cx) {
                Poll::Pending => break,
                Poll::Ready(None) => outbox.delivery.flow = Flow::Done,
                Poll::Ready(Some(Err(_))) => outbox.delivery.flow = Flow::Cut,
                Poll::Ready(Some(Ok(frame))) => {
                    outbox.delivery.body.extend_from_slice(&frame.into_data().unwrap_or_default())
                }
            }
        }
        let flow = outbox.delivery.flow;
        self.announce(outbox);
        if flow == Flow::More { Poll::Pending } else { Poll::Ready(()) }
    }

    fn announce(&self, mut outbox: parking_lot::MutexGuard<Outbox>) {
        let Delivery { head, body, flow } = &outbox.delivery;
        if outbox.announced || (head.is_none() && body.is_empty() && *flow == Flow::More) {
            return;
        }
        outbox.announced = true;
        drop(outbox);
        let mut ready = self.signal.ready.lock();
        ready.push(self.id);
        if ready.len() == 1 {
            drop(ready);
            // A full socket is readable already.
            _ = (&self.signal.writer).write(&[0]);
        }
    }
}

impl Drop for Sender {
    /// A task that is aborted, or that panics, must still wake whoever waits for it.
    fn drop(&mut self) {
        let mut outbox = self.outbox.lock();
        if outbox.delivery.flow == Flow::More {
            outbox.delivery.flow = Flow::Cut;
            self.announce(outbox);
        }
    }
}

/// One request and its reply.
pub struct Exchange {
    upload: mpsc::UnboundedSender<Option<Bytes>>,
    outbox: Arc<Mutex<Outbox>>,
    task: AbortHandle,
}

impl Exchange {
    /// Adds to the request's body. Once the handler has refused the request, the bytes are dropped.
    pub fn push(&self, chunk: Bytes, more: bool) {
        _ = self.upload.send(Some(chunk));
        if !more {
            _ = self.upload.send(None);
        }
    }

    pub fn take(&self) -> Delivery {
        let mut outbox = self.outbox.lock();
        outbox.announced = false;
        outbox.waiting_for_room.take().inspect(|waker| waker.wake_by_ref());
        let flow = outbox.delivery.flow;
        std::mem::replace(&mut outbox.delivery, Delivery { flow, ..Delivery::default() })
    }

    /// Withdraws the request, if it has not ended. The last delivery is then a cut.
    pub fn close(&self) {
        self.task.abort();
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.close();
    }
}
