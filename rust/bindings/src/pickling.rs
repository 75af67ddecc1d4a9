//! Pickling for the immutable statistics classes, so that worker processes can return them.

use pyo3::PyTypeInfo;
use pyo3::prelude::*;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::arguments::value_error;

/// What `__reduce__` returns.
pub type Reduced<'py> = (Bound<'py, PyAny>, (String,));

/// Builds a `__reduce__` result that calls the static method `T._restore` with `value` as JSON.
pub fn reduced<'py, T: PyTypeInfo>(
    py: Python<'py>,
    value: &impl Serialize,
) -> PyResult<Reduced<'py>> {
    let json = serde_json::to_string(value).map_err(value_error)?;
    Ok((py.get_type::<T>().getattr("_restore")?, (json,)))
}

pub fn restored<T: DeserializeOwned>(json: &str) -> PyResult<T> {
    serde_json::from_str(json).map_err(value_error)
}
