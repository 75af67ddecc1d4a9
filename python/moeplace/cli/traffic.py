"""The trace flags, descriptions and warnings that `simulate` and `plan` share."""

import argparse
import re
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import numpy as np

from moeplace import Trace
from moeplace.cli.inputs import load_trace
from moeplace.sizes import as_count
from moeplace.traces.formats.recording import counted
from moeplace.traces.replay import Row
from moeplace.traces.trace import joined, step_numbers

# A replay counts as cold when over this fraction of its misses only filled empty slots.
_COLD_SHARE = 1 / 3


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--concurrency",
        nargs="+",
        action="extend",
        metavar="N",
        help="how many requests to batch together; by default as recorded",
    )
    parser.add_argument(
        "--warmup",
        "--warm-up",
        metavar="TOKENS",
        help="decode tokens to replay before counting, or a share such as 20%%",
    )


def items(given: Iterable[str]) -> list[str]:
    """The distinct values of a flag, which spaces or commas separate."""
    return list(dict.fromkeys(item.strip() for text in given for item in text.split(",")))


def counts(flag: str, given: Iterable[str]) -> list[int]:
    for text in items(given):
        if not text.isdecimal() or int(text) < 1:
            raise ValueError(f"{flag} must be a whole number from 1, got {text!r}")
    return sorted({as_count(flag, int(text)) for text in items(given)})


def percentage(text: str) -> Fraction | None:
    """The fraction that text such as "12.5%" stands for."""
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*%", text)
    return Fraction(found[1]) / 100 if found else None


def load_traces(paths: list[str], **keywords: Any) -> Trace:
    """Loads the files and joins them into one trace. The keywords are those of `Trace.load`."""
    traces = [load_trace(path, **keywords) for path in paths]
    for path, trace in zip(paths, traces, strict=True):
        if _layout(trace) != _layout(traces[0]):
            raise ValueError(
                f"{path} has {_layout(trace)}, but {paths[0]} has {_layout(traces[0])}"
            )
    return joined(traces)


def batched(trace: Trace, concurrency: list[int]) -> dict[int | None, Trace]:
    """The trace interleaved at each concurrency. With none, it is as recorded, under key None."""
    return {n: trace.interleaved(n) for n in concurrency} or {None: trace}


def warmup_tokens(text: str | None, trace: Trace) -> int:
    if text is None:
        return 0
    decoded, share = int((~trace.prefill).sum()), percentage(text)
    if share is None and not text.isdecimal():
        raise ValueError(f"--warmup takes a number of tokens or a percentage, got {text!r}")
    tokens = int(text) if share is None else int(share * decoded)
    if tokens >= decoded:
        raise ValueError(f"--warmup {text} leaves none of the {decoded:,} decode tokens to count")
    return tokens


def shape(trace: Trace) -> dict[str, int]:
    """The trace's dimensions and token counts, for `--json`."""
    prompt_tokens = int(trace.prefill.sum())
    return {
        "num_layers": trace.num_layers,
        "num_experts": trace.num_experts,
        "top_k": trace.top_k,
        "decode_tokens": trace.num_tokens - prompt_tokens,
        "prompt_tokens": prompt_tokens,
        "requests": _requests(trace),
    }


def describe_shape(trace: Trace) -> str:
    """The trace's dimensions and token counts, as a line of text."""
    found = shape(trace)
    return (
        f"{found['decode_tokens']:,} decode tokens, {_layout(trace)}; "
        f"{found['prompt_tokens']:,} prompt tokens, {counted(found['requests'], 'request')}"
    )


def describe_warmup(tokens: int) -> str:
    return f"The first {tokens:,} decode tokens are warm-up, and not counted."


def describe_batching(concurrency: int | None, trace: Trace) -> str:
    """Describes the concurrency of a `trace` from `batched`."""
    if concurrency is not None:
        return f"{counted(concurrency, 'request')} at a time"
    if (batch := _mean_batch(trace)) > 1:
        return f"As recorded, with {batch:.1f} decode tokens a step on average"
    return "One request at a time, as recorded (--concurrency runs several)"


def is_cold(row: Row) -> bool:
    """Whether the empty pool at the start accounts for much of a replay's misses."""
    misses, cold = row["loads"] + row["unplaced"], row["cold_loads"]
    # A large pool keeps loading rare experts into empty slots, which costs almost nothing. So cold
    # loads must also exceed 0.1% of all routed experts.
    return bool(cold > _COLD_SHARE * misses and cold > (row["hits"] + misses) / 1000)


def warnings_about(traces: dict[int | None, Trace], rows: list[Row]) -> list[str]:
    """Why these replays of the `traces` from `batched` may mislead."""
    found = []
    for concurrency, trace in traces.items():
        if concurrency and (batch := _mean_batch(trace)) < 0.75 * concurrency:
            found.append(
                f"With --concurrency {concurrency}, a step had only {batch:.1f} tokens on average, "
                f"as the trace has {counted(_requests(trace), 'request')}. Record more of them "
                "to keep the batch full."
            )
    if cold := list(filter(is_cold, rows)):
        share = max(row["cold_loads"] / (row["loads"] + row["unplaced"]) for row in cold)
        found.append(
            f"The cold start dominates: up to {share:.0%} of the misses only filled empty slots. "
            "Leave those out with --warmup, or record a longer trace."
        )
    return found


def _layout(trace: Trace) -> str:
    return f"{counted(trace.num_layers, 'layer')}, top-{trace.top_k} of {trace.num_experts} experts"


def _requests(trace: Trace) -> int:
    """The number of requests, counted as `Trace.interleaved` splits them."""
    order = np.argsort(trace.request, kind="stable")
    label, prefill = trace.request[order], trace.prefill[order]
    return 1 + int(((label[1:] != label[:-1]) | (prefill[1:] & ~prefill[:-1])).sum())


def _mean_batch(trace: Trace) -> float:
    steps = step_numbers(trace.step)[~trace.prefill]
    return len(steps) / len(np.unique(steps))
