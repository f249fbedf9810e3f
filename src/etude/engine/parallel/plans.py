"""What a mesh splits in a model's layers, going by the plans that transformers has for it."""

import inspect
import math
import re
from dataclasses import dataclass
from typing import Any

from torch import nn

from etude.engine.mesh import Mesh


def base_of(layer: nn.Module) -> Any:
    """The layer within any of LoRA's wrappers."""
    return getattr(layer, "get_base_layer", lambda: layer)()


@dataclass(frozen=True)
class Plan:
    linears: dict[nn.Module, str]  # with transformers' style for each
    experts: dict[nn.Module, list[str]]  # with the weights that have a row for each expert
    expert_degree: int

    @classmethod
    def of(cls, module: Any, mesh: Mesh) -> "Plan":
        """What the degrees do not divide is only sharded.

        Tensor parallelism, too, splits a layer's experts by their numbers.
        """
        if mesh.tensor == mesh.experts == 1:
            return cls({}, {}, 1)
        linears = {
            layer: style
            for layer, style in (planned_linears(module) if mesh.tensor > 1 else {}).items()
            if not base_of(layer).weight.shape["rowwise" in style] % mesh.tensor
        }
        experts = planned_experts(module)
        degree = math.gcd(math.lcm(mesh.experts, mesh.tensor), *map(expert_count, experts))
        return cls(linears, experts, degree) if experts and degree > 1 else cls(linears, {}, 1)

    def dim(self, linear: nn.Module) -> int:
        """Along which its weight is split."""
        return int("rowwise" in self.linears[linear])


def expert_count(experts: nn.Module) -> int:
    return int(base_of(experts).num_experts)


def _by_pattern(module: Any) -> list[tuple[str, nn.Module]]:
    """The decoder's modules, under the names that plans use."""
    decoder = {*module.get_decoder().modules()}
    named = ((re.sub(r"\.\d+\b", ".*", name), layer) for name, layer in module.named_modules())
    return [(name, layer) for name, layer in named if layer in decoder and "*" in name]


def planned_linears(module: Any) -> dict[nn.Module, str]:
    plan = module._tp_plan or {}
    return {
        layer: style
        for name, layer in _by_pattern(module)
        if re.search("colwise|rowwise", style := plan.get(name, ""))
        if type(base_of(layer)) is nn.Linear
    }


def planned_experts(module: Any) -> dict[nn.Module, list[str]]:
    """Only experts that are told each token's choices can be given other ranks' tokens.

    A rank numbers its own from 0, so any tensor of theirs that stayed whole would be misread.
    """
    plan = getattr(module, "_ep_plan", None) or {}
    stacked = [name.rpartition(".") for name, style in plan.items() if style == "grouped_gemm"]
    return {
        layer: names
        for name, layer in _by_pattern(module)
        if (names := [leaf for path, _, leaf in stacked if path == name])
        if (names := [leaf for leaf in names if getattr(base_of(layer), leaf, None) is not None])
        if {*names} == {*dict(base_of(layer).named_parameters()), *base_of(layer)._buffers}
        if len(inspect.signature(type(base_of(layer)).forward).parameters) > 3
    }
