"""The interface of every sampler: a session, to which episodes are submitted a turn at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager
from typing import Any

from etude.engine.decode.draw import Sampling
from etude.engine.decode.request import Complete, Ending, Request
from etude.episode import Episode
from etude.system.signals import abandonable


class Session(ABC):
    """Nothing here is a collective, so each rank takes as many turns as its episodes need."""

    def __init__(self, sampling: Sampling, ending: Ending, version: int) -> None:
        self.sampling, self._ending, self._version = sampling, ending, version
        self._submitted: list[Request] = []
        self._unfinished = 0

    @property
    def busy(self) -> bool:
        """Whether an episode that was submitted has yet to be returned."""
        return bool(self._submitted or self._unfinished)

    def submit(
        self, episode: Episode, limit: int | None = None, complete: Complete | None = None
    ) -> None:
        """Ask for the episode's next turn, of at most `limit` tokens, or until `complete`."""
        request = Request(episode, self.sampling, self._ending, limit, complete)
        request.version = self._version
        self._submitted.append(request)

    def advance(self, awaited: Collection[Future[Any]] = ()) -> list[Episode]:
        """Do a little work, and return the episodes whose turn has ended.

        Where there is nothing to do but wait, the wait also ends when one of `awaited` does.
        """
        submitted, self._submitted = self._submitted, []
        ended = [request for request in submitted if request.done]  # which had no room for a token
        new = [request for request in submitted if not request.done]
        self._unfinished += len(new)
        if self._unfinished:
            finished = self._work(new, awaited)
            self._unfinished -= len(finished)
            ended += finished
        elif not ended:
            wait_for_any(awaited)
        return [request.episode for request in ended]

    @abstractmethod
    def _work(self, new: list[Request], awaited: Collection[Future[Any]]) -> list[Request]:
        """Take on the new requests, and return those, old or new, that are now done."""

    def release(self, episode: Episode) -> None:  # noqa: B027
        """The episode will not be submitted again, so whatever was kept for it can go."""


class Sampler(ABC):
    @abstractmethod
    def session(self, sampling: Sampling) -> AbstractContextManager[Session]:
        """A collective, in which the sampler takes up the policy's weights."""

    def expect(self, coming: Callable[[], list[Episode]], sampling: Sampling) -> None:  # noqa: B027
        """A collective, in which the sampler may start on what the next step will submit."""

    def extend(self, episodes: Sequence[Episode], sampling: Sampling) -> None:
        """A session of one turn."""
        with self.session(sampling) as session:
            for episode in episodes:
                session.submit(episode)
            while session.busy:
                for episode in session.advance():
                    session.release(episode)


def wait_for_any(futures: Collection[Future[Any]]) -> None:
    with abandonable():
        wait(futures, return_when=FIRST_COMPLETED)
