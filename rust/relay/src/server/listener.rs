//! Accepts clients' connections, for `kvgate serve`.
//!
//! It is in Rust because an ASGI server costs more for each request and each event than all the rest of the
//! relay together.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_util::task::TaskTracker;

use super::connection::serve_connection;
use super::routing::Router;
use crate::error::ErrorCode;
use crate::gateway::Gateway;

/// Accepting fails while the process is out of descriptors, and trying again at once would starve the
/// streams.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(20);
/// This many connections beyond `--max-connections` each get one quick answer, so that health probes still
/// work. Further ones are closed at once.
const SPARE_CONNECTIONS: usize = 128;

/// A listening port.
pub struct Listener {
    /// Changes once, to close the port. Each connection polls its receiver with every event, where a
    /// `CancellationToken` would take one more lock.
    closing: watch::Sender<()>,
    /// The task that accepts, and one for each connection.
    tasks: TaskTracker,
}

impl Listener {
    /// `control_plane` is the address of the app that serves the routes that are not proxied.
    pub fn start(
        gateway: Arc<Gateway>,
        socket: std::net::TcpListener,
        control_plane: SocketAddr,
    ) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let _in_runtime = gateway.runtime.enter();
        let socket = TcpListener::from_std(socket)?;
        let router = Router { services: gateway.services.clone(), control_plane };
        let (closing, tasks) = (watch::Sender::new(()), TaskTracker::new());
        let accepting = accept(socket, router, tasks.clone(), closing.subscribe());
        // The task keeps a sender, so that only `close` closes the port, and dropping the listener does not.
        let kept_sender = closing.clone();
        tasks.spawn(async move {
            accepting.await;
            drop(kept_sender);
        });
        Ok(Self { closing, tasks })
    }

    /// Stops accepting, and closes each connection once its reply has ended.
    pub fn close(&self) {
        self.closing.send_replace(());
    }

    /// The connections that are open, and one more until the port has closed.
    pub fn open_sockets(&self) -> usize {
        self.tasks.len()
    }
}

async fn accept(listener: TcpListener, router: Router, tasks: TaskTracker, mut closing: watch::Receiver<()>) {
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            _ = closing.changed() => return,
        };
        let Ok((socket, _)) = accepted else {
            tokio::time::sleep(ACCEPT_BACKOFF).await;
            continue;
        };
        // This task is tracked too, so the count is that of the connections with the new one.
        let excess = tasks.len().saturating_sub(router.services.config.load().settings.max_connections);
        if excess > SPARE_CONNECTIONS {
            router.services.stats.refusals.increment(ErrorCode::TooManyConnections);
        } else {
            tasks.spawn(serve_connection(socket, router.clone(), excess > 0, closing.clone()));
        }
    }
}
