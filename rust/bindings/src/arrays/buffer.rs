//! Output buffers that the caller provides, which Rust writes to without holding the GIL.

use std::ptr::NonNull;
use std::slice;

use moeplace_core::cache::Buffer;
use moeplace_core::checkpoint::Loads;
use numpy::npyffi::NPY_ARRAY_WRITEABLE;
use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use super::raw::header;

/// A writeable uint8 array `[slots, slot_bytes]`, kept alive.
pub struct SlotBuffer {
    _array: Py<PyUntypedArray>,
    data: NonNull<u8>,
    pub slots: usize,
    slot_bytes: usize,
}

// SAFETY: `data` belongs to the array, which any thread may keep alive and write to.
unsafe impl Send for SlotBuffer {}
// SAFETY: a shared reference gives no access to `data`.
unsafe impl Sync for SlotBuffer {}

impl SlotBuffer {
    pub fn new(array: Bound<'_, PyUntypedArray>, slot_bytes: usize) -> PyResult<Self> {
        let dtype = array.dtype();
        if (dtype.kind(), dtype.itemsize()) != (b'u', 1) {
            return Err(PyTypeError::new_err(format!("out must have dtype uint8, got {dtype}")));
        }
        let is_usable = is_writeable_block(&array);
        match (array.shape(), NonNull::new(header(&array).data)) {
            (&[slots, width], Some(data)) if width == slot_bytes && is_usable => {
                Ok(Self { _array: array.unbind(), data, slots, slot_bytes })
            }
            (&[_, width], _) if width == slot_bytes => {
                Err(PyValueError::new_err("out must be writeable and C-contiguous"))
            }
            (shape, _) => Err(PyValueError::new_err(format!(
                "out must have shape [slots, {slot_bytes}], got {shape:?}"
            ))),
        }
    }

    /// Wraps a one-dimensional array of `bytes` bytes as a single slot.
    pub fn flat(array: Bound<'_, PyUntypedArray>, bytes: usize) -> PyResult<Self> {
        if array.shape() != [bytes] {
            let message = format!("out must have shape [{bytes}], got {:?}", array.shape());
            return Err(PyValueError::new_err(message));
        }
        Self::new(array.into_any().get_item(None::<()>)?.cast_into()?, bytes)
    }

    /// The bytes of all slots.
    ///
    /// # Safety
    /// Nothing else may use the array while the slice is in use.
    pub unsafe fn whole(&mut self) -> &mut [u8] {
        // SAFETY: that is the whole array, which the caller vouches for.
        unsafe { slice::from_raw_parts_mut(self.data.as_ptr(), self.slots * self.slot_bytes) }
    }

    /// The slot of each of `loads`, which were checked against this buffer.
    ///
    /// # Safety
    /// Nothing else may use those slots while the slices are in use.
    pub unsafe fn slots_of(&mut self, loads: &Loads) -> Vec<&mut [u8]> {
        let slot = |slot: usize| {
            assert!(slot < self.slots);
            // SAFETY: the slot is inside the array, and `Loads` names no slot twice.
            unsafe {
                slice::from_raw_parts_mut(
                    self.data.as_ptr().add(slot * self.slot_bytes),
                    self.slot_bytes,
                )
            }
        };
        loads.slots().map(slot).collect()
    }
}

/// Lends an array of any numeric dtype to a cache as slot memory. Also returns its size in bytes.
pub fn lend(name: &str, array: Bound<'_, PyUntypedArray>) -> PyResult<(Buffer, usize)> {
    if !is_writeable_block(&array) {
        return Err(PyValueError::new_err(format!("{name} must be writeable and C-contiguous")));
    }
    if array.dtype().has_object() {
        return Err(PyTypeError::new_err(format!("{name} must hold numbers, not objects")));
    }
    let (data, bytes) = (header(&array).data, array.len() * array.dtype().itemsize());
    // SAFETY: those are the array's bytes, and numpy does not resize an array that something else
    // refers to. The manual tells callers to leave the writing to the cache.
    Ok((unsafe { Buffer::from_raw(data, bytes, array.unbind()) }, bytes))
}

fn is_writeable_block(array: &Bound<'_, PyUntypedArray>) -> bool {
    array.is_c_contiguous() && header(array).flags & NPY_ARRAY_WRITEABLE != 0
}
