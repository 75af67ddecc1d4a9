"""Responses of vLLM and SGLang with routed experts, as JSON or JSON lines."""

import base64
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moeplace.traces.errors import ShapeError
from moeplace.traces.formats.arrays import NPY_MAGIC, read_npy
from moeplace.traces.formats.recording import Recording, Shape, check_ids, prompts_as_steps

_BETWEEN = re.compile(r"(?:\s|data:|\[DONE\])*")
"""What may stand between two responses, in JSON lines or in a saved event stream."""


def read(text: str, shape: Shape) -> Recording:
    """Responses do not say which ran together, so they are replayed one after another."""
    parts, prompts, empty = [], [], 0
    for number, response in enumerate(_responses(text), 1):
        captures = list(_values(response, "routed_experts"))
        empty += sum(not capture for capture in captures)
        try:
            for ids, prompt in _requests(response, [c for c in captures if c], shape):
                parts.append(ids)
                prompts.append(prompt)
        except (TypeError, ValueError) as error:
            raise ValueError(f"response {number}: {error}") from error
    if not parts:
        raise ValueError("no response has routed_experts: use --enable-return-routed-experts")
    if len(shapes := {ids.shape[1:] for ids in parts}) > 1:
        raise ValueError(f"its responses differ in layers and top-k: {sorted(shapes)}")

    lengths = [len(ids) for ids in parts]
    check_ids((sum(lengths), *parts[0].shape[1:]))
    request = np.repeat(np.arange(len(parts)), lengths)
    prefill = np.concatenate(
        [np.arange(n) < (p or 0) for n, p in zip(lengths, prompts, strict=True)]
    )
    recording = Recording(
        np.concatenate(parts), None, prompts_as_steps(request, prefill), request, prefill
    )
    if empty:
        recording.notices.append(f"skipped {empty} responses whose routed_experts is empty")
    if None in prompts:
        recording.notices.append("some responses have no token counts, so all count as decode")
    return recording


def _responses(text: str) -> Iterator[Any]:
    decoder, at = json.JSONDecoder(), 0
    while (gap := _BETWEEN.match(text, at)) and gap.end() < len(text):
        try:
            value, at = decoder.raw_decode(text, gap.end())
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"its JSON is cut short or not valid ({error})") from error
        yield from value if isinstance(value, list) else [value]


def _values(node: Any, key: str) -> Iterator[Any]:
    """Every value under `key`, at any depth. Engines and their APIs nest it differently."""
    pending = [node]
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            if key in node:
                yield node[key]
            pending += (node[name] for name in reversed(node) if not name.endswith("_experts"))
        elif isinstance(node, list):
            pending += (item for item in reversed(node) if isinstance(item, dict))


def _requests(
    response: Any, captures: list[Any], shape: Shape
) -> Iterator[tuple[NDArray[Any], int | None]]:
    """Each choice's ids, and how many of its rows are the prompt, if the response says."""
    prompt, generated = (_count(response, key) for key in ("prompt_tokens", "completion_tokens"))
    apart = next(filter(None, _values(response, "prompt_routed_experts")), None)
    for capture in captures:
        ids = _decode(capture, shape)
        if apart:
            first = _decode(apart, shape)
            yield np.concatenate([first, ids]), len(first)
        elif prompt and generated and len(ids) > prompt + generated:
            cause = f"it has {len(ids)} rows for {prompt + generated} tokens, so its shape is wrong"
            raise ShapeError(cause, *shape._fields)
        elif generated and len(captures) == 1:
            # The last token is never fed back, and the request may have skipped prompt rows.
            yield ids, max(len(ids) - (generated - 1), 0)
        else:
            yield ids, prompt


def _count(response: Any, key: str) -> int | None:
    value = next(filter(None, _values(response, key)), None)
    if value is not None and not re.fullmatch(r"\d+(\.0)?", str(value)):
        raise ValueError(f"{key} is {value!r}, not a count")
    return None if value is None else int(float(value))


def _decode(capture: Any, shape: Shape) -> NDArray[Any]:
    """vLLM sends a whole .npy file; SGLang sends bare int32."""
    if isinstance(capture, str):
        try:
            data = base64.b64decode("".join(capture.split()), validate=True)
        except ValueError as error:
            raise ValueError(f"routed_experts is not valid base64 ({error})") from error
        if not data.startswith(NPY_MAGIC) and len(data) % 4:
            raise ValueError("routed_experts is cut short")
        ids = read_npy(data) if data.startswith(NPY_MAGIC) else np.frombuffer(data, "<i4")
    else:
        ids = np.array(capture)
    ids = shape.applied_to(ids)
    if ids.ndim != 3 or ids.dtype.kind not in "iu":
        raise ValueError(
            f"routed_experts must be integers [tokens, layers, top_k], got {ids.dtype} {ids.shape}"
        )
    return ids
