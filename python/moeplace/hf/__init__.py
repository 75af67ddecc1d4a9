"""Runs a transformers model with its experts in slots.

It plans, places and reads through moeplace's public API alone, so it is also a worked example for
engine authors: start with `tiers`, then `experts`.
"""

from moeplace import extras

extras.require("hf", "moeplace.hf")

from moeplace.hf.loading import load  # noqa: E402
from moeplace.hf.observing import Recorder, Stats, stats  # noqa: E402

__all__ = ["Recorder", "Stats", "load", "stats"]
