pub(crate) mod edit;
pub(crate) mod headers;
pub(crate) mod routes;
pub(crate) mod watcher;
