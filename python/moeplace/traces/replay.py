"""`simulate`."""

from collections.abc import Callable
from typing import Any

from moeplace import _native
from moeplace.traces.trace import Trace


def simulate(trace: Trace, **keywords: Any) -> _native.SimulationResult:
    """Replays `trace` through a new pool, with a call for each step and layer.

    The keywords are those of `ExpertPool`. `policy` may also be "class-lru", which is llama.cpp's,
    or "optimal", which knows the future. Prefill steps are replayed, but only decode steps are
    counted. The GIL is released, so several threads can replay at once.
    """
    if not isinstance(trace, Trace):
        raise TypeError(f"trace must be a Trace, got {type(trace).__name__}; see Trace.load")
    return replay(trace, keywords, lambda: None)


def replay(
    trace: Trace, keywords: dict[str, Any], pause: Callable[[], None]
) -> _native.SimulationResult:
    """`pause` is called now and then, and may raise to stop the replay."""
    per_token = trace.step, trace.request, trace.prefill
    return _native.replay(trace.experts, trace.num_experts, *per_token, keywords, pause)
