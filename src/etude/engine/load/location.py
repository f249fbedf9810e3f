"""Where a model's weights are, when it belongs to a run."""

import hashlib
import os
import re
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from etude.errors import InputError
from etude.system.files import user_path

CONTINUED = ".continued"  # in a run folder whose `model/` is of an earlier step than its last
SOURCES = "sources"  # the folder in which a run keeps the models that it depends on


@dataclass
class Origins:
    """What a run's models turn out to come from, whichever setting or plug-in names them."""

    run: Path
    resumes: bool
    unchecked: bool  # see `Adapter`
    early: bool  # see `Source`
    adapters: bool = False
    borrowed: set[Path] = field(default_factory=set)  # other runs' checkpoints and models


ORIGINS: ContextVar[Origins | None] = ContextVar("origins", default=None)


def is_finished(run: Path) -> bool:
    return (run / "model").is_dir() and not (run / CONTINUED).exists()


def checkpoints_in(run: Path) -> list[Path]:
    """Those that it can resume from, oldest first. Not step 0, which the settings give again."""
    found = [p for p in run.glob("checkpoints/*/") if re.fullmatch(r"step-\d+", p.name)]
    return sorted(filter(step_of, found), key=step_of)


def step_of(path: Path) -> int:
    """Of a checkpoint, or of a file of samples."""
    return int(path.stem.rpartition("-")[2])


def run_of(folder: Path) -> Path | None:
    """The run that a model's folder is part of."""
    parts = rf"checkpoints/step-\d+|model|model/adapter|{SOURCES}/[^/]+"
    found = re.fullmatch(f"(.*)/({parts})", folder.resolve().as_posix())
    return Path(found[1]) if found and (Path(found[1]) / "metrics.jsonl").is_file() else None


def copy_in(run: Path, folder: Path) -> Path:
    """Where a run keeps another run's folder."""
    folder = folder.resolve()
    digest = hashlib.blake2b(bytes(folder), digest_size=4).hexdigest()
    return run / SOURCES / f"{folder.name}-{digest}"


def surviving(name: str, adapter: Path | None = None) -> str:
    """A run that resumes reads its own copy of another run's folder.

    The base that a run keeps for its `adapter` is found even if the run has moved.
    """
    path, origins = Path(name), ORIGINS.get()
    run = run_of(adapter) if adapter and adapter.parent.name != SOURCES else None
    if run and path.parent.name == SOURCES and (run / SOURCES / path.name).is_dir():
        name = str(path := run / SOURCES / path.name)
    if origins and origins.resumes and (copy := copy_in(origins.run, path)).is_dir():
        origins.borrowed.add(path.resolve())
        return str(copy)
    if origins and os.path.isdir(path) and run_of(path):
        origins.borrowed.add(path.resolve())
    return name


def model_location(key: str, model: Any) -> Any:
    """A run folder stands for its `model/`. Anything else stands for itself."""
    if not isinstance(model, str):
        return model
    path = user_path(model)
    is_run = (path / "metrics.jsonl").is_file() and not (path / "config.json").is_file()
    for place in (path, *[path / "model"] * (is_run or not path.exists())):
        if (found := surviving(str(place))) != str(place):
            return found
    if not is_run:
        return str(path) if path.exists() else model
    if not is_finished(path):
        latest = "".join(f", or name its checkpoint {last}" for last in checkpoints_in(path)[-1:])
        raise InputError(f"{key}: the run in {model} has not finished. Resume it{latest}.")
    return str(path / "model")
