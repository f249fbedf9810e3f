"""A pool of killable processes, for work that may never return.

They are plain subprocesses that exchange JSON lines: signals work only on a main thread, and
`multiprocessing` would import the user's script again.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import LifoQueue
from typing import Any

from etude.errors import first_line
from etude.rewards.watchdog import map_on_threads

_MAX_WORKERS = 8


class WorkerError(Exception):
    """The job raised an exception, or its process died."""


class _Worker:
    def __init__(self, module: str) -> None:
        self._module = module
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, arguments: Sequence[Any], timeout: float) -> Any:
        """The job's result, a TimeoutError or a WorkerError. The clock starts with the job."""
        process = self._process or self._start()
        assert process.stdin is not None
        assert process.stdout is not None
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            process.kill()

        timer = threading.Timer(timeout, expire)
        timer.start()
        with suppress(BrokenPipeError):
            process.stdin.write(json.dumps([timeout, arguments]).encode() + b"\n")
            process.stdin.flush()
        line = process.stdout.readline()
        timer.cancel()
        timer.join()
        if expired.is_set() or not line:
            self.close()
            return TimeoutError() if expired.is_set() else WorkerError("the worker process died")
        reply = json.loads(line)
        return WorkerError(reply["error"]) if "error" in reply else reply["result"]

    def _start(self) -> "subprocess.Popen[bytes]":
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", self._module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,  # Ctrl-C is for the trainer, which finishes its step
        )
        assert self._process.stdout is not None
        self._process.stdout.readline()  # its imports are done
        return self._process

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.communicate()


class WorkerPool:
    """Runs the function that `module` passes to `serve`. Workers start when first needed."""

    def __init__(self, module: str, size: int | None = None) -> None:
        self._workers = [
            _Worker(module) for _ in range(size or min(os.cpu_count() or 1, _MAX_WORKERS))
        ]
        self._idle: LifoQueue[_Worker] = LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def map(self, jobs: Sequence[Sequence[Any]], timeout: float) -> list[Any]:
        def run(arguments: Sequence[Any]) -> Any:
            worker = self._idle.get()
            try:
                return worker.ask(arguments, timeout)
            finally:
                self._idle.put(worker)

        return map_on_threads(run, jobs, len(self._workers))

    def close(self) -> None:
        for worker in self._workers:
            worker.close()


def serve(function: Callable[..., Any]) -> None:
    """A worker's side: answer jobs until the trainer closes the pipe."""
    replies, sys.stdout = sys.stdout, sys.stderr
    alarm = getattr(signal, "alarm", lambda _: 0)
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        timeout, arguments = json.loads(line)
        alarm(int(timeout) + 10)  # ends this process if the trainer is no longer there to
        try:
            reply = {"result": function(*arguments)}
        except Exception as error:
            reply = {"error": first_line(error)}
        alarm(0)
        print(json.dumps(reply), file=replies, flush=True)
