"""The flags of the commands that run a model, and the choice of its engine."""

import argparse
from contextlib import suppress
from pathlib import Path

from moeplace import CheckpointError, ModelProfile
from moeplace.cli.hf_runner import HfRunner
from moeplace.cli.llama_runner import LlamaRunner
from moeplace.cli.runner import Runner, Settings
from moeplace.sizes import as_bytes, as_count


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="an id on the Hub, a folder with safetensors files, or a GGUF",
    )
    limit = parser.add_mutually_exclusive_group().add_argument
    limit("--memory", metavar="SIZE", help="for all weights on the device; by default as planned")
    limit("--plan", metavar="FILE", help="JSON, from `plan --json`")
    add("--device", metavar="NAME", help="cpu, cuda or cuda:N; by default the GPU if there is one")
    add("--dtype", metavar="NAME", help="such as bfloat16; by default the model's own")
    add("--policy", metavar="NAME", default="predictive", help="predictive, lru or lfu")
    add("--max-new-tokens", type=int, default=128, metavar="N", help="by default %(default)s")
    add("--temperature", type=float, default=0, metavar="T", help="by default 0, which is greedy")
    add("--raw", action="store_true", help="do not wrap a prompt in the model's chat template")


def open_runner(arguments: argparse.Namespace, prompts: list[str], trace: Path | None) -> Runner:
    """Loads the model for some `prompts`. Its files choose the engine."""
    if arguments.temperature and not 0.001 <= arguments.temperature <= 1000:
        raise ValueError(f"--temperature must be 0, or 0.001 to 1000, got {arguments.temperature}")
    settings = Settings(
        None if arguments.memory is None else as_bytes("--memory", arguments.memory),
        as_count("--max-new-tokens", arguments.max_new_tokens, least=1),
        arguments.temperature,
    )
    if _is_gguf(arguments.model):
        return LlamaRunner(arguments, settings, prompts, trace)
    return HfRunner(arguments, settings, trace)


def _is_gguf(model: str) -> bool:
    # What is wrong with any other files is for transformers' side to say.
    with suppress(CheckpointError):
        if Path(model).exists():
            return bool(ModelProfile.load(model).to_dict()["storage"] == "gguf")
    return model.lower().endswith(".gguf")


def checked_prompt(text: str) -> str:
    if not text.strip():
        raise ValueError("--prompt is empty")
    if text != text.encode(errors="replace").decode():
        raise ValueError("--prompt is not valid text in this terminal's encoding")
    return text
