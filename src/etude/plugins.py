"""Load what a user names as "my_file.py:name"."""

import importlib.util
import sys
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

from etude.errors import InputError, did_you_mean, first_line
from etude.paths import user_path


def is_plugin(spec: str) -> bool:
    return ".py:" in spec or spec.endswith(".py")


def load_plugin(spec: str) -> Any:
    if spec.endswith(".py"):
        raise InputError(f"'{spec}' names only a file. Write '{spec}:NAME'.")
    file, _, name = spec.rpartition(":")
    module = _import(user_path(file))
    if not hasattr(module, name):
        names = [key for key, value in vars(module).items() if callable(value)]
        raise InputError(f"{file} defines no '{name}'. {did_you_mean(name, names)}")
    return getattr(module, name)


def _import(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"{path} does not exist. Paths start from the current folder.")
    # Keyed by content, so that functions from one file share its state and an edit is seen.
    name = f"_etude_{path.stem}_{zlib.crc32(bytes(path.resolve()) + path.read_bytes()):x}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        # As for a script, the file can import its neighbours.
        sys.path.append(str(path.resolve().parent))
        try:
            spec.loader.exec_module(sys.modules[name])
        except Exception as error:
            del sys.modules[name]
            raise InputError(f"{path} failed to import. {first_line(error)}") from error
    return sys.modules[name]
