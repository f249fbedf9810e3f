"""Go through micro-batches in order, computing once any prefix that neighbouring ones share."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from etude.engine.attention.recompute import recomputed_activations
from etude.engine.attention.shared_prefix import SharedPrefix, plan_shared_prefixes
from etude.engine.attention.tree import DUMMY_SEQUENCE, TokenSequence, Tree
from etude.engine.attention.tree_layout import SharedPrefixLayout
from etude.engine.parallel.sharding import is_sharded

if TYPE_CHECKING:
    from etude.engine.model.forward import Model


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
