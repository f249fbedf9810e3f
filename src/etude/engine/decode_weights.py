"""Copies of the linear layers' weights, laid out for decoding and dropped afterwards.

A decode step multiplies a few rows by every weight, so it is bound by how the weights are read.
On a CPU, oneDNN's blocked layout doubles the speed of such products. Elsewhere the gain is to
cast fp32 weights to bf16 once, not at every token. The copies take the place of the gradients,
which do not exist while sampling.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from etude.engine.hardware import Hardware

# The layout suits any row count; oneDNN only takes this as a hint.
_TYPICAL_ROWS = 32


@contextmanager
def decode_weights(module: nn.Module, hardware: Hardware) -> Iterator[None]:
    layers: list[Any] = [m for m in module.modules() if type(m) in (nn.Linear, Conv1D)]
    usual = [vars(layer).get("forward") for layer in layers]
    try:
        for layer in layers:
            weight = layer.weight.T if type(layer) is Conv1D else layer.weight
            layer.forward = _linear(weight.detach(), layer.bias, hardware)
        yield
    finally:
        for layer, forward in zip(layers, usual, strict=True):
            vars(layer).pop("forward", None)
            if forward:
                layer.forward = forward


def _linear(weight: Tensor, bias: Tensor | None, hardware: Hardware) -> Callable[[Tensor], Tensor]:
    dtype = hardware.dtype
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    if not _has_onednn(hardware):
        return lambda x: F.linear(x, weight, bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)
    width, product = len(weight), torch.ops.mkldnn._linear_pointwise.default

    def forward(x: Tensor) -> Any:
        if not x.numel():
            return x.new_empty((*x.shape[:-1], width), dtype=dtype)
        return product(x if x.dtype == dtype else x.to(dtype), packed, bias, "none", [], "")

    return forward


def _has_onednn(hardware: Hardware) -> bool:
    return (
        hardware.device.type == "cpu"
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and (hardware.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )
