"""Mixtures of experts: see which experts each token is sent to, and send it to others.

Families score their experts in many ways, but each router makes one logit for each expert and ends
with a top-k over them. Those two calls are watched, so the rest stays the model's own code.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Route = bytes  # a token's experts, as int16 in the shape [layers, k]


def routers_of(module: Any) -> list[nn.Module]:
    """A plain linear layer is not one: its block then chooses the experts itself."""
    blocks = (block for block in module.get_decoder().modules() if hasattr(block, "experts"))
    found = (getattr(block, name, None) for block in blocks for name in ("gate", "router"))
    return [own for own in found if isinstance(own, nn.Module) and type(own) is not nn.Linear]


@dataclass
class RoutingRecord:
    """What the routers did in one forward, by layer."""

    logits: dict[int, Tensor] = field(default_factory=dict)  # [tokens, experts]
    chosen: dict[int, Tensor] = field(default_factory=dict)  # [tokens, k], before any replay
    taken: dict[int, Tensor] = field(default_factory=dict)  # and after it
    wanted: Tensor = field(default_factory=lambda: torch.zeros(0))  # the places that are trained
    # The places that the sampler has routed, and [those, layers, k].
    sampled: tuple[Tensor, Tensor] | None = None

    known: Iterable[Route | None] = ()  # for each of the wanted places, the sampler's route

    def expect(self, wanted: Sequence[int], device: torch.device) -> None:
        self.wanted = torch.tensor(wanted, device=device)
        if routes := {place: own for place, own in zip(wanted, self.known, strict=False) if own}:
            table = np.frombuffer(b"".join(routes.values()), np.int16).reshape(len(routes), -1)
            self.sampled = (
                torch.tensor([*routes], device=device),
                torch.tensor(table).to(self.wanted),
            )

    def routes(self) -> Tensor:
        """[tokens, layers × k]."""
        return torch.cat([*self.chosen.values()], 1)

    def load(self) -> Tensor:
        """[layers, experts]: how many of the trained tokens each took."""
        return torch.stack([self._hits(layer).sum(0) for layer in self.taken])

    def _hits(self, layer: int) -> Tensor:
        taken = self.taken[layer][self.wanted]
        return torch.zeros(len(taken), self.logits[layer].shape[1], device=taken.device).scatter_(
            1, taken, 1.0
        )

    def mismatches(self) -> Tensor:
        """[sampled tokens, layers]: whether the trainer would take other experts."""
        assert self.sampled is not None
        places, theirs = self.sampled
        ours = torch.stack([chosen[places] for chosen in self.chosen.values()], 1)
        return (ours.sort().values != theirs.view_as(ours).sort().values).any(-1)

    def imbalance(self, lengths: Sequence[int]) -> Tensor:
        """The Switch Transformer's loss (arXiv 2101.03961), as a sum over the trained tokens.

        As in DeepSeek-V3, an expert's share is taken within each episode, so it does not depend on
        how a batch is cut. It is k for each token when the load is even.
        """
        total = []
        for layer, logits in self.logits.items():
            wanted = F.embedding(self.wanted, logits).float().softmax(-1)
            pairs = zip(wanted.split([*lengths]), self._hits(layer).split([*lengths]), strict=True)
            total += [
                (own.sum(0) @ hits.mean(0)) * logits.shape[1] for own, hits in pairs if len(own)
            ]
        return torch.stack(total).sum() / len(self.logits)


class _Watch(TorchFunctionMode):
    def __init__(self, routed: RoutingRecord, layer: int, replay: bool) -> None:
        super().__init__()
        self._routed, self._layer, self._replay = routed, layer, replay
        self._logits: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, routed, logits = func(*args, **kwargs or {}), self._routed, self._logits
        if "linear" in func.__name__:  # torch's, or the packed one of decoding
            self._logits = result.flatten(0, -2)
        if func not in (torch.topk, Tensor.topk) or logits is None or args[0].shape != logits.shape:
            return result
        taken = chosen = result.indices
        if self._replay and routed.sampled:
            places, table = routed.sampled
            theirs = table.unflatten(1, (-1, chosen.shape[1]))[:, self._layer]
            taken = chosen.index_copy(0, places, theirs)
            result = torch.return_types.topk((args[0].gather(1, taken), taken))
        if self._layer not in routed.logits:  # a checkpointed layer runs again in backward
            routed.logits[self._layer] = logits
            routed.chosen[self._layer], routed.taken[self._layer] = chosen, taken
        return result


@dataclass(frozen=True)
class Routing:
    routers: Sequence[nn.Module] = ()  # none, if the model has none or they are not watched
    balance: float = 0.0  # the weight of the load-balancing loss
    replay: bool = False

    @contextmanager
    def recording(self, known: Iterable[Route | None] = ()) -> Iterator[RoutingRecord]:
        """Around one forward, and its backward if it has one."""
        routed = RoutingRecord(known=known)

        def watched(layer: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with _Watch(routed, layer, self.replay):
                return forward(*args, **kwargs)

        for layer, router in enumerate(self.routers):
            router.forward = partial(watched, layer, router.forward)
        try:
            yield routed
        finally:
            for router in self.routers:
                del router.forward
