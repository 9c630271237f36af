//! The gateway, as the control plane sees it.

use std::sync::{Arc, Mutex};

use kvgate_core::{Route, read_request};
use kvgate_relay::Runner;
use pyo3::prelude::*;

use crate::{from_json, invalid, listen, to_json};

#[pyclass(frozen)]
pub struct Gateway {
    pub inner: Arc<kvgate_relay::Gateway>,
    runner: Mutex<Option<Runner>>,
}

#[pymethods]
impl Gateway {
    #[new]
    fn new(config: &str) -> PyResult<Self> {
        let (inner, runner) = kvgate_relay::Gateway::start(from_json(config)?).map_err(invalid)?;
        Ok(Self { inner, runner: Mutex::new(Some(runner)) })
    }

    fn reconfigure(&self, config: &str) -> PyResult<()> {
        self.inner.reconfigure(from_json(config)?).map_err(invalid)
    }

    fn refuse_new(&self) {
        self.inner.close();
    }

    fn open_requests(&self) -> usize {
        self.inner.open_requests()
    }

    fn silence(&self, name: &str) -> Option<f64> {
        self.inner.silence(name)
    }

    fn configure(&self, backends: &str) -> PyResult<()> {
        self.inner.configure(from_json(backends)?).map_err(invalid)
    }

    fn set_healthy(&self, name: &str, healthy: bool) {
        self.inner.set_healthy(name, healthy);
    }

    fn restarted(&self, name: &str) {
        self.inner.restarted(name);
    }

    fn report(&self, name: &str, load: &str) -> PyResult<()> {
        self.inner.report(name, from_json(load)?);
        Ok(())
    }

    fn calibrate(&self, body: &[u8], chat: bool, tokens: u32) -> PyResult<()> {
        let request =
            read_request(if chat { Route::Chat } else { Route::Completions }, body).map_err(invalid)?;
        self.inner.calibrate(&request, 0, tokens);
        Ok(())
    }

    fn share_as(&self, name: String) {
        self.inner.share_as(name);
    }

    fn outgoing(&self) -> PyResult<(String, String, String, f64)> {
        let out = self.inner.outgoing().ok_or_else(|| invalid("the budgets are not shared"))?;
        Ok((to_json(&out.asks)?, to_json(&out.uses)?, to_json(&out.events)?, out.interval))
    }

    fn incoming(&self, answer: &[u8]) -> PyResult<()> {
        self.inner.incoming(serde_json::from_slice(answer).map_err(invalid)?);
        Ok(())
    }

    fn snapshot(&self) -> PyResult<String> {
        to_json(&self.inner.snapshot())
    }

    fn close(&self, py: Python) {
        py.detach(|| drop(self.runner.lock().map(|mut runner| runner.take())));
    }
}

#[pyclass(frozen)]
pub struct Front {
    inner: kvgate_relay::Front,
    #[pyo3(get)]
    port: u16,
}

#[pymethods]
impl Front {
    #[new]
    fn new(gateway: &Gateway, host: &str, port: u16, app_port: u16) -> PyResult<Self> {
        let listener = listen(host, port)?;
        let port = listener.local_addr()?.port();
        let app = ([127, 0, 0, 1], app_port).into();
        Ok(Self { inner: kvgate_relay::Front::start(gateway.inner.clone(), listener, app)?, port })
    }

    fn close(&self) {
        self.inner.close();
    }

    fn open(&self) -> usize {
        self.inner.open()
    }
}
