"""What a run shows: a live bar on a terminal, plain lines elsewhere, and a closing summary."""

import re
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from etude.hiding import printable
from etude.runs.best import comparable, verdict
from etude.runs.folder import RunFolder
from etude.system.files import tables_beside

_KEY: dict[str, str] = tables_beside(__file__)
_IF_ANY = ("env/failed_calls", "env/timeouts", "env/crashes")
_EXAMPLES = 4
_SHOWN = {"sample", "prompt", "completion", "reward", "truncated"}  # of a sample


def _number(name: str, value: float | None) -> str:
    if value is None:
        return "-"
    if re.fullmatch(r"(eval/)?pass@\d+", name):
        return f"{value:.1%}"
    return f"{value:.0%}" if name.endswith(("clipped_ratio", "env/crashes")) else f"{value:.4g}"


def _glance(prefix: str, *rows: Mapping[str, float]) -> dict[str, str]:
    """The last row's metrics that are worth a glance, with their short names.

    Of pass@k, that is the widest. A fault that no row has takes no room.
    """
    sizes = [int(found[1]) for key in rows[-1] if (found := re.fullmatch(r"eval/pass@(\d+)", key))]
    labels = _KEY | {f"pass@{k}": f"pass@{k}" for k in sorted(sizes)[-1:]}
    absent = [name for name in _IF_ANY if not any(row.get(prefix + name) for row in rows)]
    shown = (name for name in labels if prefix + name in rows[-1] and name not in absent)
    return {prefix + name: labels[name] for name in shown}


def _key_metrics(row: Mapping[str, float], prefix: str = "") -> str:
    labels = _glance(prefix, row)
    return "  ".join(f"{label} {_number(key, row[key])}" for key, label in labels.items())


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class Display:
    def __init__(self, *, quiet: bool = False) -> None:
        # In a notebook, plain lines, which stream as they come and need no widgets.
        self._console = Console(
            stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False,
            force_jupyter=False, force_terminal=False if "ipykernel" in sys.modules else None,
        )  # fmt: skip
        self._steps = self._step = self._first = 0
        self._started, self._seconds = time.monotonic(), 0.0
        self._eta = self._latest = self._activity = ""

    def say(self, text: str) -> None:
        self._console.print(printable(text), soft_wrap=True)

    @contextmanager
    def training(self, step: int, steps: int) -> Iterator[None]:
        self._first, self._step, self._steps = step, step, steps
        if self._console.quiet or not self._console.is_terminal:
            yield
            return
        with Live(
            get_renderable=self._bar, console=self._console, refresh_per_second=2, transient=True
        ):
            yield
        if self._latest:
            self.say(f"last step:  {self._latest}")

    def _bar(self) -> Group:
        line = Table.grid(padding=(0, 2))
        line.add_row(
            f"step {self._step}/{self._steps}",
            ProgressBar(self._steps, self._step, width=30),
            _clock(time.monotonic() - self._started),
            self._eta,
            Text(self._activity, style="dim"),
        )
        return Group(line, Text(self._latest))

    def doing(self, activity: str) -> None:
        self._activity = printable(activity)

    def show(self, row: Mapping[str, float]) -> None:
        self._step = int(row["step"])
        if "step_time" in row:
            self._seconds += row["step_time"]
            pace = self._seconds / (self._step - self._first)
            self._eta = f"ETA {_clock(pace * (self._steps - self._step))}"
            self._latest = f"{_key_metrics(row)}  {row['step_time']:.1f} s/step"
            if "updates/no_signal" in row:
                self._latest += "  (no signal: update skipped)"
            if not self._console.is_terminal:
                self.say(f"step {self._step}/{self._steps}  {self._latest}  {self._eta}")
        if held_out := _key_metrics(row, "eval/"):
            self.say(f"held-out at step {self._step}:  {held_out}")

    def summarize(self, folder: RunFolder, metric: str) -> None:
        """`metric` is `checkpoint.best`."""
        held = folder.model_step()
        rows = [row for row in comparable(folder.metrics()) if row["step"] <= held]
        if len(rows) > 1:
            ends = rows[0], rows[-1]
            self._compare(*ends)
            self._examples(*(folder.samples("eval", int(row["step"])) for row in ends))
        if said := verdict(folder, metric):
            self.say(said)
        for row in (warnings := folder.warnings()):  # which have scrolled out of sight by now
            self.say(f"Warning at step {row['step']}: {row['text']}")
        count = f", with {len(warnings)} warning{'s' * (len(warnings) > 1)}" * bool(warnings)
        self.say(f"Finished{count}. The model is in {folder.model}")

    def _compare(self, before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
        start = f"at step {before['step']}" if before["step"] else "before"
        table = Table("held-out", start, f"after {after['step']} steps", box=None)
        names = _glance("eval/", before, after)
        rewards = {key: key[13:-5] for key in after if re.fullmatch("eval/rewards/.*/mean", key)}
        if len(rewards) == 1:
            names.pop("eval/score" if "eval/score" in after else "eval/reward", None)
        for key, short in (rewards | names).items():
            numbers = (_number(key, row.get(key)) for row in (before, after))
            table.add_row(Text(printable(short)), *numbers)
        self._console.print("", table, "", sep="\n")

    def _examples(self, before: Sequence[Any], after: Sequence[Any]) -> None:
        """The first prompts, not the best ones."""
        firsts = (
            [row for row in rows if row.keys() >= _SHOWN and not row["sample"]][:_EXAMPLES]
            for rows in (before, after)
        )
        for old, new in zip(*firsts, strict=False):
            prompt = new["prompt"]
            self.say(_excerpt(prompt if isinstance(prompt, str) else prompt[-1]["content"]))
            for label, row in (("before", old), ("after ", new)):
                score = "" if row["reward"] is None else f" [{row.get('score', row['reward']):.3g}]"
                cut = " (cut off)" if row["truncated"] else ""
                self.say(f"  {label}{score}: {_excerpt(row['completion'])}{cut}")
        if after:
            self.say("")


def _excerpt(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= 240 else f"{text[:140]} … {text[-90:]}"
