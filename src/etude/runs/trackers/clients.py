"""Send a run's rows to the tracker that is named on the command line.

Each client is set up by its own environment variables.
"""

import itertools
import os
import re
import sys
import time
from collections.abc import Iterator

from etude.config.section import dotted_text
from etude.runs.trackers.process import Feed, Row, main


def to_tensorboard(feed: Feed) -> None:
    from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]
    from tensorboard.summary.writer import event_file_writer  # type: ignore[import-untyped]

    writer = event_file_writer.EventFileWriter(str(feed.out / "tensorboard"))
    # This makes TensorBoard drop what it has of this step and later ones.
    writer.add_event(Event(wall_time=time.time(), step=feed.step, session_log={"status": "START"}))
    for rows in feed.batches(None):
        for step, name, value in _points(rows):
            summary = {"value": [{"tag": name, "simple_value": value}]}
            writer.add_event(Event(wall_time=time.time(), step=step, summary=summary))
        writer.flush()
    writer.close()


def to_wandb(feed: Feed) -> None:
    import wandb

    run = wandb.init(
        project=os.environ.get("WANDB_PROJECT", "etude"),
        name=None if feed.id else os.environ.get("WANDB_NAME", feed.out.name),
        id=feed.id,
        resume="allow",
        dir=feed.out,
        config=feed.settings,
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
    counter = itertools.count(max(run.step, feed.sent))
    run.define_metric("*", step_metric="step")
    for row in itertools.chain.from_iterable(feed.batches(run.id)):
        run.log(row, step=next(counter), commit=True)
    run.finish(exit_code=int(feed.outcome == "failed"))


def to_mlflow(feed: Feed) -> None:
    import mlflow
    from mlflow.entities import Metric

    name = None if feed.id else feed.out.name
    run = mlflow.start_run(feed.id, run_name=name, log_system_metrics=False)
    settings = {_mlflow_name(key): text for key, text in dotted_text(feed.settings).items()}
    mlflow.log_params({key: text for key, text in settings.items() if key not in run.data.params})
    # A parameter cannot change, so the new value of one such as `steps` is a tag.
    known = run.data.params | run.data.tags
    mlflow.set_tags({key: text for key, text in settings.items() if known.get(key, text) != text})
    for rows in feed.batches(run.info.run_id):
        now = int(1000 * time.time())
        metrics = [Metric(_mlflow_name(key), x, now, step) for step, key, x in _points(rows)]
        mlflow.MlflowClient().log_batch(run.info.run_id, metrics, synchronous=True)
    mlflow.end_run({"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}[feed.outcome])


def _points(rows: list[Row]) -> Iterator[tuple[int, str, float]]:
    """Each value, after its step and its metric's name."""
    return ((int(row["step"]), name, row[name]) for row in rows for name in row if name != "step")


def _mlflow_name(name: str) -> str:
    """MLflow refuses a whole batch for one name that is not a plain path."""
    parts = re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))[:250].split("/")
    return "/".join(part.lstrip(".") or "_" for part in parts)


if __name__ == "__main__":
    main({"tensorboard": to_tensorboard, "wandb": to_wandb, "mlflow": to_mlflow}[sys.argv[1]])
