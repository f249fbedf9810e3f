"""The manual names every setting, and its example of a method trains."""

import re
from pathlib import Path

import etude
from etude.methods.grpo import GRPOSettings
from etude.methods.opd import OPDSettings
from etude.section import keys_of
from etude.settings import Settings

import tiny

DOCS = Path(__file__).parents[1] / "docs"


def test_every_setting_is_in_the_manual():
    text = "".join(page.read_text(encoding="utf-8") for page in DOCS.glob("*.md"))
    keys = [key for kind in (Settings, OPDSettings, GRPOSettings) for key in keys_of(kind)]
    names = {key.rpartition(".")[2] for key in keys}
    assert {
        name for name in names if f"`{name}`" not in text and f"`[{name}]`" not in text
    } == set()


def test_the_example_method_trains_from_its_own_file(tmp_path):
    [code] = re.findall(r"```python\n(.*?)```", (DOCS / "methods.md").read_text("utf-8"), re.DOTALL)
    (tmp_path / "mine.py").write_text(code)
    changes = {"rewards": tiny.varied, "best.keep": 2}
    result = etude.train(**tiny.settings(f"{tmp_path}/mine.py:Best", tmp_path / "run", **changes))
    assert all(row["grad_norm"] > 0 for row in result.metrics)
    assert "keep = 2" in (result.out / "config.toml").read_text().partition("[best]")[2]
