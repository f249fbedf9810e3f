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
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from etude.errors import InputError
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
_LIBRARIES = ("/usr/lib", "/usr/lib64", "/usr/local/lib", "/lib", "/lib64", "/nix/store")
_PACKAGES = "/packages"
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
        fix = "Check the options timeout, memory and packages."
        problem = f"correct code fails here. {fault} {fix}"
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
            self._command = _bubblewrap(program, settings)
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


def _bubblewrap(program: str, settings: SandboxSettings) -> list[str]:
    """The command, up to Python's options, for an empty machine with Python's standard library."""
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
