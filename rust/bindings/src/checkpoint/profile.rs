//! The Python class `ModelProfile`.

use std::ffi::CString;
use std::hash::{Hash, Hasher};
use std::path::{Path, PathBuf};

use moeplace_core::config::WireEnum;
use moeplace_core::model::{self, WarningCode};
use pyo3::exceptions::PyUserWarning;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::hub::ask_hub;
use crate::arguments::{value_error, wrong_type};
use crate::errors::bad_file;

/// Issues a Python warning if tensors are missing, misplaced or not cached. A profile's other
/// warnings concern only its sizes, and are left to a plan's explanation.
pub fn warn_of_tensors(py: Python<'_>, path: &Path, profile: &model::ModelProfile) -> PyResult<()> {
    let codes =
        [WarningCode::TensorsMissing, WarningCode::StaleIndex, WarningCode::UncachedExperts];
    let mut shown = profile.warnings.iter().filter(|warning| codes.contains(&warning.code));
    shown.try_for_each(|warning| {
        let text =
            CString::new(format!("{}: {}", path.display(), warning.detail).replace('\0', ""))?;
        PyErr::warn(py, &py.get_type::<PyUserWarning>(), &text, 1)
    })
}

/// A model's layers and their sizes in bytes: what the planner needs to know about it.
///
/// Get one from `ModelProfile.load` or `Checkpoint.profile`. Equality ignores `name`.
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
    /// The model's own index of each layer that has routed experts. Multi-token prediction (MTP)
    /// layers are not included.
    #[getter]
    fn moe_layers(&self) -> &[usize] {
        &self.sizes.moe_layers
    }

    /// The number of routed experts in each MoE layer.
    #[getter]
    fn num_experts(&self) -> usize {
        self.sizes.num_experts
    }

    /// The number of experts that a token is routed to in each MoE layer.
    #[getter]
    fn top_k(&self) -> usize {
        self.sizes.top_k
    }

    /// The number of layers, dense ones included. Multi-token prediction layers are not counted.
    #[getter]
    fn num_layers(&self) -> usize {
        self.sizes.num_layers
    }

    /// The number of multi-token prediction (MTP) layers, which speculative decoding uses.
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

    /// The size of a slot: enough for the largest expert, with its parts aligned.
    #[getter]
    fn slot_bytes(&self) -> u64 {
        self.sizes.slot_bytes
    }

    /// For each of the `num_layers`, its size without its routed experts.
    #[getter]
    fn layer_bytes(&self) -> &[u64] {
        &self.sizes.layer_bytes
    }

    /// The size of all multi-token prediction (MTP) tensors, their experts included.
    #[getter]
    fn mtp_bytes(&self) -> u64 {
        self.sizes.mtp_bytes
    }

    /// The model's maximum context length in tokens, or `None` if it is unknown.
    #[getter]
    fn max_context_tokens(&self) -> Option<u64> {
        self.sizes.max_context_tokens
    }

    /// Whether the sizes come from a configuration, rather than from the tensors' headers.
    #[getter]
    fn estimated(&self) -> bool {
        self.sizes.estimated
    }

    /// How the experts are stored: "numbered" (safetensors, with tensors for each expert),
    /// "stacked" (safetensors, with a layer's experts in one tensor) or "gguf".
    #[getter]
    fn storage(&self) -> &'static str {
        self.sizes.storage.wire_name()
    }

    /// The format of a quantised safetensors model's experts, such as "fp8" or "mlx". `None` for
    /// GGUF, and for a model that is not quantised.
    #[getter]
    fn quantization(&self) -> Option<&'static str> {
        self.sizes.quantization.map(WireEnum::wire_name)
    }

    /// Whether it was quantised or converted for MLX, so that no other engine can load it.
    #[getter]
    fn is_for_mlx(&self) -> bool {
        self.sizes.is_for_mlx
    }

    /// The number of experts that only return their input, and so need no slot. Their ids follow
    /// those of the real experts.
    #[getter]
    fn identity_experts(&self) -> usize {
        self.sizes.identity_experts
    }

    /// Messages that say why these sizes may be wrong. Usually empty.
    #[getter]
    fn warnings(&self) -> Vec<&str> {
        self.sizes.warnings.iter().map(|warning| warning.detail.as_str()).collect()
    }

    /// Returns the profile of a model, without reading its weights.
    ///
    /// `source` is the path of a checkpoint, the id of a model on the Hugging Face Hub, or the path
    /// of a `config.json` alone, from which the sizes are estimated.
    #[staticmethod]
    fn load<'py>(source: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let (py, expected) = (source.py(), "a path, or a model's id on the Hub");
        let path: PathBuf = source.extract().map_err(|_| wrong_type("source", expected, source))?;
        if let Some(profile) = ask_hub("load_profile", source)? {
            return Ok(profile);
        }
        let (sizes, entry) = py.detach(|| model::ModelProfile::load(&path)).map_err(bad_file)?;
        warn_of_tensors(py, &path, &sizes)?;
        Ok(Bound::new(py, Self::local(sizes, entry.as_deref()))?.into_any())
    }

    /// Like `load`, for the files that mlx-lm loads. It leaves warnings to `Checkpoint._for_mlx`.
    #[staticmethod]
    fn _load_for_mlx<'py>(source: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        if let Some(profile) = ask_hub("load_mlx_profile", source)? {
            return Ok(profile);
        }
        let (py, path): (_, PathBuf) = (source.py(), source.extract()?);
        let (sizes, entry) =
            py.detach(|| model::ModelProfile::load_for_mlx(&path)).map_err(bad_file)?;
        Ok(Bound::new(py, Self::local(sizes, entry.as_deref()))?.into_any())
    }

    /// Returns every field by name, as values that JSON can hold.
    fn to_dict<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let json = serde_json::to_string(&self.sizes).map_err(value_error)?;
        let fields = py.import("json")?.call_method1("loads", (json,))?.cast_into::<PyDict>()?;
        fields.set_item("name", &self.name)?;
        Ok(fields)
    }

    /// Builds a profile from what `to_dict` returned. Raises `ValueError` if the fields are
    /// inconsistent.
    #[staticmethod]
    fn from_dict(fields: &Bound<'_, PyDict>) -> PyResult<Self> {
        let fields = fields.copy()?;
        let name = fields.call_method1("pop", ("name", None::<&str>))?.extract()?;
        let json = fields.py().import("json")?.call_method1("dumps", (fields,))?;
        let sizes = model::ModelProfile::from_json(json.extract()?).map_err(value_error)?;
        Ok(Self { sizes, name })
    }

    /// Returns a copy with the given fields changed, such as for an engine whose weights differ in
    /// size from those on disk.
    #[pyo3(signature = (**changes))]
    fn replace(&self, py: Python<'_>, changes: Option<&Bound<'_, PyDict>>) -> PyResult<Self> {
        let fields = self.to_dict(py)?;
        changes.map(|changes| fields.update(changes.as_mapping())).transpose()?;
        Self::from_dict(&fields)
    }

    /// Returns the profile of the model as an engine holds it: without MTP layers, with
    /// `layer_bytes` of non-expert weights in the layers, and with `outside_bytes` outside them.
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
