"""Put a model where it runs: on one device, or in shards over several, with FSDP2."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from etude.engine.device.hardware import Hardware
from etude.engine.device.rounding import cast
from etude.engine.mesh import Mesh

T = TypeVar("T")


class Root(nn.Module):
    """What FSDP2 wraps. Its forward spans the body and the head, which may share weights."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, work: Callable[[], T]) -> T:
        if is_sharded(self):
            # FSDP2 has gathered this group in bf16, but a head's gradient is a sum of many chunks.
            for parameter in self.parameters():
                if parameter.requires_grad and not is_shard(parameter):
                    parameter.grad_dtype = torch.float32
        return work()


def layers_of(module: nn.Module) -> list[nn.Module]:
    return [layer for layer in module.modules() if isinstance(layer, GradientCheckpointingLayer)]


def _device_mesh(hardware: Hardware) -> Any:
    """The axes of the mesh that FSDP2 uses."""
    from torch.distributed.device_mesh import DeviceMesh

    mesh, kind = hardware.mesh, hardware.device.type
    if not dist.is_initialized():  # offloading, in a single process
        dist.init_process_group(hardware.backend, store=dist.HashStore(), rank=0, world_size=1)
    shards: Any = mesh.part(mesh.shard).group or dist.group.WORLD
    if mesh.replicate == 1:
        return DeviceMesh.from_group(shards, kind, mesh_dim_names=("shard",))
    names = "replicate", "shard"
    grid = torch.tensor(dist.get_process_group_ranks(mesh.group))
    groups = [mesh.part(mesh.replicate, mesh.shard).group, shards]
    return DeviceMesh.from_group(groups, kind, grid.view(-1, mesh.shard), mesh_dim_names=names)


def shard(
    module: nn.Module,
    hardware: Hardware,
    dtype: torch.dtype,
    kept_whole: Iterable[nn.Parameter] = (),
    offload: bool = False,
    fill: Callable[[nn.Module], object] | None = None,
) -> Root:
    """Shard each layer, and the rest (embeddings, final norm, head) as the root's one group.

    Weights are cast and moved a layer at a time, just after `fill` has given that layer its
    values, so the model is never in memory whole. With `offload`, the shards wait in host memory.
    """
    from torch.distributed.fsdp import (
        CPUOffloadPolicy,
        MixedPrecisionPolicy,
        OffloadPolicy,
        fully_shard,
    )

    root, whole, device_mesh = Root(module), {*kept_whole}, _device_mesh(hardware)
    policy = CPUOffloadPolicy(hardware.device.type == "cuda") if offload else OffloadPolicy()
    precision = MixedPrecisionPolicy(hardware.dtype, torch.float32, cast_forward_inputs=False)
    for parameter in whole:
        parameter.data = parameter.data.to(hardware.device)
    layers = [layer for layer in layers_of(module) if not whole.issuperset(layer.parameters())]
    for part in [*reversed(layers), root]:
        if fill:
            fill(part)
        for parameter in part.parameters():
            if parameter not in whole and not is_shard(parameter):
                parameter.data = cast(parameter, dtype)
        sharded: Any = fully_shard(
            part,
            mesh=device_mesh,
            reshard_after_forward=part is not root,
            mp_policy=precision,
            offload_policy=policy,
            ignored_params=whole,
        )
        # Losses are already divided by a count over all ranks, so gradients add. FSDP2 averages.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
        if dtype != hardware.dtype:
            _cast_as_gathered(sharded, hardware.dtype)
    return root


def _cast_as_gathered(part: Any, dtype: torch.dtype) -> None:
    """Put etude's cast in place of FSDP2's biased one, through its all-gather extension.

    FSDP2 looks for the extension on each local tensor. A tensor subclass would bring it there, but
    would also reach the optimiser and the checkpoints.
    """

    def inputs(shard: Any, _mesh: object) -> Any:
        return (_cast_shard(shard, dtype),), None

    def parameter(outputs: Any, _metadata: None, _dtype: object, *, out: Any = None) -> Any:
        return (outputs[0], ()) if out is None else None  # `out` is a view of the outputs already

    group = part._get_fsdp_state()._fsdp_param_group
    for held in group.fsdp_params if group else ():
        local = held.sharded_param._local_tensor
        local.fsdp_pre_all_gather = partial(inputs, held.sharded_param)
        local.fsdp_post_all_gather = parameter
        held._init_extensions()


@torch.no_grad()
def _cast_shard(shard: Any, dtype: torch.dtype) -> Tensor:
    """This rank's rows of the whole tensor's cast, padded to as many as the first rank has."""
    mesh, local, row = shard.device_mesh, shard.to_local(), shard.shape[1:]
    rows = math.ceil(len(shard) / mesh.shape[-1])  # slicing the mesh would take 0.3 ms a tensor
    part = cast(local, dtype, mesh.get_coordinate()[-1] * rows * row.numel())
    missing = rows - len(part)
    return torch.cat([part, part.new_zeros(missing, *row)]) if missing else part


def is_sharded(root: nn.Module) -> bool:
    return hasattr(root, "unshard")


def is_shard(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def whole(tensor: Any, dtype: torch.dtype | None = None) -> Tensor:
    """The full tensor, in `dtype`. For a shard it is a collective, which casts before it sends."""
    tensor, dtype = tensor.detach(), dtype or tensor.dtype
    if not is_shard(tensor):
        return cast(tensor, dtype)
    if dtype != tensor.dtype:
        local = _cast_shard(tensor, dtype)[: len(tensor.to_local())]
        layout = {"shape": tensor.shape, "stride": tensor.stride()}
        tensor = type(tensor).from_local(local, tensor.device_mesh, tensor.placements, **layout)
    result: Tensor = tensor.full_tensor()
    return result


@torch.no_grad()
def assign(target: Any, value: Tensor) -> None:
    """Copy into a tensor. If that is a shard and `value` is not, copy this rank's part of it."""
    if is_shard(target) and not is_shard(value):
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value, target.device_mesh, target.placements, src_data_rank=None)
    target.copy_(value)


@contextmanager
def unsharded(root: Any) -> Iterator[None]:
    """Gather the root's group of weights: the embeddings, the final norm and the head."""
    root.unshard()
    try:
        yield
    finally:
        root.reshard()


def total_gradient_norm(parameters: list[nn.Parameter], peers: Mesh) -> Tensor:
    """Sum over ranks the gradients that FSDP2 has not summed, and return the norm of them all."""
    unsharded = [p for p in parameters if not is_shard(p)]
    if peers.size > 1:
        for parameter in unsharded:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            peers.all_reduce(parameter.grad)
    norm = torch.nn.utils.get_total_norm([p.grad for p in unsharded if p.grad is not None])
    if shards := [p.grad for p in parameters if is_shard(p) and p.grad is not None]:
        of_shards = whole(torch.nn.utils.get_total_norm(shards))
        norm = torch.hypot(of_shards, norm.to(of_shards.device))
    return norm
