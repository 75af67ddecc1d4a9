//! Finds the configuration keys that the estimate did not read and that may affect a size, so that
//! it can warn about them.

use serde_json::Value;

use super::section::Config;

/// A key with one of these words is about training, sampling, positions or scaling.
const HARMLESS_WORDS: &str = "
    act activation alpha architectures aux beta bias cache capacity clip coef comment combine
    deterministic dropout eps epsilon floor fp32 func function id id2label impl implementation init
    initializer interleave is jitter kernels label2id layerdrop limit limits logit logits loss map
    method mup name norm normalize output overlap path pdrop penalty policy position problem qk
    renormalize rescale residual return rmsnorm rope rotary routing sample scale scaling scan score
    scoring seed selection sink softcap softcapping step strategy temperature theta time token top
    topk tp training unsloth version";
/// A key with one of these words may affect a size, even if it also has a harmless word.
const SIZE_WORDS: &str = "dim heads hidden layers n num rank size width";
/// Keys that are harmless whatever their words: they follow from other keys, or describe nothing
/// large.
const HARMLESS_KEYS: &str = "
    attn_temperature_tuning attention_multiplier block_size cca_time0 cca_time1 chain_hidden_post_norm
    chunk_size chunk_size_feed_forward conv_kernel_size d_rel embedding_multiplier ep_size expand
    gating global_attention_every_n_layers global_attn_every_n_layers hc_count hc_lowrank
    hc_magnitude hc_mult hc_sinkhorn_iters head_dim hidden_act hidden_activation hidden_dropout
    index_n_heads initial_context_length keep_window_size kda_lower_bound kda_safe_gate
    linear_lower_bound log_scaling_n_floor logits_mup_width_multiplier make_ngram_vocab_size_divisible_by
    mamba_chunk_size mamba_d_head mamba_dt_rank mamba_hidden_act mamba_n_heads mamba_ssm_dtype
    max_length max_window_layers mlp_hidden_act moe_apply_router_weight_on_input
    mtp_hidden_states_first mtp_layers_block_type n_group num_beams num_expert_group
    num_hash_layers num_key_value_heads num_logits_to_keep number_of_conv_states
    output_hidden_states ple_conv_kernel_size ple_embed_dim qk_head_dim query_pre_attn_scalar rel_extent
    rotary_dim router_dtype short_conv_kernel_size split_ngram_parts unpadded_vocab_size
    use_bidirectional_attention use_mambapy using_split_qkv_in_self_attention v_head_dim
    vocab_size_per_layer_input heads_per_ngram ngram_size ngram_vocab_size_base";

/// The keys of the `config`'s own section that are set but were never looked up. Call it once all
/// reading is done.
pub(super) fn unread(config: Config<'_>) -> Vec<&str> {
    let seen_keys = config.seen_keys.borrow();
    let entries = config.section.as_object().into_iter().flatten();
    let unread =
        entries.filter(|(key, value)| is_in_use(value) && !seen_keys.contains(key.as_str()));
    unread.map(|(key, _)| key.as_str()).collect()
}

/// A value of null, zero or an empty collection turns a feature off.
fn is_in_use(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
        Value::Bool(_) | Value::String(_) => true,
    }
}

pub(super) fn may_change_a_size(key: &str) -> bool {
    !key.starts_with('_')
        && !HARMLESS_KEYS.split_whitespace().any(|known| known == key)
        && (has_word(key, SIZE_WORDS) || !has_word(key, HARMLESS_WORDS))
}

pub(super) fn may_change_the_kv_cache(key: &str) -> bool {
    may_change_a_size(key) && has_word(key, "attention attn compress kv sliding swa window")
}

fn has_word(key: &str, words: &str) -> bool {
    words.split_whitespace().any(|word| key.split('_').any(|own| own == word))
}
