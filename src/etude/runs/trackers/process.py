"""The process in which one tracker's client runs.

It reads JSON lines: an `Opening`, rows of metrics, and an `Outcome`. It writes one line, if the
client fails. `trackers/NAME.json` in the run folder keeps the tracker's id for the run, and how
many rows of metrics.jsonl it has.
"""

import json
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypedDict

from etude.errors import first_line
from etude.runs.trackers.clients import CLIENTS, Outcome, Row, Start
from etude.system import atomic
from etude.system.signals import STOP_SIGNALS

PATIENCE = 60.0  # seconds for a client to finish, once the run has ended
_FORMAT = 1
_BATCH = 100  # rows, so that a long backlog is not sent again whole if it is cut short


class Opening(TypedDict):
    out: str
    settings: dict[str, Any]
    rows: int  # how many were recorded before now; they come first


def _read(lines: Iterable[str], messages: SimpleQueue[Any]) -> None:
    for line in lines:
        if line.endswith("\n"):
            messages.put(json.loads(line))
    messages.put("failed")  # the trainer was killed, and cannot end a client that hangs
    time.sleep(PATIENCE)
    os._exit(1)


def _row(values: dict[str, float | None]) -> Row:
    return {name: math.nan if value is None else value for name, value in values.items()}


def _stored(file: Path) -> tuple[str | None, int, int]:
    if not file.exists():
        return None, 0, 0
    state = json.loads(file.read_bytes())
    if state["format"] != _FORMAT:
        raise ValueError(f"{file} has format {state['format']}, but this etude reads {_FORMAT}")
    return state["id"], state["rows"], state["sent"]


def _report(name: str, messages: SimpleQueue[Any]) -> None:
    opening: Opening = messages.get()
    file = Path(opening["out"], "trackers", f"{name}.json")
    file.parent.mkdir(exist_ok=True)
    run_id, held, sent = _stored(file)
    held = min(held, opening["rows"])  # any beyond came after the checkpoint, and are run again
    step = max((messages.get()["step"] + 1 for _ in range(held)), default=0)
    client = CLIENTS[name](Start(Path(opening["out"]), opening["settings"], run_id, step, sent))
    outcome: Outcome | None = None
    while True:
        with atomic.replacing(file) as partial:
            state = {"format": _FORMAT, "id": client.id, "rows": held, "sent": sent}
            partial.write_text(json.dumps(state), encoding="utf-8")
        if outcome:
            return client.finish(outcome)
        batch = [messages.get()]
        batch += [messages.get() for _ in range(min(messages.qsize(), _BATCH))]
        outcome = next((message for message in batch if not isinstance(message, dict)), None)
        if rows := [_row(message) for message in batch if isinstance(message, dict)]:
            client.log(rows)
            held, sent = held + len(rows), sent + len(rows)


def main(name: str) -> None:
    for number in STOP_SIGNALS:  # a scheduler signals every process of a job
        signal.signal(number, signal.SIG_IGN)
    # The client, and any process that it starts, gets neither pipe.
    lines, problems = os.fdopen(os.dup(0), encoding="utf-8"), os.dup(1)
    for descriptor in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    messages: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_read, args=[lines, messages], daemon=True).start()
    try:
        _report(name, messages)
    except Exception as error:  # a client may fail in any way
        os.write(problems, f"{first_line(error)}\n".encode(errors="replace"))
        os._exit(1)  # its exit handlers might wait for the same dead server


if __name__ == "__main__":
    main(sys.argv[1])
