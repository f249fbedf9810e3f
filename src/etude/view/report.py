"""What the page shows of some run folders, as JSON values."""

import math
import os
import struct
from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from etude.errors import InputError
from etude.run.folder import RunFolder
from etude.section import dotted_text

KINDS = ("train", "eval")


class Report:
    def __init__(self, paths: Sequence[Path]) -> None:
        found = {folder.path.resolve(): folder for folder in map(_run_folder, paths)}
        self.folders = [*found.values()]
        self._names = [path.name for path in found]
        if len({*self._names}) < len(found):
            self._names = [os.path.relpath(path, os.path.commonpath([*found])) for path in found]

    def version(self) -> str:
        """Changes whenever `overview` would."""
        return f"{hash(tuple(folder.changed() for folder in self.folders)):x}"

    def overview(self) -> list[dict[str, Any]]:
        """Each run, but for its samples."""
        return [*map(_overview, self._names, self.folders)]


def _run_folder(path: Path) -> RunFolder:
    folder = RunFolder(path, writes=False)
    try:
        if folder.exists():
            return folder
        if not folder.path.exists():
            raise InputError(f"{path} does not exist. Name a run's folder: its `out` setting.")
        around = [*folder.path.resolve().parents[:2], *sorted(folder.path.glob("*/"))]
        near = [str(other) for other in around if RunFolder(other).exists()]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    advice = f"Did you mean {' '.join(near[:4])}?" if near else "Name a run's `out`, once it began."
    raise InputError(f"{path} is not a run folder: it has no config.toml with a format. {advice}")


def _overview(name: str, folder: RunFolder) -> dict[str, Any]:
    rows = [*folder.metrics()]
    steps = [row.get("step") for row in rows]
    if not all(isinstance(step, int) for step in steps):
        raise InputError(f"{folder.path / 'metrics.jsonl'} has a row with no step. Remove it.")
    last: Any = steps[-1] if steps else -1
    names = sorted({name for row in rows for name in row} - {"step"})
    return {
        "name": name,
        "finished": folder.finished,
        "settings": dotted_text(folder.stored_config() or {}),
        "warnings": folder.warnings(),
        "steps": steps,
        "metrics": {name: _column([row.get(name) for row in rows]) for name in names},
        # A step's metrics are written last, so later samples may be half there.
        "samples": {kind: [n for n in folder.sample_steps(kind) if n <= last] for kind in KINDS},
    }


def _column(values: Sequence[Any]) -> str:
    """Doubles in base64, NaN where there is none: a long run's would be slow as JSON."""
    numbers = [value if isinstance(value, (float, int)) else math.nan for value in values]
    return b64encode(struct.pack(f"<{len(numbers)}d", *numbers)).decode()
