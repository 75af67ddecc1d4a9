"""Splits JSON text into objects: a single one, a list, JSON lines, or server-sent events."""

import json
import re
from collections.abc import Iterator
from typing import Any

from moeplace.traces.formats.recording import counted

_BETWEEN = re.compile(r"(?:[\s,\ufeff]+|data:|\[DONE\]|(\[)(?=\s*[{\]])|(\]))?")
"""The separators between two objects. Groups 1 and 2 capture a list's brackets."""
_OBJECT = re.compile(r'\{\s*["}]')
_END_OF_NOISE = re.compile(r'[\r\n]|\{"|$')
_END_OF_DAMAGE = re.compile(r"[\r\n](?=\{|data:)")
# Each damaged object costs a pass over the text before it, to find its line.
_MAX_DAMAGED = 100


def objects(text: str, notices: list[str]) -> Iterator[dict[str, Any]]:
    """Yields the objects. Skips log lines and damaged or truncated objects, adding `notices`."""
    decoder, at, open_lists, noise = json.JSONDecoder(), 0, 0, 0
    damaged: list[json.JSONDecodeError] = []
    has_any = is_cut = False
    while at < len(text):
        if (gap := _BETWEEN.match(text, at)) and gap.end() > at:
            at, open_lists = gap.end(), open_lists + bool(gap[1]) - bool(gap[2])
        elif not _OBJECT.match(text, at) and (end := _END_OF_NOISE.search(text, at + 1)):
            # A proxy's error text may run into the next response without a line break.
            at, noise = end.start(), noise + 1
        else:
            try:
                value, at = decoder.raw_decode(text, at)
            except RecursionError:
                raise ValueError("its JSON is nested too deeply") from None
            except json.JSONDecodeError as error:
                if resumed := _next_record(text, at, error.pos):
                    damaged.append(error)
                    at = resumed
                    if len(damaged) <= _MAX_DAMAGED:
                        continue
                elif has_any and _is_at_the_end(error):
                    is_cut = True
                    break
                raise ValueError(f"its JSON is cut short or not valid ({error})") from error
            has_any = True
            yield value
    if noise:
        notices.append(f"skipped {counted(noise, 'line')} with no JSON object")
    if damaged:
        first = f"the first at line {damaged[0].lineno}"
        notices.append(f"skipped {counted(len(damaged), 'damaged record')}, {first}")
    if is_cut or open_lists > 0:
        notices.append("it is cut short: read its whole records")


def _next_record(text: str, start: int, fault: int) -> int | None:
    """The offset at which reading can resume after a damaged record.

    If the writer was killed mid-record, the next record follows on the same line, and starts with
    the same characters.
    """
    opening = text[start : start + 5]
    if (at := text.find(opening, max(fault - 2, start + 1), fault + len(opening))) > 0:
        return at
    line = _END_OF_DAMAGE.search(text, start)
    return line.end() if line else None


def _is_at_the_end(error: json.JSONDecodeError) -> bool:
    """Whether the error is due to truncation: an unfinished string, or a stub such as `nul`."""
    rest = error.doc[error.pos : error.pos + 64].strip()
    return error.msg.startswith("Unterminated") or (len(rest) < 10 and "}" not in rest)
