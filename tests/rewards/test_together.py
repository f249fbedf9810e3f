import asyncio
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from etude.config.tables.rewards import RewardSettings
from etude.episode import Episode, Task
from etude.errors import EndpointError, InputError, ScoringError
from etude.rewards.coverage import Coverage
from etude.rewards.reward import Call
from etude.rewards.weighted import Rewards


def build(*entries):
    return closing(Rewards([RewardSettings.model_validate(entry) for entry in entries]))


def step(rewards, sources="ab"):
    groups = [[Episode(Task("Q", source=s), text=s + n) for n in "01"] for s in sources]
    call = Call()
    rewards.review(rewards.score(groups, call))
    return [episode for group in groups for episode in group], call.metrics.values()


def ones(completions):
    return [1] * len(completions)


def test_rewards_overlap_and_are_recorded_in_the_order_given():
    everyone, threads = threading.Barrier(3, timeout=20), {}

    def plain(completions, log_metric, label="plain"):
        everyone.wait()
        threads[label] = threading.current_thread()
        log_metric(label, 1)
        log_metric("shared", len(label))
        return ones(completions)

    async def awaited(completions, log_metric):
        return plain(completions, log_metric, "awaited")

    with build(awaited, plain, {"function": plain, "thread": True, "label": "own"}) as rewards:
        episodes, metrics = step(rewards)
    assert [name for name in threads if threads[name] is threading.main_thread()] == ["plain"]
    assert (episodes[0].reward, [*episodes[0].scores]) == (3, ["awaited", "plain", "plain#2"])
    assert [*metrics.items()][:4] == [("awaited", 1), ("shared", 5), ("plain", 1), ("own", 1)]


def test_a_function_keeps_its_own_alarm():
    def with_alarm(solution_str):
        usual = signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            time.sleep(20)
        except ZeroDivisionError:
            return 0.5
        finally:
            signal.signal(signal.SIGALRM, usual)

    with build(with_alarm) as rewards:
        assert step(rewards)[1]["rewards/with_alarm/mean"] == 0.5


def sleep():
    time.sleep(1000)


def spin():
    while True:
        pass


def swallow():
    try:  # noqa: SIM105
        sleep()
    except BaseException:
        pass


@pytest.mark.parametrize("hang", [sleep, spin, swallow])
@pytest.mark.parametrize("where", ["main", "own thread", "training off main"])
def test_a_hang_costs_its_batch_alone_and_is_not_retried(hang, where, caplog):
    calls = []

    def slow(completions):
        calls.append(threading.current_thread())
        if len(calls) == 1:
            hang()
        return ones(completions)

    entry = {"function": slow, "time_limit": 0.2, "thread": where == "own thread"}
    with build(entry, ones) as rewards, ThreadPoolExecutor(1) as other:
        first, second = (
            other.submit(step, rewards).result() if "off" in where else step(rewards) for _ in "12"
        )
    assert [episode.reward for episode in first[0] + second[0]] == [None] * 4 + [2] * 4
    assert (len(calls), first[1]["rewards/slow/failed"]) == (2, 4)
    assert "raise its time_limit" in caplog.text
    assert signal.getsignal(signal.SIGVTALRM) == signal.SIG_DFL
    if hang is spin and where != "main":
        calls[0].join(20)
        assert not calls[0].is_alive()


def test_a_signal_that_reaches_a_rewards_thread_ends_the_wait_for_it():
    over, finished = threading.Event(), []

    def slow(completions):
        time.sleep(0.2)  # by when the main thread waits
        signal.raise_signal(signal.SIGUSR2)
        finished.append(over.wait(10))

    usual = signal.signal(signal.SIGUSR2, signal.default_int_handler)
    try:
        with build({"function": slow, "thread": True}) as rewards, pytest.raises(KeyboardInterrupt):
            step(rewards)
        assert not finished
    finally:
        over.set()
        signal.signal(signal.SIGUSR2, usual)


def test_a_late_async_function_is_cancelled_and_three_late_batches_stop_the_run():
    cancelled = threading.Event()

    async def slow(completions):
        try:
            await asyncio.sleep(1000)
        finally:
            cancelled.set()

    with build({"function": slow, "time_limit": 0.1}) as rewards:
        step(rewards)
        assert cancelled.wait(20)
        step(rewards)
        with pytest.raises(ScoringError, match=r"slow failed on every sample: it took over 0\.1"):
            step(rewards)


def exits(solution_str):
    return sys.exit(0) if solution_str == "a1" else 1


async def exits_async(solution_str):
    return exits(solution_str)


@pytest.mark.parametrize("function", [exits, exits_async])
def test_exit_is_a_crash_and_a_crash_of_weight_zero_costs_nothing(function):
    with build(function, ones) as rewards:
        assert [episode.reward for episode in step(rewards)[0]] == [2, None, 2, 2]
    with build({"function": function, "weight": 0}, ones) as rewards:
        assert [episode.reward for episode in step(rewards)[0]] == [1, 1, 1, 1]


@pytest.mark.parametrize("thread", [False, True])
def test_a_dead_endpoint_is_passed_on(thread):
    def remote(completions):
        raise EndpointError("gone")

    with build({"function": remote, "thread": thread}) as rewards, pytest.raises(EndpointError):
        step(rewards)


def test_a_reward_sees_only_its_sources():
    seen = []

    def spy(completions):
        seen.append(completions)
        return [5] * len(completions)

    with build({"function": spy, "sources": "b"}, ones) as rewards:
        episodes, metrics = step(rewards)
        step(rewards, "a")
    assert (seen, [episode.reward for episode in episodes]) == ([["b0", "b1"]], [1, 1, 6, 6])
    assert (metrics["rewards/spy/mean"], metrics["rewards/spy/not_applicable"]) == (5, 2)


def test_a_reward_that_always_fails_on_its_source_stops_the_run():
    with build({"function": lambda completions: 1 / 0, "sources": ["b"]}, ones) as rewards:
        for sources in ("ab", "a", "ab"):
            step(rewards, sources)
        with pytest.raises(ScoringError, match="ZeroDivisionError"):
            step(rewards)


def test_coverage_follows_sources():
    def cover(*entries):
        with build(*entries) as rewards:
            coverage = Coverage(rewards)
        coverage.see(Task("Q", answer="1", source="sums", origin="line 1"))
        coverage.see(Task("Q", source="chat", origin="line 2"))
        coverage.conclude()

    math = {"name": "math", "sources": ["sums"]}
    cover(math, {"function": ones, "sources": ["chat"]})
    with pytest.raises(InputError, match="line 2: the row has the source 'chat'"):
        cover(math)
    with pytest.raises(InputError, match=r"no row has the source 'sum'\. Did you mean 'sums'"):
        cover(math | {"sources": ["sum"]}, ones)
    with pytest.raises(InputError, match="line 2: the row has no answer"):
        cover(math | {"sources": ["chat"]}, ones)


def test_a_thread_key_that_changes_nothing_is_refused():
    with pytest.raises(InputError, match=r"math\.thread would have no effect"):
        build({"name": "math", "thread": False})
