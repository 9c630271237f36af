//! Carries a request to a backend and its reply back.
//!
//! [`Gateway::handle`] is the one handler of the inference routes, and does not know what serves it.
//! [`Front`] serves it on a port, and [`Bridge`] offers it to an event loop in another thread.

mod api;
mod auth;
mod error;
mod gateway;
mod net;
mod proxy;
mod server;
mod settings;
mod telemetry;
mod upstream;

pub use api::headers::{HeaderRow, header_table};
pub use api::routes::{ProxiedRoute, proxied_routes};
pub use error::{ErrorRow, error_codes};
pub use gateway::{Gateway, Runner};
pub use proxy::reply::ReplyBody;
pub use server::bridge::{Bridge, Delivery, Exchange, Flow};
pub use server::listener::Front;
pub use settings::GatewayConfig;
pub use telemetry::stats::GatewaySnapshot;
pub use upstream::client::BackendConfig;
