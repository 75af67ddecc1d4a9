//! The Python classes `Rounds`, the iterator that `ExpertCache.serve` returns, and `Ready`, its
//! item.

use std::sync::atomic::{AtomicBool, Ordering};

use moeplace_core::cache::Poll;
use numpy::PyUntypedArray;
use pyo3::exceptions::{PyKeyError, PyRuntimeError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyEllipsis};
use smallvec::{SmallVec, smallvec};

use super::shared::{SIGNAL_INTERVAL, Shared};
use crate::arguments::{integer, shown};
use crate::arrays;
use crate::errors::not_served;

/// The layer and the shape of a call's routing, which has one or two dimensions.
#[derive(Clone, Copy)]
pub struct Form {
    pub layer: usize,
    pub lengths: [usize; 2],
    pub rank: usize,
}

impl Form {
    fn shape(&self) -> &[usize] {
        &self.lengths[..self.rank]
    }
}

/// An iterator over the rounds of one call to `ExpertCache.serve`. Each round is a `Ready`.
///
/// Other threads that use the cache wait until the loop over it finishes or is left.
#[pyclass(module = "moeplace", frozen)]
pub struct Rounds {
    shared: Py<Shared>,
    call: u64,
    form: Form,
    has_ended: AtomicBool,
    /// `__iter__` gives a `for` loop a new `Rounds`, which refers to the original here. Leaving the
    /// loop drops the new one and so releases the cache to other threads, even if a variable or a
    /// traceback still holds the original.
    original: Option<Py<Self>>,
}

impl Rounds {
    pub fn new(shared: Py<Shared>, call: u64, form: Form) -> Self {
        Self { shared, call, form, has_ended: AtomicBool::new(false), original: None }
    }

    fn has_ended(&self) -> &AtomicBool {
        &self.original.as_ref().map_or(self, Py::get).has_ended
    }
}

#[pymethods]
impl Rounds {
    fn __iter__(this: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        let (py, Self { shared, call, form, original, .. }) = (this.py(), this.get());
        if original.is_some() {
            return Ok(this);
        }
        let mut own = Self::new(shared.clone_ref(py), *call, *form);
        own.original = Some(this.unbind());
        Bound::new(py, own)
    }

    fn __next__(object: &Bound<'_, Self>) -> PyResult<Option<Ready>> {
        let (py, this) = (object.py(), object.get());
        while !this.has_ended().load(Ordering::Relaxed) {
            let mut guard = this.shared.get().lock(py);
            let state = &mut *guard;
            state.open()?;
            if state.call != this.call {
                return Err(PyRuntimeError::new_err(
                    "this loop cannot go on, as the cache has been used since: finish one call of \
                    serve before the next",
                ));
            }
            // SAFETY: dropping the iterator of the latest call releases the turn, as its end does.
            unsafe { state.turns.keep(object) };
            let outcome = match state.open()?.poll() {
                Ok(Poll::Ready(mut round)) => {
                    let mut slots = smallvec![0; this.form.shape().iter().product()];
                    round.write_slots(&mut slots);
                    let (shared, members) = (
                        this.shared.clone_ref(py),
                        round
                            .visits()
                            .iter()
                            .map(|visit| [visit.expert as i32, visit.slot as i32])
                            .collect(),
                    );
                    return Ok(Some(Ready { shared, form: this.form, members, slots }));
                }
                Ok(Poll::Waiting(waiter)) => {
                    drop(guard);
                    py.detach(|| waiter.wait(SIGNAL_INTERVAL));
                    py.check_signals()?;
                    continue;
                }
                Ok(Poll::Done) => Ok(()),
                Err(error) => Err(error),
            };
            state.turns.release();
            this.has_ended().store(true, Ordering::Relaxed);
            outcome.map_err(not_served)?;
        }
        Ok(None)
    }
}

impl Drop for Rounds {
    fn drop(&mut self) {
        if !self.has_ended().load(Ordering::Relaxed) {
            Python::try_attach(|py| {
                let mut state = self.shared.get().lock(py);
                if state.call == self.call {
                    state.turns.release();
                }
            });
        }
    }
}

/// One round of `ExpertCache.serve`: routed experts that are fully loaded and ready to compute.
///
/// Their slots are valid only until the loop moves on to the next round.
#[pyclass(module = "moeplace", frozen)]
pub struct Ready {
    shared: Py<Shared>,
    form: Form,
    /// The id and slot of each expert. A single token's experts fit without a heap allocation.
    members: SmallVec<[[i32; 2]; 8]>,
    slots: SmallVec<[i32; 8]>,
}

impl Ready {
    fn each<'py>(&self, py: Python<'py>, field: usize) -> PyResult<Bound<'py, PyUntypedArray>> {
        let fill = |out: &mut [i32]| {
            out.iter_mut().zip(&self.members).for_each(|(out, member)| *out = member[field]);
            Ok(())
        };
        Ok(arrays::new_with(py, &[self.members.len()], fill)?.0)
    }
}

#[pymethods]
impl Ready {
    /// int32 `[n]`: the ids of this round's experts.
    #[getter]
    fn experts<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyUntypedArray>> {
        self.each(py, 0)
    }

    /// int32 `[n]`: the slot of each of `experts`.
    #[getter]
    fn expert_slots<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyUntypedArray>> {
        self.each(py, 1)
    }

    /// int32, shaped like the routing: each id's slot, or -1 if it is in another round.
    #[getter]
    fn slots<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyUntypedArray>> {
        arrays::new_from(py, self.form.shape(), &self.slots)
    }

    /// Returns the weights of an `expert` of this round: a dict from part name to a typed view of
    /// its slot. Raises `KeyError` if the expert is not in this round.
    fn weights<'py>(&self, expert: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyDict>> {
        let (py, id) = (expert.py(), integer::<i32>("expert", expert)?);
        let Some([expert, slot]) = self
            .members
            .iter()
            .find(|member| Some(member[0]) == id)
            .map(|member| member.map(|number| number as usize))
        else {
            return Err(PyKeyError::new_err(format!(
                "expert {} is not in this round",
                shown(expert)
            )));
        };
        let (shared, layer) = (self.shared.get(), self.form.layer);
        if !shared.lock(py).open()?.holds(layer, expert, slot) {
            return Err(PyRuntimeError::new_err(format!(
                "expert {expert} has left its slot: use a round before the loop goes on"
            )));
        }
        let (weights, index) = (PyDict::new(py), (slot, PyEllipsis::get(py)).into_pyobject(py)?);
        for (name, slots) in shared.views(py, layer)? {
            weights.set_item(name, slots.get_item(&index)?)?;
        }
        Ok(weights)
    }

    fn __repr__(&self) -> String {
        let experts: Vec<_> = self.members.iter().map(|member| member[0]).collect();
        format!("<Ready: experts {experts:?} of layer {}>", self.form.layer)
    }
}
