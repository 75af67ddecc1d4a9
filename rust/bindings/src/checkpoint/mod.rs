//! `Checkpoint`.

mod describe;
mod pending;
mod profile;
mod views;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use describe::{CacheStats, ExpertPart, ShardCache};
use moeplace_core::checkpoint::{self as core, ExpertId, Loads, RequestError};
use numpy::PyUntypedArray;
use pending::PendingRead;
pub use profile::ModelProfile;
use pyo3::exceptions::{PyIndexError, PyKeyError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use views::Viewer;

use crate::arguments::{as_array, count, integer, integers, shown, value_error, wrong_type};
use crate::arrays::{self, SlotBuffer};
use crate::placement::refused;

pyo3::create_exception!(
    moeplace,
    CheckpointError,
    PyValueError,
    "A file of a checkpoint cannot be used."
);

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("CheckpointError", module.py().get_type::<CheckpointError>())?;
    module.add_class::<Checkpoint>()?;
    module.add_class::<CacheStats>()?;
    module.add_class::<ExpertPart>()?;
    profile::register(module)?;
    module.add_class::<PendingRead>()?;
    module.add_class::<ShardCache>()
}

#[allow(clippy::needless_pass_by_value, reason = "it is made for map_err")]
fn bad_file(error: core::CheckpointError) -> PyErr {
    CheckpointError::new_err(error.to_string())
}

fn bad_request(error: RequestError) -> PyErr {
    match error {
        RequestError::Layer { .. } => PyIndexError::new_err(error.to_string()),
        RequestError::Routing(error) => refused(error),
        _ => value_error(error),
    }
}

fn index(name: &str, value: &Bound<'_, PyAny>) -> PyResult<i128> {
    let too_large = || PyIndexError::new_err(format!("{name} {} is out of range", shown(value)));
    integer::<i64>(name, value)?.map(i128::from).ok_or_else(too_large)
}

/// `out` as an array. A copy would take the bytes that were meant for the caller.
fn shared_array<'py>(out: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyUntypedArray>> {
    let array = as_array("out", out, None)?;
    if !array.is(out) && array.getattr("base")?.is_none() {
        return Err(wrong_type("out", "an array, or share its memory with one", out));
    }
    Ok(array)
}

/// A model's experts, straight from its safetensors or GGUF files.
///
/// `path` is a folder, an index, or any one of the files. Opening reads only headers. `top_k` is for
/// weights that have no `config.json` beside them. A layer is an index into `profile.moe_layers`.
/// Within a slot, an expert's parts go in order of name, after any that `part_order` names.
#[pyclass(module = "moeplace", frozen, weakref)]
pub struct Checkpoint(Arc<core::Checkpoint>);

impl Checkpoint {
    fn find(&self, name: &str) -> PyResult<&core::Tensor> {
        self.0.find(name).ok_or_else(|| PyKeyError::new_err(format!("there is no tensor {name:?}")))
    }
}

#[pymethods]
impl Checkpoint {
    #[new]
    #[pyo3(
        signature = (path, *, max_cached_shards=None, top_k=None, part_order=Vec::new()),
        text_signature = "(path, *, max_cached_shards=4, top_k=None, part_order=())"
    )]
    #[allow(clippy::needless_pass_by_value, reason = "PyO3 extracts paths by value")]
    fn new(
        py: Python<'_>,
        path: PathBuf,
        max_cached_shards: Option<&Bound<'_, PyAny>>,
        top_k: Option<&Bound<'_, PyAny>>,
        part_order: Vec<String>,
    ) -> PyResult<Self> {
        let default = moeplace_core::config::AutomaticPlannerPolicy::default().max_cached_shards;
        let shards =
            max_cached_shards.map_or(Ok(default), |shards| count("max_cached_shards", shards))?;
        let shards = NonZeroUsize::new(shards)
            .ok_or_else(|| value_error("max_cached_shards must be at least 1, got 0"))?;
        let top_k = top_k.map(|top_k| count("top_k", top_k)).transpose()?;
        let opened =
            py.detach(|| core::Checkpoint::open(&path, shards, top_k)).map_err(bad_file)?;
        Ok(Self(Arc::new(opened.with_part_order(&part_order).map_err(bad_request)?)))
    }

    /// The model's layers, experts and sizes.
    #[getter]
    fn profile(&self) -> ModelProfile {
        ModelProfile::local(self.0.profile().clone(), self.0.path())
    }

    /// The LRU cache of open shards.
    #[getter]
    fn cache(&self) -> ShardCache {
        ShardCache(Arc::clone(&self.0))
    }

    /// The paths of the files that hold the tensors.
    #[getter]
    fn shards(&self) -> Vec<&std::path::Path> {
        self.0.shards().collect()
    }

    /// The names of all tensors, sorted.
    fn tensor_names(&self) -> Vec<&str> {
        self.0.tensors().iter().map(|tensor| tensor.name.as_str()).collect()
    }

    /// A read-only view of a tensor, without a copy.
    fn tensor<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyUntypedArray>> {
        Viewer::new(py).array(&self.0.view(self.find(name)?).map_err(bad_file)?)
    }

    /// Copies a tensor's bytes into `out`: writable uint8 `[nbytes]`. Unlike a copy from a view, this
    /// leaves no page of the file in the process's resident memory. `direct` is as for `read_into`.
    #[pyo3(signature = (name, out, *, direct=false))]
    fn read_tensor(&self, name: &str, out: &Bound<'_, PyAny>, direct: bool) -> PyResult<()> {
        let (py, tensor) = (out.py(), self.find(name)?);
        let mut out = SlotBuffer::flat(shared_array(out)?, tensor.bytes as usize)?;
        let bytes = out.whole();
        py.detach(|| self.0.read_tensor(tensor, bytes, direct)).map_err(bad_file)
    }

    /// Read-only views of an expert's parts, by their tensors' names on disk.
    fn expert<'py>(
        &self,
        layer: &Bound<'py, PyAny>,
        expert: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let id = ExpertId::new(self.0.profile(), index("layer", layer)?, index("expert", expert)?);
        let views = self.0.fetch(&[id.map_err(bad_request)?]).map_err(bad_file)?;
        Viewer::new(layer.py()).by_name(views.iter().flatten())
    }

    /// For each distinct expert of `routing`, what `expert` returns. Open shards are used first.
    fn fetch<'py>(
        &self,
        layer: &Bound<'py, PyAny>,
        routing: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let (py, layer) = (layer.py(), index("layer", layer)?);
        let ids = arrays::with_routing(&integers("routing", routing)?, |routing| {
            ExpertId::routed(self.0.profile(), layer, &routing).map_err(bad_request)
        })?;
        let (experts, mut viewer) = (PyDict::new(py), Viewer::new(py));
        for (id, views) in ids.iter().zip(self.0.fetch(&ids).map_err(bad_file)?) {
            experts.set_item(id.expert(), viewer.by_name(views.iter())?)?;
        }
        Ok(experts)
    }

    /// The parts of a layer's experts, and where `read_into` puts each in a slot.
    fn expert_layout(&self, layer: &Bound<'_, PyAny>) -> PyResult<Vec<ExpertPart>> {
        let any =
            ExpertId::new(self.0.profile(), index("layer", layer)?, 0).map_err(bad_request)?;
        self.0.layout(any).iter().map(|part| ExpertPart::new(layer.py(), part)).collect()
    }

    /// int32 `[layers, experts]`: how many bytes into a page of 4,096 an expert's slot should start.
    /// A direct read then goes straight into it, without a copy.
    fn direct_leads<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyUntypedArray>> {
        let profile = self.0.profile();
        let fill = |out: &mut [i32]| {
            out.iter_mut().zip(self.0.direct_leads()).for_each(|(out, lead)| *out = lead);
            Ok(())
        };
        Ok(arrays::new_with(py, &[profile.moe_layers.len(), profile.num_experts], fill)?.0)
    }

    /// Copies `loads`, rows (layer, expert, slot), into `out`: writable uint8 `[slots, slot_bytes]`.
    ///
    /// With `wait=False` it returns at once; leave those slots alone until the result's `wait()` has
    /// returned. With `direct=True` it reads past the page cache, where the system can. After an
    /// error, any of the slots may be partly written: cancel the placement.
    #[pyo3(signature = (loads, out, *, wait=true, direct=false))]
    fn read_into(
        &self,
        loads: &Bound<'_, PyAny>,
        out: &Bound<'_, PyAny>,
        wait: bool,
        direct: bool,
    ) -> PyResult<Option<PendingRead>> {
        let (py, profile) = (out.py(), self.0.profile());
        let mut out = SlotBuffer::new(shared_array(out)?, profile.slot_bytes as usize)?;
        let loads = arrays::with_routing(&integers("loads", loads)?, |rows| {
            Loads::new(profile, &rows, out.slots).map_err(bad_request)
        })?;
        if !wait {
            return PendingRead::start(Arc::clone(&self.0), loads, out, direct).map(Some);
        }
        let slots = out.slots_of(&loads);
        py.detach(|| self.0.read(&loads, slots, direct)).map(|()| None).map_err(bad_file)
    }

    fn __repr__(&self) -> String {
        let core::ModelProfile { moe_layers, top_k, num_experts, .. } = self.0.profile();
        let (layers, shards) = (moe_layers.len(), self.0.shards().count());
        format!("<Checkpoint: {layers} MoE layers, top-{top_k} of {num_experts}, {shards} shards>")
    }
}
