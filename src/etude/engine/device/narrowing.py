"""Compute in bf16 from weights that are kept in fp32.

Autocast alone would cast a weight at every product, and leave the activations between products in
fp32. Here the weights are cast once, so the model runs as one that was loaded in bf16 does.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from etude.engine.device.graphs import Places, in_place


@contextmanager
def narrowed(module: Any, dtype: torch.dtype, places: Places | None = None) -> Iterator[None]:
    """Each parameter holds a cast of itself, and gathers its gradient in fp32."""
    wide = {} if dtype == torch.float32 else {p: p.data for p in _narrowable(module)}
    try:
        for parameter, weight in wide.items():
            parameter.grad_dtype = torch.float32
            parameter.data = in_place(places, parameter, weight.to(dtype))
        yield
    finally:
        for parameter, weight in wide.items():
            parameter.data = weight


def castable(module: Any) -> dict[str, Any]:
    """The fp32 parameters, but for those that transformers never loads in bf16."""
    strict = getattr(module, "_keep_in_fp32_modules_strict", None) or ()
    return {
        name: parameter
        for name, parameter in module.named_parameters()
        if parameter.dtype == torch.float32 and not any(re.search(own, name) for own in strict)
    }


def _narrowable(module: Any) -> Iterator[Any]:
    """Not shards, which FSDP2 casts."""
    return (p for p in castable(module).values() if not hasattr(p, "full_tensor"))


@torch.no_grad()
def round_weights(module: Any, names: Collection[str]) -> None:
    """Make these weights, in place, the ones that a run in bf16 computed with.

    The fp32 ones are another model. Published weights lie on bf16's grid, so the cast hides small
    changes, and training pushes on until enough of them show. Unrounded, they overshoot.
    """
    for name, parameter in module.named_parameters():
        if name in names:
            parameter.copy_(parameter.bfloat16())
