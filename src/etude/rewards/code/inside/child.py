"""The tester's hold on the code's process: it starts it, watches its limits, and ends it."""

import os
import signal
import time
from contextlib import suppress
from typing import Any

from .limits import MEGABYTE, confine
from .peer import Peer, Stopped
from .solution import Solution

_THREADS = 64
_TICK = 0.01  # seconds


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("stream")
    with __import__("tempfile").TemporaryFile() as file:
        return os.dup(file.fileno())


class Child(Peer):
    """A fork, so it sees all that this process has read so far: that is never an expected value."""

    def __init__(self, job: dict[str, Any], test: dict[str, Any]) -> None:
        self._job = job
        self._status: int | None = None
        self._deadline = float("inf")
        self.stopped = ""  # why, once it has been
        self.timed_out = False
        limit = job["max_output"] * MEGABYTE
        stdin, self._stdout = _nameless_file(), _nameless_file()
        if job["kind"] == "stdin":
            os.pwrite(stdin, test["input"].encode(errors="replace"), 0)
        (reads, their_writes), (their_reads, writes) = os.pipe(), os.pipe()
        self._pid = os.fork()
        if not self._pid:
            os.dup2(stdin, 0)
            os.dup2(self._stdout, 1)
            low, high = sorted((their_reads, their_writes))
            for span in ((3, low), (low + 1, high), (high + 1, 1024)):
                os.closerange(*span)
            confine(job["memory"], job["max_output"], job["denied"])
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            ends = open(their_reads, "rb"), open(their_writes, "wb")  # noqa: SIM115
            Solution(*ends, 2**40).run(job, test)
        for number in (stdin, their_reads, their_writes):
            os.close(number)
        super().__init__(open(reads, "rb"), open(writes, "wb"), limit)  # noqa: SIM115
        if not self._reader.readline():
            raise SystemExit(1)  # none of the code has run, so the sandbox is at fault
        signal.signal(signal.SIGALRM, self._check)

    def __enter__(self) -> None:
        """Start the clock."""
        self._deadline = time.monotonic() + self._job["timeout"]
        signal.setitimer(signal.ITIMER_REAL, _TICK, _TICK)

    def __exit__(self, *_: object) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)
        self._deadline = float("inf")

    def _check(self, *_: object) -> None:
        if self.stopped:
            return
        if time.monotonic() > self._deadline:
            self.timed_out = True
            raise self._stop(f"It ran over the time limit of {self._job['timeout']:g} seconds.")
        with suppress(OSError):  # it has ended, or there is no /proc
            if self._status is None and os.stat(f"/proc/{self._pid}/task").st_nlink > _THREADS + 2:
                raise self._stop(f"It went over the limit of {_THREADS} threads.")

    def _stop(self, why: str) -> Stopped:
        self.stopped = self.stopped or why
        self._kill()
        return Stopped(self.stopped)

    def _kill(self) -> None:
        if self._status is None:
            try:
                os.kill(self._pid, signal.SIGKILL)
                self.wait()
            except (ProcessLookupError, ChildProcessError):  # a tick came just as it was reaped
                self._status = 0

    def wait(self) -> int:
        if self._status is None:
            self._status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        return self._status

    def lost(self, reason: str) -> Stopped:
        if reason == "garbled":
            return self._stop("It wrote to a descriptor that is not its own.")
        if reason == "output" or self.wait() == -signal.SIGXFSZ:
            return self._stop(f"It went over the output limit of {self._job['max_output']} MB.")
        if (status := self.wait()) < 0:
            return self._stop(f"It crashed: {signal.strsignal(-status)}.")
        early = "" if self._job.get("cell") else " before the test was over"
        return self._stop(f"It exited with status {status}{early}.")

    def permit(self, operation: str, arguments: Any) -> None:
        """The code may use what a test hands it, but not look through that into the tester."""
        ours = type(arguments[0]).__module__ == "__main__"  # of a class that the tests define
        if operation in ("getattr", "setattr"):
            ours = ours and not arguments[1].startswith("_")
        if not (ours or operation in ("call", "iter", "next", "bool")):
            raise TypeError(f"{operation} is not allowed on this object of the tests")

    def outcome(self, test: dict[str, Any]) -> dict[str, Any]:
        """Of a test that is an input: its `output` or its `fault`. A cell may have both."""
        reply = {}
        try:
            with self:
                if self._job["kind"] == "calls" or self._reader.peek(1):  # type: ignore[attr-defined]
                    kind, text = self.receive()
                    if kind == "value":
                        return {"output": str(text)}
                    reply["fault"] = f"It raised {text}"
                elif self.wait():
                    raise self.lost("ended")
        except Stopped:
            reply["fault"] = self.stopped
        if not reply or self._job.get("cell"):
            size = os.fstat(self._stdout).st_size
            reply["output"] = os.pread(self._stdout, size, 0).decode(errors="replace")
        return reply

    def close(self) -> None:
        self._kill()
        os.close(self._stdout)
        self._reader.close()
        with suppress(OSError):
            self._writer.close()
