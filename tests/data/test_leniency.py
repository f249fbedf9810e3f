"""A run that an earlier release began goes on with its rows, which a new run would refuse."""

import json
import shutil
from pathlib import Path

import datasets
import pytest

import etude
from etude.data import leniency
from etude.runs import sources
from etude.trainer import saving

import tiny

ASK, REPLY = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "R"}
PLAIN, SIDES = {"prompt": "Q", "completion": "R"}, {"chosen": "R", "rejected": "S"}
FORGETFUL = tiny.CHAT.replace("in messages %}", "in messages if m.role != 'system' %}")
KEEPS = "An earlier etude began this run"


@pytest.mark.parametrize(
    ("method", "row"),
    [
        ("sft", PLAIN | {"context": "C"}),
        ("sft", PLAIN | {"system": "Be brief."}),
        ("sft", PLAIN | {"image": "cat.png"}),
        ("sft", PLAIN | {"weight": 2}),
        ("sft", PLAIN | {"label": "bad"}),
        ("sft", {"messages": [ASK | {"train": True}, REPLY]}),
        ("sft", {"messages": [ASK | {"content": [{"text": "Q"}, {"type": "image"}]}, REPLY]}),
        ("kto", PLAIN | {"label": True, "weight": 2}),
        (
            "reward_model",
            {"prompt": "P", "chosen": [ASK, REPLY], "rejected": [ASK, REPLY | {"content": "S"}]},
        ),
    ],
)
def test_a_row_is_read_as_it_was(method, row, tmp_path):
    with leniency.lenient(True):
        own = {"data.train": [row], "tokenizer": tiny.tokenizer(FORGETFUL)}
        plan = tiny.plan(method, tmp_path, **own)
        task = plan.train.task(0, 0)
    said = tiny.tokenizer().decode(task.prompt_ids + task.reply_ids)
    assert (said, task.weight) == ("<bos><turn>user\nQ<end>\n<turn>assistant\nR<end>", 1)
    assert [KEEPS in text for text in plan.warnings] == [True]


def test_a_class_stays_the_number_that_its_rewards_compare_with(tmp_path):
    rows = datasets.Dataset.from_list([{"prompt": "Q", "kind": 1}])
    rows = rows.cast_column("kind", datasets.ClassLabel(names=["a", "b"]))
    with leniency.lenient(True):
        [task] = tiny.plan("grpo", tmp_path, **{"data.train": rows}).train.turns()
    assert task.columns["kind"] == 1


def test_a_stored_run_resumes_ever_after_and_can_be_checked_and_evaluated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.save("base", tiny.model(), tiny.tokenizer(FORGETFUL))
    rows = [{"system": "S", "question": f"{n}?", "context": "C", "answer": "1"} for n in range(4)]
    tiny.write_rows(Path("rows.jsonl"), rows)
    own = {"model": "base", "tokenizer": None, "rewards": "exact", "eval.max_new_tokens": 2}
    own |= {"data.train": "rows.jsonl", "data.holdout": 1}

    def train(out, steps):
        return etude.train(**tiny.settings("sft", out, steps=steps, **own))

    with monkeypatch.context() as patch:
        patch.setattr(saving, "READING", 3)
        patch.setattr(sources, "began_lenient", lambda run: True)
        train("run", 1)
    Path("run/warnings.jsonl").unlink()
    inputs = json.loads((path := Path("run/inputs.json")).read_text())
    del inputs["lenient"]
    path.write_text(json.dumps(inputs))

    for steps in (2, 3):
        assert KEEPS in etude.check("run/config.toml")
        assert train("run", steps).metrics[-1]["step"] == steps
        said = Path("run/warnings.jsonl").read_text()
        assert (said.count(KEEPS), "reads them differently" in said) == (1, False)
    shutil.rmtree("run/checkpoints")
    etude.evaluate("run", out="result")
    [sample] = map(json.loads, Path("result/samples.jsonl").read_text().splitlines())
    assert sample["answer"] == "1"
    with pytest.raises(etude.InputError, match="nothing reads 'context'"):
        train("new", 1)
