"""Estimates from a bare configuration, against the weights that transformers makes for it."""

import pytest
import torch
import transformers

import tiny
from moeplace import ModelProfile

FAMILIES = [*tiny.FAMILIES, "qwen3_next", "phimoe", "jamba", "minimax_m2", "llama4_text"]


@pytest.mark.parametrize("family", FAMILIES)
def test_within_one_percent_at_full_size(family, tmp_path):
    config = transformers.AutoConfig.for_model(family, dtype="bfloat16")
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    profile = ModelProfile.load(tmp_path / "config.json")
    # transformers makes no MTP layers.
    size = profile.total_bytes - profile.mtp_bytes
    assert size == pytest.approx(2 * model.num_parameters(), rel=0.01)
