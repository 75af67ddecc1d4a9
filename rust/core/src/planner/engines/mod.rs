//! What the planner knows of each engine. `docs/planning.md` names their versions.
//!
//! An engine is one file that implements [`Engine`]. The trait has no default methods, so that a
//! new engine cannot take on another's answers unnoticed. The other files here are parts that
//! several engines are built from.

mod flags;
mod llama;
mod mlx;
mod offload;
mod pooled;
mod sglang;
mod transformers;
mod trtllm;
mod vllm;

pub use flags::Flags;
pub(super) use sglang::BOOTSTRAP_PORT;

use super::headroom::Need;
use super::speed::{Pace, Traffic};
use super::{Hardware, Job, Layout, Misses, Plan, PlanError, Reason, Request, Tier, Usage};
use crate::config::{RuntimeType, wire_enum};
use crate::model::{ModelProfile, Quantization, Storage};

wire_enum! {
    /// What runs a model. The first three run it with moeplace's cache.
    EngineName as "engine" {
        /// `moeplace.hf`.
        Transformers = "transformers" | "hf",
        /// `moeplace.mlx`.
        Mlx = "mlx" | "mlx-lm",
        /// llama.cpp, with moeplace's plug-in if the model does not fit.
        Llama = "llama.cpp" | "llama" | "llamacpp" | "llama-cpp",
        /// SGLang.
        Sglang = "sglang",
        /// vLLM.
        Vllm = "vllm",
        /// TensorRT-LLM.
        Trtllm = "trtllm" | "tensorrt-llm",
    }
}

pub(super) trait Engine: Sync {
    /// Why it cannot run a model, whatever the memory.
    fn refusal(&self, profile: &ModelProfile, request: &Request) -> Option<String>;

    /// The part of a machine that it uses.
    fn usable(&self, hardware: &Hardware) -> Hardware;

    /// What it takes of a `tier` beside weights and the KV cache. The model `computes` there, or not.
    fn need(&self, tier: Tier, computes: bool) -> Need;

    /// The model's sizes once it is loaded, if it converts the weights.
    fn converted(&self, profile: &ModelProfile, hardware: &Hardware) -> Option<ModelProfile>;

    /// Whether MTP layers may be planned for.
    fn can_draft(&self, request: &Request) -> bool;

    /// Keys, values and recurrent states.
    fn kv_bytes(&self, job: &Job<'_>, draft_tokens: usize) -> u64;

    /// Its layouts whose slowest tier is that of `base`, best first; or why it has none. It is not
    /// asked for the layout in which everything is resident.
    fn layouts(&self, job: &Job<'_>, base: Layout) -> Result<Vec<Layout>, &'static str>;

    /// What a layout costs.
    fn usage(&self, job: &Job<'_>, layout: &Layout) -> Usage;

    /// What its users should know about a layout.
    fn notes(&self, job: &Job<'_>, layout: &Layout) -> Vec<Reason>;

    /// Flags that follow from the model, which a plan does not hold. They are stored in the plan.
    fn settings(&self, job: &Job<'_>, layout: &Layout) -> Flags;

    /// The flags that follow from a plan, or `None` if it takes no flags.
    fn flags(&self, plan: &Plan) -> Option<Flags>;

    /// The words of its command that come before the flags.
    fn command(&self, plan: &Plan) -> Vec<String>;

    /// What decoding one token reads.
    fn traffic(&self, plan: &Plan, profile: &ModelProfile, misses: Misses) -> Traffic;

    /// How near it comes to a machine's rates.
    fn pace(&self, plan: &Plan) -> Pace;
}

impl EngineName {
    /// The engine of a `runtime`. Without one, the model's files choose.
    pub fn choose(runtime: Option<RuntimeType>, profile: &ModelProfile) -> Result<Self, PlanError> {
        Ok(match runtime {
            None if profile.storage == Storage::Gguf => Self::Llama,
            None if profile.quantization == Some(Quantization::Mlx) => Self::Mlx,
            None => Self::Transformers,
            Some(runtime) => Self::of(runtime).ok_or_else(|| {
                let cause = "is an API elsewhere, so it has no local memory to plan";
                PlanError::Impossible(format!("the {runtime} runtime {cause}"))
            })?,
        })
    }

    pub(super) fn of(runtime: RuntimeType) -> Option<Self> {
        match runtime {
            RuntimeType::Sglang => Some(Self::Sglang),
            RuntimeType::Vllm => Some(Self::Vllm),
            RuntimeType::Trtllm => Some(Self::Trtllm),
            RuntimeType::External => None,
        }
    }

    /// `None` for the engines that run with moeplace's cache.
    pub fn runtime(self) -> Option<RuntimeType> {
        match self {
            Self::Transformers | Self::Mlx | Self::Llama => None,
            Self::Sglang => Some(RuntimeType::Sglang),
            Self::Vllm => Some(RuntimeType::Vllm),
            Self::Trtllm => Some(RuntimeType::Trtllm),
        }
    }

    pub(super) fn engine(self) -> &'static dyn Engine {
        match self {
            Self::Transformers => &transformers::Transformers,
            Self::Mlx => &mlx::Mlx,
            Self::Llama => &llama::Llama,
            Self::Sglang => &sglang::Sglang,
            Self::Vllm => &vllm::Vllm,
            Self::Trtllm => &trtllm::Trtllm,
        }
    }
}

/// Why a GPU serving engine that loads a folder of safetensors cannot take a model.
fn foreign_files(profile: &ModelProfile, request: &Request) -> Option<String> {
    let cause = if profile.storage == Storage::Gguf {
        "it is a GGUF file, and that engine is planned only for safetensors"
    } else if profile.quantization == Some(Quantization::Mlx) {
        "it is quantised for MLX"
    } else if request.hub.as_ref().is_some_and(|hub| !hub.path.is_empty()) {
        "that engine takes only the top folder of a model on the Hub, so download this one first"
    } else {
        return None;
    };
    Some(cause.into())
}

impl Plan {
    /// A plan that names no engine is from a release in which the runtime alone decided.
    pub fn engine_name(&self) -> EngineName {
        self.engine.or(self.runtime.and_then(EngineName::of)).unwrap_or(EngineName::Transformers)
    }

    /// The engine's flags for offload, memory, role and drafting.
    pub fn launch_args(&self) -> Result<Vec<String>, PlanError> {
        let flags = self.engine_name().engine().flags(self).ok_or(PlanError::NoFlags)?;
        Ok(flags.after(&self.settings).words())
    }

    /// The whole command that follows this plan.
    pub fn launch_command(&self) -> Result<Vec<String>, PlanError> {
        if let Some(reason) = self.explanation.iter().find(|reason| reason.code == NOT_RUNNABLE) {
            return Err(PlanError::Impossible(reason.detail.clone()));
        }
        let command = self.engine_name().engine().command(self);
        Ok([command, self.launch_args().unwrap_or_default()].concat())
    }

    /// The model as engines take it: a path, or the id of a repository.
    fn model_word(&self) -> String {
        let repository = self.hub.as_ref().map(|hub| &hub.repository);
        repository.or(self.model.as_ref()).map_or("MODEL".into(), Clone::clone)
    }
}

/// The code of the warning that a plan has no command.
pub(super) const NOT_RUNNABLE: &str = "model_not_runnable";
