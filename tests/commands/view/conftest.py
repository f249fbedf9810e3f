import re

import pytest
from playwright.sync_api import expect

from etude.runs.folder import RunFolder

from browsing import CHROMIUM, PATIENCE, chromium

expect.set_options(timeout=1000 * PATIENCE)


@pytest.fixture(scope="package")
def browser():
    if not CHROMIUM:
        pytest.skip("needs chromium on PATH")
    with chromium() as launched:
        yield launched


@pytest.fixture
def visit(browser):
    """Opens the page. In the end it has raised no error, and asked nothing of anyone else."""
    pages, trouble = [], []

    def refuse(route):
        trouble.append(route.request.url)
        route.abort()

    def go(url, **device):
        pages.append(
            page := browser.new_page(**{"viewport": {"width": 1440, "height": 900}} | device)
        )
        page.set_default_timeout(1000 * PATIENCE)
        page.on("pageerror", trouble.append)
        page.on("console", lambda m: "Content Security Policy" in m.text and trouble.append(m.text))
        page.route(re.compile(f"^(?!{re.escape(re.split('[?#]', url)[0])})"), refuse)
        page.goto(url)
        expect(page.locator("body[data-ready]")).to_be_visible()
        return page

    yield go
    for page in pages:
        page.close()
    assert not trouble


@pytest.fixture
def write_run(tmp_path):
    """Writes a run by hand. `samples` maps (kind, step) to rows, which get their step."""

    def write(name, steps=3, samples=None, **settings):
        folder = RunFolder(tmp_path / name)
        folder.begin({"format": 1, "method": "opd", "out": name, "steps": 99} | settings, 0)
        for (kind, step), rows in (samples or {}).items():
            usual = {"step": step, "group": 0, "sample": 0, "prompt": "Why?", "completion": "So."}
            folder.save_samples(kind, step, [usual | row for row in rows])
        for step in range(1, steps + 1):
            folder.log({"step": step, "teacher_kl": 1 / step, "grad_norm": 2 * step})
        return folder

    return write
