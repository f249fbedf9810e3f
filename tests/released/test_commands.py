"""Every released command, flag, exit status and recipe that the manual shows."""

import json
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("workplace")

SFT = "method=sft model=base data.train=rows.jsonl out=run"
# Each one's method, and what stands in for the models and rows that it would download.
RECIPES = {
    "context": ("sdpo", ""),
    "dr-grpo-math": ("dr_grpo", ""),
    "grpo": ("grpo", ""),
    "logprob": ("grpo", "rewards=exact"),
    "logprob-math": ("grpo", "rewards=exact"),
    "quickstart": ("opd", "teacher.model=teacher"),
    "qwen3-opd": ("opd", "teacher.model=teacher"),
    "qwen3-sft": ("sft", "tokenizer="),
    "sdpo": ("sdpo", ""),
    "sdpo-code": ("sdpo", "rewards=exact"),
    "sentiment-dpo": ("dpo", "rewards=exact"),
    "sentiment-ppo": ("ppo", "rewards=exact"),
    "sft": ("sft", ""),
    "test-time": ("sdpo", "rewards=exact data.train=one.jsonl data.holdout="),
}


def rows(text):
    return [json.loads(line) for line in text.splitlines()]


def test_version_and_help(command):
    assert command("--version").stdout == f"etude {version('etude')}\n"
    for name in ("train", "check", "eval", "recipes", "sample", "export", "view", "grade"):
        assert name in command("--help").stdout
        assert name in command(name, "--help").stdout


@pytest.mark.slow
def test_check_train_stop_resume_export_and_evaluate(command):
    Path("config.toml").write_text('steps = 2\nrewards = "own.py:varied"\n[data]\nholdout = 2\n')
    words = f"config.toml {SFT} eval.max_new_tokens=3 precision=fp32"
    assert "a process" in command(f"check {words} --nproc 2").stdout
    command(f"train {words} no_such_key=1", status=2)
    assert not Path("run").exists()

    command(f"train {words} max_time=0.001", status=75)
    command("export run/checkpoints/step-000001 exported")
    assert Path("exported/model.safetensors").is_file()
    command(f"train {words} --nproc 1")
    metrics = rows(Path("run/metrics.jsonl").read_text())
    assert [row["step"] for row in metrics] == [0, 1, 2]

    assert "avg@1" in command("eval run/checkpoints/step-000001").stdout
    result = json.loads(command("eval run baseline=base out=compared --json").stdout)
    assert result == json.loads(Path("compared/result.json").read_text())
    assert result.keys() >= {"format", "out", "rows", "confidence", "pass", "settings", "notes"}
    assert result["difference"]["avg@1"].keys() >= {"mean", "low", "high", "prompts"}
    for role, row in (("model", metrics[-1]), ("baseline", metrics[0])):
        assert result[role].keys() >= {"name", "samples", "passed", "unscored", "metrics"}
        assert result[role]["figures"]["avg@1"]["mean"] == pytest.approx(row["eval/reward"])
    assert len(rows(Path("compared/baseline.jsonl").read_text())) == 2


def test_grade_sums_its_rewards(command):
    Path("replies.csv").write_text("completion,answer\n<think>So.</think>B,B\nC,B\n")
    table = '{name="exact", weight=0.5}'
    graded = rows(command("grade replies.csv --reward choice,format --reward", table).stdout)
    assert [row["score"] for row in graded] == [2.5, 0]
    assert graded[1]["feedback"]


def test_recipes_are_listed_and_copied(command):
    assert {line.split()[0] for line in command("recipes").stdout.splitlines()} >= RECIPES.keys()
    command("recipes sft")
    command("recipes sft mine.toml")
    assert tomllib.loads(Path("sft.toml").read_text())["method"] == "sft"
    assert Path("mine.toml").read_text() == Path("sft.toml").read_text()


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_runs_by_its_name(command, name):
    lines = [json.dumps({"prompt": f"{n}?", "answer": "1", "completion": "So."}) for n in range(4)]
    Path("four.jsonl").write_text("\n".join(lines))
    Path("one.jsonl").write_text(lines[0])
    method, more = RECIPES[name]
    short = "sample.max_new_tokens=4" * (method != "sft")
    words = f"model=base data= data.train=four.jsonl data.holdout=1 eval= {short} {more}"
    assert f'method = "{method}"' in command(f"check {name} {words}").stdout
