"""What a user's reward logs beside its scores, kept apart from what the run logs."""

import json
import logging
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from etude.episode import Episode, Score
from etude.metrics import Metrics
from etude.rewards.reward import quoted

log = logging.getLogger(__name__)

# What a run, its method or `etude eval` saves of a sample. DPO also trains by `pair`.
_SAMPLE_KEYS = {
    "step", "group", "sample", "prompt", "system", "completion", "answer", "tokens", "truncated",
    "score", "kl_penalty", "reward", "scores", "feedback", "per_token", "origin", "passed",
    "data_source", "pair", "teacher_prompt", "teacher_hint", "final_answer", "advantage",
    "preference",
}  # fmt: skip


def plain(value: Any) -> Any:
    """An array, a tensor or one of their scalars, as Python's own."""
    return value.tolist() if hasattr(value, "tolist") else value


def finite(value: Any) -> float | None:
    try:
        number = float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return number if math.isfinite(number) else None


def _as_json(value: Any) -> Any:
    try:
        text = json.dumps(value, default=lambda x: plain(x) if hasattr(x, "tolist") else str(x))
    except (TypeError, ValueError):  # for a key, a cycle, or an integer of thousands of digits
        with suppress(ValueError):
            return str(value)
        return quoted(value)
    return json.loads(text, parse_constant=lambda _: None)


@dataclass(frozen=True)
class _Noted(Score):
    columns: Mapping[str, Any] = field(default_factory=dict)


class Logbook:
    """Of one call, so that what a failed or abandoned call logged is not counted."""

    def __init__(self, reward: str, size: int, warned: set[str]) -> None:
        self._reward, self._warned = reward, warned
        self._columns: list[dict[str, Any]] = [{} for _ in range(size)]
        self.metrics = Metrics()

    def log_metric(self, name: str, value: Any) -> None:
        values = plain(value)
        for each in values if isinstance(values, list | tuple) else [values]:
            self._add(str(name), each, [str(name)])

    def _add(self, name: str, value: Any, preferred: list[str]) -> None:
        if (number := finite(value)) is None:
            self._warn(name, f"{quoted(value)} is not a finite number")
        else:
            own = [f"rewards/{self._reward}/{infix}{name}" for infix in ("", "extra/")]
            self.metrics.add_guest(preferred + own, number)

    def log_extra(self, column: str, values: Any) -> None:
        values, size = plain(values), len(self._columns)
        values = [*values] if isinstance(values, Iterable) else [values]
        if len(values) != size:
            self._warn(str(column), f"log_extra needs {size} values, and got {len(values)}")
            return
        for columns, value in zip(self._columns, values, strict=True):
            columns[str(column)] = _as_json(value)

    def noted(self, number: int, score: Score, result: Any) -> Score:
        """The score of an episode, with its columns. Logs the extras that came with it."""
        columns = {**self._columns[number]}
        for key, extra in result.items() if isinstance(result, Mapping) else ():
            if key in ("score", "feedback") or extra is None:
                continue
            if hasattr(extra := plain(extra), "__float__"):
                self._add(str(key), extra, [])
            else:
                columns[f"rewards/{self._reward}/{key}"] = _as_json(extra)
        return _Noted(score.value, score.feedback, score.crashed, columns) if columns else score

    def _warn(self, name: str, why: str) -> None:
        if name not in self._warned:
            self._warned.add(name)
            log.warning("The reward %s logs '%s', which is left out: %s.", self._reward, name, why)


def save_columns(episode: Episode) -> None:
    """Move them from its scores to what is saved. A name that is taken gets the reward's prefix."""
    taken = {*_SAMPLE_KEYS, *["played"] * episode.has_transcript}
    for reward, score in episode.scores.items():
        if isinstance(score, _Noted):
            for name, value in score.columns.items():
                episode.logged[f"rewards/{reward}/{name}" if name in taken else name] = value
            taken |= score.columns.keys()
            episode.scores[reward] = Score(score.value, score.feedback, score.crashed)
