"""`Workers`."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Workers:
    """Threads that take jobs in order. They start again after `stop`, and after a fork."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._renew()

    def submit(self, job: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        if self._process != os.getpid():
            self._renew()
        return self._threads.submit(job, *args, **kwargs)

    def stop(self) -> None:
        """Drops the jobs that have not begun, and waits for the others."""
        self._threads.shutdown(cancel_futures=True)
        self._renew()

    def _renew(self) -> None:
        self._threads, self._process = ThreadPoolExecutor(self._count, "moeplace"), os.getpid()
