from hypothesis import given
from hypothesis import strategies as st

from etude.engine.attention.tree import Line, Tree, cut

# Runs of few distinct tokens, so that prompts often share long starts.
runs = st.lists(st.sampled_from([(1,) * 9, (2,) * 5, (3,)]), max_size=4).map(lambda r: sum(r, ()))
lines = st.lists(st.builds(Line, runs, runs), min_size=1, max_size=8)


@given(lines)
def test_each_path_spells_its_line_at_the_right_positions(lines):
    tree = Tree(lines)
    for line, path in zip(lines, tree.paths, strict=True):
        indices = tree.indices(path)
        assert [tree.tokens[i] for i in indices] == [*line.context, *line.branch]
        assert [tree.positions[i] for i in indices] == [*range(len(line))]
    branches = tree.branch_indices()
    assert [tree.tokens[i] for i in branches] == [t for line in lines for t in line.branch]
    assert len(set(branches)) == len(branches)


@given(lines, st.integers(1, 80))
def test_padded_micro_batches_keep_the_order_and_the_budget(lines, budget):
    batches = cut([[line] for line in lines], budget, padded=True)
    assert [n for batch in batches for n in batch] == [*range(len(lines))]
    for batch in batches:
        cells = len(batch) * max(len(lines[n]) for n in batch)
        assert len(batch) == 1 or cells - len(lines[batch[0]].context) <= budget


def test_the_shift_gives_one_output_per_completion_token():
    assert Line.predicting([1, 2, 3], [4, 5]) == Line((1, 2), (3, 4))
    assert Line.predicting([1], [4]) == Line((), (1,))


def test_a_long_prompt_does_not_use_up_the_budget():
    group = [[Line((7,) * 1000, (n,) * 10)] for n in range(8)]
    assert cut(group, 40, padded=False) == [[0, 1, 2, 3], [4, 5, 6, 7]]
