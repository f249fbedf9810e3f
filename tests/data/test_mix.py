"""Several data sets in one run."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import etude
from etude.data.stream import TaskStream, turn

import tiny

OTHER = [{"query": f"word {n}", "answer": "x"} for n in range(3)]


def mix(**weights):
    sets = {"sums": {"path": tiny.ROWS}, "words": {"path": OTHER, "columns": {"prompt": "query"}}}
    return {"data.train": {n: table | {"weight": weights.get(n)} for n, table in sets.items()}}


@given(st.lists(st.integers(1, 50), min_size=1, max_size=5))
def test_turns_keep_to_the_shares_and_skip_no_row(weights):
    counts = Counter()
    for position in range(150):
        who, turns = turn(weights, position)
        assert turns == counts[who]
        counts[who] += 1
        for n, weight in enumerate(weights):
            assert abs(counts[n] - (position + 1) * weight / sum(weights)) < 1.5


def test_each_set_has_its_share_its_layout_and_its_own_epochs(tmp_path):
    train = tiny.plan("grpo", tmp_path, **mix(sums=1, words=3)).train
    tasks = TaskStream(train, seed=0).take(48)
    assert Counter(task.source for task in tasks[:8]) == {"sums": 2, "words": 6}
    assert Counter(task.prompt for task in tasks) == {
        **{row["prompt"]: 1 for row in tiny.ROWS},
        **{row["query"]: 12 for row in OTHER},
    }
    resumed = TaskStream(train, seed=0)
    resumed.position = 29
    assert resumed.take(19) == tasks[29:]


def test_without_weights_every_row_comes_once(tmp_path):
    tasks = TaskStream(tiny.plan("grpo", tmp_path, **mix()).train, seed=0).take(15)
    assert len({task.prompt for task in tasks}) == 15


def test_a_mix_trains_reports_each_source_and_resumes_only_as_itself(tmp_path):
    def train(steps, **weights):
        return etude.train(**tiny.settings("grpo", tmp_path, steps=steps, **mix(**weights)))

    assert {"sources/sums/reward", "sources/words/reward"} < train(1, sums=1, words=1).metrics[
        0
    ].keys()
    assert len(train(2, sums=1, words=1).metrics) == 2
    with pytest.raises(etude.InputError, match="different run"):
        train(3, sums=2, words=1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (mix(sums=1), "data.train.words needs a weight"),
        ({"data.train": {"a": {"path": "x", "wieght": 1}}}, "Did you mean 'data.train.a.weight'"),
        ({"data.train": {"path": "x.jsonl"}}, "data.train.NAME.path"),
        ({"data.train": {"a": tiny.ROWS, "b": []}}, "data.train.b has no rows"),
        ({**mix(), "data.split": "train"}, "data.split would have no effect"),
    ],
)
def test_a_bad_mix_is_refused(tmp_path, changes, message):
    with pytest.raises(etude.InputError, match=message):
        tiny.plan("grpo", tmp_path, **changes)


def test_plain_text_is_cut_only_when_asked(tmp_path):
    (tmp_path / "book").mkdir()
    (file := tmp_path / "book" / "One.TXT").write_text("a b c d e f g")
    with pytest.raises(etude.InputError, match=r"set data\.text=true"):
        tiny.plan("grpo", tmp_path / "run", data={"train": file})
    text = {"prefix_words": 2, "continuation_words": 1}
    train = tiny.plan("grpo", tmp_path / "run", data={"train": file.parent, "text": text}).train
    tasks = [train.task(n, n) for n in range(len(train))]
    assert [(t.prompt, t.reply["content"]) for t in tasks] == [("a b", " c"), ("d e", " f")]
    real = {"train": "python-reference", "text": text | {"per_document": 1}}
    assert len(tiny.plan("grpo", tmp_path / "run", data=real).train) > 50
