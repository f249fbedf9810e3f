import json
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from etude.cli import app
from etude.engine.load.source import Source

import matrix
import tiny

BASE = "eval model=student data.eval=rows.jsonl eval.max_new_tokens=5 device=cpu precision=fp32"
PARITY = f"{BASE} rewards=mine.py:parity"
CONFIG = """
method = "grpo"
model = "student"
out = "run"
steps = 2
seed = 5
device = "cpu"
precision = "fp32"
rewards = ["mine.py:parity", "mine.py:late"]
[data]
train = "rows.jsonl"
holdout = 5
system = "Be brief."
[sample]
prompts = 2
group_size = 4
max_new_tokens = 6
[grpo]
normalize_std = false
[optim]
lr = 1e-2
[eval]
samples = 3
prompts = 4
temperature = 0.8
"""
REWARDS = """
def parity(completion_ids, **_):
    print("a reward may print")
    return [sum(ids) % 2 for ids in completion_ids]
def late(completions, trainer_state, **_):
    return [1 + trainer_state.global_step] * len(completions)
def scripted(prompts, **_):
    script = {"a": iter([1, 0, 0, 0]), "b": iter([1, None, 0, 1]), "c": iter([None] * 4)}
    return [next(script[prompt]) for prompt in prompts]
def half(completions, **_):
    return [0.5] * len(completions)
def nothing(completions, **_):
    return [None] * len(completions)
"""


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    tiny.save(tmp_path / "student", tiny.model())
    tiny.save(tmp_path / "other", tiny.model(seed=1), tiny.tokenizer("LONGER" + tiny.CHAT))
    tiny.write_rows(tmp_path / "rows.jsonl", tiny.ROWS)
    tiny.write_rows(tmp_path / "abc.jsonl", [{"prompt": prompt} for prompt in "abc"])
    Path("mine.py").write_text(REWARDS)
    Path("grpo.toml").write_text(CONFIG)


def etude(command):
    return CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)


def evaluate(command):
    result = etude(f"{command} --json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def lines(*path):
    return [json.loads(line) for line in Path(*path).read_text("utf-8").split("\n") if line]


def means(figures):
    return {name: figure["mean"] for name, figure in figures.items()}


def drawn(rows):
    return [(row["prompt"], row["completion"], row["scores"]) for row in rows]


def test_the_figures_are_those_of_the_saved_samples_in_batches_of_any_size(monkeypatch):
    result = evaluate(f"{PARITY} eval.samples=6")
    assert result == json.loads(Path("evals/student-1/result.json").read_text())
    rows = lines(result["out"], "samples.jsonl")
    passed = np.array([row["passed"] for row in rows]).reshape(12, 6)
    found = means(result["model"]["figures"])
    assert [name for name in found if "@" in name] == ["avg@6", *(f"pass@{k}" for k in "1246")]
    assert 0 < found["avg@6"] == pytest.approx(passed.mean()) == found["pass@1"]
    assert found["pass@6"] == pytest.approx(passed.any(1).mean())
    assert found["truncated"] == pytest.approx(np.mean([row["truncated"] for row in rows]))
    assert rows[-1]["origin"] == "rows.jsonl, line 12"

    monkeypatch.setattr("etude.rollout_worker._EPISODES", 30)
    again = evaluate(f"{PARITY} eval.samples=6")
    assert (again["out"], again["model"]["figures"]) == (
        str(Path("evals/student-2")),
        result["model"]["figures"],
    )
    assert (
        len(etude("grade evals/student-2/samples.jsonl --reward exact").stdout.splitlines()) == 72
    )


@pytest.mark.parametrize(
    "change",
    ["", matrix.further("lora.rank=2"), pytest.param("precision=bf16", marks=pytest.mark.slow)],
)
def test_a_run_gets_the_samples_and_the_figures_of_its_last_validation(change):
    assert etude(f"train grpo.toml {change}").exit_code == 0
    last, expected = lines("run/metrics.jsonl")[-1], drawn(lines("run/samples/eval-000002.jsonl"))
    assert expected != drawn(lines("run/samples/eval-000000.jsonl"))
    ways = ["run", "run/checkpoints/step-000002"]
    if not change:
        ways += ["grpo.toml model=run", "grpo.toml model=run/model", "run/config.toml"]
    for way in ways:
        result = evaluate(f"eval {way}")
        assert drawn(lines(result["out"], "samples.jsonl")) == expected
        found = means(result["model"]["figures"])
        assert found["avg@3"] == pytest.approx(last["eval/reward"])
        for k in (1, 2, 3):
            assert found[f"pass@{k}"] == pytest.approx(last[f"eval/pass@{k}"])


@pytest.mark.slow
def test_a_run_is_compared_with_its_start_and_evaluated_on_other_rows():
    assert "pass@3" in etude("train grpo.toml").stderr
    first, last = (row["eval/rewards/parity/mean"] for row in lines("run/metrics.jsonl")[::2])
    result = evaluate("eval run baseline=student")
    assert result["difference"]["rewards/parity"]["mean"] == pytest.approx(last - first)
    assert "model=run for the trained one, or model=student" in etude("eval grpo.toml").stderr
    assert "leave it out" in etude("eval run out=run").stderr
    other = evaluate("eval run data.eval=abc.jsonl eval.temperature=0")
    assert (other["rows"], other["model"]["samples"]) == (3, 3)
    assert "may have seen" in etude("eval run data.holdout=8").stderr
    assert "was trained with data.system = 'Be brief.'" in etude(f"{PARITY} model=run").stderr
    Path("run/checkpoints/step-000002/config.json").write_text("{}")
    assert "damaged" in etude("eval run model=run/checkpoints/step-000002").stderr


IMITATING = """
import etude
class Imitating(etude.Method):
    collect, losses = etude.SFT.collect, etude.SFT.losses
    def __init__(self, options, settings):
        super().__init__(options, settings)
        self.samples = False  # which only the made method can tell
"""


@pytest.mark.parametrize("method", [matrix.further("sft"), "own.py:Imitating"])
def test_a_run_on_replies_keeps_the_rows_that_fit_with_them(method):
    Path("own.py").write_text(IMITATING)
    rows = [row | {"completion": "x" * 40 * (n % 2) + "y"} for n, row in enumerate(tiny.ROWS)]
    tiny.write_rows(Path("sft.jsonl"), rows)
    words = f"method={method} model=student data.train=sft.jsonl data.eval=sft.jsonl"
    words += " data.max_length=40"
    words += " out=run steps=1 rewards=mine.py:parity eval.max_new_tokens=4 device=cpu"
    assert etude(f"train {words}").exit_code == 0
    assert not any("pass@" in name for name in lines("run/metrics.jsonl")[-1])
    found = lines(evaluate("eval run")["out"], "samples.jsonl")
    assert len(found) == 6
    assert drawn(found) == drawn(lines("run/samples/eval-000001.jsonl"))
    assert evaluate("eval run data.eval=rows.jsonl")["rows"] == 12  # which have no replies


@pytest.mark.slow
def test_a_run_that_trained_turns_together_is_sampled_at_the_last():
    turns = [{"role": role, "content": role} for role in ["user", "assistant"] * 2]
    tiny.write_rows(Path("turns.jsonl"), [{"messages": turns}])
    words = "model=student data.eval=turns.jsonl data.turns=together rewards=mine.py:parity"
    words += " eval.max_new_tokens=4 device=cpu"
    assert etude(f"train {words} method=sft data.train=turns.jsonl out=run steps=1").exit_code == 0
    for rows in ("", "data.eval=turns.jsonl"):
        found = lines(evaluate(f"eval run {rows}")["out"], "samples.jsonl")
        assert [row["prompt"] for row in found] == [turns[:3]]
        assert drawn(found) == drawn(lines("run/samples/eval-000001.jsonl"))
    for command in (
        f"eval {words}",
        "eval run data.eval=turns.jsonl data.turns=together",
        "sample model=student data.train=turns.jsonl data.turns=together out=a.jsonl",
    ):
        result = etude(command)
        assert (result.exit_code, "data.turns=all" in result.stderr) == (2, True)
    assert not Path("a.jsonl").exists()


@pytest.mark.slow
def test_two_models_are_each_measured_as_if_alone():
    both = evaluate(f"{PARITY} eval.samples=2 baseline=other out=both")
    alone = evaluate(f"{PARITY} eval.samples=2 model=other")
    assert both["baseline"] == alone["model"]
    assert lines("both/baseline.jsonl") == lines(alone["out"], "samples.jsonl")
    one, other = (means(both[role]["figures"]) for role in ("model", "baseline"))
    assert means(both["difference"]) == pytest.approx({k: one[k] - other[k] for k in one})
    text = etude(f"{PARITY} baseline=./student").stdout
    assert "+0.0000 [-0.2" in text


@pytest.mark.slow
def test_unscored_samples_are_left_out_and_said_to_be():
    command = f"{BASE} data.eval=abc.jsonl eval.samples=4 rewards=[mine.py:scripted,format]"
    found = evaluate(command)["model"]
    assert (found["samples"], found["unscored"], found["passed"]) == (12, 5, 3)
    figures = {
        name: (figure["mean"], figure["prompts"]) for name, figure in found["figures"].items()
    }
    assert figures["avg@4"] == pytest.approx((3 / 7, 2))
    assert figures["pass@2"] == pytest.approx(((1 / 2 + 1) / 2, 2))
    assert figures["pass@4"] == (1, 1)
    text = etude(command).stdout
    for part in ("5 of the 12 samples", "as failures, 25.0%", "on 2 prompts", "scripted gives"):
        assert part in text
    failed = etude(f"{BASE} rewards=mine.py:nothing --json")
    assert (failed.exit_code, failed.stdout) == (1, "")


@pytest.mark.slow
def test_a_pass_needs_each_judging_reward_and_not_their_sum():
    def rate(words):
        return evaluate(f"{BASE} {words}")["model"]["figures"]["pass@1"]["mean"]

    plain = rate("rewards=mine.py:parity")
    assert 0 < plain < 1
    assert rate("rewards=[mine.py:parity,mine.py:late,format]") == plain
    assert rate("rewards=[mine.py:parity,mine.py:half]") == 0
    assert rate("rewards=[mine.py:parity,mine.py:half] min_score=0.5") == plain
    assert rate("""'rewards=["mine.py:late", {name="mine.py:half", weight=0}]'""") == 1


def test_repeated_rows_are_one_prompt_and_sources_are_reported_apart():
    tiny.write_rows(Path("twice.jsonl"), tiny.ROWS[:4] * 2)
    words = PARITY.replace("data.eval=rows.jsonl", "data.eval.x=twice.jsonl data.eval.y=abc.jsonl")
    result = evaluate(words)
    counts = {name: figure["prompts"] for name, figure in result["model"]["figures"].items()}
    assert (result["rows"], counts["avg@1"], counts["sources/x"]) == (11, 7, 4)


BAD = [
    ("eval", "'model' is required"),
    ("eval model=student rewards=math", "data.eval=FILE"),
    ("eval model=student rewards=math data.train=rows.jsonl", "data.holdout=N"),
    ("eval model=student rewards=math data.holdout=3", "hold some of data.train out"),
    ("eval student rewards=math", "write model=student"),
    (BASE, "needs a reward"),
    (f"{PARITY} eval.sampels=3", "Did you mean 'eval.samples'?"),
    (f"{PARITY} basline=other", "Did you mean 'baseline'?"),
    (f"{PARITY} baseline=student", "are both student"),
    (f"{PARITY} baseline=./no/such/model", "baseline.model: the model './no/such/model'"),
    (f"{PARITY} baseline=other data.max_length=30", "cannot be paired"),
    (f"{PARITY} optim.lr=1", "optim.lr would have no effect"),
    (f"{PARITY} trackers=wandb", "trackers would have no effect"),
    (f"{PARITY} eval.sample=3", "'eval.sample'. Did you mean 'eval.samples'?"),
    (f"{PARITY} method=grpo", "etude eval RUN"),
    (f"{PARITY} data.train=rows.jsonl", "the rows are those of data.eval"),
    (f"{PARITY} data.split=test", "reads data.eval_split"),
    (f"{PARITY} sample.temperature=0.5", "reads eval.temperature"),
    (f"{PARITY} sample.max_new_tokens=9", "eval.max_new_tokens is set"),
    (f"{PARITY} eval.temperature=0 eval.samples=4", "one possible sample"),
    (f"{PARITY} data.template_options.thinking=false", "no chat template"),
    (f"{PARITY} out=student", "student exists"),
    (f"{PARITY} out=rows.jsonl/x", "cannot write"),
    (f"{BASE} rewards=math data.eval=abc.jsonl", "line 1: the row has no answer"),
    (f"""{BASE} 'rewards={{name="judge", mode="pairwise", url="http://x.invalid"}}'""", "same for"),
    ("eval grpo.toml grpo.kl_coef=1", "grpo.kl_coef would have no effect"),
    ("eval grpo.toml rewards=choice", "choice"),
    ("eval grpo.toml eval.every=1", "eval.every would have no effect"),
    ("eval grpo.toml data.holdout=", "no rows to evaluate on"),
    ("eval grpo.toml data.train=<rows>", "as a Python object"),
]


@pytest.mark.parametrize(("words", "message"), BAD, ids=[message for _, message in BAD])
def test_bad_input_exits_2_before_weights_load_and_writes_nothing(words, message, monkeypatch):
    monkeypatch.setattr(Source, "load", lambda *_: pytest.fail("weights were loaded"))
    before = sorted(Path().rglob("*"))
    result = etude(words)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert sorted(Path().rglob("*")) == before
