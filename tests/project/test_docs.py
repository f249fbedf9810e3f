"""The manual is short, its settings are as the code has them, and its example method trains."""

import re
import runpy
from pathlib import Path
from typing import Literal

import pytest

import etude
from etude.config.catalog import METHODS, REWARDS
from etude.config.section import Section, keys_of
from etude.config.tables.top import Settings

import tiny

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(DOCS.parent / "scripts" / "settings-page"))


class Described(Section):
    rate: float = 1e-5
    """How fast."""
    shape: Literal["flat", "round"] = "round"
    """Its outline."""
    size: int | None = None
    """How many. Default: all."""


class Undescribed(Described):
    size: int = 1


def test_the_settings_page_is_current(script):
    text = (DOCS / "settings.md").read_text("utf-8")
    assert text == script["page"](), "Run scripts/settings-page."
    built_in = [*METHODS.values(), *REWARDS.values()]
    kinds = [Settings, *(each.load().Settings for each in built_in)]
    names = {key.rpartition(".")[2] for kind in kinds for key in keys_of(kind)}
    listed = re.findall(r"^- (`.*?`)(?: \(|: See )|^### `\[(\w+)", text, re.MULTILINE)
    assert names <= {*re.findall(r"\w+", str(listed))}


def test_a_setting_needs_a_description_of_its_own(script):
    assert script["keys"]("A", Described, seen := {}).splitlines()[2:] == [
        "- `rate` (1e-5): How fast.",
        "- `shape` (`round`; choose from `flat`, `round`): Its outline.",
        "- `size` (all): How many.",
    ]
    assert script["keys"]("B", Described, seen).endswith("- `rate`, `shape`, `size`: See [A](#a).")
    with pytest.raises(SystemExit, match=r"Describe Undescribed\.size"):
        script["keys"]("C", Undescribed, {})


def test_the_example_method_trains_and_resumes_from_its_own_file(tmp_path):
    example = DOCS.parent / "examples" / "reinforce.py"
    code = example.read_text("utf-8")
    assert len(code.splitlines()) < 60
    assert code[code.index("import etude") :] in (DOCS / "own-method.md").read_text("utf-8")

    def train(out, steps):
        changes = {"rewards": tiny.varied, "reinforce.momentum": 0.5, "steps": steps}
        return etude.train(**tiny.settings(f"{example}:Reinforce", tmp_path / out, **changes))

    train("parts", 2)
    parts, whole = train("parts", 4), train("whole", 4)
    assert whole.metrics[0]["baseline"] == pytest.approx(0.5 * whole.metrics[0]["reward"])
    assert all(row["grad_norm"] > 0 for row in whole.metrics)
    weights = [(run.model / "model.safetensors").read_bytes() for run in (parts, whole)]
    assert weights[0] == weights[1]
