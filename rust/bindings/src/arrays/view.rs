//! Read-only arrays over mapped files.

use std::sync::Arc;

use moeplace_core::checkpoint::Mmap;
use numpy::npyffi::PY_ARRAY_API;
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use super::new_array;

/// The base of views: it keeps a file mapped. It lends no buffer, so no view can be made writeable.
#[pyclass(module = "moeplace._native", frozen)]
pub struct MappedFile(pub Arc<Mmap>);

/// A read-only array of the items that begin at byte `start` of `file`.
pub fn view<'py>(
    file: &Bound<'py, MappedFile>,
    start: usize,
    dtype: Bound<'py, PyArrayDescr>,
    shape: &[usize],
) -> PyResult<Bound<'py, PyUntypedArray>> {
    let py = file.py();
    let bytes = shape.iter().try_fold(dtype.itemsize(), |bytes, &len| bytes.checked_mul(len));
    let items = bytes.and_then(|bytes| file.get().0.get(start..)?.get(..bytes));
    let items = items.ok_or_else(|| PyRuntimeError::new_err("a view would reach past its file"))?;
    // SAFETY: `items` has the bytes of the whole array, and stays mapped while `file` lives, which
    // becomes the array's base. numpy takes over that reference, even when it fails.
    unsafe {
        let array = new_array(dtype, shape, items.as_ptr())?;
        match PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_array_ptr(), file.clone().into_ptr())
        {
            0 => Ok(array),
            _ => Err(PyErr::fetch(py)),
        }
    }
}
