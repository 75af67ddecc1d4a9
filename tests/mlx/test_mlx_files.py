"""The experts come from the files that mlx-lm loads, whatever else the folder has."""

import json

import mlx.core as mx
import numpy as np
import pytest

import mlx_models
import moeplace

pytestmark = pytest.mark.filterwarnings("ignore:.*the index is out of date")


def is_as_resident(folder):
    ours, theirs = moeplace.mlx.load(folder, memory="1MiB")[0], mlx_models.resident(folder)
    return np.array_equal(*(mlx_models.log_probabilities(model, 8, 2) for model in (ours, theirs)))


def write_index(folder, names, file):
    index = {"weight_map": dict.fromkeys(names, file)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def test_the_index_of_the_unquantised_source(tmp_path):
    folder = mlx_models.save(tmp_path, "qwen3_moe")
    write_index(folder, ["lm_head.weight"], "model-00001-of-00005.safetensors")
    assert is_as_resident(folder)


@pytest.mark.parametrize("names", [("model", "model-v1"), ("model-v1", "model")])
def test_two_versions_in_one_folder_are_not_mixed(tmp_path, names):
    folder = mlx_models.save(tmp_path, "qwen3_moe", bits=None)
    tensors = mx.load(str(folder / "model.safetensors"))
    mx.eval(tensors)
    (folder / "model.safetensors").unlink()
    for scale, name in enumerate(names, 1):
        version = {key: tensor / scale for key, tensor in tensors.items()}
        mx.save_safetensors(str(folder / f"{name}.safetensors"), version)
    assert is_as_resident(folder)
