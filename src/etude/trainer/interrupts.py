"""What asks a run to save and stop: a signal, or the approach of `max_time`."""

import logging
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic

from etude.errors import RESUMABLE
from etude.system.signals import STOP, handling

log = logging.getLogger(__name__)

_MARGIN = 1.25  # on the longest time that each part has taken
_DISK_RATE = 500e6  # bytes a second, until a save has been timed


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Only a second Ctrl-C stops at once: a scheduler and a launcher may each send the others."""

    def request(number: int) -> None:
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)
        asked = STOP.requested.is_set()
        STOP.requested.set()
        if not asked:
            log.warning("Saving and stopping after this step. Ctrl-C again stops at once.")

    STOP.forget()
    try:
        with handling(request):
            yield STOP.requested
    finally:
        STOP.forget()


def stop_at_once(_: int) -> None:
    """Before the loop and after it, nothing is unsaved."""
    with suppress(OSError):
        os.write(2, b"Stopped. The same command resumes the run.\n")
    os._exit(RESUMABLE)  # an exception could be taken for a library's failure


class Deadline:
    def __init__(self, limit: float | None, started: float, checkpoint_bytes: int = 0) -> None:
        """`limit` is in seconds from `started`, a `time.time()`."""
        self._end = None if limit is None else started + limit
        self._writing = checkpoint_bytes / _DISK_RATE
        self._longest = {"step": 0.0, "validation": 0.0, "save": 0.0}

    def note(self, part: str, seconds: float) -> None:
        self._longest[part] = max(self._longest[part], seconds)

    @contextmanager
    def timing_a_save(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.note("save", time.perf_counter() - start)

    @property
    def must_time_a_save(self) -> bool:
        """Until one has ended, there is no telling how many steps fit beside it."""
        return self._end is not None and not self._longest["save"]

    def near(self, *, validates: bool, finishes: bool, saving: bool = False) -> bool:
        """Whether there is no time for one more step, a save under way, and what must follow."""
        step, validation, save = self._longest.values()
        save = save or max(step, self._writing) + 2
        needed = max(step + validation * validates, save * saving) + save * (2 if finishes else 1)
        left = math.inf if self._end is None else self._end - time.time() - 2
        # A judge that stalls must not take the time that the save needs.
        STOP.cutoff = monotonic() + left - _MARGIN * save
        return _MARGIN * needed > left
