//! `ModelProfile`, and what `moeplace.hub` needs to make one from files that are elsewhere.

use std::collections::BTreeSet;
use std::hash::{Hash, Hasher};
use std::path::{Path, PathBuf};

use moeplace_core::checkpoint::{self as core, FileStart};
use moeplace_core::model;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyString};

use crate::arguments::{value_error, wrong_type};
use crate::errors::bad_file;

/// The Python function that is tried for a source that is not a path here.
static REMOTE_LOADER: PyOnceLock<Py<PyAny>> = PyOnceLock::new();

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<ModelProfile>()?;
    module.add_function(wrap_pyfunction!(set_remote_loader, module)?)?;
    module.add_function(wrap_pyfunction!(choose_files, module)?)?;
    module.add_function(wrap_pyfunction!(header_goes_on, module)?)?;
    module.add_function(wrap_pyfunction!(profile_from_headers, module)?)
}

/// A model's layers, and how many bytes they take. Profiles compare by all but their `name`.
#[pyclass(module = "moeplace", frozen, eq, hash)]
pub struct ModelProfile {
    pub sizes: model::ModelProfile,
    /// The model's path, or its id on the Hub; `None` if it came from a configuration alone.
    #[pyo3(get)]
    name: Option<String>,
}

impl PartialEq for ModelProfile {
    fn eq(&self, other: &Self) -> bool {
        self.sizes == other.sizes
    }
}

impl Hash for ModelProfile {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.sizes.hash(state);
    }
}

impl ModelProfile {
    /// The profile of what is at `path`. Engines take a GGUF file, or else a folder.
    pub fn local(sizes: model::ModelProfile, path: &Path) -> Self {
        let is_folder = path.is_dir();
        let is_gguf = sizes.storage == model::Storage::Gguf
            && path.extension().is_none_or(|end| end != "json");
        let path = std::path::absolute(path).ok().filter(|_| !sizes.estimated);
        let model = path
            .as_deref()
            .and_then(|path| if is_folder || is_gguf { Some(path) } else { path.parent() });
        Self { name: model.map(|path| path.to_string_lossy().into_owned()), sizes }
    }
}

#[pymethods]
impl ModelProfile {
    /// The model's own number for each layer that has routed experts, without MTP layers.
    #[getter]
    fn moe_layers(&self) -> &[usize] {
        &self.sizes.moe_layers
    }

    /// Routed experts in each of those layers.
    #[getter]
    fn num_experts(&self) -> usize {
        self.sizes.num_experts
    }

    /// Experts routed for each token.
    #[getter]
    fn top_k(&self) -> usize {
        self.sizes.top_k
    }

    /// All layers, dense ones too, but without MTP layers.
    #[getter]
    fn num_layers(&self) -> usize {
        self.sizes.num_layers
    }

    /// How many multi-token prediction layers there are.
    #[getter]
    fn mtp_layers(&self) -> usize {
        self.sizes.mtp_layers
    }

    /// The size of all tensors.
    #[getter]
    fn total_bytes(&self) -> u64 {
        self.sizes.total_bytes
    }

    /// For each MoE layer, the size of one expert, with its scales and biases.
    #[getter]
    fn expert_bytes(&self) -> &[u64] {
        &self.sizes.expert_bytes
    }

    /// Room for any one expert, with its parts aligned.
    #[getter]
    fn slot_bytes(&self) -> u64 {
        self.sizes.slot_bytes
    }

    /// For each of the `num_layers`, its size without its routed experts.
    #[getter]
    fn layer_bytes(&self) -> &[u64] {
        &self.sizes.layer_bytes
    }

    /// The size of all MTP tensors, their experts included.
    #[getter]
    fn mtp_bytes(&self) -> u64 {
        self.sizes.mtp_bytes
    }

    /// The longest request that the model takes, if that is known.
    #[getter]
    fn max_context_tokens(&self) -> Option<u64> {
        self.sizes.max_context_tokens
    }

    /// Whether the sizes come from a configuration, rather than from the tensors' headers.
    #[getter]
    fn estimated(&self) -> bool {
        self.sizes.estimated
    }

    /// The profile of a local checkpoint, of a model on the Hub, or of a bare `config.json`, which
    /// gives an estimate. It never reads weights.
    #[staticmethod]
    fn load<'py>(source: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let (py, expected) = (source.py(), "a path, or a model's id on the Hub");
        let path: PathBuf = source.extract().map_err(|_| wrong_type("source", expected, source))?;
        if source.is_instance_of::<PyString>()
            && !path.exists()
            && let Some(loader) = REMOTE_LOADER.get(py)
            && let profile = loader.bind(py).call1((source,))?
            && !profile.is_none()
        {
            return Ok(profile);
        }
        let sizes = py.detach(|| model::ModelProfile::load(&path)).map_err(bad_file)?;
        Ok(Bound::new(py, Self::local(sizes, &path))?.into_any())
    }

    /// Every field by name, as plain values.
    fn to_dict<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let json = serde_json::to_string(&self.sizes).map_err(value_error)?;
        let fields = py.import("json")?.call_method1("loads", (json,))?.cast_into::<PyDict>()?;
        fields.set_item("name", &self.name)?;
        Ok(fields)
    }

    /// The reverse of `to_dict`.
    #[staticmethod]
    fn from_dict(fields: &Bound<'_, PyDict>) -> PyResult<Self> {
        let fields = fields.copy()?;
        let name = fields.call_method1("pop", ("name", None::<&str>))?.extract()?;
        let json = fields.py().import("json")?.call_method1("dumps", (fields,))?;
        let sizes = model::ModelProfile::from_json(json.extract()?).map_err(value_error)?;
        Ok(Self { sizes, name })
    }

    /// A copy with some fields changed, for an engine whose weights differ from those on disk.
    #[pyo3(signature = (**changes))]
    fn replace(&self, py: Python<'_>, changes: Option<&Bound<'_, PyDict>>) -> PyResult<Self> {
        let fields = self.to_dict(py)?;
        changes.map(|changes| fields.update(changes.as_mapping())).transpose()?;
        Self::from_dict(&fields)
    }

    /// The profile of an engine that loads no MTP layers, and whose other weights have these sizes.
    fn _as_held(&self, outside_bytes: u64, layer_bytes: Vec<u64>) -> PyResult<Self> {
        let sizes = self.sizes.as_held(outside_bytes, layer_bytes).map_err(value_error)?;
        Ok(Self { sizes, name: self.name.clone() })
    }

    fn __reduce__<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<(Bound<'py, PyAny>, (Bound<'py, PyDict>,))> {
        Ok((py.get_type::<Self>().getattr("from_dict")?, (self.to_dict(py)?,)))
    }

    fn __repr__(&self) -> String {
        let model::ModelProfile { moe_layers, top_k, num_experts, total_bytes, .. } = &self.sizes;
        let (layers, about) =
            (moe_layers.len(), if self.sizes.estimated { "an estimated " } else { "" });
        format!(
            "<ModelProfile: {layers} MoE layers, top-{top_k} of {num_experts}, {about}{total_bytes} bytes>"
        )
    }
}

/// Names the function that `ModelProfile.load` tries for text that is no path here. It returns a
/// profile, or `None` to have the text taken as a path after all.
#[pyfunction]
fn set_remote_loader(loader: &Bound<'_, PyAny>) {
    REMOTE_LOADER.get_or_init(loader.py(), || loader.clone().unbind());
}

/// Of a `model`'s files, the names of its index, or else of all its shards.
#[pyfunction]
fn choose_files(model: &str, names: BTreeSet<String>) -> PyResult<Vec<String>> {
    core::choose_files(model.as_ref(), names).map_err(bad_file)
}

/// Whether the header of a file of `size` bytes is longer than this `start` of it.
#[pyfunction]
fn header_goes_on(size: u64, start: &[u8]) -> bool {
    FileStart { name: "".as_ref(), len: size, bytes: start }.is_too_short()
}

/// A profile from a `config.json` and, for each file, its name, size and first bytes.
#[pyfunction]
#[allow(clippy::needless_pass_by_value, reason = "PyO3 extracts lists by value")]
fn profile_from_headers(
    name: String,
    config: Option<&[u8]>,
    files: Vec<(PathBuf, u64, PyBackedBytes)>,
) -> PyResult<ModelProfile> {
    let starts: Vec<_> =
        files.iter().map(|(name, len, bytes)| FileStart { name, len: *len, bytes }).collect();
    let sizes =
        model::ModelProfile::from_headers(name.as_ref(), config, &starts).map_err(bad_file)?;
    Ok(ModelProfile { sizes, name: Some(name) })
}
