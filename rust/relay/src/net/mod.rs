pub(crate) mod client_socket;
pub(crate) mod reader_timeout;
pub(crate) mod tls;
