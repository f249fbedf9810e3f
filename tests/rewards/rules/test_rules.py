"""The cases are model-labelled."""

import pytest

from etude.config.tables.rewards import RewardSettings
from etude.data.read.layouts import RowLayout
from etude.episode import Episode, Task
from etude.errors import InputError
from etude.rewards.coverage import Coverage
from etude.rewards.reward import Call
from etude.rewards.weighted import Rewards


def rate(name, text, answer=None, tokens=0, columns=None, **options):
    episode = Episode(Task("Q", answer=answer, columns=columns or {}), text=text)
    episode.append([0] * tokens, trainable=True)
    Rewards([RewardSettings(name=name, **options)]).assign([[episode]], Call())
    return episode.scores[name]


CHOSEN = [
    "<reasoning>A is wrong.</reasoning>\n<answer>\nB\n</answer>",
    "Use <answer>letter</answer>, so <answer>(b)</answer>",
    r"So \boxed{\text{B}}.",
    "**Answer:** (B)",
    "Answer: A\nNo, wait. The answer is B.",
    "The correct answer is option B) Vitamin C",
    "Answer: B because A and C are wrong",
    "Answer: B, I think",
    "The answer is B. The answer is not in doubt.",
    "<think>A or C</think>b",
    "B. Paris",
    "A first look rules out C.\n\n**B**",
    "A is wrong, so I pick B.",
    "C is incorrect. The right one is B.",
    "The correct option is B.",
    "B is right, and C is not.",
]
NOT_CHOSEN = [
    "B is wrong, so I pick A.",
    "B is incorrect. The right one is C.",
    "B is not the answer.",
    "B is too small. It must be C.",
    "I pick B or C.",
    "<answer>B</answer><answer>A</answer>",
    "<answer>A</answer><answer>B</answer>",
    "<answer>B or C</answer>",
    "<answer>B, C</answer>",
    "<answer>B\nC</answer>",
    "<answer>BC</answer>",
    r"\boxed{B} \boxed{C}",
    "Answer: (B) and (C)",
    "Answer: B/C",
    "Answer: B (or maybe C)",
    "Answer: B) Paris C) Rome",
    "B. Paris\nC. Rome",
    "A\nB",
    "<think>Answer: B",
    "Answer: B</think>",
    "Because of that",
    "Answer: C",
    "",
]


@pytest.mark.parametrize("text", CHOSEN + NOT_CHOSEN)
def test_choice(text):
    score = rate("choice", text, "(b)")
    assert (score.value, bool(score.feedback)) == (text in CHOSEN, text not in CHOSEN)
    if not score.value:  # the feedback is the same whatever the right answer is
        assert score == rate("choice", text, "H")


@pytest.mark.parametrize(
    "columns",
    [
        {"choices": ["Rome", "Paris"]},
        {"choices": {"text": ["Rome", "Paris"], "label": ["A", "B"]}},
        {"options": '["A)Rome", "B)Paris"]'},
        {"options": {"A": "Rome", "B": "Paris"}},
    ],
)
def test_options_that_the_model_would_not_see_are_refused(columns):
    rewards = Rewards([RewardSettings(name="choice"), RewardSettings(name="exact")])
    see = Coverage(rewards).see
    row = {"question": "Capital of France?", "answer": "B"} | columns
    with pytest.raises(InputError, match=r"row 1: the options in .* are not in the prompt"):
        see(*RowLayout().read("row 1", row).tasks)
    see(
        *RowLayout()
        .read("shown", row | {"question": "Capital?\n1st, A: Rome\n2nd, B: Paris"})
        .tasks
    )
    see(*RowLayout().read("not for choice", row | {"answer": "Paris"}).tasks)
    see(RowLayout().graded("saved", row | {"completion": "B"})[0])


def test_an_article_is_no_choice_and_an_answer_must_be_a_letter():
    assert rate("choice", "A good question.", "A").value == 0
    assert rate("choice", "The answer is a mystery.", "A").value == 0
    assert "needs one letter" in rate("choice", "B", "1").feedback


@pytest.mark.parametrize(
    ("text", "answer", "options", "value"),
    [
        ("<think>Rome</think> new\n york.", "New York", {}, 1),
        ("So the answer is **Paris**.", "Paris", {}, 1),
        ("**Answer: Paris**", "Paris", {}, 1),
        (r"\boxed{\text{Paris}}", "Paris", {}, 1),
        ("cafe\u0301", "Café", {}, 1),
        ("Paris or Rome", "Paris", {}, 0),
        ("<answer>Paris</answer><answer>Rome</answer>", "Paris", {}, 0),
        ("<think>Paris", "Paris", {}, 0),
        ("paris", "Paris", {"ignore_case": False}, 0),
        ("Answer: Paris", "Paris", {"extract": False}, 0),
        ("the U.S.A!", "USA", {"ignore_punctuation": True}, 0),
        ("the U.S.A!", "USA", {"ignore_punctuation": True, "ignore_articles": True}, 1),
        ("-1.5", "15", {"ignore_punctuation": True}, 0),
        ("C++", "C", {"ignore_punctuation": True}, 0),
        ("", "?", {"ignore_punctuation": True}, 0),
        ("NYC", "New York", {"aliases": "also", "columns": {"also": '["NY", "nyc"]'}}, 1),
    ],
)
def test_exact(text, answer, options, value):
    score = rate("exact", text, answer, **options)
    assert (score.value, bool(score.feedback)) == (value, not value)
    assert answer not in score.feedback


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("\n<think>\nHm.\n</think>\n\n4", ""),
        ("Hm.</think>4", "does not start"),
        ("4<think>Hm.</think>4", "does not start"),
        ("<think><think>Hm.</think>4", "more than once"),
        ("<think>Hm.</think>4</think>4", "more than once"),
        ("<think>Hm. 4", "never closes"),
        ("<think>Hm.</think>\n", "no answer"),
    ],
)
def test_format(text, fault):
    score = rate("format", text)
    assert score.value == (not fault)
    assert fault in score.feedback


def test_length():
    def values(**options):
        return [rate("length", "x", tokens=n, **options).value for n in (2, 4, 5, 9)]

    assert values(limit=4) == [1, 1, 0.75, 0]
    assert values(limit=4, margin=0) == [1, 1, 0, 0]
    assert values(target=4, margin=10) == [0.8, 1, 0.9, 0.5]
    text = "<think>one two 三四</think> five "
    found = rate("length", text, limit=3, margin=2, unit="words", part="thinking")
    assert (found.value, found.feedback) == (0.5, "The thinking has 4 words. Use at most 3.")
    assert rate("length", text, target=4, unit="characters", part="answer").value == 1
    assert rate("length", text, limit=3).crashed
