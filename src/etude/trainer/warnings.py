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


def _mean(rows: Sequence[Row], *names: str) -> float:
    """Of the first name that the rows have. NaN, which fails every comparison, if none."""
    for name in names:
        if values := [row[name] for row in rows if row.get(name) is not None]:
            return fmean(values)
    return math.nan


class Warnings:
    def __init__(self, method: Method, steps: int, validated: int) -> None:
        """`validated` counts validation's prompts."""
        self._method, self._validated, self._window = method, validated, min(_WINDOW, steps)
        # Only the first step is sure to be of a sound model: a run can diverge in one update.
        self._first: list[Row] = []
        self._lowest: dict[str, Row] = {}  # for each held-out loss, its best validation
        self._recent: list[Row] = []
        self._best: tuple[Row, float] | None = None  # a validation, and the training score then
        self._setup = 0
        self._said: set[str] = set()

    def see(self, row: Row) -> list[str]:
        """What is newly wrong, given the next row of metrics."""
        if "step_time" in row:
            self._first = self._first or [row]
            self._recent = [*self._recent, row][-self._window :]
        found = [*self._training()] if len(self._recent) == self._window else []
        if "time/eval" in row and setup_of(row) != self._setup:
            self._setup, self._best, self._lowest = setup_of(row), None, {}
        found += [*self._validation(row), *self._held_out_loss(row)]
        new = {kind: text for kind, text in found if kind not in self._said}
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
        idle = _mean(recent, "frac_reward_zero_std")
        if method.compares_samples and idle > 0.6:
            yield "signal", (
                f"In {idle:.0%} of recent groups every sample has the same score, so they teach "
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
            settings = method.settings
            fixes = {
                "Use precision=fp32.": settings.precision != "fp32",
                "Set sample.importance_cap=2.": not settings.sample.importance_cap,
                "Turn vllm.ahead off.": settings.vllm.ahead,
            }
            yield "sampler", (
                f"The sampler's log-probs differ from the trainer's by {gap:.2g} a token, so the "
                f"samples are off-policy. {' '.join(fix for fix in fixes if fixes[fix])}".strip()
            )  # fmt: skip
        weights = [
            key for key in ("kl_reward_coef", "kl_coef", "beta") if getattr(method.options, key, 0)
        ]
        if (kl := _mean(recent, "kl")) > 1:
            weight = f"{method.name}.{weights[0]}" if weights else "the KL's weight"
            yield "kl", (
                f"The KL to the reference has run away, to {kl:.2g} a token. Raise {weight}, or "
                "lower optim.lr."
            )  # fmt: skip
        start, now = _mean(first, "teacher_kl"), _mean(recent, "teacher_kl")
        if now > 2 * start + 0.2:
            yield "kl", (
                f"The KL to the teacher has run away, from {start:.2g} to {now:.2g}. "
                "Lower optim.lr."
            )  # fmt: skip

    def _held_out_loss(self, row: Row) -> Iterator[tuple[str, str]]:
        for name in ("eval/loss", "eval/teacher_kl"):
            if math.isnan(now := _mean([row], name)):
                continue
            best = self._lowest.setdefault(name, row)
            if now < best[name]:
                self._lowest[name] = row
            elif now > 1.5 * best[name] + 0.2:
                yield name, (
                    f"{name} has risen from {best[name]:.3g} at step {best['step']} to {now:.4g}. "
                    "Lower optim.lr or, if the training loss still falls, lower steps."
                )  # fmt: skip

    def _validation(self, row: Row) -> Iterator[tuple[str, str]]:
        names = "eval/score", "eval/reward"
        if math.isnan(score := _mean([row], *names)):
            return
        training = _mean(self._recent, "score", "reward")
        if self._best is None or score > _mean(self._best[:1], *names):
            self._best = row, training
            return
        best, then = self._best
        then = _mean(self._first, "score", "reward") if math.isnan(then) else then
        spread = math.hypot(*(each.get("eval/reward_std") or 0 for each in (best, row)))
        if (peak := _mean([best], *names)) - score <= 2 * spread / math.sqrt(self._validated):
            return
        fall = (
            f"The validation score has fallen from {peak:.3g} at step {best['step']} to {score:.3g}"
        )
        if training > then:
            yield "validation", (
                f"{fall} while the training reward rose: the model is overfitting, or gaming the "
                "reward. Read the samples; lower steps, or add data."
            )  # fmt: skip
        else:
            yield "collapse", f"{fall}. Lower optim.lr."
