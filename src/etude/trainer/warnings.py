"""Say in plain words, once, when the metrics show a run going wrong."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from statistics import fmean

from etude.methods.method import Method
from etude.runs.best import setup_of

Row = Mapping[str, float]

_WINDOW = 5  # steps that a sign must last


@contextmanager
def kept_warnings(keep: Callable[[str], None]) -> Iterator[None]:
    """Give `keep` whatever tools, environments, agents and rewards are warned of meanwhile."""

    def pass_on(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            keep(record.getMessage().removeprefix("Warning: "))
        return True

    # As a filter: with any handler, Python would no longer print the warning by default.
    with ExitStack() as stack:
        for name in [*logging.root.manager.loggerDict]:
            if name.startswith(("etude.rollouts.", "etude.rewards.")):
                logging.getLogger(name).addFilter(pass_on)
                stack.callback(logging.getLogger(name).removeFilter, pass_on)
        yield


def _mean(rows: Sequence[Row], name: str) -> float:
    """NaN, which fails every comparison, if no row has that metric."""
    values = [row[name] for row in rows if row.get(name) is not None]
    return fmean(values) if values else math.nan


class Warnings:
    def __init__(self, method: Method, steps: int, validated: int) -> None:
        """`validated` counts validation's prompts."""
        self._method, self._validated, self._window = method, validated, min(_WINDOW, steps)
        # Only the first step is sure to be of a sound model: a run can diverge in one update.
        self._first: list[Row] = []
        self._recent: list[Row] = []
        self._best: dict[tuple[int, str], Row] = {}  # validations, by their setup and a metric
        self._said: set[str] = set()

    def see(self, row: Row) -> list[str]:
        """What is newly wrong, given the next row of metrics."""
        if "step_time" in row:
            self._first = self._first or [row]
            self._recent = [*self._recent, row][-self._window :]
        found = [*self._training()] if len(self._recent) == self._window else []
        new = {
            kind: text for kind, text in [*found, *self._held_out(row)] if kind not in self._said
        }
        self._said.update(new)
        return [*new.values()]

    def _training(self) -> Iterator[tuple[str, str]]:
        first, recent, method = self._first, self._recent, self._method
        start, now = _mean(first, "loss"), _mean(recent[1:], "loss")
        if not method.samples and now > 2 * start + 2:  # other losses need not fall, or be over 0
            yield "loss", (
                f"The loss has risen from {start:.3g} to {now:.4g}, so training has diverged. "
                "Start again with a lower optim.lr."
            )  # fmt: skip
        if all(row.get("grad_norm") == 0 and "updates/no_signal" not in row for row in recent):
            yield "gradient", (
                "The gradient is exactly 0, so the model learns nothing. Check that the loss "
                "depends on the weights that are trained."
            )  # fmt: skip
        if method.compares_samples and (tied := _mean(recent, "frac_reward_zero_std")) > 0.6:
            yield "signal", (
                f"In {tied:.0%} of recent groups every sample has the same score, so they teach "
                "nothing. Raise sample.group_size, or use prompts that the model solves only "
                "sometimes."
            )  # fmt: skip
        if (active := _mean(recent, "sdpo/active")) < 0.4:
            yield "signal", (
                f"Only {active:.0%} of recent samples had a demonstration or feedback, and the "
                "rest teach nothing. Raise sample.group_size, or use a reward that gives feedback."
            )  # fmt: skip
        if (cut := _mean(recent, "completions/clipped_ratio")) > 0.5:
            others = ", env.max_turns or env.max_tokens" * method.settings.env.active
            yield "length", (
                f"{cut:.0%} of recent samples hit the length limit. Unless that is meant, raise "
                f"sample.max_new_tokens{others}."
            )  # fmt: skip
        start, now = _mean(first, "env/calls"), _mean(recent, "env/calls")
        if start >= 0.5 and now < 0.1 * start:
            yield "calls", (
                f"Calls have fallen from {start:.2g} an episode to {now:.2g}. Unless that is "
                "meant, check that the tools work, and that the reward cannot be had without them."
            )  # fmt: skip
        start, now = _mean(first, "entropy"), _mean(recent, "entropy")
        if now < 0.2 * start:
            bonus = "entropy_coef" in type(method.options).model_fields
            yield "entropy", (
                f"Entropy has collapsed from {start:.2g} to {now:.2g}, so samples hardly differ. "
                f"Lower optim.lr{f', or set {method.name}.entropy_coef' * bonus}."
            )  # fmt: skip
        if now > 3 * start + 2:
            yield "entropy", (
                f"Entropy has shot up from {start:.2g} to {now:.2g}, so samples are turning to "
                "noise. Start again with a lower optim.lr."
            )  # fmt: skip
        if (gap := _mean(recent, "sampling/sampling_logp_difference/mean")) > 0.1:
            yield "sampler", (
                f"The sampler's log-probs differ from the trainer's by {gap:.2g} a token, so the "
                "samples are off-policy. Check precision, sample.importance_cap and vllm.ahead."
            )  # fmt: skip
        if (kl := _mean(recent, "kl")) > 1:
            yield "kl", (
                f"The KL to the reference has run away, to {kl:.2g} a token. Raise its weight in "
                f"[{method.name}], or lower optim.lr."
            )  # fmt: skip
        start, now = _mean(first, "teacher_kl"), _mean(recent, "teacher_kl")
        if now > 2 * start + 0.2:
            yield "kl", (
                f"The KL to the teacher has run away, from {start:.2g} to {now:.2g}. "
                "Lower optim.lr."
            )  # fmt: skip

    def _held_out(self, row: Row) -> Iterator[tuple[str, str]]:
        score = "eval/score" if "eval/score" in row else "eval/reward"
        for name in ("eval/loss", "eval/teacher_kl", score):
            if math.isnan(now := _mean([row], name)):
                continue
            best = self._best.setdefault((setup_of(row), name), row)
            if name == score:
                spread = math.hypot(*(each.get("eval/reward_std") or 0 for each in (best, row)))
                worse_by, margin = best[name] - now, 2 * spread / math.sqrt(self._validated)
            else:
                worse_by, margin = now - best[name], 0.5 * best[name] + 0.2
            if worse_by < 0:
                self._best[setup_of(row), name] = row
            elif worse_by > margin:
                yield name, (
                    f"{name} has {'fallen' if name == score else 'risen'} from {best[name]:.3g} at "
                    f"step {best['step']} to {now:.4g}. Lower optim.lr. If training's own figures "
                    "still improve, the model is overfitting or gaming a reward, so lower steps."
                )  # fmt: skip
