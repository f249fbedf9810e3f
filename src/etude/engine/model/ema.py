"""A second set of the policy's trained weights, which runs in the policy's own modules."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from etude.engine.device.rounding import nearest, round_weights
from etude.engine.model.forward import Model
from etude.engine.parallel import sharding


class EmaWeights:
    """It starts as the policy is now. With LoRA it holds the adapter alone.

    Like the weights that it follows it is fp32: in bf16, a slow average would never move.
    """

    def __init__(self, policy: Model) -> None:
        self._policy = policy
        self._trained = [p for p in policy.module.parameters() if p.requires_grad]
        self.weights = [parameter.detach().clone() for parameter in self._trained]
        self.model = copy.copy(policy)
        self.model.mode, self.model.casts = self._swapped, None
        # Losses use this head beside the policy's, so if it is trained it needs a layer of its own.
        own = {id(p): weight for p, weight in zip(self._trained, self.weights, strict=True)}
        linear, self._head = policy.head.linear, nn.Linear(1, 1, bias=False, device="meta")
        named = linear.named_parameters() if linear else ()
        self._head_weights = {name: own[id(p)] for name, p in named if id(p) in own}
        if self._head_weights:
            self.model.head = replace(policy.head, linear=self._head)
        if low := policy.head.adapter:
            # Aliases, which stay the average's while the weights themselves are swapped.
            down, up = (own[id(part)].detach() for part in (low.down, low.up))
            self.model.head = replace(policy.head, adapter=low._replace(down=down, up=up))
        self._gather_head()

    def _gather_head(self) -> None:
        for name, weight in self._head_weights.items():
            whole = sharding.whole(weight, self.model.hardware.dtype)
            setattr(self._head, name, nn.Parameter(whole, requires_grad=False))

    @contextmanager
    def _swapped(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for number, (parameter, weight) in enumerate(zip(self._trained, self.weights, strict=True)):
            if sharding.is_shard(parameter):  # FSDP2 holds on to its shards' memory
                live = parameter.clone()
                parameter.copy_(weight)
                weight.copy_(live)
            else:
                parameter.data, self.weights[number] = weight, parameter.data

    @torch.no_grad()
    def follow(self, rate: float) -> None:
        """Move this share of the way to the policy."""
        for weight, parameter in zip(self.weights, self._trained, strict=True):
            weight.lerp_(parameter, rate)
        self._gather_head()

    def load(self, weights: Sequence[Tensor]) -> None:
        for weight, saved in zip(self.weights, weights, strict=True):
            sharding.assign(weight, saved)
        if self._policy.overshot:
            with self._swapped():
                round_weights(self._policy.module, nearest)
        self._gather_head()
