"""What a rollout is: the script of one episode, which says when the policy speaks."""

from collections.abc import Collection, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from etude.engine.decode.draw import Sampling
from etude.engine.decode.request import Complete
from etude.episode import Episode, Interaction, Task

T = TypeVar("T")


@dataclass(frozen=True)
class Generate:
    """Have the policy take a turn, of at most `limit` tokens besides the usual limits."""

    limit: int | None = None
    complete: Complete | None = None  # asked after each token


# A script yields what it waits for, and the other episodes go on meanwhile.
Waiting = Generator[Generate | Future[Any], None, T]
Script = Waiting[None]


class Rollout:
    """One turn. A subclass takes more, and puts what the policy is told between them."""

    lockstep = False  # whether turns start only once every episode is ready for its own
    concurrency: int | None = None  # the most episodes in play
    makes_prompts = False  # so that a row needs none
    scores = False  # whether it sets an episode's `outcome`
    has_environments = False  # for rewards to look at

    def with_tools(self, task: Task, *, played: bool = True) -> Task:
        """A row's task with the tools that it will be shown. Raises InputError for a bad row.

        One that is only imitated, and not `played`, needs nothing for an environment's `reset`.
        """
        return task

    def columns_read(self) -> Collection[str]:
        return ()

    def run(self, episode: Episode, sampling: Sampling) -> Script:
        yield Generate()

    def metrics(self, episode: Episode) -> dict[str, float]:
        """The `env/` metrics of an episode that it has played."""
        return {}

    def reports(self, episodes: Sequence[Episode]) -> list[Interaction]:
        """What `review` needs to know of these episodes, in a form that other ranks can be sent."""
        return []

    def review(self, episodes: Sequence[Episode], batch: Sequence[Interaction]) -> None:
        """Settle the episodes just played, given the `reports` of the whole batch.

        Raises ScoringError if the run should not go on.
        """

    def state_dict(self) -> dict[str, Any]:
        """What later scores depend on, for a checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def release(self) -> None:
        """The episodes so far have been scored, so close their environments."""

    def close(self) -> None:
        """End whatever it has started."""
