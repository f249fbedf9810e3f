"""Call a user's functions for one episode, while the others go on, and within a time limit."""

import inspect
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from etude.system.eventloop import EventLoop
from etude.system.isolation import State, in_folder, keep_own_folder


class CallTimeout(Exception):
    """Apart from TimeoutError, which the function itself may raise."""

    @classmethod
    def after(cls, limit: float) -> "CallTimeout":
        return cls(f"it took over {limit:g} seconds (env.timeout)")


@dataclass(frozen=True)
class _Job:
    work: Callable[[], Any]
    limit: float | None
    folder: State
    future: Future[Any]


class ThreadPool:
    """Each caller has a worker to itself until there are `size`, and later ones share them."""

    def __init__(self, size: int) -> None:
        self._size, self._workers = size, list[_Worker]()
        # One for the run, as an async client stays bound to the loop that first used it.
        self.loop = EventLoop()
        self.clock = EventLoop()  # which a user's coroutine cannot block

    def assign(self) -> "_Worker":
        self._workers = [worker for worker in self._workers if worker.callers]
        if len(self._workers) < self._size:
            self._workers.append(_Worker(self))
        worker = min(self._workers, key=lambda worker: worker.callers)
        worker.callers += 1
        return worker

    def close(self) -> None:
        self.loop.close()
        self.clock.close()


class Caller:
    """Plain functions all run on one thread, as a database's connection may insist."""

    def __init__(self, pool: ThreadPool) -> None:
        self._pool, self._folder = pool, State()
        self._worker: _Worker | None = None

    def start(self, work: Callable[[], Any], limit: float | None) -> Future[Any]:
        """What `work` returns, awaited if it must be. After `limit` seconds it is CallTimeout."""
        self._worker = self._worker or self._pool.assign()
        self._worker.put(job := _Job(work, limit, self._folder, Future()))
        return job.future

    def close(self) -> None:
        if self._worker:
            self._worker.leave()
            self._worker = None


class _Worker:
    """Runs jobs in order. A job's time starts when it does."""

    def __init__(self, pool: ThreadPool) -> None:
        self.callers = 0
        self._pool, self._jobs, self._changed = pool, deque[_Job](), threading.Condition()
        self._thread: threading.Thread | None = None
        self._running: Future[Any] | None = None

    def put(self, job: _Job) -> None:
        job.future.add_done_callback(lambda _: self._wake())
        self._jobs.append(job)
        self._wake()

    def leave(self) -> None:
        self.callers -= 1
        self._wake()

    def _wake(self) -> None:
        with self._changed:
            hangs = self._running and self._running.done()  # and Python cannot end a thread
            if self._jobs and (hangs or not self._thread):
                self._running = None
                self._thread = threading.Thread(target=self._serve, daemon=True)
                self._thread.start()
            self._changed.notify_all()

    def _serve(self) -> None:
        has_folder = keep_own_folder()
        while job := self._take():
            result, error = None, None
            try:
                if job.limit:
                    late = partial(_settle, job.future, None, CallTimeout.after(job.limit))
                    _cancel_with(job.future, self._pool.clock.after(job.limit, late))
                with in_folder(job.folder) if has_folder else nullcontext():
                    result = job.work()
            except BaseException as raised:  # a tool may run the policy's call of exit()
                error = raised
            with self._changed:
                if self._running is job.future:
                    self._running = None
            if inspect.isawaitable(result):
                _cancel_with(job.future, self._pool.loop.start(_awaited(result, job.future)))
            else:
                _settle(job.future, result, error)

    def _take(self) -> _Job | None:
        """None if this thread has been replaced, or has nobody left to serve."""
        with self._changed:
            if self._thread is not threading.current_thread():
                return None
            self._changed.wait_for(lambda: self._jobs or not self.callers)
            if not self._jobs:
                self._thread = None
                return None
            self._running = (job := self._jobs.popleft()).future
            return job


def _cancel_with(future: Future[Any], task: Future[Any]) -> None:
    future.add_done_callback(lambda _: task.cancel())


async def _awaited(result: Awaitable[Any], future: Future[Any]) -> None:
    try:
        _settle(future, await result, None)
    except BaseException as error:  # or the episode would wait for its time limit
        _settle(future, None, error)


def _settle(future: Future[Any], result: Any, error: BaseException | None) -> None:
    with suppress(InvalidStateError):  # the work or its timer, whichever is first
        future.set_result(result) if error is None else future.set_exception(quotable(error))


def quotable(error: BaseException) -> BaseException:
    """One whose text cannot be made, such as KeyError(10**5000), gives way to its class's name."""
    try:
        str(error)
    except Exception:
        return RuntimeError(type(error).__name__).with_traceback(error.__traceback__)
    return error
