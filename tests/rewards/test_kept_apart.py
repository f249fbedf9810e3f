"""Whatever a user's reward changes or logs, the run and the other rewards are as without it."""

import copy
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

from etude.config.tables.rewards import RewardSettings
from etude.episode import Episode, Task
from etude.errors import InputError
from etude.metrics import Metrics
from etude.rewards.reward import Call
from etude.rewards.weighted import Rewards
from etude.runs.samples import described

import tiny


def score(*entries, task=None):
    task = task or Task("Q", answer="right")
    group, call = [Episode(task, text=text, completion_ids=[1]) for text in "ab"], Call()
    with closing(Rewards([RewardSettings.model_validate(e) for e in entries])) as rewards:
        rewards.review(rewards.score([group], call))
    return group, call.metrics


def run_as(kind, function):
    async def awaited(solution_str):
        return function(solution_str)

    return awaited if kind == "async" else {"function": function, "thread": kind == "thread"}


def state():
    modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.get_num_threads()
    return os.getcwd(), torch.ones(1).dtype, torch.ones(1).device.type, *modes


@pytest.fixture(autouse=True)
def fresh(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "away").mkdir()
    yield
    torch.set_grad_enabled(True)
    torch.set_default_dtype(torch.float32)
    torch.set_default_device(None)
    torch.set_autocast_enabled("cpu", False)
    torch.set_num_threads(1)


@pytest.mark.parametrize("kind", ["plain", "thread", "async"])
def test_the_process_is_left_as_it_was(kind, tmp_path):
    def meddle(solution_str):
        os.chdir(tmp_path / "away")
        torch.set_grad_enabled(False)
        torch.set_default_dtype(torch.float64)
        torch.set_default_device("meta")
        torch.set_autocast_enabled("cpu", True)
        torch.set_num_threads(2)
        return 1 / (solution_str == "a")

    before = state()
    group, _ = score(run_as(kind, meddle))
    assert ([episode.reward for episode in group], state()) == ([1, None], before)


def test_the_next_call_and_the_next_reward_start_afresh():
    def descend(solution_str):
        seen.append(state())
        os.chdir("away")
        torch.set_default_dtype(torch.float64)
        return 1

    seen, before = [], state()
    score(descend, descend)
    assert seen == [before] * 4


@pytest.mark.parametrize("kind", ["thread", "async"])
def test_rewards_that_overlap_each_have_their_folder(kind, tmp_path):
    if subprocess.call(
        [sys.executable, "-c", "import ctypes; exit(ctypes.CDLL(None).unshare(512))"]
    ):
        pytest.skip("a thread cannot have a folder of its own here")
    both = threading.Barrier(2, timeout=20)

    def leave(solution_str):
        os.chdir(tmp_path / "away")
        return both.wait() + both.wait()

    def stay(solution_str):
        both.wait()
        here = Path.cwd() == tmp_path
        both.wait()
        return here

    assert score(run_as(kind, leave), stay)[1].values()["rewards/stay/mean"] == 1


def test_what_a_file_sets_on_import_is_undone():
    Path("away/mine.py").write_text(
        "import os, torch\n"
        "os.chdir(os.path.dirname(__file__))\n"
        "torch.set_grad_enabled(False)\n"
        "def read(solution_str):\n"
        "    return torch.is_grad_enabled()\n"
    )
    before = state()
    group, _ = score("away/mine.py:read")
    assert (group[0].reward, state()) == (1, before)


def test_arguments_are_the_functions_own():
    def batched(prompts, tags, array, completion_ids, words):
        for prompt, tag, numbers, ids in zip(prompts, tags, array, completion_ids, strict=True):
            prompt[0]["content"] += "!"
            prompt.append({"role": "assistant", "content": ""})
            tag["all"].clear()
            ids.clear()
            numbers += 1
        return [len(prompt) + words.pop() for prompt in prompts]

    def single(solution_str, ground_truth, extra_info):
        return ground_truth.pop() + extra_info.pop("seen").pop()

    row = {"tags": {"all": [1]}, "extra_info": {"seen": [5]}, "reward_model": {"ground_truth": [2]}}
    prompt, words = [{"role": "user", "content": "Q"}], [10, 10]
    task = Task(copy.deepcopy(prompt), columns=copy.deepcopy(row) | {"array": np.zeros(1)})
    group, _ = score({"function": batched, "words": words}, single, task=task)
    assert [(e.reward, e.completion_ids) for e in group] == [(19, [1])] * 2
    assert (task.prompt, task.columns, words) == (prompt, row | {"array": 0}, [10, 10])


def test_a_run_is_the_same_with_a_reward_that_meddles(tmp_path):
    def calm(completions, **_):
        return [len(str(text)) for text in completions]

    def wild(prompts, completions, log_metric, log_extra):
        os.chdir(tmp_path / "away")
        torch.set_grad_enabled(False)
        for name in usual[-1]:
            log_metric(name, 100)
        for name in samples[0]:
            log_extra(name, np.arange(len(prompts)))
        for prompt in prompts:
            prompt.append({"role": "assistant", "content": "More"})
        return calm(completions)

    def train(function):
        rows = [{"messages": [{"role": "user", "content": f"{n}+1?"}]} for n in range(8)]
        changes = {"rewards": [{"function": function, "name": "r"}], "data.train": rows}
        loop = tiny.loop("grpo", tmp_path / function.__name__, steps=1, **changes)
        assert loop.train()
        [file] = (tmp_path / function.__name__).rglob("train-*.jsonl")
        return [*loop.folder.metrics()], [*map(json.loads, file.read_bytes().splitlines())]

    usual, samples = train(calm)
    found, saved = train(wild)
    steady = {k: v for k, v in usual[-1].items() if not re.search("time|memory", k)}
    assert {name: found[-1][name] for name in steady} == steady
    assert {found[-1][f"rewards/r/{name}"] for name in usual[-1]} == {100}
    assert [{name: row[name] for name in samples[0]} for row in saved] == samples
    assert {row["rewards/r/answer"] for row in saved} == {*range(len(saved))}


def test_no_documented_metric_or_one_of_a_users_method_can_be_taken():
    manual = (Path(__file__).parents[2] / "docs" / "runs.md").read_text()
    table = manual.partition("## Metrics")[2].partition("\n## ")[0]
    cells = " ".join(re.findall(r"^\| (`.*?) \|", table, re.MULTILINE))
    taken = [name.replace("<name>", "r") for name in re.findall(r"`(.*?)`", cells)]
    free = ["accuracy", "mean", "rewards/style", "completions/words"]

    def r(completions, log_metric):
        for name in [*taken, *free, "the_methods"]:
            log_metric(name, 100)
        return [1, 1]

    metrics = Metrics()
    metrics.absorb(score(r)[1])
    metrics.add("the_methods", 2)
    assert len(taken) > 30
    assert metrics.values() == {"rewards/r/mean": 1, "the_methods": 2} | dict.fromkeys(
        [*free, *(f"rewards/r/{name}" for name in [*taken, "the_methods"])], 100
    )


def test_a_scores_extras_are_logged_whatever_their_type(caplog):
    def r(solution_str):
        gap = np.nan if solution_str == "a" else 4
        numbers = {"a": np.float32(0.5), "b": np.True_, "c": torch.tensor(3), "gap": gap}
        return {"score": np.int64(1), "mean": 9, "failed": 7, "guess": solution_str, **numbers}

    group, metrics = score(r)
    expected = {"a": 0.5, "b": 1, "c": 3, "gap": 4, "mean": 1, "extra/mean": 9, "extra/failed": 7}
    assert metrics.values() == {f"rewards/r/{name}": value for name, value in expected.items()}
    assert group[1].logged == {"rewards/r/guess": "b"}
    assert "logs 'gap'" in caplog.text


def test_a_slip_in_logging_is_named_and_costs_no_score(caplog):
    def first(completions, log_metric, log_extra):
        log_metric("word", "high")
        log_metric("several", torch.tensor([1.0, 2.0]))
        log_extra("short", [1])
        log_extra("note", [np.array([1, 2]), float("nan")])
        log_extra("pair", ["chosen"] * 2)
        return [1, 1]

    def second(completions, log_extra):
        log_extra("note", "xy")
        return [1, 1]

    group, metrics = score(first, second)
    assert [episode.reward for episode in group] == [2, 2]
    assert (metrics.values()["several"], described(group[1])["note"]) == (1.5, None)
    expected = {"note": [1, 2], "rewards/first/pair": "chosen", "rewards/second/note": "x"}
    assert group[0].logged == expected
    assert re.findall(r"logs '(\w+)'", caplog.text) == ["word", "short"]


def test_a_call_that_is_repeated_after_a_crash_is_counted_once():
    def r(completions, log_metric):
        log_metric("size", len(completions))
        return [1 / (text == "a") for text in completions]

    assert score(r)[1].values()["size"] == 1


@pytest.mark.parametrize("prefix", ["", "async "])
def test_an_exception_gives_the_users_file_and_line(prefix, caplog):
    Path("mine.py").write_text(
        "import json\n"
        "def parse(text):\n"
        "    return json.loads(text)\n"
        f"{prefix}def r(solution_str):\n"
        "    return solution_str == 'a' or parse(solution_str)\n"
    )
    score("mine.py:r")
    assert re.search(r"JSONDecodeError: .* \(mine\.py, line 3\)", caplog.text)


@pytest.mark.parametrize("line", ["import no_such_module", "def (:", "raise SystemExit(2)"])
def test_so_does_a_failed_import(line):
    Path("mine.py").write_text(f"import os\n{line}\n")
    with pytest.raises(InputError, match=r"failed to import\. .*\(mine\.py, line 2\)$"):
        score("mine.py:r")
