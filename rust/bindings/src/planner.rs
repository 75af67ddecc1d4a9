//! The planner. Requests, plans and run records cross as JSON, which is also how users store them.

use moeplace_core::planner::{self as core, Plan, RunRecord, Size, Versioned};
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
