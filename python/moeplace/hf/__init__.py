"""Runs a transformers model with its experts in an `ExpertCache`."""

from moeplace import extras

extras.require("hf", "moeplace.hf")

from moeplace.hf.loading import load  # noqa: E402
from moeplace.hf.observing import Recorder, Stats, save_state, stats  # noqa: E402

__all__ = ["Recorder", "Stats", "load", "save_state", "stats"]
