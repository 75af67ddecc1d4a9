"""Estimates from a bare configuration, against the weights that transformers makes for it."""

import copy
import re
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from transformers.models.auto.configuration_auto import model_type_to_module_name

from moeplace import Hardware, ModelProfile, plan
from moeplace.hf import skeleton
from moeplace.hf.sources import are_experts_only_joined

ROUTED = {"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6}
GEMMA = {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
QWEN4 = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256}
QWEN4 |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
QWEN4 |= {"ple_layer_ids": [2], "eos_token_id": 1}
DBRX = {"d_model": 6144, "attn_config": {"kv_n_heads": 8, "rope_theta": 1e4}}
DBRX |= {"ffn_config": {"ffn_hidden_size": 10752, "moe_num_experts": 16, "moe_top_k": 4}}
# The defaults of these types are dense, or lack something that the model needs.
SETTINGS = {
    "dbrx": DBRX,
    "deepseek_ocr2": {"text_config": ROUTED | {"mlp_layer_types": ["dense"] + ["sparse"] * 31}},
    "deepseek_v2": ROUTED,
    "diffusion_gemma": {"text_config": GEMMA},
    "doge": {"is_moe": True},
    "dots1": ROUTED,
    "gemma4": {"text_config": GEMMA | {"enable_moe_block": True, "hidden_size_per_layer_input": 0}},
    "gemma4_text": GEMMA | {"enable_moe_block": True},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 64, "moe_topk": 8},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "qwen3_omni_moe": {
        "talker_config": {
            "text_config": {"shared_expert_intermediate_size": 768},
            "spatial_merge_size": 2,
        }
    },
    "qwen4_exp": {"text_config": QWEN4},
    "qwen4_exp_text": QWEN4,
}
# These have keys that the estimate does not read, and so a warning that names them.
WITH_UNKNOWN_KEYS = {
    *("axk2", "cohere2_moe", "deepseek_v4", "gemma4"),
    *("gemma4_text", "glm5_next", "glm5_next_text", "glm_moe_dsa"),
    *("hy_v4", "hy_v4_vl", "hy_v4_vl_text", "inkling2"),
    *("inkling2_loop", "inkling2_loop_text", "inkling2_text", "kolibri1_1"),
    *("minimax_m3_vl", "minimax_m3_vl_text", "mistral_large4", "mistral_large4_text"),
    *("nllb-moe", "switch_transformers", "zaya"),
}
AUTO_CLASSES = ["ForMultimodalLM", "ForImageTextToText", "ForCausalLM", "ForSeq2SeqLM", ""]


def auto_class(config_class):
    classes = (getattr(transformers, f"AutoModel{name}") for name in AUTO_CLASSES)
    return next((auto for auto in classes if config_class in auto._model_mapping), None)


def moe_types():
    """Every model type with a count of experts in its own configuration or its text model's."""
    models = Path(transformers.__file__).with_name("models")
    sources = {}
    for kind in transformers.CONFIG_MAPPING:
        files = (models / model_type_to_module_name(kind)).glob("configuration_*.py")
        sources[kind] = "".join(file.read_text() for file in files)
    counted = {kind for kind, text in sources.items() if re.search(r"_experts\b", text)}
    names = "|".join(counted)
    wrappers = {kind for kind, text in sources.items() if re.search(f'"({names})"', text)}
    for kind in sorted(counted | wrappers):
        # A draft model for Gemma 4 cannot be made alone.
        if auto_class(transformers.CONFIG_MAPPING[kind]) and kind != "gemma4_assistant":
            settings = SETTINGS.get(kind, {})
            config = transformers.AutoConfig.for_model(kind, dtype="bfloat16", **settings)
            if re.search(r'_experts": [1-9]', config.to_json_string(use_diff=False)):
                yield kind, config


with warnings.catch_warnings(action="ignore"):
    CONFIGS = dict(moe_types())


pytestmark = pytest.mark.filterwarnings("ignore")


def estimate(kind, folder):
    CONFIGS[kind].save_pretrained(folder)
    return ModelProfile.load(folder / "config.json")


@pytest.mark.parametrize("kind", CONFIGS)
def test_an_estimate_is_within_2_percent(kind, tmp_path):
    profile, config = estimate(kind, tmp_path), copy.deepcopy(CONFIGS[kind])
    with torch.device("meta"):
        model = auto_class(type(config)).from_config(config, dtype=torch.bfloat16)
    # transformers does not build the layers for multi-token prediction.
    estimated = profile.total_bytes - profile.mtp_bytes
    assert estimated == pytest.approx(2 * model.num_parameters(), rel=0.02)
    assert len(profile.warnings) == (kind in WITH_UNKNOWN_KEYS)
    assert all("keys are not understood" in warning for warning in profile.warnings)


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_plan_has_a_command_just_if_the_back_end_takes_the_model(kind, tmp_path):
    profile = estimate(kind, tmp_path)
    try:
        empty = skeleton.build(kind, copy.deepcopy(CONFIGS[kind]), torch.bfloat16)
        runs = are_experts_only_joined(empty.model, list(empty.experts))
    except ValueError:
        runs = False
    made = plan(profile, hardware=Hardware(device_free_bytes=0, host_free_bytes="99T"))
    refusals = [reason for reason in made.explanation if reason.code == "model_not_runnable"]
    assert bool(refusals) == (not runs or profile.to_dict()["lookup_bytes"] > 0)
