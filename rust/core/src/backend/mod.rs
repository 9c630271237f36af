pub(crate) mod feedback;
pub(crate) mod health;
pub(crate) mod state;
