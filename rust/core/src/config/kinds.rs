//! The base enums: the serving engine, a worker's role, and whether a call may move experts.

use super::wire_enum;

wire_enum! {
    /// The engine that serves a model.
    #[derive(Default)]
    RuntimeType as "runtime type" {
        /// SGLang.
        #[default]
        Sglang = "sglang",
        /// vLLM.
        Vllm = "vllm",
        /// TensorRT-LLM.
        Trtllm = "trtllm" | "tensorrt-llm",
        /// An OpenAI-compatible API, not local inference.
        External = "external",
    }
}

wire_enum! {
    /// A worker's role in disaggregated serving.
    #[derive(Default)]
    WorkerType as "worker type" {
        /// Runs both prompts and generation.
        #[default]
        Regular = "regular",
        /// The prompt half of prefill/decode disaggregation.
        Prefill = "prefill",
        /// The generating half of prefill/decode disaggregation.
        Decode = "decode",
    }
}

wire_enum! {
    /// Whether a call may change which experts are resident.
    MoEExecMode as "MoE execution mode" {
        /// Keep the current placement.
        Reuse = "reuse",
        /// Recompute the placement from this step's routing.
        Refresh = "refresh",
    }
}
