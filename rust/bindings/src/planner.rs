//! The planner. Requests, plans and run records cross as JSON, which is also how users store them.

use moeplace_core::config::WireEnum;
use moeplace_core::planner::{self as core, EngineName, Plan, RunRecord, Versioned};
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
    module.add("SGLANG_BOOTSTRAP_PORT", core::SGLANG_BOOTSTRAP_PORT)?;
    module.add_function(wrap_pyfunction!(engine_name, module)?)?;
    module.add_function(wrap_pyfunction!(launch_args, module)?)?;
    module.add_function(wrap_pyfunction!(launch_command, module)?)?;
    module.add_function(wrap_pyfunction!(planned_caches, module)?)?;
    module.add_function(wrap_pyfunction!(planned_speed, module)?)?;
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
    parsed(plan)?.slots_for(&held.sizes, is_on_gpu).map_err(value_error)
}

fn parsed(plan: &str) -> PyResult<Plan> {
    Plan::from_json(plan).map_err(value_error)
}

#[allow(clippy::needless_pass_by_value, reason = "it is made for map_err")]
fn no_plan(cause: core::PlanError) -> PyErr {
    PlanError::new_err(cause.to_string())
}

/// The usual name of the engine that is called `name`, if there is one.
#[pyfunction]
fn engine_name(name: &str) -> Option<&'static str> {
    EngineName::parse(name).ok().map(WireEnum::wire_name)
}

/// The flags of a plan's engine.
#[pyfunction]
fn launch_args(plan: &str) -> PyResult<Vec<String>> {
    parsed(plan)?.launch_args().map_err(no_plan)
}

/// The command that follows a plan.
#[pyfunction]
fn launch_command(plan: &str) -> PyResult<Vec<String>> {
    parsed(plan)?.launch_command().map_err(no_plan)
}

/// The caches that a plan's experts pass through, as JSON.
#[pyfunction]
fn planned_caches(plan: &str, profile: &ModelProfile) -> PyResult<String> {
    serde_json::to_string(&parsed(plan)?.caches(&profile.sizes)).map_err(value_error)
}

/// From the JSON of a machine's rates and of a trace's misses, or null, to that of a plan's speed.
#[pyfunction]
fn planned_speed(plan: &str, profile: &ModelProfile, inputs: &str) -> PyResult<String> {
    let (rates, misses) = serde_json::from_str(inputs).map_err(value_error)?;
    let speed = parsed(plan)?.speed(&profile.sizes, rates, misses).map_err(no_plan)?;
    serde_json::to_string(&speed).map_err(value_error)
}

/// What a plan for the CPU leaves the experts of a host with `free_bytes`.
#[pyfunction]
fn cache_bytes(profile: &ModelProfile, free_bytes: Option<u64>) -> PyResult<u64> {
    core::cache_bytes(&profile.sizes, None, free_bytes).map_err(no_plan)
}
