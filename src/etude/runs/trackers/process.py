"""A tracker's process, which sends it the rows of metrics.jsonl as the run writes them.

It reads two lines from the trainer: the arguments of a `Feed` as JSON, and later how the run ended.
It writes one line, if its client fails. Each client is set up by its own environment variables.
"""

import json
import math
import os
import re
import signal
import threading
import time
from collections.abc import Iterator
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

from etude.config.section import dotted_text
from etude.errors import first_line
from etude.system.records import read_record, write_record
from etude.system.signals import STOP_SIGNALS

PATIENCE = 60.0  # seconds for a client to finish, once the run has ended
_POLL = 0.2  # seconds
_FORMAT = 1
_BATCH = 100  # rows, so that a long backlog is not sent again whole if it is cut short

Row = dict[str, float]


class Feed:
    """The rows that one tracker lacks. `trackers/NAME.json` keeps its place between starts."""

    def __init__(self, name: str, out: str, settings: dict[str, Any], rows: int) -> None:
        """The run starts with so many `rows`. Any later ones that were sent are run again."""
        self.name, self.out, self.settings = name, Path(out), settings
        self.outcome = ""  # "finished", "stopped" or "failed", once the run has ended
        self._record = self.out / "trackers" / f"{name}.json"
        stored = read_record(self._record, _FORMAT) if self._record.exists() else {}
        self.id: str | None = stored.get("id")  # of the tracker's run to continue
        self.sent: int = stored.get("sent", 0)  # all rows, also those that were run again
        self._place = min(stored.get("rows", 0), rows)
        self._metrics = (self.out / "metrics.jsonl").open("rb")
        held = islice(self._new_rows(), self._place)
        self.step = max((int(row["step"]) + 1 for row in held), default=0)  # the first it lacks

    def batches(self, run_id: str | None) -> Iterator[list[Row]]:
        """Yield rows until the run has ended. A batch counts as sent once the next is asked for."""
        while True:
            write_record(self._record, _FORMAT, id=run_id, rows=self._place, sent=self.sent)
            ended = self.outcome  # read first, so that no last row is missed
            while not (rows := [*islice(self._new_rows(), _BATCH)]):
                if ended:
                    return
                time.sleep(_POLL)
                ended = self.outcome
            yield rows
            self._place, self.sent = self._place + len(rows), self.sent + len(rows)

    def _new_rows(self) -> Iterator[Row]:
        for line in filter(bytes.strip, self._metrics):
            if not line.endswith(b"\n"):  # the rest is yet to be written
                self._metrics.seek(-len(line), os.SEEK_CUR)
                return
            yield {name: math.nan if x is None else x for name, x in json.loads(line).items()}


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
    counter = count(max(run.step, feed.sent))
    run.define_metric("*", step_metric="step")
    for row in chain.from_iterable(feed.batches(run.id)):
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


def main() -> None:
    for number in STOP_SIGNALS:  # a scheduler signals every process of a job
        signal.signal(number, signal.SIG_IGN)
    # The client, and any process that it starts, gets neither pipe.
    trainer, problems = os.fdopen(os.dup(0), "rb"), os.dup(1)
    for descriptor in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)

    def await_end(feed: Feed) -> None:
        feed.outcome = trainer.readline().decode().strip() or "failed"
        time.sleep(PATIENCE + 5)  # a trainer that was killed cannot end a client that hangs
        os._exit(1)

    try:
        feed = Feed(*json.loads(trainer.readline()))
        threading.Thread(target=await_end, args=[feed], daemon=True).start()
        {"tensorboard": to_tensorboard, "wandb": to_wandb, "mlflow": to_mlflow}[feed.name](feed)
    except Exception as error:  # a client may fail in any way
        os.write(problems, first_line(error).encode(errors="replace"))
        os._exit(1)  # its exit handlers might wait for the same dead server


if __name__ == "__main__":
    main()
