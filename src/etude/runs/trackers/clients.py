"""What is said to each tracker's client. Each is set up by its own environment variables."""

import itertools
import os
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from etude.config.section import dotted_text

Row = dict[str, float]
Outcome = Literal["finished", "stopped", "failed"]


class Start(NamedTuple):
    out: Path
    settings: dict[str, Any]
    id: str | None  # of the tracker's run to continue
    step: int  # the first that it lacks, or that is run again
    sent: int  # the rows that it has been sent, with those that are run again


class TensorBoard:
    id: str | None = None

    def __init__(self, start: Start) -> None:
        from tensorboard.summary.writer import event_file_writer  # type: ignore[import-untyped]

        self._writer = event_file_writer.EventFileWriter(str(start.out / "tensorboard"))
        self._add(start.step, session_log={"status": "START"})  # drops this step and later ones

    def _add(self, step: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]

        self._writer.add_event(Event(wall_time=time.time(), step=step, **content))

    def log(self, rows: Sequence[Row]) -> None:
        for row in rows:
            values = [{"tag": name, "simple_value": value} for name, value in _values(row)]
            self._add(int(row["step"]), summary={"value": values})
        self._writer.flush()

    def finish(self, outcome: Outcome) -> None:
        self._writer.close()


class WandB:
    def __init__(self, start: Start) -> None:
        import wandb

        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "etude"),
            name=None if start.id else os.environ.get("WANDB_NAME", start.out.name),
            id=start.id,
            resume="allow",
            dir=start.out,
            config=start.settings,
            # It would describe this process, not the trainer, and look around the machine.
            settings=wandb.Settings(
                console="off",
                disable_code=True,
                disable_git=True,
                x_disable_machine_info=True,
                x_disable_meta=True,
                x_disable_stats=True,
                x_save_requirements=False,
            ),
        )
        self.id: str | None = self._run.id
        # It drops a row unless its own step rises, so that one counts rows. Offline, it does not
        # know how many an earlier start sent.
        self._counter = itertools.count(max(self._run.step, start.sent))
        self._run.define_metric("*", step_metric="step")

    def log(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self._run.log(row, step=next(self._counter), commit=True)

    def finish(self, outcome: Outcome) -> None:
        self._run.finish(exit_code=int(outcome == "failed"))


class MLflow:
    def __init__(self, start: Start) -> None:
        import mlflow

        run = mlflow.start_run(
            start.id, run_name=None if start.id else start.out.name, log_system_metrics=False
        )
        self.id: str | None = run.info.run_id
        old = run.data.params
        new = {_mlflow_name(key): text for key, text in dotted_text(start.settings).items()}
        mlflow.log_params({key: text for key, text in new.items() if key not in old})
        # A parameter cannot change, so the new value of one such as `steps` is a tag.
        now = old | run.data.tags
        mlflow.set_tags({key: text for key, text in new.items() if now.get(key, text) != text})

    def log(self, rows: Sequence[Row]) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        metrics = [
            Metric(_mlflow_name(name), value, now, int(row["step"]))
            for row in rows
            for name, value in _values(row)
        ]
        MlflowClient().log_batch(str(self.id), metrics, synchronous=True)

    def finish(self, outcome: Outcome) -> None:
        import mlflow

        mlflow.end_run({"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}[outcome])


CLIENTS: dict[str, type[TensorBoard | WandB | MLflow]] = {
    "tensorboard": TensorBoard,
    "wandb": WandB,
    "mlflow": MLflow,
}


def _values(row: Row) -> Iterator[tuple[str, float]]:
    return ((name, value) for name, value in row.items() if name != "step")


def _mlflow_name(name: str) -> str:
    """MLflow refuses a whole batch for one name that is not a plain path."""
    parts = re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))[:250].split("/")
    return "/".join(part.lstrip(".") or "_" for part in parts)
