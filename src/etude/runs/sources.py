"""`sources/`: the models that a run must keep, to resume and for its adapters to have a base.

Another run prunes its checkpoints and replaces its `model/`, so their files are linked here.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch

from etude.data.leniency import lenient
from etude.engine.device.rounding import cast_weights
from etude.engine.load.four_bit import round_to_four_bits
from etude.engine.load.location import (
    ORIGINS,
    SOURCES,
    Origins,
    checkpoints_in,
    copy_in,
    is_finished,
    run_of,
)
from etude.engine.load.policy import Policy
from etude.engine.load.source import BASE_RECORD, Source, fingerprint, weight_sample
from etude.engine.load.stored_rounding import Rounding
from etude.engine.parallel.state import load_state, write_once
from etude.errors import explained
from etude.runs.folder import RunFolder
from etude.runs.ownership import CHECKSUMS, link_or_copy
from etude.system import atomic
from etude.system.files import user_path
from etude.system.records import DAMAGED, read_record, write_record

FORMAT = 1
_INDEX = "sources.json"
_FIRST_STRICT = 4  # of a checkpoint's "reading"


@contextmanager
def finding_sources(out: str, branch: str | None = None) -> Iterator[None]:
    """Around planning and loading the run in `out`."""
    run = user_path(out).resolve()
    unchecked = resumes = bool(checkpoints_in(run))
    if resumes and (file := run / SOURCES / _INDEX).is_file():
        with explained(f"{file} is damaged. Restore it, or choose another out.", DAMAGED):
            unchecked = bool(read_record(file, FORMAT)["unchecked_adapters"])
    parent = branch and not resumes and (run_of(user_path(branch)) or user_path(branch))
    token = ORIGINS.set(Origins(run, resumes, unchecked, _began_early(parent or run)))
    try:
        with lenient(began_lenient(run)):
            yield
    finally:
        ORIGINS.reset(token)


def began_lenient(run: Path) -> bool:
    """Whether a release began it that did not yet refuse rows of which a part would be lost."""
    if (known := RunFolder(run, writes=False).inputs().get("lenient")) is not None:
        return bool(known)
    for checkpoint in checkpoints_in(run):
        with suppress(OSError, *DAMAGED):  # resuming says what is wrong with it
            return bool(load_state(checkpoint, "reading").get("reading", 1) < _FIRST_STRICT)
    return is_finished(run)


def _began_early(run: Path) -> bool:
    for checkpoint in checkpoints_in(run):
        with suppress(OSError, *DAMAGED):  # resuming says what is wrong with it
            return bool(load_state(checkpoint, "early").get("early", True))
    return False


def source_notes() -> list[str]:
    origins = ORIGINS.get()
    return [
        f"The run uses {folder} as it was at the start, and keeps a copy in {SOURCES}/."
        for folder in sorted(origins.borrowed if origins else ())
    ]


def keep_sources(policy: Policy, source: Source, *, lora: bool) -> None:
    """A collective, once the run's models are loaded and its folder is begun."""
    if not (origins := ORIGINS.get()):
        return
    four_bit = policy.rounding.four_bit
    own_base = lora and (four_bit or not source.plain)
    if own_base:
        policy.base = str(origins.run / SOURCES / ("base-nf4" if four_bit else "base"))
    elif lora and policy.base and Path(policy.base).resolve() in origins.borrowed:
        policy.base = str(copy_in(origins.run, Path(policy.base)))
    write_once(policy.hardware.mesh, _write, origins, policy if own_base else None)


def _write(origins: Origins, policy: Policy | None) -> None:
    if not (policy or origins.adapters or origins.borrowed):
        return
    folder = origins.run / SOURCES
    write_record(folder / _INDEX, FORMAT, unchecked_adapters=origins.unchecked)
    for original in origins.borrowed:
        target = copy_in(origins.run, original)
        if not (origins.resumes and target.is_dir()):
            # `state/` holds the optimiser, and the weights only if several ranks wrote them.
            left_out = ["adapter", *["state"] * any(original.glob("*.safetensors"))]
            with atomic.replacing(target) as copy:
                ignore = shutil.ignore_patterns(*left_out, CHECKSUMS)
                shutil.copytree(original, copy, ignore=ignore, copy_function=link_or_copy)
                Rounding.of(original).write(copy)
    if policy and policy.base:
        base, four_bit = Path(policy.base), policy.rounding.four_bit
        if not (origins.resumes and base.is_dir()):
            with atomic.replacing(base) as copy:
                write_base(policy.source, copy, policy.rounding)
        if four_bit:
            policy.base_fingerprint = read_record(base / BASE_RECORD, 1)["weights"]
            policy.rounding = replace(policy.rounding, four_bit=False)


def write_base(source: Source, folder: Path, rounding: Rounding) -> None:
    """As a plain model, which peft can put an adapter on. QLoRA's has the values that its 4 bits
    unpack to, as the adapter has learned to make up for those."""
    dtype = torch.bfloat16 if rounding.four_bit and rounding.base else torch.float32
    module = source.read(dtype)
    if rounding.four_bit:
        round_to_four_bits(module, dtype)
    cast_weights(module, dtype).save_pretrained(folder)
    source.save_processing(folder)
    Rounding().write(folder)
    write_record(folder / BASE_RECORD, 1, weights=fingerprint(weight_sample(module.parameters())))
