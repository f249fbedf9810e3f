"""Send a run's metrics to TensorBoard, W&B and MLflow, none of which can stop it.

Each client runs in a process of its own, where it cannot hold up a step or the exit, ask for a
login, or read the trainer's command line and output.
"""

import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any

from etude.config.sharing import QUERY, shareable
from etude.errors import InputError, first_line
from etude.hiding import hide
from etude.runs.folder import RunFolder
from etude.runs.trackers.process import PATIENCE

log = logging.getLogger(__name__)

_LEAST_WAIT = 2.0  # seconds, which a run that stops for max_time has left to spare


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


def _launch() -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "etude.runs.trackers.process"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        start_new_session=True,  # Ctrl-C is for the trainer, which has a step yet to report
        encoding="utf-8",
    )


def _supervise(
    name: str, process: subprocess.Popen[str], start: object, end: Future[tuple[str, float]]
) -> None:
    """Warn as soon as the process fails. `end` brings the run's outcome, and the seconds left."""
    with process:
        with suppress(OSError):  # it has died, which its status will say
            print(json.dumps(start, default=str), file=process.stdin, flush=True)
        while process.poll() is None and not end.done():
            wait([end], timeout=1)
        outcome, seconds = end.result() if end.done() else ("", PATIENCE)
        try:
            problem = process.communicate(f"{outcome}\n", seconds)[0]
        except subprocess.TimeoutExpired:
            process.kill()
            problem = "it did not finish in time"
    if process.returncode:
        _warn(name, problem or f"its process ended with status {process.returncode}")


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
    outcome, end = "failed", Future[tuple[str, float]]()
    with ThreadPoolExecutor() as supervisors:
        try:
            for name in dict.fromkeys(names):
                start = [name, folder.path.resolve(), shareable(tables), rows]
                try:
                    supervisors.submit(_supervise, name, _launch(), start, end)
                except OSError as error:
                    _warn(name, first_line(error))
            yield
            outcome = "finished" if folder.finished else "stopped"
        finally:
            left = max(_LEAST_WAIT, until - time.time()) if until else PATIENCE
            end.set_result((outcome, min(PATIENCE, left)))
