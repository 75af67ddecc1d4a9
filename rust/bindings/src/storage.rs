//! File helpers: decoding text, writing atomically, and saving and loading pools.

use std::fs::File;
use std::path::{Path, PathBuf};

use moeplace_core::placement::{Pool, Snapshot};
use moeplace_core::storage;
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::arguments::value_error;
use crate::errors::{os_error, unreadable};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(decode_text, module)?)?;
    module.add_function(wrap_pyfunction!(write_atomically, module)?)
}

/// Decodes a file's bytes. Returns the text, the encoding's name, and whether invalid bytes were
/// replaced.
#[pyfunction]
fn decode_text<'py>(
    py: Python<'py>,
    data: &[u8],
) -> PyResult<(Bound<'py, PyString>, &'static str, bool)> {
    let (text, encoding, is_damaged) = encoding_rs::UTF_8.decode(data);
    Ok((PyString::from_bytes(py, text.as_bytes())?, encoding.name(), is_damaged))
}

/// Writes `data` to `path` atomically: the file is replaced only once all of it is on disk.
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
