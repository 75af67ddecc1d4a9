//! The Python classes that describe a checkpoint: `ExpertPart`, `ShardCache` and `CacheStats`.

use std::sync::Arc;

use moeplace_core::checkpoint as core;
use numpy::PyArrayDescr;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::views::dtype;

/// One weight, scale or bias of an expert, and its place in a slot.
///
/// Its values are `slot[offset : offset + nbytes].view(dtype).reshape(shape)`.
#[pyclass(module = "moeplace", frozen, get_all)]
pub struct ExpertPart {
    /// The end of its tensor's name on disk, without the layer's or the expert's number.
    name: String,
    /// The numpy dtype of its values; uint8 for packed (block-quantised) values.
    dtype: Py<PyArrayDescr>,
    /// Its shape. For packed values, the last dimension is in bytes.
    shape: Py<PyTuple>,
    /// Its byte offset in a slot; a multiple of 64.
    offset: u64,
    /// Its size in bytes.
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

/// A checkpoint's LRU cache of open files (shards). `Checkpoint.cache` returns it.
#[pyclass(module = "moeplace", frozen)]
pub struct ShardCache(pub Arc<core::Checkpoint>);

#[pymethods]
impl ShardCache {
    /// Returns a snapshot of the counters.
    fn stats(&self) -> CacheStats {
        let core::CacheStats { hits, misses, evictions, open_shards } = self.0.cache_stats();
        CacheStats { hits, misses, evictions, open_shards }
    }
}

/// The counters of a `ShardCache`. A call counts one hit or miss for each distinct shard that it
/// uses.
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
