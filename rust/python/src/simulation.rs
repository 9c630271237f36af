//! Simulated replicas and replays.

use std::sync::Mutex;

use kvgate_replay::{ReplayConfig, ReplayError, Report, VirtualGateway, fleet, run_http, run_virtual};
use kvgate_sim::{Server, serve};
use pyo3::prelude::*;

use crate::convert::{from_python, to_python, value_error};
use crate::socket::listen;

#[pyclass(frozen)]
pub struct SimServer {
    server: Mutex<Option<Server>>,
    #[pyo3(get)]
    port: u16,
}

#[pymethods]
impl SimServer {
    #[new]
    fn new(config: &Bound<PyAny>, host: &str, port: u16) -> PyResult<Self> {
        let server = serve(from_python(config)?, listen(host, port)?).map_err(value_error)?;
        Ok(Self { port: server.address().port(), server: Mutex::new(Some(server)) })
    }

    fn close(&self, py: Python) {
        py.detach(|| drop(self.server.lock().map(|mut server| server.take())));
    }
}

#[pyfunction]
pub fn replay_fleet<'py>(config: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    to_python(config.py(), &fleet(&from_python(config)?).map_err(value_error)?)
}

#[pyfunction]
pub fn replay_virtual<'py>(
    py: Python<'py>,
    config: &Bound<PyAny>,
    scheduler: &Bound<PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let (config, scheduler): (ReplayConfig, _) = (from_python(config)?, from_python(scheduler)?);
    replay(py, |stop| run_virtual(&config, &mut VirtualGateway::new(scheduler, config.bypass_every), stop))
}

#[pyfunction]
pub fn replay_http<'py>(
    py: Python<'py>,
    config: &Bound<PyAny>,
    endpoint: &Bound<PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let (config, endpoint) = (from_python(config)?, from_python(endpoint)?);
    replay(py, |stop| run_http(&config, &endpoint, stop))
}

/// Runs a replay without the GIL. It stops early if a Python signal handler raises, as on Ctrl-C.
fn replay(
    py: Python,
    run: impl FnOnce(&mut dyn FnMut() -> bool) -> Result<Report, ReplayError> + Send,
) -> PyResult<Bound<PyAny>> {
    let mut raised = None;
    let report = py.detach(|| {
        run(&mut || {
            raised = Python::attach(|py| py.check_signals()).err();
            raised.is_some()
        })
    });
    raised.map_or_else(|| to_python(py, &report.map_err(value_error)?), Err)
}
