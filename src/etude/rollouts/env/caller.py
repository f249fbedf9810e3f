"""Keep each episode's calls on one thread, as a database's connection may insist."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from etude.system.isolation import WorkingFolder
from etude.system.threads import DaemonExecutor, EventLoop, TimedOut, run_here, settle

_TOO_SLOW = "it took over {:g} seconds (env.timeout)"


class ThreadPool:
    """Each caller has a thread to itself until there are `size`, and later ones share them."""

    def __init__(self, size: int) -> None:
        self._size, self._callers = size, Counter[DaemonExecutor]()
        self._loop = EventLoop()  # for all async calls of the run

    def acquire(self) -> DaemonExecutor:
        if len(self._callers) < self._size:
            self._callers[DaemonExecutor(1, self._loop)] = 0
        executor = min(self._callers, key=self._callers.__getitem__)
        self._callers[executor] += 1
        return executor

    def release(self, executor: DaemonExecutor) -> None:
        self._callers[executor] -= 1
        if not self._callers[executor]:
            del self._callers[executor]
            executor.shutdown()

    def close(self) -> None:
        for executor in self._callers:
            executor.shutdown()
        self._loop.close()


class Caller:
    """Makes one episode's calls, in its own working folder. It takes a thread at the first."""

    def __init__(self, pool: ThreadPool) -> None:
        self._pool, self._folder = pool, WorkingFolder()
        self._executor: DaemonExecutor | None = None

    def start(self, function: Callable[[], Any], limit: float | None) -> Future[Any]:
        """Start a plain or async call. Time spent queueing for a shared thread does not count."""
        self._executor = self._executor or self._pool.acquire()
        in_folder = partial(self._folder.run, function)
        return self._executor.start(in_folder, limit, _TOO_SLOW.format(limit or 0))

    def close(self) -> None:
        if self._executor:
            self._pool.release(self._executor)
            self._executor = None


def call_here(function: Callable[[], Any], limit: float) -> Future[Any]:
    """Make a plain call on the main thread. Returns its finished future."""
    future: Future[Any] = Future()
    try:
        settle(future, run_here(function, limit))
    except TimedOut:
        settle(future, None, TimedOut(_TOO_SLOW.format(limit)))
    except (Exception, SystemExit) as error:
        settle(future, None, error)
    return future
