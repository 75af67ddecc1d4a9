//! Recognising a loop that was left, although its iterator is still alive.
//!
//! A traceback keeps the variables of the frames that an exception has ended, such as the iterator
//! of a comprehension. It may be kept for long, in a future for one.

use pyo3::prelude::*;

/// How many wrappers, such as `enumerate` or a generator, may be between a frame and the iterator.
const MAX_WRAPPERS: u32 = 2;

/// Whether nothing but frames that have ended, and the caller's one reference, keeps `iterator` alive.
/// It searches all of Python's objects, so it is for a thread that has waited long.
pub fn is_orphan(iterator: &Bound<'_, PyAny>) -> PyResult<bool> {
    is_held_by_ended_frames(iterator, MAX_WRAPPERS)
}

fn is_held_by_ended_frames(object: &Bound<'_, PyAny>, wrappers: u32) -> PyResult<bool> {
    let py = object.py();
    let (gc, frame) = (py.import("gc")?, py.import("types")?.getattr("FrameType")?);
    let neighbours = |direction: &str, of: &Bound<'_, PyAny>| -> PyResult<Vec<Py<PyAny>>> {
        gc.call_method1(direction, (of,))?.extract()
    };
    let mut explained = 1;
    // A frame that is still running does not show among the referrers.
    for holder in neighbours("get_referrers", object)? {
        let holder = holder.into_bound(py);
        if !(holder.is_instance(&frame)?
            || wrappers > 0 && is_held_by_ended_frames(&holder, wrappers - 1)?)
        {
            return Ok(false);
        }
        explained +=
            neighbours("get_referents", &holder)?.iter().filter(|held| held.is(object)).count();
    }
    // SAFETY: the reference keeps the object alive.
    Ok(unsafe { pyo3::ffi::Py_REFCNT(object.as_ptr()) } as usize == explained)
}
