"""Which of the engines that moeplace runs itself takes a model."""

from typing import Literal, cast, get_args

from moeplace import ModelProfile, _native

Engine = Literal["llama", "mlx", "transformers"]
ENGINES: tuple[Engine, ...] = get_args(Engine)
UNLIMITED = 2**60
"""A cap on memory under which a plan fails only if its engine cannot run the model at all."""


def engine_for(profile: ModelProfile) -> Engine:
    """The engine that a model's files choose."""
    return cast(Engine, _native.default_engine(profile).removesuffix(".cpp"))
