"""A whole copy of a sharded model, which is empty until it is needed.

The sampler runs on it, so weights are gathered once a step and not once a token, and the ranks
need not finish together.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from etude.engine.device.hardware import Hardware
from etude.engine.parallel import sharding


class GatheredCopy:
    def __init__(
        self, module: Any, adapter: Any, shared: Sequence[nn.Parameter], hardware: Hardware
    ) -> None:
        """Made before `module` is sharded. The `shared` parameters never are."""
        self._hardware, kept = hardware, {id(parameter): parameter for parameter in shared}
        named = [(name, p) for name, p in module.named_parameters() if id(p) not in kept]
        self._slots = {name: nn.Parameter(torch.empty(0), p.requires_grad) for name, p in named}
        kept |= {id(parameter): self._slots[name] for name, parameter in named}
        self.module, self.adapter = copy.deepcopy((module, adapter), kept)
        self.module.to(hardware.device)

    def for_sampling(self, sharded: nn.Module) -> AbstractContextManager[None]:
        """In the precision of the work."""
        dtype = self._hardware.dtype
        return self._filled(sharded, lambda weight: sharding.whole(weight, dtype))

    def for_saving(self, sharded: nn.Module) -> AbstractContextManager[None]:
        """In the host memory of rank 0 alone."""

        def fetch(weight: Tensor) -> Tensor:
            whole = sharding.whole(weight)
            return whole.new_empty(0) if self._hardware.mesh.rank else whole.cpu()

        return self._filled(sharded, fetch)

    @contextmanager
    def _filled(self, sharded: nn.Module, fetch: Callable[[Tensor], Tensor]) -> Iterator[None]:
        try:
            for name, slot in self._slots.items():
                slot.data = fetch(sharded.get_parameter(name))
            yield
        finally:
            for slot in self._slots.values():
                slot.data = torch.empty(0)
