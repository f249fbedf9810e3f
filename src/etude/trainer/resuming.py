"""Whether a folder holds this very run, where it goes on from, and what has changed meanwhile.

`compare_with_folder` refuses another run's folder before the rows are read, which may take long.
`find_resumption` does the rest once they are.
"""

from dataclasses import dataclass
from pathlib import Path

from etude.data.chat.template import Template
from etude.data.tasks import TaskSet
from etude.engine.device.hardware import Hardware
from etude.engine.load.finder import pinned_copy
from etude.engine.mesh import Mesh
from etude.engine.parallel.state import load_state
from etude.errors import InputError
from etude.runs.best import best_steps, setup_of
from etude.runs.checkpoints import last_whole, reading_warning
from etude.runs.fingerprints import digest, fingerprint, real_changes, real_path, refuse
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

    def refuse_changes(self, *, rows: bool) -> None:
        """Those in where the rows are read from, or else those in all other settings."""
        found = self.resolved.differences(self.before.settings) if self.before.settings else ()
        changes = real_changes(found, self.before.fingerprints, self.fingerprints, rows=rows)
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
    folder.stored_config()  # which refuses a folder that is not a run's
    before = folder.inputs() if folder.begun else RunInputs()
    comparison = Comparison(folder, resolved, fingerprints, before)
    comparison.refuse_changes(rows=False)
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

    same_rows = train.digest == state.get("data", comparison.before.data)
    if not same_rows:
        comparison.refuse_changes(rows=True)
        steps = resolved.settings.steps or max(steps, step)  # an epoch may be shorter now
    warnings = []
    if checkpoint and (warning := reading_warning(checkpoint, train)):
        warnings.append(warning)
    elif checkpoint and not same_rows:
        raise InputError(
            f"out: {folder.path} holds a different run: the rows of data.train have changed. "
            "Choose another out."
        )
    if step > steps:
        raise InputError(
            f"out: the run in {folder.path} is at step {step}, past steps={steps}. Raise steps, "
            "or choose another out."
        )
    if checkpoint:
        best_steps(folder.metrics(), resolved.settings.checkpoint.best)  # refuses an unknown name
    if checkpoint and not comparison.before.settings:
        warnings.append("config.toml was missing, so the settings may have changed.")
    if branch and not branch.same_rows(train):
        warnings.append(
            f"The rows of data.train are not those of {branch.run.path}, so they are taken from "
            "their start."
        )

    before = comparison.before if checkpoint else RunInputs()  # with none, it starts over
    finished = mesh.broadcast(step == steps and folder.finished)
    fingerprints = comparison.fingerprints | ({} if finished else _pinned(comparison, before))
    edited = [key for key, new in fingerprints.items() if before.fingerprints.get(key, new) != new]
    if edited:
        warnings.append(_edit_warning(resolved, edited, step))
    edits = before.edits + bool(edited)

    setups, setup = before.validations, 0
    if validation:
        earlier = [row for row in folder.metrics() if before.settings and "time/eval" in row]
        now = _validation_digest(resolved, validation, edits)
        setups = before.setups(resolved.tables()) if earlier else []
        setups = setups if now in setups else [*setups, now]
        setup = mesh.broadcast(setups.index(now))
        if earlier and setup != setup_of(earlier[-1]):
            warnings.append(
                "Validation's rows, settings or rewards have changed. Earlier results stay as they "
                "are, and later ones are compared, and the best is chosen, only among like ones."
            )
    inputs = RunInputs(
        settings=resolved.tables(),
        precision=hardware.precision,
        fingerprints=fingerprints,
        data=train.digest,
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
    was, start = comparison.before.settings.get("branch"), comparison.before.start
    renamed = given and not (was and (not start or real_path(was) == real_path(given)))
    if given and renamed and Branch(mesh, given, resolved, model).fingerprint != start:
        refuse(f"{folder.path} holds a different run", [("branch", was or "unset", given)])
    return checkpoint, None


def _pinned(comparison: Comparison, before: RunInputs) -> dict[str, str]:
    """The stored fingerprints of the models that the run reads from its own copies."""
    stored, run = before.fingerprints, comparison.folder.path
    return {
        key: stored[key]
        for key, value in comparison.resolved.named()
        if key in stored and isinstance(value, str) and pinned_copy(run, real_path(value)).is_dir()
    }


def _edit_warning(resolved: ResolvedConfig, keys: list[str], step: int) -> str:
    """An edit is not refused, since mending a reward that failed is how such a run goes on."""
    given = dict(resolved.named()) | {_TEMPLATE: "the chat template"}
    names = ", ".join(str(getattr(given[key], "__name__", given[key])) for key in keys)
    return (
        f"Changed since step {step} was trained: {names}. Only later steps use the new version. To "
        "train from the start with it, choose another out."
    )


def _validation_digest(resolved: ResolvedConfig, rows: TaskSet, edits: int) -> str:
    """Of all that decides whether two validations can be compared."""
    settings, table = resolved.settings, resolved.settings.eval
    draws = table.samples, settings.eval_max_new_tokens, table.temperature, table.top_p, table.top_k
    return digest([repr([rows.digest, len(rows), draws, edits])])
