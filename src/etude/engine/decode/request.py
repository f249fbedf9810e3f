"""One episode's sampling in progress: the bookkeeping that every sampler shares."""

import math
from array import array
from collections.abc import Callable, Collection

from etude.engine.decode.draw import Sampling
from etude.episode import Episode
from etude.errors import TrainingError


class Request:
    def __init__(
        self,
        episode: Episode,
        sampling: Sampling,
        stop_ids: Collection[int],
        context: int | None,
        complete: Callable[[Episode], bool] | None = None,
    ) -> None:
        self.episode = episode
        # Tokens that the episode already has are prompt to the sampler, and cannot end it.
        self.prompt = (*episode.task.prompt_ids, *episode.completion_ids)
        room = sampling.max_new_tokens if context is None else context - len(self.prompt)
        self.limit = min(sampling.max_new_tokens, room)
        self.uniforms = sampling.uniforms(episode, max(self.limit, 0))
        self.drawn = 0
        self.last_token = self.prompt[-1]
        self.done = episode.truncated = self.limit <= 0
        self._stop_ids, self._complete = stop_ids, complete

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
            own = self.episode.kept_ids
            own += [()] * (len(self.episode.completion_ids) - len(own))
            own.append(array("i", [int(number) for number in kept if number >= 0]))
        self.episode.append([self.last_token], trainable=True, logprobs=[logprob])
        self.episode.entropy += entropy
        ended = self.last_token in self._stop_ids
        ended = ended or bool(self._complete and self._complete(self.episode))
        self.done = ended or self.drawn == self.limit
        self.episode.truncated = self.done and not ended
