"""Runs an mlx-lm model with its routed experts in an `ExpertCache`."""

from moeplace import extras

extras.require("mlx", "moeplace.mlx")

from moeplace.mlx.loading import cache_of, load, stats  # noqa: E402

__all__ = ["cache_of", "load", "stats"]
