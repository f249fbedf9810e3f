"""What may end a run before its last step: `max_time`, the user's callbacks, and patience."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import Any

from etude.config.tables.top import Settings
from etude.errors import InputError, ScoringError
from etude.runs.best import Row, since_best
from etude.system.plugins import is_plugin, load_plugin, located
from etude.system.signals import STOP

Callback = Callable[[Row], object]

_MARGIN = 1.25  # on the longest time that each part has taken
_DISK_RATE = 500e6  # bytes a second, until a save has been timed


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


def out_of_patience(settings: Settings, validations: Sequence[Row]) -> str | None:
    patience = settings.eval.patience
    if patience and since_best(validations, settings.checkpoint.best) >= patience:
        return f"{patience} validations in a row were no better (eval.patience)."
    return None


def load_callback(given: Any) -> Callback:
    found: Callback = load_plugin(given) if isinstance(given, str) and is_plugin(given) else given
    if not callable(found) or isinstance(found, type):
        raise InputError(
            f"callbacks: {given!r:.60} is not a function. Name one that takes a row of metrics, "
            "as in my_file.py:function."
        )
    return found


def reason_from(callback: Callback, row: Row) -> str | None:
    name = getattr(callback, "__name__", type(callback).__name__)
    try:
        answer = callback(dict(row))
        return answer if isinstance(answer, str) else f"{name} asked for it." * bool(answer)
    except Exception as error:
        raise ScoringError(f"The callback {name} failed. {located(error)}") from error
