//! The way to `moeplace.hub`.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

/// The module `moeplace.hub`, which imports this one.
static HUB: PyOnceLock<Py<PyAny>> = PyOnceLock::new();

/// What a `function` of the hub gives for a `source`, if that names a model on the Hub.
pub fn ask_hub<'py>(
    function: &str,
    source: &Bound<'py, PyAny>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let Some(hub) = HUB.get(source.py()).map(|hub| hub.bind(source.py())) else { return Ok(None) };
    let is_remote = hub.call_method1("is_remote", (source,))?.is_truthy()?;
    is_remote.then(|| hub.call_method1(function, (source,))).transpose()
}

/// Names the module that `Checkpoint` and `ModelProfile.load` ask for what is no path here.
#[pyfunction]
pub fn set_hub(hub: &Bound<'_, PyAny>) {
    HUB.get_or_init(hub.py(), || hub.clone().unbind());
}
