"""What may finish a run before its last step: the user's callbacks, and patience running out."""

from collections.abc import Callable, Sequence
from typing import Any

from etude.config.tables.top import Settings
from etude.engine.mesh import Mesh
from etude.errors import InputError, ScoringError
from etude.runs.best import Row, since_best
from etude.system.isolation import restoring
from etude.system.plugins import is_plugin, load_plugin, located

Callback = Callable[[Row], object]


class EarlyStopping:
    def __init__(self, settings: Settings, mesh: Mesh) -> None:
        self._mesh = mesh
        self._patience, self._metric = settings.eval.patience, settings.checkpoint.best
        self._callbacks = [*map(_callback, settings.callbacks)]

    def reason(self, row: Row, earlier: Sequence[Row]) -> str | None:
        """A collective. Why the run should stop, if it should, given the `earlier` validations."""
        with self._mesh.together(), restoring():
            reasons = [] if self._mesh.rank else [_called(each, row) for each in self._callbacks]
        if "time/eval" in row:
            reasons.append(self.out_of_patience([*earlier, row]))
        return self._mesh.broadcast(next(filter(None, reasons), None))

    def out_of_patience(self, validations: Sequence[Row]) -> str | None:
        if self._patience and since_best(validations, self._metric) >= self._patience:
            return f"{self._patience} validations in a row were no better (eval.patience)."
        return None


def _callback(given: Any) -> Callback:
    found: Callback = load_plugin(given) if isinstance(given, str) and is_plugin(given) else given
    if not callable(found) or isinstance(found, type):
        raise InputError(
            f"callbacks: {given!r:.60} is not a function. Name one that takes a row of metrics, "
            "as in my_file.py:function."
        )
    return found


def _called(callback: Callback, row: Row) -> str | None:
    name = getattr(callback, "__name__", type(callback).__name__)
    try:
        answer = callback(dict(row))
        return answer if isinstance(answer, str) else f"{name} asked for it." * bool(answer)
    except Exception as error:
        raise ScoringError(f"The callback {name} failed. {located(error)}") from error
