//! Access to numpy's memory. All `unsafe` of the bindings is in this folder.
//!
//! rust-numpy's checked borrows cost more than a whole decode call, and its constructors panic when
//! memory runs out.

mod buffer;
mod read;
mod view;
mod write;

use std::ffi::c_int;
use std::ptr::null_mut;

pub use buffer::SlotBuffer;
use numpy::npyffi::{
    _PyArray_GET_ITEM_DATA, NpyTypes, PY_ARRAY_API, PyArrayObject_fields, get_type_object,
};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
pub use read::{is_plain_integers, with_routing};
pub use view::{MappedFile, view};
pub use write::{is_only_reference, new_from, new_with, overwrite};

/// An array's C struct. Do not hold it while Python code runs.
#[inline]
fn header<'a>(array: &'a Bound<'_, PyUntypedArray>) -> &'a PyArrayObject_fields {
    // SAFETY: `array` is a live ndarray, and the GIL keeps other threads from changing it.
    unsafe { &*_PyArray_GET_ITEM_DATA(array.as_array_ptr()) }
}

/// An array in C order: writeable and owning uninitialised items if `data` is null, or else a
/// read-only one over `data`.
///
/// # Safety
/// `data`, unless null, must hold the whole array for as long as the array lives.
unsafe fn new_array<'py>(
    dtype: Bound<'py, PyArrayDescr>,
    shape: &[usize],
    data: *const u8,
) -> PyResult<Bound<'py, PyUntypedArray>> {
    let py = dtype.py();
    // SAFETY: numpy takes over the reference to the dtype, only reads `shape` (`npy_intp` has the
    // layout of `usize`), never writes to `data` without the writeable flag, and returns a new
    // ndarray, or null with an exception set.
    unsafe {
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            get_type_object(py, NpyTypes::PyArray_Type),
            dtype.into_dtype_ptr(),
            shape.len() as c_int,
            shape.as_ptr().cast_mut().cast(),
            null_mut(),
            data.cast_mut().cast(),
            0,
            null_mut(),
        );
        Ok(Bound::from_owned_ptr_or_err(py, array)?.cast_into_unchecked())
    }
}
