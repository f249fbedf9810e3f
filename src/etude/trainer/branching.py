"""`branch`: a new run that goes on from another's checkpoint."""

from etude.config.section import leaves
from etude.data.tasks import TaskSet
from etude.engine.mesh import Mesh
from etude.engine.parallel.state import load_state
from etude.errors import InputError
from etude.runs.checkpoints import checkpoint_of
from etude.runs.fingerprints import fingerprint, respelt
from etude.runs.folder import RunFolder
from etude.system.files import user_path
from etude.system.run_paths import run_of
from etude.trainer.preparing.resolved import ResolvedConfig

# What decides which weights and state a checkpoint holds. Any other setting may change.
_FIXED = ("model", "tokenizer", "lora", "optim.name", "optim.train_vision", "ppo.critic")


class Branch:
    def __init__(self, mesh: Mesh, given: str, resolved: ResolvedConfig, files: str | None) -> None:
        """A collective. `files` is the fingerprint of the folder that `model` names."""
        found = checkpoint_of(mesh, user_path(given))
        if not (found and (run := run_of(found))):
            raise InputError(
                f"branch: {given} is not a checkpoint in a run folder. Name one, such as "
                "runs/a/checkpoints/step-000050."
            )
        self.checkpoint, self.run = found, RunFolder(run)
        self.fingerprint = fingerprint("model", str(found))
        if run == user_path(resolved.settings.out).resolve():
            raise InputError("branch needs a new folder to write to. Set out.")
        state = load_state(found, "step", "data")
        self.step, self._data = int(state["step"]), state["data"]
        old = dict(leaves(self.run.inputs().settings))
        for key, new in resolved.values(*_FIXED).items():
            was = old.get(key, new if key == "ppo.critic" else "unset")
            if was != new and not respelt(key, was, new):
                raise InputError(
                    f"branch: {key} was {was!r:.80} and is now {new!r:.80}, which the checkpoint "
                    f"would not fit. To take only its weights, write model={self.checkpoint}."
                )
        # An adapter's base and a reference are loaded from there.
        if files and self.run.inputs().fingerprints.get("model", files) != files:
            raise InputError(
                f"branch: the files of model have changed since {run} began. Put them back or, to "
                f"take only the checkpoint's weights, write model={found}."
            )

    def same_rows(self, train: TaskSet) -> bool:
        return bool(self._data == train.digest)
