"""The objects in a file of JSON: one, a list, one on each line, or a saved event stream."""

import json
import re
from collections.abc import Iterator
from typing import Any

from moeplace.traces.formats.recording import counted

_BETWEEN = re.compile(r"(?:[\s,\ufeff]+|data:|\[DONE\]|(\[)(?=\s*[{\]])|(\]))?")
"""What may stand between two objects. A list's brackets are the groups."""
_OBJECT = re.compile(r'\{\s*["}]')
_END_OF_NOISE = re.compile(r'[\r\n]|\{"|$')
_END_OF_DAMAGE = re.compile(r"[\r\n](?=\{|data:)")
# Each damaged object costs a pass over the text before it, to find its line.
_MAX_DAMAGED = 100


def objects(text: str, notices: list[str]) -> Iterator[dict[str, Any]]:
    """Passes over log lines, damaged objects and a last one that was cut, and notes each kind."""
    decoder, at, open_lists, noise = json.JSONDecoder(), 0, 0, 0
    damaged: list[json.JSONDecodeError] = []
    has_any = is_cut = False
    while at < len(text):
        if (gap := _BETWEEN.match(text, at)) and gap.end() > at:
            at, open_lists = gap.end(), open_lists + bool(gap[1]) - bool(gap[2])
        elif not _OBJECT.match(text, at) and (end := _END_OF_NOISE.search(text, at + 1)):
            # A proxy's error may have no line end before the next response.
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
    """Where reading can go on after a damaged record.

    If its writer was stopped, the next record follows on the same line, and starts the same way.
    """
    opening = text[start : start + 5]
    if (at := text.find(opening, max(fault - 2, start + 1), fault + len(opening))) > 0:
        return at
    line = _END_OF_DAMAGE.search(text, start)
    return line.end() if line else None


def _is_at_the_end(error: json.JSONDecodeError) -> bool:
    """The error is at the start of an unfinished string, or of a few letters such as `nul`."""
    rest = error.doc[error.pos : error.pos + 64].strip()
    return error.msg.startswith("Unterminated") or (len(rest) < 10 and "}" not in rest)
