"""Attention and recurrence over a prefix tree, with no copy of a prefix for each branch."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count, groupby

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from etude.engine.attention.cascade import (
    CascadeAttention,
    Pair,
    PartialAttention,
    sliding_window_parts,
)
from etude.engine.attention.interface import Layer, Recurrence
from etude.engine.attention.scans import ScanBatches, with_zero_row
from etude.engine.attention.shared_prefix import SharedPrefix
from etude.engine.attention.tree import Segment, Tree


@dataclass(frozen=True)
class BidirectionalSpans:
    """Spans, such as Gemma's images, in which a token also sees the later ones."""

    spans: Sequence[range]
    windowed: Collection[bool]  # has True if layers with a window do so, and False if others do


class TreeLayout:
    def __init__(
        self,
        tree: Tree,
        device: torch.device,
        use_flash: bool,
        bidirectional: BidirectionalSpans | None = None,
        prefix: SharedPrefix | None = None,
    ) -> None:
        """`prefix` holds the keys and states of the tokens that the tree leaves out."""
        self._tree, self._device, self._use_flash = tree, device, use_flash
        self._bidirectional = bidirectional or BidirectionalSpans((), ())
        self._prefix, self._scans = prefix, count()
        # The prefix's keys go after the tree's.
        self._key_count = len(tree.tokens) + tree.prefix_length
        self._prefix_keys = [range(len(tree.tokens), self._key_count)] if prefix else []
        self._longest = max(map(len, tree.sequences))
        self._cascades: dict[tuple[int | None, bool], CascadeAttention] = {}

    @cached_property
    def _levels(self) -> list[list[Segment]]:
        ordered = sorted(self._tree.segments, key=lambda segment: len(segment.path))
        return [[*level] for _, level in groupby(ordered, lambda segment: len(segment.path))]

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        window = layer.window if layer.window and layer.window < self._longest else None
        bidirectional = bool(layer.window) in self._bidirectional.windowed
        if (window, bidirectional) not in self._cascades:
            first, rest = (self._windowed(window), []) if window else self._shared()
            rest += self._reversed_spans() if bidirectional else []
            self._cascades[window, bidirectional] = CascadeAttention(first, rest, self._use_flash)
        if self._prefix:
            pairs = zip((key, value), self._prefix.keys[layer.number], strict=True)
            key, value = map(torch.cat, pairs)
        return self._cascades[window, bidirectional].attend(layer, query, key, value)

    def _part(self, pairs: Sequence[Pair], *, causal: bool) -> list[PartialAttention]:
        return [PartialAttention(pairs, self._device, causal=causal)] if pairs else []

    def _reversed_spans(self) -> list[PartialAttention]:
        """Attention to a span's later tokens is causal attention over the reversed span."""
        spans = (span for span in self._bidirectional.spans if len(span) > 1)
        return self._part([(span[-2::-1], [span[:0:-1]]) for span in spans], causal=True)

    def _shared(self) -> tuple[list[PartialAttention], list[PartialAttention]]:
        """Each segment attends to itself. Then, level by level, its descendants attend to it."""
        segments, every = self._tree.segments, range(len(self._tree.tokens))
        ends = {number: segment.span.stop for segment in segments for number in segment.path}
        rest = self._part([(every, self._prefix_keys)] if self._prefix else [], causal=False)
        for level in self._levels[:-1]:
            below = ((range(s.span.stop, ends[s.path[-1]]), [s.span]) for s in level)
            rest += self._part([pair for pair in below if pair[0]], causal=False)
        return self._part([(s.span, [s.span]) for s in segments], causal=True), rest

    def _windowed(self, window: int) -> list[PartialAttention]:
        segments = self._tree.segments
        pairs = ((s.span, self._prefix_keys + [segments[n].span for n in s.path]) for s in segments)
        return sliding_window_parts(pairs, window, self._key_count, self._device)

    def scan(self, recurrence: Recurrence, *inputs: Tensor) -> Tensor:
        return self.scan_to_ends(recurrence, inputs)[0]

    def scan_to_ends(
        self, recurrence: Recurrence, inputs: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """Each segment starts from its parent's last state. Also returns those, level by level."""
        prefix, scan = self._prefix, partial(self._scan, recurrence)
        first = prefix.states[next(self._scans)] if prefix else recurrence.zeros(1, self._device)
        if torch.is_grad_enabled():
            # A scan's activations are many times its inputs, and it is a small part of the work.
            scan = partial(checkpoint, scan, use_reentrant=False, preserve_rng_state=False)
        return scan(first, *inputs)

    def _scan(
        self, recurrence: Recurrence, first: Tensor, *inputs: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        padded, outputs, ends = with_zero_row(inputs), [], [first]
        for batches, parents in self._level_batches:
            output, end = batches.scan(recurrence.step, ends[-1].index_select(0, parents), padded)
            outputs.append(output)
            ends.append(end)
        return torch.cat(outputs).index_select(0, self._unsort), ends[1:]

    @cached_property
    def _level_batches(self) -> list[tuple[ScanBatches, Tensor]]:
        """Each level's segments, and the index of each one's parent in the level above."""
        result = []
        above: dict[tuple[int, ...], int] = {(): 0}
        for level in self._levels:
            parents = torch.tensor([above[s.path[:-1]] for s in level], device=self._device)
            result.append((ScanBatches([segment.span for segment in level], self._device), parents))
            above = {segment.path: index for index, segment in enumerate(level)}
        return result

    @cached_property
    def _unsort(self) -> Tensor:
        return torch.cat([batches.tokens for batches, _ in self._level_batches]).argsort()

    @cached_property
    def last_state_indices(self) -> Tensor:
        """For each sequence, the index of its last state among those of all the levels."""
        indices = {s.path: n for n, s in enumerate(s for level in self._levels for s in level)}
        return torch.tensor([indices[path] for path in self._tree.paths], device=self._device)


@dataclass(frozen=True)
class SharedPrefixLayout:
    """Attends over a shared prefix, and keeps what later tokens will read of it."""

    prefix: SharedPrefix
    tree: TreeLayout

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layer.number not in self.prefix.keys:
            self.prefix.keys[layer.number] = [self.prefix.detach(key), self.prefix.detach(value)]
        return self.tree.attend(layer, query, key, value)

    def scan(self, recurrence: Recurrence, *inputs: Tensor) -> Tensor:
        output, [state] = self.tree.scan_to_ends(recurrence, inputs)
        self.prefix.states.append(self.prefix.detach(state))
        return output
