"""No secret reaches the file or the server's answers."""

import gzip
import json
import re
from base64 import b64decode
from urllib.parse import urlsplit
from urllib.request import urlopen

import pytest
from playwright.sync_api import expect

import etude
from etude.episode import Episode, Score, Task
from etude.runs.card import write_card
from etude.runs.folder import RunFolder, json_line
from etude.runs.samples import sample_rows

import tiny
from browsing import as_file, at, served
from chatting import chat

# Each has "zq" in it, and nothing else here has.
REWARD = {
    "name": "mine.py:grade",
    "api_key": "zq-key",
    "password": "zq pass/word",
    "server": "https://me:zqlogin@grader.test/hook/zq0123456789?s=zq-in-query",
    "headers": {"Authorization": "Bearer zqbearer"},
    "pin_secret": 98765432,
    "style": "step-by-step",
    "stop_token": "Therefore",
}
QUOTES = [
    "zq-key", "zq pass/word", "zq%20pass%2Fword", REWARD["server"], "zqlogin", "zq0123456789",
    "zqbearer", "zq-environment", "zq-named-variable", "https://you:zq/1@other.test/",
    "failed with url: /v1?x=1&access_token=zq", "Authorization: Bearer zq12345678",
]  # fmt: skip
TEXT = " , ".join(QUOTES)


@pytest.fixture
def leaky(write_run, monkeypatch):
    monkeypatch.setenv("OTHER_TOKEN", "zq-environment")
    monkeypatch.setenv("JUDGE", "zq-named-variable")
    row = dict.fromkeys(("system", "completion", "answer", "teacher_prompt", "zq-key"), TEXT)
    row |= {"prompt": [{"role": "user", "content": TEXT}], "trace": {"calls": [TEXT]}}
    row |= {"feedback": {"grade": f"{TEXT} https://other.test/?s=zq"}}
    tokens = {"text": [*TEXT], "teacher_tokens": [[c] for c in TEXT], "opening": TEXT}
    cut = {"text": [*TEXT[:3], *TEXT[-3:]], "left_out": [3, len(TEXT) - 3]}  # within two secrets
    rows = [row | {"per_token": tokens}, row | {"sample": 1, "per_token": cut}]
    judge = {"name": "judge", "api_key_env": "JUDGE", "url": "https://zq.test/v1"}
    data = {"train": "https://data.test/a.jsonl?sig=zq", "system": "The key is zq-key."}
    samples = {("train", 3): rows, ("eval", 3): rows}
    folder = write_run("run", samples=samples, model="m", rewards=[REWARD, judge], data=data)
    folder.log({"step": 4, "step_time": 1, "eval/rewards/zq-key/mean": 1})
    folder.warn(4, f"The reward failed: {TEXT}")
    return folder


def unpacked(file):
    packed = re.findall(r'id="packed/([^"]+)">([^<]*)<', file.read_text("utf-8"))
    return {path: json.loads(gzip.decompress(b64decode(text))) for path, text in packed}


def leaks(answers):
    """Tokens are joined up, as a reader would."""
    text = re.sub(r'"\]?, \[?"', "", json.dumps(answers))
    return re.findall(".{0,20}(?:zq|98765432).{0,20}", text)


@pytest.mark.slow
def test_secrets_are_hidden_in_the_file_on_the_server_and_on_the_page(leaky, visit, write_run):
    other = write_run("other", rewards=[REWARD | {"api_key": "zq-other"}])
    other.log({"step": 4, "step_time": 1})
    url = as_file(leaky, other)
    in_file = unpacked(leaky.path / "page.html")
    assert {*in_file} == {"overview", "samples/0/train/3", "samples/0/eval/3"}
    for run in in_file["overview"]["runs"]:
        run["metrics"] = [*run["metrics"]]  # base64 could spell anything
    assert leaks(in_file) == []
    with served(leaky.path, other.path) as server:
        answers = {path: json.load(urlopen(at(server, path))) for path in in_file}
    for run in answers["overview"]["runs"]:
        run["metrics"] = [*run["metrics"]]
    assert leaks(answers) == []

    page = visit(url)
    assert leaks(page.locator("main, #warnings").all_text_contents()) == []
    expect(page.locator("#warnings")).to_contain_text("The reward failed: <hidden> , <hidden> ,")
    expect(page.locator("#settings")).to_contain_text('"api_key": "<hidden>"')
    expect(page.locator(".reply").last).to_contain_text("/v1?x=1&access_token=<hidden>")


@pytest.mark.slow
def test_a_judges_refusal_does_not_show_the_address_that_the_settings_hide(visit, tmp_path):
    def verdict(asked, _):
        return (400, "That is too long.") if "0+1?" in asked else "Score: 7"

    given = {"steps": 1, "data.train": tiny.ROWS[:3], "sample.group_size": 2}
    with chat(verdict) as url:
        judge = {"name": "judge", "url": url, "model": "wise"}
        run = etude.train(**tiny.settings("grpo", tmp_path, rewards=[judge], **given))
    page = visit(as_file(RunFolder(run.out)))
    expect(page.locator("#settings")).to_contain_text('"url": "<hidden>"')
    refused = page.locator(".group", has_text="0+1?")
    expect(refused.locator("aside").first).to_contain_text(re.compile("refused.*is too long"))
    expect(refused.get_by_text("not scored")).to_have_count(2)
    shown = page.locator("main, #warnings").all_text_contents()
    assert urlsplit(url).hostname not in json.dumps([shown, unpacked(run.out / "page.html")])


def test_a_hidden_setting_still_differs_and_a_models_own_words_stay(write_run):
    words = "Therefore, step-by-step: see https://video.test/watch?v=abc or mail me@home.test."
    samples = {("train", 3): [{"completion": words}]}
    runs = [write_run(key, samples=samples, rewards=[REWARD | {"api_key": key}]) for key in "ab"]
    as_file(*runs)
    answers = unpacked(runs[0].path / "page.html")
    assert answers["samples/0/train/3"][0]["completion"] == words
    assert answers["overview"]["differing"] == ["rewards"]


def test_the_model_card_hides_them_too(leaky, tmp_path):
    write_card(tmp_path, leaky, 4)
    assert "rewards/&#60;hidden&#62;/mean" in (card := (tmp_path / "README.md").read_text("utf-8"))
    assert leaks(card) == []


def test_the_environments_keys_are_never_saved_as_a_viewer_may_lack_them(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADER_API_KEY", key := "zq-environment")
    monkeypatch.setenv("REPLY_KEY", "completion")  # a column's name, and no secret
    episode = Episode(Task("Why?"))
    episode.append(tiny.tokenizer().encode(f"a {key}.", add_special_tokens=False), trainable=True)
    # A long feedback is cut in the middle of the key.
    episode.text, episode.scores = f"a {key}.", {"g": Score(0, "x" * 3_995 + key + "x" * 9_000)}
    [row] = sample_rows(tiny.loop("grpo", tmp_path).run, [episode])
    assert leaks(json.loads(json_line(row))) == []
    assert "".join(row["per_token"]["text"]) == row["completion"] == "a <hidden>."
