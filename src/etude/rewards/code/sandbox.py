"""Start a sandbox for one reply, talk to the tester in it, and leave nothing running."""

import importlib.util
import json
import marshal
import os
import secrets
import selectors
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from etude.errors import InputError
from etude.rewards.code.settings import SandboxSettings
from etude.system.files import tables_beside

_START_SECONDS = 120.0  # a container may have to be fetched
_END_SECONDS = 2.0
_SLACK = 10.0  # seconds. The tester keeps the clock; this is for when it is stuck itself.
_MODULES = ("wording", "values", "peer", "limits", "solution", "child", "tester")  # in order
# Reads the modules from stdin, as a user's sandbox need not have etude, or any of these files.
_BOOTSTRAP = """
import marshal, sys
sys.modules["inside"] = type(sys)("inside")
for name, source in marshal.load(sys.stdin.buffer):
    module = sys.modules["inside." + name] = type(sys)("inside." + name)
    module.__package__ = "inside"
    exec(source, vars(module))
module.main()
"""
_LIBRARIES, _ENVIRONMENT, _DENIED = tables_beside(__file__).values()
_PACKAGES = "/packages"


class SandboxError(Exception):
    """The sandbox failed, which says nothing about the code."""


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
        self._settings, self._closed = settings, False
        self._running: set[Tester] = set()

    @cached_property
    def _command(self) -> list[str]:
        settings = self._settings
        if settings.sandbox == "bubblewrap":
            program, *arguments = _bubblewrap(settings)
        else:
            wrapper = [] if settings.sandbox == "none" else settings.sandbox
            program, *arguments = *wrapper, settings.python or sys.executable
        if os.sep in program:
            program = os.path.abspath(program)  # it starts in another folder
        return [program, *arguments, "-B", "-c", _BOOTSTRAP]

    def probe(self) -> None:
        """Raise InputError unless correct code runs here."""
        settings = self._settings
        try:
            trial = self.run_cell("".join(f"import {name}\n" for name in settings.packages))
        except SandboxError as error:
            fix = "Check the options sandbox and python."
            if settings.sandbox == "bubblewrap":
                fix = (
                    "The model's code must be isolated. Install bubblewrap (apt install "
                    "bubblewrap); in default Docker it cannot run. Or set the option sandbox = "
                    "[...] to a command of your own, or run the code unprotected with "
                    "sandbox = 'none'."
                )
            raise InputError(f"{settings.key}: {error} {fix}") from None
        if fault := trial.get("fault"):
            raise InputError(
                f"{settings.key}: correct code fails here. {fault.rstrip('.')}. "
                "Check the options timeout, memory and packages."
            )

    def run_cell(self, code: str) -> dict[str, Any]:
        """Run code as a notebook would. The reply has its `output`, and any `fault`."""
        with self.started([code], "stdin", cell=True) as tester:
            return tester.ask({"input": ""})

    @contextmanager
    def started(self, readings: Sequence[str], kind: str, **details: Any) -> Iterator["Tester"]:
        """Start a tester for tests of one `kind`: "asserts", "calls" or "stdin"."""
        settings = self._settings
        job = {"readings": readings, "kind": kind, "denied": [*_DENIED.values()], **details}
        job |= settings.model_dump(include={"timeout", "memory", "max_output"})
        # A user's command may need their environment, such as DOCKER_HOST.
        inherited = os.environ.items() if isinstance(settings.sandbox, list) else ()
        environment = {key: value for key, value in inherited if not key.startswith("PYTHON")}
        try:
            self._refuse_if_closed()
            with (
                TemporaryDirectory(prefix="etude-code-", ignore_cleanup_errors=True) as folder,
                subprocess.Popen(
                    self._command,
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    cwd=folder,
                    env=environment | _ENVIRONMENT,
                    start_new_session=True,  # Ctrl-C is for the trainer, which finishes its step
                ) as process,
            ):
                self._running.add(tester := Tester(process, settings))
                try:
                    self._refuse_if_closed()  # in case `close` came while it started
                    tester.begin(job)
                    yield tester
                finally:
                    self._running.discard(tester)
                    tester.end()
        except OSError as error:
            raise SandboxError(f"The sandbox failed: {str(error).rstrip('.')}.") from None

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise OSError("the run has ended")

    def close(self) -> None:
        self._closed = True
        for tester in self._running.copy():
            tester.kill()


def _bubblewrap(settings: SandboxSettings) -> list[str]:
    """The command, up to Python's options, for an empty machine with Python's standard library."""
    if not (program := shutil.which("bwrap")):
        raise OSError("bwrap is not installed")
    # The interpreter beneath any venv, which may lie within the project.
    python = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    library = Path(sys.base_prefix).resolve() / "lib"  # not the prefix, which may be a home folder
    command = [program, "--unshare-all", "--cap-drop", "ALL", "--die-with-parent", "--new-session"]
    command += ["--as-pid-1"]  # so the code cannot signal the tester, and dies with it
    command += ["--hostname", "sandbox", "--proc", "/proc", "--dev", "/dev"]
    if "--size" in subprocess.run([program, "--help"], capture_output=True, text=True).stdout:
        command += ["--size", str(settings.max_output * 2**20), "--tmpfs", "/tmp"]
    else:
        command += ["--dir", "/tmp"]  # read-only, as an old bubblewrap cannot bound it

    libraries = [*map(Path, _LIBRARIES), library, library.with_name(sys.platlibdir)]
    folders = []
    for folder in dict.fromkeys(libraries):
        if folder.is_symlink() and str(folder.resolve()) in _LIBRARIES:
            command += ["--symlink", os.readlink(folder), str(folder)]
        elif folder.is_dir():
            command += ["--ro-bind", str(folder), str(folder)]
            folders.append(folder)
    for folder in _private(folders, library):
        command += ["--tmpfs", str(folder), "--remount-ro", str(folder)]
    for file in (python, "/etc/ld.so.cache"):
        command += ["--ro-bind-try", file, file]
    for path in (path for name in settings.packages for path in _package(settings.key, name)):
        command += ["--ro-bind", str(path), f"{_PACKAGES}/{path.name}"]
    for mount in ("/proc", "/dev", "/"):
        command += ["--remount-ro", mount]
    command += ["--setenv", "LD_LIBRARY_PATH", str(library), "--setenv", "PYTHONPATH", _PACKAGES]
    # With -P, the tests cannot import a file that the code has written.
    return [*command, "--chdir", "/tmp", python, "-S", "-P"]


def _private(folders: Sequence[Path], python: Path) -> list[Path]:
    """The user's own among the libraries. An installed package may hold a benchmark's answers."""
    found = {path for f in folders for path in f.glob("python3*/*-packages") if path.is_dir()}
    for path in (Path.cwd(), Path.home(), Path(sys.prefix)):
        inside = any(folder in path.parents for folder in folders)
        if inside and path.is_dir() and not python.is_relative_to(path):
            found.add(path)
    return sorted(path for path in found if found.isdisjoint(path.parents))


def _package(key: str, name: str) -> list[Path]:
    spec = importlib.util.find_spec(name) if name.isidentifier() else None
    if not (spec and spec.has_location and spec.origin):
        raise InputError(
            f"{key}.packages: '{name}' is not installed. Give the name that is imported."
        )
    path = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
    return [path, *path.parent.glob(f"{name}.libs")]  # where a wheel keeps its shared libraries


class Tester:
    def __init__(self, process: Any, settings: SandboxSettings) -> None:
        self._pid, self._stdin, self._stdout = process.pid, process.stdin, process.stdout
        self._settings = settings
        os.set_blocking(self._stdin.fileno(), False)

    def begin(self, job: dict[str, Any]) -> None:
        compiled = isinstance(self._settings.sandbox, str) and not self._settings.python
        request = _modules(compiled) + json.dumps(job).encode() + b"\n"
        if self._exchange(request, "started", _START_SECONDS) is None:
            raise OSError(f"it did not start in {_START_SECONDS:g} seconds")

    def ask(self, test: dict[str, Any], steps: int = 1) -> dict[str, Any]:
        """Run a test, which has the time limit for each of so many `steps`."""
        key, seconds = secrets.token_hex(16), steps * self._settings.timeout + _SLACK
        reply = self._exchange(json.dumps([key, test]).encode() + b"\n", key, seconds)
        return reply or {"fault": "It ran over the time limit.", "timed_out": True}

    def _exchange(self, request: bytes, key: str, seconds: float) -> dict[str, Any] | None:
        """Send a request, and read up to the line that starts with its key. Others are noise."""
        unsent, received, start = memoryview(request), bytearray(), f"\n{key}".encode()
        limit = (8 * self._settings.max_output + 64) * 2**20  # JSON spends up to six bytes on one
        deadline = time.monotonic() + seconds
        with selectors.DefaultSelector() as selector:
            selector.register(self._stdout, selectors.EVENT_READ)
            if unsent:
                selector.register(self._stdin, selectors.EVENT_WRITE)
            while len(received) < limit and (left := deadline - time.monotonic()) > 0:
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
                        raise OSError(last[-300:] or "it ended with no message")
                    received += chunk
                    if b"\n" in chunk:
                        line, whole, _ = received.partition(start)[2].partition(b"\n")
                        if whole:
                            return dict(json.loads(line))
        return None  # it is late

    def end(self) -> None:
        """At the end of its input the tester exits, which ends even a container. Then make sure."""
        self._stdin.close()
        with suppress(OSError):
            self._exchange(b"", "never", _END_SECONDS)
        self.kill()

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._pid, signal.SIGKILL)
