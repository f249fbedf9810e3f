"""LoRA's forward, in which the adapter's term is added before anything is rounded.

peft adds it to the base layer's output. In bf16 that is already rounded, so a small term
vanishes, and the model that trains is not the one that merging the adapter gives.
"""

from types import MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from etude.engine.device.fusing import uncompiled
from etude.engine.device.rounding import cast, cast_rows
from etude.engine.overrides import computing_with, override

_cast = uncompiled(cast)  # the compiler would trace the hash behind its offsets, and warn of it


class LowRank(NamedTuple):
    """LoRA's term in a linear layer."""

    down: Tensor
    up: Tensor
    scale: float

    @classmethod
    def of(cls, layer: Any) -> "LowRank | None":
        if not hasattr(layer, "lora_A"):
            return None
        down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        return cls(down, up, layer.scaling["default"])

    def added_to(self, base: Any, inputs: Tensor) -> Tensor:
        """The adapted layer's output. `addmm` adds the term to its fp32 sum, before it rounds."""
        flat = inputs.flatten(0, -2).to(self.down.dtype)
        term = F.linear(F.linear(flat, self.down), self.up)
        if _is_four_bit(base):
            output = _FourBitProduct.apply(term, flat, base, self.scale)  # type: ignore[no-untyped-call]
        else:
            weight = base.weight if isinstance(base, Conv1D) else base.weight.T
            output = torch.addmm(term, flat, weight, beta=self.scale)
        result: Tensor = output if base.bias is None else output + base.bias.to(output.dtype)
        return result.view(*inputs.shape[:-1], result.shape[-1])


def add_before_rounding(layer: Any) -> None:
    """Give one of peft's LoRA layers this file's forward, for good."""
    layer.forward = MethodType(_forward, layer)  # a `partial` would be compiled for each layer


def _forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
    base = layer.base_layer
    if layer.disable_adapters:
        return base(*args, **kwargs)
    if (type(base) in (nn.Linear, Conv1D) or _is_four_bit(base)) and (term := LowRank.of(layer)):
        return term.added_to(base, *args, **kwargs)
    if isinstance(base, nn.Embedding):
        return _embedding(layer, *args, **kwargs)
    return _with_merged_weight(layer, *args, **kwargs)


def _embedding(layer: Any, ids: Tensor) -> Tensor:
    base = layer.base_layer
    down, up = layer.lora_embedding_A["default"], layer.lora_embedding_B["default"]
    term = layer.scaling["default"] * F.linear(F.embedding(ids, down.T, base.padding_idx), up)
    rows = F.embedding(ids, base.weight)
    merged = cast_rows(rows.float() + term.detach(), ids * rows.shape[-1], rows.dtype)
    rows = _with_gradient_of(term, merged)
    scale = getattr(base, "embed_scale", None)  # as Gemma has
    return rows if scale is None else rows * torch.as_tensor(scale).to(rows.dtype)


def _with_merged_weight(layer: Any, *args: Any, **kwargs: Any) -> Any:
    """For convolutions, fused experts, and linear layers that have a custom forward."""
    base, name = layer.get_base_layer(), getattr(layer, "parameter_name", "weight")
    weight, own = getattr(base, name), getattr(base, "own_experts", None)
    term = _term_of_experts(layer, own) if own else layer.get_delta_weight("default")
    start = own.start * weight[0].numel() if own else 0
    merged = _with_gradient_of(term, _cast(weight.float() + term.detach(), weight.dtype, start))
    # Fused experts have a wrapper for each tensor, one within another.
    path = next(path for path, inner in layer.base_layer.named_modules() if inner is base)
    weights = {f"{path}.{name}".lstrip("."): merged}
    return torch.func.functional_call(layer.base_layer, weights, args, kwargs)


def _term_of_experts(layer: Any, own: range) -> Tensor:
    """One of them is asked for twice, as peft would take a single expert for a plain matrix."""
    down, up, count = layer.lora_A["default"], layer.lora_B["default"], layer.num_experts
    chosen = [*own] * (2 if len(own) == 1 else 1)
    downs = down.weight.unflatten(0, (count, -1))[chosen].flatten(0, 1)
    ups = up.weight.unflatten(1, (-1, count))[..., chosen].flatten(1)
    with (
        override(layer, "num_experts", len(chosen)),
        computing_with(down, weight=downs),
        computing_with(up, weight=ups),
    ):
        term: Tensor = layer.get_delta_weight("default")
    return term[: len(own)]


def _with_gradient_of(term: Tensor, value: Tensor) -> Tensor:
    return value + (term - term.detach()).to(value.dtype) if term.requires_grad else value


def _is_four_bit(layer: Any) -> bool:
    return hasattr(layer, "quant_state")


def dequantized(weight: Any) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    values: Tensor = dequantize_4bit(weight.data, weight.quant_state)
    return values


class _FourBitProduct(torch.autograd.Function):
    """`addmm`, with a weight that is unpacked again for the backward, and not kept."""

    @staticmethod
    def forward(ctx: Any, term: Tensor, inputs: Tensor, layer: Any, scale: float) -> Tensor:
        ctx.layer, ctx.scale = layer, scale
        return torch.addmm(term, inputs, dequantized(layer.weight).T, beta=scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        of_inputs = gradient @ dequantized(ctx.layer.weight) if ctx.needs_input_grad[1] else None
        return ctx.scale * gradient, of_inputs, None, None
