"""Numbers of bytes, as people type and read them."""

import re
from fractions import Fraction

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?b?)|b|bytes)?", re.IGNORECASE)


def parse_size(text: str) -> int:
    """`24GB` is decimal. `24G` and `24 GiB` are binary."""
    if not (found := _SIZE.fullmatch(text.strip())):
        raise ValueError(f"{text!r} is not a size such as 24G, 24GB or 1.5 TiB")
    number, prefix, ending = found.groups("")
    base = 1000 if ending.lower() == "b" else 1024
    return int(Fraction(number) * base ** " kmgt".index(prefix.lower()))


def format_size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.4g} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
