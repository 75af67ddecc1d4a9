//! `moeplace._native`: conversion, locking and error mapping around `moeplace-core`.

mod arguments;
mod arrays;
mod balance;
mod cache;
mod checkpoint;
mod config;
mod errors;
mod pickling;
mod placement;
mod planner;
mod replay;
mod storage;

use pyo3::prelude::*;

// `arrays` relies on the GIL to keep other threads from resizing an array that it has borrowed.
#[pymodule(gil_used = true)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    arrays::prepare(module.py())?;
    balance::register(module)?;
    cache::register(module)?;
    checkpoint::register(module)?;
    config::register(module)?;
    placement::register(module)?;
    planner::register(module)?;
    replay::register(module)?;
    storage::register(module)
}
