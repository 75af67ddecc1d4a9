"""Decides which experts of a Mixture-of-Experts model sit in fast memory."""

from moeplace._native import (
    INSTRUCTION_SET,
    AutomaticPlannerPolicy,
    Counters,
    ExpertPool,
    MoEExecMode,
    Placement,
    PoolStats,
    RuntimeType,
    SimulationResult,
    WorkerType,
    __version__,
    place_experts,
    place_step,
    place_waves,
    prefetch_experts,
)
from moeplace.traces import Trace, simulate

__all__ = [
    "INSTRUCTION_SET",
    "AutomaticPlannerPolicy",
    "Counters",
    "ExpertPool",
    "MoEExecMode",
    "Placement",
    "PoolStats",
    "RuntimeType",
    "SimulationResult",
    "Trace",
    "WorkerType",
    "__version__",
    "place_experts",
    "place_step",
    "place_waves",
    "prefetch_experts",
    "simulate",
]
