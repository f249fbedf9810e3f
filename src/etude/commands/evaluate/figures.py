"""What is measured of a model's samples, prompt by prompt."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import asdict, dataclass, field
from typing import Any

from etude.commands.evaluate.intervals import difference, estimate
from etude.episode import Group
from etude.metrics import Metrics
from etude.rewards.passing import Passing
from etude.rollouts.rollout import Rollout

_ORDER = ("avg@", "pass@", "rewards/", "sources/", "truncated", "tokens", "env/")


@dataclass
class Figures:
    passing: Passing
    rollout: Rollout = field(default_factory=Rollout)
    metrics: Metrics = field(default_factory=Metrics)  # that validation and the rewards log
    verdicts: Counter[bool | None] = field(default_factory=Counter)  # None for the unscored
    _values: dict[str, dict[Hashable, list[float]]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(list))
    )

    def add(self, group: Group) -> None:
        task = group[0].task
        # Rows that repeat a prompt are more samples of it, and must not narrow the intervals.
        prompt = hash(json.dumps([task.messages, task.tools], default=str))
        if self.rollout.makes_prompts:  # a row has its own seed, though its game may open alike
            prompt = task.position
        found: list[tuple[str, float | None]] = [*self.passing.rates(group).items()]
        for episode in group:
            verdict = self.passing.verdict(episode)
            self.verdicts[verdict] += 1
            # With no verdict, a sum holds only the rewards for form, and would read as a failure.
            reward = None if verdict is None else episode.reward
            found.append((f"avg@{len(group)}", reward))
            found += [("truncated", episode.truncated), ("tokens", episode.token_count)]
            found += [(f"rewards/{name}", score.value) for name, score in episode.scores.items()]
            found += [(f"sources/{task.source}", reward)] if task.source else []
            found += self.rollout.metrics(episode).items()
        for name, value in found:
            if value is not None:
                self._values[name][prompt].append(float(value))

    def summary(self) -> dict[str, Any]:
        """The model's part of `result.json`."""
        figures = {}
        for name in sorted(self._values, key=_place):
            least = 0.0 if _is_count(name) else -math.inf
            found = estimate(self._values[name], rate=self._is_rate(name), least=least)
            figures[name] = asdict(found)
        logged = sorted(self.metrics.values().items())
        metrics = {name: value for name, value in logged if not name.startswith("time/")}
        verdicts = self.verdicts
        counts = {"samples": verdicts.total(), "passed": verdicts[True], "unscored": verdicts[None]}
        return {**counts, "figures": figures, "metrics": metrics}

    def minus(self, other: "Figures") -> dict[str, Any]:
        """The paired difference in each figure that both models have."""
        gaps = {}
        for name in sorted(self._values.keys() & other._values.keys(), key=_place):
            rate = self._is_rate(name) and other._is_rate(name)
            if gap := difference(self._values[name], other._values[name], rate=rate):
                gaps[name] = asdict(gap)
        return gaps

    def _is_rate(self, name: str) -> bool:
        values = self._values[name].values()
        return not _is_count(name) and all(0 <= value <= 1 for each in values for value in each)


def _is_count(name: str) -> bool:
    return name == "tokens" or (name.startswith("env/") and name != "env/crashes")


def _place(name: str) -> tuple[int, int, str]:
    """Where a figure comes in a report."""
    kind = next(number for number, start in enumerate(_ORDER) if name.startswith(start))
    return kind, int(name.removeprefix("pass@")) if name.startswith("pass@") else 0, name
