"""The model card: a README.md with the hub's metadata, and the run's results and settings."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tomli_w
import yaml
from huggingface_hub import try_to_load_from_cache

from etude.config.catalog import METHODS
from etude.config.sharing import secrets_of, shareable
from etude.hiding import hide
from etude.runs.best import comparable
from etude.runs.folder import RunFolder

_TRAINING = re.compile(
    r"loss|accuracy|reward|score|kl_penalty|kl|teacher_kl|entropy|rewards/.*/mean"
    r"|completions/(mean_length|clipped_ratio)"
)

Rows = Sequence[Mapping[str, Any]]


def write_card(target: Path, run: RunFolder, step: int) -> None:
    """Describe the weights that `run` had after `step`."""
    if stored := run.stored_config():
        rows = [row for row in run.metrics() if row["step"] <= step]
        # A metric may be named after a setting.
        names = [*{name for row in rows for name in row}]
        shown = dict(zip(names, hide(names, secrets_of(stored)), strict=True))
        rows = [{shown[name]: value for name, value in row.items()} for row in rows]
        text = "\n\n".join(_blocks(run.path.resolve().name, shareable(stored), rows, step))
        (target / "README.md").write_text(f"{text}\n", encoding="utf-8", errors="replace")


def _blocks(name: str, settings: dict[str, Any], rows: Rows, step: int) -> Iterator[str]:
    yield f"---\n{yaml.safe_dump(_metadata(settings), sort_keys=False)}---"
    yield f"# {_text(name)}"
    adapted = bool(settings.get("lora", {}).get("rank"))
    merged = " Its LoRA adapter is merged in, and kept alone in `adapter/`."
    yield (
        f"This is {_text(settings['model'])} after {step:,} step{'s' * (step != 1)} of "
        f"{_text(settings['method'])}, trained with etude {version('etude')}. "
        "It loads with `from_pretrained`." + merged * adapted
    )
    held_out = [{"step": row["step"]} | _held_out(row) for row in comparable(rows)]
    yield "## Held-out results"
    yield _table(held_out) if held_out else "The run had no validation data."
    if trained := [row for row in rows if "step_time" in row]:
        names = ["step", *filter(_TRAINING.fullmatch, trained[-1])]
        yield "## Training"
        yield "Each column is one batch."
        yield _table([{name: row.get(name) for name in names} for row in (trained[0], trained[-1])])
    config = tomli_w.dumps(settings)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", config))])
    yield "## Settings"
    yield f"{fence}toml\n{config}{fence}"


def _metadata(settings: Mapping[str, Any]) -> dict[str, Any]:
    method, train = settings["method"], settings["data"]["train"]
    sources = [part["path"] for part in train.values()] if isinstance(train, dict) else [train]
    datasets = [name for name in sources if _on_hub(name, "dataset", "README.md")]
    metadata = {
        "library_name": "transformers",
        "pipeline_tag": "text-classification" if method == "reward_model" else "text-generation",
        "base_model": _on_hub(settings["model"], "model", "config.json") and settings["model"],
        "datasets": [*dict.fromkeys(datasets)],
        "tags": ["etude", *[method] * (method in METHODS)],
    }
    return {key: value for key, value in metadata.items() if value}


def _on_hub(name: str, kind: str, file: str) -> bool:
    """The hub refuses a card that names a folder, and `runs/sft` looks like a name of its own."""
    with suppress(ValueError, OSError):
        cached = try_to_load_from_cache(name, file, repo_type=kind)
        return cached is not None and not Path(name).exists()
    return False


def _held_out(row: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix("eval/"): row[key] for key in row if key.startswith("eval/")}


def _table(rows: Rows) -> str:
    """The first row beside the last."""
    ends = {row["step"]: row for row in (rows[0], rows[-1])}
    lines = [["metric", *(f"step {step:,}" for step in ends)], ["---", *["---:"] * len(ends)]]
    for name in sorted(rows[-1].keys() - {"step"}):
        values = (row.get(name) for row in ends.values())
        lines.append([_text(name), *("" if x is None else f"{x:.4g}" for x in values)])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _text(text: str) -> str:
    """As character references, which every Markdown reads as text, in a table's cell too."""
    markup = r"[^\w ,./-]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\."
    return re.sub(markup, lambda found: f"&#{ord(found[0])};", " ".join(text.split()))
