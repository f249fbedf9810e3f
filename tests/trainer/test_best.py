"""With eval.patience, a run stands for its best validated step, whatever reads it."""

import json
import os
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import etude
from etude.cli import app
from etude.methods.reward_model import RewardModel
from etude.methods.sft import SFT
from etude.runs.best import best_steps, ranking

import tiny


def scripted(monkeypatch, *losses, kind=SFT):
    """Validation also reports `eval/scripted_loss`, which takes these values step by step."""
    usual = kind.validate

    def validate(self, tasks, groups):
        usual(self, tasks, groups)
        self.run.metrics.add("scripted_loss", losses[self.run.step])

    monkeypatch.setattr(kind, "validate", validate)


@pytest.fixture
def train(tmp_path):
    base = tiny.save(tmp_path / "base", tiny.model("qwen3"))

    def run(out, method="sft", **changes):
        rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.STORED[method])
        overrides = {"model": base, "tokenizer": None, "data.train": rows, "data.holdout": 2}
        overrides |= {"eval.every": 1, "eval.patience": 2, "checkpoint.best": "eval/scripted_loss"}
        return etude.train(
            **tiny.settings(method, tmp_path / out, **overrides | {"steps": 9} | changes)
        )

    return run


def assert_same(*folders, atol=0):
    first, *others = (load_file(folder / "model.safetensors") for folder in folders)
    for other in others:
        torch.testing.assert_close(other, first, atol=atol, rtol=0)


@pytest.mark.parametrize(
    ("method", "overrides"), [("sft", {}), ("sft", {"lora.rank": 2}), ("reward_model", {})]
)
def test_the_model_and_the_export_are_of_the_best_step(
    method, overrides, train, tmp_path, monkeypatch, capfd
):
    scripted(monkeypatch, 3, 2, 1, 4, 5, kind=SFT if method == "sft" else RewardModel)
    run = train("run", method, **overrides, **{"checkpoint.keep": 1})
    report = capfd.readouterr().err
    short = train("short", method, steps=2, **overrides, **{"eval.patience": None})
    assert_same(run.model, short.model)
    assert (run.step, run.metrics[-1]["step"], short.step) == (2, 4, 2)
    assert sorted(os.listdir(run.out / "checkpoints")) == ["step-000002", "step-000004"]
    for name, exported in ((run.out, tmp_path / "a"), (run.model, tmp_path / "b")):
        assert etude.export(name, exported).name == "step-000002"
        assert_same(exported, run.model, atol=1e-6 if overrides else 0)
        assert "after 2 steps" in (exported / "README.md").read_text()
    card = (run.model / "README.md").read_text()
    assert ("after 2 steps" in card, "| step 0 | step 2 |" in card) == (True, True)
    assert "Validation was best at step 2, which is what model/ holds." in report
    assert ("after 2 steps" in report, "after 4 steps" in report) == (True, False)


def test_a_next_run_and_a_branch_start_from_the_best_step(train, tmp_path, monkeypatch):
    scripted(monkeypatch, 3, 2, 1, 4, 5)
    run = train("run")
    following = train("next", model=str(run.out), steps=1)
    branch = etude.train(branch=run.out, out=tmp_path / "branch")
    for other in (following, branch):
        assert other.metrics[0]["eval/loss"] == pytest.approx(run.metrics[2]["eval/loss"])
    assert (branch.metrics[0]["step"], branch.step) == (2, 2)
    assert_same(branch.model, run.model, train("run").model)  # the same command again, too


def test_etude_eval_measures_the_best_step(train, tmp_path, monkeypatch):
    scripted(monkeypatch, 3, 1, 4, 5)
    scored = {"rewards": f"{tiny.__file__}:varied", "eval.max_new_tokens": 8, "optim.lr": 0.02}
    run = train("run", **scored)
    printed = CliRunner().invoke(app, ["eval", str(run.out), "--json"]).stdout
    measured = json.loads(printed)["model"]["figures"]["avg@1"]["mean"]
    assert measured == pytest.approx(run.metrics[1]["eval/reward"])
    assert measured != pytest.approx(run.metrics[3]["eval/reward"])


@pytest.mark.parametrize("overrides", [{}, {"lora.rank": 2}])
def test_where_the_start_was_best_it_is_the_model(overrides, train, tmp_path, monkeypatch, capfd):
    scripted(monkeypatch, 1, 2, 3)
    run = train("run", **overrides)
    assert "best at the start, before training, which is what model/" in capfd.readouterr().err
    etude.export(run.out, tmp_path / "exported")
    assert_same(tmp_path / "base", run.model, tmp_path / "exported")
    assert "after 0 steps" in (tmp_path / "exported/README.md").read_text()
    assert run.step == 0


def test_without_patience_the_report_says_that_the_start_was_best(train, monkeypatch, capfd):
    scripted(monkeypatch, 1, 2, 3, 4)
    run = train("run", steps=3, **{"eval.patience": None, "checkpoint.keep": 1})
    report = capfd.readouterr().err
    assert "Validation was best at the start, before training. model/ holds step 3." in report
    assert "best at step" not in report
    assert_same(run.model, run.out / "checkpoints/step-000003")
    assert sorted(os.listdir(run.out / "checkpoints")) == ["step-000001", "step-000003"]


def test_a_run_that_is_out_of_steps_holds_its_best_and_extends_from_its_last(train, monkeypatch):
    scripted(monkeypatch, 3, 1, 2, 0)
    first = train("run", steps=2)
    assert_same(first.model, first.out / "checkpoints/step-000001")
    assert train("run", steps=2).step == 1
    longer = train("run", steps=3)
    assert_same(longer.model, train("whole", steps=3, **{"eval.patience": None}).model)
    assert longer.step == 3


def test_where_the_best_checkpoint_is_gone_the_next_best_is_taken(train, monkeypatch, capfd):
    scripted(monkeypatch, 5, 1, 2, 3)
    run = train("run", steps=2)
    shutil.rmtree(run.out / "checkpoints/step-000001")
    with pytest.raises(etude.InputError, match="step-000001 is damaged"):
        etude.export(run.out, run.out.with_name("exported"))
    assert train("run").step == 2
    assert "Validation was best at step 1. model/ holds step 2." in capfd.readouterr().err


def test_patience_that_runs_out_on_resuming_ends_the_run_for_good(train, monkeypatch):
    scripted(monkeypatch, 3, 1, 4, 5, 0)

    def interrupt(self, groups):
        if self.run.step == 2:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(SFT, "after_batch", interrupt)
    assert train("run").model is None
    for _ in range(2):
        run = train("run")
        assert (run.step, run.metrics[-1]["step"]) == (1, 3)


def test_a_saved_start_does_not_hold_a_run_to_its_settings(train, tmp_path, monkeypatch):
    scripted(monkeypatch, 1, 2, 3)
    with pytest.raises(etude.TrainingError, match="callback"):
        train("run", callbacks=lambda row: 1 / 0)
    other = tiny.save(tmp_path / "other", tiny.model("qwen3", seed=1))
    assert_same(train("run", model=other).model, tmp_path / "other")


def test_a_validation_that_is_not_finite_is_never_the_best():
    losses = [float("nan"), 2, float("-inf"), None, 1]
    rows = [{"step": n, "time/eval": 0, "eval/loss": loss} for n, loss in enumerate(losses)]
    assert (ranking(rows, "auto"), best_steps(rows, "auto")) == ([4, 1], {4})
