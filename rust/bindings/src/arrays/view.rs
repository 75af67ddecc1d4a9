//! Read-only arrays over mapped files.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Arc;

use moeplace_core::checkpoint::Mmap;
use numpy::npyffi::{NpyTypes, PY_ARRAY_API, get_type_object};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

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
    // becomes the array's base. Without the writeable flag, numpy only reads them. It takes over
    // the references to the dtype and the base, even when it fails.
    unsafe {
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            get_type_object(py, NpyTypes::PyArray_Type),
            dtype.into_dtype_ptr(),
            shape.len() as c_int,
            shape.as_ptr().cast_mut().cast(),
            null_mut(),
            items.as_ptr().cast_mut().cast(),
            0,
            null_mut(),
        );
        let array: Bound<'py, PyUntypedArray> =
            Bound::from_owned_ptr_or_err(py, array)?.cast_into_unchecked();
        match PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_array_ptr(), file.clone().into_ptr())
        {
            0 => Ok(array),
            _ => Err(PyErr::fetch(py)),
        }
    }
}
