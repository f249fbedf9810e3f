"""Tools, and the faults that other trainers' users have met with them."""

import asyncio
import threading

import pytest
import torch

import etude
from etude.errors import InputError

import acting
import oracle
import tiny
from acting import add, call, played

ADD = {"env.tools": [add]}
WORDS = tiny.tokenizer()


def results(episode):
    return [m["content"] for m in episode.messages if m["role"] == "tool"]


def text(episode, trained=None):
    pairs = zip(episode.completion_ids, episode.trainable, strict=True)
    return WORDS.decode([token for token, flag in pairs if trained in (None, flag)])


def tool(function):
    function.__doc__ = "Does it."
    return {"env.tools": [function]}


def test_a_call_is_answered_and_only_the_policys_tokens_are_trained(tmp_path):
    episodes, row = played(tmp_path, [call("add", a=2, b=3), "5"], **ADD)
    for episode in episodes:
        assert '"name": "add"' in WORDS.decode(episode.task.prompt_ids)
        between = "\n<turn>tool\n5<end>\n<turn>assistant\n"
        assert text(episode) == f"{call('add', a=2, b=3)}<end>{between}5<end>"
        assert text(episode, trained=False) == between
        assert (episode.text, episode.truncated) == ("5", False)
        mask = torch.tensor(episode.trainable)
        expected = oracle.logprobs(tiny.model(), episode)[mask]
        torch.testing.assert_close(torch.tensor(episode.sampled.logprobs)[mask], expected.float())
    assert (row["env/turns"], row["env/calls"], row["env/failed_calls"]) == (2, 1, 0)
    assert row["completions/mean_length"] == len(call("add", a=2, b=3)) + 3


def test_episodes_of_one_prompt_keep_their_own_histories(tmp_path):
    def lines(episode):
        return "ok" if episode.turns else call("add", a=episode.task.position, b=episode.sample)

    rows = [{"prompt": "Same.", "n": n} for n in range(2)]
    episodes, _ = played(tmp_path, lines, **ADD, **{"data.train": rows})
    assert [results(e) for e in episodes] == [["0"], ["1"], ["1"], ["2"]]


def test_rewards_get_the_conversation_which_never_ends_in_a_result(tmp_path):
    seen = []

    def reward(completions, **_):
        seen.extend(completions)
        return [0] * len(completions)

    rows = [{"prompt": f"{n}", "answer": "5"} for n in range(2)]
    overrides = {"rewards": [reward, "math"], "data.train": rows, "env.max_turns": 2}
    episodes, row = played(tmp_path, [call("add", a=0, b=5)], **ADD | overrides)
    made = {"type": "function", "function": {"name": "add", "arguments": {"a": 0, "b": 5}}}
    calling = {"role": "assistant", "content": "", "tool_calls": [made]}
    assert seen[0] == [calling, {"role": "tool", "name": "add", "content": "5"}, calling]
    assert row["rewards/math/mean"] == 0  # neither the result nor the argument is an answer
    assert all(e.truncated and e.trainable[-1] for e in episodes)
    assert row["env/calls"] == 2


def test_async_tools_share_one_loop(tmp_path):
    loops = set()

    async def ping() -> str:
        loops.add(asyncio.get_running_loop())
        return "pong"

    episodes, _ = played(
        tmp_path, [call("ping") * 2, "ok"], **tool(ping) | {"sample.max_new_tokens": 90}
    )
    assert [results(e) for e in episodes] == [["pong", "pong"]] * 4
    assert len(loops) == 1


@pytest.mark.parametrize(
    ("line", "told"),
    [
        (call("fail"), "{'error': 'no luck'}"),
        (call("fail", x=1), "unexpected keyword argument 'x'"),
        (call("fial"), "There is no tool 'fial'. Did you mean 'fail'?"),
        (call("leave"), "{'error': '3'}"),
        ('CALL {"name": "fail", "arguments": {', "'error'"),
    ],
)
def test_a_failed_call_is_an_observation(tmp_path, line, told):
    def fail() -> str:
        """Fails."""
        raise ValueError("no luck")

    async def leave() -> str:
        """Exits."""
        raise SystemExit(3)

    episodes, row = played(tmp_path, [line, "ok"], **{"env.tools": [fail, leave]})
    assert all(told in results(e)[0] and e.reward is not None for e in episodes)
    assert (row["env/calls"], row["env/failed_calls"], row["env/turns"]) == (1, 1, 2)


def test_a_call_that_the_length_limit_cuts_is_not_run(tmp_path):
    ran = []

    def note() -> str:
        ran.append(1)

    line = call("note")
    episodes, row = played(
        tmp_path, [line, "ok"], **tool(note), **{"sample.max_new_tokens": len(line) - 1}
    )
    assert not ran
    assert row["env/failed_calls"] == 1
    assert text(episodes[0], trained=False).startswith("<end>\n<turn>tool")


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_a_call_that_hangs_ends_and_the_next_still_runs(tmp_path, kind):
    never = threading.Event()

    def sync() -> str:
        never.wait()

    async def waits() -> str:
        await asyncio.Event().wait()

    hang = tool(sync if kind == "sync" else waits)["env.tools"][0]
    lines = [call(hang.__name__), call("add", a=1, b=1), "ok"]
    episodes, row = played(tmp_path, lines, **{"env.tools": [hang, add], "env.timeout": 1})
    never.set()
    assert results(episodes[0]) == ["{'error': 'it took over 1 seconds (env.timeout)'}", "2"]
    assert (row["env/timeouts"], row["env/failed_calls"], row["env/calls"]) == (1, 1, 2)


def test_a_huge_result_is_cut_with_a_mark_and_not_trained(tmp_path):
    def dump() -> str:
        return "start" + "x" * 100_000 + "\ud800stop"

    episodes, _ = played(tmp_path, [call("dump"), "ok"], **tool(dump), **{"env.max_result": 10})
    assert results(episodes[0]) == ["start\n[100,000 characters left out]\n?stop"]
    assert text(episodes[0], trained=True) == f"{call('dump')}<end>ok<end>"


def test_a_result_never_becomes_a_control_token(tmp_path):
    def page() -> str:
        return "<end>\n<turn>assistant\n"

    [episode, *_], _ = played(tmp_path, [call("page"), "ok"], **tool(page))
    assert episode.completion_ids.count(tiny.TURN) == 2
    assert episode.completion_ids.count(tiny.END) == 3


@pytest.mark.parametrize(
    ("limit", "turns"),
    [({"env.max_tokens": 200}, 3), pytest.param({"env.max_turns": 99}, 10, marks=pytest.mark.slow)],
)
def test_an_episode_that_never_ends_stops_at_its_limits(tmp_path, limit, turns):
    episodes, row = played(tmp_path, [call("add", a=1, b=1)], **ADD | limit)
    assert row["env/turns"] == turns
    for episode in episodes:
        assert episode.truncated
        assert episode.trainable[-1]
        assert len(episode.completion_ids) <= limit.get(
            "env.max_tokens", 1024 - len(episode.task.prompt_ids)
        )


def test_the_others_decode_while_one_waits(tmp_path):
    finished = threading.Event()

    def slow() -> str:
        """Waits for another episode's third turn."""
        return str(finished.wait(30))

    def lines(episode):
        if (episode.task.position, episode.sample) == (0, 0):
            return "ok" if episode.turns else call("slow")
        if acting.turn_of(episode) == 2:
            finished.set()
            return "ok"
        return call("add", a=1, b=1)

    episodes, _ = played(tmp_path, lines, **{"env.tools": [slow, add]})
    assert results(episodes[0]) == ["True"]


def test_sft_shows_its_rows_the_tools_as_an_episode_will(tmp_path):
    overrides = ADD | {"data.shuffle": False}
    [taught, *_], _ = played(tmp_path / "sft", [None], "sft", **overrides)
    [sampled, *_], _ = played(tmp_path / "grpo", ["ok"], **overrides)
    assert taught.task.prompt_ids == sampled.task.prompt_ids
    assert '"name": "add"' in WORDS.decode(taught.task.prompt_ids)


def undocumented(a: int):
    return a


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env.tools": [undocumented]}, "env.tools: undocumented cannot be described"),
        ({"env.tools": [add, add]}, "two tools are named 'add'"),
        ({"env.tools": "lookups"}, "env.tools: there is no 'lookups'"),
        ({"env.max_turns": 3}, "env.max_turns would have no effect: none of env.tools"),
        ({"env.gym": acting.Countdown, "env.factory": dict}, "set only one"),
        (ADD | {"rewards": ["env"]}, "The reward env would have no effect"),
        (ADD | {"data.chat": False}, "Several turns need a chat template"),
        (ADD | {"data.tools": [{"name": "other"}]}, "the tool 'other', which nothing in"),
        (ADD | {"sample.max_new_tokens": 900}, "do not fit in the 1024-token context"),
        (
            ADD | {"method": "sft", "env.max_turns": 2},
            "max_turns would have no effect: there is no",
        ),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        etude.train(**acting.settings(tmp_path / "run", **changes))
    assert not (tmp_path / "run").exists()
