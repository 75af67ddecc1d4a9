"""The flags of the commands that run a model, and the choice of its engine."""

import argparse
from pathlib import Path

import moeplace
from moeplace import CheckpointError, ModelProfile, hub
from moeplace.cli.hf_runner import HfRunner
from moeplace.cli.llama_runner import LlamaRunner
from moeplace.cli.mlx_runner import MlxRunner
from moeplace.cli.runner import Runner, Settings
from moeplace.engines import ENGINES, UNLIMITED, Engine, engine_for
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
    add("--engine", choices=ENGINES, help="by default the model's files choose")
    add("--device", metavar="NAME", help="cpu, cuda or cuda:N; by default the GPU if there is one")
    add("--dtype", metavar="NAME", help="such as bfloat16; by default the model's own")
    add("--policy", metavar="NAME", default="predictive", help="predictive, lru or lfu")
    add("--max-new-tokens", type=int, default=128, metavar="N", help="by default %(default)s")
    add("--temperature", type=float, default=0, metavar="T", help="by default 0, which is greedy")
    add("--raw", action="store_true", help="do not wrap a prompt in the model's chat template")


def open_runner(arguments: argparse.Namespace, prompts: list[str], trace: Path | None) -> Runner:
    """Loads the model for some `prompts`. Without `--engine`, its files choose one."""
    settings = Settings(
        None if arguments.memory is None else as_bytes("--memory", arguments.memory),
        as_count("--max-new-tokens", arguments.max_new_tokens, least=1),
        checked_temperature(arguments.temperature),
    )
    engine = _engine(arguments.model, arguments.engine)
    if engine == "llama":
        return LlamaRunner(arguments, settings, prompts, trace)
    return (MlxRunner if engine == "mlx" else HfRunner)(arguments, settings, trace)


def _engine(model: str, asked: Engine | None) -> Engine:
    try:
        profile = ModelProfile.load(model)
    except CheckpointError:
        # The engine says what is wrong with the files. llama.cpp runs a dense model all the same.
        has_tag = hub.is_remote(model) and hub.Address.parse(model).tag is not None
        return asked or ("llama" if has_tag or model.lower().endswith(".gguf") else "transformers")
    if asked not in (None, engine_for(profile)):
        # The planner knows whether that engine can run it, and what else would.
        moeplace.plan(profile, runtime=asked, memory=UNLIMITED)
    return asked or engine_for(profile)


def checked_temperature(temperature: float) -> float:
    if temperature and not 0.001 <= temperature <= 1000:
        raise ValueError(f"--temperature must be 0, or 0.001 to 1000, got {temperature}")
    return temperature


def checked_prompt(text: str) -> str:
    if not text.strip():
        raise ValueError("--prompt is empty")
    if text != text.encode(errors="replace").decode():
        raise ValueError("--prompt is not valid text in this terminal's encoding")
    return text
