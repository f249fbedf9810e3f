"""The finder through which commands open models, including those in run folders."""

from dataclasses import replace
from pathlib import Path

from etude.engine.load.finder import LoadOptions, ModelFinder
from etude.engine.load.stored_rounding import Rounding
from etude.runs import upgrade
from etude.system.files import user_path
from etude.system.run_paths import checkpoints_in, run_of


class StoredModelFinder(ModelFinder):
    """Opens the models that any version of etude has stored."""

    def rounding(self, folder: Path) -> Rounding:
        return upgrade.rounding(folder)

    def trained_on_peft_merge(self, adapter: Path) -> bool:
        return upgrade.trained_on_peft_merge(adapter)


def finder_for(out: str, branch: str | None = None) -> ModelFinder:
    """The finder for the run in `out`, which builds its models as its checkpoints need."""
    run = user_path(out).resolve()
    if (resumes := bool(checkpoints_in(run))) or not branch:
        return StoredModelFinder(run, resumes, _load_options(run))
    options = _load_options(run_of(user_path(branch)) or user_path(branch))
    # A branch may name adapters that its parent did not, as its teacher for instance.
    return StoredModelFinder(run, False, replace(options, peft_merge=False))


def _load_options(run: Path) -> LoadOptions:
    readable = filter(None, map(upgrade.load_options, checkpoints_in(run)))
    return LoadOptions(**next(readable, {}))
