//! `Placement`.

use moeplace_core::config::MoEExecMode;
use moeplace_core::placement::{self, Ticket};
use pyo3::prelude::*;

use crate::arrays;
use crate::config::mode_to_python;

/// The answer to one call. Copy `loads`, then compute from `slots`, and handle `unplaced`.
// Every caller reads `slots` and `loads`, so they are built at once and read as plain members. The
// other arrays are built when they are asked for.
#[pyclass(module = "moeplace", frozen)]
pub struct Placement {
    /// int32, shaped like the routing: the slot to read, or -1.
    #[pyo3(get)]
    slots: Py<PyAny>,
    /// int32 `[n, 3]`, rows (layer, expert, slot), most urgent first: copy these before computing.
    #[pyo3(get)]
    loads: Py<PyAny>,
    /// How many routed experts had a slot before the call, and keep it.
    #[pyo3(get)]
    hits: usize,
    /// The evicted rows, then the unplaced ids. A token's fit without an allocation.
    rest: smallvec::SmallVec<[i32; 32]>,
    evicted_len: usize,
    mode: MoEExecMode,
    pub(super) ticket: Ticket,
}

impl Placement {
    #[inline(always)]
    pub(super) fn new(
        slots: Bound<'_, PyAny>,
        loads: Bound<'_, PyAny>,
        from: &placement::Placement,
    ) -> Self {
        let mut rest = smallvec::SmallVec::from_slice(from.evicted.as_flattened());
        if !from.unplaced.is_empty() {
            rest.extend_from_slice(&from.unplaced);
        }
        Self {
            loads: loads.unbind(),
            slots: slots.unbind(),
            hits: from.hits,
            rest,
            evicted_len: 3 * from.evicted.len(),
            mode: from.mode,
            ticket: from.ticket,
        }
    }
}

pub(super) fn rows<'py>(py: Python<'py>, items: &[i32]) -> PyResult<Bound<'py, PyAny>> {
    arrays::new_from(py, &[items.len() / 3, 3], items)
}

#[pymethods]
impl Placement {
    /// int32 `[m, 3]`, rows (layer, expert, slot): the experts that lost their slots.
    #[getter]
    fn evicted<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        rows(py, &self.rest[..self.evicted_len])
    }

    /// int32 `[u]`: routed experts left without a slot. Their `slots` are -1, and `buffer[-1]`
    /// would read the wrong expert.
    #[getter]
    fn unplaced<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let ids = &self.rest[self.evicted_len..];
        arrays::new_from(py, &[ids.len()], ids)
    }

    /// Whether the call was free to move experts.
    #[getter]
    fn mode<'py>(&self, py: Python<'py>) -> Option<&'py Py<PyAny>> {
        mode_to_python(py, self.mode)
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        Ok(format!(
            "<Placement {}: {} hits, {} loads, {} evicted, {} unplaced>",
            self.mode,
            self.hits,
            self.loads.bind(py).len()?,
            self.evicted_len / 3,
            self.rest.len() - self.evicted_len,
        ))
    }
}
