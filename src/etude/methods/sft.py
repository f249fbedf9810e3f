"""Supervised fine-tuning: cross-entropy on the reply, its thinking and its end token."""

from collections.abc import Sequence

from etude.engine.update.gradients import Loss
from etude.episode import Episode, Group, Task
from etude.methods.method import Method
from etude.rollouts.data import from_data


def _weights(episode: Episode) -> list[float] | float:
    return episode.token_weights or 1.0


class SFT(Method, fully_declared=True):
    samples = False
    reply_kind = "one or whole"
    default_turns = "together"

    def collect(self, tasks: Sequence[Task]) -> list[Group]:
        return from_data(tasks)

    def losses(self) -> Sequence[Loss]:
        return [Loss(lambda batch: -(batch.gather(_weights) * batch.logprobs).sum())]

    def validate(self, tasks: Sequence[Task], groups: list[Group]) -> None:
        self.run.measure("loss", lambda batch: -batch.logprobs, self.collect(tasks))
