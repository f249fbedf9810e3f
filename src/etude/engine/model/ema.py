"""An exponential moving average of the policy's trained weights, run in the policy's module."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from etude.engine.model.forward import Model
from etude.engine.overrides import Change, applied, override
from etude.engine.parallel import sharding


class EmaWeights:
    """It starts as a copy of the policy's trained weights. With LoRA, those are the adapter's.

    It is fp32, like the weights that it follows: in bf16, a slow average would never move.
    """

    def __init__(self, policy: Model) -> None:
        self._policy = policy
        self._trained = [p for p in policy.module.parameters() if p.requires_grad]
        self.weights = [parameter.detach().clone() for parameter in self._trained]
        # Losses use this head beside the policy's, so if it is trained it needs a separate layer.
        average = {id(p): weight for p, weight in zip(self._trained, self.weights, strict=True)}
        head, self._head = policy.head, nn.Linear(1, 1, bias=False, device="meta")
        named = head.linear.named_parameters() if head.linear else ()
        self._head_weights = {name: average[id(p)] for name, p in named if id(p) in average}
        if lora := head.adapter:
            down, up = average[id(lora.down)], average[id(lora.up)]
            head = replace(head, adapter=lora._replace(down=down, up=up))
        elif self._head_weights:
            head = replace(head, linear=self._head)
        self.model = policy.view(head=head, swap_weights=self._swapped_in)
        self._gather_head()

    def _gather_head(self) -> None:
        for name, weight in self._head_weights.items():
            whole = sharding.whole(weight, self.model.hardware.dtype)
            setattr(self._head, name, nn.Parameter(whole, requires_grad=False))

    def _swapped_in(self) -> Change:
        return applied(
            _exchanged(p, weight) if sharding.is_shard(p) else override(p, "data", weight)
            for p, weight in zip(self._trained, self.weights, strict=True)
        )

    @torch.no_grad()
    def follow(self, rate: float) -> None:
        """Move this share of the way to the policy."""
        for weight, parameter in zip(self.weights, self._trained, strict=True):
            weight.lerp_(parameter, rate)
        self._gather_head()

    def load(self, weights: Sequence[Tensor]) -> None:
        for weight, saved in zip(self.weights, weights, strict=True):
            sharding.assign(weight, saved)
        self._gather_head()


@contextmanager
def _exchanged(shard: Tensor, other: Tensor) -> Iterator[None]:
    """Exchange two tensors' values by copying, as FSDP2 holds on to its shards' memory."""

    @torch.no_grad()
    def exchange() -> None:
        previous = shard.clone()
        shard.copy_(other)
        other.copy_(previous)

    exchange()
    try:
        yield
    finally:
        exchange()
