"""Collectives and FSDP2. In a single process every function here is trivial."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

T = TypeVar("T")


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    values = [value] * world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def equalize(batches: list[list[T]]) -> list[list[T]]:
    """Pad with empty micro-batches: a rank that ran fewer than the others would hang them."""
    return batches + [[] for _ in range(max(gather(len(batches))) - len(batches))]


def shard(root: nn.Module, layers: Iterable[nn.Module], device: torch.device) -> None:
    """Shard each layer, and the rest (embeddings, final norm, head) as the root's one group."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (world_size(),))
    for module in [*layers, root]:
        sharded: Any = fully_shard(module, mesh=mesh, reshard_after_forward=module is not root)
        # Losses are already divided by a count over all ranks, so gradients add. FSDP2 averages.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)


def is_sharded(root: nn.Module) -> bool:
    return hasattr(root, "unshard")


@contextmanager
def gathered(root: Any) -> Iterator[None]:
    """Hold the root's own group whole."""
    if is_sharded(root):
        root.unshard()
    yield
    if is_sharded(root):
        root.reshard()


def total_gradient_norm(parameters: list[nn.Parameter]) -> Tensor:
    """Sum over ranks the gradients that FSDP2 has not summed, and return the norm of them all."""
    whole = [p for p in parameters if not hasattr(p, "full_tensor")]
    if world_size() > 1:
        for parameter in whole:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            dist.all_reduce(parameter.grad)
    norm = torch.nn.utils.get_total_norm([p.grad for p in whole if p.grad is not None])
    if shards := [p.grad for p in parameters if hasattr(p, "full_tensor") and p.grad is not None]:
        partial: Any = torch.nn.utils.get_total_norm(shards)
        of_shards = partial.full_tensor()
        norm = torch.hypot(of_shards, norm.to(of_shards.device))
    return norm
