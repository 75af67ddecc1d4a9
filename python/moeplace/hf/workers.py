"""Background jobs that Ctrl-C cannot wedge.

The conditions and semaphores behind `concurrent.futures` are written in Python, and an interrupt
inside one leaves it locked for ever. This uses only primitives that are written in C.
"""

import _thread
import functools
import os
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from threading import Lock
from typing import Any, Generic, ParamSpec, TypeVar, cast

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Future(Generic[_T]):
    """An outcome that one thread gives, and one other waits for."""

    def __init__(self) -> None:
        self.has_ended = False
        self._value: _T | None = None
        self._error: BaseException | None = None
        self._pending = Lock()
        self._pending.acquire()

    def end(self, value: _T | None = None, error: BaseException | None = None) -> None:
        self._value, self._error, self.has_ended = value, error, True
        self._pending.release()

    def result(self) -> _T:
        if not self.has_ended:
            self._pending.acquire()
        if self._error:
            raise self._error
        return cast(_T, self._value)


class Workers:
    """Threads that take jobs in order. They end with this object, and start again after a fork."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._crew = self._start()

    def submit(self, job: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        crew, future = self._own_crew(), Future[_T]()
        crew.jobs.put((crew.stops, functools.partial(job, *args, **kwargs), future))
        return future

    def stop(self) -> None:
        """Drops the jobs that have not begun, whose futures never end, and waits for the others."""
        crew = self._own_crew()
        crew.stops += 1
        for busy in crew.busy:
            with busy:
                pass

    def _own_crew(self) -> "_Crew":
        if self._crew.process != os.getpid():
            self._crew = self._start()
        return self._crew

    def _start(self) -> "_Crew":
        crew = _Crew(self._count)
        for busy in crew.busy:
            _thread.start_new_thread(crew.work, (busy,))
            weakref.finalize(self, crew.jobs.put, None).atexit = False
        return crew


class _Crew:
    """What the threads share. They must not keep their `Workers` alive."""

    def __init__(self, count: int) -> None:
        self.process, self.stops = os.getpid(), 0
        self.busy = [Lock() for _ in range(count)]
        self.jobs: SimpleQueue[tuple[int, Callable[[], Any], Future[Any]] | None] = SimpleQueue()

    def work(self, busy: _thread.LockType) -> None:
        while entry := self.jobs.get():
            with busy:
                self._run(*entry)
            del entry

    def _run(self, stops: int, job: Callable[[], Any], future: Future[Any]) -> None:
        if stops == self.stops:
            try:
                future.end(job())
            except BaseException as error:
                future.end(error=error)
