"""Parses JSON in which no key may come twice. `json` would keep the last, and so lose a layer."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any


def loads(text: str) -> Any:
    return json.loads(text, object_pairs_hook=_object)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        refuse_repeats((repr(key) for key, _ in pairs), "the key")
    return found


def refuse_repeats(items: Iterable[object], what: str) -> None:
    for item, count in Counter(items).most_common(1):
        if count > 1:
            raise ValueError(f"it has {what} {item} more than once")


def layer_numbers(keys: Iterable[object]) -> list[int]:
    """From keys such as `7` or `layer_7`."""
    numbers = []
    for key in keys:
        if not (found := re.fullmatch(r"(?i)(?:layer[ _]?)?(\d{1,9})", str(key))):
            raise ValueError(f"{key!r} is not a layer's number")
        numbers.append(int(found[1]))
    refuse_repeats(numbers, "layer")
    return numbers
