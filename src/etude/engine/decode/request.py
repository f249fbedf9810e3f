"""One turn's sampling in progress: the bookkeeping that every sampler shares."""

import math
from array import array
from collections.abc import Callable, Collection
from dataclasses import dataclass

from etude.data.images.processor import has_patches
from etude.engine.decode.draw import Sampling
from etude.episode import Episode
from etude.errors import TrainingError

Complete = Callable[[Episode], bool]  # ends a sample that has no end token


@dataclass(frozen=True)
class Ending:
    """What ends a turn, besides its limit."""

    stop_ids: Collection[int] = ()
    context: int | None = None  # the model's longest sequence
    complete: Complete | None = None


class Request:
    def __init__(
        self,
        episode: Episode,
        sampling: Sampling,
        ending: Ending,
        limit: int | None = None,
        complete: Complete | None = None,
    ) -> None:
        self.episode, self.complete, self._stop_ids = episode, complete, ending.stop_ids
        self._tests = [test for test in (ending.complete, complete) if test]
        # Tokens that the episode already has are prompt to the sampler, and cannot end it.
        branch = episode.branches[-1]
        self.prompt = (*branch.task.prompt_ids, *branch.of(episode.completion_ids))
        self._start = len(episode.completion_ids)
        # A group shares all but the last token of its task, which each row feeds as its first.
        self.shared = self.prompt[: len(branch.task.prompt_ids) - 1]
        if has_patches(self.prompt[len(self.shared) :]):  # only a prompt's pass reads images
            self.shared = self.prompt[:-1]
        room = None if ending.context is None else ending.context - len(self.prompt)
        self.limit = min(n for n in (sampling.max_new_tokens, limit, room) if n is not None)
        self.uniforms = sampling.uniforms(episode, max(self.limit, 0))
        self.drawn = 0
        self.version = 0  # of the weights that draw its next token, which the sampler sets
        self.last_token = self.prompt[-1]
        self.done = episode.truncated = self.limit <= 0

    @property
    def own(self) -> list[int]:
        """The tokens so far, after the shared ones."""
        return [*self.prompt[len(self.shared) :], *self.episode.completion_ids[self._start :]]

    def accept(self, token: float, logprob: float, entropy: float, *kept: float) -> None:
        """Take one row of `draw`'s result."""
        if not math.isfinite(logprob):
            raise TrainingError(
                "The model's probabilities are not finite, so it cannot be sampled. "
                "If training diverged, start again with a lower optim.lr."
            )
        self.last_token = int(token)
        self.drawn += 1
        if kept:
            ids = array("i", [int(number) for number in kept if number >= 0])
            self.episode.sampled.kept_ids[len(self.episode.completion_ids)] = ids
        self.episode.append(
            [self.last_token], trainable=True, logprobs=[logprob], version=self.version
        )
        self.episode.sampled.entropy += entropy
        ended = self.last_token in self._stop_ids or any(test(self.episode) for test in self._tests)
        self.done = ended or self.drawn == self.limit
        self.episode.truncated = self.done and not ended
