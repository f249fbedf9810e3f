"""Whether a folder holds this very run, where it goes on from, and what has changed meanwhile.

`compare_with_folder` refuses another run's folder before the rows are read, which may take long.
`find_resumption` does the rest once they are.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.config.section import leaves
from etude.data.chat.template import Template
from etude.data.tasks import TaskSet
from etude.engine.device.hardware import Hardware
from etude.engine.load.finder import pinned_copy
from etude.engine.mesh import Mesh
from etude.engine.parallel.state import load_state
from etude.errors import InputError
from etude.runs.best import best_steps, setup_of
from etude.runs.changes import Change, described, real_changes, refuse
from etude.runs.checkpoints import last_whole, rows_comparable
from etude.runs.fingerprints import CODE, digest, fingerprint, real_path
from etude.runs.folder import RunFolder, RunInputs
from etude.trainer.branching import Branch
from etude.trainer.preparing.resolved import ResolvedConfig

_TEMPLATE = "data.chat_template"


@dataclass(frozen=True)
class Comparison:
    """This command's settings, beside those of the run in its folder."""

    folder: RunFolder
    resolved: ResolvedConfig
    fingerprints: dict[str, str]  # of what this command's settings name
    before: RunInputs  # empty if no run has begun in the folder
    stored: Mapping[str, Any]  # the settings that this command must match
    warnings: list[str]

    def changes(self, *, rows: bool) -> list[Change]:
        """The changes in where the rows are read from, or else in all other settings."""
        found = self.resolved.differences(self.stored) if self.stored else ()
        return real_changes(found, self.before.fingerprints, self.fingerprints, rows=rows)

    def refuse(self, changes: list[Change]) -> None:
        refuse(f"{self.folder.path} holds a different run", changes)


@dataclass(frozen=True)
class Resumption:
    """Where a run starts: from its own checkpoint, from another run's, or afresh."""

    checkpoint: Path | None
    branch: Branch | None
    step: int  # that it starts from
    steps: int  # that it ends at
    finished: bool
    setup: int  # the number of its way to validate, which is logged as `eval/setup`
    inputs: RunInputs  # to store for the next start
    warnings: list[str]  # which stay with the run


def compare_with_folder(
    folder: RunFolder, resolved: ResolvedConfig, template: Template
) -> Comparison:
    found = {key: fingerprint(key, value) for key, value in resolved.named()}
    fingerprints = {key: value for key, value in found.items() if value}
    fingerprints[_TEMPLATE] = digest([str(template.chat and template.tokenizer.chat_template)])
    config = folder.stored_config()  # which refuses a folder that is not a run's
    if not folder.begun:
        return Comparison(folder, resolved, fingerprints, RunInputs(), {}, [])

    before, warnings = folder.inputs(), []
    stored = before.settings or config or {}
    if not stored:
        warnings.append("config.toml was missing, so the settings may have changed.")
    # config.toml also serves as a config, so it may have been edited on purpose. Then it counts.
    differences = resolved.differences(before.settings) if before.settings else ()
    if edits := real_changes(differences, before.fingerprints, fingerprints, rows=False):
        stored = config or stored
        warnings.append(f"config.toml was edited: {'; '.join(described(edits))}.")
    comparison = Comparison(folder, resolved, fingerprints, before, stored, warnings)
    comparison.refuse(comparison.changes(rows=False))
    return comparison


def find_resumption(
    comparison: Comparison,
    hardware: Hardware,
    train: TaskSet,
    validation: TaskSet | None,
    steps: int,
) -> Resumption:
    """A collective. `steps` is the length that the settings and the rows give."""
    mesh, folder, resolved = hardware.mesh, comparison.folder, comparison.resolved
    checkpoint, branch = _find_start(mesh, comparison)
    state = load_state(checkpoint, "data", "step") if checkpoint else {}
    step = branch.step if branch else int(state.get("step", 0))
    if branch and steps <= step:
        raise InputError(
            f"branch: the checkpoint is of step {step}, and this run's {steps} steps count those "
            "too. Raise steps."
        )

    # Rows keep the digest that they first had, if only the order of their keys has changed.
    digests = {tasks.unordered: tasks.digest for tasks in (validation, train) if tasks}
    digests |= comparison.before.digests
    data, warnings = digests[train.unordered], [*comparison.warnings]
    if folder.begun and data != state.get("data", comparison.before.data):
        warnings.append(_other_rows(comparison, checkpoint))
        steps = resolved.settings.steps or max(steps, step)
    if step > steps:
        raise InputError(
            f"out: the run in {folder.path} is at step {step}, past steps={steps}. Raise steps, "
            "or choose another out."
        )
    if checkpoint:
        best_steps(folder.metrics(), resolved.settings.checkpoint.best)  # refuses an unknown name
    else:  # it starts over, so nothing that it began with matters
        comparison = Comparison(folder, resolved, comparison.fingerprints, RunInputs(), {}, [])
        warnings = []
    if branch and not branch.same_rows(train):
        warnings.append(
            f"The rows of data.train are not those of {branch.run.path}, so they are taken from "
            "their start."
        )

    before, finished = comparison.before, mesh.broadcast(step == steps and folder.finished)
    fingerprints = comparison.fingerprints | ({} if finished else _pinned(comparison))
    edited = [key for key, new in fingerprints.items() if before.fingerprints.get(key, new) != new]
    if edited:
        warnings.append(_edit_warning(resolved, edited, step, finished=finished))
    edits = before.edits + bool(edited)

    setups, setup = before.validations, 0
    if validation:
        rows = [digests[validation.unordered], len(validation)]
        setups, setup, changed = _validation_setups(mesh, comparison, rows, edits)
        warnings += [_validation_warning(finished=finished)] if changed else []
    inputs = RunInputs(
        settings=resolved.tables(),
        precision=hardware.precision,
        fingerprints=fingerprints,
        data=data,
        digests=digests,
        edits=edits,
        validations=setups,
        start=branch.fingerprint if branch else before.start,
    )
    return Resumption(checkpoint, branch, step, steps, finished, setup, inputs, warnings)


def _find_start(mesh: Mesh, comparison: Comparison) -> tuple[Path | None, Branch | None]:
    """The run's last whole checkpoint or, if it has none, the one that it branches from."""
    folder, resolved = comparison.folder, comparison.resolved
    given, model = resolved.settings.branch, comparison.fingerprints.get("model")
    checkpoint = last_whole(mesh, folder.checkpoints())
    if not checkpoint and folder.model.is_dir():
        raise InputError(
            f"out: the run in {folder.path} has finished, and has no checkpoint to go on from. "
            "Choose another out; to train its result further, give it as model."
        )
    if not checkpoint:
        return None, Branch(mesh, given, resolved, model) if given else None
    # The parent may have gone on, or be gone, so it is read only if it is given under a new name.
    was, start = comparison.stored.get("branch"), comparison.before.start
    renamed = given and not (was and (not start or real_path(was) == real_path(given)))
    if given and renamed and Branch(mesh, given, resolved, model).fingerprint != start:
        comparison.refuse([("branch", was or "unset", given)])
    return checkpoint, None


def _other_rows(comparison: Comparison, checkpoint: Path | None) -> str:
    """Refuse rows that have certainly changed. Otherwise return a warning."""
    comparison.refuse(comparison.changes(rows=True))
    if checkpoint and rows_comparable(checkpoint):
        raise InputError(
            f"out: {comparison.folder.path} holds a different run: the rows of data.train have "
            "changed. Choose another out."
        )
    return (
        "The rows of data.train are not as the run read them: this version of etude reads "
        "them differently, or they have changed. `etude check` shows them as they read now."
    )


def _pinned(comparison: Comparison) -> dict[str, str]:
    """The stored fingerprints of the models that the run reads from its own copies."""
    before, run = comparison.before.fingerprints, comparison.folder.path
    return {
        key: before[key]
        for key, value in comparison.resolved.named()
        if key in before and isinstance(value, str) and pinned_copy(run, real_path(value)).is_dir()
    }


def _edit_warning(resolved: ResolvedConfig, keys: list[str], step: int, *, finished: bool) -> str:
    """An edit is not refused, since mending a reward that failed is how such a run goes on."""
    named = dict(resolved.named())

    def label(key: str) -> str:
        name = getattr(value := named.get(key), "__name__", value)
        if key == _TEMPLATE:
            return "the chat template"
        if key.rpartition(".")[2] in CODE:
            return f"the code of the {'method' if key == 'method' else 'reward'} {name}"
        return f"the files of {key} ({name})"

    then = "The run goes on from its checkpoint with the new one"
    if finished:
        then = "The run has finished, so its model comes from the old one"
    return (
        f"Changed since step {step} was trained: {', '.join(map(label, keys))}. {then}. To train "
        "from the start with the new, choose another out."
    )


def _validation_setups(
    mesh: Mesh, comparison: Comparison, rows: list[Any], edits: int
) -> tuple[list[str], int, bool]:
    """Each way in which the run has validated, the number of this one, and whether that is new."""
    settings, setups = comparison.resolved.settings, [*comparison.before.validations]
    table = settings.eval
    draws = table.samples, settings.eval_max_new_tokens, table.temperature, table.top_p, table.top_k
    now = digest([repr([*rows, draws, edits])])
    earlier = [row for row in comparison.folder.metrics() if "time/eval" in row]
    validated = bool(earlier and comparison.stored)
    if validated and not setups:  # with no digest to compare with, compare the settings
        old, new = map(_validation_settings, (comparison.stored, comparison.resolved.tables()))
        setups = ["unrecorded"] if old != new else []
    if now not in setups:
        setups.append(now)
    setup = mesh.broadcast(setups.index(now))
    return setups, setup, validated and setup != setup_of(earlier[-1])


def _validation_settings(tables: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: real_path(value) if isinstance(value, str) else value
        for key, value in leaves(tables)
        if key.startswith(("eval.", "data.eval")) and key not in ("eval.every", "eval.patience")
    }


def _validation_warning(*, finished: bool) -> str:
    then = "so results are compared, and the best step is chosen, only among like ones"
    if finished:
        then = "but the run has finished, so its results are the old ones. Use etude eval"
    return f"Validation's rows, settings or rewards have changed, {then}."
