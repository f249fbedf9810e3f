"""The settings page is as the code has it, and the manual's example of a method trains."""

import re
import runpy
from pathlib import Path

import pytest

import etude
from etude.config.catalog import METHODS, REWARDS
from etude.config.section import Section, keys_of
from etude.config.tables import Settings

import tiny

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(DOCS.parent / "scripts" / "settings-page"))


class Described(Section):
    rate: float = 1e-5
    """How fast | slow."""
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
    assert names <= {*re.findall(r"^(?:\| `|### `\[)(\w+)", text, re.MULTILINE)}


def test_a_setting_needs_a_description_of_its_own(script):
    assert script["keys_table"](Described).splitlines()[2:] == [
        "| `rate` | number | 1e-5 | How fast \\| slow. |",
        "| `size` | integer | all | How many. |",
    ]
    with pytest.raises(SystemExit, match=r"Describe Undescribed\.size"):
        script["keys_table"](Undescribed)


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
