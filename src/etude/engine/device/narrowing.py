"""Compute in bf16 from weights that are kept in fp32.

Autocast alone would cast a weight at every product, and leave the activations between products in
fp32. Here the weights are cast once, so the model runs as one that was loaded in bf16 does.
"""

import re
from collections.abc import Iterator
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


def _narrowable(module: Any) -> Iterator[Any]:
    """Not those that transformers never loads in bf16, nor shards, which FSDP2 casts."""
    strict = getattr(module, "_keep_in_fp32_modules_strict", None) or ()
    for name, parameter in module.named_parameters():
        whole = not hasattr(parameter, "full_tensor") and parameter.dtype == torch.float32
        if whole and not any(re.search(pattern, name) for pattern in strict):
            yield parameter
