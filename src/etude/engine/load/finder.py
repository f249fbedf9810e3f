"""From the name of a model to the folder that is read, which may be a copy that a run keeps."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from etude.config.tables.models import YarnSettings
from etude.engine.load.stored_rounding import Rounding
from etude.errors import InputError
from etude.system.files import user_path
from etude.system.run_paths import SOURCES, checkpoints_in, is_finished, is_run, run_of


@dataclass(frozen=True)
class LoadOptions:
    """How a run builds its models. Its checkpoints record this, since their weights rely on it."""

    text_only: bool = False  # take an image-text model as a text model, with no vision tower
    peft_targets: bool = False  # let peft choose the layers that "all-linear" stands for
    peft_merge: bool = False  # merge adapters as peft does: see `Adapter`
    nearest_base: bool = False  # round LoRA's base to the nearest bf16, not with the unbiased cast


@dataclass
class ModelFinder:
    """Locates the models that a command names.

    Another run prunes its checkpoints and replaces its `model/`. So a run pins a copy of each such
    folder that it borrows, and reads the copy when it resumes.
    """

    run: Path | None = None  # the folder of the run that the models are for
    resumes: bool = False
    options: LoadOptions = field(default_factory=LoadOptions)
    borrowed: set[Path] = field(default_factory=set)  # the other runs' folders found so far
    yarn: YarnSettings | None = None  # None for a command or a model that takes no `[yarn]`

    def locate(self, key: str, model: Any) -> Any:
        """A run folder stands for its `model/`. Anything else stands for itself."""
        if not isinstance(model, str):
            return model
        path = user_path(model)
        names_run = is_run(path) and not (path / "config.json").is_file()
        places = [path, path / "model"] if names_run or not path.exists() else [path]
        for place in places:
            if (found := self.resolve_pinned_copy(str(place))) != str(place):
                return found
        if not names_run:
            return str(path) if path.exists() else model
        if not is_finished(path):
            advice = "".join(f", or name its checkpoint {x}" for x in checkpoints_in(path)[-1:])
            raise InputError(f"{key}: the run in {model} has not finished. Resume it{advice}.")
        return str(path / "model")

    def locate_base(self, adapter: Path, base: str) -> str:
        """The base that an adapter names. One in its run's `sources/` moves with the run."""
        run = run_of(adapter) if adapter.parent.name != SOURCES else None
        if run and Path(base).parent.name == SOURCES and (run / SOURCES / Path(base).name).is_dir():
            base = str(run / SOURCES / Path(base).name)
        return self.resolve_pinned_copy(base)

    def resolve_pinned_copy(self, name: str) -> str:
        """The run's copy of a folder if it resumes and has one, or else `name` itself."""
        path = Path(name)
        if self.run and self.resumes and (copy := pinned_copy(self.run, path)).is_dir():
            self.borrowed.add(path.resolve())
            return str(copy)
        if os.path.isdir(path) and run_of(path):
            self.borrowed.add(path.resolve())
        return name

    def rounding(self, folder: Path) -> Rounding:
        """How the weights in a folder are rounded as they load."""
        return Rounding.read(folder) or Rounding()

    def trained_on_peft_merge(self, adapter: Path) -> bool:
        """Whether the adapters under this one must be merged as peft merges them."""
        return False


def pinned_copy(run: Path, folder: Path) -> Path:
    """Where a run keeps its copy of another run's folder."""
    folder = folder.resolve()
    digest = hashlib.blake2b(bytes(folder), digest_size=4).hexdigest()
    return run / SOURCES / f"{folder.name}-{digest}"
