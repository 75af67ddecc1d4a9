"""Reads the `routed_experts` field of saved vLLM and SGLang responses."""

import base64
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moeplace.traces.errors import ShapeError
from moeplace.traces.formats.arrays import NPY_MAGIC, read_npy
from moeplace.traces.formats.limits import check_array
from moeplace.traces.formats.recording import Recording, Shape, counted, prompts_as_steps

_ERROR = "skipped {} with an error"
_EMPTY = "skipped {} whose routed_experts is empty"
_NO_COUNTS = "found no token counts in {}, so their prompts count as decode"
_SHORT = "found fewer rows than tokens in {}: prompt rows were skipped, or the shape is wrong"
_FIRST_CHOICE = "found the routing of only one of several choices in {}"
_ESTIMATED = "estimated where each prompt ends in {}, whose token counts are sums over prompts"

Notices = Counter[str]
"""For each of the messages above, the number of responses that it applies to."""


def is_response(record: dict[str, Any]) -> bool:
    return any(_values(record, "routed_experts"))


def read(responses: Iterable[dict[str, Any]], shape: Shape) -> Recording:
    """Responses do not say which ran together, so the trace has them one after another."""
    parts: list[NDArray[Any]] = []
    prompts, notices = [], Notices()
    for number, response in enumerate(responses, 1):
        try:
            for ids, prompt in _requests(response, shape, notices):
                parts.append(ids)
                prompts.append(prompt)
        except ShapeError as error:
            raise ShapeError(f"response {number}: {error.cause}", *error.keywords) from error
        except (TypeError, ValueError) as error:
            raise ValueError(f"response {number}: {error}") from error
    if not parts:
        if notices.keys() == {_ERROR}:
            raise ValueError(f"it has only {counted(notices[_ERROR], 'response')} with an error")
        raise ValueError(
            "no response has routed_experts (start the engine with "
            "--enable-return-routed-experts), and no record has the fields layer and expert"
        )
    if len(shapes := {ids.shape[1:] for ids in parts}) > 1:
        raise ValueError(f"its responses differ in layers and top-k: {sorted(shapes)}")

    lengths = [len(ids) for ids in parts]
    check_array((sum(lengths), *parts[0].shape[1:]), parts[0].itemsize)
    request = np.repeat(np.arange(len(parts)), lengths)
    prefill = np.concatenate([np.arange(n) < p for n, p in zip(lengths, prompts, strict=True)])
    return Recording(
        np.concatenate(parts),
        step=prompts_as_steps(request, prefill),
        request=request,
        prefill=prefill,
        notices=[message.format(counted(n, "response")) for message, n in notices.items()],
    )


def _values(node: Any, key: str) -> Iterator[Any]:
    """Every value under `key`, at any depth. Engines and their APIs nest it differently."""
    return (holder[key] for holder in _holders(node, key))


def _holders(node: Any, key: str) -> Iterator[dict[str, Any]]:
    pending = [node]
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            if key in node:
                yield node
            pending += (node[name] for name in reversed(node) if not name.endswith("_experts"))
        elif isinstance(node, list):
            pending += (item for item in reversed(node) if isinstance(item, dict))


def _requests(
    response: dict[str, Any], shape: Shape, notices: Notices
) -> list[tuple[NDArray[Any], int]]:
    """Returns each choice's ids, and how many of its rows belong to the prompt."""
    holders = [found for found in _holders(response, "routed_experts") if found["routed_experts"]]
    if not holders:
        is_error = response.get("object") == "error" or "detail" in response
        if is_error or any(_values(response, "error")):
            notices[_ERROR] += 1
        elif not str(response.get("object")).endswith("chunk"):
            notices[_EMPTY] += 1
        return []
    if len(wrapped := list(_holders(response, "choices"))) > 1 and "choices" not in response:
        # A script has saved several responses under its own keys.
        return [request for one in wrapped for request in _requests(one, shape, notices)]
    if len(holders) > 1 and not wrapped:
        # A batch of SGLang's own responses, under some key. Each has its own counts.
        alone = ({"choices": [{}], **holder} for holder in holders)
        return [request for one in alone for request in _requests(one, shape, notices)]
    parts = [_decode(holder["routed_experts"], shape) for holder in holders]
    if apart := next(filter(None, _values(response, "prompt_routed_experts")), None):
        prompt = _decode(apart, shape)
        return [(np.concatenate([prompt, ids]), len(prompt)) for ids in parts]

    prompt_tokens, generated = (
        _count(response, f"{key}_tokens") for key in ("prompt", "completion")
    )
    rows = [len(ids) for ids in parts]
    if prompt_tokens and generated and max(rows) > prompt_tokens + generated:
        cause = f"it has {max(rows)} rows for {prompt_tokens + generated} tokens"
        raise ShapeError(f"{cause}, so its shape is wrong", *shape._fields)
    listed = next((found for found in _values(response, "choices") if isinstance(found, list)), [])
    choices = [choice for choice in listed if isinstance(choice, dict)]
    if max(len(choices), len(holders)) > 1:
        prompts = _prompts_of_choices(choices, holders, rows, prompt_tokens, generated, notices)
    elif generated:
        # The last token is never fed back, and the request may have skipped prompt rows.
        prompts = [rows[0] - (generated - 1)]
        if prompts[0] < 0:
            cause = f"it has {rows[0]} rows for {generated} generated tokens"
            raise ShapeError(f"{cause}, so its shape is wrong", *shape._fields)
        if prompts[0] < (prompt_tokens or 0) and not _has_shape(holders[0]["routed_experts"]):
            notices[_SHORT] += 1
    else:
        prompts = [prompt_tokens or 0]
        notices.update([_NO_COUNTS] * (prompt_tokens is None))
    return list(zip(parts, prompts, strict=True))


def _prompts_of_choices(
    choices: list[dict[str, Any]],
    holders: list[dict[str, Any]],
    rows: list[int],
    prompt_tokens: int | None,
    generated: int | None,
    notices: Notices,
) -> list[int]:
    """How many of each choice's `rows` belong to its prompt. `holders` are those with routing.

    A response's usage counts each prompt once, however many choices it has, and sums the generated
    tokens of all choices.
    """
    count = max(len(choices), len(holders))
    is_partial = len(holders) < count
    if is_partial:
        notices[_FIRST_CHOICE if len(holders) == 1 else _EMPTY] += 1
    own = [
        _generated(holder)
        for holder in (choices[:1] if "index" not in holders[0] and is_partial else holders)
    ]
    if generated and choices and all(choice.get("finish_reason") == "length" for choice in choices):
        own = [known or generated // count for known in own]
    if all(own) and len(own) == len(rows):
        return [max(total - known + 1, 0) for total, known in zip(rows, own, strict=True)]

    if generated and not is_partial:
        prompt_rows = max(sum(rows) - generated + count, 0)
        is_one_prompt = prompt_tokens is None or prompt_rows == count * prompt_tokens
        if len(set(rows)) == 1 or (is_one_prompt and prompt_rows // count <= min(rows)):
            return [prompt_rows // count] * count
        notices[_ESTIMATED] += 1
        if generated % count == 0 and generated // count <= min(rows):
            return [total - generated // count + 1 for total in rows]
        ends = np.cumsum([0, *rows]) * prompt_rows // max(sum(rows), 1)
        return [int(share) for share in np.diff(ends)]
    if prompt_tokens is None:
        notices[_NO_COUNTS] += 1
    elif prompt_tokens > min(rows):
        notices[_ESTIMATED] += 1
        prompt_tokens //= count
    return [prompt_tokens or 0] * len(rows)


def _generated(choice: dict[str, Any]) -> int:
    """A choice's number of generated tokens, from their ids or log-probabilities; otherwise 0."""
    logprobs = choice["logprobs"] if isinstance(choice.get("logprobs"), dict) else {}
    tokens = choice.get("token_ids") or logprobs.get("content")
    return len(tokens) if isinstance(tokens, list) else 0


def _count(response: Any, key: str) -> int | None:
    value = next(filter(None, _values(response, key)), None)
    if value is not None and not re.fullmatch(r"\d{1,15}(\.0)?", str(value)):
        raise ValueError(f"{key} is {value!r:.40}, not a count")
    return None if value is None else int(float(value))


def _has_shape(capture: Any) -> bool:
    return not isinstance(capture, str) or capture.startswith(base64.b64encode(NPY_MAGIC).decode())


def _decode(capture: Any, shape: Shape) -> NDArray[Any]:
    """Decodes routed experts. In base64, vLLM sends a whole .npy file, and SGLang bare int32."""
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
