"""What a setting's file, folder or function holds, to tell whether it has changed or only moved."""

import ast
import dis
import hashlib
import inspect
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from etude.system.files import user_path
from etude.system.plugins import is_plugin

# Settings, by the last part of their key.
CODE = ("method", "name", "function")
FOLDERS = ("model", "tokenizer", "critic")

_MODEL_FILES = re.compile(r".*\.(safetensors|bin)|(adapter_)?config\.json|checksums\.json")
_TOKENIZER_FILES = re.compile(r"(tokenizer|chat_template)\.\w+|tokenizer_config\.json")
_SAMPLES, _SAMPLE_BYTES = 256, 4096  # of a file of weights, which is too long to read for this
_CONSTANTS = (str, bytes, int, float, re.Pattern)
_BYTECODE = "bytecode of "


def digest(parts: Iterable[str | bytes]) -> str:
    total = hashlib.blake2b(digest_size=8)
    for part in parts:
        total.update(part if isinstance(part, bytes) else ascii(part).encode())
    return total.hexdigest()


def fingerprint(key: str, value: Any) -> str | None:
    """None for a setting that stands for nothing outside the config, or for nothing here."""
    name = key.rpartition(".")[2]
    with suppress(OSError, ValueError):  # whatever loads it will say what is wrong
        if name in FOLDERS and isinstance(value, str) and (folder := real_path(value)).is_dir():
            return digest(_folder(folder))
        if name in CODE and isinstance(value, str) and is_plugin(value):
            file, _, function = value.rpartition(":")
            return digest([function, *_file(real_path(file), real_path(file).parent, set())])
        if name in CODE and callable(value):
            return f"{_BYTECODE}{sys.implementation.cache_tag}: {digest(_Walk().parts(value))}"
    return None


def differ(old: str, new: str) -> bool:
    """Another Python compiles the same function to other bytecode, which says nothing."""
    if old.startswith(_BYTECODE) and new.startswith(_BYTECODE):
        return old != new and old.partition(":")[0] == new.partition(":")[0]
    return old != new


def real_path(given: str) -> Path:
    """One spelling for each place. A run folder stands for its model."""
    path = user_path(given).resolve()
    return path / "model" if (path / "metrics.jsonl").is_file() else path


def locates_rows(key: str) -> bool:
    """Whether a change of this key counts only if the rows then read otherwise."""
    in_a_mix = r"train\..+\.(path|split|subset|columns\.prompt)"
    return bool(
        re.fullmatch(rf"data\.(train|split|subset|tools|images|columns\.prompt|{in_a_mix})", key)
    )


def respelt(key: str, old: Any, new: Any) -> bool:
    """Whether two values name one place, as `m0/` and `./m0` do."""
    kind = key.rpartition(".")[2]
    if isinstance(old, str) and isinstance(new, str):
        with suppress(OSError, ValueError):
            if (kind in CODE or key.startswith("env.")) and ":" in old:
                old, new = (text.rpartition(":") for text in (old, new))
                return bool(old[2] == new[2] and real_path(old[0]) == real_path(new[0]))
            if kind in FOLDERS or key == "data.chat_template" or locates_rows(key):
                return real_path(old) == real_path(new)
    return False


def _folder(folder: Path) -> Iterator[str | bytes]:
    for file in sorted(folder.iterdir()):
        if _MODEL_FILES.fullmatch(file.name) or _TOKENIZER_FILES.fullmatch(file.name):
            size = file.stat().st_size
            yield f"{file.name} {size}"
            with file.open("rb") as stream:
                for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                    stream.seek(start)
                    yield stream.read(_SAMPLE_BYTES)


def _file(path: Path, root: Path, seen: set[Path]) -> Iterator[str | bytes]:
    """Its code without comments or layout, and that of the files under `root` that it imports."""
    seen.add(path)
    try:
        tree = ast.parse(source := path.read_bytes())
    except SyntaxError:
        yield source
        return
    yield ast.unparse(tree)
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
        start = path.joinpath(*[".."] * level).resolve() if level else root
        for name in (module, *(f"{module}.{alias.name}" for alias in node.names)):
            place = start.joinpath(*name.split("."))
            for file in (place.parent / f"{place.name}.py", place / "__init__.py"):
                if file not in seen and file.is_file():
                    yield from _file(file, root, seen)


class _Walk:
    """A function or class that was given as an object, with the user's code that it reaches.

    Its file will not do: that may be a notebook's cell, or hold the run's `steps` too. Constants
    count. Lists, dicts and variables that the code assigns to do not, as a run changes them.
    """

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}  # with the objects, so that no id is used again
        self._values: list[tuple[str, str]] = []
        self._assigned: set[str] = set()

    def parts(self, given: Any) -> list[str | bytes]:
        code = [*self._visit("", given)]
        return code + [text for name, text in self._values if name not in self._assigned]

    def _visit(self, name: str, value: Any) -> Iterator[str | bytes]:
        if value is None or isinstance(value, _CONSTANTS):
            self._values.append((name, repr(value)))
            return
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        inner: Iterable[tuple[str, Any]] = ()
        if isinstance(value, tuple):
            inner = [(name, item) for item in value]
        elif isinstance(value, partial):
            inner = [("", (value.func, value.args, tuple(value.keywords.items())))]
        elif isinstance(value, MethodType | classmethod | staticmethod):
            inner = [("", (value.__func__, getattr(value, "__self__", None)))]
        elif isinstance(value, FunctionType) and _is_users(value.__code__.co_filename):
            yield from self._code(value.__code__)
            inner = self._reached(value)
        elif isinstance(value, ModuleType):
            if _is_users(file := vars(value).get("__file__") or "") and file.endswith(".py"):
                yield from _file(Path(file), Path(file).parent, set())
        elif isinstance(value, type):
            inner = [*_attributes(value), ("", value.__bases__)] if _defined_by_user(value) else ()
        elif _defined_by_user(type(value)):
            inner = [("", type(value)), *_attributes(value)]
        else:  # a library's decorator
            inner = [("", inspect.getattr_static(value, "__wrapped__", None))]
        for own, item in inner:
            yield from self._visit(own, item)

    def _code(self, code: CodeType) -> Iterator[str | bytes]:
        yield code.co_code
        yield from code.co_names
        for step in dis.get_instructions(code):
            shared = step.opname == "STORE_DEREF" and step.argval in code.co_freevars
            attribute = step.opname == "STORE_ATTR" and code.co_name != "__init__"
            if shared or attribute or step.opname == "STORE_GLOBAL":
                self._assigned.add(step.argval)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from self._code(constant)
            else:  # a set's order differs from process to process
                members = constant if isinstance(constant, frozenset) else [constant]
                yield from sorted(map(repr, members))

    def _reached(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        yield "", (function.__defaults__, tuple((function.__kwdefaults__ or {}).items()))
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            with suppress(ValueError):  # not yet assigned
                yield name, cell.cell_contents
        for name in _globals(function.__code__):
            if name in function.__globals__:
                yield name, function.__globals__[name]


def _globals(code: CodeType) -> Iterator[str]:
    yield from (x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        yield from _globals(constant) if isinstance(constant, CodeType) else ()


def _attributes(value: Any) -> list[tuple[str, Any]]:
    own = getattr(value, "__dict__", {}).items()
    return [(name, item) for name, item in own if callable(item) or not name.startswith("__")]


def _defined_by_user(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or bool(file and _is_users(file))


def _is_users(file: str) -> bool:
    installed = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]), "<frozen")
    return bool(file) and not file.startswith(installed) and "-packages" not in file
