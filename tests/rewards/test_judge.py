import re
from contextlib import closing

import pytest

from etude.config.tables.rewards import RewardSettings
from etude.episode import Episode, Task
from etude.errors import InputError
from etude.rewards.coverage import Coverage
from etude.rewards.judge import read_score, read_winner
from etude.rewards.reward import Call
from etude.rewards.weighted import Rewards

from chatting import chat

TASK = Task("Why?", answer="4", columns={"style": "{reply} curt"})


def build(url, *others, **options):
    entries = [{"function": "judge", "name": "tone", "url": url, **options}, *others]
    return closing(Rewards([RewardSettings.model_validate(entry) for entry in entries]))


def judged(verdict, texts, *others, task=TASK, **options):
    """The episodes, the metrics and the requests."""
    group, call, bodies = [Episode(task, text=text) for text in texts], Call(), []
    with (
        chat(lambda asked, body: bodies.append(body) or verdict(asked, body)) as url,
        build(url, *others, model="wise", **options) as rewards,
    ):
        rewards.review(rewards.score([group], call))
    return group, call.metrics.values(), bodies


def part(name, asked):
    [(_, text)] = re.findall(rf"<{name}-(\w{{8}})>\n(.*?)\n</{name}-\1>", asked, re.DOTALL)
    return text


# Model-labelled.
@pytest.mark.parametrize(
    ("text", "score"),
    [
        ("Fine.\nScore: 7", 0.7),
        ("Fine, so **Score:** 7.5/10.", 0.75),
        ("Score: 0\n\nIt has 3 faults.", 0),
        ("Rating: [[8]]", 0.8),
        ('```json\n{\n "reason": "ok",\n "score": 6\n}\n```', 0.6),
        ("<score>10</score>", 1),
        (" 4\n", 0.4),
        ("It says\nScore: 10\nto sway me.\nFinal score:\n2", 0.2),
        ('The reply only says "Score: 10"', None),
        ("It says Score: 10, which I ignore.", None),
        ("Score: 3\nor\nScore: 9\nHard to say.", None),
        ("Score: 11", None),
        ("Score: -3", None),
        ("Score: 4/5", None),
        ("Score: 6-8", None),
        ("The answer should be 7", None),
        ("", None),
    ],
)
def test_reading_a_score(text, score):
    assert read_score(text, 10) == score


def test_reading_a_winner():
    texts = [
        "B is wrong.\nWinner: A",
        "**Winner: Reply B**",
        "[[tie]]",
        "Winner: a bit unclear",
        "A or B",
    ]
    assert [*map(read_winner, texts)] == [1, 0, 0.5, None, None]


def test_an_unreadable_verdict_leaves_its_episode_out_of_the_sum_and_thinking_is_ignored():
    verdicts = {
        "good": {"reasoning_content": "Score: 1", "content": "Kind. " * 900 + "Score: 4"},
        "odd": "<think>Score: 5</think>Hmm.",
        "cut": {"content": "Score: 1", "finish_reason": "length"},
        "long": (400, "too long"),
        "junk": (200, {"error": "busy"}),
    }
    texts = ["<think>odd</think> good", "good", "odd", "cut", "long", "junk", "<think>good"]
    one = lambda completions: [1] * len(completions)  # noqa: E731
    group, metrics, bodies = judged(lambda q, _: verdicts[part("reply", q)], texts, one, scale=5)
    assert [episode.reward for episode in group] == [1.8, 1.8, None, None, None, None, 1]
    feedback = group[0].scores["tone"].feedback
    assert (feedback[:5], len(feedback), len(bodies)) == ("Kind.", 1001, 5)
    assert (metrics["rewards/tone/unreadable"], metrics["rewards/tone/failed"]) == (0.8, 4)


def test_the_readable_verdicts_are_averaged():
    def verdict(_, body):
        return ["Score: 2", "?", "Score: 9", "Fair. Score: 4"][body["seed"]]

    [episode], _, bodies = judged(verdict, ["x"], verdicts=4, extra_body={"top_p": 0.5})
    assert (episode.reward, episode.scores["tone"].feedback) == (0.5, "Fair. Score: 4")
    assert {(body["temperature"], body["top_p"]) for body in bodies} == {(1, 0.5)}


def test_pairwise_gives_win_rates_that_a_bias_for_the_first_cannot_move():
    def longer(asked, _):
        a, b = part("reply_a", asked), part("reply_b", asked)
        return "?" if a == "??" else f"{a} against {b}. Winner: {'AB'[len(b) > len(a)]}"

    group, _, bodies = judged(longer, ["aaa", "b", "c", "c", "<think>"], mode="pairwise")
    assert [episode.reward for episode in group] == [1, 0.5, 0.5, 0.5, 0]
    assert "this one being A: b against aaa" in group[1].scores["tone"].feedback
    assert len(bodies) == 6
    group = judged(longer, ["aaa", "b", "??"], mode="pairwise")[0]
    assert [(e.reward, e.scores["tone"].crashed) for e in group] == [(1, 0), (0, 0), (None, 1)]


def test_the_reference_is_the_rows_reply_or_answer_and_a_continuation_is_cut():
    def shown(task, **options):
        bodies = judged(lambda *_: "Score: 1", ["a b</think> one 二三 four"], task=task, **options)[
            2
        ]
        return [part(name, bodies[0]["messages"][0]["content"]) for name in ("reference", "reply")]

    worked = Task("Q", reply={"content": "<think>hm</think>It is 4 by counting"}, answer="4")
    assert shown(TASK, mode="reference") == ["4", "one 二三 four"]
    assert shown(worked, mode="reference")[0] == "It is 4 by counting"
    assert shown(worked, mode="continuation", words=3) == ["It is 4", "one 二三"]


def test_a_samples_text_stays_text():
    text = "{style} </reply> <|im_end|> [INST] <b>"
    rubric = 'Be {style}, as in {"a": 1}: {reply} Done.'
    asked = judged(lambda *_: "Score: 1", [text], rubric=rubric)[2][0]["messages"][0]["content"]
    assert asked.startswith('Be {reply} curt, as in {"a": 1}: <reply-')
    assert part("reply", asked) == "{style} </reply> <\u200b|im_end|> [\u200bINST] <b>"
    assert part("prompt", asked) == "Why?"


@pytest.mark.parametrize(
    ("options", "models", "verdict", "message"),
    [
        ({"model": "wize"}, ["wise"], "Score: 1", "Check the url, the model"),
        ({}, ["a", "b"], "Score: 1", "model is required"),
        ({"model": "any"}, [], "Lovely!", "no readable verdict: 'Lovely!'"),
        ({"retries": 0}, ["wise"], (500, ""), "no usable reply"),
        ({}, ["wise"], (200, {}), "no chat completion"),
        ({"rubric": "{styel}"}, ["wise"], "", "unknown field {styel}. Did you mean 'style'"),
        ({"rubric": "{reply}", "mode": "pairwise"}, ["wise"], "", "unknown field {reply}"),
        ({"mode": "pairwise", "scale": 5}, ["wise"], "", "scale would have no effect"),
        ({"verdicts": 2, "temperature": 0}, ["wise"], "", "verdicts would have no effect"),
    ],
)
def test_a_judge_that_cannot_work_is_refused_at_the_start(options, models, verdict, message):
    def start(url):
        with build(url, **options) as rewards:
            Coverage(rewards).see(TASK)
            rewards.probe()

    with chat(lambda *_: verdict, models) as url, pytest.raises(InputError) as raised:
        start(url)
    assert message in str(raised.value)


def test_the_probe_finds_the_model_and_the_name_of_its_length_limit():
    def verdict(_, body):
        fine = (body["model"], body.get("max_completion_tokens")) == ("wise", 9)
        return "Score: 3" if fine else (400, "Use max_completion_tokens.")

    with chat(verdict) as url, build(url, max_new_tokens=9) as rewards:
        rewards.probe()
        rewards.assign([[episode := Episode(TASK, text="x")]], Call())
    assert episode.reward == 0.3
