"""The planner's Python face. The decisions are made in the core."""

from moeplace.planning.hardware import Hardware
from moeplace.planning.planner import plan
from moeplace.planning.plans import Plan, RunRecord

__all__ = ["Hardware", "Plan", "RunRecord", "plan"]
