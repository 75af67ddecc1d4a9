//! What a checkpoint says of itself: its profile, its experts' parts, and its cache's counts.

use std::sync::Arc;

use moeplace_core::checkpoint as core;
use numpy::PyArrayDescr;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::views::dtype;
use crate::arguments::value_error;

/// A model's MoE layers, and how many bytes they take.
#[pyclass(module = "moeplace", frozen, eq, hash)]
#[derive(PartialEq, Eq, Hash)]
pub struct ModelProfile(pub core::ModelProfile);

#[pymethods]
impl ModelProfile {
    /// The model's own number for each layer that has routed experts, without MTP layers.
    #[getter]
    fn moe_layers(&self) -> &[usize] {
        &self.0.moe_layers
    }

    /// Routed experts in each of those layers.
    #[getter]
    fn num_experts(&self) -> usize {
        self.0.num_experts
    }

    /// Experts routed for each token.
    #[getter]
    fn top_k(&self) -> usize {
        self.0.top_k
    }

    /// All layers, dense ones too, but without MTP layers.
    #[getter]
    fn num_layers(&self) -> usize {
        self.0.num_layers
    }

    /// How many multi-token prediction layers there are.
    #[getter]
    fn mtp_layers(&self) -> usize {
        self.0.mtp_layers
    }

    /// The size of all tensors.
    #[getter]
    fn total_bytes(&self) -> u64 {
        self.0.total_bytes
    }

    /// For each MoE layer, the size of one expert, with its scales and biases.
    #[getter]
    fn expert_bytes(&self) -> &[u64] {
        &self.0.expert_bytes
    }

    /// Room for any one expert, with its parts aligned.
    #[getter]
    fn slot_bytes(&self) -> u64 {
        self.0.slot_bytes
    }

    /// Reads the profile of a local checkpoint from its headers.
    #[staticmethod]
    fn load<'py>(source: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        source.py().get_type::<super::Checkpoint>().call1((source,))?.getattr("profile")
    }

    /// Every attribute by name.
    fn to_dict<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        py.import("json")?
            .call_method1("loads", (serde_json::to_string(&self.0).map_err(value_error)?,))
    }

    fn __repr__(&self) -> String {
        let core::ModelProfile { moe_layers, top_k, num_experts, total_bytes, .. } = &self.0;
        format!(
            "<ModelProfile: {} MoE layers, top-{top_k} of {num_experts}, {total_bytes} bytes>",
            moe_layers.len()
        )
    }
}

/// One weight, scale or bias of an expert: `slot[offset : offset + nbytes].view(dtype).reshape(shape)`.
#[pyclass(module = "moeplace", frozen, get_all)]
pub struct ExpertPart {
    /// The end of its name on disk, without a layer's or an expert's number.
    name: String,
    /// uint8 for packed values.
    dtype: Py<PyArrayDescr>,
    /// For packed values, the last length is in bytes.
    shape: Py<PyTuple>,
    /// Where it starts in a slot; a multiple of 64.
    offset: u64,
    /// Its size.
    nbytes: u64,
    /// The file format's name for its type, such as `BF16` or `Q4_K`.
    encoding: &'static str,
}

impl ExpertPart {
    pub fn new(py: Python<'_>, part: &core::Part) -> PyResult<Self> {
        Ok(Self {
            name: part.name.clone(),
            dtype: dtype(py, part.encoding)?.unbind(),
            shape: PyTuple::new(py, &part.shape)?.unbind(),
            offset: part.offset,
            nbytes: part.bytes,
            encoding: part.encoding.name,
        })
    }
}

#[pymethods]
impl ExpertPart {
    fn __repr__(&self) -> String {
        let Self { name, encoding, shape, offset, .. } = self;
        format!("<ExpertPart {name}: {encoding} {shape} at {offset}>")
    }
}

/// A checkpoint's LRU cache of open shards.
#[pyclass(module = "moeplace", frozen)]
pub struct ShardCache(pub Arc<core::Checkpoint>);

#[pymethods]
impl ShardCache {
    /// A snapshot of the counts.
    fn stats(&self) -> CacheStats {
        let core::CacheStats { hits, misses, evictions, open_shards } = self.0.cache_stats();
        CacheStats { hits, misses, evictions, open_shards }
    }
}

/// What a shard cache has counted. A call counts one hit or miss for each distinct shard.
#[pyclass(module = "moeplace", frozen, get_all, eq)]
#[derive(PartialEq)]
pub struct CacheStats {
    /// Shards that were open already.
    hits: u64,
    /// Shards that were opened.
    misses: u64,
    /// Shards that were closed to make room.
    evictions: u64,
    /// Shards that are open now.
    open_shards: usize,
}

#[pymethods]
impl CacheStats {
    fn __repr__(&self) -> String {
        let Self { hits, misses, evictions, open_shards } = self;
        format!(
            "CacheStats(hits={hits}, misses={misses}, evictions={evictions}, open_shards={open_shards})"
        )
    }
}
