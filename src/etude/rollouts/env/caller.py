"""Call a user's functions for one episode, while the others go on, and within a time limit."""

import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from etude.system.eventloop import EventLoop
from etude.system.isolation import keep_own_folder

_Job = tuple[Callable[[], Any], Future[Any]]


class CallTimeout(Exception):
    """Apart from TimeoutError, which the function itself may raise."""

    @classmethod
    def after(cls, limit: float) -> "CallTimeout":
        return cls(f"it took over {limit:g} seconds (env.timeout)")


class Caller:
    """Plain functions all run on one thread, as a database's connection may insist."""

    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._jobs: SimpleQueue[_Job | None] | None = None
        self._free = threading.Event()

    def start(self, work: Callable[[], Any], limit: float | None) -> Future[Any]:
        """What `work` returns, awaited if it must be. After `limit` seconds it is CallTimeout."""
        if not (self._jobs and self._free.is_set()):  # Python cannot end a thread that hangs
            self.close()
            self._jobs, self._free = SimpleQueue(), threading.Event()
            threading.Thread(target=self._serve, args=[self._jobs, self._free], daemon=True).start()
        future: Future[Any] = Future()
        if limit:
            timer = threading.Timer(limit, _settle, [future, None, CallTimeout.after(limit)])
            timer.daemon = True
            timer.start()
            future.add_done_callback(lambda _: timer.cancel())
        self._free.clear()
        self._jobs.put((work, future))
        return future

    def _serve(self, jobs: SimpleQueue[_Job | None], free: threading.Event) -> None:
        keep_own_folder()
        for work, future in iter(jobs.get, None):
            result, error = None, None
            try:
                result = work()
            except BaseException as raised:  # a tool may run the policy's call of exit()
                error = raised
            free.set()
            if inspect.isawaitable(result):
                task = self._loop.start(_awaited(result, future))
                future.add_done_callback(lambda _, task=task: task.cancel())  # type: ignore[misc]
            else:
                _settle(future, result, error)

    def close(self) -> None:
        if self._jobs:
            self._jobs.put(None)
            self._jobs = None


async def _awaited(result: Awaitable[Any], future: Future[Any]) -> None:
    try:
        _settle(future, await result, None)
    except BaseException as error:  # or the episode would wait for its time limit
        _settle(future, None, error)


def _settle(future: Future[Any], result: Any, error: BaseException | None) -> None:
    with suppress(InvalidStateError):  # the work or its timer, whichever is first
        future.set_exception(error) if error else future.set_result(result)
