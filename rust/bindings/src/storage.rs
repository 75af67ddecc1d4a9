//! Files.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use moeplace_core::placement::{PlacementError, Pool, Snapshot};
use moeplace_core::storage::{self, PoolFileError};
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;

use crate::arguments::value_error;
use crate::placement::refused;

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

fn unreadable(error: PoolFileError, path: &Path) -> PyErr {
    match error {
        PoolFileError::Io(error) => os_error(&error, path),
        PoolFileError::Pool(error @ PlacementError::OutOfMemory(_)) => refused(error),
        _ => value_error(format!("cannot load a pool from {}: {error}", path.display())),
    }
}

/// The error that Python's own `open` would raise, with its number and the file's name.
fn os_error(error: &io::Error, path: &Path) -> PyErr {
    let Some(number) = error.raw_os_error() else {
        return PyOSError::new_err(format!("{}: {error}", path.display()));
    };
    let text = error.to_string().replace(&format!(" (os error {number})"), "");
    PyOSError::new_err((number, text, path.as_os_str().to_owned()))
}
