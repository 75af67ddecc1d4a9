"""Routing traces: reading their file formats, and replaying them through a pool."""

from moeplace.traces.replay import simulate
from moeplace.traces.trace import Trace

__all__ = ["Trace", "simulate"]
