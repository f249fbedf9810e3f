"""The metrics and columns that a user's reward logs beside its scores.

Each keeps its name unless that is taken, and then goes under `rewards/<reward>/`.
"""

import json
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from etude.episode import Episode
from etude.metrics import REWARD_METRICS
from etude.rewards.reward import Call, quoted

log = logging.getLogger(__name__)

# What a run, its method or `etude eval` saves of a sample.
_SAMPLE_KEYS = {
    "step", "group", "sample", "prompt", "system", "completion", "answer", "tokens", "truncated",
    "score", "kl_penalty", "reward", "scores", "feedback", "per_token", "origin", "passed",
    "data_source", "pair", "teacher_prompt", "teacher_hint", "final_answer", "advantage",
    "preference",
}  # fmt: skip


def plain(value: Any) -> Any:
    """Convert an array, a tensor or one of their scalars to Python's types."""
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


class RewardLog:
    """Collects what one attempt at scoring logs, which is kept only if the attempt succeeds."""

    def __init__(self, reward: str, episodes: Sequence[Episode], warned: set[str]) -> None:
        self._reward, self._episodes, self._warned = reward, episodes, warned
        self.logged = Call(name=reward)

    def log_metric(self, name: str, value: Any) -> None:
        values = plain(value)
        for each in values if isinstance(values, list | tuple) else [values]:
            if (number := self._number(str(name), each)) is not None:
                self.logged.metrics.add_from_reward(self._reward, str(name), number)

    def log_extra(self, column: str, values: Any) -> None:
        values, size = plain(values), len(self._episodes)
        values = [*values] if isinstance(values, Iterable) else [values]
        if len(values) != size:
            self._warn(str(column), f"log_extra needs {size} values, and got {len(values)}")
            return
        for episode, value in zip(self._episodes, values, strict=True):
            self.logged.columns[episode][str(column)] = _as_json(value)

    def log_result(self, episode: Episode, result: Any) -> None:
        """Log the other entries of a dict with a score: numbers as metrics, the rest as columns."""
        for key, value in result.items() if isinstance(result, Mapping) else ():
            if key in ("score", "feedback") or value is None:
                continue
            if not hasattr(value := plain(value), "__float__"):
                self.logged.columns[episode][f"rewards/{self._reward}/{key}"] = _as_json(value)
            elif (number := self._number(str(key), value)) is not None:
                name = f"extra/{key}" if key in REWARD_METRICS else key
                self.logged.metrics.add(f"rewards/{self._reward}/{name}", number)

    def _number(self, name: str, value: Any) -> float | None:
        if (number := finite(value)) is None:
            self._warn(name, f"{quoted(value)} is not a finite number")
        return number

    def _warn(self, name: str, why: str) -> None:
        if name not in self._warned:
            self._warned.add(name)
            log.warning("The reward %s logs '%s', which is left out: %s.", self._reward, name, why)


def save_columns(episode: Episode, calls: Iterable[Call]) -> None:
    """Add the columns that each reward logged for an episode to those that are saved with it."""
    taken = {*_SAMPLE_KEYS, *["played"] * episode.has_transcript}
    for call in calls:
        for name, value in call.columns.get(episode, {}).items():
            episode.logged[f"rewards/{call.name}/{name}" if name in taken else name] = value
            taken.add(name)
