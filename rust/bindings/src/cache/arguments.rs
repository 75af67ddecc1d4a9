//! The cache's own kinds of argument.

use moeplace_core::cache::Room;
use numpy::{PyArrayDyn, PyArrayMethods, PyUntypedArrayMethods};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arguments::{as_array, count, shared_array, value_error};
use crate::arrays;

pub type Given<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

pub fn room(memory: Given, slots: Given, buffer: Given) -> PyResult<Room> {
    // A buffer, and the size of its rows if it has any.
    let lent = |value: &Bound<'_, PyAny>| {
        let array = shared_array("buffer", value)?;
        let (rows, rank) = (array.shape().first().copied().unwrap_or(1), array.ndim());
        let (buffer, bytes) = arrays::lend("buffer", array)?;
        PyResult::Ok((buffer, bytes / rows.max(1), rank))
    };
    match (memory, slots, buffer) {
        (Some(bytes), None, None) => Ok(Room::Memory(count("memory", bytes)? as u64)),
        (None, Some(slots), None) => Ok(Room::Slots(count("slots", slots)?)),
        (None, None, Some(buffer)) => match buffer.cast::<PyDict>() {
            Ok(parts) => {
                let part = |item: Bound<'_, PyAny>| {
                    let (name, value): (String, Bound<'_, PyAny>) = item.extract()?;
                    lent(&value).map(|(buffer, row, _)| (name, buffer, row))
                };
                Ok(Room::Parts(parts.items().iter().map(part).collect::<PyResult<_>>()?))
            }
            Err(_) => match lent(buffer)? {
                (buffer, row, 2..) => Ok(Room::Rows(buffer, row)),
                (buffer, ..) => Ok(Room::Buffer(buffer)),
            },
        },
        _ => Err(value_error("give only one of memory, slots and buffer")),
    }
}

/// Checks that `hidden` is rows of `width`, without converting it, and returns how many.
pub fn hidden_rows(hidden: &Bound<'_, PyAny>, width: usize) -> PyResult<usize> {
    let shape: Vec<usize> = match hidden.getattr_opt(intern!(hidden.py(), "shape"))? {
        Some(shape) => shape.extract()?,
        None => as_array("hidden", hidden, Some("float32"))?.shape().to_vec(),
    };
    match shape.split_last() {
        Some((&last, rows)) if last == width => Ok(rows.iter().product()),
        _ => Err(value_error(format!(
            "hidden must have shape (tokens, {width}), as the router's input has; got {shape:?}"
        ))),
    }
}

/// The values of any array, list or torch tensor.
pub fn hidden_values(hidden: &Bound<'_, PyAny>) -> PyResult<Vec<f32>> {
    let (py, mut hidden) = (hidden.py(), hidden.clone());
    // numpy takes no tensor that is bfloat16, wants gradients or is on a GPU.
    if hidden.hasattr(intern!(py, "requires_grad"))? {
        for step in
            [intern!(py, "detach"), intern!(py, "cpu"), intern!(py, "float"), intern!(py, "numpy")]
        {
            hidden = hidden.call_method0(step)?;
        }
    }
    let flat =
        as_array("hidden", &hidden, Some("float32"))?.call_method0(intern!(py, "flatten"))?;
    flat.cast::<PyArrayDyn<f32>>()?.to_vec().map_err(value_error)
}
