"""A fixed opening, stopping after the thinking, and the thinking metrics."""

import pytest

from etude.data.chat.template import Template
from etude.episode import Episode, Task, flatten

import tiny

CLOSE = tiny.SPECIAL.index("</think>")


def test_the_opening_is_read_and_shown_but_not_trained(tmp_path):
    run = tiny.loop("grpo", tmp_path, **{"sample.opening": "So:"}).run
    for episode in flatten(run.sample(run.stream.take(1))):
        assert tiny.tokenizer().decode(episode.task.prompt_ids).endswith("assistant\nSo:")
        assert episode.text.startswith("So:")
        assert len(episode.completion_ids) == len(episode.sampler_logprobs) <= 12


def test_a_tag_that_the_template_opens_is_not_opened_again():
    words = tiny.tokenizer(tiny.CHAT.replace("assistant\n", "assistant\n<think>\n"))
    task = Template("tiny", words, opening="<think>\nWell").encode(Task("a"), with_reply=False)
    assert task.opening == "<think>\nWell"
    assert words.decode(task.prompt_ids).endswith("assistant\n<think>\nWell")


@pytest.mark.parametrize("after", [0, 3])
def test_a_sample_stops_so_many_tokens_after_its_thinking(tmp_path, after):
    def sample(**changes):
        changes |= {"sample.max_new_tokens": 60, "sample.opening": "<think>"}
        run = tiny.loop("grpo", tmp_path / str(len(changes)), **changes).run
        return flatten(run.sample(run.stream.take(4), 12))

    cut = 0
    for whole, stopped in zip(sample(), sample(**{"sample.after_thinking": after}), strict=True):
        ids = whole.completion_ids
        end = ids.index(CLOSE) + 1 + after if CLOSE in ids else len(ids)
        assert stopped.completion_ids == ids[:end]
        if end < len(ids):
            cut += 1
            assert not stopped.truncated
    assert cut


def test_a_tag_of_several_tokens_ends_the_thinking_and_is_measured(tmp_path):
    run = tiny.loop("grpo", tmp_path).run

    def episode(text, opening="<think>"):
        made = Episode(Task("a", opening=opening), text=opening + text)
        ids = [run.template.tokenizer.encode(c, add_special_tokens=False)[0] for c in text]
        made.append(ids, trainable=True)
        return made

    texts = ["ab</think", "ab</think>", "ab</think>c", "ab</think>cd"]
    assert [run.template.past_thinking(2, episode(t)) for t in texts] == [False] * 3 + [True]
    run.describe([[episode("plain", opening="")]], sampled=True)
    assert run.metrics.values()["thinking/closed_ratio"] == 0
    run.describe([[episode("ab</think>cd"), episode("never")]], sampled=True)
    assert run.metrics.values()["thinking/mean_length"] == (0 + 10 + 5) / 3
    assert run.metrics.values()["thinking/closed_ratio"] == 1 / 2
