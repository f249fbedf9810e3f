"""A batch as a flat, unpadded prefix tree: tokens that sequences share are computed once."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

# Each segment costs an attention call a layer, so sharing has to save at least this many tokens.
_WORTH_SHARING = 8


@dataclass(frozen=True)
class Line:
    """A model's input: `context`, which may be shared, then `branch`, whose outputs are wanted."""

    context: tuple[int, ...]
    branch: tuple[int, ...] = ()

    @classmethod
    def predicting(cls, prompt: Sequence[int], completion: Sequence[int]) -> "Line":
        """The next-token shift, made here alone: output i of the branch predicts completion[i]."""
        return cls(tuple(prompt[:-1]), (prompt[-1], *completion)[:-1])

    def __len__(self) -> int:
        return len(self.context) + len(self.branch)


@dataclass(frozen=True)
class Segment:
    """A run of flat positions that attends to its ancestors in full, and causally to itself."""

    start: int
    length: int
    depth: int  # the tokens before it
    path: tuple[int, ...]  # segment numbers, from the root to itself

    @property
    def span(self) -> range:
        return range(self.start, self.start + self.length)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))


class Tree:
    def __init__(self, lines: Sequence[Line]) -> None:
        self.lines = lines
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.segments: list[Segment] = []
        self.paths: list[tuple[int, ...]] = [()] * len(lines)
        pending: list[tuple[list[int], int, tuple[int, ...]]] = [([*range(len(lines))], 0, ())]
        while pending:
            pending += reversed(self._grow(*pending.pop()))

    def _grow(
        self, members: list[int], depth: int, path: tuple[int, ...]
    ) -> list[tuple[list[int], int, tuple[int, ...]]]:
        """Place what the member lines share beyond `depth`, and return their forks."""
        contexts = [self.lines[member].context for member in members]
        if len(members) == 1:
            rest = contexts[0][depth:] + self.lines[members[0]].branch
            self.paths[members[0]] = self._add(rest, depth, path)
            return []
        shared = shared_length(min(contexts), max(contexts))
        if (shared - depth) * (len(members) - 1) >= _WORTH_SHARING:
            path, depth = self._add(contexts[0][depth:shared], depth, path), shared
        forks = defaultdict(list)
        for member, context in zip(members, contexts, strict=True):
            # Token ids are never negative, so a context that has ended forks alone.
            forks[context[shared] if shared < len(context) else -1 - member].append(member)
        return [(fork, depth, path) for fork in forks.values()]

    def _add(self, tokens: tuple[int, ...], depth: int, path: tuple[int, ...]) -> tuple[int, ...]:
        if tokens:
            path = (*path, len(self.segments))
            self.segments.append(Segment(len(self.tokens), len(tokens), depth, path))
            self.tokens += tokens
            self.positions += range(depth, depth + len(tokens))
        return path

    def indices(self, path: Sequence[int]) -> list[int]:
        """The flat positions along a path."""
        return [*chain.from_iterable(self.segments[number].span for number in path)]

    def branch_indices(self) -> list[int]:
        """The flat positions of every line's branch, in the order of the lines."""
        indices: list[int] = []
        for line, path in zip(self.lines, self.paths, strict=True):
            if line.branch:
                indices += self.segments[path[-1]].span[-len(line.branch) :]
        return indices


def cut(units: Sequence[Sequence[Line]], budget: int, *, padded: bool) -> list[list[int]]:
    """Cut units, in order, into micro-batches, and return the unit numbers in each.

    A micro-batch holds its first prompt and `budget` further tokens, or else a single unit.
    Charging for that prompt would make a long one be computed again for every completion.
    """
    batches: list[list[int]] = []
    held: list[Line] = []
    size = 0
    for number, unit in enumerate(units):
        size += _added_tokens(held, unit, padded)
        if held and size <= budget:
            batches[-1].append(number)
        else:
            batches.append([number])
            held, size = [], _added_tokens([], unit, padded)
        held += unit
    return batches


def _added_tokens(held: Sequence[Line], unit: Sequence[Line], padded: bool) -> int:
    if padded:
        before = len(held) * max(map(len, held), default=0) if held else len(unit[0].context)
        return (len(held) + len(unit)) * max(map(len, [*held, *unit])) - before
    previous = [held[-1] if held else unit[0], *unit]
    return sum(
        len(line) - shared_length(line.context, before.context)
        for line, before in zip(unit, previous, strict=False)
    )
