"""Attention and recurrence over a prefix tree, with no copy of a prefix for each branch."""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from etude.engine.attention.interface import Layer, Recurrence
from etude.engine.attention.passes import Pass, Passes, windowed
from etude.engine.attention.scans import Stretches, with_zero
from etude.engine.attention.tree import Segment, Tree


class TreeLayout:
    def __init__(self, tree: Tree, device: torch.device, use_flash: bool) -> None:
        self._tree, self._device, self._use_flash = tree, device, use_flash
        self._longest = max(map(len, tree.lines))
        self._passes: dict[int | None, Passes] = {}

    @cached_property
    def _levels(self) -> list[list[Segment]]:
        ordered = sorted(self._tree.segments, key=lambda segment: len(segment.path))
        return [[*level] for _, level in groupby(ordered, lambda segment: len(segment.path))]

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        window = layer.window if layer.window and layer.window < self._longest else None
        if window not in self._passes:
            passes = (self._windowed(window), []) if window else self._shared()
            self._passes[window] = Passes(*passes, self._use_flash)
        return self._passes[window].attend(layer, query, key, value)

    def _shared(self) -> tuple[list[Pass], list[Pass]]:
        """Each segment over itself; then, level by level, its descendants over it."""
        segments = self._tree.segments
        ends = {number: segment.span.stop for segment in segments for number in segment.path}
        further = []
        for level in self._levels[:-1]:
            below = ((range(s.span.stop, ends[s.path[-1]]), [s.span]) for s in level)
            further.append(Pass([pair for pair in below if pair[0]], self._device, causal=False))
        return [Pass([(s.span, [s.span]) for s in segments], self._device, causal=True)], further

    def _windowed(self, window: int) -> list[Pass]:
        segments = self._tree.segments
        pairs = ((each.span, [segments[n].span for n in each.path]) for each in segments)
        return windowed(pairs, window, len(self._tree.tokens), self._device)

    def scan(self, recurrence: Recurrence, *inputs: Tensor) -> Tensor:
        def outputs(*inputs: Tensor) -> Tensor:
            return self.scan_to_ends(recurrence, inputs)[0]

        if not torch.is_grad_enabled():
            return outputs(*inputs)
        # A scan's own activations are many times its inputs, and it is a small part of the work.
        found: Tensor = checkpoint(outputs, *inputs, use_reentrant=False, preserve_rng_state=False)
        return found

    def scan_to_ends(
        self, recurrence: Recurrence, inputs: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """Each segment starts from its parent's last state. Also returns those, level by level."""
        padded, outputs, ends = with_zero(inputs), [], [recurrence.zeros(1, self._device)]
        for stretches, parents in self._forks:
            output, end = stretches.scan(recurrence.step, ends[-1].index_select(0, parents), padded)
            outputs.append(output)
            ends.append(end)
        return torch.cat(outputs).index_select(0, self._unsort), ends[1:]

    @cached_property
    def _forks(self) -> list[tuple[Stretches, Tensor]]:
        """Each level's segments, and the place of each one's parent in the level above."""
        forks = []
        above: dict[tuple[int, ...], int] = {(): 0}
        for level in self._levels:
            parents = torch.tensor([above[s.path[:-1]] for s in level], device=self._device)
            forks.append((Stretches([segment.span for segment in level], self._device), parents))
            above = {segment.path: place for place, segment in enumerate(level)}
        return forks

    @cached_property
    def _unsort(self) -> Tensor:
        return torch.cat([stretches.tokens for stretches, _ in self._forks]).argsort()

    @cached_property
    def line_ends(self) -> Tensor:
        """For each line, the place of its last state among all the levels'."""
        places = {s.path: n for n, s in enumerate(s for level in self._levels for s in level)}
        return torch.tensor([places[path] for path in self._tree.paths], device=self._device)
