"""The bubblewrap command: an empty machine that holds Python and its standard library."""

import importlib.util
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from etude.errors import InputError
from etude.rewards.code.settings import SandboxSettings

_LIBRARIES = ("/usr/lib", "/usr/lib64", "/usr/local/lib", "/lib", "/lib64", "/nix/store")
_PACKAGES = "/packages"


def bubblewrap(program: str, settings: SandboxSettings) -> list[str]:
    """The command, up to and including Python's options."""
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

    folders = []
    for folder in dict.fromkeys(
        [*map(Path, _LIBRARIES), library, library.with_name(sys.platlibdir)]
    ):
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
