"""Settings that rule each other out, and those that a resumed run may change."""

import socket

import pytest

import etude
from etude.config.reading import Config

import tiny


@pytest.mark.parametrize(
    ("text", "leaks"),
    [
        ({"stride": 4}, True),
        ({"stride": 4, "per_document": 2}, True),
        ({"stride": 5}, False),
        ({}, False),
    ],
)
def test_a_holdout_is_refused_where_windows_overlap(text, leaks):
    data = {"train": "books", "text": {"prefix_words": 3, "continuation_words": 2} | text}
    given = {"method": "sft", "model": "m", "out": "o", "data": data}
    Config.read(None, given)
    if leaks:
        with pytest.raises(etude.InputError, match=r"overlap.*data\.eval"):
            Config.read(None, given | {"data.holdout": 2})
    else:
        assert Config.read(None, given | {"data.holdout": 2}).settings.data.validates


@pytest.mark.parametrize("name", ["choice", "exact", "format", "judge"])
def test_a_success_threshold_that_a_reward_cannot_reach_is_refused(name, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unasked:
        url = f"http://127.0.0.1:{unasked.getsockname()[1]}/v1"
        reward = {"name": name, "url": url, "timeout": 1, "retries": 0} if name == "judge" else name
        table = {"success_threshold": 1.5, "verifier": name}
        with pytest.raises(etude.InputError, match="never scores above 1"):
            tiny.plan("sdpo", tmp_path, rewards=[reward], sdpo=table)


def test_a_reward_may_move_to_a_thread_when_a_run_resumes(tmp_path):
    stored = tiny.plan("grpo", tmp_path).resolved.tables()

    def differences(**entry):
        rewards = [{"function": tiny.varied} | entry]
        return [*tiny.plan("grpo", tmp_path, rewards=rewards).resolved.differences(stored)]

    assert differences(thread=True) == []
    assert len(differences(weight=2)) == 1
