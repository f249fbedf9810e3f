"""A message names a setting that exists, and that the run can still change."""

import re
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import etude
from etude.cli import app
from etude.commands import check
from etude.config.catalog import METHODS
from etude.config.reading import Config
from etude.config.section import keys_of
from etude.config.tables.top import Settings
from etude.engine.device.hardware import Hardware

import tiny

GUIDE = (Path(__file__).parents[2] / "docs/from-trl-and-verl.md").read_text("utf-8")
TABLES = [each.load() for each in METHODS.values()]
KEYS = {*keys_of(Settings), *(key for m in TABLES for key in keys_of(m.Settings, f"{m.name}."))}


def refusal(*words):
    result = CliRunner().invoke(app, ["train", "grpo", *words])
    assert result.exit_code == 2
    return result.stderr


def translations():
    """The guide's rows: a key of TRL's or verl's, and the keys of etude's beside it."""
    for section in re.split(r"^#+ ", GUIDE, flags=re.M):
        if "| etude |" in section and not section.startswith("Defaults"):
            for line in re.findall(r"^\| `.*", section, re.M):
                theirs, ours = (re.findall(r"`([\w.]+)", x) for x in line.split("|")[-3:-1])
                yield from ((key, ours) for key in theirs if key not in KEYS)


def test_each_key_of_the_guide_is_refused_with_etudes_name_for_it():
    beside = {}
    for theirs, ours in translations():
        beside.setdefault(theirs, []).extend(ours)
    assert len(beside) > 100
    for theirs, ours in beside.items():
        verls = theirs.startswith(("actor.", "model.", "rollout."))
        text = refusal(f"{'actor_rollout_ref.' * verls}{theirs}=1")
        named = {*re.findall(r"'([\w.]+)'", text.partition("'. ")[2])}
        assert named <= KEYS, text
        assert named & {*ours, "rewards"} or (not ours and "does not need" in text), text


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("learning_rate=1e-5", "In etude that is 'optim.lr'."),
        ("optim.learning_rate=1e-5", "In etude that is 'optim.lr'."),
        ("--learning_rate 1e-5", "In etude that is 'optim.lr'."),
        ("grpo.epsilon=0.1", "In etude that is 'grpo.clip_low'."),
        ("learning_rate=1 num_generations=2", "'sample.group_size'"),
        ("repetition_penalty=2", "docs/settings.md lists etude's"),
    ],
)
def test_a_foreign_key_gets_one_name_and_no_list(words, advice):
    assert advice in (text := refusal(*words.split()))
    assert "Choose from" not in text


def test_a_run_that_does_not_fit_is_told_how_to_need_less(tmp_path, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Hardware, "total_memory", lambda _: 1)
    monkeypatch.setattr(torch.optim.AdamW, "step", full)
    settings = tiny.settings("sft", tmp_path)
    with pytest.raises(etude.TrainingError, match="out of memory") as failure:
        etude.train(**settings)
    checked = "\n".join(check.report(Config.read(None, settings))).partition("== Data")[2]
    for text in (checked, str(failure.value)):
        assert "sample.kv_budget" not in text
        assert "lora.rank" in text
    assert "optim.activation_checkpointing" in str(failure.value)
