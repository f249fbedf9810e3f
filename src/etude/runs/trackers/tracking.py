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
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib.util import find_spec
from typing import Any

from etude.config.sharing import QUERY, shareable
from etude.errors import InputError, first_line
from etude.hiding import hide
from etude.runs.folder import RunFolder
from etude.runs.trackers.process import PATIENCE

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


class _Tracker:
    """A client's process. If it fails, a warning says so at once."""

    def __init__(self, name: str) -> None:
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-m", "etude.runs.trackers.clients", name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,  # Ctrl-C is for the trainer, which has a step yet to report
            encoding="utf-8",
        )
        self._late = ""
        self.listener = threading.Thread(target=self._listen, args=[name], daemon=True)
        self.listener.start()

    def tell(self, message: Any) -> None:
        with suppress(OSError):  # it has died, which the listener says
            print(json.dumps(message, default=str), file=self._process.stdin, flush=True)

    def _listen(self, name: str) -> None:
        with self._process.stdout as output:
            problem = output.readline().strip()
        if status := self._process.wait():
            _warn(name, problem or self._late or f"its process ended with status {status}")

    def close(self) -> None:
        self._late = "it did not finish in time"
        self._process.kill()
        self.listener.join()
        with suppress(OSError):
            self._process.stdin.close()


def _warn(name: str, problem: str) -> None:
    log.warning(
        "Warning: the tracker %s failed, which does not affect the run. metrics.jsonl has every "
        "row, and the same command later sends those that are missing. (%s)",
        name,
        hide(problem, [QUERY]),
    )


@contextmanager
def tracking(
    names: Sequence[str], folder: RunFolder, tables: Mapping[str, Any], until: float | None = None
) -> Iterator[None]:
    """Meanwhile the trackers get the rows in `folder` that they lack, from rank 0 alone.

    At the end they get time to finish, but hardly any past `until`, a `time.time()`.
    """
    if not folder.writes:
        yield
        return
    if not (rows := sum(1 for _ in folder.metrics())):
        # It starts over, perhaps with other settings, so it is a new run to them.
        for file in folder.path.glob("trackers/*.json"):
            with suppress(OSError):
                file.unlink()
    with ExitStack() as stack:
        trackers, outcome = [], "failed"
        for name in dict.fromkeys(names):
            try:
                trackers.append(stack.enter_context(closing(_Tracker(name))))
                trackers[-1].tell([name, folder.path.resolve(), shareable(tables), rows])
            except OSError as error:
                _warn(name, first_line(error))
        try:
            yield
            outcome = "finished" if folder.finished else "stopped"
        finally:
            for tracker in trackers:
                tracker.tell(outcome)
            now = time.time()
            limit = now + min(PATIENCE, max(_LEAST_WAIT, until - now) if until else PATIENCE)
            for tracker in trackers:
                tracker.listener.join(limit - time.time())
