"""A user's code: load what is named as "my_file.py:name", and see which keywords it takes."""

import inspect
import os
import sys
import sysconfig
import traceback
import zlib
from collections.abc import Callable, Mapping
from contextlib import chdir
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from etude.errors import InputError, did_you_mean, first_line
from etude.system.files import user_path
from etude.system.isolation import restoring

_LIBRARIES = (sysconfig.get_path("stdlib"), f"{Path(__file__).parents[1]}{os.sep}", "<frozen")
_imported: dict[str, ModuleType] = {}


def is_plugin(spec: str) -> bool:
    return ".py:" in spec or spec.endswith(".py")


def is_installed(file: str) -> bool:
    """Whether a source file is Python's, etude's or a package's, and so not the user's."""
    return file.startswith(_LIBRARIES) or "-packages" in file


def load_isolated(spec: str) -> Any:
    """Load a reward or an environment, and undo its file's changes to torch's global modes."""
    with restoring():
        return load_plugin(spec)


def load_plugin(spec: str) -> Any:
    """Load a part of the run, such as a method. Its file may set torch up, but not move the run."""
    if spec.endswith(".py"):
        raise InputError(f"'{spec}' names only a file. Write '{spec}:NAME'.")
    file, _, name = spec.rpartition(":")
    module = _import(user_path(file))
    if not hasattr(module, name):
        names = [key for key, value in vars(module).items() if callable(value)]
        raise InputError(f"{file} defines no '{name}'. {did_you_mean(name, names)}")
    return getattr(module, name)


def located(error: BaseException) -> str:
    """An exception from a user's code, with the last line of that code that it passed."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not (is_installed(frame.filename) or frame.filename.startswith("<")):
            return f"{first_line(error)} ({Path(frame.filename).name}, line {frame.lineno})"
    return first_line(error)


def _import(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"{path} does not exist. Paths start from the current folder.")
    # Keyed by content, so that functions from one file share its state and an edit is seen.
    source, file = path.read_bytes(), path.resolve()
    if (key := f"_etude_{path.stem}_{zlib.crc32(bytes(file) + source):x}") not in _imported:
        sys.path.append(str(file.parent))  # as for a script, the file can import its neighbours
        module = ModuleType(name := path.stem if _importable(file) else key)
        module.__file__, sys.modules[name] = str(path.absolute()), module
        try:
            with chdir("."):  # which returns to this folder
                exec(compile(source, module.__file__, "exec"), vars(module))
        except (Exception, SystemExit) as error:  # a script may parse the command's arguments
            del sys.modules[name]
            raise InputError(f"{path} failed to import. {located(error)}") from error
        _imported[key] = module
    return _imported[key]


def _importable(file: Path) -> bool:
    """Whether it can have its own name, by which a worker that starts afresh will look for it."""
    holder, found = sys.modules.get(file.stem), PathFinder.find_spec(file.stem)
    free = holder is None or holder in _imported.values()
    first = found is not None and Path(found.origin or "").resolve() == file
    return free and first and file.stem not in sys.builtin_module_names


class Keywords:
    """The keyword arguments of a function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self.named = {p.name for p in named}
        self.required = [p.name for p in named if p.default is p.empty]
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)

    def select(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if self.takes_any or key in self.named}
