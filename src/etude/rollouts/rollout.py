"""What a rollout is: the script of one episode, which says when the policy speaks."""

from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from etude.episode import Episode


@dataclass(frozen=True)
class Speak:
    """Have the policy take a turn, of at most `limit` tokens besides the usual limits."""

    limit: int | None = None


# A script yields what it waits for, and the other episodes go on meanwhile.
Script = Generator[Speak | Future[Any], None, None]


class Rollout:
    """One turn. A subclass takes more, and puts what the policy is told between them."""

    def script(self, episode: Episode) -> Script:
        yield Speak()
