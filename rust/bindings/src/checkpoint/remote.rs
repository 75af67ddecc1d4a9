//! The functions with which `moeplace.hub` chooses a remote model's files, and builds its profile
//! from their headers.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;

use moeplace_core::checkpoint::{self as core, FileStart, RemoteModel};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use super::hub;
use super::profile::{ModelProfile, warn_of_tensors};
use crate::errors::bad_file;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("SMALL_FILES", RemoteModel::small_files())?;
    module.add_function(wrap_pyfunction!(hub::set_hub, module)?)?;
    module.add_function(wrap_pyfunction!(choose_files, module)?)?;
    module.add_function(wrap_pyfunction!(configured_weights, module)?)?;
    module.add_function(wrap_pyfunction!(mlx_files, module)?)?;
    module.add_function(wrap_pyfunction!(shards_with, module)?)?;
    module.add_function(wrap_pyfunction!(indexed_shards, module)?)?;
    module.add_function(wrap_pyfunction!(header_is_incomplete, module)?)?;
    module.add_function(wrap_pyfunction!(profile_from_headers, module)?)
}

/// Chooses among a `model`'s file `names`: its index, or if it has none, all its shards. A `tag`
/// such as `Q4_K_M` selects among GGUF files.
#[pyfunction]
fn choose_files(model: &str, names: BTreeSet<String>, tag: Option<&str>) -> PyResult<Vec<String>> {
    core::choose_files(model.as_ref(), names, tag).map_err(bad_file)
}

/// The file or index among `names` that a `model`'s `config` names as its weights, if it does.
#[pyfunction]
#[allow(clippy::needless_pass_by_value, reason = "PyO3 extracts sets by value")]
fn configured_weights(
    model: PathBuf,
    config: Vec<u8>,
    names: BTreeSet<String>,
) -> PyResult<Option<String>> {
    RemoteModel::with_config(model, config).configured_weights(&names).map_err(bad_file)
}

/// The files that mlx-lm loads, among a `model`'s file `names`. Raises if there are none.
#[pyfunction]
fn mlx_files(model: &str, names: BTreeSet<String>) -> PyResult<Vec<String>> {
    core::mlx_files(model.as_ref(), names).map_err(bad_file)
}

/// The shards of the model that has the file `name`, as far as that name tells.
#[pyfunction]
fn shards_with(name: &str) -> Vec<String> {
    core::shards_with(name, &BTreeSet::new())
}

/// The shards of a `model` that has this `index`, and files with these `names`. No other files
/// stand in for an index that `is_configured` as the weights.
#[pyfunction]
#[allow(clippy::needless_pass_by_value, reason = "PyO3 extracts sets by value")]
fn indexed_shards(
    model: PathBuf,
    index: Vec<u8>,
    names: BTreeSet<String>,
    is_configured: bool,
) -> PyResult<Vec<String>> {
    RemoteModel::with_index(model, index).shards(&names, is_configured).map_err(bad_file)
}

/// Whether more than the first bytes, `start`, of a file of `size` bytes are needed to parse its
/// header.
#[pyfunction]
fn header_is_incomplete(size: u64, start: &[u8]) -> bool {
    FileStart { name: "".as_ref(), len: size, bytes: start }.is_too_short()
}

/// Builds a profile from a model's configuration and index `files` and, for each of its `shards`,
/// the path, the size and the first bytes. If it is `for_mlx`, shards may repeat a tensor, and
/// warnings are left to the opening of the files.
#[pyfunction]
#[allow(clippy::needless_pass_by_value, reason = "PyO3 extracts lists by value")]
fn profile_from_headers(
    py: Python<'_>,
    name: String,
    files: HashMap<String, Vec<u8>>,
    shards: Vec<(PathBuf, u64, PyBackedBytes)>,
    for_mlx: bool,
) -> PyResult<ModelProfile> {
    let starts: Vec<_> =
        shards.iter().map(|(name, len, bytes)| FileStart { name, len: *len, bytes }).collect();
    let model = RemoteModel { name: name.clone().into(), files };
    let sizes = model.profile(&starts, for_mlx).map_err(bad_file)?;
    if !for_mlx {
        warn_of_tensors(py, &model.name, &sizes)?;
    }
    Ok(ModelProfile { sizes, name: Some(name) })
}
