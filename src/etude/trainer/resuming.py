"""Whether a folder holds this very run, where it goes on from, and what has changed meanwhile."""

from collections.abc import Mapping
from typing import Any

from etude.config.section import leaves
from etude.data.chat.template import Template
from etude.data.leniency import LENIENCY
from etude.data.tasks import TaskSet
from etude.engine.device.hardware import FIRST_AUTO
from etude.engine.load.location import copy_in
from etude.engine.mesh import Mesh
from etude.engine.parallel.state import load_state
from etude.errors import InputError
from etude.runs.best import best_steps, setup_of
from etude.runs.checkpoints import last_whole
from etude.runs.fingerprints import (
    CODE,
    differ,
    digest,
    fingerprint,
    locates_rows,
    real_path,
    respelt,
)
from etude.runs.folder import RunFolder
from etude.trainer.branching import Branch
from etude.trainer.preparing.resolved import Resolved
from etude.trainer.saving import READING

_TEMPLATE = "data.chat_template"


def _validation_keys(tables: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: real_path(value) if isinstance(value, str) else value
        for key, value in leaves(tables)
        if key.startswith(("eval.", "data.eval")) and key not in ("eval.every", "eval.patience")
    }


class Resumption:
    def __init__(
        self, mesh: Mesh, folder: RunFolder, resolved: Resolved, template: Template
    ) -> None:
        """Refuses a folder that holds another run, as far as can be told without the rows."""
        self._mesh, self._folder, self._resolved = mesh, folder, resolved
        self.warnings: list[str] = []  # which stay with the run
        found = {key: fingerprint(key, value) for key, value in resolved.named()}
        self._prints = {key: value for key, value in found.items() if value}
        self._prints[_TEMPLATE] = digest([str(template.chat and template.tokenizer.chat_template)])

        stored = folder.stored_config()
        self._begun = folder.begun
        self._before = folder.inputs() if self._begun else {}
        recorded = self._before.get("settings")
        # config.toml is also a config to start from, so it may have been edited.
        edited = self._differences(recorded, rows=False) if recorded else []
        self._stored = (stored or recorded) if edited or not recorded else recorded
        if self._begun and self._stored:
            self._refuse(self._differences(self._stored, rows=False))
        elif self._begun:
            self.warnings.append("config.toml was missing, so the settings may have changed.")
        if edited:
            self.warnings.append(f"config.toml was edited: {'; '.join(edited[:8])}.")

    @property
    def precision(self) -> str:
        """For `Hardware.choose`. A run keeps what `auto` chose, on whatever machine it goes on."""
        given = self._resolved.settings.precision
        if given != "auto":
            return given
        if not self._folder.checkpoints():  # a vLLM server's --dtype was chosen by the first rule
            return FIRST_AUTO if self._resolved.settings.vllm.url else given
        return str(self._before.get("precision", FIRST_AUTO))

    def _differences(self, stored: Mapping[str, Any], *, rows: bool) -> list[str]:
        """In where the rows are, or in everything else."""
        before = self._before.get("fingerprints", {})

        def same(key: str, old: Any, new: Any) -> bool:
            moved = key in before and before[key] == self._prints.get(key)
            return locates_rows(key) != rows or moved or respelt(key, old, new)

        return [
            f"{key} was {old!r:.80}, now {new!r:.80}"
            for key, old, new in self._resolved.differences(stored)
            if not same(key, old, new)
        ]

    def _refuse(self, differences: list[str]) -> None:
        if differences:
            raise InputError(
                f"out: {self._folder.path} holds a different run. Choose another out.\n  "
                + "\n  ".join(differences[:8])
            )

    def settle(self, train: TaskSet, validation: TaskSet | None, steps: int) -> int:
        """A collective. Finds the checkpoint, and returns the run's length."""
        folder, settings = self._folder, self._resolved.settings
        self.checkpoint = last_whole(self._mesh, folder.checkpoints())
        if self.checkpoint is None and folder.model.is_dir():
            raise InputError(
                f"out: the run in {folder.path} has finished, and has no checkpoint to go on "
                "from. Choose another out; to train its result further, give it as model."
            )
        state = load_state(self.checkpoint, "data", "step", "reading") if self.checkpoint else {}
        start, files = None if self.checkpoint else settings.branch, self._prints.get("model")
        self.branch = Branch(self._mesh, start, self._resolved, files) if start else None
        self.step = self.branch.step if self.branch else int(state.get("step", 0))
        if self.checkpoint and settings.branch:
            self._refuse_another_start(settings.branch, files)
        if self.branch and steps <= self.step:
            raise InputError(
                f"branch: the checkpoint is of step {self.step}, and this run's {steps} steps "
                "count those too. Raise steps."
            )
        digests = dict(self._before.get("digests", {}))
        for tasks in filter(None, (train, validation)):  # rows with reordered keys keep theirs
            tasks.digest = digests.setdefault(tasks.unordered, tasks.digest)
        if self._begun and state.get("data", self._before.get("data")) != train.digest:
            self._other_rows(state)
            steps = settings.steps or max(steps, self.step)
        if self.step > steps:
            raise InputError(
                f"out: the run in {folder.path} is at step {self.step}, past steps={steps}. "
                "Raise steps, or choose another out."
            )
        if self.checkpoint:
            best_steps(folder.metrics(), settings.checkpoint.best)  # refuses an unknown name
        else:  # it starts over
            self._before, self._stored, self.warnings = {}, None, []
        if self.branch and not self.branch.same_rows(train):
            self.warnings.append(
                f"The rows of data.train are not those of {self.branch.run.path}, so they are "
                "taken from their start."
            )
        self.finished = self._mesh.broadcast(self.step == steps and folder.finished)

        edits = self._before.get("edits", 0) + self._note_edits()
        setups = self._setups(validation, edits)
        self.inputs = {
            "settings": self._resolved.tables(),
            "fingerprints": self._prints,
            "data": train.digest,
            "digests": digests,
            "lenient": LENIENCY.on,
            "edits": edits,
            "validations": setups,
            "start": self.branch.fingerprint if self.branch else self._before.get("start"),
        }
        return steps

    def _refuse_another_start(self, given: str, files: str | None) -> None:
        """The parent is read only under a new name, as it may have gone on, or be gone."""
        was, known = (self._stored or {}).get("branch"), self._before.get("start")
        if was and (real_path(was) == real_path(given) or not known):
            return
        if Branch(self._mesh, given, self._resolved, files).fingerprint != known:
            self._refuse([f"branch was {was or 'unset'}, now {given}"])

    def _other_rows(self, state: Mapping[str, Any]) -> None:
        self._refuse(self._differences(self._stored, rows=True) if self._stored else [])
        if state and state.get("reading", 1) == READING:
            raise InputError(
                f"out: {self._folder.path} holds a different run: the rows of data.train have "
                "changed. Choose another out."
            )
        self.warnings.append(
            "The rows of data.train are not as the run read them: this version of etude reads "
            "them differently, or they have changed. `etude check` shows them as they read now."
        )

    def _note_edits(self) -> bool:
        """Only a warning, as mending a reward that failed is how such a run goes on."""
        before, named = self._before.get("fingerprints", {}), dict(self._resolved.named())
        for key in before.keys() & self._prints.keys() if not self.finished else ():
            value = named.get(key)
            if isinstance(value, str) and copy_in(self._folder.path, real_path(value)).is_dir():
                self._prints[key] = before[key]  # the run reads its own copy
        keys = [key for key, new in self._prints.items() if differ(before.get(key, new), new)]

        def label(key: str) -> str:
            name = getattr(value := named.get(key), "__name__", value)
            if key == _TEMPLATE:
                return "the chat template"
            if key.rpartition(".")[2] in CODE:
                return f"the code of the {'method' if key == 'method' else 'reward'} {name}"
            return f"the files of {key} ({name})"

        if keys:
            then = "The run goes on from its checkpoint with the new one"
            if self.finished:
                then = "The run has finished, so its model comes from the old one"
            self.warnings.append(
                f"Changed since step {self.step} was trained: {', '.join(map(label, keys))}. "
                f"{then}. To train from the start with the new, choose another out."
            )
        return bool(keys)

    def _setups(self, validation: TaskSet | None, edits: int) -> list[str]:
        """Each way in which the run has validated. Sets `setup` to the number of this one."""
        setups, self.setup = [*self._before.get("validations", ())], 0
        if validation is None:
            return setups
        own, length = self._resolved.settings.eval, self._resolved.settings.eval_max_new_tokens
        draws = own.samples, length, own.temperature, own.top_p, own.top_k
        now = digest([repr([validation.digest, len(validation), draws, edits])])
        earlier = [row for row in self._folder.metrics() if "time/eval" in row]
        if earlier and self._stored and not self._before:  # which only its config can tell of
            old, new = map(_validation_keys, (self._stored, self._resolved.tables()))
            setups += ["unrecorded"] * (old != new)
        setups += [now] * (now not in setups)
        self.setup = self._mesh.broadcast(setups.index(now))
        if earlier and self._stored and self.setup != setup_of(earlier[-1]):
            then = "so results are compared, and the best step is chosen, only among like ones"
            if self.finished:
                then = "but the run has finished, so its results are the old ones. Use etude eval"
            self.warnings.append(f"Validation's rows, settings or rewards have changed, {then}.")
        return setups
