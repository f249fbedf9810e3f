"""Length limits, the hold-out split, what is reported about the data, and the stream."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from etude.data.read.generated import addition
from etude.data.stream import TaskStream
from etude.errors import InputError

import tiny

FRAME = len("user\n\nassistant\n") + 4  # the template's tokens around a prompt
MIXED = [
    {"prompt": "a", "completion": "short"},
    {"prompt": "b", "completion": "long" * 20},
    {"prompt": "c" * 80, "completion": "short"},
]


def everything(tasks):
    return [tasks.task(n, n) for n in range(len(tasks))]


def test_long_rows_are_dropped_or_their_replies_cut_with_no_end_token(tmp_path):
    data = {"train": MIXED, "max_length": FRAME + 7}
    dropping = tiny.plan("sft", tmp_path, data=data)
    assert [task.prompt for task in everything(dropping.train)] == ["a"]
    assert "2 rows of data.train are over data.max_length: dropped." in dropping.notes

    cutting = tiny.plan("sft", tmp_path, data=data | {"overlong": "truncate"})
    replies = [tiny.tokenizer().decode(task.reply_ids) for task in everything(cutting.train)]
    assert replies == ["short<end>", "longlo"]
    assert [note.split()[::7] for note in cutting.notes[1:]] == [
        ["1", "dropped."],
        ["1", "truncated."],
    ]


@pytest.mark.parametrize("who", ["model", "teacher.model"])
def test_a_prompt_beyond_either_context_is_refused_until_a_limit_drops_it(who, tmp_path):
    changes = {who: tiny.model(max_position_embeddings=100), "data.train": MIXED}
    with pytest.raises(InputError, match=r"row 3: a prompt of 100 tokens.*data\.max_length=88"):
        tiny.plan("opd", tmp_path, **changes)
    kept = everything(tiny.plan("opd", tmp_path, **changes, **{"data.max_length": 88}).train)
    assert [task.prompt for task in kept] == ["a", "b"]


def test_the_hold_out_is_by_prompt_whatever_the_seed_order_or_system_prompt(tmp_path):
    rows = [{"prompt": f"p{n % 10}", "completion": f"r{n}"} for n in range(30)]
    held = []
    for seed, order, amount in ((0, rows, 3), (1, rows[::-1], 0.3)):
        plan = tiny.plan(
            "sft",
            tmp_path,
            seed=seed,
            data={"train": order, "holdout": amount, "system": f"S{seed}"},
        )
        held.append({task.prompt for task in everything(plan.validation)})
        assert (len(plan.train), len(plan.validation)) == (21, 9)
        assert not held[-1] & {task.prompt for task in everything(plan.train)}
    assert held[0] == held[1]


def test_duplicates_and_leaked_validation_rows_are_reported(tmp_path):
    data = {"train": tiny.ROWS[:6] + tiny.ROWS[:2], "eval": tiny.ROWS[3:]}
    assert tiny.plan("grpo", tmp_path, data=data).notes == [
        "8 rows to train on, 9 to validate on.",
        "2 training rows repeat another one.",
        "3 validation prompts are also in the training data.",
    ]


@pytest.fixture(scope="module")
def twelve(tmp_path_factory):
    return tiny.plan("grpo", tmp_path_factory.mktemp("run")).train


@given(seed=st.integers(0, 99), stop=st.integers(0, 36))
def test_the_stream_shuffles_each_epoch_and_resumes_anywhere(twelve, seed, stop):
    whole = TaskStream(twelve, seed).take(36)
    epochs = [tuple(task.prompt for task in whole[n : n + 12]) for n in (0, 12, 24)]
    assert len(set(epochs)) == 3
    assert all(sorted(epoch) == sorted(row["prompt"] for row in tiny.ROWS) for epoch in epochs)
    assert [task.position for task in whole] == [*range(36)]
    resumed = TaskStream(twelve, seed)
    resumed.position = stop
    assert resumed.take(36 - stop) == whole[stop:]


def test_the_generated_sums_are_right_and_never_mirrored():
    pairs = set()
    for row in addition():
        a, b = map(int, row["prompt"].removeprefix("What is ").removesuffix("?").split(" + "))
        assert int(row["answer"]) == a + b
        pairs.add((a, b))
    assert len({frozenset(pair) for pair in pairs}) == len(pairs) == 90 * 91 // 2
