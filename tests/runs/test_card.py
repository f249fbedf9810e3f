import shutil
import tomllib

import pytest
from huggingface_hub import ModelCard, constants
from markdown_it import MarkdownIt

import etude
from etude.commands.export import export
from etude.runs.card import write_card
from etude.runs.folder import RunFolder

import tiny

MARKUP = "<img src=x> *a* _b_ `c` [d](e) ~~f~~ \\| &amp; $g$"


def parsed(folder):
    """The card's metadata, its tables as {metric: cells}, its settings, and all its tokens."""
    card = ModelCard.load(folder / "README.md")
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(card.text)
    tables = []
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.type == "table_open":
            tables.append([])
        elif token.type == "tr_open":
            tables[-1].append([])
        elif before and before.type in ("th_open", "td_open"):
            tables[-1][-1].append("".join(child.content for child in token.children))
    [settings] = [tomllib.loads(token.content) for token in tokens if token.type == "fence"]
    return card.data, [{row[0]: row[1:] for row in table} for table in tables], settings, tokens


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    changes = {"data.holdout": 3, "eval.every": 2, "checkpoint.every": 1, "checkpoint.keep": 4}
    changes |= {"rewards": {"function": tiny.varied, "name": MARKUP}, "steps": 4}
    changes |= {"data.system": f"\n```\n---\n# {MARKUP}\n````"}
    out = tmp_path_factory.mktemp("card") / "[run](x) <b>"
    return etude.train(**tiny.settings("dr_grpo", out, **changes))


def test_the_card_has_the_results_and_the_settings(run):
    data, (held_out, training), settings, _ = parsed(run.model)
    assert data.to_dict() == {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["etude", "dr_grpo"],
    }
    assert held_out["metric"] == ["step 0", "step 4"]
    assert training["metric"] == ["step 1", "step 4"]
    for table, key, first in ((held_out, "eval/reward", 0), (training, "reward", 1)):
        expected = [run.metrics[step][key] for step in (first, 4)]
        assert [*map(float, table["reward"])] == pytest.approx(expected, rel=1e-3)
    assert settings == tomllib.loads((run.out / "config.toml").read_text("utf-8"))


def test_users_text_stays_text(run):
    _, (held_out, _), _, tokens = parsed(run.model)
    assert f"rewards/{MARKUP}/mean" in held_out
    assert tokens[1].children[0].content == "[run](x) <b>"
    inline = {child.type for token in tokens for child in token.children or ()}
    assert inline == {"text", "code_inline"}
    assert sum(token.tag == "h1" for token in tokens) == 2
    assert "html_block" not in {token.type for token in tokens}


def test_an_export_is_described_as_of_its_own_step(run, tmp_path):
    checkpoint = run.out / "checkpoints" / "step-000003"
    export(checkpoint, tmp_path / "third")
    _, (held_out, training), _, _ = parsed(tmp_path / "third")
    assert (held_out["metric"], training["metric"]) == (["step 0", "step 2"], ["step 1", "step 3"])

    export(shutil.copytree(checkpoint, tmp_path / "checkpoints" / "step-000003"), tmp_path / "bare")
    assert (tmp_path / "bare" / "model.safetensors").is_file()
    assert not (tmp_path / "bare" / "README.md").exists()


def test_only_names_from_the_hub_are_in_the_metadata(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    for repo, file in (("models--org--base", "config.json"), ("datasets--org--sums", "README.md")):
        for name, text in (("refs/main", "abc"), (f"snapshots/abc/{file}", "")):
            (path := tmp_path / "cache" / repo / name).parent.mkdir(parents=True)
            path.write_text(text)
    folder = RunFolder(tmp_path / "run")

    def metadata(model, *sources, name="set"):
        data = {"train": {f"{n}_{name}": {"path": path} for n, path in enumerate(sources)}}
        folder.begin({"format": 1, "method": "mine.py:Mine", "model": model, "data": data}, 0)
        write_card(tmp_path, folder, 0)
        data = parsed(tmp_path)[0]
        return data.base_model, data.datasets, data.tags

    assert metadata("org/base", "org/sums", "data/sums") == ("org/base", ["org/sums"], ["etude"])
    assert metadata("org/base", "org/sums", name="answer_key") == ("org/base", None, ["etude"])
    assert metadata("runs/sft", "/a/*.jsonl", "addition", "<rows>") == (None, None, ["etude"])
