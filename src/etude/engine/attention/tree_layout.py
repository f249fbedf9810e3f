"""Attention and recurrence over a prefix tree, with no copy of a prefix for each branch."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count, groupby

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from etude.engine.attention.cascade import CascadeAttention, PartialAttention, sliding_window_parts
from etude.engine.attention.interface import Layer, Recurrence
from etude.engine.attention.scans import ScanBatches, with_zero_row
from etude.engine.attention.shared_prefix import SharedPrefix
from etude.engine.attention.tree import Segment, Tree


@dataclass(frozen=True)
class Ahead:
    """Spans, such as Gemma's images, in which a token also sees the later ones."""

    spans: Sequence[range]
    layers: Collection[bool]  # whether those in which it does have a window


class TreeLayout:
    def __init__(
        self,
        tree: Tree,
        device: torch.device,
        use_flash: bool,
        ahead: Ahead | None = None,
        trunk: SharedPrefix | None = None,
    ) -> None:
        """`trunk` holds what the tree is given."""
        self._ahead, self._trunk, self._scans = ahead or Ahead((), ()), trunk, count()
        # Its keys go after the tree's own.
        self._given = [range(len(tree.tokens), len(tree.tokens) + tree.given)] if trunk else []
        self._tree, self._device, self._use_flash = tree, device, use_flash
        self._longest = max(map(len, tree.lines))
        self._passes: dict[tuple[int | None, bool], CascadeAttention] = {}

    @cached_property
    def _levels(self) -> list[list[Segment]]:
        ordered = sorted(self._tree.segments, key=lambda segment: len(segment.path))
        return [[*level] for _, level in groupby(ordered, lambda segment: len(segment.path))]

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        window = layer.window if layer.window and layer.window < self._longest else None
        ahead = bool(layer.window) in self._ahead.layers
        if (window, ahead) not in self._passes:
            first, further = (self._windowed(window), []) if window else self._shared()
            further += self._backwards() if ahead else []
            self._passes[window, ahead] = CascadeAttention(first, further, self._use_flash)
        if self._trunk:
            pairs = zip((key, value), self._trunk.keys[layer.number], strict=True)
            key, value = map(torch.cat, pairs)
        return self._passes[window, ahead].attend(layer, query, key, value)

    def _backwards(self) -> list[PartialAttention]:
        """Read from its end, a span's view of its later tokens is one more causal pass."""
        pairs = [(span[-2::-1], [span[:0:-1]]) for span in self._ahead.spans if len(span) > 1]
        return [PartialAttention(pairs, self._device, causal=True)] if pairs else []

    def _shared(self) -> tuple[list[PartialAttention], list[PartialAttention]]:
        """Each segment over itself; then, level by level, its descendants over it."""
        segments = self._tree.segments
        ends = {number: segment.span.stop for segment in segments for number in segment.path}
        every = range(len(self._tree.tokens))
        further = (
            [PartialAttention([(every, self._given)], self._device, causal=False)]
            if self._given
            else []
        )
        for level in self._levels[:-1]:
            below = ((range(s.span.stop, ends[s.path[-1]]), [s.span]) for s in level)
            further.append(
                PartialAttention([pair for pair in below if pair[0]], self._device, causal=False)
            )
        return [
            PartialAttention([(s.span, [s.span]) for s in segments], self._device, causal=True)
        ], further

    def _windowed(self, window: int) -> list[PartialAttention]:
        segments = self._tree.segments
        pairs = ((s.span, self._given + [segments[n].span for n in s.path]) for s in segments)
        return sliding_window_parts(
            pairs, window, len(self._tree.tokens) + self._tree.given, self._device
        )

    def scan(self, recurrence: Recurrence, *inputs: Tensor) -> Tensor:
        return self.scan_to_ends(recurrence, inputs)[0]

    def scan_to_ends(
        self, recurrence: Recurrence, inputs: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """Each segment starts from its parent's last state. Also returns those, level by level."""
        trunk, scan = self._trunk, partial(self._scan, recurrence)
        first = trunk.states[next(self._scans)] if trunk else recurrence.zeros(1, self._device)
        if torch.is_grad_enabled():
            # A scan's activations are many times its inputs, and it is a small part of the work.
            scan = partial(checkpoint, scan, use_reentrant=False, preserve_rng_state=False)
        return scan(first, *inputs)

    def _scan(
        self, recurrence: Recurrence, first: Tensor, *inputs: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        padded, outputs, ends = with_zero_row(inputs), [], [first]
        for stretches, parents in self._forks:
            output, end = stretches.scan(recurrence.step, ends[-1].index_select(0, parents), padded)
            outputs.append(output)
            ends.append(end)
        return torch.cat(outputs).index_select(0, self._unsort), ends[1:]

    @cached_property
    def _forks(self) -> list[tuple[ScanBatches, Tensor]]:
        """Each level's segments, and the place of each one's parent in the level above."""
        forks = []
        above: dict[tuple[int, ...], int] = {(): 0}
        for level in self._levels:
            parents = torch.tensor([above[s.path[:-1]] for s in level], device=self._device)
            forks.append((ScanBatches([segment.span for segment in level], self._device), parents))
            above = {segment.path: place for place, segment in enumerate(level)}
        return forks

    @cached_property
    def _unsort(self) -> Tensor:
        return torch.cat([stretches.tokens for stretches, _ in self._forks]).argsort()

    @cached_property
    def last_state_indices(self) -> Tensor:
        """For each line, the place of its last state among all the levels'."""
        places = {s.path: n for n, s in enumerate(s for level in self._levels for s in level)}
        return torch.tensor([places[path] for path in self._tree.paths], device=self._device)


@dataclass(frozen=True)
class SharedPrefixLayout:
    """Attends over a trunk's one line, and keeps what later tokens will read of it."""

    trunk: SharedPrefix
    tree: TreeLayout

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layer.number not in self.trunk.keys:
            self.trunk.keys[layer.number] = [self.trunk.cut(key), self.trunk.cut(value)]
        return self.tree.attend(layer, query, key, value)

    def scan(self, recurrence: Recurrence, *inputs: Tensor) -> Tensor:
        output, [state] = self.tree.scan_to_ends(recurrence, inputs)
        self.trunk.states.append(self.trunk.cut(state))
        return output
