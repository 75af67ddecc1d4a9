//! `ExpertCacheStats`.

use moeplace_core::{cache, placement};
use pyo3::prelude::*;

use crate::arguments::value_error;
use crate::pickling::{Reduced, reduced, restored};
use crate::placement::PoolStats;

/// A snapshot of a cache's counters, since it was made.
#[pyclass(module = "moeplace", frozen, eq)]
#[derive(Clone, PartialEq)]
pub struct ExpertCacheStats(pub cache::ExpertCacheStats, pub placement::Stats);

macro_rules! methods {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $($field:ident).+;)+) => {
        #[pymethods]
        impl ExpertCacheStats {
            $($(#[$doc])*
            #[getter]
            fn $name(&self) -> $type {
                self.0.$($field).+
            })+

            /// Hits over hits and loads; 0 before any.
            #[getter]
            fn hit_rate(&self) -> f64 {
                self.0.hit_rate()
            }

            /// The pool's own counters, which are also by layer.
            #[getter]
            fn pool(&self, py: Python<'_>) -> PyResult<Py<PoolStats>> {
                PoolStats::create(py, self.1.clone())
            }

            /// Every number by name.
            fn to_dict<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
                let json = serde_json::to_string(&self.0.named()).map_err(value_error)?;
                py.import("json")?.call_method1("loads", (json,))
            }

            fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Reduced<'py>> {
                reduced::<Self>(py, &(&self.0, &self.1))
            }

            #[staticmethod]
            fn _restore(json: &str) -> PyResult<Self> {
                restored(json).map(|(own, pool)| Self(own, pool))
            }

            fn __repr__(&self) -> String {
                let fields = [$(format!("{}={}", stringify!($name), self.$name())),+];
                format!("ExpertCacheStats({})", fields.join(", "))
            }
        }
    };
}

methods! {
    /// Of all sizes.
    slots: u64 = slots;
    /// What the slots take once they have all been used.
    memory_bytes: u64 = memory_bytes;
    /// The size of the experts that have slots.
    resident_bytes: u64 = resident_bytes;
    /// Routed experts that were in a slot, or on their way to one.
    hits: u64 = hits;
    /// Routed experts that had to be read.
    loads: u64 = loads;
    /// Reads that were queued before their experts were routed. These are not in `loads`.
    prefetch_loads: u64 = prefetch_loads;
    /// Those of them that were routed before they were evicted.
    prefetch_hits: u64 = prefetch_hits;
    /// Those of them that were dropped before they were fully read.
    prefetch_drops: u64 = prefetch_drops;
    /// Of experts.
    bytes_read: u64 = bytes_read;
    /// How long loops have waited for reads.
    stall_seconds: f64 = stall_seconds;
    /// Prompt tokens, counted at the first layer.
    prefill_tokens: u64 = prefill.tokens;
    /// The hits that only prompt tokens routed.
    prefill_hits: u64 = prefill.hits;
    /// The loads that only prompt tokens routed.
    prefill_loads: u64 = prefill.loads;
    /// Decode tokens, counted at the first layer.
    decode_tokens: u64 = decode.tokens;
    /// The hits that a decode token routed.
    decode_hits: u64 = decode.hits;
    /// The loads that a decode token routed.
    decode_loads: u64 = decode.loads;
}
