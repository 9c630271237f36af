//! Carries a request to a backend and its reply back.
//!
//! [`Gateway::handle`] is the one handler of the inference routes, and does not know what serves it.
//! [`Front`] serves it on a port, and [`Bridge`] offers it to an event loop in another thread.

mod access;
mod attempt;
mod bell;
mod bridge;
mod count;
mod edit;
mod endpoint;
mod error;
mod front;
mod gateway;
mod handler;
mod headers;
mod histogram;
mod infer;
mod overflow;
mod record;
mod reply;
mod retries;
mod rules;
mod socket;
mod stall;
mod stats;
mod tls;
mod upload;
mod upstream;
mod watch;
mod watchdog;

pub use bridge::{Bridge, Delivery, Exchange, Flow};
pub use endpoint::{ProxiedRoute, proxied_routes};
pub use error::{ErrorRow, error_codes};
pub use front::Front;
pub use gateway::{Gateway, Runner};
pub use headers::{HeaderRow, header_table};
pub use reply::ReplyBody;
pub use rules::GatewayConfig;
pub use stats::GatewaySnapshot;
pub use upstream::BackendConfig;
