//! Access to numpy's memory. All `unsafe` of the bindings is in this folder.
//!
//! rust-numpy's checked borrows cost more than a whole decode call, and its constructors panic when
//! memory runs out.

mod buffer;
mod read;
mod view;
mod write;

pub use buffer::SlotBuffer;
use numpy::npyffi::{_PyArray_GET_ITEM_DATA, PyArrayObject_fields};
use numpy::{PyUntypedArray, PyUntypedArrayMethods};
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
