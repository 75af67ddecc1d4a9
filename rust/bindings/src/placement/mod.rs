//! The pool, the calls on it, and their results.

mod calls;
mod pool;
mod recycler;
mod result;
mod stats;

use moeplace_core::placement::{Isa, PlacementError};
pub use pool::ExpertPool;
use pyo3::exceptions::{PyIndexError, PyMemoryError, PyValueError};
use pyo3::prelude::*;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("INSTRUCTION_SET", Isa::detect().name())?;
    module.add_class::<ExpertPool>()?;
    module.add_class::<result::Placement>()?;
    module.add_class::<stats::Counters>()?;
    module.add_class::<stats::PoolStats>()?;
    module.add_function(wrap_pyfunction!(calls::place_experts, module)?)?;
    module.add_function(wrap_pyfunction!(calls::place_waves, module)?)?;
    module.add_function(wrap_pyfunction!(calls::place_step, module)?)?;
    module.add_function(wrap_pyfunction!(calls::prefetch_experts, module)?)
}

#[cold]
#[allow(clippy::needless_pass_by_value, reason = "it is made for map_err")]
pub fn refused(error: PlacementError) -> PyErr {
    let message = error.to_string();
    match error {
        PlacementError::Layer { .. } => PyIndexError::new_err(message),
        PlacementError::OutOfMemory(_) => PyMemoryError::new_err(message),
        _ => PyValueError::new_err(message),
    }
}
