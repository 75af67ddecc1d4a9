//! Making the int32 arrays that calls return. Each owns its data.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::slice;

use numpy::npyffi::{NpyTypes, PY_ARRAY_API, PyArray_Descr, get_type_object};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::header;

/// A new array of zeros, after `fill` has written to it.
pub fn new_with<'py, R>(
    py: Python<'py>,
    shape: &[usize],
    fill: impl FnOnce(&mut [i32]) -> PyResult<R>,
) -> PyResult<(Bound<'py, PyAny>, R)> {
    Unshared::zeros(py, shape)?.fill(fill)
}

/// A new array with a copy of `items`, which must fill `shape`.
pub fn new_from<'py>(
    py: Python<'py>,
    shape: &[usize],
    items: &[i32],
) -> PyResult<Bound<'py, PyAny>> {
    Ok(Unshared::zeros(py, shape)?.copy(items))
}

/// A contiguous, initialised int32 array that Python code cannot reach.
pub struct Unshared<'py> {
    array: Bound<'py, PyUntypedArray>,
    /// Its number of items.
    len: usize,
}

impl<'py> Unshared<'py> {
    #[inline(never)]
    fn zeros(py: Python<'py>, shape: &[usize]) -> PyResult<Self> {
        // SAFETY: numpy takes over the reference to the dtype, only reads `shape` (`npy_intp` has
        // the layout of `usize`), and returns null with an exception set, or a new ndarray with
        // room for as many i32 as are zeroed here.
        unsafe {
            let array = PY_ARRAY_API.PyArray_NewFromDescr(
                py,
                get_type_object(py, NpyTypes::PyArray_Type),
                int32(py).clone().into_dtype_ptr(),
                shape.len() as c_int,
                shape.as_ptr().cast_mut().cast(),
                null_mut(),
                null_mut(),
                0,
                null_mut(),
            );
            let array = Bound::from_owned_ptr_or_err(py, array)?.cast_into_unchecked();
            let len = shape.iter().product();
            header(&array).data.write_bytes(0, len * size_of::<i32>());
            Ok(Self { array, len })
        }
    }

    #[inline]
    fn items(&mut self) -> &mut [i32] {
        // SAFETY: by this type's invariant. numpy's own allocations are aligned, and never null.
        unsafe { slice::from_raw_parts_mut(header(&self.array).data.cast(), self.len) }
    }

    /// The array, after `fill` has written all its items.
    #[inline]
    pub fn fill<R>(
        mut self,
        fill: impl FnOnce(&mut [i32]) -> PyResult<R>,
    ) -> PyResult<(Bound<'py, PyAny>, R)> {
        let result = fill(self.items())?;
        Ok((self.array.into_any(), result))
    }

    /// The array, with a copy of as many `items` as it holds.
    #[inline]
    pub fn copy(mut self, items: &[i32]) -> Bound<'py, PyAny> {
        self.items().copy_from_slice(items);
        self.array.into_any()
    }
}

#[inline]
fn int32(py: Python<'_>) -> &Bound<'_, PyArrayDescr> {
    static INT32: PyOnceLock<Py<PyArrayDescr>> = PyOnceLock::new();
    INT32.get_or_init(py, || numpy::dtype::<i32>(py).unbind()).bind(py)
}

/// Hands out arrays again once their owners have dropped them, as `enumerate` does with its
/// tuple. Creating and freeing two arrays would take longer than the decision that they carry.
#[derive(Default)]
pub struct Recycler {
    /// By a hash of the number of items; the last is for all larger arrays. There are two places
    /// in each, because a loop still holds one result while it asks for the next.
    shelves: [[Option<Kept>; 2]; 32],
}

struct Kept {
    array: Py<PyUntypedArray>,
    /// As they were when the array was new.
    flags: c_int,
}

impl Recycler {
    const SMALL_ITEMS: usize = 1 << 10;
    const MOST_ITEMS: usize = 1 << 17;

    /// An array of this `shape`, with any values in it.
    #[inline(always)]
    pub fn take<'py>(&mut self, py: Python<'py>, shape: &[usize]) -> PyResult<Unshared<'py>> {
        let len = match *shape {
            [len] => len,
            [rows, columns] => rows * columns,
            _ => shape.iter().product(),
        };
        let places = &mut self.shelves[if len <= Self::SMALL_ITEMS { len % 31 } else { 31 }];
        let int32 = int32(py).as_dtype_ptr();
        if let Some(kept) = places.iter().flatten().find(|kept| kept.is_reusable(py, int32, shape))
        {
            return Ok(Unshared { array: kept.array.bind(py).clone(), len });
        }
        let new = Unshared::zeros(py, shape)?;
        if len <= Self::MOST_ITEMS {
            Self::keep(places, &new.array);
        }
        Ok(new)
    }

    /// Replaces the older array of a shelf, unless freeing it would run a weak reference's
    /// callback: the caller holds the pool's lock.
    #[inline(never)]
    fn keep(places: &mut [Option<Kept>; 2], new: &Bound<'_, PyUntypedArray>) {
        let is_watched = |kept: &Kept| !header(kept.array.bind(new.py())).weakreflist.is_null();
        places.swap(0, 1);
        if !places[0].as_ref().is_some_and(is_watched) {
            places[0] = Some(Kept { array: new.clone().unbind(), flags: header(new).flags });
        }
    }
}

impl Kept {
    /// Whether nothing else refers to the array, and its last owner left it as a new one of this
    /// `shape` would be. Views and buffers count as references.
    #[inline]
    fn is_reusable(&self, py: Python<'_>, int32: *mut PyArray_Descr, shape: &[usize]) -> bool {
        let array = self.array.bind(py);
        let header = header(array);
        // SAFETY: `self.array` keeps the object alive.
        let references = unsafe { pyo3::ffi::Py_REFCNT(array.as_ptr()) };
        references == 1
            && header.weakreflist.is_null()
            && header.flags == self.flags
            && header.descr == int32
            && array.shape().iter().eq(shape)
    }
}
