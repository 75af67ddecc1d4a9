//! numpy views of memory-mapped files and of a cache's slots.

use std::sync::Arc;

use moeplace_core::cache::{Memory, PartPlace};
use moeplace_core::checkpoint::Mmap;
use numpy::npyffi::PY_ARRAY_API;
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use super::raw::{Lent, new_array};

/// The `base` object of a file's views, which keeps the file mapped. It does not implement the
/// buffer protocol, so numpy refuses to make a view writeable.
#[pyclass(module = "moeplace._native", frozen)]
pub struct MappedFile(pub Arc<Mmap>);

/// A read-only array of the items that begin at byte `start` of `file`.
pub fn view<'py>(
    file: &Bound<'py, MappedFile>,
    start: usize,
    dtype: Bound<'py, PyArrayDescr>,
    shape: &[usize],
) -> PyResult<Bound<'py, PyUntypedArray>> {
    let bytes = shape.iter().try_fold(dtype.itemsize(), |bytes, &len| bytes.checked_mul(len));
    let items = bytes.and_then(|bytes| file.get().0.get(start..)?.get(..bytes));
    let items = items.ok_or_else(|| PyRuntimeError::new_err("a view would reach past its file"))?;
    let lent = Lent { data: items.as_ptr(), strides: None, is_writeable: false };
    // SAFETY: `items` has the bytes of the whole array, and stays mapped while `file` lives.
    unsafe { over(file.clone().into_any(), dtype, shape, lent) }
}

/// The `base` object of views of slots. Like [`MappedFile`], it does not implement the buffer
/// protocol.
#[pyclass(module = "moeplace._native", frozen)]
struct SlotMemory(#[allow(dead_code, reason = "it is only kept alive")] Arc<Memory>);

/// An array of one part in every slot, with the slot as the first axis of its `shape`.
pub fn slots_view<'py>(
    memory: &Arc<Memory>,
    place: PartPlace,
    dtype: Bound<'py, PyArrayDescr>,
    shape: &[usize],
    is_writeable: bool,
) -> PyResult<Bound<'py, PyUntypedArray>> {
    let (mut strides, mut bytes) = (vec![place.stride; shape.len()], dtype.itemsize());
    for (stride, &len) in strides[1..].iter_mut().zip(&shape[1..]).rev() {
        (*stride, bytes) = (bytes, bytes.saturating_mul(len));
    }
    let end = place.in_slot(shape[0].saturating_sub(1)).start.saturating_add(bytes);
    if !memory.ranges().iter().any(|range| range.start <= place.address && end <= range.end) {
        return Err(PyRuntimeError::new_err("a view would reach past its slots"));
    }
    let base = Bound::new(dtype.py(), SlotMemory(Arc::clone(memory)))?.into_any();
    let data = std::ptr::with_exposed_provenance(place.address);
    // SAFETY: every item is within `memory`, which `base` keeps allocated.
    unsafe { over(base, dtype, shape, Lent { data, strides: Some(&strides), is_writeable }) }
}

/// # Safety
/// The `lent` memory must hold every item for as long as `base` lives.
unsafe fn over<'py>(
    base: Bound<'py, PyAny>,
    dtype: Bound<'py, PyArrayDescr>,
    shape: &[usize],
    lent: Lent<'_>,
) -> PyResult<Bound<'py, PyUntypedArray>> {
    let py = base.py();
    // SAFETY: `base` becomes the array's. numpy takes over that reference, even when it fails.
    unsafe {
        let array = new_array(dtype, shape, Some(lent))?;
        match PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_array_ptr(), base.into_ptr()) {
            0 => Ok(array),
            _ => Err(PyErr::fetch(py)),
        }
    }
}
