"""Hold a frozen model's linear layers in 4 bits (NF4), or give a model the values of those."""

from typing import Any

import torch
from torch import nn

from etude.engine.device.hardware import Hardware
from etude.engine.device.rounding import cast
from etude.engine.model.lora import dequantized
from etude.errors import InputError


def body_linears(module: Any) -> list[tuple[str, nn.Linear]]:
    """Not the head, which runs far more often."""
    head = module.get_output_embeddings()
    return [(n, m) for n, m in module.named_modules() if type(m) is nn.Linear and m is not head]


def _packed(layer: nn.Linear, dtype: torch.dtype, device: torch.device) -> Any:
    import bitsandbytes.nn as bnb

    small: Any = bnb.Linear4bit(
        layer.in_features, layer.out_features, False, dtype, quant_type="nf4", device="meta"
    )
    small.weight = bnb.Params4bit(layer.weight.data, False, quant_type="nf4", module=small)
    # Its CPU inference kernel would repack the weights, which only suits bf16.
    small.support_avx512bf16_for_cpu = False
    small.to(device).quant_state.dtype = dtype  # that it unpacks to, whatever the file had
    return small


def quantize(module: Any, hardware: Hardware, key: str) -> None:
    """A layer at a time. Each rank holds the whole result."""
    if not (layers := body_linears(module)):
        raise InputError(f"{key}: {type(module).__name__} has no linear layers for it.")
    weights = {layer.weight for _, layer in layers}
    for parameter in module.parameters():
        if parameter not in weights:
            parameter.data = cast(parameter, hardware.dtype).to(hardware.device)
    for name, layer in layers:
        small = _packed(layer, hardware.dtype, hardware.device)
        small.bias = layer.bias
        module.set_submodule(name, small)
    module.to(hardware.device)
    module.is_loaded_in_4bit = True  # for peft


def round_to_four_bits(module: Any, dtype: torch.dtype) -> None:
    """Give its linear layers the values that a run in `dtype` unpacks them to."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for _, layer in body_linears(module):
        layer.weight.data = dequantized(_packed(layer, dtype, device).weight).cpu()
