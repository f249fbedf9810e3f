"""A whole copy of a sharded model, which is empty until it is needed.

The sampler runs on it, so weights are gathered once a step and not once a token, and the ranks
need not finish together.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from etude.engine.device.hardware import Hardware
from etude.engine.overrides import Change, applied, override
from etude.engine.parallel import sharding


class GatheredCopy:
    def __init__(
        self, module: Any, adapter: Any, shared: Sequence[nn.Parameter], hardware: Hardware
    ) -> None:
        """Call it before `module` is sharded. Both use the `shared` parameters, which never are."""
        self._hardware, kept = hardware, {id(parameter): parameter for parameter in shared}
        named = [(name, p) for name, p in module.named_parameters() if id(p) not in kept]
        self._empty = {name: nn.Parameter(torch.empty(0), p.requires_grad) for name, p in named}
        kept |= {id(parameter): self._empty[name] for name, parameter in named}
        self.module, self.adapter = copy.deepcopy((module, adapter), kept)
        self.module.to(hardware.device)

    def for_sampling(self, sharded: nn.Module) -> Change:
        """Gather the weights on every rank, in the compute precision."""
        dtype = self._hardware.dtype
        return applied(
            override(parameter, "data", sharding.whole(sharded.get_parameter(name), dtype))
            for name, parameter in self._empty.items()
        )
