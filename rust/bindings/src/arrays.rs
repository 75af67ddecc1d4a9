//! Access to numpy's memory. All `unsafe` of the bindings is here.
//!
//! rust-numpy's checked borrows cost more than a whole decode call, and its constructors panic when
//! memory runs out.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::slice;

use moeplace_core::placement::{Ids, Routing};
use numpy::npyffi::{_PyArray_GET_ITEM_DATA, NPY_TYPES, NpyTypes, PY_ARRAY_API, get_type_object};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

/// A new int32 array that owns its data, after `fill` has written it. `fill` starts from zeros.
#[inline]
pub fn new_with<'py, R>(
    py: Python<'py>,
    shape: &[usize],
    fill: impl FnOnce(&mut [i32]) -> PyResult<R>,
) -> PyResult<(Bound<'py, PyAny>, R)> {
    static INT32: PyOnceLock<Py<PyArrayDescr>> = PyOnceLock::new();
    let int32 = INT32.get_or_init(py, || numpy::dtype::<i32>(py).unbind()).bind(py).clone();
    // SAFETY: numpy takes over the reference to the dtype, only reads `shape` (`npy_intp` has the
    // layout of `usize`), and returns a new ndarray or null with an exception set.
    let array: Bound<'py, PyUntypedArray> = unsafe {
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            get_type_object(py, NpyTypes::PyArray_Type),
            int32.into_dtype_ptr(),
            shape.len() as c_int,
            shape.as_ptr().cast_mut().cast(),
            null_mut(),
            null_mut(),
            0,
            null_mut(),
        );
        Bound::from_owned_ptr_or_err(py, array)?.cast_into_unchecked()
    };
    // SAFETY: numpy has just allocated this many aligned i32, at an address that is not null even
    // for none. They are initialised before the slice exists, and nothing else knows the array.
    let items = unsafe {
        let (data, len) = (
            (*_PyArray_GET_ITEM_DATA(array.as_array_ptr())).data.cast::<i32>(),
            shape.iter().product(),
        );
        data.write_bytes(0, len);
        slice::from_raw_parts_mut(data, len)
    };
    let result = fill(items)?;
    Ok((array.into_any(), result))
}

/// A new int32 array with a copy of `items`, which must fill `shape`.
#[inline]
pub fn new_from<'py>(
    py: Python<'py>,
    shape: &[usize],
    items: &[i32],
) -> PyResult<Bound<'py, PyAny>> {
    let copy = |out: &mut [i32]| {
        out.copy_from_slice(items);
        Ok(())
    };
    Ok(new_with(py, shape, copy)?.0)
}

/// Whether [`with_routing`] can read `array` as it is.
#[inline]
pub fn is_plain_integers(array: &Bound<'_, PyUntypedArray>) -> bool {
    let dtype = array.dtype();
    (NPY_TYPES::NPY_BYTE as c_int..=NPY_TYPES::NPY_ULONGLONG as c_int).contains(&dtype.num())
        && dtype.is_native_byteorder() != Some(false)
        && array.is_c_contiguous()
        && array.is_aligned()
}

/// Lends `read` the items of an array of plain integers. `read` must not run Python code or
/// release the GIL, as either could let the array be resized.
#[inline]
pub fn with_routing<R>(
    array: &Bound<'_, PyUntypedArray>,
    read: impl FnOnce(Routing<'_>) -> PyResult<R>,
) -> PyResult<R> {
    #[inline]
    fn items<'a, T: bytemuck::Pod>(array: &'a Bound<'_, PyUntypedArray>) -> &'a [T] {
        match array.len() {
            0 => &[],
            // SAFETY: the array was checked below to be contiguous, aligned and of a type of T's
            // size, and any bits are a valid T. It lives as long as the reference, and the GIL
            // keeps it in place. As for any reader of numpy arrays, the caller must not write to it
            // from another thread meanwhile; if one does, the core checks the very copy that it uses.
            len => unsafe {
                slice::from_raw_parts(
                    (*_PyArray_GET_ITEM_DATA(array.as_array_ptr())).data.cast(),
                    len,
                )
            },
        }
    }

    if !is_plain_integers(array) {
        return Err(PyRuntimeError::new_err("an array was changed in the middle of a call"));
    }
    let dtype = array.dtype();
    let ids = match (dtype.kind(), dtype.itemsize()) {
        (b'i', 8) => Ids::I64(items(array)),
        (b'i', 4) => Ids::I32(items(array)),
        (b'i', 2) => Ids::I16(items(array)),
        (b'i', _) => Ids::I8(items(array)),
        (_, 8) => Ids::U64(items(array)),
        (_, 4) => Ids::U32(items(array)),
        (_, 2) => Ids::U16(items(array)),
        (_, _) => Ids::U8(items(array)),
    };
    read(Routing::new(ids, array.shape()))
}
