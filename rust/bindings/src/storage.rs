//! Files.

use std::fs::File;
use std::path::{Path, PathBuf};

use moeplace_core::placement::{Pool, Snapshot};
use moeplace_core::storage;
use pyo3::prelude::*;

use crate::arguments::value_error;
use crate::errors::{os_error, unreadable};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(write_atomically, module)?)
}

/// Makes `path` hold `data`, once that is whole and on disk.
#[pyfunction]
#[allow(clippy::needless_pass_by_value, reason = "PyO3 extracts paths by value")]
pub fn write_atomically(py: Python<'_>, path: PathBuf, data: &[u8]) -> PyResult<()> {
    py.detach(|| storage::write_atomically(&path, data)).map_err(|error| os_error(&error, &path))
}

pub fn encode_pool(py: Python<'_>, snapshot: Snapshot) -> PyResult<Vec<u8>> {
    py.detach(move || storage::encode_pool(&snapshot)).map_err(value_error)
}

pub fn decode_pool(py: Python<'_>, data: &[u8]) -> PyResult<Pool> {
    py.detach(|| storage::decode_pool(data)).map_err(|error| unreadable(error, Path::new("data")))
}

pub fn load_pool(py: Python<'_>, path: &Path) -> PyResult<Pool> {
    py.detach(|| storage::decode_pool(File::open(path)?)).map_err(|error| unreadable(error, path))
}
