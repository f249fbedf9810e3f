"""Expert parallelism: each rank keeps some of a layer's experts, and tokens travel to them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from etude.engine.device.fusing import uncompiled
from etude.engine.mesh import Mesh
from etude.engine.overrides import Change, applied, computing_with, override
from etude.engine.parallel import collectives
from etude.engine.parallel.plans import base_of


def split_forward(experts: nn.Module, mesh: Mesh) -> None:
    """Give the experts the forward that suits this rank's share of them, for good."""
    experts.forward = uncompiled(partial(_forward, experts, experts.forward, mesh))


def exchange_counts(mesh: Mesh, chosen: Tensor, experts: int) -> Tensor:
    """The tokens that this rank sends and receives, on the host: [2, ranks, a rank's experts]."""
    sent = chosen.new_zeros(experts).index_add_(0, chosen, torch.ones_like(chosen))
    return torch.stack([sent, mesh.all_to_all(sent)]).view(2, mesh.size, -1).cpu()


def _forward(
    experts: nn.Module, forward: Callable[..., Tensor], mesh: Mesh, hidden_states: Tensor,
    top_k_index: Tensor, top_k_weights: Tensor,
) -> Tensor:  # fmt: skip
    """[tokens, width], and each token's experts and their weights, [tokens, k]."""
    base, chosen = base_of(experts), top_k_index.flatten()
    counts, order = exchange_counts(mesh, chosen, base.num_experts), chosen.argsort(stable=True)
    sent, received = counts.sum(-1).tolist()

    def dispatch(rows: Tensor) -> Tensor:
        if torch.is_grad_enabled() and not rows.requires_grad:  # as another rank's may
            rows = rows.requires_grad_()
        rows = collectives.all_to_all(mesh, rows, sent, received)
        # With no tokens, its weights would get no gradients, which other ranks wait for.
        return rows if len(rows) else F.pad(rows, (0, 0, 0, 1))

    tokens = dispatch(F.embedding(order // top_k_index.shape[1], hidden_states))
    weights = dispatch(top_k_weights.reshape(-1, 1).index_select(0, order))
    own = counts.shape[-1]
    numbers = torch.arange(own).repeat(mesh.size).repeat_interleave(counts[1].flatten())
    numbers = F.pad(numbers, (0, len(tokens) - len(numbers))).to(tokens.device)
    with applied(_as_whole(base, range(mesh.rank * own, (mesh.rank + 1) * own))):
        outputs = forward(tokens, numbers[:, None], weights)

    outputs = collectives.all_to_all(mesh, outputs[: sum(received)], received, sent)
    outputs = outputs.index_select(0, order.argsort()).view(*top_k_index.shape, -1)
    return outputs.sum(1).to(hidden_states.dtype)


def _as_whole(base: Any, own: range) -> Iterator[Change]:
    """Have the model's code take this rank's experts for all that there are."""
    split = {name: p for name, p in base._parameters.items() if hasattr(p, "to_local")}
    yield computing_with(base, **{name: p.to_local() for name, p in split.items()})
    yield override(base, "num_experts", len(own))
    yield override(base, "own_experts", own)  # for an adapter, which has them all
