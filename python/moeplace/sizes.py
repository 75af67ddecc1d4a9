"""Parses, validates and formats byte sizes such as "24G"."""

import operator
import re
from fractions import Fraction
from typing import SupportsIndex

from moeplace._native import format_size, format_size_argument

__all__ = ["as_bytes", "as_count", "format_size", "format_size_argument", "parse_size"]

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?b?)|b|bytes)?", re.IGNORECASE)
_LIMIT = 2**64


def parse_size(text: str) -> int:
    """Parses a size into bytes. `24GB` is decimal; `24G` and `24 GiB` are binary."""
    if not (found := _SIZE.fullmatch(text.strip())):
        raise ValueError(f"{text!r} is not a size such as 24G, 24GB or 1.5 TiB")
    number, prefix, ending = found.groups("")
    base = 1000 if ending.lower() == "b" else 1024
    return int(Fraction(number) * base ** " kmgt".index(prefix.lower()))


def as_bytes(name: str, size: float | str) -> int:
    """Validates the argument `name`: a whole number of bytes, or text such as "24G"."""
    if isinstance(size, str):
        try:
            size = parse_size(size)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    # Accept floats such as 24e9.
    return as_count(name, int(size) if isinstance(size, float) and size.is_integer() else size)


def as_count(name: str, count: object, least: int = 0) -> int:
    """Validates the argument `name` as an integer from `least` that fits in 64 bits."""
    if isinstance(count, bool) or not isinstance(count, SupportsIndex):
        raise TypeError(f"{name} must be a whole number, got {count!r}")
    if not least <= (count := operator.index(count)) < _LIMIT:
        fault = f"must be at least {least}" if count < least else "is too large"
        raise ValueError(f"{name} {fault}, got {count}")
    return count
