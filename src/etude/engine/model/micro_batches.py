"""Go through micro-batches in order, computing once any prefix that neighbouring ones share."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, NamedTuple

from etude.engine.attention.recompute import recomputed_activations
from etude.engine.attention.tree import DUMMY_SEQUENCE, TokenSequence, Tree, shared_length
from etude.engine.attention.tree_layout import SharedPrefix, SharedPrefixLayout
from etude.engine.parallel.sharding import is_sharded

if TYPE_CHECKING:
    from etude.engine.model.forward import Model

_LONGEST_RUN = 256  # micro-batches on one prefix, which bounds the search


class MicroBatch(NamedTuple):
    units: Sequence[int]  # their numbers; none, if this rank only keeps in step with the others
    sequences: Sequence[TokenSequence]
    prefix: SharedPrefix | None


def micro_batches(
    model: "Model", units: Sequence[Sequence[TokenSequence]], batches: Sequence[Sequence[int]]
) -> Iterator[MicroBatch]:
    """`batches` holds the unit numbers of each. Finish one's backward before taking the next."""
    sequences = [[s for number in numbers for s in units[number]] for numbers in batches]
    plan: list[tuple[range, tuple[int, ...]]] = [(range(len(batches)), ())]
    # A checkpointed layer would not find its state in the prefix when it runs again, and under
    # LongRoPE the prefix alone might get the short scale.
    if not (
        model.path.padded or is_sharded(model.root) or model.checkpointing or model.rope_switch
    ):
        plan = plan_shared_prefixes(sequences, model.token_budget // 8)
    for numbers, tokens in plan:
        if prefix := SharedPrefix(tokens) if tokens else None:
            tree, layout = Tree([TokenSequence(tokens)]), partial(SharedPrefixLayout, prefix)
            with recomputed_activations():
                model.run(partial(model.forward_tree, tree, layout))
        for number in numbers:
            yield MicroBatch(batches[number], sequences[number] or [DUMMY_SEQUENCE], prefix)
        if prefix:
            prefix.backward()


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
