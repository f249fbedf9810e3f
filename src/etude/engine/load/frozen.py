"""Load a model that does not train: a teacher, a reference or a scorer."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from etude.config.tables import FrozenSettings
from etude.engine.device.hardware import Hardware
from etude.engine.load.selfcheck import choose_path
from etude.engine.load.source import Source, weight_sample
from etude.engine.model.forward import Model
from etude.engine.model.vision import tower_of
from etude.engine.parallel import sharding
from etude.errors import InputError


def load_frozen(
    source: Source,
    hardware: Hardware,
    vocabulary: int,
    token_budget: int,
    settings: FrozenSettings | None = None,
) -> Model:
    settings = settings or FrozenSettings()
    in_place = hardware.shards == 1 and not (settings.offload or settings.four_bit)
    with sharding.in_turn(hardware, not in_place and source.copied):
        dtype = hardware.dtype
        module = source.load(dtype, hardware.device) if in_place else source.map(dtype)
        sample, root = weight_sample(module.requires_grad_(False).parameters()), None
        tower = whole_tower(module, source, dtype)
        if settings.four_bit:
            quantize(module, hardware, "frozen.four_bit")
        elif not in_place:
            root = sharding.shard(module, hardware, dtype, tower, offload=settings.offload)
    model = Model(module, hardware, vocabulary, token_budget, root)
    model.frozen_sample, model.vision = sample, replace(model.vision, tower=source.images)
    narrowed = _store_compactly(module) if in_place and hardware.dtype == torch.float32 else []
    try:
        choose_path(model, source, trains=False, samples=False)
    except InputError:  # some layers, such as Mamba's, read a linear layer's weight directly
        for layer in narrowed:
            layer.float()
        choose_path(model, source, trains=False, samples=False)
    return model


def whole_tower(module: Any, source: Source, dtype: torch.dtype) -> list[nn.Parameter]:
    """The weights for images. They are never sharded, as ranks have unequal numbers of those."""
    tower = [] if source.early else tower_of(module)
    for parameter in tower:
        parameter.data = parameter.data.to(dtype)
    return tower


def _body_linears(module: Any) -> list[tuple[str, nn.Linear]]:
    """Not the head, which runs far more often."""
    head = module.get_output_embeddings()
    return [(n, m) for n, m in module.named_modules() if type(m) is nn.Linear and m is not head]


def quantize(module: Any, hardware: Hardware, key: str) -> None:
    """To NF4, a layer at a time. Each rank holds the whole result."""
    import bitsandbytes.nn as bnb

    if not (layers := _body_linears(module)):
        raise InputError(f"{key}: {type(module).__name__} has no linear layers for it.")
    for parameter in module.parameters():
        if not any(parameter is layer.weight for _, layer in layers):
            parameter.data = parameter.data.to(hardware.device, hardware.dtype)
    for name, layer in layers:
        shape = layer.in_features, layer.out_features
        small = bnb.Linear4bit(*shape, False, hardware.dtype, quant_type="nf4", device="meta")
        small.weight = bnb.Params4bit(layer.weight.data, False, quant_type="nf4", module=small)
        small.bias = layer.bias
        # Its CPU inference kernel would repack the weights, which only suits bf16.
        small.support_avx512bf16_for_cpu = False
        module.set_submodule(name, small.to(hardware.device))
    module.to(hardware.device)
    module.is_loaded_in_4bit = True  # for peft


def _store_compactly(module: Any) -> list[nn.Linear]:
    """Most weights are published in bf16. Widened only while in use, they take half the memory
    and give the same bits."""
    narrowed = []
    for _, layer in _body_linears(module):
        narrow = layer.weight.bfloat16()
        if torch.equal(narrow.float(), layer.weight):
            layer.weight.data = narrow
            layer.forward = partial(_widened, layer)  # type: ignore[method-assign]
            narrowed.append(layer)
    return narrowed


def _widened(layer: nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    return nn.functional.linear(inputs, layer.weight.float(), layer.bias)
