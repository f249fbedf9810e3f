"""Keep hold of the last whole step, so that it can be saved whatever error ends the run."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from etude.trainer.saving import Saver

# Past these sizes a copy would slow the step. Such state is weights, which only an update changes.
_ITEMS, _ELEMENTS = 64, 4096


class LastWholeStep:
    """Its `state` shares the live weights, so it is None from an update until that step's end."""

    def __init__(self, saver: Saver) -> None:
        self._saver = saver
        self.state: dict[str, Any] | None = None

    def mark(self) -> None:
        if self._saver.method.run.step:
            state = self._saver.state()
            self.state = state | {"method": _copied(state["method"])}  # `credit` may change it

    def forget(self, *_: Any) -> None:
        self.state = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Every optimiser counts: a critic's, or one in a user's method, may step first."""
        with register_optimizer_step_pre_hook(self.forget):
            yield


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone() if value.numel() <= _ELEMENTS else value
    if isinstance(value, dict) and len(value) <= _ITEMS:
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and len(value) <= _ITEMS:
        return [*map(_copied, value)]
    return copy.copy(value)
