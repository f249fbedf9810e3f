"""One optimiser step: gradients, clipping, AdamW and its schedule."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import torch

from etude.config.tables import OptimSettings
from etude.engine import ranks
from etude.engine.model.forward import Model, heads_at_hand
from etude.engine.parallel import sharding
from etude.engine.update.gradients import Objective, accumulate
from etude.episode import Group
from etude.errors import TrainingError
from etude.metrics import Metrics

log = logging.getLogger(__name__)

MAX_NON_FINITE_IN_A_ROW = 5
_MOMENTS = ("exp_avg", "exp_avg_sq")


def schedule(settings: OptimSettings, step: int, steps: int) -> float:
    """The learning rate's multiplier at `step`, counted from 0. No step is wasted at 0."""
    if step < settings.warmup_steps:
        return (step + 1) / settings.warmup_steps
    progress = (step - settings.warmup_steps) / (steps - settings.warmup_steps)
    if settings.decay == "cosine":
        return (1 + math.cos(math.pi * progress)) / 2
    return 1 - progress if settings.decay == "linear" else 1.0


class Optimizer:
    def __init__(
        self,
        policy: Model,
        settings: OptimSettings,
        extra_groups: Sequence[dict[str, Any]] = (),
        frozen: Sequence[Model] = (),
    ) -> None:
        """`extra_groups` are a method's own parameters; losses may use the heads of `frozen`."""
        self._policy, self._settings, self._frozen = policy, settings, frozen
        trained = [p for p in policy.module.parameters() if p.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in trained if p.dim() > 1]},
            {"params": [p for p in trained if p.dim() <= 1], "weight_decay": 0.0},
            *extra_groups,
        ]
        self._adamw = torch.optim.AdamW(
            groups, settings.lr, settings.betas, settings.eps, settings.weight_decay, fused=True
        )
        self._peaks = [group["lr"] for group in self._adamw.param_groups]
        self._parameters = [p for group in self._adamw.param_groups for p in group["params"]]
        self._non_finite = 0

    def set_step(self, step: int, steps: int) -> float:
        """Set, and return, the learning rate for a step of the loop."""
        factor = schedule(self._settings, step, steps)
        for group, peak in zip(self._adamw.param_groups, self._peaks, strict=True):
            group["lr"] = peak * factor
        return self._settings.lr * factor

    def update(self, objective: Objective, groups: Sequence[Group], metrics: Metrics) -> None:
        norm = self.compute_gradients(objective, groups, metrics)
        if norm is None:  # momentum alone would still move the weights
            metrics.tally("updates/no_signal", 1)
            metrics.add("grad_norm", 0.0)
        elif not torch.isfinite(norm):
            self._skip(metrics)
        else:
            if limit := self._settings.max_grad_norm:
                self._clip(limit / (float(norm) + 1e-6))
            self._adamw.step()
            self._policy.version += 1
            self._non_finite = 0
            metrics.add("grad_norm", float(norm))
        self._adamw.zero_grad()

    def compute_gradients(
        self, objective: Objective, groups: Sequence[Group], metrics: Metrics
    ) -> torch.Tensor | None:
        """Fill every `.grad` and return their norm, or None if no rank had any signal."""
        while True:
            try:
                with heads_at_hand(self._frozen), torch.enable_grad():  # users' code may not
                    ran = accumulate(self._policy, objective, groups, metrics)
                return sharding.total_gradient_norm(self._parameters) if ran else None
            except torch.OutOfMemoryError:
                self._halve_budget()
            # Outside the handler, where the traceback no longer holds the activations.
            self._adamw.zero_grad()
            torch.cuda.empty_cache()

    def _halve_budget(self) -> None:
        half = self._policy.token_budget // 2
        if ranks.world_size() > 1:
            raise TrainingError(f"Out of memory. Resume with optim.token_budget={max(half, 1)}.")
        if half < 16:
            raise torch.OutOfMemoryError("A single episode does not fit.")
        log.warning("Out of memory; redoing the update with a token budget of %d.", half)
        self._policy.token_budget = half

    def _clip(self, factor: float) -> None:
        if factor < 1:
            for parameter in self._parameters:
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)

    def _skip(self, metrics: Metrics) -> None:
        metrics.tally("updates/non_finite", 1)
        self._non_finite += 1
        log.warning("The gradient is not finite, so this update is skipped.")
        if self._non_finite >= MAX_NON_FINITE_IN_A_ROW:
            wider = ", or use precision=fp32" * (self._policy.hardware.precision != "fp32")
            raise TrainingError(
                f"The gradient was not finite in {self._non_finite} updates in a row. "
                f"Lower optim.lr{wider}."
            )

    def state_dict(self) -> dict[str, Any]:
        moments = self._adamw.state_dict()["state"]
        # Before the first step too, so that a checkpoint's shards have somewhere to go.
        for number, parameter in enumerate(self._parameters):
            if sharding.is_shard(parameter) and number not in moments:
                moments[number] = {name: torch.zeros_like(parameter) for name in _MOMENTS}
                moments[number]["step"] = torch.zeros(())
        return {
            "moments": moments,
            "version": self._policy.version,
            "non_finite": self._non_finite,
            "token_budget": self._policy.token_budget,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for number, own in state["moments"].items():
            parameter = self._parameters[number]
            for name in _MOMENTS if sharding.is_shard(parameter) else ():
                if not sharding.is_shard(saved := own[name]):  # from a checkpoint of format 1
                    own[name] = torch.empty_like(parameter)
                    sharding.assign(own[name], saved)
        self._adamw.load_state_dict({**self._adamw.state_dict(), "state": state["moments"]})
        self._policy.version, self._non_finite = state["version"], state["non_finite"]
        if not self._settings.token_budget:  # the planned one is less on smaller hardware
            self._policy.token_budget = min(self._policy.token_budget, state["token_budget"])
