import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from etude.cli import app
from etude.commands.sample.output import RepliesFile

import tiny
from chatting import chat

BASE = "sample data.train=rows.jsonl out=out.jsonl sample.prompts=4"
OUT = Path("out.jsonl")


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_rows(tmp_path / "rows.jsonl", tiny.ROWS)


def etude(*more):
    return CliRunner().invoke(app, [*BASE.split(), *more], catch_exceptions=False)


def written(path=OUT):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def solve(asked, body):
    total = sum(map(int, asked[:-1].split("+"))) if "+" in asked else "Hello"
    return {"reasoning_content": f"Seed {body['seed']} é", "content": f"Answer: {total}"}


def test_an_endpoints_replies_train_as_they_were_given(tmp_path):
    tool, call = {"name": "add"}, {"function": {"name": "add", "arguments": '{"a": 1}'}}
    turns = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "call"},
    ]
    rows = [
        {"question": "1+2?", "completion": "old", "level": 5},
        {"messages": turns, "tools": [tool]},
    ]
    rows += [{"prompt": text} for text in ("cut", "empty", "unclosed", "long")]
    tiny.write_rows(tmp_path / "rows.jsonl", rows)
    replies = {
        "1+2?": {"reasoning_content": "Hm.", "content": "3"},
        "call": {"content": None, "tool_calls": [call]},
        "cut": {"content": "It is", "finish_reason": "length"},
        "unclosed": "<think>Hm",
        "long": (400, "too long"),
    }
    sent = {}
    with chat(lambda asked, body: sent.update({asked: body}) or replies.get(asked, "")) as url:
        result = etude(f"url={url}", "data.system=Be brief", "sample.top_p=0.5", "extra_body.x=1")
    assert "1 cut off (raise sample.max_new_tokens), 2 with no answer, 1 refused" in result.stderr
    body = sent["call"]
    assert (body["top_p"], body["x"], body["tools"][0]["function"]) == (0.5, 1, tool)
    [resent] = body["messages"][2]["tool_calls"]
    assert (resent["function"], resent["id"]) == (
        call["function"],
        body["messages"][3]["tool_call_id"],
    )
    assert (written()[0]["level"], "completion" in written()[0]) == (5, False)

    tasks = tiny.plan("sft", "run", **{"data.train": "out.jsonl"}).train
    first, second = tasks.task(0, 0), tasks.task(1, 1)
    decode = tiny.tokenizer().decode
    assert decode(first.prompt_ids).startswith("<bos><turn>system\nBe brief<end>\n<turn>user\n1+2?")
    assert decode(first.reply_ids) == "<think>\nHm.\n</think>\n\n3<end>"
    assert decode(second.prompt_ids).startswith("<bos><turn>tools")
    assert decode(second.reply_ids) == 'CALL {"name": "add", "arguments": {"a": 1}}<end>'


def test_every_reward_must_pass_whatever_their_sum():
    def sometimes(asked, body):
        return solve(asked, body) | ({"content": "Answer: 0"} if asked[0] in "12" else {})

    with chat(sometimes) as url:
        rewards = 'rewards=["exact", {name="format", weight=5}]'
        result = etude(f"url={url}", rewards, "sample.group_size=2", "limit=4")
    assert [(row["answer"], row["reward"]) for row in written()] == [(n, 6) for n in "1177"]
    assert len({row["messages"][-1]["content"] for row in written()}) == 4
    assert "4 below min_score" in result.stderr


@pytest.mark.parametrize(
    ("fault", "status"), [((503, ""), 75), ((200, {}), 75), ((400, "no credit"), 1)]
)
def test_a_server_that_fails_midway_leaves_no_gap_and_no_repeat(fault, status):
    def failing(asked, body):
        return solve(asked, body) if asked[0] in "S012" else fault

    with chat(failing) as url:
        assert etude(f"url={url}", "retries=0", "sample.prompts=3", "limit=9").exit_code == status
    assert len(written()) == 3
    with chat(solve) as url:
        assert etude(f"url={url}").exit_code == 0
        etude(f"url={url}", "out=whole.jsonl")
    assert OUT.read_bytes() == Path("whole.jsonl").read_bytes()
    assert etude(f"url={url}").exit_code == 0  # finished, so the server is not needed
    assert len(written()) == 12


@pytest.mark.parametrize("lost", [1, 150, None])
def test_a_write_that_a_kill_cut_short_is_completed(lost, monkeypatch):
    add = RepliesFile.add

    def killed(self, lines="", counts=None):
        add(self, lines, counts)
        if self.counts["prompts"] == 8:
            os.truncate(OUT, OUT.stat().st_size - (lost or len(lines.encode())))
            raise KeyboardInterrupt

    with chat(solve) as url:
        with monkeypatch.context() as patch:
            patch.setattr(RepliesFile, "add", killed)
            assert etude(f"url={url}").exit_code
        assert etude(f"url={url}").exit_code == 0
        etude(f"url={url}", "out=whole.jsonl")
    assert OUT.read_bytes() == Path("whole.jsonl").read_bytes()


def test_other_settings_data_models_and_files_are_refused(tmp_path):
    def refused(*words, models=("wise",)):
        before = [file.read_bytes() for file in sorted(tmp_path.iterdir())]
        with chat(solve, models) as url:
            result = etude(f"url={url}", *words)
        assert result.exit_code == 2
        assert [file.read_bytes() for file in sorted(tmp_path.iterdir())] == before
        return result.stderr

    with chat(solve) as url:
        etude(f"url={url}", "limit=4")
        with ExitStack() as stack:
            RepliesFile("out.jsonl", stack)
            assert "another process" in refused()
    assert "sample.temperature was 'unset', now 0.5" in refused("sample.temperature=0.5")
    assert "was 'wise', now 'other'" in refused(models=["other"])
    assert "says that etude sample wrote it" in refused("out=rows.jsonl")
    assert "read as part of data.train" in refused("out=new.jsonl", "data.train=*.jsonl")
    for word in ("device=cpu", "data.holdout=2", "min_score=0.5", "sample.opening=Well"):
        assert "would have no effect" in refused(word)
    assert "Did you mean 'sample.temperature'" in refused("temperature=0.5")
    tiny.write_rows(tmp_path / "rows.jsonl", tiny.ROWS[::-1])
    assert "other data" in refused()
    OUT.write_bytes(OUT.read_bytes() + b"{}\n")
    assert "was edited" in refused()
    Path(".out.jsonl.progress").write_text('{"format": 2}')
    assert "Upgrade" in refused()


def test_a_dead_endpoint_is_bad_input_and_needs_no_torch():
    with chat(lambda *_: (500, "")) as url:
        assert (etude(f"url={url}", "retries=0").exit_code, OUT.exists()) == (2, False)
    with chat(solve) as url:
        command = [sys.executable, "-X", "importtime", "-m", "etude", *BASE.split(), f"url={url}"]
        imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "httpx2" in imports
    assert "torch" not in imports


def test_a_local_model_writes_what_transformers_generates_and_resumes(tmp_path):
    model, tokenizer = tiny.model(), tiny.tokenizer()
    model.generation_config.eos_token_id = ends = [tiny.END, *range(200, 240)]
    tiny.save(tmp_path / "model", model)
    words = ["model=model", "device=cpu", "precision=fp32", "sample.max_new_tokens=8"]
    assert etude(*words, "sample.temperature=0", "sample.opening=So").exit_code == 0
    expected = []
    for row in tiny.ROWS:
        prompt = tokenizer.encode(f"<turn>user\n{row['prompt']}<end>\n<turn>assistant\nSo")
        ids = model.generate(torch.tensor([prompt]), max_new_tokens=8)[0, len(prompt) :].tolist()
        if ids[-1] in ends:
            expected.append("So" + tokenizer.decode(ids[:-1], skip_special_tokens=True))
    assert 0 < len(expected) < 12
    assert [row["messages"][-1]["content"] for row in written()] == expected

    etude(*words, "out=whole.jsonl", "sample.group_size=2")
    words += ["out=parts.jsonl", "sample.group_size=2", "sample.prompts=3"]
    etude(*words, "limit=5")
    etude(*words, "limit=11")
    tiny.save(tmp_path / "model", tiny.model(seed=1))
    assert "other weights" in etude(*words).stderr
    tiny.save(tmp_path / "model", model)
    etude(*words)
    assert written("parts.jsonl") == written("whole.jsonl") != []


def test_only_a_reply_that_a_verifier_passed_is_kept():
    Path("some.py").write_text(
        "def first(answer, **_):\n    return [1 if a == '1' else None for a in answer]\n"
    )
    with chat(solve) as url:
        result = etude(f"url={url}", 'rewards=["some.py:first", "format"]', "limit=3")
    assert [row["answer"] for row in written()] == ["1"]
    assert "2 that a reward failed on or did not score" in result.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (['rewards=["exact", {name="format", weight=-1}]'], "format has a negative weight"),
        (["rewards=exact", "min_score=2"], "never scores above 1"),
    ],
)
def test_a_filter_that_cannot_work_is_refused(words, message):
    with chat(solve) as url:
        result = etude(f"url={url}", *words)
    assert (result.exit_code, message in result.stderr, OUT.exists()) == (2, True, False)


@pytest.mark.parametrize("cuts", [{}, {"top_p": 1, "top_k": 0}])
def test_top_p_and_top_k_reach_an_endpoint_when_they_are_set(cuts):
    sent = {}
    with chat(lambda asked, body: sent.update(body) or "Yes") as url:
        etude(f"url={url}", "limit=1", *(f"sample.{key}={value}" for key, value in cuts.items()))
    assert {key: sent[key] for key in sent.keys() & {"top_p", "top_k"}} == cuts


def test_a_model_or_rows_that_are_respelt_or_moved_go_on(tmp_path):
    model = tiny.model()
    model.generation_config.eos_token_id = [tiny.END, *range(200, 240)]
    tiny.save(tmp_path / "m0", model)
    words = ["model=m0", "device=cpu", "precision=fp32", "sample.max_new_tokens=8"]
    etude(*words, "out=whole.jsonl")
    etude(*words, "limit=3")
    assert etude(*words, "model=m0/", "limit=6").exit_code == 0
    Path("rows.jsonl").rename("moved.jsonl")
    Path("m0").rename("m1")
    words += ["model=m1", "data.train=moved.jsonl"]
    assert etude(*words).exit_code == 0
    assert written() == written("whole.jsonl") != []

    tiny.save(tmp_path / "m2", tiny.model(seed=1))
    tiny.write_rows(tmp_path / "other.jsonl", tiny.ROWS[1:])
    assert "model was 'm1', now 'm2'" in etude(*words, "model=m2").stderr
    assert "other data" in etude(*words, "data.train=other.jsonl").stderr

    # An older etude recorded no fingerprints.
    record = json.loads((file := Path(".out.jsonl.progress")).read_text())
    del record["identity"]["fingerprints"]
    file.write_text(json.dumps(record))
    assert "other data" in etude(*words, "data.train=other.jsonl").stderr
    assert etude(*words, "model=./m1", "data.train=./moved.jsonl").exit_code == 0
