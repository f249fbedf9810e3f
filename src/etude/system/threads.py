"""Time limits on Python code, on a thread of its own or on the calling one."""

import ctypes
import math
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from etude.system.isolation import keep_own_folder
from etude.system.signals import interruptible, interrupting, shield

T = TypeVar("T")
_MOST_THREADS = 8  # by default


class Overdue(BaseException):
    """The time is up. It is no Exception, so that the code at fault does not swallow it."""


class TimedWork(Generic[T]):
    """Work that starts at once, on a thread that cannot keep the process alive."""

    def __init__(self, work: Callable[[], T], limit: float) -> None:
        self._deadline = time.monotonic() + limit
        self._outcome: list[tuple[T] | BaseException] = []
        self._ready = threading.Event()
        self._thread = threading.Thread(target=self._run, args=[work], daemon=True)
        self._thread.start()
        self._ready.wait()

    def _run(self, work: Callable[[], T]) -> None:
        try:
            keep_own_folder()
            self._ready.set()
            result = work()
            # It is late even if its caller, busy with another reward, was later still.
            self._outcome.append((result,) if time.monotonic() <= self._deadline else Overdue())
        except BaseException as error:
            self._outcome.append(error)
            self._ready.set()

    def result(self) -> T:
        while self._thread.is_alive() and (left := self._deadline - time.monotonic()) > 0:
            self._thread.join(min(left, 0.1))  # only between waits can this thread be abandoned
        outcome = self._outcome[0] if self._outcome else Overdue()
        self.abandon()
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome[0]

    def abandon(self) -> None:
        """Raise Overdue in it when it next runs Python code: a busy loop would hold the GIL."""
        if not self._outcome:
            self._outcome.append(Overdue())
            thread = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(Overdue))


def default_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)


def map_on_threads(function: Callable[[Any], T], items: Sequence[Any], size: int | None) -> list[T]:
    """Unlike with an executor, neither an interruption nor the exit waits for what has begun."""
    threads = size or default_threads()
    waiting, results = iter(range(len(items))), {}

    def work() -> None:
        shield()
        for number in waiting:
            results[number] = function(items[number])

    try:
        for job in [TimedWork(work, math.inf) for _ in items[:threads]]:
            job.result()
    finally:
        deque(waiting, 0)  # so that no more are begun
    return [results[number] for number in range(len(items))]


def run_here(work: Callable[[], T], limit: float) -> T:
    """On the main thread, where the work's own signals function, if the caller is on it."""
    if not interruptible():
        return TimedWork(work, limit).result()
    deadline = time.monotonic() + limit
    # Not SIGALRM, which the work may use, nor SIGUSR1 or 2, which job schedulers do.
    with interrupting(signal.SIGVTALRM, Overdue, lambda: time.monotonic() >= deadline, again=0.05):
        return work()
