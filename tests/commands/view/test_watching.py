"""A page that stays open while its run is killed, resumed or replaced."""

import fcntl
import json
import os
import re
import shutil
from urllib.request import urlopen

import pytest
from playwright.sync_api import expect

from etude.runs.folder import RunFolder

from browsing import at, served

NOON = 1_700_049_600  # on 15 November 2023, in UTC
BRITISH = {"locale": "en-GB", "timezone_id": "UTC"}


def written_at(folder, time):
    for file in folder.path.iterdir():
        os.utime(file, (time, time))


def advance(folder, step, text, kind="train"):
    row = {"step": step, "group": 0, "sample": 0, "prompt": "Why?", "completion": text}
    folder.save_samples(kind, step, [row])
    folder.log({"step": step, "teacher_kl": step})


@pytest.mark.slow
def test_discarded_samples_are_replaced_and_thinned_out_ones_stay(visit, write_run):
    samples = {("train", n): [{"completion": f"old {n}"}] for n in (1, 2, 3)}
    folder = write_run("run", samples=samples)
    with served(folder.path) as url:
        page = visit(url)
        replies = page.locator(".reply")
        expect(replies).to_have_text(["old 3"])
        folder.begin(folder.stored_config(), 2)
        expect(replies).to_have_text(["old 2"])

        # The same steps and sizes, and no moment at which the page could see the folder empty.
        other = write_run("other", 2, {("train", n): [{"completion": f"new {n}"}] for n in (1, 2)})
        shutil.copytree(other.path, folder.path, dirs_exist_ok=True)
        expect(replies).to_have_text(["new 2"])

        (folder.path / "samples" / "train-000002.jsonl").unlink()
        advance(folder, 30, "later")
        expect(page.locator("figure output")).to_have_text("30")
        expect(replies).to_have_text(["new 2"])


@pytest.mark.slow
def test_a_followed_prompt_loses_the_validations_that_were_discarded(visit, write_run):
    folder = write_run("run", samples={("eval", n): [{"completion": f"old {n}"}] for n in (1, 3)})
    with served(folder.path) as url:
        page = visit(url + '#kind="eval"&step=1&follow={"group":0,"sample":0}')
        expect(page.locator(".reply")).to_have_text(["old 1", "old 3"])
        folder.begin(folder.stored_config(), 2)
        advance(folder, 3, "new 3", "eval")
        expect(page.locator(".reply")).to_have_text(["old 1", "new 3"])


@pytest.mark.slow
def test_a_search_of_every_step_takes_in_new_steps(visit, write_run):
    folder = write_run("run", samples={("train", 3): [{}]})
    with served(folder.path) as url:
        page = visit(url + '#search="needle"&everywhere=true')
        expect(page.get_by_text("No sample matches.")).to_be_visible()
        advance(folder, 4, "a needle")
        expect(page.locator(".reply")).to_have_text(["a needle"])
        expect(page.locator("#found")).to_contain_text("1 sample matches")
        expect(page.get_by_text("No sample matches.")).to_have_count(0)


@pytest.mark.slow
def test_a_run_that_is_silent_for_too_long_is_said_to_have_stopped(visit, write_run):
    slow, quick = write_run("slow"), write_run("quick")
    for folder, seconds in ((slow, 3000), (quick, 30)):
        folder.log({"step": 4, "step_time": seconds})
        written_at(folder, folder.path.stat().st_mtime - 3600)
    with served(slow.path, quick.path) as url:
        said = "^quick has probably stopped: it has written nothing since .*\\sWatching for new"
        expect(visit(url, **BRITISH).locator("#status")).to_have_text(re.compile(said))


def test_a_viewer_neither_takes_the_lock_nor_writes(write_run, monkeypatch):
    folder, taken = write_run("run"), []
    with RunFolder(folder.path).locked():
        pass  # as its training did

    def stamps():
        return {path: path.stat().st_mtime_ns for path in [folder.path, *folder.path.rglob("*")]}

    written_at(folder, NOON)
    before = stamps()
    for name in ("flock", "lockf"):
        monkeypatch.setattr(fcntl, name, lambda *call: taken.append(call))
    with served(folder.path) as url:
        assert json.load(urlopen(at(url, "overview")))["runs"][0]["steps"] == [1, 2, 3]
    assert (stamps(), taken) == (before, [])
