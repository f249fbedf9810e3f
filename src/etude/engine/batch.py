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


@dataclass(frozen=True)
class Distribution:
    """Another model's log-probs over the vocabulary, worked out only as they are needed."""

    head: Head
    hidden: PerToken
    temperature: float


class Tokens:
    """Some tokens of some episodes: each episode, with the numbers of those that are meant."""

    def __init__(self, spans: Sequence[tuple[Episode, Tensor]], device: torch.device) -> None:
        self.spans, self._device = spans, device
        self._projections: dict[tuple[Head, PerToken], Tensor] = {}

    def __getitem__(self, rows: slice) -> "Tokens":
        covered, start = [], 0
        for episode, tokens in self.spans:
            if start < rows.stop and rows.start < start + len(tokens):
                covered.append((episode, tokens[max(0, rows.start - start) : rows.stop - start]))
            start += len(tokens)
        return Tokens(covered, self._device)

    def gather(self, read: PerToken) -> Tensor:
        parts = []
        for episode, tokens in self.spans:
            value = read(episode)
            if isinstance(value, list):  # converting it whole for each few tokens is quadratic
                parts.append(torch.tensor([value[n] for n in tokens.tolist()]))
            else:
                value = torch.as_tensor(value)
                parts.append(value[tokens] if value.dim() else value.expand(len(tokens)))
        return torch.cat(parts).to(self._device)

    def projection(self, other: Distribution) -> Tensor:
        if (key := (other.head, other.hidden)) not in self._projections:
            self._projections[key] = other.head.project(self.gather(other.hidden))
        return self._projections[key]


@dataclass(frozen=True)
class Piece:
    """Some rows of a chunk whose logits exist."""

    chunk: Tokens
    rows: slice
    projected: Tensor  # the policy's, for these rows


class Batch:
    """Every tensor here has one row per trainable token, episode after episode."""

    def __init__(
        self, tokens: Tokens | Piece, hidden: Tensor, head: Head, temperature: float, notes: Notes
    ) -> None:
        self._piece = tokens if isinstance(tokens, Piece) else None
        self._tokens = tokens.chunk[tokens.rows] if isinstance(tokens, Piece) else tokens
        self._head, self._temperature, self._notes = head, temperature, notes
        self.episodes = [episode for episode, _ in self._tokens.spans]
        self.hidden = hidden

    @cached_property
    def _own_distribution(self) -> Tensor:
        assert self._piece is not None
        return self._head.normalize(self._piece.projected, self._temperature)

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
        return self._tokens.gather(read)

    def over_vocabulary(
        self, function: Callable[..., Tensor], *others: Tensor | Distribution
    ) -> Tensor:
        """`function(the policy's log-probs over the vocabulary, *others)`, a few rows at a time."""
        if piece := self._piece:
            return function(
                self._own_distribution,
                *(
                    x.head.normalize(piece.chunk.projection(x)[piece.rows], x.temperature)
                    if isinstance(x, Distribution)
                    else x
                    for x in others
                ),
            )

        def run(hidden: Tensor, *parts: Tensor) -> Tensor:
            arguments = (
                x.head.distribution(part, x.temperature) if isinstance(x, Distribution) else part
                for x, part in zip(others, parts, strict=True)
            )
            return function(self._head.distribution(hidden, self._temperature), *arguments)

        inputs = [self.gather(x.hidden) if isinstance(x, Distribution) else x for x in others]
        sizes = [rows.stop - rows.start for rows in self._head.chunks(len(self.hidden))]
        chunks = zip(*(x.split(sizes) for x in (self.hidden, *inputs)), strict=True)
        return torch.cat([checkpoint(run, *chunk, use_reentrant=False) for chunk in chunks])

    def sum_per_episode(self, values: Tensor) -> Tensor:
        """[tokens] → [episodes]."""
        if self._piece:
            raise RuntimeError('Summing over an episode needs unit = "episode" or "group".')
        return torch.stack([part.sum() for part in self._split(values)])

    def log(self, name: str, values: Tensor) -> None:
        """Report the mean of `values` over the whole step."""
        self._notes.means.append((name, values.detach().float().sum(), values.numel()))

    def store(self, target: PerToken, values: Tensor) -> None:
        """Write `values` into the per-token tensor that `target` takes from each episode."""
        for (episode, tokens), part in zip(
            self._tokens.spans, self._split(values.detach()), strict=True
        ):
            self._notes.stored.append((target, episode, tokens, part))

    def _split(self, values: Tensor) -> Sequence[Tensor]:
        parts: Sequence[Tensor] = values.split([len(tokens) for _, tokens in self._tokens.spans])
        return parts
