"""`sources/`: the models that a run must keep, to resume and for its adapters to have a base.

Another run prunes its checkpoints and replaces its `model/`, so their files are linked here.
"""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from etude.engine import ranks
from etude.engine.load.location import ORIGINS, SOURCES, Origins, checkpoints_in, copy_in
from etude.engine.load.policy import Policy
from etude.engine.load.source import Source
from etude.engine.parallel.state import on_disk
from etude.errors import InputError
from etude.system import atomic
from etude.system.files import user_path

FORMAT = 1
_INDEX = "sources.json"


@contextmanager
def finding_sources(out: str) -> Iterator[None]:
    """Around planning and loading the run in `out`."""
    run = user_path(out).resolve()
    unchecked = resumes = bool(checkpoints_in(run))
    if resumes and (file := run / SOURCES / _INDEX).is_file():
        try:
            index = json.loads(file.read_bytes())
            version, unchecked = int(index["format"]), bool(index["unchecked_adapters"])
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(f"{file} is damaged. Restore it, or choose another out.") from error
        if version > FORMAT:
            raise InputError(
                f"{file} has format {version}, but this etude reads {FORMAT}. Upgrade it."
            )
    token = ORIGINS.set(Origins(run, resumes, unchecked))
    try:
        yield
    finally:
        ORIGINS.reset(token)


def source_notes() -> list[str]:
    origins = ORIGINS.get()
    return [
        f"The run uses {folder} as it was at the start, which it keeps in {SOURCES}/."
        for folder in sorted(origins.borrowed if origins else ())
    ]


def keep_sources(policy: Policy, source: Source, *, lora: bool) -> None:
    """A collective, once the run's models are loaded and its folder is begun."""
    if not (origins := ORIGINS.get()):
        return
    folder, base = origins.run / SOURCES, None
    if lora and not source.plain:
        base = folder / "base"
    elif (
        lora and isinstance(source.model, str) and Path(source.model).resolve() in origins.borrowed
    ):
        base = copy_in(origins.run, Path(source.model))
    policy.base = str(base) if base else policy.base
    with on_disk():
        if not ranks.rank() and (base or origins.adapters or origins.borrowed):
            with ranks.alone():
                _write(origins, source if lora and not source.plain else None)


def _write(origins: Origins, base: Source | None) -> None:
    folder = origins.run / SOURCES
    folder.mkdir(exist_ok=True)
    with atomic.replacing(folder / _INDEX) as file:
        index = {"format": FORMAT, "unchecked_adapters": origins.unchecked}
        file.write_text(json.dumps(index), encoding="utf-8")
    for original in origins.borrowed:
        target = copy_in(origins.run, original)
        if not (origins.resumes and target.is_dir()):
            # `state/` holds the optimiser, and the weights only if several ranks wrote them.
            left_out = ["adapter", *["state"] * any(original.glob("*.safetensors"))]
            with atomic.replacing(target) as copy:
                ignore = shutil.ignore_patterns(*left_out, "checksums.json")
                shutil.copytree(original, copy, ignore=ignore, copy_function=_link)
    if base and not (origins.resumes and (folder / "base").is_dir()):
        with atomic.replacing(folder / "base") as copy:
            write_base(base, copy)


def write_base(source: Source, folder: Path) -> None:
    """As a plain model, which peft can put an adapter on."""
    source.load(torch.float32, torch.device("cpu")).save_pretrained(folder)
    source.tokenizer.save_pretrained(folder)


def _link(original: str, copy: str) -> None:
    try:
        os.link(original, copy)
    except OSError:  # another file system, or one without hard links
        shutil.copy2(original, copy)
