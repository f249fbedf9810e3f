"""A prefix that several micro-batches share, computed once for them all.

Later tokens read only its keys, values and last recurrent states. Those are detached from its
graph and add up their gradients from each micro-batch. One backward then runs through the prefix.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from etude.engine.attention.tree import TokenSequence, shared_length

_LONGEST_RUN = 256  # micro-batches on one prefix, which bounds the search


class SharedPrefix:
    def __init__(self, tokens: tuple[int, ...]) -> None:
        self.tokens = tokens
        self.keys: dict[int, list[Tensor]] = {}  # and values, by the layer that made them
        self.states: list[Tensor] = []  # for each scan of a forward
        self._detached: list[tuple[Tensor, Tensor]] = []

    def detach(self, tensor: Tensor) -> Tensor:
        leaf = tensor.detach().requires_grad_(tensor.requires_grad)
        self._detached.append((tensor, leaf))
        return leaf

    def backward(self) -> None:
        reached = [(tensor, leaf.grad) for tensor, leaf in self._detached if leaf.grad is not None]
        self.keys, self.states, self._detached = {}, [], []
        if reached:
            tensors, gradients = zip(*reached, strict=True)
            torch.autograd.backward(tensors, gradients)


def plan_shared_prefixes(
    batches: Sequence[Sequence[TokenSequence]], cost: int
) -> list[tuple[range, tuple[int, ...]]]:
    """Group neighbouring micro-batches, and give each group's prefix, which may be empty.

    The grouping saves the most tokens, if one more forward costs as much as `cost` tokens.
    """
    starts = [*map(_common_prefix, batches)]
    shared = [shared_length(*pair) for pair in pairwise(starts)]
    # For the first n micro-batches: the best saving, its last group's size and prefix length.
    best = [(0, 0, 0)]
    for stop in range(1, len(batches) + 1):
        lengths = accumulate(reversed(shared[max(0, stop - _LONGEST_RUN) : stop - 1]), min)
        options = [
            (best[stop - count][0] + (count - 1) * length - cost, count, length)
            for count, length in enumerate(lengths, 2)
        ]
        best.append(max([(best[-1][0], 1, 0), *options], key=lambda option: option[0]))
    groups, stop = [], len(batches)
    while stop:
        _, count, length = best[stop]
        groups.append((range(stop - count, stop), starts[stop - 1][:length]))
        stop -= count
    return groups[::-1]


def _common_prefix(sequences: Sequence[TokenSequence]) -> tuple[int, ...]:
    """What they all begin with, stopping before any output position and any last token."""
    first = sequences[0].tokens if sequences else ()
    lengths = (min(shared_length(first, s.prompt), len(s) - 1) for s in sequences)
    return first[: min(lengths, default=0)]
