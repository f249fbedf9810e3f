"""What a setting's file, folder or function holds, to tell whether it has changed or only moved."""

import ast
import hashlib
import inspect
import linecache
import re
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from etude.system.files import user_path
from etude.system.plugins import is_plugin
from etude.system.run_paths import is_run

# Settings, by the last part of their key.
CODE = ("method", "name", "function")
FOLDERS = ("model", "tokenizer", "critic")

_MODEL_FILES = re.compile(r".*\.(safetensors|bin)|(adapter_)?config\.json|checksums\.json")
_TOKENIZER_FILES = re.compile(r"(tokenizer|chat_template)\.\w+|tokenizer_config\.json")
_SAMPLES, _SAMPLE_BYTES = 256, 4096  # of a file of weights, which is too long to read for this
_CONSTANTS = (str, bytes, int, float, re.Pattern)


def digest(parts: Iterable[str | bytes]) -> str:
    total = hashlib.blake2b(digest_size=8)
    for part in parts:
        total.update(part if isinstance(part, bytes) else ascii(part).encode())
    return total.hexdigest()


def fingerprint(key: str, value: Any) -> str | None:
    """A digest of the folder or code that a setting names, if it names any that is here."""
    name = key.rpartition(".")[2]
    with suppress(OSError, ValueError):  # whatever loads it will say what is wrong
        if name in FOLDERS and isinstance(value, str) and (folder := real_path(value)).is_dir():
            return digest(_folder(folder))
        if name in CODE and isinstance(value, str) and is_plugin(value):
            file, _, function = value.rpartition(":")
            return digest([function, *_file(real_path(file), real_path(file).parent, set())])
        if name in CODE and callable(value):
            return digest(source) if (source := _object(value)) else None
    return None


def real_path(given: str) -> Path:
    """One spelling for each place. A run folder stands for its model."""
    path = user_path(given).resolve()
    return path / "model" if is_run(path) else path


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


def _object(given: Any) -> list[str]:
    """The source of a function or class, and of the user's functions and constants that it names.

    Its whole file will not do: that may be a notebook's cell, or hold the run's `steps` too.
    """
    nodes: list[ast.AST] = []
    constants: list[tuple[str, str]] = []
    pending: list[tuple[str, Any]] = [("", given)]
    seen: list[Any] = []
    while pending:
        name, value = pending.pop()
        if isinstance(value, _CONSTANTS):
            constants.append((name, repr(value)))
        elif callable(value) and not any(value is other for other in seen):
            seen.append(value)
            source = _definitions(value)
            nodes += source
            pending += _used_by(value, source)
    every = [node for source in nodes for node in ast.walk(source)]
    counters = {name for n in every if isinstance(n, ast.Global | ast.Nonlocal) for name in n.names}
    return [*map(ast.unparse, nodes), *(text for name, text in constants if name not in counters)]


def _definitions(value: Any) -> list[ast.AST]:
    """Where a function of the user's is defined. A line may hold several lambdas."""
    if not inspect.isfunction(value) or _is_installed(file := value.__code__.co_filename):
        return []
    line = value.__code__.co_firstlineno  # which is that of its first decorator, if it has one
    with suppress(SyntaxError):
        return [
            node
            for node in ast.walk(ast.parse("".join(linecache.getlines(file))))
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
            and [*getattr(node, "decorator_list", ()), node][0].lineno == line
        ]
    return []


def _used_by(value: Any, source: list[ast.AST]) -> list[tuple[str, Any]]:
    """What a callable is made of or refers to, with the name by which it does, if any."""
    if source:
        scope = value.__globals__ | inspect.getclosurevars(value).nonlocals
        names = [n.id for node in source for n in ast.walk(node) if isinstance(n, ast.Name)]
        return [(name, scope[name]) for name in names if name in scope]
    if isinstance(value, partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif inspect.ismethod(value) or inspect.isfunction(value):  # or a library's decorator
        parts = [getattr(value, "__func__", None), getattr(value, "__wrapped__", None)]
    else:
        bases = (value if isinstance(value, type) else type(value)).__mro__
        parts = [part for base in bases for part in vars(base).values() if inspect.isfunction(part)]
    return [("", part) for part in parts]


def _is_installed(file: str) -> bool:
    libraries = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]), "<frozen")
    return file.startswith(libraries) or "-packages" in file
