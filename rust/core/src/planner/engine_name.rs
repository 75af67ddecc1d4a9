//! The engines that can be planned for.

use crate::config::{RuntimeType, wire_enum};

wire_enum! {
    /// The inference engine that runs a model. The first three use moeplace's expert cache.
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

impl EngineName {
    pub(super) fn of(runtime: RuntimeType) -> Option<Self> {
        match runtime {
            RuntimeType::Sglang => Some(Self::Sglang),
            RuntimeType::Vllm => Some(Self::Vllm),
            RuntimeType::Trtllm => Some(Self::Trtllm),
            RuntimeType::External => None,
        }
    }

    /// The matching [`RuntimeType`]. `None` for the engines that use moeplace's expert cache.
    pub fn runtime(self) -> Option<RuntimeType> {
        match self {
            Self::Transformers | Self::Mlx | Self::Llama => None,
            Self::Sglang => Some(RuntimeType::Sglang),
            Self::Vllm => Some(RuntimeType::Vllm),
            Self::Trtllm => Some(RuntimeType::Trtllm),
        }
    }
}
