"""The trackers' clients, each of which runs in a worker, and reads its own environment variables.

A client is a generator. It yields the id of the tracker's run, and is then sent batches of rows,
and last how the run ended: "finished", "stopped" or "failed".
"""

import os
import re
import time
from collections.abc import Generator, Iterator
from itertools import count
from pathlib import Path
from typing import Any

from etude.config.section import dotted_text
from etude.system.workers import serve

Row = dict[str, float]
Client = Generator[str | None, list[Row] | str, None]


def to_tensorboard(out: str, step: int, **_: Any) -> Client:
    """`step` is the first that it lacks."""
    from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]
    from tensorboard.summary.writer import event_file_writer  # type: ignore[import-untyped]

    writer = event_file_writer.EventFileWriter(f"{out}/tensorboard")
    # This makes TensorBoard drop what it has of this step and later ones.
    writer.add_event(Event(wall_time=time.time(), step=step, session_log={"status": "START"}))
    while isinstance(rows := (yield None), list):
        for step, name, value in _points(rows):
            summary = {"value": [{"tag": name, "simple_value": value}]}
            writer.add_event(Event(wall_time=time.time(), step=step, summary=summary))
        writer.flush()
    writer.close()


def to_wandb(out: str, settings: dict[str, Any], run_id: str | None, sent: int, **_: Any) -> Client:
    import wandb

    run = wandb.init(
        project=os.environ.get("WANDB_PROJECT", "etude"),
        name=None if run_id else os.environ.get("WANDB_NAME", Path(out).name),
        id=run_id,
        resume="allow",
        dir=out,
        config=settings,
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
    # W&B drops a row unless its own step rises, so that one counts rows. Offline, it does not know
    # how many an earlier start sent.
    counter = count(max(run.step, sent))
    run.define_metric("*", step_metric="step")
    while isinstance(given := (yield run.id), list):
        for row in given:
            run.log(row, step=next(counter), commit=True)
    run.finish(exit_code=int(given == "failed"))
    wandb.teardown()  # which waits for its files


def to_mlflow(out: str, settings: dict[str, Any], run_id: str | None, **_: Any) -> Client:
    import mlflow
    from mlflow.entities import Metric

    name = None if run_id else Path(out).name
    run = mlflow.start_run(run_id, run_name=name, log_system_metrics=False)
    settings = {_mlflow_name(key): text for key, text in dotted_text(settings).items()}
    mlflow.log_params({key: text for key, text in settings.items() if key not in run.data.params})
    # A parameter cannot change, so the new value of one such as `steps` is a tag.
    known = run.data.params | run.data.tags
    mlflow.set_tags({key: text for key, text in settings.items() if known.get(key, text) != text})
    while isinstance(given := (yield run.info.run_id), list):
        now = int(1000 * time.time())
        metrics = [Metric(_mlflow_name(key), x, now, step) for step, key, x in _points(given)]
        mlflow.MlflowClient().log_batch(run.info.run_id, metrics, synchronous=True)
    mlflow.end_run({"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}[given])


def _points(rows: list[Row]) -> Iterator[tuple[int, str, float]]:
    """Each value, after its step and its metric's name."""
    return ((int(row["step"]), name, row[name]) for row in rows for name in row if name != "step")


def _mlflow_name(name: str) -> str:
    """MLflow refuses a whole batch for one name that is not a plain path."""
    parts = re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))[:250].split("/")
    return "/".join(part.lstrip(".") or "_" for part in parts)


def _chosen() -> Generator[str | None, Any, None]:
    """The client that the first job names, and gives its arguments."""
    kinds: dict[str, Any] = {"tensorboard": to_tensorboard, "wandb": to_wandb, "mlflow": to_mlflow}
    start = yield None
    yield from kinds[start["name"]](**start)
    yield None  # in answer to the last job


if __name__ == "__main__":
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    next(client := _chosen())
    serve(client.send, last=["failed"])  # as the trainer was killed
