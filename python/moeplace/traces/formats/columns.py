"""Finding a table's header, and what its columns mean."""

import csv
import re
from typing import NamedTuple, Self

DELIMITERS = ",;\t| "
NAMES = {
    "layer": "layer layerid layeridx layerindex",
    "token": "token tok tokenidx tokenindex position pos",
    "step": "step forwardpass forwardpassid iteration",
    "request": "request requestid req reqid turn seq seqid sequence promptid",
    "rank": "slot rank k",
    "phase": "phase",
    "prefill": "prefill isprefill",
}
"""Of several that a header has, the last here wins: beside `pos`, `token` may be the text."""
_ONE_EXPERT = re.compile(r"expert(id|idx|index)?")
_EXPERTS = re.compile(
    r"(routed|selected|topk)?experts|(expert|topk)ids|topk|(e|top|expert(id)?)\d+"
)


class Columns(NamedTuple):
    """Positions in a row."""

    delimiter: str
    width: int
    named: dict[str, int]
    """By key of `NAMES`."""
    experts: list[int]
    is_row_per_expert: bool

    @classmethod
    def from_header(cls, line: str) -> Self | None:
        """Letter case, spaces and punctuation in the names do not matter."""
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [re.sub(r"[^a-z0-9]", "", cell.lower()) for cell in cells]
            while names and not names[-1]:
                names.pop()
            named = {
                role: names.index(name)
                for role, known in NAMES.items()
                for name in known.split()
                if name in names
            }
            one = [at for at, name in enumerate(names) if _ONE_EXPERT.fullmatch(name)]
            several = [at for at, name in enumerate(names) if _EXPERTS.fullmatch(name)]
            # Beside ids, a column called top_k is a count.
            several = [at for at in several if names[at] != "topk"] or several
            if "layer" in named and (one or several):
                return cls(delimiter, len(names), named, one or several, len(one) == 1)
        return None
