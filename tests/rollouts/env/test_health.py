"""What the model and the user are told of calls that fail."""

import time

import pytest

import tiny
from acting import add, call, played


def broken() -> int:
    """Fails."""
    raise NameError("no such thing")


def slow() -> None:
    """Waits."""
    time.sleep(0.3)


@pytest.mark.parametrize(
    ("first", "warns"), [(call("broken"), True), (call("add", a=1, b=2), False)]
)
def test_tools_that_never_work_get_a_warning_with_the_error(first, warns, tmp_path, caplog):
    own = {"env.tools": [broken, add], "env.max_turns": 5}
    played(tmp_path, [first, call("broken")], **own)
    assert ("The commonest error: broken: NameError: no such thing" in caplog.text) == warns


def test_timeouts_get_a_warning(tmp_path, caplog):
    played(tmp_path, [call("slow"), "ok"], **{"env.tools": [slow], "env.timeout": 0.05})
    assert "4 of 4 calls took longer than env.timeout" in caplog.text


def test_results_come_in_the_order_of_their_calls(tmp_path):
    lines = [call("add", a=1, b=2) + "CALL {" + call("add", a=3, b=4), "ok"]
    own = {"env.tools": [add], "sample.max_new_tokens": 140}
    [episode, *_], _ = played(tmp_path, lines, **own)
    assert [m["content"][:2] for m in episode.turns[0].response] == ["3", "{'", "7"]


@pytest.mark.parametrize("limit", [11, 12])
def test_an_episode_limit_below_the_turns_is_noted(limit, tmp_path):
    plan = tiny.plan("grpo", tmp_path, env={"tools": [add], "max_tokens": limit})
    assert any("ends an episode at" in note for note in plan.notes()) == (limit == 11)
    plan.close()
