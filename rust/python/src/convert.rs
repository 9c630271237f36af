//! Converts values and errors between Python and Rust.
//!
//! Structured values cross as dicts and lists, through the serde declarations of the Rust types. The
//! `TypedDict`s in `kvgate._core_types` describe the same shapes to mypy.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyList};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub fn value_error(error: impl ToString) -> PyErr {
    PyValueError::new_err(error.to_string())
}

/// Reads a Rust value from a Python one. A bad value raises `ValueError`, which names the field.
pub fn from_python<T: DeserializeOwned>(object: &Bound<PyAny>) -> PyResult<T> {
    // The object is first copied into a generic tree, because serde then reports "invalid value: integer
    // `-1`, expected u32". Read directly, it would report "out of range integral type conversion attempted".
    let mut source = pythonize::Depythonizer::from_object(object);
    let tree: serde_json::Value = serde_path_to_error::deserialize(&mut source).map_err(value_error)?;
    serde_path_to_error::deserialize(tree).map_err(value_error)
}

/// Builds the Python form of a Rust value. Fields keep the order of their declaration.
pub fn to_python<'py>(py: Python<'py>, value: &impl Serialize) -> PyResult<Bound<'py, PyAny>> {
    replace_non_finite(pythonize::pythonize(py, value)?)
}

/// Replaces NaN and infinities with `None`, which means "not known". Snapshots and reports are served as
/// JSON, which cannot hold such numbers, so a single one would make `/admin/backends` fail.
fn replace_non_finite(object: Bound<PyAny>) -> PyResult<Bound<PyAny>> {
    if let Ok(dict) = object.cast::<PyDict>() {
        for (key, value) in dict {
            dict.set_item(key, replace_non_finite(value)?)?;
        }
    } else if let Ok(list) = object.cast::<PyList>() {
        for (index, item) in list.iter().enumerate() {
            list.set_item(index, replace_non_finite(item)?)?;
        }
    } else if object.cast::<PyFloat>().is_ok_and(|number| !number.value().is_finite()) {
        return Ok(object.py().None().into_bound(object.py()));
    }
    Ok(object)
}
