"""Start a sandbox for one reply, talk to the tester in it, and leave nothing running."""

import json
import marshal
import os
import secrets
import selectors
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.resources import files
from typing import Any

from etude.errors import InputError
from etude.rewards.code.bubblewrap import bubblewrap
from etude.rewards.code.settings import SandboxSettings

_START_SECONDS = 120.0  # a container may have to be fetched
_END_SECONDS = 2.0
_MODULES = ("wording", "values", "peer", "limits", "solution", "child", "tester")  # in order
# Reads the modules from stdin, as a user's sandbox need not have etude, or any of these files.
_BOOTSTRAP = """
import marshal, sys
sys.modules["inside"] = type(sys)("inside")
for name, source in marshal.load(sys.stdin.buffer):
    module = sys.modules["inside." + name] = type(sys)("inside." + name)
    module.__package__ = "inside"
    exec(source, vars(module))
print("\\nstarted{}", flush=True)
module.main()
"""
_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",  # or the order of a set, and so a score, would differ between runs
    "PYTHONUTF8": "1",
    "MALLOC_ARENA_MAX": "1",  # each thread's arena would take 64 MB of the memory limit
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


class SandboxError(OSError):
    """The sandbox failed, which says nothing about the code."""


def refusal(settings: SandboxSettings, fault: str, *, started: bool) -> InputError:
    """For a trial of correct code that failed, in the sandbox or before it `started`."""
    fault = f"{fault.rstrip('.')}."
    if started:
        problem = (
            f"correct code fails here. {fault} Check the options timeout, memory and packages."
        )
    elif settings.sandbox != "bubblewrap":
        problem = f"{fault} Check the options sandbox and python."
    else:
        problem = (
            f"{fault} The model's code must be isolated. Install bubblewrap (apt install "
            "bubblewrap); in default Docker it cannot run. Or set the option sandbox = [...] to a "
            "command of your own, or run the code unprotected with sandbox = 'none'."
        )
    return InputError(f"{settings.key}: {problem}")


@cache
def _modules(compiled: bool) -> bytes:
    """Compiling takes a third of a sandbox's start, but suits only this very Python."""
    folder = files("etude.rewards.code.inside")
    modules: list[tuple[str, Any]] = []
    for name in _MODULES:
        source = (folder / f"{name}.py").read_text("utf-8")
        modules.append((name, compile(source, name, "exec") if compiled else source))
    return marshal.dumps(modules, 2)


class Sandbox:
    def __init__(self, settings: SandboxSettings) -> None:
        self._settings, self._environment = settings, _ENVIRONMENT
        python = settings.python or sys.executable
        if settings.sandbox == "bubblewrap":
            if not (program := shutil.which("bwrap")):
                raise SandboxError("bwrap is not installed")
            self._command = bubblewrap(program, settings)
        elif settings.sandbox == "none":
            self._command = [python]
        else:
            self._command = [*settings.sandbox, python]
            # The command itself may need the user's, such as DOCKER_HOST.
            kept = {key: value for key, value in os.environ.items() if not key.startswith("PYTHON")}
            self._environment = kept | _ENVIRONMENT
        if os.sep in self._command[0]:
            self._command[0] = os.path.abspath(self._command[0])  # it starts in another folder

    @contextmanager
    def started(self, job: dict[str, Any]) -> Iterator["Tester"]:
        limits = self._settings.model_dump(include={"timeout", "memory", "max_output"})
        with (
            tempfile.TemporaryDirectory(prefix="etude-code-", ignore_cleanup_errors=True) as folder,
            subprocess.Popen(
                [*self._command, "-B", "-c", _BOOTSTRAP],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=folder,
                env=self._environment,
                start_new_session=True,  # Ctrl-C is for the trainer, which finishes its step
            ) as process,
        ):
            # JSON spends up to six bytes on one of output.
            tester = Tester(process, (8 * self._settings.max_output + 64) * 2**20)
            try:
                try:
                    compiled = isinstance(self._settings.sandbox, str) and not self._settings.python
                    tester.exchange(_modules(compiled), "started", _START_SECONDS)
                    tester.ask(job | limits, _START_SECONDS)
                except TimeoutError:
                    raise SandboxError(f"it did not start in {_START_SECONDS:g} seconds") from None
                yield tester
            finally:
                tester.end()


class Tester:
    def __init__(self, process: "subprocess.Popen[bytes]", limit: int) -> None:
        assert process.stdin
        assert process.stdout
        self._pid, self._stdin, self._stdout = process.pid, process.stdin, process.stdout
        self._limit = limit
        os.set_blocking(self._stdin.fileno(), False)

    def ask(self, request: dict[str, Any], seconds: float) -> dict[str, Any]:
        key = secrets.token_hex(16)
        return self.exchange(json.dumps([key, request]).encode() + b"\n", key, seconds)

    def exchange(self, request: bytes, key: str, seconds: float) -> dict[str, Any]:
        """Send a request, and read up to the line that starts with its key. Others are noise."""
        unsent, received, start = memoryview(request), bytearray(), f"\n{key}".encode()
        deadline = time.monotonic() + seconds
        with selectors.DefaultSelector() as selector:
            selector.register(self._stdout, selectors.EVENT_READ)
            if unsent:
                selector.register(self._stdin, selectors.EVENT_WRITE)
            while len(received) < self._limit and (left := deadline - time.monotonic()) > 0:
                for ready, _ in selector.select(min(left, 3600)):
                    if ready.fileobj is self._stdin:
                        try:
                            unsent = unsent[os.write(ready.fd, unsent) :]
                        except BrokenPipeError:
                            unsent = unsent[:0]
                        if not unsent:
                            selector.unregister(self._stdin)
                        continue
                    if not (chunk := os.read(ready.fd, 2**16)):
                        last = received.decode(errors="replace").strip().rpartition("\n")[2]
                        raise SandboxError(last[-300:] or "it ended with no message")
                    received += chunk
                    if b"\n" in chunk:
                        line, whole, _ = received.partition(start)[2].partition(b"\n")
                        if whole:
                            return dict(json.loads(line))
        raise TimeoutError

    def end(self) -> None:
        """At the end of its input the tester exits, which ends even a container. Then make sure."""
        self._stdin.close()
        with suppress(SandboxError, TimeoutError):
            self.exchange(b"", "never", _END_SECONDS)
        self.kill()

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._pid, signal.SIGKILL)
