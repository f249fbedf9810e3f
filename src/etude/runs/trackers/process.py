"""A tracker's process, which follows metrics.jsonl as the run writes it.

It reads two JSON lines from the trainer: the arguments of a `Feed`, and later how the run ended.
It writes one line, if its client fails.
"""

import json
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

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
        self.out, self.settings = Path(out), settings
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


def main(send: Callable[[Feed], None]) -> None:
    for number in STOP_SIGNALS:  # a scheduler signals every process of a job
        signal.signal(number, signal.SIG_IGN)
    # The client, and any process that it starts, gets neither pipe.
    trainer, problems = os.fdopen(os.dup(0), "rb"), os.dup(1)
    for descriptor in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)

    def await_end(feed: Feed) -> None:
        feed.outcome = json.loads(trainer.readline() or '"failed"')
        trainer.read()  # returns if the trainer is killed, and so cannot end a client that hangs
        time.sleep(PATIENCE)
        os._exit(1)

    try:
        feed = Feed(*json.loads(trainer.readline()))
        threading.Thread(target=await_end, args=[feed], daemon=True).start()
        send(feed)
    except Exception as error:  # a client may fail in any way
        os.write(problems, f"{first_line(error)}\n".encode(errors="replace"))
        os._exit(1)  # its exit handlers might wait for the same dead server
