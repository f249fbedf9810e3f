"""Tensor parallelism: each rank keeps a slice of a linear layer, and all ranks' tokens visit it.

Between such layers a rank has only its own tokens, as in Megatron's sequence parallelism. So each
layer looks to the model like a plain one, and heads, norms and sinks need no care. transformers'
own forwards for its plans are not used, as they give every rank all the tokens, and know nothing
of etude's LoRA.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from etude.engine.device.fusing import uncompiled
from etude.engine.mesh import Mesh
from etude.engine.overrides import Change, applied, computing_with, override
from etude.engine.parallel import collectives
from etude.engine.parallel.plans import Plan, base_of


def split_forwards(module: nn.Module, plan: Plan, mesh: Mesh) -> None:
    """Give the plan's linear layers the forwards that suit their slices, for good."""
    dims, latest = {x: plan.dim(x) for x in plan.linears}, WeakTensorKeyDictionary()

    def gather(tokens: Tensor) -> Tensor:
        """Once for the queries, the keys and the values."""
        if tokens not in latest:
            latest.clear()
            latest[tokens] = collectives.all_gather(mesh, tokens.flatten(0, -2))
        gathered: Tensor = latest[tokens]
        return gathered

    def by_columns(tokens: Tensor) -> Tensor:
        return collectives.split_by_columns(mesh, tokens.flatten(0, -2))

    summed = partial(collectives.reduce_scatter, mesh)
    around = [(gather, partial(collectives.split_by_rows, mesh)), (by_columns, summed)]
    for block in module.modules():
        layers = [layer for layer in block.children() if layer in dims]
        for layer in layers:
            layer.forward = uncompiled(partial(_product, layer, layer.forward, dims[layer], mesh))
        if layers and _is_mlp(block, {layer: plan.linears[layer] for layer in layers}):
            _wrap(block, gather, summed)  # so that its wide middle never travels
        else:
            for layer in layers:
                _wrap(layer, *around[dims[layer]])


def _is_mlp(block: nn.Module, styles: Mapping[nn.Module, str]) -> bool:
    """Whether it takes nothing but the tokens, and its whole middle can stay split."""
    covered = {*block.parameters()} == {p for layer in styles for p in layer.parameters()}
    alone = len(inspect.signature(block.forward).parameters) == 1
    planned = {*styles.values()} == {"colwise", "rowwise"}
    return covered and alone and planned and _adds_up(block, styles)


def _adds_up(block: nn.Module, styles: Mapping[nn.Module, str]) -> bool:
    """Whether its output is a sum over slices of its middle, tried with small random weights.

    It is not if it takes statistics of the middle, as Gemma 3n does, whatever the plan says.
    """
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0), device="cpu")
    tokens, weights = random(1, 4, 8), {layer: random(16, 8) for layer in styles}

    def output(middle: slice) -> Any:
        own = {x: w[middle].T if styles[x] == "rowwise" else w[middle] for x, w in weights.items()}
        with applied(override(x, "forward", partial(F.linear, weight=w)) for x, w in own.items()):
            return block(tokens)

    return torch.allclose(output(slice(16)), output(slice(8)) + output(slice(8, 16)), atol=1e-3)


def _wrap(
    layer: nn.Module, before: Callable[[Tensor], Tensor], after: Callable[[Tensor], Tensor]
) -> None:
    forward, before, after = layer.forward, uncompiled(before), uncompiled(after)
    layer.forward = lambda x: after(forward(before(x))).unflatten(0, x.shape[:-1])


def _product(
    layer: nn.Module, forward: Callable[[Tensor], Tensor], dim: int, mesh: Mesh, inputs: Tensor
) -> Tensor:
    """This rank's outputs or, where the inputs are split, its term of all the outputs."""
    with applied(_own_slices(layer, dim, mesh)):
        return forward(inputs)


def _own_slices(layer: Any, dim: int, mesh: Mesh) -> Iterator[Change]:
    """The bias and the adapter are small, so every rank has them whole."""
    base = base_of(layer)
    weight, bias = base.weight.to_local(), base.bias
    own = mesh.rank * weight.shape[dim], weight.shape[dim]
    if bias is not None:
        bias = bias * (mesh.rank == 0) if dim else bias.narrow(0, *own)
    yield computing_with(base, weight=weight, bias=bias)
    if layer is not base:
        factor = (layer.lora_A if dim else layer.lora_B)["default"]
        yield computing_with(factor, weight=factor.weight.narrow(dim, *own))
