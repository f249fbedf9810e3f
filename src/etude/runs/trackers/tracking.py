"""Send a run's metrics to TensorBoard, W&B and MLflow, none of which can stop it.

Each client runs in a process of its own, where it cannot hold up a step or the exit, ask for a
login, or read the trainer's command line and output.
"""

import json
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from typing import IO, Any, cast

from etude.engine import ranks
from etude.errors import InputError, first_line
from etude.runs.folder import RunFolder, json_line
from etude.runs.shareable import scrubbed, shareable
from etude.runs.trackers.clients import Outcome
from etude.runs.trackers.process import PATIENCE, Opening

log = logging.getLogger(__name__)

_LEAST_WAIT = 2.0  # seconds, which a run that stops for max_time has kept in hand


def check_installed(names: Sequence[str]) -> None:
    def installed(module: str) -> bool:
        spec = find_spec(module)
        return bool(spec and spec.origin)  # with no origin, it is only a folder, such as ./wandb

    for name in names:
        if not installed(name):
            package = "mlflow-skinny" if name == "mlflow" else name
            raise InputError(f"trackers: {name} is not installed. Run `pip install {package}`.")
    if "mlflow" in names and not (os.environ.get("MLFLOW_TRACKING_URI") or installed("alembic")):
        raise InputError(
            "trackers: mlflow has nowhere to write. Set MLFLOW_TRACKING_URI to a server or, for a "
            "database in this folder, run `pip install sqlalchemy alembic`."
        )


class Tracker:
    """Called with each row of metrics. No method raises, and only `wait` waits."""

    def __init__(self, name: str, opening: Opening, rows: Sequence[Mapping[str, Any]]) -> None:
        self._name, self._failed = name, threading.Lock()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "etude.runs.trackers.process", name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,  # Ctrl-C is for the trainer, which has a step yet to report
        )
        self._input = cast(IO[bytes], self._process.stdin)
        self._writer = ThreadPoolExecutor(1)  # a full pipe blocks it, and a broken one is ignored
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        for message in (opening, *rows):
            self(message)

    def __call__(self, row: Mapping[str, Any]) -> None:
        self._send(json_line(row))

    def _send(self, line: str) -> None:
        def write() -> None:
            self._input.write(line.encode(errors="replace"))
            self._input.flush()

        self._writer.submit(write)

    def _listen(self) -> None:
        with cast(IO[bytes], self._process.stdout) as output:
            problem = output.readline().decode(errors="replace").strip()
        if status := self._process.wait():
            self._fail(problem or f"its process ended with status {status}")

    def _fail(self, problem: str) -> None:
        if self._failed.acquire(blocking=False):
            _warn(self._name, problem)

    def end(self, outcome: Outcome) -> None:
        self._send(json.dumps(outcome) + "\n")

    def wait(self, until: float) -> None:
        self._listener.join(max(0.0, until - time.time()))

    def close(self) -> None:
        if self._process.poll() is None:
            self._fail("it did not finish in time")
            self._process.kill()
        self._listener.join()
        self._writer.shutdown(cancel_futures=True)
        with suppress(OSError):
            self._input.close()


def _warn(name: str, problem: str) -> None:
    log.warning(
        "Warning: the tracker %s failed, which does not affect the run. metrics.jsonl has every "
        "row, and the same command later sends those that are missing. (%s)",
        name,
        scrubbed(problem),
    )


@contextmanager
def tracking(
    names: Sequence[str], folder: RunFolder, tables: Mapping[str, Any], until: float | None = None
) -> Iterator[list[Tracker]]:
    """The trackers, each sent the rows in `folder` that it lacks. Only rank 0 has any.

    At the end they get time to finish, but hardly any past `until`, a `time.time()`.
    """
    if ranks.rank():
        yield []
        return
    rows = [*folder.metrics()]
    opening = Opening(out=str(folder.path.resolve()), settings=shareable(tables), rows=len(rows))
    if not rows:  # it starts over, perhaps with other settings, so it is a new run to them
        for file in folder.path.glob("trackers/*.json"):
            with suppress(OSError):
                file.unlink()
    with ExitStack() as closing:
        trackers = []
        for name in dict.fromkeys(names):
            try:
                trackers.append(Tracker(name, opening, rows))
                closing.callback(trackers[-1].close)
            except OSError as error:
                _warn(name, first_line(error))
        outcome: Outcome = "failed"
        try:
            yield trackers
            outcome = "finished" if folder.finished else "stopped"
        finally:
            for tracker in trackers:
                tracker.end(outcome)
            now = time.time()
            limit = now + min(PATIENCE, max(_LEAST_WAIT, until - now) if until else PATIENCE)
            for tracker in trackers:
                tracker.wait(limit)
