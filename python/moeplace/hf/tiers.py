"""A pool's slots, and the copies that fill them. Nothing here knows what kind of memory it is."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from moeplace import ExpertPool, place_waves, prefetch_experts
from moeplace.hf.workers import Future

Rows = NDArray[np.int32]
"""Rows of (layer, expert, slot)."""


class Copier(Protocol):
    """Fills slots in the background. Copies may end in any order, and may fail."""

    def start(self, loads: Rows, prefill: bool) -> list[Future[None]]:
        """A future for each of `loads`, which are all of one layer."""

    def stop(self) -> None:
        """Drops the copies that have not begun, and waits for the others. It can start again."""


class Tier:
    """Serves each routed expert from a slot that holds all of it."""

    def __init__(self, pool: ExpertPool, copier: Copier) -> None:
        self.pool = pool
        self._copier = copier
        self._copies: dict[int, Future[None]] = {}
        """By slot, oldest first: those that have not been waited for."""
        self._is_sound = True
        """Whether each slot in use is filled, or in `_copies`. An interrupt can come anywhere."""

    def serve(
        self,
        layer: int,
        routing: NDArray[np.int64],
        use: Callable[[int, int], None],
        *,
        prefill: bool = False,
        requests: ArrayLike | None = None,
        guess: Callable[[], ArrayLike] | None = None,
    ) -> None:
        """Calls `use(expert, slot)` once for each routed expert: residents first, while the others
        arrive. The slot may be written again once that returns. `guess` gives the next layer's
        likely experts.
        """
        if not self._is_sound:
            self.reset()
        self._is_sound = False
        try:
            waves = place_waves(self.pool, layer, routing, prefill=prefill, requests=requests)
            for wave in waves:
                self._start(wave.loads, prefill)
                if guess and wave is waves[-1]:
                    self._start(prefetch_experts(self.pool, layer + 1, guess()).loads, prefill)
                experts = dict(
                    zip(wave.slots.ravel().tolist(), routing.ravel().tolist(), strict=True)
                )
                experts.pop(-1, None)
                arriving = [slot for slot in self._copies if slot in experts]
                for slot in [*(experts.keys() - arriving), *arriving]:
                    self._wait(slot)
                    use(experts[slot], slot)
            if not guess:
                # Wrong guesses end here, so that none can fail in a later pass.
                for slot in list(self._copies):
                    self._wait(slot)
        except BaseException:
            self.reset()
            raise
        self._is_sound = True

    def reset(self) -> None:
        """Empties every slot. After a fault, that costs less than working out which are whole."""
        self._is_sound = False
        self._copier.stop()
        self._copies.clear()
        self.pool.clear()
        self._is_sound = True

    def _start(self, loads: Rows, prefill: bool) -> None:
        if slots := loads[:, 2].tolist():
            for slot in slots:
                # A prefetch may still be writing there.
                self._wait(slot)
            self._copies.update(zip(slots, self._copier.start(loads, prefill), strict=True))

    def _wait(self, slot: int) -> None:
        if copy := self._copies.pop(slot, None):
            copy.result()
