//! The planner. Requests, plans and run records cross as JSON, which is also how users store them.

use moeplace_core::planner::{self as core, Plan, RunRecord, Versioned};
use moeplace_core::size::Size;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::arguments::{json_text, value_error};
use crate::checkpoint::ModelProfile;

pyo3::create_exception!(
    moeplace,
    PlanError,
    PyValueError,
    "There is no plan. `device_missing_bytes` and `host_missing_bytes` say how far each budget falls short."
);

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let error = module.py().get_type::<PlanError>();
    set_missing(&error, 0, 0)?;
    module.add("PlanError", error)?;
    module.add_function(wrap_pyfunction!(make_plan, module)?)?;
    module.add_function(wrap_pyfunction!(checked_plan, module)?)?;
    module.add_function(wrap_pyfunction!(checked_run_record, module)?)?;
    module.add_function(wrap_pyfunction!(planned_slots, module)?)?;
    module.add_function(wrap_pyfunction!(cache_bytes, module)?)?;
    module.add_function(wrap_pyfunction!(memory_cap, module)?)?;
    module.add_function(wrap_pyfunction!(typed_size, module)?)?;
    module.add_function(wrap_pyfunction!(format_size, module)?)
}

fn set_missing(error: &Bound<'_, PyAny>, device_bytes: u64, host_bytes: u64) -> PyResult<()> {
    error.setattr("device_missing_bytes", device_bytes)?;
    error.setattr("host_missing_bytes", host_bytes)
}

/// From a request's JSON to a plan's.
#[pyfunction]
fn make_plan(profile: &Bound<'_, ModelProfile>, request: &str) -> PyResult<String> {
    let request = serde_json::from_str(request).map_err(value_error)?;
    match core::plan(&profile.get().sizes, &request) {
        Ok(plan) => plan.to_json().map_err(value_error),
        Err(cause) => {
            let error = PlanError::new_err(cause.to_string());
            if let core::PlanError::TooLittleMemory { device_bytes, host_bytes, .. } = cause {
                set_missing(error.value(profile.py()), device_bytes, host_bytes)?;
            }
            Err(error)
        }
    }
}

fn checked<T: Versioned>(text: &Bound<'_, PyAny>) -> PyResult<String> {
    T::from_json(&json_text(text)?).map_err(value_error)?.to_json().map_err(value_error)
}

/// A plan's JSON of any version, as the current one.
#[pyfunction]
fn checked_plan(text: &Bound<'_, PyAny>) -> PyResult<String> {
    checked::<Plan>(text)
}

/// A run record's JSON of any version, as the current one.
#[pyfunction]
fn checked_run_record(text: &Bound<'_, PyAny>) -> PyResult<String> {
    checked::<RunRecord>(text)
}

/// A number of bytes in binary units, to four digits.
#[pyfunction]
fn format_size(count: u64) -> String {
    Size(count).to_string()
}

/// A size to paste into a command: at least `count`, and within 1% of it if that is large.
#[pyfunction]
fn typed_size(count: u64) -> String {
    Size(count).typed()
}

/// The slots where the model computes, and those of a host tier or 0, for weights of the `held` sizes.
#[pyfunction]
fn planned_slots(plan: &str, held: &ModelProfile, is_on_gpu: bool) -> PyResult<(u64, u64)> {
    Plan::from_json(plan)
        .map_err(value_error)?
        .slots_for(&held.sizes, is_on_gpu)
        .map_err(value_error)
}

/// The cap on weights under which planning arrives at a plan again.
#[pyfunction]
fn memory_cap(plan: &str) -> PyResult<u64> {
    Ok(Plan::from_json(plan).map_err(value_error)?.memory_cap())
}

/// What a plan for the CPU leaves the experts of a host with `free_bytes`.
#[pyfunction]
fn cache_bytes(profile: &ModelProfile, free_bytes: Option<u64>) -> PyResult<u64> {
    core::cache_bytes(&profile.sizes, None, free_bytes)
        .map_err(|cause| PlanError::new_err(cause.to_string()))
}
