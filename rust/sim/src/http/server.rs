//! Listens on a port, and serves one simulated replica from a thread of its own.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::thread::JoinHandle;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::{Notify, oneshot};
use tokio::task::{LocalSet, spawn_local};

use super::crash_log::crash_log;
use super::replica::Replica;
use super::routes;
use crate::config::{ConfigError, SimConfig};
use crate::engine::Engine;

/// Accepting fails while the process is out of descriptors, and retrying at once would starve the streams.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(20);

/// Why a replica could not start.
#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error("cannot start the simulated replica: {0}")]
    Io(#[from] io::Error),
    /// The replica's fault strikes at start-up. The text is the engine's log.
    #[error("the simulated replica died at start-up:\n{0}")]
    Died(String),
}

/// A running replica. Dropping it closes the port and cuts every connection, as a crash would.
#[derive(Debug)]
#[must_use = "dropping a server stops it"]
pub struct Server {
    address: SocketAddr,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Server {
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            // A panic on that thread has been printed already, and a drop cannot return an error.
            let _ = thread.join();
        }
    }
}

/// Serves a simulated replica on `listener`, from a thread of its own.
pub fn serve(config: SimConfig, listener: std::net::TcpListener) -> Result<Server, ServeError> {
    config.validate()?;
    if let Some(fault) = config.fault.filter(|fault| fault.strikes_at_start()) {
        return Err(ServeError::Died(crash_log(fault, config.engine)));
    }
    let engines = (0..config.ranks).map(|_| Engine::new(config.clone())).collect::<Result<Vec<_>, _>>()?;
    let address = listener.local_addr()?;
    listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener = {
        let _context = runtime.enter();
        TcpListener::from_std(listener)?
    };
    let (stop, stopped) = oneshot::channel();
    let thread = std::thread::Builder::new().name("kvgate-sim".into()).spawn(move || {
        LocalSet::new().block_on(&runtime, async {
            let shutdown = Rc::new(Notify::new());
            spawn_local(accept(listener, Replica::start(config, engines, &shutdown)));
            let stopper = Rc::clone(&shutdown);
            spawn_local(async move {
                let _ = stopped.await;
                stopper.notify_one();
            });
            shutdown.notified().await;
        });
    })?;
    Ok(Server { address, running: Some((stop, thread)) })
}

async fn accept(listener: TcpListener, replica: Rc<Replica>) {
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_BACKOFF).await;
            continue;
        };
        // This fails only for a socket that is already dead, which serving it will find out.
        let _ = socket.set_nodelay(true);
        let replica = Rc::clone(&replica);
        let service = service_fn(move |request| {
            let replica = Rc::clone(&replica);
            async move { Ok::<_, Infallible>(routes::answer(&replica, request).await) }
        });
        // When the client leaves, hyper drops the handler or the body, and that aborts the generation.
        spawn_local(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
    }
}
