"""The folder that an evaluation leaves: every sample, and `result.json` once it is whole."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from etude.errors import InputError, TrainingError, os_explained
from etude.runs.folder import json_line
from etude.system import atomic
from etude.system.files import user_path

_HOME = Path("evals")


class ResultFolder:
    def __init__(self, out: str, model: str) -> None:
        """Writes nothing. With no `out`, it will be the first free evals/MODEL-N."""
        self._name = None if out else re.sub(r"[^\w.-]+", "-", Path(model).resolve().name)[:80]
        self.path = user_path(out) if out else _HOME
        with self._explained(InputError):
            if out and self.path.exists() and (self.path.is_file() or any(self.path.iterdir())):
                raise InputError(
                    f"out: {self.path} exists. Name a new folder for the samples, or leave it out."
                )

    def create(self) -> None:
        with self._explained(InputError):
            self.path.mkdir(parents=True, exist_ok=True)
            for number in count(1) if self._name is not None else ():
                with suppress(FileExistsError):
                    (path := _HOME / f"{self._name}-{number}").mkdir()
                    self.path = path
                    break
            (self.path / "samples.jsonl").touch(exist_ok=False)

    def add(self, file: str, rows: Iterable[Mapping[str, Any]]) -> None:
        with (
            self._explained(TrainingError),
            (self.path / file).open("a", encoding="utf-8", errors="replace") as stream,
        ):
            stream.writelines(map(json_line, rows))

    def finish(self, result: Mapping[str, Any]) -> None:
        with self._explained(TrainingError), atomic.replacing(self.path / "result.json") as file:
            file.write_text(json.dumps(result, indent=2) + "\n", encoding="utf-8")

    def discard_if_empty(self) -> None:
        with suppress(OSError):
            if not (samples := self.path / "samples.jsonl").stat().st_size:
                samples.unlink()
                self.path.rmdir()

    def _explained(self, kind: type[Exception]) -> AbstractContextManager[None]:
        return os_explained(f"out: cannot write to {self.path}", "Choose another out.", kind)
