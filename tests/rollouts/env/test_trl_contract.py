"""What TRL's examples count on, besides the calls and rewards of the tests next to this."""

import random
import signal
import sqlite3
import threading
import time

import pytest

import etude
from etude.errors import ScoringError

import acting
from acting import add, call, played


def results(episode):
    return [m["content"] for m in episode.messages if m["role"] == "tool"]


def train(out, lines, **changes):
    with acting.saying(lines):
        return etude.train(**acting.settings(out, **changes)).metrics


@pytest.mark.parametrize("limit", [{}, {"env.concurrency": 1}])
def test_an_environment_without_close_is_made_once_and_reset_often(tmp_path, limit):
    made, drawn = [], []

    class Costly:
        def __init__(self):
            self._base, self._salt = sqlite3.connect(":memory:"), random.random()
            made.append(self)

        def reset(self, **_):
            self._base.execute("select 1")  # which fails on any other thread
            self.number = random.random()

    def reward(environments, **_):
        assert len({*environments}) == 4
        drawn.append([each.number for each in environments])
        return [0] * 4

    train(tmp_path, ["ok"], **{"env.factory": Costly, "rewards": [reward], "steps": 3} | limit)
    assert len(made) == 4
    assert all(a == b != c == d for a, b, c, d in drawn)


@pytest.mark.slow
def test_one_whose_call_still_runs_is_not_used_again(tmp_path):
    never, resets = threading.Event(), []

    class Stuck:
        def reset(self):
            resets.append(self)

        def hang(self) -> str:
            """Hangs."""
            never.wait()

    train(tmp_path, [call("hang"), "ok"], **{"env.factory": Stuck, "env.timeout": 1})
    never.set()
    assert len({*resets}) == len(resets) == 8


def test_reset_gets_the_rows_own_columns_and_tools_go_with_a_factory(tmp_path):
    class Listing:
        def reset(self, **row):
            return [{"type": "text", "text": f"{sorted(row)}"}]

        def look(self) -> list:
            """Looks."""
            return [{"type": "text", "text": "A "}, {"type": "text", "text": "door."}]

    overrides = {"env.factory": {"a": Listing}, "env.tools": [add]}
    overrides |= {"data.train": [{"environment": "a", "level": 2}]}
    [episode, *_], _ = played(tmp_path, [call("look"), call("add", a=1, b=2), "ok"], **overrides)
    assert episode.task.messages[-1]["content"] == "['level']"
    assert results(episode) == ["A door.", "3"]


def test_rewards_get_a_list_as_a_list_and_the_model_reads_it_as_text(tmp_path):
    seen = []

    def rows(count: int) -> list:
        """Finds rows.

        Args:
            count: How many.
        """
        return [(n, "x") for n in range(count)]

    def reward(completions, **_):
        seen.extend([m["content"] for m in each if m["role"] == "tool"] for each in completions)
        return [0] * len(completions)

    lines = [call("rows", count=1), call("rows", count=0), call("add", a=1, b=2), "ok"]
    episodes, _ = played(tmp_path, lines, **{"env.tools": [rows, add], "rewards": [reward]})
    assert seen == [[[(0, "x")], [], "3"]] * 4
    assert results(episodes[0]) == ['[[0, "x"]]', "[]", "3"]
    assert not episodes[0].interaction.listed


def alarmed(seconds: int) -> str:
    """Sleeps.

    Args:
        seconds: How long.
    """
    signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
    time.sleep(seconds)
    return "awake"


def test_a_tool_that_sets_a_signal_runs_on_the_main_thread(tmp_path):
    lines = [*(call("alarmed", seconds=n) for n in (0, 99, -1)), "ok"]
    overrides = {"env.tools": [alarmed], "env.timeout": 0.5, "sample.prompts": 1}
    episodes, row = played(tmp_path, lines, **overrides)
    assert [results(episode)[0] for episode in episodes] == ["awake"] * 2
    assert (row["env/calls"], row["env/failed_calls"], row["env/timeouts"]) == (3, 2, 1)


def test_an_environment_that_sets_a_signal_is_not_the_policys_fault(tmp_path):
    class Alarmed:
        def reset(self):
            pass

        def nap(self) -> str:
            """Naps."""
            return alarmed(0)

    with pytest.raises(ScoringError, match="Remove the signal"):
        played(tmp_path, [call("nap")], **{"env.factory": Alarmed})
