//! The extension module `kvgate._core`.
//!
//! It only converts arguments, calls the other crates and translates their errors. The functions and classes
//! are documented in `router/kvgate/_core.pyi`.

mod bridge;
mod convert;
mod gateway;
mod simulation;
mod socket;

#[pyo3::pymodule]
mod _core {
    #[pymodule_export]
    use crate::bridge::{Bridge, Call};
    #[pymodule_export]
    use crate::gateway::{Gateway, Listener};
    #[pymodule_export]
    use crate::simulation::{SimServer, replay_fleet, replay_http, replay_virtual, sim_defaults};
}
