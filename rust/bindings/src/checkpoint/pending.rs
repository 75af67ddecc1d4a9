//! The Python class `PendingRead`.

use moeplace_core::checkpoint as core;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::arrays::SlotBuffer;
use crate::errors::bad_file;

/// A background read, which `Checkpoint.read_into` and `read_tensor` return with `wait=False`.
///
/// It keeps the target buffer alive, and dropping it waits for the read.
#[pyclass(module = "moeplace", frozen)]
pub struct PendingRead {
    /// Declared first, so that it is dropped, which waits for the read, before the buffer is
    /// released.
    read: core::PendingRead,
    _out: SlotBuffer,
}

impl PendingRead {
    /// With `wait`, waits for the `read` into `out` and returns `None`. Otherwise returns a handle
    /// on it.
    pub fn finish_or_return(
        py: Python<'_>,
        read: core::PendingRead,
        out: SlotBuffer,
        wait: bool,
    ) -> PyResult<Option<Self>> {
        let pending = Self { read, _out: out };
        if wait { pending.wait(py).map(|()| None) } else { Ok(Some(pending)) }
    }
}

#[pymethods]
impl PendingRead {
    /// Waits until all writes have stopped, then raises the read's error, if it had one.
    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.read.wait())
            .ok_or_else(|| PyRuntimeError::new_err("the read did not finish in this process"))?
            .map_err(bad_file)
    }

    /// Whether all writes have stopped, so that `wait` would return or raise at once.
    fn done(&self) -> bool {
        self.read.outcome().is_some()
    }
}

impl Drop for PendingRead {
    fn drop(&mut self) {
        if !self.done() {
            Python::try_attach(|py| py.detach(|| self.read.wait()));
        }
    }
}
