//! Opens the ports that the gateway and the simulated replicas listen on.

use std::io;
use std::net::TcpListener;
use std::os::fd::OwnedFd;

/// Listens with the largest backlog that the system allows. The standard library's backlog of 128 would drop
/// connections in a burst.
pub fn listen(host: &str, port: u16) -> io::Result<TcpListener> {
    let socket = socket2::Socket::from(OwnedFd::from(TcpListener::bind((host, port))?));
    socket.listen(i32::MAX)?;
    Ok(socket.into())
}
