"""A batch as a flat, unpadded prefix tree: tokens that sequences share are computed once."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, compress, count, pairwise, takewhile
from operator import ne

# Each segment costs an attention call a layer, so sharing has to save at least this many tokens.
_WORTH_SHARING = 8
# More among completions, which often begin alike: each such call would read their whole prompt.
_WORTH_SHARING_PAST_PROMPTS = 32
_FULL_ENOUGH = 0.7  # for a micro-batch to end where a group does


@dataclass(frozen=True)
class TokenSequence:
    """A model's input, and the places in it whose outputs are wanted, in order."""

    tokens: tuple[int, ...]
    wanted: Sequence[int] = ()

    @classmethod
    def predicting(
        cls, prompt: Sequence[int], completion: Sequence[int], only: Sequence[bool] | None = None
    ) -> "TokenSequence":
        """The next-token shift, made here alone: wanted output i predicts completion[i].

        With `only`, it predicts the i-th of the tokens marked there, and the line ends at the last.
        """
        places = range(len(prompt) - 1, len(prompt) - 1 + len(completion))
        wanted = places if only is None or all(only) else tuple(compress(places, only))
        return cls((*prompt, *completion)[: wanted[-1] + 1 if wanted else places.start], wanted)

    @property
    def context(self) -> tuple[int, ...]:
        """The tokens before the first wanted place: its prompt."""
        return self.tokens[: self.wanted[0]] if self.wanted else self.tokens

    def __len__(self) -> int:
        return len(self.tokens)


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
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))


_Fork = tuple[int, int, int, tuple[int, ...]]  # a range of the sorted lines, their depth and path


class Tree:
    """Segments are laid out depth-first, so a segment's descendants follow it in one range."""

    def __init__(self, lines: Sequence[TokenSequence], given: int = 0) -> None:
        """The first `given` tokens, which all lines share, are computed elsewhere and left out."""
        self.lines, self.given = lines, given
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.segments: list[Segment] = []
        self.paths: list[tuple[int, ...]] = [()] * len(lines)
        # Sorted, lines that begin alike are neighbours, and only neighbours need comparing.
        self._order = sorted(range(len(lines)), key=lambda number: lines[number].tokens)
        self._shared = [shared_length(*p) for p in pairwise(lines[n].tokens for n in self._order)]
        pending: list[_Fork] = [(0, len(lines), given, ())] if lines else []
        while pending:
            pending += reversed(self._grow(*pending.pop()))

    def _grow(self, start: int, stop: int, depth: int, path: tuple[int, ...]) -> list[_Fork]:
        """Place what some of the sorted lines share beyond `depth`, and return their forks."""
        first = self.lines[self._order[start]]
        if stop - start == 1:
            self.paths[self._order[start]] = self._add(first.tokens[depth:], depth, path)
            return []
        shared = min(self._shared[start : stop - 1])
        splits = [n for n in range(start + 1, stop) if self._shared[n - 1] == shared]
        members = (self.lines[number] for number in self._order[start:stop])
        past_prompts = all(line.wanted and line.wanted[0] < depth for line in members)
        worth = _WORTH_SHARING_PAST_PROMPTS if past_prompts else _WORTH_SHARING
        # What is not shared here goes to each fork. A line that ends here needs a segment anyway.
        if (shared - depth) * len(splits) >= worth or shared == len(first):
            path, depth = self._add(first.tokens[depth:shared], depth, path), shared
        return [(*fork, depth, path) for fork in pairwise([start, *splits, stop])]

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

    def wanted_indices(self) -> list[int]:
        """The flat positions of every line's wanted places, line by line. Some may repeat."""
        indices: list[int] = []
        for line, path in zip(self.lines, self.paths, strict=True):
            for segment in (self.segments[number] for number in path):
                start = bisect_left(line.wanted, segment.depth)
                stop = bisect_left(line.wanted, segment.depth + segment.length)
                offset = segment.start - segment.depth
                indices += [place + offset for place in line.wanted[start:stop]]
        return indices


def pack_micro_batches(
    units: Sequence[Sequence[TokenSequence]], budget: int, *, padded: bool
) -> list[list[int]]:
    """Cut units, in order, into micro-batches, and return the unit numbers in each.

    A micro-batch holds its first prompt and `budget` further tokens, or else a single unit.
    Charging for that prompt would make a long one be computed again for every completion.
    """
    batches: list[list[int]] = []
    start = 0
    while start < len(units):
        limit = budget + len(units[start][0].context)
        rest = (units[number] for number in range(start, len(units)))
        sizes = [*takewhile(limit.__ge__, (_cells if padded else _distinct_tokens)(rest))]
        # A tree repeats the runs that are too short to share, which only the whole of it shows.
        while not padded and len(sizes) > 1:
            excess = len(Tree([*chain(*units[start : start + len(sizes)])]).tokens) - limit
            if excess <= 0:
                break
            del sizes[bisect_right(sizes, sizes[-1] - excess) :]
        stop = whole = start + max(1, len(sizes))
        # A prompt that is cut off from some of its completions is computed twice.
        while start < whole < len(units) and units[whole][0].context == units[whole - 1][0].context:
            whole -= 1
        if start < whole < stop and sizes[whole - start - 1] >= _FULL_ENOUGH * limit:
            stop = whole
        batches.append([*range(start, stop)])
        start = stop
    return batches


def _cells(units: Iterator[Sequence[TokenSequence]]) -> Iterator[int]:
    """The size of a padded batch, as each unit joins it."""
    rows = width = 0
    for unit in units:
        rows, width = rows + len(unit), max(width, *map(len, unit))
        yield rows * width


def _distinct_tokens(units: Iterator[Sequence[TokenSequence]]) -> Iterator[int]:
    """The size of a tree that shares all it can, as each unit joins it."""
    held: list[tuple[int, ...]] = []  # sorted
    size = 0
    for unit in units:
        for line in unit:
            place = bisect_left(held, line.tokens)
            neighbours = held[max(0, place - 1) : place + 1]
            size += len(line) - max((shared_length(line.tokens, n) for n in neighbours), default=0)
            held.insert(place, line.tokens)
        yield size
