"""The process in which one tracker's client runs. It follows metrics.jsonl as the run writes it.

It reads two JSON lines: the run's settings with the number of rows so far, and at the end an
`Outcome`. It writes one line, if the client fails. `trackers/NAME.json` in the run folder keeps the
tracker's id for the run, and how many of the rows it has.
"""

import json
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import BinaryIO

from etude.errors import first_line
from etude.runs.trackers.clients import CLIENTS, Outcome, Row, Start
from etude.system.records import read_record, write_record
from etude.system.signals import STOP_SIGNALS

PATIENCE = 60.0  # seconds for a client to finish, once the run has ended
_POLL = 0.5  # seconds
_FORMAT = 1
_BATCH = 100  # rows, so that a long backlog is not sent again whole if it is cut short


def _await_end(trainer: BinaryIO, ended: SimpleQueue[Outcome]) -> None:
    ended.put(json.loads(trainer.readline() or '"failed"'))
    trainer.read()  # returns if the trainer is killed, and so cannot end a client that hangs
    time.sleep(PATIENCE)
    os._exit(1)


def _new_rows(metrics: BinaryIO) -> Iterator[Row]:
    for line in filter(bytes.strip, metrics):
        if not line.endswith(b"\n"):  # the rest is yet to be written
            metrics.seek(-len(line), os.SEEK_CUR)
            return
        yield {name: math.nan if x is None else x for name, x in json.loads(line).items()}


def _report(name: str, out: Path, trainer: BinaryIO) -> None:
    settings, recorded = json.loads(trainer.readline())
    ended: SimpleQueue[Outcome] = SimpleQueue()
    threading.Thread(target=_await_end, args=[trainer, ended], daemon=True).start()
    file, outcome = out / "trackers" / f"{name}.json", None
    stored = read_record(file, _FORMAT) if file.exists() else {}
    # Any rows beyond those recorded came after the checkpoint, and are run again.
    held, sent = min(stored.get("rows", 0), recorded), stored.get("sent", 0)
    with (out / "metrics.jsonl").open("rb") as metrics:
        step = max((int(row["step"]) + 1 for row in islice(_new_rows(metrics), held)), default=0)
        client = CLIENTS[name](Start(out, settings, stored.get("id"), step, sent))
        while True:
            write_record(file, _FORMAT, id=client.id, rows=held, sent=sent)
            while not (rows := [*islice(_new_rows(metrics), _BATCH)]):
                if outcome:
                    return client.finish(outcome)
                with suppress(Empty):
                    outcome = ended.get(timeout=_POLL)
            client.log(rows)
            held, sent = held + len(rows), sent + len(rows)


def main(name: str, out: str) -> None:
    for number in STOP_SIGNALS:  # a scheduler signals every process of a job
        signal.signal(number, signal.SIG_IGN)
    # The client, and any process that it starts, gets neither pipe.
    trainer, problems = os.fdopen(os.dup(0), "rb"), os.dup(1)
    for descriptor in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    try:
        _report(name, Path(out), trainer)
    except Exception as error:  # a client may fail in any way
        os.write(problems, f"{first_line(error)}\n".encode(errors="replace"))
        os._exit(1)  # its exit handlers might wait for the same dead server


if __name__ == "__main__":
    main(*sys.argv[1:])
