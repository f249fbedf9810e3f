"""What a reward is."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from etude.episode import Group, Score
from etude.metrics import Metrics


@dataclass(frozen=True)
class TrainerState:
    """The part of transformers' `TrainerState` that reward functions read."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0


@dataclass(frozen=True)
class Call:
    state: TrainerState = TrainerState()
    metrics: Metrics = field(default_factory=Metrics)


class Reward:
    needs_answer = False

    def score(self, groups: Sequence[Group], call: Call) -> list[Score]:
        """One score per episode, group after group. A failure is a crashed score, not raised."""
        raise NotImplementedError

    def check(self, columns: Collection[str]) -> None:
        """Refuse data with these columns, before any model loads, if it cannot be scored."""

    def close(self) -> None:
        """End any workers."""
