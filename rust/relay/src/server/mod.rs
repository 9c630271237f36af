//! The two ways in which requests reach the relay: a listening port, and a bridge from an ASGI server.

mod bridge;
mod connection;
mod listener;
mod routing;

pub use bridge::{Bridge, BridgedCall, Delivery, Flow};
pub use listener::Listener;
