//! The `hidden` argument: the router's input, as any array, list or torch tensor.

use numpy::{PyArrayDyn, PyArrayMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::intern;
use pyo3::prelude::*;

use crate::arguments::{as_array, value_error};

/// Checks that `hidden` is rows, of this `width` if one is given, and returns how many. It is not
/// converted, as most calls will not read it.
pub fn hidden_rows(hidden: &Bound<'_, PyAny>, width: Option<usize>) -> PyResult<usize> {
    let shape: Vec<usize> = match hidden.cast::<PyUntypedArray>() {
        Ok(array) => array.shape().to_vec(),
        Err(_) => match hidden.getattr_opt(intern!(hidden.py(), "shape"))? {
            Some(shape) => shape.extract()?,
            None => as_array("hidden", hidden, Some("float32"))?.shape().to_vec(),
        },
    };
    match shape.split_last() {
        Some((&last, rows)) if width.is_none_or(|width| width == last) => Ok(rows.iter().product()),
        _ => {
            let width = width.map_or("hidden size".into(), |width| width.to_string());
            Err(value_error(format!(
                "hidden must have shape (tokens, {width}), as the router's input has; got {shape:?}"
            )))
        }
    }
}

/// Like [`hidden_rows`], and also checks that there is a row for each token of `routing`.
pub fn hidden_tokens(
    hidden: &Bound<'_, PyAny>,
    width: Option<usize>,
    routing: &Bound<'_, PyUntypedArray>,
) -> PyResult<usize> {
    let rows = hidden_rows(hidden, width)?;
    let tokens = match *routing.shape() {
        [tokens, _] => tokens,
        _ => routing.len().min(1),
    };
    if rows != tokens {
        return Err(value_error(format!(
            "hidden has {rows} rows, but routing has {tokens} tokens"
        )));
    }
    Ok(tokens)
}

/// The values in C order.
pub fn hidden_values(hidden: &Bound<'_, PyAny>) -> PyResult<Vec<f32>> {
    let (py, mut hidden) = (hidden.py(), hidden.clone());
    // numpy takes no tensor that is bfloat16, wants gradients or is on a GPU.
    if !hidden.is_instance_of::<PyUntypedArray>() && hidden.hasattr(intern!(py, "requires_grad"))? {
        for step in
            [intern!(py, "detach"), intern!(py, "cpu"), intern!(py, "float"), intern!(py, "numpy")]
        {
            hidden = hidden.call_method0(step)?;
        }
    }
    if let Ok(array) = hidden.cast::<PyArrayDyn<f32>>()
        && array.is_c_contiguous()
        && let Ok(values) = array.to_vec()
    {
        return Ok(values);
    }
    let flat =
        as_array("hidden", &hidden, Some("float32"))?.call_method0(intern!(py, "flatten"))?;
    flat.cast::<PyArrayDyn<f32>>()?.to_vec().map_err(value_error)
}
