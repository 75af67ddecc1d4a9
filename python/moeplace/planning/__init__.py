"""The memory planner's Python interface. The decisions are made in the Rust core."""

from moeplace.planning.hardware import Hardware
from moeplace.planning.planner import plan
from moeplace.planning.plans import Plan, RunRecord
from moeplace.planning.rates import Rates
from moeplace.planning.speed import Speed, estimate_speed

__all__ = ["Hardware", "Plan", "Rates", "RunRecord", "Speed", "estimate_speed", "plan"]
