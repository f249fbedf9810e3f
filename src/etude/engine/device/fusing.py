"""Fuse element-wise work with `torch.compile`: norms, rotary positions and the gated product.

The regions are small and take any number of tokens, so each is compiled once for every layer and
shape. The start-up check compares the result with the plain model, and drops it if it fails.
"""

import os
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from etude.engine.overrides import Change, override
from etude.system.files import cache_folder

# With and without gradients, for one row and for many, and for each model's widths and strides.
_VARIANTS = 64
_ROTARY = "apply_rotary_pos_emb"
_GATED = {"gate_proj", "up_proj", "down_proj", "act_fn"}
_forwards: WeakKeyDictionary[nn.Module, Callable[..., Tensor] | None] = WeakKeyDictionary()


@cache
def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    # torch's default for its cache is a temporary folder, which may not outlast the job.
    if "torchinductor_" in os.environ.get("TORCHINDUCTOR_CACHE_DIR", "torchinductor_"):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_folder() / "compiled")
    return torch.compile(function, dynamic=True, fullgraph=True)


def fused_layers(module: Any) -> Iterator[Change]:
    """Replace the decoder's norms, gated MLPs and rotary function with compiled ones."""
    yield torch._dynamo.config.patch(recompile_limit=_VARIANTS)
    for layer in module.get_decoder().modules():
        if layer not in _forwards:
            _forwards[layer] = _fused_forward(layer)
        if (forward := _forwards[layer]) and "forward" not in vars(layer):
            yield override(layer, "forward", partial(forward, layer))
    # This is a global of the model's file. If it is a `partial`, another model has replaced it.
    file = sys.modules[type(module.get_decoder()).__module__]
    if (rotary := getattr(file, _ROTARY, None)) and not isinstance(rotary, partial):
        yield override(file, _ROTARY, partial(compiled(rotary)))


def _fused_forward(layer: Any) -> Callable[..., Tensor] | None:
    if {name for name, _ in layer.named_children()} == _GATED and _is_plain(layer):
        return _gated_mlp
    eps = getattr(layer, "variance_epsilon", getattr(layer, "eps", None))
    if not (type(layer).__name__.endswith("RMSNorm") and eps and hasattr(layer, "weight")):
        return None
    # Some scale by the weight, and some by one more. Feeding it known numbers tells which.
    x = torch.linspace(-1, 2, layer.weight.shape[-1], device="cpu")[None]
    weight = x[0].flip(0)
    with torch.no_grad():
        expected = torch.func.functional_call(layer, {"weight": weight}, (x,))
    for offset in (0.0, 1.0):
        if torch.allclose(expected, _norm(x, weight, eps, offset), atol=1e-5):
            return partial(_rms_norm, eps, offset)
    return None


def _is_plain(mlp: nn.Module) -> bool:
    """Whether its forward uses only its four children, and no multiplier or clamp, say."""
    return {*type(mlp).forward.__code__.co_names} == _GATED


def _norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    in_fp32 = x.float()
    scaled = in_fp32 * (in_fp32.square().mean(-1, keepdim=True) + eps).rsqrt()
    return (scaled * (offset + weight.float())).to(x.dtype)


def _gated(activation: nn.Module, gate: Tensor, up: Tensor) -> Tensor:
    product: Tensor = activation(gate) * up
    return product


def _rms_norm(eps: float, offset: float, layer: Any, x: Tensor) -> Tensor:
    return _call_recomputable(_norm, x.flatten(0, -2), layer.weight, eps, offset).view(x.shape)


def _gated_mlp(layer: Any, x: Tensor) -> Any:
    gate, up = layer.gate_proj(x), layer.up_proj(x)
    product = _call_recomputable(_gated, layer.act_fn, gate.flatten(0, -2), up.flatten(0, -2))
    return layer.down_proj(product.view(gate.shape))


def _call_recomputable(function: Callable[..., Tensor], *inputs: Any) -> Tensor:
    """Call it compiled, and tell `recomputed_activations` how to rebuild the result."""
    result = compiled(function)(*inputs)
    if result.requires_grad:
        held = (x.detach() if isinstance(x, Tensor) else x for x in inputs)
        vars(result)["recompute"] = partial(compiled(function), *held)
    return result
