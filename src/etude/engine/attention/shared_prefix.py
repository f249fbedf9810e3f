"""A prefix that several micro-batches share, computed once for them all.

Later tokens read only its keys, values and last states. Those are cut from its graph, gather their
gradients from each micro-batch, and then take them back through the prefix in one backward.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from etude.engine.attention.tree import TokenSequence, shared_length

_LONGEST_RUN = 256  # micro-batches on one trunk, which bounds the search


class SharedPrefix:
    def __init__(self, tokens: tuple[int, ...]) -> None:
        self.tokens = tokens
        self.keys: dict[int, list[Tensor]] = {}  # and values, by the layer that made them
        self.states: list[Tensor] = []  # for each scan of a forward
        self._cuts: list[tuple[Tensor, Tensor]] = []

    def cut(self, made: Tensor) -> Tensor:
        leaf = made.detach().requires_grad_(made.requires_grad)
        self._cuts.append((made, leaf))
        return leaf

    def backward(self) -> None:
        reached = [(made, leaf.grad) for made, leaf in self._cuts if leaf.grad is not None]
        self.keys, self.states, self._cuts = {}, [], []
        if reached:
            torch.autograd.backward([made for made, _ in reached], [own for _, own in reached])


def plan_shared_prefixes(
    batches: Sequence[Sequence[TokenSequence]], cost: int
) -> list[tuple[range, tuple[int, ...]]]:
    """Runs of micro-batches, each with the prefix to compute apart, which may be empty.

    They save the most tokens, if one more forward costs as much as `cost` tokens.
    """
    starts = [*map(_start, batches)]
    shared = [shared_length(*pair) for pair in pairwise(starts)]
    best: list[tuple[int, int, int]] = [
        (0, 0, 0)
    ]  # up to each: the saving, last run and its prefix
    for stop in range(1, len(batches) + 1):
        lengths = accumulate(reversed(shared[max(0, stop - _LONGEST_RUN) : stop - 1]), min)
        options = [
            (best[stop - count][0] + (count - 1) * length - cost, count, length)
            for count, length in enumerate(lengths, 2)
        ]
        best.append(max([(best[-1][0], 1, 0), *options], key=lambda option: option[0]))
    runs, stop = [], len(batches)
    while stop:
        _, count, length = best[stop]
        runs.append((range(stop - count, stop), starts[stop - 1][:length]))
        stop -= count
    return runs[::-1]


def _start(lines: Sequence[TokenSequence]) -> tuple[int, ...]:
    """What they all begin with, short of any place that is wanted and of any line's end."""
    first = lines[0].tokens if lines else ()
    lengths = (min(shared_length(first, line.context), len(line) - 1) for line in lines)
    return first[: min(lengths, default=0)]
