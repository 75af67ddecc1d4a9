//! The pool, the calls on it, and their results.

mod calls;
mod hidden;
mod pool;
mod recycler;
mod result;
mod stats;
mod tokens;

pub use hidden::{hidden_rows, hidden_tokens, hidden_values};
use moeplace_core::placement::Isa;
pub use pool::ExpertPool;
use pyo3::prelude::*;
pub use stats::PoolStats;
pub use tokens::Tokens;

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
