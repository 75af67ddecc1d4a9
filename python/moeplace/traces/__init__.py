"""Recorded routing: its file formats, and its replay."""

from moeplace.traces.replay import simulate
from moeplace.traces.trace import Trace

__all__ = ["Trace", "simulate"]
