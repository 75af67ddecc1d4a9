"""`Slots`."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

_PAGE = 4096


class Slots:
    """A tier's memory. With `leads`, from `Checkpoint.direct_leads`, each slot has a page to spare,
    and an expert starts in it where a direct read needs no copy.
    """

    def __init__(
        self,
        allocate: Callable[[int, int], Tensor],
        count: int,
        slot_bytes: int,
        leads: NDArray[np.int32] | None,
    ) -> None:
        self.count, self._slot_bytes, self._leads = count, slot_bytes, leads
        width = slot_bytes if leads is None else (-(-slot_bytes // _PAGE) + 1) * _PAGE
        self._bytes = allocate(count, width)

    def lead(self, layer: int, expert: int) -> int:
        return 0 if self._leads is None else self._leads.item(layer, expert)

    def after(self, lead: int) -> Tensor:
        """`[count, slot_bytes]`: all slots, as experts with this lead use them."""
        return self._bytes[:, lead : lead + self._slot_bytes]

    def of(self, layer: int, expert: int, slot: int) -> Tensor:
        return self.after(self.lead(layer, expert))[slot]
