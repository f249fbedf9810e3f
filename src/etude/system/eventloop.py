"""An event loop on a thread of its own, as a notebook's thread already has one.

It lasts from call to call, as async clients stay bound to the loop that they were first used on.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


class _Daemons(ThreadPoolExecutor):
    """For `asyncio.to_thread`. The process's exit would wait for a usual executor's threads."""

    def __init__(self) -> None:
        super().__init__()
        self._waiting: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._lock, self._busy = threading.Lock(), 0

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._waiting.append((partial(fn, *args, **kwargs), future))
            if self._busy < self._max_workers:
                threading.Thread(target=self._serve, daemon=True).start()
                self._busy += 1
        return future

    def _serve(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._busy -= 1
                    return
                work, future = self._waiting.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except BaseException as error:
                    future.set_exception(error)


class EventLoop:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(_Daemons())
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        self._loop.run_forever()
        if left := asyncio.all_tasks(self._loop):
            for task in left:
                task.cancel()
            self._loop.run_until_complete(asyncio.wait(left, timeout=5))
        self._loop.close()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def after(self, seconds: float, action: Callable[[], None]) -> Future[None]:
        """A timer that needs no thread of its own. Cancel the future to stop it."""

        async def later() -> None:
            await asyncio.sleep(seconds)
            action()

        return self.start(later())

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Wait for the result. An interruption cancels the work, as does closing the loop."""
        future = self.start(work)
        try:
            # In short waits, between which a thread can be interrupted. Work that arrives while
            # the loop closes never ends.
            while not (future.done() or self._loop.is_closed()):
                wait([future], 0.1)
        finally:
            future.cancel()
        return future.result()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
