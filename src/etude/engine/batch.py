"""What a loss sees: the trainable tokens of some episodes, flat, with the policy's view of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from etude.engine.head import Head
from etude.engine.model import pick
from etude.episode import Episode

PerToken = Callable[[Episode], Tensor | Sequence[float] | float | None]


@dataclass
class Notes:
    """What losses log and store. It takes effect only once their whole update has succeeded."""

    means: list[tuple[str, Tensor, int]] = field(default_factory=list)
    stored: list[tuple[PerToken, Episode, Tensor, Tensor]] = field(default_factory=list)


class Batch:
    """Every tensor here has one row per trainable token, episode after episode."""

    def __init__(
        self,
        spans: Sequence[tuple[Episode, Tensor]],
        hidden: Tensor,
        head: Head,
        temperature: float,
        notes: Notes,
        projected: Tensor | None = None,
    ) -> None:
        """`spans` pairs each episode with the numbers of its tokens that are in this batch."""
        self.episodes = [episode for episode, _ in spans]
        self.hidden = hidden
        self._spans, self._head, self._temperature, self._notes = spans, head, temperature, notes
        self._distribution = None if projected is None else head.normalize(projected, temperature)

    @cached_property
    def token_ids(self) -> Tensor:
        return self.gather(lambda episode: episode.completion_ids)

    @cached_property
    def logprobs(self) -> Tensor:
        """The policy's log-prob of each token, with gradient."""
        return self.over_vocabulary(pick, self.token_ids)

    @cached_property
    def old_logprobs(self) -> Tensor:
        """The policy's log-probs before this batch's first update."""
        known = self.gather(lambda e: torch.nan if e.old_logprobs is None else e.old_logprobs)
        return torch.where(known.isnan(), self.logprobs.detach(), known)

    def gather(self, read: PerToken) -> Tensor:
        """Line up what `read` takes from each episode: an entry per token, or one number."""
        parts = []
        for episode, tokens in self._spans:
            value = torch.as_tensor(read(episode))
            parts.append(value[tokens] if value.dim() else value.expand(len(tokens)))
        return torch.cat(parts).to(self.hidden.device)

    def over_vocabulary(self, function: Callable[..., Tensor], *per_token: Tensor) -> Tensor:
        """`function(log-probs over the whole vocabulary, *per_token)`, a few rows at a time."""
        if self._distribution is not None:
            return function(self._distribution, *per_token)

        def run(hidden: Tensor, *others: Tensor) -> Tensor:
            return function(self._head.distribution(hidden, self._temperature), *others)

        sizes = [rows.stop - rows.start for rows in self._head.chunks(len(self.hidden))]
        chunks = zip(*(x.split(sizes) for x in (self.hidden, *per_token)), strict=True)
        return torch.cat([checkpoint(run, *chunk, use_reentrant=False) for chunk in chunks])

    def sum_per_episode(self, values: Tensor) -> Tensor:
        """[tokens] → [episodes]."""
        if self._distribution is not None:
            raise RuntimeError('Summing over an episode needs unit = "episode" or "group".')
        return torch.stack([part.sum() for part in self._split(values)])

    def log(self, name: str, values: Tensor) -> None:
        """Report the mean of `values` over the whole step."""
        self._notes.means.append((name, values.detach().float().sum(), values.numel()))

    def store(self, target: PerToken, values: Tensor) -> None:
        """Write `values` into the per-token tensor that `target` takes from each episode."""
        for (episode, tokens), part in zip(self._spans, self._split(values.detach()), strict=True):
            self._notes.stored.append((target, episode, tokens, part))

    def _split(self, values: Tensor) -> Sequence[Tensor]:
        parts: Sequence[Tensor] = values.split([len(tokens) for _, tokens in self._spans])
        return parts


def slice_spans(
    spans: Sequence[tuple[Episode, Tensor]], rows: slice
) -> list[tuple[Episode, Tensor]]:
    """The spans that cover some rows of a batch."""
    covered, start = [], 0
    for episode, tokens in spans:
        if start < rows.stop and rows.start < start + len(tokens):
            covered.append((episode, tokens[max(0, rows.start - start) : rows.stop - start]))
        start += len(tokens)
    return covered
