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

from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from etude.engine.device.fusing import uncompiled
from etude.engine.mesh import Mesh
from etude.engine.overrides import Change, applied, computing_with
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
    """Whether it takes nothing but the tokens, and the plan keeps its whole middle split."""
    covered = {*block.parameters()} == {p for layer in styles for p in layer.parameters()}
    alone = len(inspect.signature(block.forward).parameters) == 1
    return covered and alone and {*styles.values()} == {"colwise", "rowwise"}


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
