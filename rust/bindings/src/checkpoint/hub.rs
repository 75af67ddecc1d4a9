//! Calls into the Python module `moeplace.hub`, for models on the Hugging Face Hub.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

/// The module `moeplace.hub`. It imports this extension, so it is registered with [`set_hub`]
/// instead of being imported here.
static HUB: PyOnceLock<Py<PyAny>> = PyOnceLock::new();

/// Returns `moeplace.hub.<function>(source)` if `source` names a model on the Hub, or else `None`.
pub fn ask_hub<'py>(
    function: &str,
    source: &Bound<'py, PyAny>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let Some(hub) = HUB.get(source.py()).map(|hub| hub.bind(source.py())) else { return Ok(None) };
    let is_remote = hub.call_method1("is_remote", (source,))?.is_truthy()?;
    is_remote.then(|| hub.call_method1(function, (source,))).transpose()
}

/// Registers the module that `Checkpoint` and `ModelProfile.load` use for models on the Hub.
#[pyfunction]
pub fn set_hub(hub: &Bound<'_, PyAny>) {
    HUB.get_or_init(hub.py(), || hub.clone().unbind());
}
