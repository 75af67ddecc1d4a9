//! File helpers: decoding text, writing outputs, and saving and loading pools.

use std::fs::File;
use std::path::{Path, PathBuf};

use moeplace_core::placement::{Pool, Snapshot};
use moeplace_core::storage::{self, Output, OutputKind};
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::arguments::{choice, value_error};
use crate::errors::{os_error, unreadable};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(decode_text, module)?)?;
    module.add_function(wrap_pyfunction!(check_output, module)?)?;
    module.add_function(wrap_pyfunction!(create_private_folder, module)?)?;
    module.add_function(wrap_pyfunction!(write_output, module)?)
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

/// Raises `OSError` if `path` holds anything but a file of this `kind`, or an empty one. A pipe or a
/// device is accepted only for a file that is not `repeated`ly written.
#[pyfunction]
#[pyo3(signature = (kind, path, *, repeated=false))]
#[allow(clippy::needless_pass_by_value, reason = "PyO3 extracts paths by value")]
fn check_output(kind: &Bound<'_, PyAny>, path: PathBuf, repeated: bool) -> PyResult<()> {
    let (py, kind) = (kind.py(), choice("kind", kind)?);
    let check = if repeated { Output::repeated } else { Output::once };
    py.detach(|| check(kind, &path)).map(drop).map_err(|error| os_error(&error, &path))
}

/// Writes `data` to `path` atomically, unless `check_output` refuses that. A state, a pool or a
/// trace can be read by its owner only.
#[pyfunction]
#[allow(clippy::needless_pass_by_value, reason = "PyO3 extracts paths by value")]
fn write_output(kind: &Bound<'_, PyAny>, path: PathBuf, data: &[u8]) -> PyResult<()> {
    write(kind.py(), choice("kind", kind)?, &path, data)
}

/// Creates a folder and any of its parents that are missing, each for its owner only.
#[pyfunction]
#[allow(clippy::needless_pass_by_value, reason = "PyO3 extracts paths by value")]
fn create_private_folder(path: PathBuf) -> PyResult<()> {
    storage::create_private_folder(&path).map_err(|error| os_error(&error, &path))
}

pub fn write(py: Python<'_>, kind: OutputKind, path: &Path, data: &[u8]) -> PyResult<()> {
    py.detach(|| Output::once(kind, path)?.write(data)).map_err(|error| os_error(&error, path))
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
