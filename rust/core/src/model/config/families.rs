//! Facts about model families that their configurations do not state. The lists hold prefixes of
//! `model_type`.

/// Families whose published checkpoints hold all experts of a layer in one tensor.
pub(super) const STACKED: &[&str] =
    &["gpt_oss", "llama4", "granitemoe", "qwen3_5", "qwen3_vl", "gemma4", "dbrx", "jetmoe"];
/// Families whose feed-forward blocks have two matrices, with no gate.
pub(super) const UNGATED: &[&str] = &["ergo", "nemotron", "nllb", "switch_transformers"];
/// Families with a dense feed-forward block beside the experts of every layer.
pub(super) const DENSE_BESIDE_EXPERTS: &[&str] = &["diffusion_gemma", "doge"];
/// Families whose `mlp` is that dense block, and does not contain the experts.
pub(super) const EXPERTS_OUTSIDE_MLP: &[&str] = &["gemma4", "diffusion_gemma"];
/// Families with one shared expert, and no key that says so.
pub(super) const ONE_SHARED_EXPERT: &[&str] = &["llama4", "hunyuan_v1_moe"];
/// Families that gate attention's output with a projection of the layer's input.
pub(super) const GATED_ATTENTION: &[&str] =
    &["qwen3_next", "qwen3_5", "qwen4", "afmoe", "minicpm5", "hy_v4"];
/// Families whose output head is tied to the embeddings, unless the configuration says otherwise.
pub(super) const TIED: &[&str] =
    &["gemma4", "diffusion_gemma", "ernie4_5", "lfm2", "jetmoe", "nllb", "switch_transformers"];

/// The MoE types of transformers 5.27. A test compares each one's estimate with its real size.
const IN_TRANSFORMERS: &str = "
    afmoe aria axk1 axk2 bailing_hybrid beam cohere2_moe dbrx deepseek_ocr2 deepseek_v2 deepseek_v3
    deepseek_v32 deepseek_v4 diffusion_gemma doge dots1 dots3_note ergo ernie4_5_moe ernie4_5_vl_moe
    exaone_moe flex_olmo flint gemma4 glm4_moe glm4_moe_lite glm4v_moe glm5_next glm_moe_dsa gpt_oss
    granitemoe granitemoe_swa granitemoehybrid granitemoeshared hunyuan_v1_moe hy_v3 hy_v4 hy_v4_vl
    inkling inkling2 inkling2_loop inkling_mm_model jamba jetmoe kimi_k25 kimi_linear kolibri1
    kolibri1_1 laguna lara_mini lfm2_moe llama4 longcat_flash mellum mimo_v2_flash minicpm5_moe
    minimax minimax_m2 minimax_m3_vl mistral3 mistral4 mistral_large4 mixtral muse_spark
    nemo_speechlm nemotron_h nemotron_h_omni nllb-moe olmoe openai_privacy_filter param2moe phimoe
    qwen2_moe qwen3_5_moe qwen3_moe qwen3_next qwen3_omni_moe qwen3_omni_moe_thinker qwen3_vl_moe
    qwen4_exp qwen4_moe sarvam_mla sarvam_moe solar_open step3p5 step3p7 switch_transformers
    unlimited_ocr zaya";

/// Whether transformers has this type, or it is the text model of one that it has.
pub(crate) fn is_in_transformers(model_type: &str) -> bool {
    let name = model_type.trim_end_matches("_text");
    IN_TRANSFORMERS.split_whitespace().any(|known| known == name)
}

/// Whether the estimate has been checked against a real model of this type.
pub(super) fn is_checked(model_type: &str) -> bool {
    is_in_transformers(model_type) || model_type.starts_with("llada2")
}
