//! `ModelProfile`.

use std::ffi::CString;
use std::hash::{Hash, Hasher};
use std::path::{Path, PathBuf};

use moeplace_core::config::WireEnum;
use moeplace_core::model::{self, Doubt};
use pyo3::exceptions::PyUserWarning;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::hub::ask_hub;
use crate::arguments::{value_error, wrong_type};
use crate::errors::bad_file;

/// Other doubts are about the sizes alone, and are left to a plan's explanation.
pub fn warn_of_missing_tensors(
    py: Python<'_>,
    path: &Path,
    profile: &model::ModelProfile,
) -> PyResult<()> {
    let mut missing =
        profile.warnings.iter().filter(|warning| warning.code == Doubt::TensorsMissing);
    missing.try_for_each(|warning| {
        let text =
            CString::new(format!("{}: {}", path.display(), warning.detail).replace('\0', ""))?;
        PyErr::warn(py, &py.get_type::<PyUserWarning>(), &text, 1)
    })
}

/// A model's layers, and how many bytes they take. Profiles compare by all but their `name`.
#[pyclass(module = "moeplace", frozen, eq, hash)]
pub struct ModelProfile {
    pub sizes: model::ModelProfile,
    /// The model's path, or its id on the Hub; `None` if it came from a configuration alone.
    #[pyo3(get)]
    pub name: Option<String>,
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
    /// `entry` is the path that engines take for the model.
    pub fn local(sizes: model::ModelProfile, entry: Option<&Path>) -> Self {
        Self { name: entry.map(|path| path.to_string_lossy().into_owned()), sizes }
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

    /// How the experts are stored: "numbered" or "stacked" in safetensors, or "gguf".
    #[getter]
    fn storage(&self) -> &'static str {
        self.sizes.storage.wire_name()
    }

    /// The format of a quantised safetensors model's experts, such as "fp8" or "mlx".
    #[getter]
    fn quantization(&self) -> Option<&'static str> {
        self.sizes.quantization.map(WireEnum::wire_name)
    }

    /// Whether it was quantised or converted for MLX, so that no other engine can load it.
    #[getter]
    fn is_for_mlx(&self) -> bool {
        self.sizes.is_for_mlx
    }

    /// Experts that return their input, and need no slot. Their ids follow those of the real ones.
    #[getter]
    fn identity_experts(&self) -> usize {
        self.sizes.identity_experts
    }

    /// What may be wrong with these figures.
    #[getter]
    fn warnings(&self) -> Vec<&str> {
        self.sizes.warnings.iter().map(|warning| warning.detail.as_str()).collect()
    }

    /// The profile of a local checkpoint, of a model on the Hub, or of a bare `config.json`, which
    /// gives an estimate. It never reads weights.
    #[staticmethod]
    fn load<'py>(source: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let (py, expected) = (source.py(), "a path, or a model's id on the Hub");
        let path: PathBuf = source.extract().map_err(|_| wrong_type("source", expected, source))?;
        if let Some(profile) = ask_hub("load_profile", source)? {
            return Ok(profile);
        }
        let (sizes, entry) = py.detach(|| model::ModelProfile::load(&path)).map_err(bad_file)?;
        warn_of_missing_tensors(py, &path, &sizes)?;
        Ok(Bound::new(py, Self::local(sizes, entry.as_deref()))?.into_any())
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
